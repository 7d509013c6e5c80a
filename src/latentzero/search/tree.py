"""A batch of search trees stored in arrays, with Numba-compiled selection and backup.

Each of B trees has N nodes, and node 0 is the root. Each node has K candidate actions. In the loops,
`b` is the batch index and `k` the action index.
Gumbel search follows Danihelka et al. (2022), and pUCT follows MuZero (Schrittwieser et al., 2020).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numba import njit

UNVISITED = -1
MAXVISIT_INIT, VALUE_SCALE = 50.0, 0.1  # Gumbel: scale of the Q-values that are added to the logits
PB_C_INIT, PB_C_BASE = 1.25, 19_652.0  # pUCT: exploration constants
VALUE_EPSILON = 1e-6  # Smaller differences between values are treated as rounding error.


def _compile_with_cache[Function: Callable[..., Any]](function: Function) -> Function:
    try:
        return cast(Function, njit(cache=True)(function))
    except RuntimeError:  # Neither the installation nor the user's cache directory is writable.
        return cast(Function, njit(function))


class Tree(NamedTuple):
    logits: np.ndarray  # [B, N, K]: prior log-probabilities; -inf for illegal actions
    children_index: np.ndarray  # [B, N, K]
    parents: np.ndarray  # [B, N]
    node_visits: np.ndarray  # [B, N]: includes the node's own evaluation
    raw_values: np.ndarray  # [B, N]: the model's value prediction
    node_values: np.ndarray  # [B, N]: the mean return over the node's visits
    rewards: np.ndarray  # [B, N]: of the edge from the parent
    discounts: np.ndarray  # [B, N]: of that edge; 0 after termination, negative if the turn changes
    node_counts: np.ndarray  # [B]: number of allocated nodes
    q_bounds: np.ndarray  # [B, 2]: minimum and maximum Q-value so far
    q_floor: float  # Gumbel: added to the range that normalizes a node's Q-values


def init_tree(
    root_logits: np.ndarray, root_values: np.ndarray, num_simulations: int, q_floor: float = 0.0
) -> Tree:
    (batch_size, num_actions), num_nodes = root_logits.shape, num_simulations + 1
    parents, node_visits = np.ones((2, batch_size, num_nodes), np.int64)
    raw_values, node_values, rewards, discounts = np.zeros((4, batch_size, num_nodes))
    tree = Tree(
        logits=np.empty((batch_size, num_nodes, num_actions)),
        children_index=np.full((batch_size, num_nodes, num_actions), UNVISITED),
        parents=parents,
        node_visits=node_visits,
        raw_values=raw_values,
        node_values=node_values,
        rewards=rewards,
        discounts=discounts,
        node_counts=np.ones(batch_size, np.int64),
        q_bounds=np.stack([root_values, root_values], 1).astype(np.float64),
        q_floor=q_floor,
    )
    tree.logits[:, 0], tree.raw_values[:, 0], tree.node_values[:, 0] = root_logits, root_values, root_values
    return tree


@njit(inline="always")
def _compute_completed_q_values(
    tree: Tree, b: int, node: int, visit_counts: np.ndarray, q_values: np.ndarray
) -> None:
    """Write each action's visit count and Q-value. Unvisited actions get the node's mixed value estimate."""
    prior_sum = weighted_q_sum = 0.0
    for k in range(len(q_values)):
        child, visit_counts[k] = tree.children_index[b, node, k], 0
        if child != UNVISITED:
            visit_counts[k] = tree.node_visits[b, child]
            q_values[k] = tree.rewards[b, child] + tree.discounts[b, child] * tree.node_values[b, child]
            prior = np.exp(tree.logits[b, node, k]) + 1e-30
            prior_sum, weighted_q_sum = prior_sum + prior, weighted_q_sum + prior * q_values[k]
    child_visits = tree.node_visits[b, node] - 1
    child_value_sum = child_visits * weighted_q_sum / prior_sum if prior_sum else 0.0
    mixed_value = (tree.raw_values[b, node] + child_value_sum) / (child_visits + 1)
    for k in range(len(q_values)):
        if visit_counts[k] == 0:
            q_values[k] = mixed_value


@njit(inline="always")
def _compute_improved_logits(
    logits: np.ndarray, visit_counts: np.ndarray, q_values: np.ndarray, q_floor: float, out: np.ndarray
) -> None:
    """Write `logits` plus the rescaled `q_values` to `out`."""
    min_q, max_q, max_visits = np.inf, -np.inf, 0
    for k in range(len(q_values)):
        if logits[k] > -np.inf:
            min_q, max_q = min(min_q, q_values[k]), max(max_q, q_values[k])
            max_visits = max(max_visits, visit_counts[k])
    q_range, tolerance = max_q - min_q, VALUE_EPSILON * max(1.0, abs(max_q))
    scale = (MAXVISIT_INIT + max_visits) * VALUE_SCALE / (q_range + q_floor) if q_range > tolerance else 0.0
    for k in range(len(q_values)):
        out[k] = logits[k] + scale * (q_values[k] - min_q)


@njit(inline="always")
def _select_gumbel_action(
    logits: np.ndarray, visit_counts: np.ndarray, q_values: np.ndarray, q_floor: float, scores: np.ndarray
) -> int:
    """Select the action of a non-root node that maximizes improved probability minus visit fraction."""
    _compute_improved_logits(logits, visit_counts, q_values, q_floor, scores)
    max_logit, normalizer, total_visits = scores.max(), 0.0, visit_counts.sum() + 1
    for k in range(len(q_values)):
        scores[k] = np.exp(scores[k] - max_logit)
        normalizer += scores[k]
    for k in range(len(q_values)):
        visit_fraction = visit_counts[k] / total_visits
        scores[k] = scores[k] / normalizer - visit_fraction if logits[k] > -np.inf else -np.inf
    return int(scores.argmax())


@njit(inline="always")
def _select_puct_action(
    logits: np.ndarray,
    visit_counts: np.ndarray,
    q_values: np.ndarray,
    scores: np.ndarray,
    q_bounds: np.ndarray,
) -> int:
    total_visits, q_range = visit_counts.sum() + 1, max(q_bounds[1] - q_bounds[0], VALUE_EPSILON)
    weight = np.sqrt(total_visits) * (PB_C_INIT + np.log((total_visits + PB_C_BASE + 1) / PB_C_BASE))
    for k in range(len(q_values)):
        bonus = weight * np.exp(logits[k]) / (visit_counts[k] + 1)
        scores[k] = (q_values[k] - q_bounds[0]) / q_range + bonus if logits[k] > -np.inf else -np.inf
    return int(scores.argmax())


@_compile_with_cache
def select_leaves(
    tree: Tree, use_gumbel: bool, noise: np.ndarray, leaf_counts: np.ndarray, round_index: int
) -> np.ndarray:
    """Allocate `leaf_counts[b]` leaves in tree b. Return their (batch, parent, action, node) indices, [4, M].

    In Gumbel search, each traversal of a round takes a different root action. The subtrees are disjoint, so
    one model call expands all leaves. In pUCT, a round is one traversal.
    """
    num_actions = tree.children_index.shape[2]
    visit_counts, q_values = np.empty(num_actions, np.int64), np.empty(num_actions)
    scores, root_scores = np.empty(num_actions), np.empty(num_actions)
    leaf_index, leaves = 0, np.empty((4, leaf_counts.sum()), np.int64)
    for b in range(len(leaf_counts)):
        if use_gumbel and leaf_counts[b]:
            _compute_completed_q_values(tree, b, 0, visit_counts, q_values)
            _compute_improved_logits(tree.logits[b, 0], visit_counts, q_values, tree.q_floor, root_scores)
            for k in range(num_actions):  # An action is still considered if every earlier round visited it.
                root_scores[k] = root_scores[k] + noise[b, k] if visit_counts[k] == round_index else -np.inf
        for _ in range(leaf_counts[b]):
            parent = node = action = 0
            while node != UNVISITED:
                if use_gumbel and node == 0:
                    action = int(root_scores.argmax())
                    root_scores[action] = -np.inf
                else:
                    _compute_completed_q_values(tree, b, node, visit_counts, q_values)
                    if use_gumbel:
                        action = _select_gumbel_action(
                            tree.logits[b, node], visit_counts, q_values, tree.q_floor, scores
                        )
                    else:
                        action = _select_puct_action(
                            tree.logits[b, node], visit_counts, q_values, scores, tree.q_bounds[b]
                        )
                parent, node = node, tree.children_index[b, node, action]
            node = tree.children_index[b, parent, action] = tree.node_counts[b]
            tree.parents[b, node] = parent
            tree.node_counts[b] += 1
            leaves[0, leaf_index], leaves[1, leaf_index] = b, parent
            leaves[2, leaf_index], leaves[3, leaf_index] = action, node
            leaf_index += 1
    return leaves


@_compile_with_cache
def backup(
    tree: Tree,
    leaves: np.ndarray,
    logits: np.ndarray,
    value: np.ndarray,
    reward: np.ndarray,
    discount: np.ndarray,
) -> None:
    """Store the predictions for `leaves`, and update the visit count and mean value of their ancestors."""
    for leaf_index in range(leaves.shape[1]):
        b, node = leaves[0, leaf_index], leaves[3, leaf_index]
        for k in range(logits.shape[1]):
            tree.logits[b, node, k] = logits[leaf_index, k]
        tree.rewards[b, node], tree.discounts[b, node] = reward[leaf_index], discount[leaf_index]
        tree.raw_values[b, node] = tree.node_values[b, node] = path_return = value[leaf_index]
        while node != 0:
            q_value = tree.rewards[b, node] + tree.discounts[b, node] * tree.node_values[b, node]
            tree.q_bounds[b, 0] = min(tree.q_bounds[b, 0], q_value)
            tree.q_bounds[b, 1] = max(tree.q_bounds[b, 1], q_value)
            path_return = tree.rewards[b, node] + tree.discounts[b, node] * path_return
            node = tree.parents[b, node]
            tree.node_visits[b, node] += 1
            tree.node_values[b, node] += (path_return - tree.node_values[b, node]) / tree.node_visits[b, node]


@_compile_with_cache
def get_root_statistics(tree: Tree) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the visit counts, completed Q-values and improved logits of the roots, each [B, K]."""
    shape = (tree.children_index.shape[0], tree.children_index.shape[2])
    visit_counts, q_values, improved_logits = np.empty(shape, np.int64), np.empty(shape), np.empty(shape)
    for b in range(shape[0]):
        _compute_completed_q_values(tree, b, 0, visit_counts[b], q_values[b])
        _compute_improved_logits(
            tree.logits[b, 0], visit_counts[b], q_values[b], tree.q_floor, improved_logits[b]
        )
    return visit_counts, q_values, improved_logits
