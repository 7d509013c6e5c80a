"""Collective operations for data-parallel training. With a world size of 1, each is a no-op."""

import atexit
import os

import torch
import torch.distributed as dist
from torch import Tensor

from latentzero.core.errors import SettingError


def init_process_group(device: torch.device) -> None:
    """Under torchrun, select this rank's GPU and initialize the process group, which lasts until exit."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ or dist.is_initialized():
        return
    if device.type == "cuda":
        local_rank, device_count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if device.index is not None or local_rank >= device_count:
            raise SettingError(
                "device: under torchrun, expected cpu, or cuda with one GPU per rank; "
                f"got {device} for local rank {local_rank} with {device_count} GPUs"
            )
        torch.cuda.set_device(local_rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def all_reduce_sum(tensor: Tensor) -> Tensor:
    if get_world_size() == 1:
        return tensor
    dist.all_reduce(reduced := tensor.clone())
    return reduced


def all_reduce_mean(tensor: Tensor) -> Tensor:
    return tensor if get_world_size() == 1 else all_reduce_sum(tensor) / get_world_size()


def all_reduce_max(tensor: Tensor) -> Tensor:
    if get_world_size() == 1:
        return tensor
    dist.all_reduce(reduced := tensor.clone(), dist.ReduceOp.MAX)
    return reduced


def all_gather_object[Value](value: Value) -> list[Value]:
    """Return every rank's `value`, in rank order. This is also a barrier."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values
