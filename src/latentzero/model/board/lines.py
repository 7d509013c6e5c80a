"""Filters over the straight lines of a board, with one set of weights for all positions and directions."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.core.specs import MIN_BOARD_SIDE
from latentzero.model.board.planes import BoardLayout
from latentzero.model.layers import MLP

DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
INPUT_SCALE = 2.0  # Gives a centered binary one-hot unit power.
LINE_LENGTH = MIN_BOARD_SIDE + 1  # Only the last cell may lie outside the board.


class LineFilters(nn.Module):
    """A square kernel would have to learn each direction apart, and tends to miss the rarer diagonals."""

    input_indices: Tensor  # Into the flat board, after which one zero stands for every cell outside it.
    incidence: Tensor  # [cells, lines]: 1 where the cell is on the line.

    def __init__(self, board: BoardLayout, channels: int) -> None:
        super().__init__()
        self.linear = MLP(LINE_LENGTH * board.plane_count, channels)
        lines = torch.tensor(_list_lines(board.height, board.width))
        cell_indices = board.to_planes(torch.arange(board.flat_size))[0].flatten(1).T
        input_indices = F.pad(cell_indices, (0, 0, 0, 1), value=board.flat_size)[lines]
        self.line_count = len(lines)
        self.register_buffer("input_indices", input_indices.flatten(), persistent=False)
        incidence = F.one_hot(lines[:, :MIN_BOARD_SIDE], board.cell_count).sum(1).T
        self.register_buffer("incidence", incidence.float().contiguous(), persistent=False)

    def forward(self, flat_board: Tensor) -> Tensor:
        """[..., flat_size] -> [B, lines, channels], with the leading dimensions merged."""
        padded = F.pad(INPUT_SCALE * flat_board.reshape(-1, flat_board.shape[-1]), (0, 1))
        windows = padded.gather(1, self.input_indices.expand(padded.shape[0], -1))
        return self.linear(windows.unflatten(1, (self.line_count, -1)))

    def sum_by_cell(self, line_features: Tensor) -> Tensor:
        """[B, lines, channels] -> [B, cells, channels]"""
        return (
            self.incidence.to(line_features.dtype).expand(line_features.shape[0], -1, -1).bmm(line_features)
        )


def _list_lines(height: int, width: int) -> list[list[int]]:
    """The cell indices of each line. A cell outside the board has the index `height * width`."""
    indices = {cell: index for index, cell in enumerate(product(range(height), range(width)))}
    lines = [
        [indices.get((row + i * down, column + i * right), len(indices)) for i in range(LINE_LENGTH)]
        for (row, column), (down, right) in product(indices, DIRECTIONS)
    ]
    return [line for line in lines if line[MIN_BOARD_SIDE - 1] < len(indices)]
