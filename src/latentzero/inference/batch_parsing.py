"""Parsing of a caller's observations and action masks, for one episode or a batch."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentzero.core.pytree import tree_index, tree_map
from latentzero.core.space_leaves import get_leaf
from latentzero.core.specs import MASK_KEY, EnvSpecs, Observation
from latentzero.core.step_batch import ObservationBatch


class ParsedBatch(NamedTuple):
    observation: Observation  # [B, *shape] for each leaf
    action_mask: np.ndarray | None  # [B, mask_size]
    is_batch: bool  # False if the caller's observation had no batch dimension. B is then 1.

    def to_tensors(self, device: torch.device) -> tuple[ObservationBatch, Tensor | None]:
        arrays: Any = self.observation, self.action_mask
        return tree_map(lambda array: torch.from_numpy(array).contiguous().to(device), arrays)


def parse_single(specs: EnvSpecs, observation: Any, action_mask: Any) -> ParsedBatch:
    leaves = tuple([leaf[None] for leaf in specs.parse_observation(observation)])
    if action_mask is None:
        action_mask = _get_observation_mask(specs, observation)
    mask = None if action_mask is None else specs.actions.parse_action_mask(action_mask)[None]
    return ParsedBatch(leaves, mask, is_batch=False)


def parse_single_or_batch(specs: EnvSpecs, observation: Any, action_masks: Any) -> ParsedBatch:
    """`observation` is a batch if its leaves have more dimensions than their spaces."""
    if not _has_batch_dimension(specs, observation):
        return parse_single(specs, observation, action_masks)
    leaves = specs.parse_observations(observation)
    if not (batch_size := len(leaves[0])):
        raise ValueError("observation is an empty batch, expected at least one episode")
    is_in_observation = action_masks is None
    if is_in_observation and (action_masks := _get_observation_mask(specs, observation)) is None:
        return ParsedBatch(leaves, None, is_batch=True)
    if isinstance(action_masks, Mapping) or (is_in_observation and isinstance(action_masks, tuple)):
        action_masks = [tree_index(action_masks, index) for index in range(batch_size)]  # Nested leaves.
    return ParsedBatch(leaves, _parse_action_masks(specs, action_masks, batch_size), is_batch=True)


def _has_batch_dimension(specs: EnvSpecs, observation: Any) -> bool:
    spec = specs.observations[0]
    with suppress(LookupError, TypeError, ValueError):  # Parsing reports a malformed observation.
        return np.ndim(get_leaf(observation, spec.path)) > len(spec.shape)
    return False


def _get_observation_mask(specs: EnvSpecs, observation: Any) -> Any:
    return observation.get(MASK_KEY) if specs.mask_source == "observation" else None


def _parse_action_masks(specs: EnvSpecs, masks: Any, batch_size: int) -> np.ndarray:
    """`masks` is a sequence with one mask per episode."""
    actions = specs.actions
    if len(masks) != batch_size:
        raise ValueError(f"action_masks has length {len(masks)}, expected one mask per episode: {batch_size}")
    if actions.has_discrete and getattr(masks, "shape", ())[1:] == (sum(actions.discrete_sizes),):
        is_legal = np.array(masks, bool)  # A loop over the episodes would cost more than the network.
        if np.logical_or.reduceat(is_legal, actions.offsets, axis=1).all():
            return is_legal
    return np.stack([actions.parse_action_mask(mask) for mask in masks])
