"""The replay buffer: one ring of steps per env, on the training device.

A step is addressed by its env index and its position, the number of steps that the env stored before it.
With a frame cache, the buffer also keeps an encoding of each step's images. The observations that it
returns then hold the recent encodings, followed by the leaves that are not images.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentzero.config.schema import ReplayConfig
from latentzero.core.pytree import tree_map
from latentzero.core.specs import EnvSpecs
from latentzero.core.state_dict import StateDict, copy_tensors
from latentzero.core.step_batch import ObservationBatch, StepBatch, allocate_steps, split_images
from latentzero.data.sum_tree import SumTree

FRAME_ENCODING_BATCH_VALUES = {"cpu": 2**19, "cuda": 2**25}  # On a CPU, a batch must fit in the cache.
FOCUS_SHARE = 0.25  # Of the sampled contexts and sequences, while there is a focus.


class FrameCacheSpec(NamedTuple):
    shape: tuple[int, ...]  # Of one frame's encoding.
    history_length: int  # The number of consecutive encodings in an observation.


class SequenceBatch(NamedTuple):
    steps: StepBatch  # [B, context + length]: `context - 1` steps of context, then `length` transitions.
    valid: Tensor  # [B, length]: False between episodes and past the newest step.
    weight: Tensor  # [B]: the importance weights of prioritized sampling.


class ReplayBuffer:
    def __init__(
        self,
        specs: EnvSpecs,
        config: ReplayConfig,
        num_envs: int,
        context: int,
        device: torch.device,
        seed: int,
    ) -> None:
        self.observation_specs, self.config = specs.observations, config
        self.context, self.device = context, device
        self.capacity_per_env = config.capacity // num_envs
        self.capacity = self.capacity_per_env * num_envs
        self.storage = allocate_steps(specs, self.capacity, device)
        self.write_counts = np.zeros(num_envs, np.int64)
        self.rng = np.random.default_rng(seed)
        stack_length = max(spec.shape[0] if spec.is_frame_stack else 1 for spec in specs.observations)
        self.history_length = context + stack_length - 2  # Earlier steps that a step's features depend on.
        self.priorities = SumTree(self.capacity) if config.priority_exponent else None
        self.max_priority = 1.0
        self.frame_cache: Tensor | None = None
        self.clear_focus()

    # Writing

    def add(
        self, env_indices: np.ndarray, steps: StepBatch, encoded_frames: Tensor | None = None
    ) -> StepBatch:
        """Append one step to the ring of each env, and return the steps as sampling would return them.

        Only the newest frame of a frame stack is stored. A frame cache needs its `encoded_frames`.
        """
        indices = self.to_flat_indices(env_indices, self.write_counts[env_indices])
        observation = tuple(
            leaf[:, -1] if spec.is_frame_stack else leaf
            for spec, leaf in zip(self.observation_specs, steps.observation, strict=True)
        )
        self.write_rows(indices, steps._replace(observation=observation))
        self.write_counts[env_indices] += 1
        if self.priorities:
            wrapped_envs = env_indices[self.write_counts[env_indices] > self.capacity_per_env, None]
            context_only = self.get_oldest_positions()[wrapped_envs] + np.arange(self.history_length)
            self.priorities.update(indices, self.max_priority)
            self.priorities.update(self.to_flat_indices(wrapped_envs, context_only).flatten(), 0.0)
        if self.frame_cache is None:
            return steps
        assert encoded_frames is not None
        self.frame_cache.index_copy_(0, self._to_device(indices), encoded_frames)
        positions = self.write_counts[env_indices] - 1
        return steps._replace(observation=self._read_observations(env_indices, positions, steps.episode_step))

    def write_rows(self, indices: np.ndarray, steps: StepBatch) -> None:
        index = self._to_device(indices)
        tree_map(lambda array, values: array.index_copy_(0, index, values), self.storage, steps)

    def update_priorities(self, indices: np.ndarray, error: Tensor) -> None:
        if self.priorities:
            priority = (error.cpu().numpy().astype(np.float64) + 1e-3) ** self.config.priority_exponent
            self.priorities.update(indices, priority)
            self.max_priority = max(self.max_priority, float(priority.max()))

    def allocate_frame_cache(self, spec: FrameCacheSpec) -> None:
        self.frame_cache = torch.empty(self.capacity, *spec.shape, device=self.device)
        self._frame_history_length = spec.history_length
        self.history_length = max(self.history_length, self.context + spec.history_length - 2)

    def refresh_frame_cache(self, encode_frame: Callable[..., Tensor]) -> None:
        """`encode_frame` takes one argument per image leaf. Of a frame stack it gets the newest 2 frames."""
        assert self.frame_cache is not None
        spans = zip(self.get_oldest_positions().tolist(), self.write_counts.tolist(), strict=True)
        observation_size = sum(spec.size for spec in self.observation_specs)
        batch_size = max(FRAME_ENCODING_BATCH_VALUES[self.device.type] // observation_size, 1)
        for env_index, (first, end) in enumerate(spans):
            for start in range(first, end, batch_size):
                env_indices, positions = np.array(env_index), np.arange(start, min(start + batch_size, end))
                indices = self.to_flat_indices(env_indices, positions)
                gather = self._make_gather_fn(indices)
                images = [
                    self._read_stack(
                        array,
                        env_indices,
                        positions,
                        gather(self.storage.episode_step),
                        2,
                        spec.repeats_first_frame,
                    )
                    if spec.is_frame_stack
                    else gather(array)
                    for spec, array in zip(self.observation_specs, self.storage.observation, strict=True)
                    if spec.kind == "image"
                ]
                self.frame_cache.index_copy_(0, self._to_device(indices), encode_frame(*images))

    # Sampling

    def set_focus(self, indices: np.ndarray) -> None:
        """Oversample the steps that led to those at `indices`, which makes the model optimistic."""
        self._focus_indices = indices

    def clear_focus(self) -> None:
        self.set_focus(np.zeros(0, np.int64))

    def find_positive_rewards(self) -> np.ndarray:
        indices = self.list_indices()
        return indices[self._make_gather_fn(indices)(self.storage.reward).cpu().numpy() > 0]

    def sample_contexts(self, count: int) -> StepBatch:
        """[count, context]"""
        return self.read(*self._sample_training_indices(count, self.rng))

    def sample_sequences(
        self, count: int, length: int, rng: np.random.Generator | None = None
    ) -> tuple[SequenceBatch, np.ndarray]:
        """`count` sequences of `length` transitions, and the flat indices that they start at."""
        if self.priorities:
            indices = self.priorities.sample(count, rng or self.rng)
            env_indices, positions = self.from_flat_indices(indices)
            weight = self.priorities.leaves[indices] ** -self.config.importance_exponent
        else:
            env_indices, positions = self._sample_training_indices(count, rng or self.rng)
            weight = np.ones(count)
        steps = self.read(env_indices, positions, num_future_steps=length)
        is_stored = positions[:, None] + np.arange(1, length + 1) < self.write_counts[env_indices, None]
        valid = self._to_device(is_stored) & (steps.episode_step[:, self.context :] > 0)
        batch = SequenceBatch(steps, valid, self._to_device(weight / weight.mean()).float())
        return batch, self.to_flat_indices(env_indices, positions)

    def sample_observations(self, count: int) -> ObservationBatch:
        """[count], sampled uniformly."""
        return self.read_observations(*self._sample_indices(count))

    def sample_leaf(self, count: int, leaf_index: int) -> Tensor:
        """[count, *stored shape] of one observation leaf, sampled uniformly."""
        indices = self.to_flat_indices(*self._sample_indices(count))
        return self._make_gather_fn(indices)(self.storage.observation[leaf_index])

    def sample_frame_sequences(self, count: int, length: int) -> Tensor:
        """[count, length, height, width] of a frame stack's frames, sampled uniformly.

        An episode's first frame pads the start, so that every difference between frames is motion.
        """
        env_indices, positions = self._sample_indices(count)
        gather = self._make_gather_fn(self.to_flat_indices(env_indices, positions))
        offsets = np.minimum(
            np.arange(length)[::-1], gather(self.storage.episode_step).cpu().numpy()[:, None]
        )
        indices = self.to_flat_indices(env_indices[:, None], positions[:, None] - offsets)
        return self._make_gather_fn(indices)(self.storage.observation[0])

    def _sample_training_indices(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        env_indices, positions = self._sample_indices(count, self.config.recency, rng)
        if len(self._focus_indices):
            indices = rng.choice(self._focus_indices, int(FOCUS_SHARE * count))
            envs, ends = self.from_flat_indices(indices)
            # The distance to the focused step is log-uniform within its episode.
            lengths = self._make_gather_fn(indices)(self.storage.episode_step).cpu().numpy()
            starts = ends - ((lengths + 1) ** rng.random(len(indices))).astype(np.int64)
            env_indices[: len(indices)] = envs
            positions[: len(indices)] = np.maximum(starts, self._get_first_valid_positions()[envs])
        return env_indices, positions

    def _sample_indices(
        self, count: int, recency: float = 1.0, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Env indices and positions. A sample's relative age is a uniform variate to the power `recency`."""
        sizes = self.write_counts - self._get_first_valid_positions()
        ends = sizes.cumsum()
        samples = (rng or self.rng).integers(ends[-1], size=count)
        env_indices = ends.searchsorted(samples, side="right")
        offsets = ends[env_indices] - 1 - samples
        offsets = (offsets * (offsets / sizes[env_indices]) ** (recency - 1)).astype(np.int64)
        return env_indices, self.write_counts[env_indices] - 1 - offsets

    # Reading

    def get_latest_contexts(self) -> StepBatch:
        """[num_envs, context]: the context of each episode in progress."""
        return self.read(np.arange(len(self.write_counts)), self.write_counts - 1)

    def read(self, env_indices: np.ndarray, positions: np.ndarray, num_future_steps: int = 0) -> StepBatch:
        """[B, context + num_future_steps]: the context of each position, then the steps after it.

        Positions outside the stored range are clamped to it. `episode_step` masks them in attention.
        """
        env_indices, newest = env_indices[:, None], self.write_counts[env_indices, None] - 1
        positions = np.clip(positions[:, None] + np.arange(1 - self.context, num_future_steps + 1), 0, newest)
        gather = self._make_gather_fn(self.to_flat_indices(env_indices, positions))
        steps = tree_map(gather, self.storage._replace(observation=()))
        return steps._replace(observation=self._read_observations(env_indices, positions, steps.episode_step))

    def read_observations(self, env_indices: np.ndarray, positions: np.ndarray) -> ObservationBatch:
        gather = self._make_gather_fn(self.to_flat_indices(env_indices, positions))
        return self._read_observations(env_indices, positions, gather(self.storage.episode_step))

    def read_rows(self, indices: np.ndarray) -> StepBatch:
        """[*indices.shape]: steps as they are stored."""
        return tree_map(self._make_gather_fn(indices), self.storage)

    def _read_observations(
        self, env_indices: np.ndarray, positions: np.ndarray, episode_step: Tensor
    ) -> ObservationBatch:
        if self.frame_cache is not None:
            length = self._frame_history_length
            history = self._read_stack(self.frame_cache, env_indices, positions, episode_step, length)
            _, other_arrays = split_images(self.observation_specs, self.storage.observation)
            return history, *map(
                self._make_gather_fn(self.to_flat_indices(env_indices, positions)), other_arrays
            )
        return tuple(
            self._read_stack(
                array, env_indices, positions, episode_step, spec.shape[0], spec.repeats_first_frame
            )
            if spec.is_frame_stack
            else self._make_gather_fn(self.to_flat_indices(env_indices, positions))(array)
            for spec, array in zip(self.observation_specs, self.storage.observation, strict=True)
        )

    def _read_stack(
        self,
        array: Tensor,
        env_indices: np.ndarray,
        positions: np.ndarray,
        episode_step: Tensor,
        length: int,
        repeats_first: bool = False,
    ) -> Tensor:
        """The last `length` entries of `array` up to each position.

        Those before its episode are zero, or with `repeats_first` the episode's first entry.
        """
        offsets = np.arange(length)[::-1].copy()
        if repeats_first:
            offsets = np.minimum(offsets, episode_step.cpu().numpy()[..., None])
        indices = self.to_flat_indices(env_indices[..., None], np.maximum(positions[..., None] - offsets, 0))
        in_episode = episode_step.unsqueeze(-1) >= self._to_device(offsets)
        return self._make_gather_fn(indices)(array).mul_(
            in_episode.view(*indices.shape, *[1] * (array.dim() - 1))
        )

    # Addressing

    def to_flat_indices(self, env_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return env_indices * self.capacity_per_env + positions % self.capacity_per_env

    def list_indices(self, min_positions: np.ndarray | int = 0) -> np.ndarray:
        """The flat indices of the steps that can be sampled, from each env's `min_positions` on."""
        starts = np.maximum(self._get_first_valid_positions(), min_positions)
        spans = enumerate(zip(starts, self.write_counts, strict=True))
        return np.concatenate([self.to_flat_indices(np.array(env), np.arange(*span)) for env, span in spans])

    def from_flat_indices(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `to_flat_indices`, for stored steps."""
        env_indices = indices // self.capacity_per_env
        newest = self.write_counts[env_indices] - 1
        return env_indices, newest - (newest - indices) % self.capacity_per_env

    def get_oldest_positions(self) -> np.ndarray:
        return np.maximum(self.write_counts - self.capacity_per_env, 0)

    def _get_first_valid_positions(self) -> np.ndarray:
        """Once a ring has wrapped, its oldest steps have lost their context and serve only as context."""
        has_wrapped = self.write_counts > self.capacity_per_env
        return np.where(has_wrapped, self.get_oldest_positions() + self.history_length, 0)

    def _make_gather_fn(self, indices: np.ndarray) -> Callable[[Tensor], Tensor]:
        index = self._to_device(indices.reshape(-1))
        return lambda array: array.index_select(0, index).view(*indices.shape, *array.shape[1:])

    def _to_device(self, array: np.ndarray) -> Tensor:
        """Does not wait for the GPU's queue. CUDA copies unpinned memory before the call returns."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    # State. The stored steps are not part of it: checkpoints save them incrementally, by `read_rows`.

    def state_dict(self) -> StateDict:
        rng_state = json.dumps(self.rng.bit_generator.state)  # As text, since it holds 128-bit integers.
        return self._get_tensors() | {"max_priority": self.max_priority, "rng": rng_state}

    def load_state_dict(self, state: StateDict) -> None:
        copy_tensors(self._get_tensors(), state)
        self.max_priority, self.rng.bit_generator.state = state["max_priority"], json.loads(state["rng"])

    def _get_tensors(self) -> StateDict:
        levels = self.priorities.levels if self.priorities else []
        arrays = {f"priorities.{depth}": level for depth, level in enumerate(levels)}
        return tree_map(torch.from_numpy, {"write_counts": self.write_counts} | arrays)
