"""A small convolutional network for one image leaf."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from latentzero.core.specs import ObservationSpec
from latentzero.model.normalizers import RobustNormalizer, RunningMeanStd

MAX_NORMALIZER_PIXELS = 500_000  # Each rollout is subsampled to this size for the running statistics.
MAX_OUTLIER_SAMPLES = 4096  # Pixels of each rollout from which outliers are identified.
MAX_ABS_PIXEL = 1e6  # Normalized. It prevents overflow on an outlier that the statistics do not yet hold.


def _autocast_if_training(x: Tensor) -> AbstractContextManager:
    """bfloat16 for the differentiated pass, on a GPU that has it. Acting and targets stay in float32."""
    if x.is_cuda and torch.is_grad_enabled() and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)  # CUDA graphs forbid the cache.
    return nullcontext()


def to_channels_first(images: Tensor, spec: ObservationSpec) -> Tensor:
    """[B, *spec.shape] -> [B, channels, height, width]"""
    if spec.channels_last:
        images = images.movedim(-1, -3)
    return images.unsqueeze(1).flatten(1, -3)


class ImageEncoder(nn.Module):
    def __init__(self, spec: ObservationSpec, channels: int, output_dim: int) -> None:
        super().__init__()
        self.spec = spec
        self.image_shape = to_channels_first(torch.zeros(1, *spec.shape), spec).shape[1:]
        in_channels, *spatial_size = self.image_shape
        # Each pixel has its own mean, which removes a static background.
        self.normalizer = RunningMeanStd(in_channels, *spatial_size, shared_dims=(1, 2))
        for name in ("shift", "scale"):  # In the pixels' memory format, which makes applying them cheap.
            buffer = self.normalizer.get_buffer(name)
            setattr(self.normalizer, name, buffer.movedim(0, -1).contiguous().movedim(-1, 0))
        # Bytes cannot hold a sentinel that is far from the other values.
        self.outlier_filter = None if spec.dtype == "uint8" else RobustNormalizer(in_channels)
        layers: list[nn.Module] = []
        while not layers or (max(spatial_size) > 10 and min(spatial_size) > 1):
            stride = 4 if min(spatial_size) >= 48 and not layers else 2 if max(spatial_size) > 10 else 1
            kernel_size = 4 if stride == 4 else 3
            out_channels = channels * min(len(layers) + 1, 2)
            layers += [
                nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=int(kernel_size == 3)),
                nn.ReLU(inplace=True),
            ]
            in_channels = out_channels
            spatial_size = [size // 4 if stride == 4 else math.ceil(size / stride) for size in spatial_size]
        self.convolutions = nn.Sequential(*layers)
        self.projection = nn.Linear(in_channels * math.prod(spatial_size), output_dim)

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.normalize(images)
        with _autocast_if_training(pixels):
            feature_maps = self.convolutions(pixels)
            return self.projection(feature_maps.permute(0, 2, 3, 1).flatten(1)).float()

    def normalize(self, images: Tensor) -> Tensor:
        """[B, *spec.shape] -> [B, channels, height, width]"""
        # Converting frames costs more than convolving them, so they are copied once and normalized in place.
        pixels = to_channels_first(images, self.spec).to(
            torch.float32, memory_format=torch.channels_last, copy=True
        )
        pixels = self._compress_outliers(pixels).sub_(self.normalizer.shift).div_(self.normalizer.scale)
        return pixels if self.outlier_filter is None else pixels.clamp_(-MAX_ABS_PIXEL, MAX_ABS_PIXEL)

    def _compress_outliers(self, pixels: Tensor) -> Tensor:
        if self.outlier_filter is None:
            return pixels
        return self.outlier_filter.compress_outliers(pixels.movedim(1, -1)).movedim(-1, 1)

    def update_normalizer(self, images: Tensor) -> None:
        pixels = to_channels_first(images, self.spec)
        if self.outlier_filter is not None:
            values = pixels.movedim(1, -1).flatten(0, -2)
            # The extremes include a single outlier that the subsample misses.
            extremes = values.aminmax(dim=0, keepdim=True) if len(values) else ()
            self.outlier_filter.update(
                torch.cat([values[:: 1 + len(values) // MAX_OUTLIER_SAMPLES], *extremes])
            )
        self.normalizer.update(
            self._compress_outliers(pixels[:: 1 + images.numel() // MAX_NORMALIZER_PIXELS])
        )
