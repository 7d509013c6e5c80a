"""Learning the world model from replay. No policy gradient is taken here."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentzero.algorithms.cloning import BehaviorCloning
from latentzero.algorithms.optimizer import Optimizer
from latentzero.config.schema import ModelConfig
from latentzero.core.graphs import GraphWrapper
from latentzero.core.pytree import tree_index
from latentzero.core.state_dict import copy_tensors
from latentzero.core.step_batch import StepBatch
from latentzero.data.replay_buffer import ReplayBuffer, SequenceBatch
from latentzero.losses.metrics import Metrics, average_metrics, weighted_mean
from latentzero.losses.returns import compute_vtrace_targets
from latentzero.losses.two_hot import binary_cross_entropy, soft_cross_entropy
from latentzero.model.distributions import Distribution
from latentzero.model.world_model import WorldModel

type LossTerm = tuple[float | Tensor, Tensor]
DRIFT_SEQUENCE_COUNT = 8


class Targets(NamedTuple):
    """From the target network. Each is [B, length, ...], except `latent`, which has one more step."""

    latent: Tensor
    reference_policy: Distribution | None = None
    value: Tensor | None = None
    value_error: Tensor | None = None


class WorldModelUpdater:
    def __init__(
        self,
        model: WorldModel,
        replay: ReplayBuffer,
        config: ModelConfig,
        gamma: float,
        sequence_length: int,
        train_encoder: bool,
        precondition: bool,
        wrap_graph: GraphWrapper,
        cloning: BehaviorCloning | None = None,
    ) -> None:
        self.model, self.replay, self.config, self.cloning = model, replay, config, cloning
        self.gamma, self.sequence_length = gamma, sequence_length
        # The model as of the start of the phase: the source of every target and of the reference policy.
        self.target = copy.deepcopy(model).requires_grad_(False)
        # A module without a loss here is excluded. Otherwise weight decay alone would shrink it.
        has_loss = {
            "actor": config.anchor_weight or cloning,
            "critic": config.value_weight,
            "encoder": train_encoder,
        }
        parameters = {
            name: value
            for name, value in model.named_parameters()
            if has_loss.get(name.partition(".")[0], True)
        }
        self.optimizer = Optimizer(parameters, config.learning_rate, config.weight_decay, precondition)
        self.uses_actor_critic = any(
            (
                cloning,
                model.encoder.heads_read_transformer,
                config.anchor_weight,
                config.value_weight,
                replay.priorities,
            )
        )
        self._update_on_batch = wrap_graph(self.update_on_batch)
        self._compute_policy_drift = wrap_graph(self.compute_policy_drift)

    def update(self, num_updates: int, rng: np.random.Generator | None = None) -> Metrics:
        """`rng` replaces the replay buffer's own, which another thread may be using."""
        if not num_updates:
            return {}
        copy_tensors(self.target.state_dict(), self.model.state_dict())
        history, sequence_count = [], max(self.config.batch_size // self.sequence_length, 1)
        for _ in range(num_updates):
            batch, indices = self.replay.sample_sequences(sequence_count, self.sequence_length, rng)
            metrics, value_error = self._update_on_batch(batch)
            history.append(metrics)
            if value_error is not None:
                self.replay.update_priorities(indices, value_error)
        self.optimizer.finish_iteration()
        metrics = average_metrics(history)
        if self.uses_actor_critic:
            metrics["policy_drift"] = self._compute_policy_drift(
                tree_index(batch, np.s_[:DRIFT_SEQUENCE_COUNT])
            )
        return metrics

    def update_on_batch(self, batch: SequenceBatch) -> tuple[Metrics, Tensor | None]:
        """Also returns each sequence's largest value error, if replay is prioritized."""
        targets = self.compute_targets(batch)
        metrics = self.take_step(batch, targets)
        if targets.value_error is None or not self.replay.priorities:
            return metrics, None
        return metrics, (targets.value_error * batch.valid).amax(1)

    def _split_transitions(self, batch: SequenceBatch) -> tuple[StepBatch, StepBatch]:
        """The first and the second step of each transition, without observations."""
        steps, first = batch.steps._replace(observation=()), self.model.context - 1
        return tree_index(steps, np.s_[:, first:-1]), tree_index(steps, np.s_[:, first + 1 :])

    @torch.no_grad()
    def compute_targets(self, batch: SequenceBatch) -> Targets:
        if not self.uses_actor_critic:
            return Targets(self.target.encode_steps(batch.steps)[:, self.model.context - 1 :])
        steps, next_steps = self._split_transitions(batch)
        features, latent = self.target.unroll(batch.steps)
        policy, value = self.target.policy(features[:, :-1], steps.action_mask), self.target.value(features)
        log_ratio = policy.log_prob(next_steps.action) - next_steps.log_prob
        if self.cloning:
            log_ratio = self.cloning.fill_log_ratio(log_ratio, next_steps)
        # An invalid transition has a ratio of 0, which also cuts the trace.
        log_ratio = torch.where(batch.valid, log_ratio, -torch.inf)
        returns = compute_vtrace_targets(
            reward=self.model.novelty(self.target.reward_normalizer(next_steps.reward), latent[:, 1:]),
            value=value[:, :-1],
            next_value=value[:, 1:],
            discount=self.gamma * next_steps.continuation,
            trace=torch.full_like(log_ratio, self.config.value_lambda),
            log_ratio=log_ratio,
        )
        return Targets(latent, policy, returns, (returns - value[:, :-1]).abs())

    def take_step(self, batch: SequenceBatch, targets: Targets) -> Metrics:
        terms = self._compute_loss_terms(batch, targets)
        losses = torch.stack([loss for _, loss in terms.values()])
        weight = batch.valid * batch.weight.unsqueeze(1)
        means = losses.flatten(1) @ (weight.flatten() / weight.sum().clamp_min(1e-8))
        weighted = [coef * mean for (coef, _), mean in zip(terms.values(), means.unbind(), strict=True)]
        gradient_norm = self.optimizer.step(torch.stack(weighted).sum())
        self.model.transformer.decay_position_bias(self.optimizer.learning_rate)
        metrics = {f"{name}_loss": mean for name, mean in zip(terms, means.detach(), strict=True)}
        return metrics | {"model_gradient_norm": gradient_norm}

    def _compute_loss_terms(self, batch: SequenceBatch, targets: Targets) -> dict[str, LossTerm]:
        """Each term's coefficient, and its loss per transition [B, length]."""
        model, config = self.model, self.config
        steps, next_steps = self._split_transitions(batch)
        features, online_latent = model.unroll(tree_index(batch.steps, np.s_[:, :-1]))
        prediction = model.predict_transition(features, next_steps.action)
        latent, next_latent = targets.latent[:, :-1], targets.latent[:, 1:]
        logits = model.predict_reward_termination(prediction, latent, next_latent)
        reward_logits = logits.select_reward_logits(next_steps.terminated)
        latent_loss = model.dynamics.compute_latent_loss(
            prediction, latent, next_latent, next_steps.terminated
        )
        reward_target = model.bins.encode(model.reward_normalizer(next_steps.reward))
        terms: dict[str, LossTerm] = {
            "latent": (config.latent_weight, latent_loss),
            "reward": (1.0, soft_cross_entropy(reward_logits, reward_target)),
            "termination": (
                model.dynamics.get_termination_weight(),
                binary_cross_entropy(logits.termination_logit, next_steps.terminated),
            ),
        }
        auxiliary_losses = model.compute_auxiliary_losses(features, targets.latent, steps, next_steps)
        terms |= {name: (1.0, loss) for name, loss in auxiliary_losses.items()}
        observation = tree_index(batch.steps.observation, np.s_[:, model.context - 1 : -1])
        if (loss := model.encoder.compute_reconstruction_loss(online_latent, observation)) is not None:
            terms["reconstruction"] = (config.reconstruction_weight, loss)
        if config.value_weight and targets.value is not None:
            value_target = model.bins.encode(targets.value)
            value_loss = soft_cross_entropy(model.value_logits(features), value_target)
            terms["replay_value"] = (config.value_weight, value_loss)
        if (config.anchor_weight or self.cloning) and targets.reference_policy is not None:
            policy, share = (
                model.policy(features, steps.action_mask),
                self.cloning.share if self.cloning else 0,
            )
            kl = targets.reference_policy.kl_divergence(policy)
            terms["anchor"] = (config.anchor_weight * (1 - share), kl)
            if self.cloning:
                terms["cloning"] = (share, self.cloning.compute_loss(policy, next_steps))
        return terms

    @torch.no_grad()
    def compute_policy_drift(self, batch: SequenceBatch) -> Tensor:
        """The KL divergence by which the whole phase has moved the policy."""
        steps = tree_index(batch.steps, np.s_[:, :-1])
        action_mask = self._split_transitions(batch)[0].action_mask
        before, after = (
            model.policy(model.unroll(steps)[0], action_mask) for model in (self.target, self.model)
        )
        return weighted_mean(before.kl_divergence(after), batch.valid)
