"""PPO's epochs on one on-policy batch, real or imagined."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from latentzero.algorithms.optimizer import Optimizer, iter_minibatches
from latentzero.config.schema import PPOConfig
from latentzero.core.distributed import all_reduce_mean
from latentzero.losses.metrics import (
    Metrics,
    average_metrics,
    compute_explained_variance,
    weighted_mean,
    weighted_variance,
)
from latentzero.losses.pathwise import compute_pathwise_loss
from latentzero.losses.ppo import PPOLossOutput, compute_ppo_loss, normalize_advantages
from latentzero.losses.two_hot import soft_cross_entropy
from latentzero.model.distributions import Distribution
from latentzero.model.world_model import WorldModel

NOVELTY_BARRIER_WEIGHT = 0.05


class PPOBatch(NamedTuple):
    features: Tensor
    action_mask: Tensor | None
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    weight: Tensor
    outlier_scale: Tensor
    # Only for the pathwise gradient:
    action_noise: Tensor | None = None
    action_gradient: Tensor | None = None  # Of the return, with respect to `action`.


class PPOUpdater:
    def __init__(
        self,
        model: WorldModel,
        optimizer: Optimizer,
        config: PPOConfig,
        pathwise_weight: float,
        generator: Generator,
    ) -> None:
        self.model, self.optimizer, self.config = model, optimizer, config
        self.pathwise_weight, self.generator = pathwise_weight, generator
        # Tensors, so that a graph follows them.
        self.entropy_decay = torch.ones((), device=generator.device)
        self.actor_weight = torch.ones((), device=generator.device)

    def set_schedules(self, step: int, is_actor_frozen: bool) -> None:
        self.actor_weight.fill_(not is_actor_frozen)
        if decay_steps := self.config.entropy_decay_steps:
            self.entropy_decay.fill_(1 / (1 + step / decay_steps))

    def run_epochs(self, batch: PPOBatch, epochs: int, minibatch_size: int, is_real: bool) -> Metrics:
        """Once the KL exceeds its target, or the batch proves off-policy, the remaining steps are skipped."""
        config, returns, weight = self.config, batch.value + batch.advantage, batch.weight
        actor_weight = self.actor_weight * (config.rollout_weight if is_real else 1.0)
        summary = {
            "advantage_mean": weighted_mean(batch.advantage, weight),
            "advantage_std": weighted_variance(batch.advantage, weight).sqrt(),
            "explained_variance": compute_explained_variance(batch.value, returns, weight),
        }
        batch = self._normalize_batch(batch)._replace(value=self.model.bins.encode(returns))
        history: list[Metrics] = []
        is_stopped = [torch.zeros((), dtype=torch.bool, device=weight.device)]  # Before each minibatch.
        minibatches = iter_minibatches(batch, epochs, minibatch_size, self.generator)
        first_minibatch = next(minibatches)
        for minibatch in chain([first_minibatch], minibatches):
            policy, log_prob, ppo = self._evaluate_policy(minibatch)
            if is_real and not history:
                summary["max_ratio_error"] = (log_prob.detach() - minibatch.log_prob).expm1().abs().max()
                is_stopped = [~(summary["max_ratio_error"] <= config.fresh_ratio_tolerance)]
            entropy = weighted_mean(policy.entropy(), minibatch.weight)
            value_logits = self.model.value_logits(minibatch.features.float())
            value_loss = weighted_mean(soft_cross_entropy(value_logits, minibatch.value), minibatch.weight)
            metrics = {"policy_loss": ppo.loss, "value_loss": value_loss, "entropy": entropy}
            history.append({name: value.detach() for name, value in metrics.items()})
            is_stopped.append(is_stopped[-1] | (all_reduce_mean(ppo.approx_kl) > config.target_kl))
            barrier = weighted_mean(policy.log_barrier(), minibatch.weight)
            exploration_bonus = config.entropy_weight * entropy - self._get_barrier_weight() * barrier
            policy_loss = self._mix_in_pathwise_loss(ppo.loss, policy, log_prob, minibatch)
            actor_loss = actor_weight * (policy_loss - self.entropy_decay * exploration_bonus)
            self.optimizer.step(actor_loss + value_loss, skip=is_stopped[-1])
        is_active = (~torch.stack(is_stopped)).float()
        with torch.no_grad():  # After the last step, so that a single step's change is measured too.
            ppo = self._evaluate_policy(first_minibatch)[-1]
        return {
            **summary,
            **average_metrics(history, is_active[:-1]),
            "approx_kl": ppo.approx_kl,
            "clip_fraction": ppo.clip_fraction,
            "kl_stop": 1 - is_active[-1],
            "ppo_steps": is_active[1:].sum(),
        }

    def _get_barrier_weight(self) -> float | Tensor:
        """The novelty bonus keeps moving, and a nearly deterministic policy could not follow it."""
        weight, novelty = self.config.barrier_weight, self.model.novelty
        return weight + NOVELTY_BARRIER_WEIGHT * novelty.weight.clamp_max(1) if novelty.is_enabled else weight

    def _normalize_batch(self, batch: PPOBatch) -> PPOBatch:
        """Rescale the advantages, and the action gradients by the same factors."""
        # Without this division, the states that can reach an outlier reward would hide all others. It depends
        # only on the state, so each state's best action is unchanged.
        advantage, scale = batch.advantage / batch.outlier_scale, batch.outlier_scale
        if self.config.normalize_advantage:
            epsilon = self.config.advantage_floor
            scale = scale * (weighted_variance(advantage, batch.weight).sqrt() + epsilon + 1e-8)
            advantage = normalize_advantages(advantage, batch.weight, epsilon)
        gradient = None if batch.action_gradient is None else batch.action_gradient / scale.unsqueeze(-1)
        return batch._replace(advantage=advantage, action_gradient=gradient)

    def _evaluate_policy(self, batch: PPOBatch) -> tuple[Distribution, Tensor, PPOLossOutput]:
        """The current policy, its log-probability of the batch's actions, and the clipped surrogate."""
        policy = self.model.policy(batch.features, batch.action_mask)
        log_prob = policy.log_prob(batch.action)
        ppo = compute_ppo_loss(
            log_prob, batch.log_prob, batch.advantage, batch.weight, self.config.clip_ratio
        )
        return policy, log_prob, ppo

    def _mix_in_pathwise_loss(
        self, ppo_loss: Tensor, policy: Distribution, log_prob: Tensor, batch: PPOBatch
    ) -> Tensor:
        if batch.action_noise is None or batch.action_gradient is None:
            return ppo_loss
        action = policy.sample_from_noise(batch.action_noise)
        loss = compute_pathwise_loss(action, batch.action_gradient, log_prob - batch.log_prob, batch.weight)
        return ppo_loss.lerp(loss, self.pathwise_weight)
