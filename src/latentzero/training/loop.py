"""One training iteration: collect a rollout, then update. It knows nothing of files or evaluation."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from latentzero.config.schema import Config
from latentzero.core.distributed import get_rank, get_world_size
from latentzero.core.errors import RunError
from latentzero.core.hardware import deterministic_cudnn
from latentzero.core.seeding import SeedStream, derive_seed
from latentzero.core.state_dict import StateDict, add_prefix, select_prefix
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.envs.episode_stats import summarize_episodes
from latentzero.envs.timestep import BatchedEnv
from latentzero.losses.metrics import Metrics
from latentzero.runs.status import OFFLINE_ITERATION_KEY
from latentzero.training.collector import Collector
from latentzero.training.learner import Learner
from latentzero.training.model_accuracy import measure_model_accuracy


class TrainingLoop:
    def __init__(
        self, config: Config, envs: BatchedEnv, device: torch.device, custom_encoder: nn.Module | None = None
    ) -> None:
        self.config = config
        # Once glibc has freed a large block, it keeps blocks up to that size for reuse (mallopt(3)). Until
        # then it returns each batch of frames to the system, and page faults outweigh the arithmetic.
        np.empty(31 << 20, np.uint8)
        replay_seed = derive_seed(config.seed, SeedStream.REPLAY, get_rank())
        self.replay = ReplayBuffer(
            envs.specs, config.replay, config.n_envs, config.context, device, replay_seed
        )
        self.learner = Learner(envs.specs, self.replay, config, custom_encoder)
        self.collector = Collector(
            envs, self.learner.model, self.replay, config.seed, self.learner.wrap_graph
        )

    @property
    def env_step(self) -> int:
        return self.learner.env_step

    @property
    def is_offline(self) -> bool:
        """Whether the next iteration trains on the dataset alone."""
        return self.learner.offline_iteration < self.config.total_offline_iterations

    @deterministic_cudnn()
    def run_iteration(self) -> dict[str, Any]:
        """Returns the iteration's record for `metrics.jsonl`."""
        if self.is_offline:
            metrics = self._check_finite(self.learner.update_offline())
            position = {"env_step": 0, OFFLINE_ITERATION_KEY: self.learner.offline_iteration}
            return position | summarize_episodes([]) | metrics | self.learner.timer.seconds
        config, start, timer = self.config, self.env_step, self.learner.timer
        if config.init_from and not start:  # The evaluation at step 0 was of the unchanged agent.
            self.learner.soften_policy(self.collector.envs.specs.actions.discrete_sizes)
        remaining_steps = math.ceil((config.max_env_step - start) / (config.n_envs * get_world_size()))
        num_steps = min(config.rollout_steps, remaining_steps)
        with timer.time_phase("collect"):
            exploration_metrics = self.learner.prepare_collection()
            rollout, episodes = self.collector.collect(self.learner.algorithm.act, num_steps)
        metrics = measure_model_accuracy(self.learner, num_steps)  # The rollout is still held out.
        metrics |= self._check_finite(self.learner.update(rollout))
        return {
            "env_step": self.env_step,
            **summarize_episodes(episodes),
            **exploration_metrics,
            **metrics,
            "steps_per_second": (self.env_step - start) / sum(timer.seconds.values()),
            **timer.seconds,
        }

    def _check_finite(self, metrics: Metrics) -> dict[str, float]:
        values = {name: float(value) for name, value in metrics.items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise RunError(f"training diverged at step {self.env_step}: {name} is {value}")
        return values

    def state_dict(self) -> StateDict:
        state = add_prefix("replay", self.replay.state_dict()) | add_prefix(
            "collector", self.collector.state_dict()
        )
        return self.learner.state_dict() | state

    def load_state_dict(self, state: StateDict) -> None:
        """The stored steps must already be in replay."""
        self.replay.load_state_dict(select_prefix("replay", state))
        self.collector.load_state_dict(select_prefix("collector", state))
        self.learner.load_state_dict(state)
