"""The principal components of a thumbnail, for what is not an object: a road, a room, a first-person view."""

import torch
from torch import Tensor, nn

from latentzero.core.distributed import all_reduce_mean
from latentzero.model.keypoints.foreground import Downsampler

COMPONENT_COUNT = 16
MAX_THUMBNAIL_SIZE = 512  # In values. It bounds the cost of the eigendecomposition.
MAX_THUMBNAIL_SIDE = 12
# The RMS over the thumbnail, in units of the contrast. Small objects stay below it: their components would
# only repeat the keypoints, in a form that is harder to predict.
MIN_COMPONENT_RMS = 0.015


class SceneComponents(nn.Module):
    components: Tensor  # [COMPONENT_COUNT, thumbnail size]: orthonormal rows, then zero rows.

    def __init__(self, color_count: int, image_size: list[int]) -> None:
        super().__init__()
        side = max(min(int((MAX_THUMBNAIL_SIZE / color_count) ** 0.5), MAX_THUMBNAIL_SIDE), 1)
        self.downsampler = Downsampler(image_size, [side, side])
        self.register_buffer("components", torch.zeros(COMPONENT_COUNT, color_count * side**2))

    def make_thumbnail(self, pixels: Tensor) -> Tensor:
        """Normalized pixels -> [B, thumbnail size], in which a component of MIN_COMPONENT_RMS has norm 1."""
        thumbnail = self.downsampler(pixels).flatten(1)
        return thumbnail / (MIN_COMPONENT_RMS * thumbnail.shape[1] ** 0.5)

    def forward(self, thumbnail: Tensor) -> Tensor:
        """[B, COMPONENT_COUNT]"""
        # Unlike a matrix product, this is rounded alike at any batch size, as exact resuming requires.
        return (thumbnail.unsqueeze(1) * self.components).sum(2)

    def add_components(self, thumbnails: Tensor) -> None:
        """Fill the zero rows from the variance that the others leave. A component never changes."""
        used_count = int(self.components.any(1).sum())
        residual = thumbnails - self(thumbnails) @ self.components
        variances, directions = torch.linalg.eigh(all_reduce_mean(residual.T.cov().contiguous()).double())
        significant = directions.T[variances > 1].flip(0)[: COMPONENT_COUNT - used_count]
        self.components[used_count : used_count + len(significant)] = significant
