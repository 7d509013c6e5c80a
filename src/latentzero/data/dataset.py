"""A dataset of logged episodes: reading it, identifying it, and writing it to replay."""

import hashlib
import heapq
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latentzero.core.errors import SettingError
from latentzero.core.extras import require_extra
from latentzero.core.pytree import tree_index, tree_leaves, tree_map
from latentzero.core.specs import EnvSpecs
from latentzero.core.step_batch import StepBatch
from latentzero.data.episodes import check_single_player, parse_episode
from latentzero.data.replay_buffer import ReplayBuffer

type DatasetLike = str | os.PathLike[str] | Iterable[Any]
EPISODES_PER_CHUNK = 256  # Short episodes are concatenated, because a tensor's header outweighs a few steps.


def open_episodes(source: DatasetLike) -> Iterable[Any]:
    """A string is the directory or the id of a local Minari dataset. Nothing is downloaded."""
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise SettingError(
                f"dataset: expected a list of episodes or a Minari dataset, got {type(source).__name__}"
            )
        return source
    require_extra("minari", "A Minari dataset")
    import minari

    name = os.fspath(source)
    path = Path(name).expanduser()
    try:
        for directory in (path / "data", path):
            if (directory / "metadata.json").is_file():
                return minari.MinariDataset(directory)
        return minari.load_dataset(name, download=False)
    except FileNotFoundError:
        raise SettingError(
            f"dataset: expected the directory or id of a local Minari dataset, got {name!r}. "
            "`minari list local` lists the ids, and `minari download` fetches a public one."
        ) from None
    except (KeyError, ValueError) as error:
        raise SettingError(f"dataset: cannot read {name!r}: {error!r}") from None


def iter_parsed_episodes(source: DatasetLike, specs: EnvSpecs) -> Iterator[StepBatch]:
    check_single_player(specs)
    index = -1
    for index, episode in enumerate(open_episodes(source)):
        try:
            steps = parse_episode(specs, episode)
        except ValueError as error:
            raise SettingError(f"dataset: episode {index}: {error}") from None
        yield steps
    if index < 0:
        raise SettingError("dataset: expected at least one episode, got none")


def _drop_stacked_frames(steps: StepBatch, specs: EnvSpecs) -> StepBatch:
    """Replay stores only the newest frame of a stack."""
    pairs = zip(specs.observations, steps.observation, strict=True)
    return steps._replace(
        observation=tuple(leaf[:, -1].clone() if spec.is_frame_stack else leaf for spec, leaf in pairs)
    )


class Dataset:
    def __init__(
        self, source: DatasetLike, specs: EnvSpecs, num_rings: int, clip_rewards: bool = False
    ) -> None:
        """Validate every episode, and assign it whole to the shortest of replay's `num_rings` rings."""
        self.chunks: list[tuple[int, StepBatch]] = []  # (ring index, consecutive episodes)
        self.lengths: list[int] = []  # the number of actions of each episode
        ring_heap, checksum, total_reward = [(0, index) for index in range(num_rings)], hashlib.sha256(), 0.0
        stored_episodes = (
            _drop_stacked_frames(steps, specs) for steps in iter_parsed_episodes(source, specs)
        )
        for episodes in batched(stored_episodes, EPISODES_PER_CHUNK, strict=False):
            episodes_by_ring: dict[int, list[StepBatch]] = {}
            for steps in episodes:
                size, ring_index = ring_heap[0]
                heapq.heapreplace(ring_heap, (size + len(steps.reward), ring_index))
                self.lengths.append(len(steps.reward) - 1)
                total_reward += float(steps.reward.sum())
                if clip_rewards:
                    steps.reward.sign_()
                episodes_by_ring.setdefault(ring_index, []).append(steps)
            for ring_index, members in episodes_by_ring.items():
                chunk = tree_map(lambda *leaves: torch.cat(leaves), *members)
                self.chunks.append((ring_index, chunk))
                for leaf in tree_leaves(chunk):
                    checksum.update(leaf.contiguous().numpy().data)
        self.max_ring_size = max(ring_heap)[0]
        self.step_count = sum(self.lengths)
        self.mean_return = total_reward / len(self.lengths)
        self.fingerprint = (
            f"{self.step_count:,} steps in {len(self.lengths):,} episodes "
            f"(checksum {checksum.hexdigest()[:16]})"
        )

    def move_to(self, replay: ReplayBuffer) -> None:
        """Append the episodes to `replay`, whose rings must have room, and release this object's copy."""
        self.chunks.reverse()
        while self.chunks:
            ring_index, steps = self.chunks.pop()
            positions = replay.write_counts[ring_index] + np.arange(len(steps.reward))
            indices = replay.to_flat_indices(np.array(ring_index), positions)
            replay.write_rows(indices, tree_map(lambda leaf: leaf.to(replay.device), steps))
            replay.write_counts[ring_index] += len(indices)
            if replay.priorities:
                replay.priorities.update(indices, replay.max_priority)


def iter_transitions(replay: ReplayBuffer, max_count: int) -> Iterator[tuple[StepBatch, StepBatch]]:
    """Yield the first and second steps of every transition in a replay that has not wrapped, in batches."""
    for ring_index, size in enumerate(replay.write_counts.tolist()):
        for start in range(0, size - 1, max_count):
            window = replay.read(np.array([ring_index]), np.array([start]), min(max_count, size - 1 - start))
            steps = tree_index(window, np.s_[0, replay.context - 1 :])
            if len(index := steps.episode_step[1:].nonzero().squeeze(1)):
                yield tree_index(steps, index), tree_index(steps, index + 1)
