"""An estimate of the model's own error: the disagreement among small networks that predict the next latent.

Where data is plentiful they all converge to the conditional mean, however noisy the env is. Elsewhere their
random initializations keep them apart (Pathak et al., 2019; Sekar et al., 2020).
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.core.distributed import all_reduce_mean
from latentzero.model.encoders.base import LATENT_CLIP

NUM_MEMBERS = 4
HIDDEN_DIM = 64
TARGET_DIM = 16  # Targets are randomly projected, so that the cost does not grow with the latent's size.
SCALE_UPDATE_RATE = 0.02
# Relative to the mean. Most of the data is below it, where a penalty would only distort rewards.
PENALTY_THRESHOLD = 1.5
# Unknown states may hold the largest reward, such as a crash's. At this size, it doubles the penalty.
DOUBLING_REWARD = 10.0


class DisagreementEnsemble(nn.Module):
    projection: Tensor
    scale: Tensor
    reward_factor: Tensor

    def __init__(self, latent_dim: int, action_input_dim: int) -> None:
        super().__init__()
        shapes = list(pairwise([latent_dim + action_input_dim, HIDDEN_DIM, HIDDEN_DIM, TARGET_DIM]))
        self.weights = nn.ParameterList(
            torch.randn(NUM_MEMBERS, *shape) / shape[0] ** 0.5 for shape in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(NUM_MEMBERS, 1, shape[1]) for shape in shapes)
        self.register_buffer("projection", torch.randn(latent_dim, TARGET_DIM) / latent_dim**0.5)
        self.register_buffer("scale", torch.ones(()))  # The mean disagreement on recent training batches.
        self.register_buffer("reward_factor", torch.ones(()))  # Training sets it.

    def forward(self, latent: Tensor, encoded_action: Tensor) -> Tensor:
        """[...]: the disagreement, relative to its mean on the training data."""
        return _compute_disagreement(self._predict(latent, encoded_action)) / self.scale

    def compute_loss(self, latent: Tensor, encoded_action: Tensor, next_latent: Tensor) -> Tensor:
        """[...]. It also updates `scale`."""
        predictions = self._predict(latent, encoded_action)
        batch_scale = all_reduce_mean(_compute_disagreement(predictions.detach()).mean())
        self.scale.lerp_(batch_scale, SCALE_UPDATE_RATE)
        target = next_latent.clamp(-LATENT_CLIP, LATENT_CLIP) @ self.projection
        return (predictions - target).square().mean((0, -1))

    def _predict(self, latent: Tensor, encoded_action: Tensor) -> Tensor:
        """[NUM_MEMBERS, ..., TARGET_DIM]"""
        inputs = torch.cat([latent.clamp(-LATENT_CLIP, LATENT_CLIP), encoded_action], -1)
        x = inputs.flatten(0, -2).expand(NUM_MEMBERS, -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, F.relu(x) if depth else x, weight)
        return x.unflatten(1, inputs.shape[:-1])


def compute_disagreement_reward(disagreement: Tensor, weight: float, max_reward: Tensor) -> Tensor:
    """A bonus has the mean 0 on the training data. A penalty starts at the edge of that data."""
    if weight > 0:
        return weight * (disagreement - 1)
    return weight * (1 + max_reward / DOUBLING_REWARD) * F.relu(disagreement - PENALTY_THRESHOLD)


def _compute_disagreement(predictions: Tensor) -> Tensor:
    return ((predictions - predictions.mean(0)).square().mean((0, -1)) + 1e-12).sqrt()
