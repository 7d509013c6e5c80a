"""The detector's losses: its candidates must lie where consecutive frames differ, and move smoothly.

Each pair of frames has the same weight, however few pixels differ. So a ball of one pixel gets a landmark,
although it would hardly affect a reconstruction loss.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

UNIFORM_MIXTURE_WEIGHT = 0.02  # The fraction of the motion that no candidate has to explain.
LOG_MASS_EPSILON = 0.3  # Fluctuations of a mass below this hardly count.


def compute_student_t_density(axis: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    """Distributions over `axis`. The heavy tails give `center` a gradient from anywhere in the image."""
    return F.normalize((1 + ((axis - center) / scale).square() / 3) ** -2, p=1, dim=-1)


def compute_motion_nll(frames: Tensor, y_density: Tensor, x_density: Tensor, weights: Tensor) -> Tensor:
    """The cross-entropy of where frames differ, under a mixture with a component per object in either frame.

    frames: [B, T, height, width]; y_density: [B, T, objects, height]; x_density: [B, T, objects, width];
    weights: [objects]
    """
    density = ((y_density * weights.unsqueeze(1)).mT @ x_density).flatten(2)
    pair_density = (
        torch.lerp(density[:, :-1], density[:, 1:], 0.5) + UNIFORM_MIXTURE_WEIGHT / density.shape[-1]
    )
    motion = F.normalize(frames.diff(dim=1).abs().flatten(2), p=1, dim=-1)
    return -(motion * pair_density.log()).sum() / motion.sum().clamp_min(1)


def compute_smoothness_loss(position: Tensor, mass: Tensor) -> Tensor:
    """Acceleration plus the change in log mass. Both are large when a candidate loses its object for a frame.

    position: [B, T, objects, 2]; mass: [B, T, objects, 1]
    """
    changes = position.diff(n=2, dim=1), (mass + LOG_MASS_EPSILON).log().diff(dim=1)
    return torch.stack([change.abs().sum((-2, -1)).mean() for change in changes]).sum()
