"""Training the actor and the critic by PPO on imagined trajectories."""

import torch
from torch import Tensor

from latentzero.algorithms.imagination import compute_return_terms, imagine_trajectories
from latentzero.algorithms.ppo_update import PPOBatch, PPOUpdater
from latentzero.config.schema import ImaginationConfig
from latentzero.core.graphs import GraphWrapper
from latentzero.core.pytree import merge_leading_dims, tree_map
from latentzero.core.step_batch import StepBatch
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.losses.metrics import Metrics, average_metrics, prefix_metrics
from latentzero.losses.pathwise import compute_action_gradients
from latentzero.losses.returns import compute_gae, compute_leave_one_out_baseline


class ImaginationUpdater:
    def __init__(
        self, ppo_updater: PPOUpdater, config: ImaginationConfig, gamma: float, wrap_graph: GraphWrapper
    ) -> None:
        self.ppo_updater, self.config, self.gamma = ppo_updater, config, gamma
        self.model, self.generator = ppo_updater.model, ppo_updater.generator
        self._update_on_contexts = wrap_graph(self.update_on_contexts)

    def update(self, replay: ReplayBuffer, num_batches: int) -> Metrics:
        starts = self.config.starts
        history = [self._update_on_contexts(replay.sample_contexts(starts)) for _ in range(num_batches)]
        return prefix_metrics("imagined", average_metrics(history))

    def update_on_contexts(self, contexts: StepBatch) -> Metrics:
        config, batch = self.config, self._make_batch(contexts)
        return self.ppo_updater.run_epochs(batch, config.epochs, config.minibatch_size, is_real=False)

    def _make_batch(self, contexts: StepBatch) -> PPOBatch:
        config, is_pathwise = self.config, self.config.pathwise_weight > 0
        action_gradient = None
        with torch.enable_grad() if is_pathwise else torch.inference_mode():
            imagination = imagine_trajectories(
                self.model, contexts, config.horizon, config.siblings, self.generator
            )
            trajectory, _, log_prob, actions = imagination
            reward, value, next_value, discount, weight, outlier_scale = compute_return_terms(
                self.model, contexts, imagination, self.gamma
            )
            if is_pathwise:
                action_gradient = compute_action_gradients(
                    actions, reward, value, next_value, discount, config.pathwise_lambda
                )
        with torch.no_grad():
            trace = torch.full_like(reward, self.ppo_updater.config.gae_lambda)
            advantage = compute_gae(reward, value, next_value, discount, trace)
            baseline = compute_leave_one_out_baseline(advantage * weight, config.siblings)
            batch = PPOBatch(
                features=trajectory.features,
                action_mask=trajectory.action_mask,
                action=trajectory.action,
                log_prob=log_prob,
                value=value + baseline,
                advantage=advantage - baseline,
                weight=weight,
                outlier_scale=outlier_scale,
                action_noise=trajectory.action_noise if is_pathwise else None,
                action_gradient=action_gradient,
            )
            return merge_leading_dims(tree_map(Tensor.detach, batch))
