"""How often each distinct observation occurs among the newest steps in replay."""

import zlib
from itertools import batched
from typing import NamedTuple

import numpy as np

from latentzero.data.replay_buffer import ReplayBuffer

MAX_COUNTED_STEPS = 65_536  # Bounds the time of one call.
HASH_BATCH_SIZE = 1_024


class VisitCounts(NamedTuple):
    indices: np.ndarray  # The flat index of one step with each distinct observation.
    counts: np.ndarray


class VisitCounter:
    """Its only state is a cache of hashes, so a resumed run gets the same counts."""

    def __init__(self, replay: ReplayBuffer) -> None:
        self.replay = replay
        self.hashes = np.zeros(replay.capacity, np.uint32)
        self.hashed_counts = np.zeros_like(replay.write_counts)

    def count_visits(self) -> VisitCounts:
        write_counts = self.replay.write_counts
        first_positions = write_counts - MAX_COUNTED_STEPS // len(write_counts)
        new_indices = self.replay.list_indices(np.maximum(first_positions, self.hashed_counts))
        for batch in batched(new_indices, HASH_BATCH_SIZE, strict=False):
            self._hash_observations(np.array(batch))
        self.hashed_counts = write_counts.copy()
        indices = self.replay.list_indices(first_positions)[::-1]  # `unique` then selects recent steps.
        _, selected, counts = np.unique(self.hashes[indices], return_index=True, return_counts=True)
        return VisitCounts(indices[selected], counts)

    def _hash_observations(self, indices: np.ndarray) -> None:
        leaves = [leaf.cpu().numpy() for leaf in self.replay.read_rows(indices).observation]
        for index, *values in zip(indices, *leaves, strict=True):
            self.hashes[index] = zlib.crc32(b"".join(value.tobytes() for value in values))
