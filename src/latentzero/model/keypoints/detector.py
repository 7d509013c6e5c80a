"""Segmenting the foreground into keypoints, and the loss that trains the segmentation.

A shallow convolutional network assigns each cell of the grid to a keypoint. A keypoint is the mass, centroid
and covariance of its cells, so it has subpixel precision as soon as the assignment is roughly right.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

COLOR_PRECISION = 8.0  # Converts a cell's squared distance from a prototype into a logit.
MIN_ASSIGNMENT = (
    0.1  # Smaller probabilities are dropped: summed over a texture, they outweigh a small object.
)
# The decoder's smallest variances. They remove the incentive to split one object.
MIN_POSITION_VARIANCE = 1.0  # In cells.
MIN_COLOR_VARIANCE = 0.03  # In units of the contrast.
EPSILON = 1e-6


class Moments(NamedTuple):
    """Of each keypoint, in cells from the center of the grid."""

    mass: Tensor  # [B, keypoints, 1]
    centroid: Tensor  # [B, keypoints, 2]: y and x.
    covariance: Tensor  # [B, keypoints, 3]: yy, xx and xy.


def get_cell_colors(grid: Tensor) -> Tensor:
    """[B, 1 + channels, height, width] -> [B, channels, height * width]"""
    return (grid[:, 1:] / (grid[:, :1] + EPSILON)).flatten(2)


class KeypointDetector(nn.Module):
    is_active: Tensor
    prototypes: Tensor
    moment_basis: Tensor

    def __init__(self, color_count: int, grid_size: list[int], keypoint_count: int, channels: int) -> None:
        super().__init__()
        y, x = torch.meshgrid(*(torch.arange(size) - (size - 1) / 2 for size in grid_size), indexing="ij")
        moment_basis = torch.stack([torch.ones_like(y), y, x, y * y, x * x, x * y], -1).flatten(0, 1)
        self.register_buffer("moment_basis", moment_basis, persistent=False)
        self.register_buffer("is_active", torch.zeros(keypoint_count, dtype=torch.bool))
        self.position_scale = 2 / max(grid_size)
        self.register_buffer("prototypes", torch.zeros(keypoint_count, color_count))  # Initial colors.
        # Shape and position separate objects of one color.
        self.convolution = nn.Conv2d(1 + color_count, channels, 5, padding=2)
        self.position_weight = nn.Parameter(torch.randn(channels, 2) / 2)
        self.output_weight = nn.Parameter(torch.randn(keypoint_count, channels) / channels**0.5)

    def forward(self, grid: Tensor) -> Moments:
        """`grid` is the output of `Foreground`."""
        assignment = (self.compute_logits(grid).softmax(1) - MIN_ASSIGNMENT).relu() / (1 - MIN_ASSIGNMENT)
        return self.compute_moments(assignment * grid[:, :1].flatten(2) * self.is_active.unsqueeze(1))

    def compute_logits(self, grid: Tensor) -> Tensor:
        """[B, keypoints, cells]"""
        position = self.position_weight @ (self.moment_basis[:, 1:3].T * self.position_scale)
        hidden = (self.convolution(grid).flatten(2) + position).relu()
        weight = torch.cat([self.output_weight, 2 * COLOR_PRECISION * self.prototypes], 1)
        bias = torch.where(self.is_active, -COLOR_PRECISION * self.prototypes.square().sum(1), -1e4)
        inputs = torch.cat([hidden, get_cell_colors(grid)], 1)
        return weight.expand(inputs.shape[0], -1, -1) @ inputs + bias.unsqueeze(1)

    def compute_moments(self, cell_mass: Tensor) -> Moments:
        """cell_mass: [B, keypoints, cells]"""
        # One product per frame is rounded alike at any batch size, as exact resuming requires.
        moments = cell_mass.bmm(self.moment_basis.expand(cell_mass.shape[0], -1, -1))
        mass, first, second = moments.split([1, 2, 3], -1)
        centroid = first / (mass + EPSILON)
        products = torch.cat([centroid.square(), centroid[..., :1] * centroid[..., 1:]], -1)
        return Moments(mass, centroid, second / (mass + EPSILON) - products)

    def compute_loss(self, grid: Tensor, entropy_weight: float) -> Tensor:
        """The negative evidence lower bound of the foreground, per unit of mass and up to a constant.

        The decoder draws each keypoint as a Gaussian in position, which varies by frame, and in color, which
        does not. Its optimal parameters are the moments, so it needs no network. Merging distinct objects
        widens the Gaussians, so the keypoints cannot collapse.
        """
        log_assignment = self.compute_logits(grid).log_softmax(1).clamp_min(-30)  # Denormals are slow.
        cell_mass = log_assignment.exp() * grid[:, :1].flatten(2)
        mass, _, covariance = self.compute_moments(cell_mass)
        yy, xx, xy = covariance.unbind(-1)
        determinant = (yy + MIN_POSITION_VARIANCE) * (xx + MIN_POSITION_VARIANCE) - xy.square()
        position_nll = (mass.squeeze(-1) * determinant.clamp_min(EPSILON).log()).sum() / 2

        colors, total_mass = get_cell_colors(grid), mass.sum(0) + EPSILON
        color_moments = (cell_mass @ torch.cat([colors, colors.square()], 1).mT).sum(0) / total_mass
        mean, mean_square = color_moments.chunk(2, -1)
        color_variance = F.relu(mean_square - mean.square())
        color_nll = (total_mass * (color_variance / MIN_COLOR_VARIANCE).log1p()).sum() / 2

        keypoint_nll = -(total_mass * (total_mass / total_mass.sum()).log()).sum()
        entropy = -(cell_mass * log_assignment).sum()
        return (position_nll + color_nll + keypoint_nll - entropy_weight * entropy) / total_mass.sum()
