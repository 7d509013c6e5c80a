"""Loss weights for the categoricals of a latent, from how well they are predicted on new steps.

A network memorizes a categorical that is pure noise, such as a dealt card, by using its context as a key.
Its features then carry that key, and not what the task needs. The training loss cannot reveal this.
"""

import torch
from torch import Tensor, nn

from latentzero.core.distributed import all_reduce_sum

MIN_FEATURE_WEIGHT = 0.1  # In the loss, so that an unpredictable feature can still become predictable.
FULL_WEIGHT_GAIN = 0.2  # The share of a uniform guess's loss that a prediction must save for a weight of 1.
UPDATE_RATE = 0.5  # Per rollout. Memorizing takes only a few iterations.


class CategoricalWeights(nn.Module):
    weights: Tensor
    uniform_loss: Tensor

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.register_buffer("weights", torch.ones(len(sizes)))
        self.register_buffer("uniform_loss", torch.tensor(sizes).clamp_min(2).log(), persistent=False)

    def update(self, losses: Tensor) -> None:
        """`losses` [B, variables]: negative log-likelihoods of transitions that were never trained on."""
        if count := all_reduce_sum(losses.new_tensor(len(losses))):
            gain = 1 - all_reduce_sum(losses.sum(0)) / (count * self.uniform_loss)
            self.weights.lerp_((gain / FULL_WEIGHT_GAIN).clamp(MIN_FEATURE_WEIGHT, 1), UPDATE_RATE)
