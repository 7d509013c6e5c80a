"""Stepping the training envs. Every step goes to replay, and the new transitions come back as a rollout."""

import json
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from latentzero.core.distributed import get_rank
from latentzero.core.graphs import GraphWrapper
from latentzero.core.pytree import tree_index, tree_map, tree_stack
from latentzero.core.seeding import SeedStream, derive_seed
from latentzero.core.state_dict import StateDict, copy_tensors
from latentzero.core.step_batch import StepBatch, split_images
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.data.rollout import PolicyOutput, Rollout, collate_observations
from latentzero.envs.episode_stats import EpisodeStats
from latentzero.envs.timestep import BatchedEnv, TimeStep
from latentzero.model.world_model import LatentState, WorldModel
from latentzero.training import resimulation

MAX_VERIFIED_STEPS = 1000  # of each episode that `find_replay_difference` re-simulates


class Collector:
    def __init__(
        self,
        envs: BatchedEnv,
        model: WorldModel,
        replay: ReplayBuffer,
        seed: int,
        wrap_graph: GraphWrapper,
    ) -> None:
        self.envs, self.model, self.replay, self.seed = envs, model, replay, seed
        self.env_indices = np.arange(envs.num_envs)
        self.episode_counts = np.zeros(envs.num_envs, np.int64)  # An episode's seed derives from its number.
        self.episodes = [EpisodeStats() for _ in self.env_indices]  # The episodes in progress.
        self._step_model_graph = wrap_graph(self._step_model)
        self._encode_frame = (
            wrap_graph(model.encoder.encode_frame) if model.encoder.frame_cache_spec else None
        )

    def reset_envs(self, env_indices: np.ndarray | None = None) -> None:
        """Start new episodes, by default in all envs. Any episode in progress stays in replay, truncated."""
        env_indices = self.env_indices if env_indices is None else env_indices
        timesteps = self.envs.reset(env_indices.tolist(), self._advance_seeds(env_indices))
        self._store_first_steps(env_indices, timesteps)

    @torch.inference_mode()
    def collect(
        self, act: Callable[[LatentState, Tensor | None], PolicyOutput], num_steps: int
    ) -> tuple[Rollout, list[EpisodeStats]]:
        """Take `num_steps` steps in each env. Also returns the episodes that ended."""
        if self.envs.is_interrupted:
            self.restore_envs()
        contexts = self.replay.get_latest_contexts()
        # The key-value cache is rebuilt, because the weights have changed since the last rollout.
        state, steps = self.model.prefill(contexts), tree_index(contexts, np.s_[:, -1])
        transitions, ended_episodes = [], []
        for _ in range(num_steps):
            output = act(state, steps.action_mask)
            timesteps = self.envs.step(self.env_indices.tolist(), output.action.cpu().numpy())
            for episode, timestep in zip(self.episodes, timesteps, strict=True):
                episode.add_step(timestep)
            next_steps = self._store_steps(self.env_indices, timesteps, output)
            next_state = self._step_model_graph(state.kv_cache, next_steps)
            done = np.array([timestep.done for timestep in timesteps])
            done_tensor = torch.from_numpy(done).to(self.replay.device)
            transitions.append(
                Rollout(state.features, steps, output, next_steps, next_state.features, done_tensor)
            )
            state, steps = next_state, next_steps
            if done.any():
                for env_index in self.env_indices[done]:
                    ended_episodes.append(self.episodes[env_index])
                    self.episodes[env_index] = EpisodeStats()
                state, steps = self._reset_done_envs(self.env_indices[done], state, steps)
        return tree_stack(transitions, dim=1), ended_episodes

    @torch.inference_mode()
    def _step_model(self, kv_cache: Tensor, steps: StepBatch) -> LatentState:
        return self.model.step(
            kv_cache, self.model.encoder(steps.observation), steps.action, steps.episode_step
        )

    def _reset_done_envs(
        self, env_indices: np.ndarray, state: LatentState, steps: StepBatch
    ) -> tuple[LatentState, StepBatch]:
        timesteps = self.envs.reset_done(env_indices.tolist(), self._advance_seeds(env_indices))
        if not timesteps:
            return state, steps
        first_steps = self._store_first_steps(env_indices, timesteps)
        index = torch.from_numpy(env_indices).to(self.replay.device)
        first_state = self._step_model(state.kv_cache[index], first_steps)
        state.kv_cache[index] = first_state.kv_cache
        # Out of place, because the rollout still references the final steps.
        fields, steps = tree_map(
            lambda old, new: old.index_copy(0, index, new), (state[:3], steps), (first_state[:3], first_steps)
        )
        return LatentState(*fields, state.kv_cache), steps

    def _get_seed(self, env_index: int, episode_age: int = 0) -> int:
        """Return the seed of the episode in progress, or of the one `episode_age` episodes before it."""
        episode_number = int(self.episode_counts[env_index]) - episode_age
        return derive_seed(self.seed, SeedStream.TRAINING_EPISODES, get_rank(), env_index, episode_number)

    def _advance_seeds(self, env_indices: np.ndarray) -> list[int]:
        self.episode_counts[env_indices] += 1
        return [self._get_seed(env_index) for env_index in env_indices.tolist()]

    def _store_first_steps(self, env_indices: np.ndarray, timesteps: list[TimeStep]) -> StepBatch:
        for env_index in env_indices:
            self.episodes[env_index] = EpisodeStats()
        zero_action = self.replay.storage.action.new_zeros(
            len(env_indices), self.model.action_adapter.action_dim
        )
        return self._store_steps(env_indices, timesteps, PolicyOutput(zero_action, zero_action[:, 0]))

    def _store_steps(
        self, env_indices: np.ndarray, timesteps: list[TimeStep], output: PolicyOutput
    ) -> StepBatch:
        episode_steps = [self.episodes[env_index].length for env_index in env_indices.tolist()]
        reward, terminated, episode_step = (
            torch.from_numpy(array).to(self.replay.device)
            for array in (
                np.array([timestep.reward for timestep in timesteps], np.float32),
                np.array([timestep.terminated for timestep in timesteps]),
                np.array(episode_steps, np.int64),
            )
        )
        observation, action_mask = collate_observations(timesteps, self.replay.device)
        turn_changes = [timestep.turn.has_changed for timestep in timesteps if timestep.turn]
        steps = StepBatch(
            observation=observation,
            action_mask=action_mask,
            action=output.action,
            log_prob=output.log_prob.float(),
            reward=reward,
            terminated=terminated,
            episode_step=episode_step,
            has_turn_changed=terminated.new_tensor(turn_changes) if turn_changes else None,
        )
        images, _ = split_images(self.replay.observation_specs, observation)
        return self.replay.add(
            env_indices, steps, self._encode_frame(*images) if self._encode_frame else None
        )

    # Resuming

    def state_dict(self) -> StateDict:
        return {
            "episode_counts": torch.from_numpy(self.episode_counts),
            "episode_returns": torch.tensor(
                [one.episode_return for one in self.episodes], dtype=torch.float64
            ),
            "episode_infos": json.dumps(
                [[one.last_info, one.info_sums, one.info_counts] for one in self.episodes]
            ),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Replay must be restored first: it has the episodes' lengths. Format 1 has no `episode_infos`."""
        returns = torch.zeros(len(self.episodes), dtype=torch.float64)
        copy_tensors(
            {"episode_counts": torch.from_numpy(self.episode_counts), "episode_returns": returns}, state
        )
        newest_indices = self.replay.to_flat_indices(self.env_indices, self.replay.write_counts - 1)
        lengths = self.replay.read_rows(newest_indices).episode_step.tolist()
        infos = json.loads(state["episode_infos"]) if "episode_infos" in state else [()] * len(lengths)
        self.episodes = [
            EpisodeStats(episode_return, length, *info)
            for episode_return, length, info in zip(returns.tolist(), lengths, infos, strict=True)
        ]

    def restore_envs(self) -> int:
        """Bring each env to its last step in replay. Returns the number of episodes that were truncated."""
        truncated = [
            index
            for index in self.env_indices.tolist()
            if not (self.envs.is_deterministic and self._resimulate_episode(index))
        ]
        if truncated:
            self.reset_envs(np.array(truncated))
        return len(truncated)

    def _resimulate_episode(self, env_index: int) -> bool:
        """Repeat the episode's seed and actions, and verify each step. Pickling loses many envs' state."""
        stop, length = int(self.replay.write_counts[env_index]), self.episodes[env_index].length + 1
        if length > self.replay.capacity_per_env:
            return False
        steps = resimulation.read_steps(self.replay, env_index, stop - length, stop)
        return all(
            not timestep.done and resimulation.is_identical(stored, timestep)
            for stored, timestep in resimulation.resimulate(
                self.envs, env_index, self._get_seed(env_index), steps
            )
        )

    def find_replay_difference(self) -> str | None:
        """Re-simulate env 0's stored episodes that have the extreme rewards, and describe a difference.

        They reach states that a probe does not, such as a goal. Call `restore_envs` before collecting again.
        """
        replay = self.replay
        positions = np.arange(replay.get_oldest_positions()[0], replay.write_counts[0])
        indices = torch.from_numpy(replay.to_flat_indices(np.array(0), positions)).to(replay.device)
        episode_steps = replay.storage.episode_step[indices].cpu().numpy()
        rewards = replay.storage.reward[indices].cpu().numpy()
        has_seed = (
            replay.storage.log_prob[indices].isfinite().cpu().numpy()
        )  # A dataset's episodes have none.
        rows = np.flatnonzero(
            (episode_steps <= MAX_VERIFIED_STEPS) & (positions - episode_steps >= positions[0]) & has_seed
        )
        rows = rows[::-1]  # Of equal rewards, the newest is taken.
        if not len(rows):
            return None
        for row in dict.fromkeys([rows[rewards[rows].argmax()], rows[rewards[rows].argmin()], rows[0]]):
            steps = resimulation.read_steps(
                replay, 0, positions[row] - episode_steps[row], positions[row] + 1
            )
            seed = self._get_seed(0, episode_age=int((episode_steps[row + 1 :] == 0).sum()))
            difference = resimulation.describe_mismatch(self.envs, 0, seed, steps)
            # A difference that does not repeat is the env's own randomness.
            if difference and difference == resimulation.describe_mismatch(self.envs, 0, seed, steps):
                return f"with the seed and actions of a stored episode, {difference}"
        return None
