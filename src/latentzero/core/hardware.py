"""Device selection, thread limits and available memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from latentzero.core.errors import SettingError

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def resolve_device(name: str) -> torch.device:
    """Convert "auto", "cpu", "cuda" or "cuda:N" to an available device."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = name.partition(":")[2]
    if int(index or 0) >= torch.cuda.device_count():
        raise SettingError(
            f"device: {name} is not available; PyTorch reports {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", int(index)) if index else torch.device("cuda")


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup for `controller`, in v2 or v1, and its ancestors. Each can set a limit.

    In a container the hierarchy may be mounted at the group itself, so that only the root exists.
    """
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "" or controller in controllers.split(","):
                relative_path = Path(group.lstrip("/"))
                for path in (relative_path, *relative_path.parents):
                    yield CGROUP_ROOT / (controller if controllers else "") / path


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in the files that exist. The value "max", or -1 in cgroup v1, is left out."""
    words = [word for name in file_names for word in _read_words(directory / name)]
    return [int(word) for word in words if word.isdigit()]


def _read_words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on, capped by its cgroups' CPU quotas."""
    cpu_count = os.process_cpu_count() or 1
    for directory in _iter_cgroup_directories("cpu"):
        match _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cpu_count = min(cpu_count, max(quota // period, 1))
    return cpu_count


@contextmanager
def deterministic_cudnn() -> Iterator[None]:
    """Prevent cuDNN from summing convolution gradients in a nondeterministic order."""
    previous_value, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = previous_value


@contextmanager
def limit_torch_threads(num_threads: int) -> Iterator[None]:
    previous_num_threads = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_num_threads)


def get_available_memory() -> int:
    """Return the available memory in bytes, capped by what is left under the limit of each cgroup.

    In a container or a Slurm job, psutil reports the host's memory, but exceeding a limit kills the process.
    """
    available_bytes = psutil.virtual_memory().available
    for directory in _iter_cgroup_directories("memory"):
        for limit_bytes in _read_integers(directory, "memory.max", "memory.limit_in_bytes"):
            words = _read_words(directory / "memory.stat")
            statistics = dict(zip(words[::2], words[1::2], strict=True))
            # The group's usage includes the page cache, which is reclaimed. Anonymous memory is not.
            group_bytes = int(statistics.get("anon") or statistics.get("total_rss") or 0)
            used_bytes = group_bytes or psutil.Process().memory_info().rss
            available_bytes = min(available_bytes, max(limit_bytes - used_bytes, 0))
    return available_bytes
