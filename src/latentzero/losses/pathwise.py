"""The policy gradient by backpropagation through the model (Heess et al., 2015).

It estimates the same gradient as PPO's ratio, with a variance that does not grow with the action's size.
"""

import torch
from torch import Tensor

from latentzero.losses.metrics import weighted_mean
from latentzero.losses.returns import compute_gae

MAX_RELATIVE_NORM = (
    3.0  # Of an action's gradient, to the mean. Near a contact, the model's gradient explodes.
)
MAX_LOG_RATIO = 1.0  # Beyond it, the action's gradient is too far from the current policy to be reused.


def compute_action_gradients(
    actions: list[Tensor], reward: Tensor, value: Tensor, next_value: Tensor, discount: Tensor, trace: float
) -> Tensor:
    """[B, T, action_dim]: the gradient of the λ-return from each step with respect to that step's action.

    `actions` holds T tensors [B, action_dim], on which the other arguments [B, T] depend. `trace` is λ.
    """
    first_advantage = compute_gae(reward, value, next_value, discount, torch.full_like(reward, trace))[:, 0]
    gradients = torch.stack(torch.autograd.grad(first_advantage.sum(), actions), 1)
    # Action t affects the first step's return only through its own step's, scaled by the decay up to t.
    decay = torch.cat([torch.ones_like(discount[:, :1]), trace * discount.detach()[:, :-1]], 1).cumprod(1)
    gradients = gradients / decay.clamp_min(1e-20).unsqueeze(-1)
    norms = gradients.norm(dim=-1, keepdim=True)
    return gradients / (norms / (MAX_RELATIVE_NORM * norms.mean() + 1e-20)).clamp_min(1)


def compute_pathwise_loss(
    action: Tensor, action_gradient: Tensor, log_ratio: Tensor, weight: Tensor
) -> Tensor:
    """The negated first-order change in the return. `action` is differentiable in the policy's parameters."""
    return -weighted_mean((action * action_gradient).sum(-1) * (log_ratio.abs() < MAX_LOG_RATIO), weight)
