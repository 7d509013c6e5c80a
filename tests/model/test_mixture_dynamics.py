"""Imagination reproduces the env's noise and bounds."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers.loops import compute_state, train_loop

from latentzero.config.schema import ModelConfig
from latentzero.model.layers import MultiCategoricalLayout
from latentzero.model.mixture_dynamics import MixtureDynamics, sample_integer


class NoisyLevelEnv(gym.Env):
    """The observation is a normal variate with standard deviation 2, and its positive part."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        return self.sample_observation(), 0.0, False, False, {}

    def sample_observation(self):
        level = 2 * self.np_random.normal()
        return np.array([level, max(level, 0)], np.float32)


class FlagEnv(NoisyLevelEnv):
    """The observation is a normal variate, and a flag that is set in 30% of the steps."""

    def sample_observation(self):
        return np.array([self.np_random.normal(), self.np_random.random() < 0.3], np.float32)


class PotentialEnv(NoisyLevelEnv):
    """The reward is the change of the first feature. A step terminates with probability 0.2, and pays 3."""

    def sample_observation(self):
        self.observation = self.np_random.normal(size=2).astype(np.float32)
        return self.observation

    def step(self, action):
        previous, observation = self.observation, self.sample_observation()
        terminated = self.np_random.random() < 0.2
        return observation, 3.0 if terminated else float(observation[0] - previous[0]), terminated, False, {}


