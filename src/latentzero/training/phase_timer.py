"""The duration of each phase of an iteration."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class PhaseTimer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = {}  # Of each phase's latest run, by log key.

    @contextmanager
    def time_phase(self, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds[f"{name}_seconds"] = time.perf_counter() - start_time
