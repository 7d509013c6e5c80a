"""`unizero`: act by tree search, and fit the actor and the critic to the search results."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from latentzero.algorithms.imagination_update import ImaginationUpdater
from latentzero.algorithms.optimizer import Optimizer, iter_minibatches
from latentzero.config.schema import SearchConfig
from latentzero.core.graphs import GraphWrapper
from latentzero.core.pytree import merge_leading_dims, tree_index
from latentzero.core.step_batch import StepBatch
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.data.rollout import PolicyOutput, Rollout
from latentzero.losses.metrics import (
    Metrics,
    average_metrics,
    compute_explained_variance,
    prefix_metrics,
    weighted_mean,
)
from latentzero.losses.two_hot import soft_cross_entropy
from latentzero.model.layers import MASKED_LOGIT
from latentzero.model.world_model import LatentState, WorldModel
from latentzero.search.planner import Planner, PlannerOutput


class SearchTargets(NamedTuple):
    """The search result at each root. K is the number of candidate actions."""

    actions: Tensor  # [..., K, action_dim]
    log_importance_correction: Tensor  # [..., K]: the search's log prior minus the policy's log-probability.
    action_weights: Tensor  # [..., K]: the improved policy.
    value: Tensor


class UniZero:
    def __init__(
        self,
        model: WorldModel,
        optimizer: Optimizer,
        config: SearchConfig,
        imagination_updater: ImaginationUpdater,
        collect_with_search: bool,
        generator: Generator,
        wrap_graph: GraphWrapper,
    ) -> None:
        self.model, self.optimizer, self.config = model, optimizer, config
        self.imagination_updater = imagination_updater
        self.collect_with_search, self.generator = collect_with_search, generator
        self.planner = Planner(model, config, config.gamma, config.simulations, config.outcomes, wrap_graph)
        self.reanalysis_planner = Planner(
            model,
            config,
            config.gamma,
            config.reanalysis_simulations,
            config.reanalysis_outcomes,
            wrap_graph,
        )
        self._update_actor_critic = wrap_graph(self.update_actor_critic)

    def set_schedules(self, step: int, is_actor_frozen: bool) -> None:
        self.imagination_updater.ppo_updater.set_schedules(step, is_actor_frozen)

    def act(self, state: LatentState, action_mask: Tensor | None) -> PolicyOutput:
        if not self.collect_with_search:
            policy = self.model.policy(state.features, action_mask)
            action = policy.sample(self.generator)
            return PolicyOutput(action, policy.log_prob(action))
        plan = self.planner.plan(state, action_mask, self.generator)
        targets, search_output = _make_search_targets(plan), plan.search_output
        behavior_probs = torch.from_numpy(search_output.behavior_probs).to(targets.action_weights)
        index = torch.from_numpy(search_output.action_index).to(behavior_probs.device)
        if rate := self.config.random_action_rate:
            uniform_probs = F.normalize((plan.candidates.logits > MASKED_LOGIT / 2).float(), p=1)
            random_index = torch.multinomial(uniform_probs, 1, generator=self.generator).squeeze(1)
            is_random = torch.rand(len(index), generator=self.generator, device=index.device) < rate
            index, behavior_probs = (
                random_index.where(is_random, index),
                behavior_probs.lerp(uniform_probs, rate),
            )
        selected = torch.arange(len(index), device=index.device), index
        # Search reweights the policy's candidates, so its probability is the policy's times that weight.
        log_probs = behavior_probs.clamp_min(1e-30).log() - targets.log_importance_correction
        return PolicyOutput(plan.candidates.actions[selected], log_probs[selected], targets)

    def update_from_rollout(self, rollout: Rollout) -> Metrics:
        if not self.collect_with_search:
            return {}
        samples = rollout.features, rollout.steps.action_mask, rollout.valid, rollout.policy_output.extras
        return self._update_actor_critic(*merge_leading_dims(samples))

    def update_from_model(self, replay: ReplayBuffer, num_batches: int) -> Metrics:
        if not self.config.reanalyze:
            return self.imagination_updater.update(replay, num_batches)
        return prefix_metrics(
            "reanalysed", average_metrics([self._reanalyze(replay) for _ in range(num_batches)])
        )

    def _reanalyze(self, replay: ReplayBuffer) -> Metrics:
        """Search again from replayed steps, with the current model and each step's true context."""
        contexts = self._sample_roots(replay)
        root = tree_index(contexts._replace(observation=()), (slice(None), -1))
        with torch.no_grad():
            state = self.model.prefill(contexts)
        targets = _make_search_targets(self.reanalysis_planner.plan(state, root.action_mask, self.generator))
        return self._update_actor_critic(state.features, root.action_mask, ~root.terminated, targets)

    @torch.no_grad()
    def _sample_roots(self, replay: ReplayBuffer) -> StepBatch:
        root_count, oversampling = self.config.reanalysis_roots, self.config.reanalysis_oversampling
        contexts = replay.sample_contexts(oversampling * root_count)
        if oversampling == 1:
            return contexts
        latents = self.model.encode_steps(contexts)[:, -1]
        return tree_index(contexts, sample_distinct_rows(latents, root_count, self.generator))

    def update_actor_critic(
        self, features: Tensor, action_mask: Tensor | None, valid: Tensor, targets: SearchTargets
    ) -> Metrics:
        model, config = self.model, self.config
        with torch.no_grad():
            explained_variance = compute_explained_variance(model.value(features), targets.value, valid)
        targets = targets._replace(value=model.bins.encode(targets.value))
        samples, history = (features, action_mask, valid.float(), targets), []
        for batch in iter_minibatches(samples, config.epochs, config.minibatch_size, self.generator):
            losses = self._compute_losses(*batch)
            actor_loss = losses["policy_loss"] - config.entropy_weight * losses["entropy"]
            actor_weight = self.imagination_updater.ppo_updater.actor_weight
            self.optimizer.step(actor_weight * actor_loss + losses["value_loss"])
            history.append({name: value.detach() for name, value in losses.items()})
        return average_metrics(history) | {"explained_variance": explained_variance}

    def _compute_losses(
        self, features: Tensor, action_mask: Tensor | None, weight: Tensor, targets: SearchTargets
    ) -> Metrics:
        policy = self.model.policy(
            features.unsqueeze(1), None if action_mask is None else action_mask.unsqueeze(1)
        )
        # Normalized over the candidates, so the gradient is zero where the search agrees with its prior.
        logits = policy.log_prob(targets.actions) + targets.log_importance_correction
        return {
            "policy_loss": weighted_mean(soft_cross_entropy(logits, targets.action_weights), weight),
            "value_loss": weighted_mean(
                soft_cross_entropy(self.model.value_logits(features), targets.value), weight
            ),
            "entropy": weighted_mean(policy.entropy().squeeze(1), weight),
        }


def sample_distinct_rows(rows: Tensor, count: int, generator: Generator) -> Tensor:
    """Return `count` indices, without replacement, in inverse proportion to each row's number of copies."""
    coefficients = torch.rand(rows.shape[1], dtype=torch.float64, generator=generator, device=rows.device)
    hashes = (rows * coefficients).sum(1)  # `rows.unique(dim=0)` is far slower.
    _, inverse, copy_counts = hashes.unique(return_inverse=True, return_counts=True)
    return torch.multinomial(1 / copy_counts[inverse], count, generator=generator)


def _make_search_targets(plan: PlannerOutput) -> SearchTargets:
    actions, logits, log_probs = plan.candidates
    action_weights = torch.from_numpy(plan.search_output.action_weights).to(logits)
    value = torch.from_numpy(plan.search_output.value).to(logits)
    return SearchTargets(actions, logits - log_probs, action_weights, value)
