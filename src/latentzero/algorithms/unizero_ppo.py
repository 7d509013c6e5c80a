"""`unizero_ppo`: PPO on on-policy rollouts, real or imagined. No replayed action ever enters a ratio."""

import torch
from torch import Tensor

from latentzero.algorithms.imagination_update import ImaginationUpdater
from latentzero.algorithms.ppo_update import PPOBatch
from latentzero.core.errors import RunError
from latentzero.core.graphs import GraphWrapper
from latentzero.core.pytree import merge_leading_dims
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.data.rollout import PolicyOutput, Rollout
from latentzero.losses.metrics import Metrics
from latentzero.losses.returns import compute_gae
from latentzero.model.world_model import LatentState


class UniZeroPPO:
    def __init__(self, imagination_updater: ImaginationUpdater, wrap_graph: GraphWrapper) -> None:
        self.imagination_updater, self.updater = imagination_updater, imagination_updater.ppo_updater
        self.model, self.optimizer = self.updater.model, self.updater.optimizer
        self.config, self.generator = self.updater.config, self.updater.generator
        self._sample_action = wrap_graph(self.sample_action)
        self._update_on_rollout = wrap_graph(self.update_on_rollout)

    def set_schedules(self, step: int, is_actor_frozen: bool) -> None:
        self.updater.set_schedules(step, is_actor_frozen)

    def act(self, state: LatentState, action_mask: Tensor | None) -> PolicyOutput:
        return self._sample_action(state.features, action_mask)

    def update_from_rollout(self, rollout: Rollout) -> Metrics:
        metrics = self._update_on_rollout(rollout)
        if not (error := float(metrics.pop("max_ratio_error"))) <= self.config.fresh_ratio_tolerance:
            raise RunError(
                f"the rollout is not on-policy: before the first PPO step, a ratio differed from 1 by "
                f"{error:.3g}, and ppo.fresh_ratio_tolerance is {self.config.fresh_ratio_tolerance:g}"
            )
        return metrics

    def update_from_model(self, replay: ReplayBuffer, num_batches: int) -> Metrics:
        return self.imagination_updater.update(replay, num_batches)

    @torch.inference_mode()
    def sample_action(self, features: Tensor, action_mask: Tensor | None) -> PolicyOutput:
        # In float32, the rounding error varies with the batch size by more than ppo.fresh_ratio_tolerance.
        policy = self.model.policy(features.double(), action_mask)
        action = policy.sample(self.generator)
        return PolicyOutput(action, policy.log_prob(action))

    def update_on_rollout(self, rollout: Rollout) -> Metrics:
        config = self.config
        with torch.no_grad():
            logits, bins = self.model.value_logits(rollout.features), self.model.bins
            value, outlier_scale = bins.decode(logits), bins.compute_outlier_scale(logits)
            reward = self.model.reward_normalizer(rollout.next_steps.reward)
            if self.model.novelty.is_enabled:
                reward = self.model.novelty(reward, self.model.encode_steps(rollout.next_steps))
            advantage = compute_gae(
                reward=reward,
                value=value,
                next_value=self.model.value(rollout.next_features),
                discount=config.gamma * rollout.next_steps.continuation,
                trace=config.gae_lambda * ~rollout.done,
            )
        action, log_prob, _ = rollout.policy_output
        features, weight = rollout.features.double(), rollout.valid.float()
        batch = PPOBatch(
            features, rollout.steps.action_mask, action, log_prob, value, advantage, weight, outlier_scale
        )
        return self.updater.run_epochs(
            merge_leading_dims(batch), config.epochs, config.minibatch_size, is_real=True
        )
