"""Sampling indices in proportion to their priority, in time logarithmic in the capacity."""

import numpy as np

FAN_OUT = 32  # A wide, shallow tree: each level costs one NumPy call for the whole batch.


class SumTree:
    def __init__(self, capacity: int) -> None:
        self.levels: list[np.ndarray] = []  # Each is [nodes, FAN_OUT], leaves first.
        node_count = capacity
        while not self.levels or node_count > 1:
            node_count = -(-node_count // FAN_OUT)
            self.levels.append(np.zeros((node_count, FAN_OUT)))

    @property
    def leaves(self) -> np.ndarray:
        return self.levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self.levels[-1].sum())

    def update(self, indices: np.ndarray, priority: np.ndarray | float) -> None:
        self.leaves[indices] = priority
        # Sums are recomputed, never incremented, so that rounding errors cannot accumulate.
        for children, parents in zip(self.levels, self.levels[1:], strict=False):
            indices = np.unique(indices // FAN_OUT)
            parents.reshape(-1)[indices] = children[indices].sum(1)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        nodes = np.zeros(count, np.int64)
        for level in reversed(self.levels):
            cumulative = level[nodes].cumsum(1)
            nodes = nodes * FAN_OUT + (cumulative <= rng.random((count, 1)) * cumulative[:, -1:]).sum(1)
        return nodes
