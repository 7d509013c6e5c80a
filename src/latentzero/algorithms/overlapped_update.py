"""Updating the world model on one core while the policy trains on model-generated data on another.

These operations are too small for PyTorch to parallelize, but it releases the GIL in each of them. The two
updates share no mutable state, so the result is the same with a second thread and without: a copy of the
model is updated while the policy trains in the original, and their changes are added afterwards.
"""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from latentzero.algorithms.world_model_update import WorldModelUpdater
from latentzero.core.distributed import get_world_size
from latentzero.core.hardware import get_cpu_count, limit_torch_threads
from latentzero.core.state_dict import copy_tensors
from latentzero.losses.metrics import Metrics
from latentzero.model.world_model import WorldModel

# Both updates change these modules, and this share of the copy's change is added. Both correct the critic's
# error, so the full sum would correct it twice, and oscillate.
SHARED_MODULE_SHARES = {"actor": 1.0, "critic": 0.5}


def can_use_second_thread(threads: int | None, device: torch.device) -> bool:
    """Ranks must reduce their gradients in one order, and a GPU gains nothing from a second thread."""
    return (threads or get_cpu_count()) > 1 and device.type == "cpu" and get_world_size() == 1


def copy_for_update(model: WorldModel) -> WorldModel:
    """The copy shares the novelty bonus, which neither update changes."""
    return copy.deepcopy(model, {id(model.novelty): model.novelty})


class OverlappedUpdater:
    def __init__(self, model: WorldModel, updater: WorldModelUpdater, use_second_thread: bool) -> None:
        """`updater` must own a copy of `model`."""
        self.model, self.updater, self.use_second_thread = model, updater, use_second_thread

    def update(self, num_model_updates: int, update_policy: Callable[[], Metrics]) -> Metrics:
        if not num_model_updates:
            return update_policy()
        weights, updater = self.model.state_dict(), self.updater
        copy_tensors(updater.model.state_dict(), weights)
        rng = np.random.default_rng(updater.replay.rng.integers(2**63))
        update_model = partial(updater.update, num_model_updates, rng)
        if self.use_second_thread:
            metrics = _run_concurrently(update_model, update_policy)
        else:
            metrics = update_model() | update_policy()
        initial_weights = updater.target.state_dict()
        for name, updated in updater.model.state_dict().items():
            if share := SHARED_MODULE_SHARES.get(name.partition(".")[0]):
                weights[name].add_(updated - initial_weights[name], alpha=share)
            else:
                weights[name].copy_(updated)
        return metrics


def _run_concurrently(first: Callable[[], Metrics], second: Callable[[], Metrics]) -> Metrics:
    with (
        limit_torch_threads(max(torch.get_num_threads() // 2, 1)),
        # A new thread adopts PyTorch's thread count when it first queries it.
        ThreadPoolExecutor(1, initializer=torch.get_num_threads) as pool,
    ):
        future = pool.submit(first)
        metrics = second()
    return future.result() | metrics
