"""Behavior cloning of logged actions, as a term of the world model update.

It takes a share of the weight that otherwise anchors the policy to its previous self. So each update phase
moves the policy that fraction of the way back to the logs, and only a consistent advantage holds it away.
"""

import torch
from torch import Tensor

from latentzero.core.action_specs import ActionSpec
from latentzero.core.step_batch import StepBatch
from latentzero.data.episodes import UNKNOWN_LOG_PROB
from latentzero.model.distributions import Distribution

# Before tanh, which maps it to 0.987. An action that was clipped to its bound would be an outlier at 7.
MAX_UNSQUASHED_ACTION = 2.5


class BehaviorCloning:
    def __init__(self, spec: ActionSpec, device: torch.device) -> None:
        self.share = torch.zeros((), device=device)  # A tensor, so that a captured update follows it.
        limits = [torch.inf] * len(spec.discrete_sizes) + [
            MAX_UNSQUASHED_ACTION if high - low < torch.inf else torch.inf
            for low, high in spec.continuous_bounds
        ]
        self.action_limit = torch.tensor(limits, device=device)

    def compute_loss(self, policy: Distribution, next_steps: StepBatch) -> Tensor:
        """The negative log-likelihood of each logged action, and 0 for the agent's own actions."""
        action = next_steps.action.float().clamp(-self.action_limit, self.action_limit)
        return torch.where(next_steps.log_prob == UNKNOWN_LOG_PROB, -policy.log_prob(action), 0)

    def fill_log_ratio(self, log_ratio: Tensor, next_steps: StepBatch) -> Tensor:
        """A logged action has no probability. It counts as on-policy to the extent that the policy clones."""
        return torch.where(next_steps.log_prob == UNKNOWN_LOG_PROB, self.share.log(), log_ratio)
