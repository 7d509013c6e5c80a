"""A board's one-hot latent as image planes, and the convolutions that read them."""

import math
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.core.specs import ObservationSpec


class BoardLayout:
    """Planes are [B, plane_count, height, width]: one for each class of each of a cell's categoricals."""

    def __init__(self, spec: ObservationSpec) -> None:
        assert spec.board_shape is not None
        self.height, self.width = spec.board_shape
        self.class_count, self.flat_size = spec.sizes[0], sum(spec.sizes)
        self.cell_count = self.height * self.width
        self.plane_count = self.flat_size // self.cell_count
        # The number of grids that precede each other in the flat order.
        self.grid_count = 1 if spec.shape[:2] == spec.board_shape else spec.shape[0]

    def to_planes(self, flat: Tensor) -> Tensor:
        """[..., flat_size] -> planes, with the leading dimensions merged."""
        grids = flat.reshape(-1, self.grid_count, self.cell_count, self.plane_count // self.grid_count)
        cells = grids.transpose(1, 2).reshape(-1, self.height, self.width, self.plane_count)
        return cells.permute(0, 3, 1, 2)

    def to_flat(self, planes: Tensor) -> Tensor:
        """The inverse of `to_planes`."""
        cells = planes.permute(0, 2, 3, 1).reshape(
            -1, self.cell_count, self.grid_count, self.plane_count // self.grid_count
        )
        return cells.transpose(1, 2).flatten(1)


class ConvStack(nn.Module):
    """Convolutions that keep the board's size. It computes in the dtype of its input."""

    def __init__(self, channels: list[int], kernel_sizes: list[int], zero_init_output: bool = False) -> None:
        super().__init__()
        layers = [nn.Conv2d(*pair, size) for pair, size in zip(pairwise(channels), kernel_sizes, strict=True)]
        self.convolutions = nn.ModuleList(layers)
        self._weights = [(layer.weight, cast(Tensor, layer.bias)) for layer in layers]
        for weight, _ in self._weights:
            nn.init.normal_(weight, std=math.sqrt(2 / weight[0].numel()))
        if zero_init_output:
            for parameter in self._weights[-1]:
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        for depth, (weight, bias) in enumerate(self._weights):
            if x.dtype == torch.float64:
                weight, bias = weight.double(), bias.double()
            x = F.conv2d(F.relu(x) if depth else x, weight, bias, padding=weight.shape[-1] // 2)
        return x
