"""Detecting the moving objects in a frame.

A candidate is the centroid of the foreground pixels that pass its gate. As a mean of pixel coordinates, it
has subpixel precision as soon as the gate is roughly right. A few distinct candidates are assigned to the
landmarks, and only those reach the world model. `updater.py` trains the gates.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.core.specs import ObservationSpec

SPATIAL_BIAS_SIZE = 8  # The side of each gate's coarse map of where its object tends to be.
SPATIAL_BIAS_SCALE = 3.0  # Lets that map learn as fast as the convolutions.
NUM_EXTRA_CANDIDATES = 2  # Several candidates may converge to one object.
PRESENCE_HALF_MASS = 0.1  # The mass at which presence is 0.5.


class Detection(NamedTuple):
    mass: Tensor  # [..., objects, 1]: the gated foreground, in units of `pixel_scale`.
    centroid: Tensor  # [..., objects, 2]: (y, x), from -1 to 1.

    @property
    def presence(self) -> Tensor:
        return self.mass.square() / (self.mass.square() + PRESENCE_HALF_MASS**2)

    @property
    def position(self) -> Tensor:
        """The centroid, or the image's center for an absent object."""
        return self.centroid * self.presence


class LandmarkDetector(nn.Module):
    background: Tensor
    pixel_scale: Tensor
    assignment: Tensor
    ys: Tensor
    xs: Tensor
    moment_basis: Tensor
    row_upsampling: Tensor
    column_upsampling: Tensor

    def __init__(self, spec: ObservationSpec, num_landmarks: int, channels: int) -> None:
        super().__init__()
        num_candidates, (height, width) = num_landmarks + NUM_EXTRA_CANDIDATES, spec.shape[1:]
        self.register_buffer("background", torch.zeros(height, width))
        self.register_buffer("pixel_scale", torch.ones(()))  # The mean absolute change of a changing pixel.
        # Each row is the one-hot of a landmark's candidate, or zero while the landmark is inactive.
        self.register_buffer("assignment", torch.zeros(num_landmarks, num_candidates))
        for name, size in (("ys", height), ("xs", width)):
            self.register_buffer(name, (2 * torch.arange(size) + 1) / size - 1, persistent=False)
        moment_basis = [torch.ones(height, width), *torch.meshgrid(self.ys, self.xs, indexing="ij")]
        self.register_buffer("moment_basis", torch.stack(moment_basis), persistent=False)
        # Interpolation as two matrix products: on a GPU, the gradient of F.interpolate is nondeterministic.
        for name, size in (("row_upsampling", height), ("column_upsampling", width)):
            matrix = F.interpolate(torch.eye(SPATIAL_BIAS_SIZE)[None], size // 2, mode="linear")[0]
            self.register_buffer(name, matrix, persistent=False)
        # With a larger receptive field, a ball's gate closes just as the ball touches a paddle.
        self.gate_convolutions = nn.Sequential(
            nn.Conv2d(4, channels, 4, stride=2, padding=1),  # One gate per cell of 2 × 2 pixels.
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, num_candidates, 1),
        )
        # Each gate starts with a random spatial gradient, which separates objects that look alike.
        ramp = torch.linspace(-1, 1, SPATIAL_BIAS_SIZE)
        y_slope, x_slope = torch.randn(2, 1, num_candidates, 1, 1)
        self.spatial_bias = nn.Parameter((y_slope * ramp.unsqueeze(1) + x_slope * ramp) / SPATIAL_BIAS_SCALE)
        # Each candidate's weight and scale in the mixture that models where frames differ.
        self.mixture_logits = nn.Parameter(torch.zeros(num_candidates))
        self.log_scale = nn.Parameter(torch.full((2, num_candidates, 1), -2.0))

    def forward(self, frames: Tensor) -> Tensor:
        """[B, 2 or more, height, width] -> [B, landmarks, 3]: the mass and centroid in the newest frame."""
        return self.assignment @ torch.cat(self.detect_candidates(frames[:, -2:])[0], -1)[:, 0]

    def detect_candidates(self, frames: Tensor) -> tuple[Detection, Tensor]:
        """The detections and gate logits of each frame but the first, which only provides the motion."""
        frames = frames / self.pixel_scale
        current = frames[:, 1:].flatten(0, 1)
        foreground = current - self.background / self.pixel_scale
        motion, mass = current - frames[:, :-1].flatten(0, 1), foreground.abs()
        planes = torch.stack([foreground, mass, motion, motion.abs()], 1)
        logits = self.gate_convolutions(planes.contiguous(memory_format=torch.channels_last))
        logits = (
            logits + self.row_upsampling.T @ (self.spatial_bias * SPATIAL_BIAS_SCALE) @ self.column_upsampling
        )
        moments = _sum_pool_2x2(mass.unsqueeze(1) * self.moment_basis)
        totals = (moments.flatten(2) @ logits.sigmoid().flatten(2).mT).mT.unflatten(0, (len(frames), -1))
        return Detection(totals[..., :1], totals[..., 1:] / (totals[..., :1] + 1e-6)), logits

    @property
    def active_mask(self) -> Tensor:
        """[landmarks]: 1 for each landmark that has a candidate."""
        return self.assignment.sum(1)


def _sum_pool_2x2(pixels: Tensor) -> Tensor:
    """On a CPU, `avg_pool2d` takes several times as long."""
    rows = pixels[..., ::2, :] + pixels[..., 1::2, :]
    return rows[..., ::2] + rows[..., 1::2]
