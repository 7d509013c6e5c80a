"""Independent random streams derived from one seed.

With `seed + index`, the runs with seeds 0 and 1 would share streams, so (seed, stream, index) is hashed.
"""

from enum import IntEnum

import numpy as np


class SeedStream(IntEnum):
    WEIGHTS = 0
    LEARNING = 1
    REPLAY = 2
    TRAINING_EPISODES = 3
    EVALUATION_EPISODES = 4
    DATASET_EPISODES = 5


def derive_seed(seed: int, stream: SeedStream, *index: int) -> int:
    """Return the seed of item `index` of `stream`. It has 31 bits, which every env accepts."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream, *index)).generate_state(1)[0] >> 1)


def derive_evaluation_seeds(seed: int, num_episodes: int) -> list[int]:
    return [derive_seed(seed, SeedStream.EVALUATION_EPISODES, episode) for episode in range(num_episodes)]
