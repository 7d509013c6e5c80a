"""Keeping the first episodes that an evaluation plays, as data that the model is never trained on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from latentzero.core.step_batch import get_bytes_per_step
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.data.rollout import collate_observations
from latentzero.envs.timestep import BatchedEnv, TimeStep
from latentzero.model.world_model import WorldModel

MAX_EPISODES = 8
MAX_EPISODE_STEPS = 500
MAX_STORED_BYTES = 16_000_000


class RecordedStep(NamedTuple):
    timestep: TimeStep
    action: np.ndarray  # That led to `timestep`.
    episode_step: int


class EpisodeRecorder:
    """A `BatchedEnv` that passes every call on to `envs`."""

    def __init__(self, envs: BatchedEnv) -> None:
        self.envs = envs
        affordable_steps = MAX_STORED_BYTES // (MAX_EPISODES * get_bytes_per_step(envs.specs))
        self.max_episode_steps = max(min(MAX_EPISODE_STEPS, affordable_steps), 2)
        self.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.envs, name)

    def clear(self) -> None:
        self.episodes: list[list[RecordedStep]] = []
        self._episodes_by_env: dict[int, list[RecordedStep]] = {}

    def reset(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        timesteps = self.envs.reset(env_indices, seeds)
        zero_action = np.zeros(self.envs.specs.actions.action_dim)
        for env_index, timestep in zip(env_indices, timesteps, strict=True):
            self._episodes_by_env.pop(env_index, None)
            if len(self.episodes) < MAX_EPISODES:
                self.episodes.append([RecordedStep(timestep, zero_action, 0)])
                self._episodes_by_env[env_index] = self.episodes[-1]
        return timesteps

    def step(self, env_indices: Sequence[int], actions: np.ndarray) -> list[TimeStep]:
        timesteps = self.envs.step(env_indices, actions)
        for env_index, timestep, action in zip(env_indices, timesteps, actions, strict=True):
            if (episode := self._episodes_by_env.get(env_index)) and len(episode) < self.max_episode_steps:
                episode.append(RecordedStep(timestep, action.copy(), len(episode)))
        return timesteps

    def make_replay(self, model: WorldModel, training_replay: ReplayBuffer) -> ReplayBuffer:
        """Return one ring of the episodes, then one step of padding that marks the end of the last."""
        specs, device = self.envs.specs, training_replay.device
        steps = [step for episode in [*self.episodes, self.episodes[0][:1]] for step in episode]
        config = training_replay.config.model_copy(update={"capacity": len(steps), "priority_exponent": 0})
        replay = ReplayBuffer(specs, config, 1, model.context, device, seed=0)
        timesteps = [
            step.timestep._replace(
                observation=tuple(
                    leaf[-1] if spec.is_frame_stack else leaf
                    for spec, leaf in zip(specs.observations, step.timestep.observation, strict=True)
                )
            )
            for step in steps
        ]
        observation, action_mask = collate_observations(timesteps, device)
        storage = replay.storage

        def to_tensor(values: list[Any], like: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.array(values)).to(like)

        turn_changes = [timestep.turn.has_changed for timestep in timesteps if timestep.turn]
        replay.storage = storage._replace(
            observation=observation,
            action_mask=action_mask,
            action=to_tensor([step.action for step in steps], storage.action),
            log_prob=storage.log_prob.zero_(),
            reward=to_tensor([timestep.reward for timestep in timesteps], storage.reward),
            terminated=to_tensor([timestep.terminated for timestep in timesteps], storage.terminated),
            episode_step=to_tensor([step.episode_step for step in steps], storage.episode_step),
            has_turn_changed=to_tensor(turn_changes, storage.terminated) if turn_changes else None,
        )
        replay.write_counts[0] = len(steps)
        if frame_cache_spec := model.encoder.frame_cache_spec:
            replay.allocate_frame_cache(frame_cache_spec)
            replay.refresh_frame_cache(model.encoder.encode_frame)
        return replay
