"""Separating an image's foreground from its background, on a coarse grid."""

import math

import torch
from torch import Tensor, nn

from latentzero.core.distributed import all_reduce_mean
from latentzero.core.specs import ObservationSpec
from latentzero.model.encoders.image import to_channels_first

MAX_GRID_SIDE = 48
MIN_EXPOSURE = 0.01  # A pixel that has the dominant color in this fraction of frames takes it as background.
# In units of `contrast`:
MAX_DIFFERENCE = 2.0  # Bounds the effect of a sentinel value.
COLOR_TOLERANCE = 0.03
MAX_NOISE_FLOOR = 0.1


class Downsampler(nn.Module):
    """Local means under a triangular filter, which preserves centroids away from the edges."""

    row_weights: Tensor
    column_weights: Tensor

    def __init__(self, input_size: list[int], output_size: list[int]) -> None:
        super().__init__()
        rows, columns = map(_make_triangular_filter, input_size, output_size, strict=True)
        self.register_buffer("row_weights", rows.T.contiguous(), persistent=False)
        self.register_buffer("column_weights", columns, persistent=False)

    def forward(self, planes: Tensor) -> Tensor:
        return self.row_weights @ (planes @ self.column_weights)


def _make_triangular_filter(input_size: int, output_size: int) -> Tensor:
    ratio = output_size / input_size
    position = ((torch.arange(input_size) + 0.5) * ratio - 0.5).clamp(0, output_size - 1)
    return ratio * (1 - (position.unsqueeze(1) - torch.arange(output_size)).abs()).clamp_min(0)


class Foreground(nn.Module):
    dominant_color: Tensor
    contrast: Tensor  # A frame's typical largest difference from the dominant color.
    background: Tensor  # In the units that `normalize` returns.
    noise_floor: Tensor

    def __init__(self, spec: ObservationSpec) -> None:
        super().__init__()
        self.spec = spec
        self.color_count, *self.image_size = to_channels_first(torch.zeros(1, *spec.shape), spec).shape[1:]
        self.grid_size = [min(math.ceil(size / 2), MAX_GRID_SIDE) for size in self.image_size]
        self.cell_area = math.prod(self.image_size) / math.prod(self.grid_size)  # In pixels.
        self.downsampler = Downsampler(self.image_size, self.grid_size)
        self.register_buffer("dominant_color", torch.zeros(self.color_count, 1, 1))
        self.register_buffer("contrast", torch.ones(()))
        self.register_buffer("background", torch.zeros(self.color_count, *self.image_size))
        self.register_buffer("noise_floor", torch.zeros(()))

    def normalize(self, images: Tensor) -> Tensor:
        """[B, colors, height, width]: the difference from the dominant color, in units of the contrast."""
        pixels = to_channels_first(images, self.spec).contiguous().float()
        return (pixels - self.dominant_color).div_(self.contrast).clamp_(-MAX_DIFFERENCE, MAX_DIFFERENCE)

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalized pixels -> [B, 1 + colors, *grid_size]: each cell's mass and mass-weighted color."""
        mass = (_compute_magnitude(pixels - self.background) - self.noise_floor).clamp(0, 1)
        return self.downsampler(torch.cat([mass, mass * pixels], 1))

    def fit(self, images: Tensor) -> None:
        """Call it only once, because the keypoints are learned in these units."""
        raw = to_channels_first(images, self.spec).float()
        median = all_reduce_mean(_compute_median(raw.movedim(0, -1)).contiguous())
        self.dominant_color[:, 0, 0] = _compute_median(median.flatten(1))
        # A median over the frames, so that a rare flash or sentinel does not determine it.
        deviation = (raw - self.dominant_color).abs().amax((1, 2, 3))
        contrast = deviation.where(deviation > 0, torch.nan).nanmedian().nan_to_num(1)
        self.contrast.copy_(all_reduce_mean(contrast))
        self.background.copy_((median - self.dominant_color) / self.contrast)
        self.background.clamp_(-MAX_DIFFERENCE, MAX_DIFFERENCE)
        typical_distance = _compute_magnitude(self.normalize(images[:8]) - self.background).median()
        self.noise_floor.copy_(all_reduce_mean((2.5 * typical_distance).clamp_max(MAX_NOISE_FLOOR)))

    def clear_background(self, images: Tensor) -> None:
        """Set the background to the dominant color wherever `images` show that color.

        The median alone would absorb an object that seldom leaves its initial position.
        """
        exposure = (_compute_magnitude(self.normalize(images)) < COLOR_TOLERANCE).float().mean(0)
        self.background.masked_fill_(all_reduce_mean(exposure) >= MIN_EXPOSURE, 0)


def _compute_magnitude(pixels: Tensor) -> Tensor:
    return pixels.abs().amax(1, keepdim=True)


def _compute_median(values: Tensor) -> Tensor:
    """Over the last dimension. On a GPU, `Tensor.median` along a dimension is nondeterministic."""
    return values.contiguous().sort().values[..., values.shape[-1] // 2]
