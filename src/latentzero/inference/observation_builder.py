"""The inverse of `EnvSpecs.parse_observations`: from the model's leaves to a batch in the env's space."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from latentzero.core.space_leaves import LeafPath
from latentzero.core.specs import MASK_KEY, EnvSpecs, Observation


def build_observations(
    space: spaces.Space, specs: EnvSpecs, leaves: Observation, action_mask: np.ndarray | None
) -> Any:
    """Return a new Gymnasium-style batch of elements of `space`. Box values are clipped to its bounds."""
    batch_size, mask_offset = len(leaves[0]), 0
    values_by_path = {
        spec.path: leaf + np.reshape(spec.starts, spec.shape) if spec.starts else leaf
        for spec, leaf in zip(specs.observations, leaves, strict=True)
    }

    def build_node(space: Any, path: LeafPath) -> Any:
        nonlocal mask_offset
        if isinstance(space, spaces.Dict):  # A flat mask is in the order of the sorted keys.
            children = {key: build_node(space[key], (*path, key)) for key in sorted(space.spaces, key=str)}
            return {key: children[key] for key in space.spaces}
        if isinstance(space, spaces.Tuple):
            return tuple(build_node(child, (*path, index)) for index, child in enumerate(space))
        if isinstance(space, spaces.Text):
            return ("",) * batch_size
        if path[:1] == (MASK_KEY,) and action_mask is not None:
            start, mask_offset = mask_offset, mask_offset + math.prod(space.shape)
            values = action_mask[:, start:mask_offset]
        else:
            # A leaf without a spec is empty, or is a mask that has not been predicted yet.
            values = values_by_path[path] if path in values_by_path else np.ones((batch_size, *space.shape))
        values = values.reshape(batch_size, *space.shape)
        if not isinstance(space, spaces.Box):
            return values.astype(space.dtype)
        is_integer = space.low.dtype.kind != "f"
        return (values.round() if is_integer else values).clip(space.low, space.high).astype(space.dtype)

    return build_node(space, ())
