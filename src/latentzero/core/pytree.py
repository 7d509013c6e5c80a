"""Operations on pytrees: nested tuples, lists and dicts whose leaves are tensors."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import optree
import torch

# optree's annotations return a generic PyTree. These keep the type of the argument.


def tree_map[Tree](function: Callable[..., Any], tree: Tree, *other_trees: Tree) -> Tree:
    """Apply `function` to the matching leaves of the trees. None is a subtree without leaves."""
    return cast(Tree, optree.tree_map(function, cast(Any, tree), *cast(Any, other_trees)))


def tree_leaves(tree: Any) -> list[Any]:
    return optree.tree_leaves(tree)


def tree_index[Tree](tree: Tree, index: Any) -> Tree:
    return tree_map(lambda leaf: leaf[index], tree)


def tree_stack[Tree](trees: Sequence[Tree], dim: int = 0) -> Tree:
    return tree_map(lambda *leaves: torch.stack(leaves, dim), *trees)


def merge_leading_dims[Tree](tree: Tree) -> Tree:
    """[B, T, ...] -> [B * T, ...] in every leaf."""
    return tree_map(lambda leaf: leaf.flatten(0, 1), tree)
