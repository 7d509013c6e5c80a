"""Mixture dynamics for a latent in which many values are unused."""

import torch
from torch import Tensor

from latentzero.config.schema import ModelConfig
from latentzero.model.layers import MultiCategoricalLayout
from latentzero.model.mixture_dynamics import MixtureDynamics, MixtureParams

CONSTANT_RAW_STD = -20.0  # Before softplus: the smallest standard deviation.


class MaskedMixtureDynamics(MixtureDynamics):
    """A continuous value that `is_varying` excludes is predicted to stay constant, and has no gradient."""

    is_varying: Tensor

    def __init__(
        self,
        continuous_dim: int,
        layout: MultiCategoricalLayout,
        input_dim: int,
        config: ModelConfig,
        num_bins: int,
        vector_dim: int,
    ) -> None:
        super().__init__(continuous_dim, layout, input_dim, config, num_bins, vector_dim)
        self.register_buffer("is_varying", torch.ones(continuous_dim, dtype=torch.bool))

    def forward(self, inputs: Tensor) -> MixtureParams:
        prediction, mask = super().forward(inputs), self.is_varying.float()
        return prediction._replace(
            delta_mean=prediction.delta_mean * mask,
            raw_std=torch.addcmul((1 - mask) * CONSTANT_RAW_STD, prediction.raw_std, mask),
        )

    def compute_latent_loss(
        self, prediction: MixtureParams, latent: Tensor, next_latent: Tensor, terminated: Tensor
    ) -> Tensor:
        """Averaged over the varying values only."""
        size = self.continuous_dim
        values = next_latent[..., :size].where(self.is_varying, latent[..., :size])
        next_latent = torch.cat([values, next_latent[..., size:]], -1)
        loss = super().compute_latent_loss(prediction, latent, next_latent, terminated)
        return loss * (size / self.is_varying.sum().clamp_min(1))