class BoardEnv(gym.Env):
    """A random board of 64 cells with 3 classes, which each step reverses."""

    observation_space = gym.spaces.MultiDiscrete([3] * 64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = self.np_random.integers(3, size=64)
        return self.board, {}

    def step(self, action):
        self.board = self.board[::-1].copy()
        return self.board, 0.0, False, True, {}


@torch.no_grad()
def sample_next_observations(loop):
    model, state = loop.learner.model, compute_state(loop, [1.0, 1.0])
    prediction = model.predict_transition(state.features, torch.zeros(1, 1, dtype=torch.long))
    # Independent, as in imagination. The strata of one draw would tie the component to the value's noise.
    noise = model.dynamics.sample_noise(1, 2000, torch.Generator().manual_seed(0)).transpose(0, 1)
    return model.encoder.decode(model.dynamics.sample_next_latent(state.latent, prediction, noise)[:, 0])[0]


@pytest.mark.parametrize("num_components", [1, 3])
def test_sampled_next_observation_has_true_std_and_bounds(num_components):
    overrides = {
        "imagination.starts": 2,
        "imagination.rounds": 0.1,
        "model.mixture_components": num_components,
    }
    loop = train_loop(NoisyLevelEnv, "unizero_ppo", 1000, **overrides)
    samples = []
    for _ in range(20):  # With batches this small, the fitted deviation varies by 15% between iterations.
        loop.run_iteration()
        samples.append(sample_next_observations(loop))
    observation = torch.cat(samples)
    assert float(observation[:, 0].std()) == pytest.approx(2, rel=0.15)
    assert float(observation[:, 1].min()) == pytest.approx(0, abs=1e-4)


def test_reward_follows_the_sampled_change_and_the_termination():
    loop = train_loop(PotentialEnv, "unizero_ppo", 1200, **{"imagination.rounds": 0.1})
    model, state = loop.learner.model, compute_state(loop, [0.0, 0.0])
    with torch.no_grad():
        prediction = model.predict_transition(state.features, torch.zeros(1, 1, dtype=torch.long))
        next_latents = model.encoder((torch.tensor([[-1.0, 0], [1, 0]]),)).unsqueeze(1)
        logits = model.predict_reward_termination(prediction, state.latent, next_latents)
        continuing, terminal, marginal = (
            (model.bins.decode(reward_logits) * model.reward_normalizer.scale).flatten().tolist()
            for reward_logits in (
                logits.reward_logits,
                logits.terminal_reward_logits,
                logits.marginalize_reward_logits(),
            )
        )
    assert continuing == pytest.approx([-1, 1], abs=0.3)
    assert terminal == pytest.approx([3], abs=0.1)
    probability = float(logits.termination_logit.sigmoid())
    expected = [probability * terminal[0] + (1 - probability) * reward for reward in continuing]
    assert marginal == pytest.approx(expected, abs=1e-4)


def test_every_cell_of_an_unseen_large_board_is_predicted():
    loop = train_loop(BoardEnv, "unizero_ppo", 1000, **{"imagination.rounds": 0.1, "novelty_weight": 0})
    board = np.random.default_rng(0).integers(3, size=64)
    model, state = loop.learner.model, compute_state(loop, board)
    with torch.no_grad():
        prediction = model.predict_transition(state.features, torch.zeros(1, 1, dtype=torch.long))
        median_noise = torch.full((1, model.dynamics.noise_dim), 0.5)
        [predicted] = model.encoder.decode(
            model.dynamics.sample_next_latent(state.latent, prediction, median_noise)
        )
    assert predicted[0].tolist() == board[::-1].tolist()


def make_dynamics(delta_scale):
    dynamics = MixtureDynamics(2, MultiCategoricalLayout([]), 1, ModelConfig(mixture_components=1), 1, 2)
    dynamics.delta_scale.copy_(torch.tensor(delta_scale))
    return dynamics, dynamics(torch.zeros(1, 1))._replace(delta_mean=torch.zeros(1, 1, 2, requires_grad=True))


def test_prediction_starts_from_the_mean_for_white_noise_and_from_the_value_for_a_slow_feature():
    dynamics, prediction = make_dynamics([2**0.5, 0.01])
    median = dynamics.sample_next_latent(torch.full((1, 2), 3.0), prediction, torch.full((1, 3), 0.5))
    assert median[0].tolist() == pytest.approx([0, 3], abs=1e-3)


def test_unpredictable_feature_gets_a_tenth_of_the_gradient():
    dynamics, prediction = make_dynamics([2.0, 0.01])
    prediction = prediction._replace(raw_std=torch.zeros(1, 1, 2))
    loss = dynamics.compute_latent_loss(
        prediction, torch.zeros(1, 2), dynamics.delta_scale[None], torch.tensor([False])
    )
    noisy, slow = torch.autograd.grad(loss, prediction.delta_mean)[0].flatten().tolist()
    assert noisy / slow == pytest.approx(0.1, rel=0.01)


def test_only_integer_features_are_rounded():
    level, flag = sample_next_observations(train_loop(FlagEnv, "unizero_ppo", 400)).T
    assert torch.allclose(flag, flag.round(), atol=1e-5)
    assert flag.mean() == pytest.approx(0.3, abs=0.15)
    assert (level - level.round()).abs().mean() == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(
    ("mean", "variance", "expected"),
    [
        (0.02, 0.02 * 0.98, [0, 0.98, 0.02]),  # A rare flag.
        (0.7, 0.7 * 0.3, [0, 0.3, 0.7]),
        (0.0, 0.04, [0.02, 0.96, 0.02]),  # A count that seldom changes.
        (0.98, 1e-6, [0, 0, 1]),  # A certain value, whose mean is slightly wrong.
        (0.0, 1.0, [0.2417, 0.3829, 0.2417]),  # A rounded standard normal variate.
    ],
)
def test_sample_integer_keeps_the_probability_of_a_rare_change(mean, variance, expected):
    uniform, std = torch.linspace(-1, 1, 20_001)[1:-1], torch.tensor(variance**0.5)
    samples = sample_integer(torch.tensor(mean), std, std * 2**0.5 * uniform.erfinv(), uniform)
    assert [(samples == value).float().mean().item() for value in (-1, 0, 1)] == pytest.approx(
        expected, abs=1e-3
    )


class DealtCardEnv(gym.Env):
    """Observes a random card and, if `shows_action`, the previous action."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, shows_action):
        self.size = 1 + shows_action
        self.observation_space = gym.spaces.MultiDiscrete([4] * self.size)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        observation = np.array([self.np_random.integers(4), action][: self.size])
        return observation, 0.0, self.np_random.random() < 0.05, False, {}


@pytest.mark.parametrize(
    ("shows_action", "expected_weights", "expected_termination_weight"),
    [(False, [0.1], 0.01), (True, [0.1, 1], 0.3)],
)
def test_only_a_categorical_that_is_noise_is_downweighted(
    shows_action, expected_weights, expected_termination_weight
):
    dynamics = train_loop(lambda: DealtCardEnv(shows_action), "unizero_ppo", 1500).learner.model.dynamics
    assert dynamics.categorical_weights.weights.tolist() == pytest.approx(expected_weights, abs=0.05)
    assert float(dynamics.get_termination_weight()) == pytest.approx(expected_termination_weight, rel=0.5)
