"""The planner on an exact model of a random MDP, with a critic and an actor that have errors."""

from types import SimpleNamespace

import pytest
import torch

from latentzero.config.schema import SearchConfig
from latentzero.model.distributions import Categorical
from latentzero.model.dynamics import Dynamics
from latentzero.model.normalizers import RewardNormalizer
from latentzero.model.world_model import LatentState
from latentzero.search.planner import Planner

NUM_STATES, NUM_ACTIONS, GAMMA = 100, 4, 0.95


class ExactModel:
    """The planner's view of a world model. A latent is a one-hot state, and a feature is its index."""

    action_adapter, reward_normalizer = None, RewardNormalizer()
    bins = SimpleNamespace(decode=torch.clone, compute_outlier_scale=torch.ones_like)
    context, noise_dim, sample_noise = 1, 1, Dynamics.sample_noise

    def __init__(self, num_outcomes):
        generator, shape = torch.Generator().manual_seed(0), (NUM_STATES, NUM_ACTIONS)
        self.dynamics, self.input_scale = self, torch.ones(NUM_STATES)
        self.next_states = torch.randint(NUM_STATES, (*shape, num_outcomes), generator=generator)
        self.rewards, values = 0.3 * torch.randn(shape, generator=generator), torch.zeros(NUM_STATES)
        for _ in range(300):
            self.q_values = self.rewards + GAMMA * values[self.next_states].mean(-1)
            values = self.q_values.amax(1)
        self.critic = values + values.std() * torch.randn(NUM_STATES, generator=generator)
        self.logits = 2 * self.q_values + 0.6 * torch.randn(shape, generator=generator)

    def predict_transition(self, features, action):
        return features, action[:, 0]

    def sample_next_latent(self, latent, prediction, noise):
        outcome = (noise[..., 0] * self.next_states.shape[-1]).long()
        return torch.eye(NUM_STATES)[self.next_states[*prediction, outcome]]

    def step(self, kv_cache, latent, previous_action, episode_step):
        return LatentState(latent.argmax(-1), latent, episode_step, kv_cache)

    def value(self, features):
        return self.critic[features]

    value_logits = value

    def policy(self, features, action_mask):
        return Categorical(self.logits[features, None].log_softmax(-1))

    def predict_reward_continuation(self, prediction, latent, next_latent):
        return self.rewards[prediction], torch.ones(len(prediction[0]))

    def apply_turn_sign(self, continuation, *_):
        return continuation

    def add_disagreement_reward(self, reward, *_):
        return reward

    def predict_action_mask(self, features):
        return None


def measure_regret(model, num_simulations):
    """Return the mean over all states of the optimal value minus the selected action's."""
    episode_step = torch.zeros(NUM_STATES, dtype=torch.long)
    roots = model.step(torch.zeros(NUM_STATES, 1, 1), torch.eye(NUM_STATES), None, episode_step)
    action = Planner(model, SearchConfig(), GAMMA, num_simulations, 6).plan(roots, None).action
    return float((model.q_values.amax(1) - model.q_values.gather(1, action)[:, 0]).mean())


@pytest.mark.parametrize("num_outcomes", [1, 2, 6])
def test_more_simulations_are_no_worse_than_four(num_outcomes):
    regrets = [measure_regret(ExactModel(num_outcomes), count) for count in (4, 16, 64, 256)]
    assert max(regrets[1:]) <= regrets[0] + 0.002
