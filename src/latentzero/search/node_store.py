"""The latent states of the nodes of a batch of search trees."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Generator, Tensor

from latentzero.core.graphs import GraphWrapper
from latentzero.core.pytree import tree_map
from latentzero.model.distributions import CandidateActions
from latentzero.model.layers import MASKED_LOGIT
from latentzero.model.world_model import LatentState
from latentzero.search.mcts import RecurrentFnOutput


class Expansion(NamedTuple):
    """The model's predictions for a batch of new nodes."""

    state: LatentState
    candidates: CandidateActions
    value: Tensor
    reward: Tensor
    discount: Tensor


class NodeEvaluator(Protocol):
    def evaluate_roots(
        self, state: LatentState, action_mask: Tensor | None, generator: Generator, explore: bool
    ) -> Expansion: ...

    def expand(
        self, state: LatentState, action: Tensor, generator: Generator, explore: bool
    ) -> Expansion: ...


class NodeStore:
    """Node n of tree b is row `n * max_roots + b` of each array. Each search overwrites the previous one.

    Each key-value pair is stored once, in `kv_pairs`. A node's `kv_cache` holds indices into it: those of
    its parent, with the oldest replaced by the node's own. The arrays stay at one address, so that reading
    the parents, running the model and writing the children are one graph.
    """

    def __init__(
        self, evaluator: NodeEvaluator, roots: LatentState, num_simulations: int, wrap_graph: GraphWrapper
    ) -> None:
        """`roots` gives the shapes, and the largest number of trees."""
        self.evaluator = evaluator
        self.max_roots, self.context, kv_dim = roots.kv_cache.shape
        self.row_count = self.max_roots * (num_simulations + 1)
        self.kv_pairs = roots.kv_cache.new_empty(self.row_count + self.max_roots * self.context, kv_dim)
        kv_indices = torch.arange(self.row_count, len(self.kv_pairs), device=self.kv_pairs.device)
        self.root_kv_indices = kv_indices.view(self.max_roots, self.context)
        self.states = tree_map(self._allocate_array, roots._replace(kv_cache=self.root_kv_indices))
        self.actions = torch.empty(0)  # The first roots' candidates give its shape.
        self._write_roots, self._write_children = (
            wrap_graph(self.write_roots),
            wrap_graph(self.write_children),
        )

    def set_roots(
        self, state: LatentState, action_mask: Tensor | None, generator: Generator, explore: bool
    ) -> tuple[CandidateActions, RecurrentFnOutput]:
        """Start a search. `generator` and `explore` apply to all of its nodes."""
        self.generator, self.explore = generator, explore
        candidates, *predictions = self._write_roots(state, action_mask, generator, explore)
        if not len(self.actions):
            self.actions = self._allocate_array(candidates.actions)
        self.actions[: len(candidates.actions)] = candidates.actions
        return candidates, _to_recurrent_fn_output(*predictions)

    def expand_leaves(self, leaves: np.ndarray) -> RecurrentFnOutput:
        """Compute and store the states of `leaves`. This is the search's `RecurrentFn`."""
        indices = leaves[1:].copy()
        indices[::2] = indices[::2] * self.max_roots + leaves[0]  # The rows of the parents and the children.
        indices_on_device = torch.from_numpy(indices).to(self.kv_pairs.device)
        return _to_recurrent_fn_output(*self._write_children(indices_on_device, self.generator, self.explore))

    @torch.inference_mode()
    def write_roots(
        self, state: LatentState, action_mask: Tensor | None, generator: Generator, explore: bool
    ) -> tuple[CandidateActions, Tensor, Tensor]:
        root_count = len(state.latent)
        self.kv_pairs.narrow(0, self.row_count, root_count * self.context).copy_(state.kv_cache.flatten(0, 1))
        stored = state._replace(kv_cache=self.root_kv_indices[:root_count])
        tree_map(lambda array, values: array[:root_count].copy_(values), self.states, stored)
        expansion = self.evaluator.evaluate_roots(state, action_mask, generator, explore)
        return expansion.candidates, *_pack_predictions(expansion)

    @torch.inference_mode()
    def write_children(self, indices: Tensor, generator: Generator, explore: bool) -> tuple[Tensor, Tensor]:
        parent_rows, action_indices, child_rows = indices
        parent = tree_map(lambda array: array.index_select(0, parent_rows), self.states)
        kv_indices = parent.kv_cache
        kv_cache = self.kv_pairs.index_select(0, kv_indices.flatten()).unflatten(0, kv_indices.shape)
        expansion = self.evaluator.expand(
            parent._replace(kv_cache=kv_cache), self.actions[parent_rows, action_indices], generator, explore
        )
        child, leaf_indices = expansion.state, torch.arange(len(child_rows), device=child_rows.device)
        cache_positions = child.episode_step % self.context
        self.kv_pairs.index_copy_(0, child_rows, child.kv_cache[leaf_indices, cache_positions])
        kv_indices[leaf_indices, cache_positions] = child_rows
        tree_map(
            lambda array, values: array.index_copy_(0, child_rows, values),
            (self.states, self.actions),
            (child._replace(kv_cache=kv_indices), expansion.candidates.actions),
        )
        return _pack_predictions(expansion)

    def _allocate_array(self, root_values: Tensor) -> Tensor:
        return root_values.new_empty(self.row_count, *root_values.shape[1:])


def _pack_predictions(expansion: Expansion) -> tuple[Tensor, Tensor]:
    logits = expansion.candidates.logits
    scalars = torch.stack([expansion.value, expansion.reward, expansion.discount])
    return logits.masked_fill(logits < MASKED_LOGIT / 2, -torch.inf), scalars


def _to_recurrent_fn_output(logits: Tensor, scalars: Tensor) -> RecurrentFnOutput:
    return RecurrentFnOutput(logits.cpu().numpy(), *scalars.cpu().numpy())
