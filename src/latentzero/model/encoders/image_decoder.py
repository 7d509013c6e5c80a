"""The loss that keeps an image's learned latent from collapsing: a thumbnail must be decodable from it.

Without it, the latent keeps only what has already been rewarded, and a cue that matters later is lost.
"""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.model.layers import MLP

MAX_THUMBNAIL_SIZE = 1024  # In values. A smaller image is decoded whole.
MAX_ABS_TARGET = 30.0  # In standard deviations. It bounds the gradient of an outlier.
MIN_TARGET_POWER = 0.01  # Relative to that of the normalized pixels.


class ImageDecoder(nn.Module):
    def __init__(self, latent_dim: int, hidden_dim: int, image_shape: tuple[int, ...]) -> None:
        """image_shape: (channels, height, width)"""
        super().__init__()
        channels, *sides = image_shape
        factor = math.ceil(math.sqrt(math.prod(image_shape) / MAX_THUMBNAIL_SIZE))
        self.pool_size = [min(factor, side) for side in sides]
        cell_count = math.prod(math.ceil(side / factor) for side in sides)
        self.mlp = MLP(latent_dim, hidden_dim, channels * cell_count, zero_init_output=True)

    def forward(self, latent: Tensor, pixels: Tensor) -> Tensor:
        """[B]: the loss, which is the squared error over the batch's mean square. `pixels` are normalized."""
        thumbnail = F.avg_pool2d(pixels, self.pool_size, ceil_mode=True).flatten(1)
        target = thumbnail.clamp(-MAX_ABS_TARGET, MAX_ABS_TARGET)
        return (self.mlp(latent) - target).square().mean(-1) / (target.square().mean() + MIN_TARGET_POWER)
