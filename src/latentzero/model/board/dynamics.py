"""The dynamics of a board. A rule that is learned in one cell applies to all."""

import torch
from torch import Tensor

from latentzero.config.schema import ModelConfig
from latentzero.model.board.lines import LineFilters
from latentzero.model.board.planes import BoardLayout, ConvStack
from latentzero.model.dynamics import RewardTerminationLogits
from latentzero.model.layers import MLP, MultiCategoricalLayout
from latentzero.model.mixture_dynamics import MixtureDynamics, MixtureParams

ACTION_PLANE_COUNT = 4
LOGIT_SCALE = 3.0  # Rules are mostly deterministic, so their logits must grow large.


class BoardDynamics(MixtureDynamics):
    """Adds convolutions to the MLP's logits. Its inputs end with the centered board and the action."""

    def __init__(
        self,
        layout: MultiCategoricalLayout,
        board: BoardLayout,
        input_dim: int,
        action_input_dim: int,
        config: ModelConfig,
        num_bins: int,
    ) -> None:
        super().__init__(0, layout, input_dim, config, num_bins, 0)
        self.board, channels = board, config.board_channels
        self.input_dims = [input_dim - board.flat_size - action_input_dim, board.flat_size, action_input_dim]
        # The cells that an action affects are learned, so that any numbering of the actions works.
        self.action_planes = MLP(
            action_input_dim, ACTION_PLANE_COUNT * board.cell_count, zero_init_output=True
        )
        self.transition = ConvStack(
            [board.plane_count + ACTION_PLANE_COUNT, channels, board.plane_count],
            [3, 1],
            zero_init_output=True,
        )
        self.patterns = LineFilters(board, channels)
        self.outcome_dims = [num_bins, 1, self.output_dims[-1]]
        self.outcome_head = MLP(channels, channels, sum(self.outcome_dims), zero_init_output=True)

    def forward(self, inputs: Tensor) -> MixtureParams:
        prediction, board = super().forward(inputs), self.board
        _, cells, action = inputs.split(self.input_dims, -1)
        action_planes = self.action_planes(action).view(-1, board.height, board.width, ACTION_PLANE_COUNT)
        planes = torch.cat([board.to_planes(cells), action_planes.permute(0, 3, 1, 2)], 1)
        logits = prediction.categorical_logits + LOGIT_SCALE * board.to_flat(self.transition(planes)).view_as(
            cells
        )
        return prediction._replace(
            reward_termination=self._add_outcome(prediction.reward_termination, logits.detach()),
            categorical_logits=logits,
        )

    def _add_outcome(self, outcome: RewardTerminationLogits, next_logits: Tensor) -> RewardTerminationLogits:
        """Add the evidence of patterns anywhere on the predicted board, such as a winning line.

        The terminal observation is no input, because games differ in whose side it shows.
        """
        # Softmax is several times slower over a short last dimension.
        probs = next_logits.unflatten(-1, (-1, self.board.class_count)).mT.softmax(-2).mT.flatten(-2)
        matches = self.patterns(self.layout.center(probs)).amax(1)
        outputs = LOGIT_SCALE * self.outcome_head(matches.view(*probs.shape[:-1], -1))
        reward, termination, terminal_reward = outputs.split(self.outcome_dims, -1)
        terminal_logits = outcome.terminal_reward_logits
        return RewardTerminationLogits(
            outcome.reward_logits + reward,
            outcome.termination_logit + termination.squeeze(-1),
            None if terminal_logits is None else terminal_logits + terminal_reward,
        )
