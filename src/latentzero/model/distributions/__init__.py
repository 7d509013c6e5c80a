"""Distributions over actions: the one abstraction behind collection, PPO, search and the saved agent.

An action is always [..., action_dim]: class indices, then the pre-squash values of continuous dimensions.
"""

from latentzero.model.distributions.adapters import ContinuousActionAdapter, make_action_adapter
from latentzero.model.distributions.families import (
    CandidateActions,
    Categorical,
    Distribution,
    Product,
    SquashedNormal,
)

__all__ = [
    "CandidateActions",
    "Categorical",
    "ContinuousActionAdapter",
    "Distribution",
    "Product",
    "SquashedNormal",
    "make_action_adapter",
]
