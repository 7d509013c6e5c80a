"""The adapter between the world model and tree search."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from latentzero.config.schema import SearchConfig
from latentzero.core.graphs import GraphWrapper
from latentzero.core.pytree import tree_index
from latentzero.model.distributions import CandidateActions, ContinuousActionAdapter
from latentzero.model.value_bins import mask_spurious_continuation
from latentzero.model.world_model import LatentState, WorldModel
from latentzero.search.mcts import SearchOutput, gumbel_search, puct_search, warm_up_jit
from latentzero.search.node_store import Expansion, NodeStore


class PlannerOutput(NamedTuple):
    action: Tensor  # [B, action_dim]
    candidates: CandidateActions  # the actions considered at each root
    search_output: SearchOutput


def compute_outcome_similarity(latent: Tensor, next_latents: Tensor) -> Tensor:
    """[samples, B]: 1 for a sample that equals the first, down to 0 at the step's RMS distance."""
    step_distance = (next_latents - latent).square().sum(-1).mean(0)
    sample_distance = (next_latents - next_latents[0]).square().sum(-1)
    return (1 - sample_distance / step_distance.clamp_min(1e-12)).clamp_min(0)


def _average_candidates(candidates: CandidateActions, action_weights: np.ndarray) -> Tensor:
    """The mean of the improved policy, estimated as the mode plus the shift that search gives the samples.

    The best single sample would be as noisy as the policy, even where all actions are equally good.
    """
    weight_change = torch.from_numpy(action_weights).to(candidates.logits) - candidates.logits.exp()
    return candidates.actions[:, 0] + (weight_change.unsqueeze(-1) * candidates.actions).sum(1)


class Planner:
    """Selects actions by tree search in the latent space of a world model."""

    def __init__(
        self,
        model: WorldModel,
        search_config: SearchConfig,
        gamma: float,
        num_simulations: int,
        num_chance_samples: int,
        wrap_graph: GraphWrapper | None = None,
    ) -> None:
        self.model, self.search_config, self.gamma = model, search_config, gamma
        self.num_simulations, self.num_chance_samples = num_simulations, num_chance_samples
        self.has_continuous_actions = isinstance(model.action_adapter, ContinuousActionAdapter)
        device = model.input_scale.device
        self.wrap_graph = wrap_graph or GraphWrapper(device.type == "cpu")
        # These serve all searches, so that graphs can be reused.
        self.greedy_generator = Generator(device)
        self.store: NodeStore | None = None
        warm_up_jit()

    @torch.inference_mode()
    def plan(
        self, state: LatentState, action_mask: Tensor | None, generator: Generator | None = None
    ) -> PlannerOutput:
        """Search from each state in the batch, without modifying `state`.

        With a `generator`, the search explores. Without one, each result depends only on its own root.
        """
        config, rng, explore = self.search_config, None, generator is not None
        noise_source = generator or self.greedy_generator.manual_seed(0)
        if self.store is None or self.store.max_roots < len(state.latent):
            self.store = NodeStore(self, state, self.num_simulations, self.wrap_graph)
        candidates, roots = self.store.set_roots(state, action_mask, noise_source, explore)
        if generator is not None:
            rng = np.random.default_rng(
                int(torch.randint(2**62, (), generator=generator, device=generator.device))
            )
        search_args = (roots, self.store.expand_leaves, self.num_simulations, rng)
        if config.algorithm == "gumbel":
            # Training averages the model's errors over many targets. A single action has no such protection.
            q_floor = 0.0 if explore else config.q_floor * self.model.reward_normalizer.get_density()
            output = gumbel_search(*search_args, q_floor)
        else:
            output = puct_search(*search_args, config.root_noise, config.temperature)
        if config.average_actions and not explore and self.has_continuous_actions:
            action = _average_candidates(candidates, output.action_weights)
        else:
            action = candidates.actions[np.arange(len(output.action_index)), output.action_index]
        return PlannerOutput(action, candidates, output)

    def evaluate_roots(
        self, state: LatentState, action_mask: Tensor | None, generator: Generator, explore: bool
    ) -> Expansion:
        """A root has no edge, so its reward and discount are placeholders."""
        value = self.model.value(state.features)
        return Expansion(state, self._sample_candidates(state, action_mask, generator, explore), *[value] * 3)

    def _sample_candidates(
        self, state: LatentState, action_mask: Tensor | None, generator: Generator, explore: bool
    ) -> CandidateActions:
        policy = self.model.policy(state.features, action_mask)
        return policy.sample_candidates(self.search_config.candidates, generator, explore)

    def expand(self, state: LatentState, action: Tensor, generator: Generator, explore: bool) -> Expansion:
        """Sample `num_chance_samples` next states and keep the first as the child.

        The reward is adjusted so that `reward + discount * value` equals the mean Q-value over all samples.
        Deeper search changes only the child's value, so `discount` counts only the samples that resemble it.
        Otherwise, one outcome would replace the mean as the number of simulations grows.
        """
        model, num_samples, batch_size = self.model, self.num_chance_samples, len(action)
        prediction = model.predict_transition(state.features, action)
        use_independent_noise = explore and not self.search_config.same_luck
        noise = model.dynamics.sample_noise(
            num_samples, batch_size if use_independent_noise else 1, generator
        )
        if not explore:  # Use the midpoint of each stratum, because fixed noise must be unbiased.
            noise = ((noise * num_samples).floor() + 0.5) / num_samples
        next_latents = model.dynamics.sample_next_latent(state.latent, prediction, noise)
        next_states = model.step(
            torch.cat([state.kv_cache] * num_samples),
            next_latents.flatten(0, 1),
            torch.cat([action] * num_samples),
            torch.cat([state.episode_step + 1] * num_samples),
        )
        value_logits = model.value_logits(next_states.features).unflatten(0, (num_samples, batch_size))
        values = model.bins.decode(value_logits)
        rewards, continuations = (
            tensor.view(-1, batch_size)
            for tensor in model.predict_reward_continuation(prediction, state.latent, next_latents)
        )
        continuations = mask_spurious_continuation(
            continuations, model.bins.compute_outlier_scale(value_logits)
        )
        if explore:
            rewards = model.novelty(rewards, next_latents)
        discounts = self.gamma * model.apply_turn_sign(continuations, state.features, action, next_latents)
        weights = discounts.abs()
        if self.search_config.weight_subtrees:
            weights = weights * compute_outcome_similarity(state.latent, next_latents)
        discount = weights.mean(0).copysign(discounts[0])  # The samples may differ in whose turn it is.
        covariance = ((discounts - discount) * values).mean(0)
        reward = rewards.mean(0) + discount * (values.mean(0) - values[0]) + covariance
        reward = model.add_disagreement_reward(reward, state.latent, action)
        child_state = tree_index(next_states, np.s_[:batch_size])
        action_mask = model.predict_action_mask(child_state.features)
        candidates = self._sample_candidates(child_state, action_mask, generator, explore)
        return Expansion(child_state, candidates, values[0], reward, discount)
