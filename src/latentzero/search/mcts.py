"""Batched Gumbel and pUCT search. The model is accessed only through the roots and a recurrent function."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from latentzero.model.value_bins import MAX_IMAGINED_REWARD
from latentzero.search.tree import Tree, backup, get_root_statistics, init_tree, select_leaves

DIRICHLET_ALPHA = 0.3


class RecurrentFnOutput(NamedTuple):
    """The model's predictions for M nodes with K actions. `reward` and `discount` are unused for roots."""

    logits: np.ndarray  # [M, K]: prior log-probabilities; -inf for illegal actions
    value: np.ndarray  # [M]
    reward: np.ndarray  # [M]
    discount: np.ndarray  # [M]


# The argument is [4, M]: the (batch, parent, action, node) indices of each leaf to expand.
RecurrentFn = Callable[[np.ndarray], RecurrentFnOutput]


class SearchOutput(NamedTuple):
    action_index: np.ndarray  # [B]: the selected action
    action_weights: np.ndarray  # [B, K]: the improved policy, which is the training target
    behavior_probs: np.ndarray  # [B, K]: the distribution of `action_index` during exploration
    value: np.ndarray  # [B]: the value of the improved policy
    visit_counts: np.ndarray  # [B, K]
    q_values: np.ndarray  # [B, K]


@cache
def get_sequential_halving_schedule(num_candidates: int, num_simulations: int) -> tuple[int, ...]:
    """Return the number of root actions that each round visits.

    The simulations are divided evenly among phases, and each phase eliminates the worse half of the actions.
    """
    num_considered = min(num_candidates, num_simulations)
    if num_considered == 1:
        return (1,)
    num_phases, remaining_simulations, schedule = math.ceil(math.log2(num_considered)), num_simulations, []
    while remaining_simulations:
        for _ in range(max(num_simulations // (num_phases * num_considered), 1)):
            schedule.append(min(num_considered, remaining_simulations))
            remaining_simulations -= schedule[-1]
        num_considered = max(num_considered // 2, 2)
    return tuple(round_size for round_size in schedule if round_size)


def gumbel_search(
    roots: RecurrentFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    rng: np.random.Generator | None,
    q_floor: float = 0.0,
) -> SearchOutput:
    """Search with sequential halving at the root. If `rng` is None, selection is greedy, without noise."""
    noise = np.zeros(roots.logits.shape) if rng is None else rng.gumbel(size=roots.logits.shape)
    legal_counts = np.isfinite(roots.logits).sum(1)
    num_considered = np.zeros((num_simulations, len(legal_counts)), np.int64)
    for legal_count in set(legal_counts.tolist()):
        schedule = get_sequential_halving_schedule(legal_count, num_simulations)
        num_considered[: len(schedule), legal_counts == legal_count] = np.array(schedule)[:, None]
    tree = init_tree(roots.logits, roots.value, num_simulations, q_floor)
    visit_counts, q_values, improved_logits = _run_simulations(
        tree, recurrent_fn, True, noise, num_considered[num_considered.any(1)]
    )
    action_weights = _softmax(improved_logits)
    # The last round may have visited only one of the two remaining actions, so both stay considered.
    second_highest_count = np.sort(visit_counts, 1)[:, -2:][:, :1].clip(1)
    is_considered = visit_counts >= np.minimum(second_highest_count, visit_counts.max(1, keepdims=True))
    action_index = np.where(is_considered, improved_logits + noise, -np.inf).argmax(1)
    value = (action_weights * q_values).sum(1)
    return SearchOutput(action_index, action_weights, action_weights, value, visit_counts, q_values)


def puct_search(
    roots: RecurrentFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    rng: np.random.Generator | None,
    root_noise: float,
    temperature: float,
) -> SearchOutput:
    """Search as in MuZero. If `rng` is None, there is no noise and the most visited action is selected."""
    is_legal = np.isfinite(roots.logits)
    if rng is not None:
        noise = (rng.gamma(DIRICHLET_ALPHA, size=is_legal.shape) + 1e-30) * is_legal
        prior = (1 - root_noise) * np.exp(roots.logits) + root_noise * noise / noise.sum(1, keepdims=True)
        roots = roots._replace(logits=_safe_log(prior))
    num_considered = np.ones((num_simulations, len(is_legal)), np.int64)
    tree = init_tree(roots.logits, roots.value, num_simulations)
    visit_counts, q_values, _ = _run_simulations(
        tree, recurrent_fn, False, np.zeros(is_legal.shape), num_considered
    )
    action_weights = visit_counts / num_simulations
    behavior_probs = _softmax(_safe_log(visit_counts) / temperature)
    if rng is None:
        is_most_visited = visit_counts == visit_counts.max(1, keepdims=True)
        action_index = np.where(is_most_visited, q_values, -np.inf).argmax(1)
    else:
        action_index = (_safe_log(behavior_probs) + rng.gumbel(size=is_legal.shape)).argmax(1)
    value = (action_weights * q_values).sum(1)
    return SearchOutput(action_index, action_weights, behavior_probs, value, visit_counts, q_values)


@cache
def warm_up_jit() -> None:
    """Compile the Numba functions, or load them from the cache, so that the first search is not delayed."""
    node = RecurrentFnOutput(np.zeros((1, 2), np.float32), *np.zeros((3, 1), np.float32))
    gumbel_search(node, lambda leaves: node, 1, None)


def _run_simulations(
    tree: Tree, recurrent_fn: RecurrentFn, use_gumbel: bool, noise: np.ndarray, num_considered: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Expand `num_considered[r, b]` leaves of tree b in round r, and return the root statistics."""
    for round_index, leaf_counts in enumerate(num_considered):
        leaves = select_leaves(tree, use_gumbel, noise, leaf_counts, round_index)
        backup(tree, leaves, *_truncate_at_outliers(tree, leaves, recurrent_fn(leaves)))
    return get_root_statistics(tree)


def _truncate_at_outliers(tree: Tree, leaves: np.ndarray, output: RecurrentFnOutput) -> RecurrentFnOutput:
    """Below the root, an edge with an outlier reward returns its parent's value."""
    batch_index, parent = leaves[:2]
    is_trusted = (parent == 0) | (abs(output.reward) < MAX_IMAGINED_REWARD)
    reward = np.where(is_trusted, output.reward, tree.raw_values[batch_index, parent])
    return output._replace(reward=reward.astype(output.reward.dtype), discount=output.discount * is_trusted)


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def _safe_log(values: np.ndarray) -> np.ndarray:
    """Return log(values), with log(0) = -inf and no warning."""
    with np.errstate(divide="ignore"):
        return np.log(values)
