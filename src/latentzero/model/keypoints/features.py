"""One image as a vector of features, and the units of those features."""

import torch
from torch import Tensor, nn

from latentzero.core.specs import ObservationSpec
from latentzero.model.keypoints.detector import KeypointDetector
from latentzero.model.keypoints.foreground import Foreground
from latentzero.model.keypoints.scene import COMPONENT_COUNT, SceneComponents

PRESENCE_PIXELS = 0.3  # A keypoint with this mass is fully present.
# Each feature's resolution. A smaller variation is mostly aliasing, which normalization must not amplify.
POSITION_RESOLUTION = 0.25  # In cells.
VELOCITY_RESOLUTION = 0.1  # In cells per step.
SIZE_RESOLUTION = 1.0  # Of the logarithm of the mass.
SHAPE_RESOLUTION = 0.5  # In cells.
KEYPOINT_FIELD_DIMS = [1, 2, 1, 3]  # Presence, position, size and shape.


class ImageFeatures(nn.Module):
    def __init__(self, spec: ObservationSpec, keypoint_count: int, channels: int) -> None:
        super().__init__()
        self.foreground = Foreground(spec)
        color_count, grid_size = self.foreground.color_count, self.foreground.grid_size
        self.detector = KeypointDetector(color_count, grid_size, keypoint_count, channels)
        self.scene = SceneComponents(color_count, self.foreground.image_size)

    def preprocess(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The detector's grid and the scene's thumbnail."""
        pixels = self.foreground.normalize(images)
        return self.foreground(pixels), self.scene.make_thumbnail(pixels)

    def forward(self, images: Tensor) -> Tensor:
        """[B, get_encoding_dim()], in units of each feature's resolution. An absent keypoint is zero."""
        grid, thumbnail = self.preprocess(images)
        mass, centroid, covariance = self.detector(grid)
        pixel_count = mass * self.foreground.cell_area
        presence = (2 * pixel_count / PRESENCE_PIXELS - 1).clamp(0, 1)
        shape = covariance / (covariance[..., :1] + covariance[..., 1:2] + 1).sqrt()
        fields = [
            centroid / POSITION_RESOLUTION,
            pixel_count.log1p() / SIZE_RESOLUTION,
            shape / SHAPE_RESOLUTION,
        ]
        keypoints = torch.cat([presence, presence * torch.cat(fields, -1)], -1)
        return torch.cat([keypoints.flatten(1), self.scene(thumbnail)], 1)


def get_encoding_dim(keypoint_count: int) -> int:
    return keypoint_count * sum(KEYPOINT_FIELD_DIMS) + COMPONENT_COUNT


def get_feature_dim(keypoint_count: int) -> int:
    """A velocity takes the place of the presence, which the size implies."""
    return get_encoding_dim(keypoint_count) + keypoint_count


def combine_frames(history: Tensor) -> Tensor:
    """The encodings of 2 frames, [B, 2, images, encoding_dim] -> [B, images * feature_dim]"""
    keypoints = history[..., :-COMPONENT_COUNT].unflatten(-1, (-1, sum(KEYPOINT_FIELD_DIMS)))
    presence, position, _, _ = keypoints.split(KEYPOINT_FIELD_DIMS, -1)
    displacement = presence[:, 0] * position[:, 1] - presence[:, 1] * position[:, 0]
    velocity = displacement * (POSITION_RESOLUTION / VELOCITY_RESOLUTION)
    fields = torch.cat([keypoints[:, 1, ..., 1:], velocity], -1).flatten(2)
    return torch.cat([fields, history[:, 1, :, -COMPONENT_COUNT:]], -1).flatten(1)
