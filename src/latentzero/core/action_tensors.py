"""`to_env_action` on tensors, for tracing. Envs use the NumPy form, which is faster on single actions."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentzero.core.action_specs import ActionSpec, ContinuousActionSpec, DiscreteActionSpec


def to_env_tensors(spec: ActionSpec, action: Tensor) -> list[Tensor]:
    """[..., action_dim] -> [..., *leaf shape] in the leaf's dtype, for each of `spec.leaves`."""
    tensors = []
    for leaf in spec.leaves:
        columns = action[..., leaf.columns]
        if isinstance(leaf.spec, DiscreteActionSpec):
            values = columns.long() + torch.tensor(leaf.spec.starts, device=action.device)
        else:
            values = _squash(leaf.spec, columns)
        dtype = getattr(torch, leaf.spec.dtype)
        tensors.append(values.to(dtype).reshape((*action.shape[:-1], *leaf.spec.shape)))
    return tensors


def _squash(spec: ContinuousActionSpec, action: Tensor) -> Tensor:
    low, high, minimum, maximum = torch.tensor(
        [bounds.tolist() for bounds in (*spec.squash_range, *spec.clip_range)],
        dtype=torch.float64,
        device=action.device,
    )
    has_low, has_high = torch.tensor(np.isfinite([spec.low, spec.high]).tolist(), device=action.device)
    # Computed in float32, because many runtimes have no float64 kernels for sigmoid and softplus.
    unbounded, fraction, low_offset, high_offset = torch.stack(
        [action, (2 * action).sigmoid(), F.softplus(action), F.softplus(-action)]
    ).double()
    values = torch.where(
        has_low,
        torch.where(has_high, low * (1 - fraction) + high * fraction, low + low_offset),
        torch.where(has_high, high - high_offset, unbounded),
    )
    return (values.round() if spec.is_integer else values).maximum(minimum).minimum(maximum)
