"""The encoder of a board: its one-hot, which line filters read in the actor, the critic and the dynamics."""

import torch
import torch.nn.functional as F
from torch import Tensor

from latentzero.config.schema import ModelConfig
from latentzero.core.specs import ObservationSpec
from latentzero.model.board.dynamics import BoardDynamics
from latentzero.model.board.lines import LineFilters
from latentzero.model.board.planes import BoardLayout, ConvStack
from latentzero.model.dynamics import Dynamics
from latentzero.model.encoders.leafwise import LeafwiseEncoder
from latentzero.model.layers import MLP

CELL_FEATURE_COUNT = 8
LINE_SUM_SCALE = 0.3  # A cell is on about 10 lines, so this gives their sum about unit power.


class BoardHead(MLP):
    """An MLP over the board and features of each cell: the lines through it and through its neighbors."""

    def __init__(self, board: BoardLayout, channels: int, input_dim: int, *dims: int) -> None:
        super().__init__(input_dim + CELL_FEATURE_COUNT * board.cell_count, *dims, zero_init_output=True)
        self.board = board
        self.lines = LineFilters(board, channels)
        self.cells = ConvStack([channels + board.plane_count, CELL_FEATURE_COUNT], [3])

    def forward(self, flat_board: Tensor) -> Tensor:
        board = self.board
        line_sums = LINE_SUM_SCALE * self.lines.sum_by_cell(F.relu(self.lines(flat_board)))
        line_planes = line_sums.unflatten(1, (board.height, board.width)).permute(0, 3, 1, 2)
        planes = F.silu(self.cells(torch.cat([line_planes, board.to_planes(flat_board)], 1)))
        cell_features = planes.permute(0, 2, 3, 1).reshape(*flat_board.shape[:-1], -1)
        return super().forward(torch.cat([flat_board, cell_features], -1))


class BoardEncoder(LeafwiseEncoder):
    heads_read_transformer = False  # A game has no context, so the transformer knows only the board.

    def __init__(self, spec: ObservationSpec, config: ModelConfig, action_input_dim: int) -> None:
        super().__init__((spec,), config, None)
        self.has_categorical_skip = True
        self.board, self.channels = BoardLayout(spec), config.board_channels
        self.action_input_dim = action_input_dim

    def make_dynamics(self, input_dim: int, config: ModelConfig, num_bins: int) -> Dynamics:
        return BoardDynamics(self.layout, self.board, input_dim, self.action_input_dim, config, num_bins)

    def make_head(self, *dims: int) -> MLP:
        return BoardHead(self.board, self.channels, *dims)

    def describe(self) -> str:
        return f"a board of {self.board.height} x {self.board.width} cells"
