"""The dynamics of a latent of continuous values and one-hot categoricals.

The continuous values follow a Gaussian mixture, so that a bimodal outcome is not replaced by its mean. A
sampled value stays within the range that has been observed, so a stock or a clipped reading keeps its bounds.
A feature that has only held integers, such as a flag or a count, stays an integer.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentzero.config.schema import ModelConfig
from latentzero.model.dynamics import (
    TERMINATION_BIAS_INIT,
    Dynamics,
    RewardTerminationLogits,
    sample_categorical,
)
from latentzero.model.layers import MLP, MultiCategoricalLayout
from latentzero.model.predictability import MIN_FEATURE_WEIGHT, CategoricalWeights

MIXTURE_WEIGHT_LOSS_COEF = 0.2
MIN_STD = 0.01  # In units of `delta_scale`.
MAX_ERF = 0.9999  # Truncates sampled noise at 3.9 standard deviations.
MAX_NARROW_MOMENT = 0.6  # Of an integer feature, around the nearest integer. At most 1.
CATEGORICAL_SKIP_SCALE = 3.0
REWARD_HIDDEN_DIMS = (64, 64)
MAX_CHANGE = 10.0  # As an input of the reward head, in units of `delta_scale`.
HUBER_THRESHOLD = 10.0  # In standard deviations. It bounds the gradient of a target such as a sentinel.


class MixtureParams(NamedTuple):
    """The distribution of the next latent is conditional on the episode continuing."""

    reward_termination: RewardTerminationLogits
    mixture_logits: Tensor  # [..., components]
    delta_mean: Tensor  # [..., components, continuous_dim], in units of `delta_scale`.
    raw_std: Tensor  # [..., components, continuous_dim], before softplus.
    categorical_logits: Tensor  # [..., layout.flat_size]
    inputs: Tensor  # [..., input_dim], which the reward head reads too.


class MixtureDynamics(Dynamics):
    delta_scale: Tensor
    latent_range: Tensor
    grid_step: Tensor  # The distance between the values that a feature takes, or 0 if it is continuous.
    can_downweight: Tensor

    def __init__(
        self,
        continuous_dim: int,
        layout: MultiCategoricalLayout,
        input_dim: int,
        config: ModelConfig,
        num_bins: int,
        vector_dim: int,
    ) -> None:
        """The first `vector_dim` values are normalized features of the observation."""
        # One variate per categorical, one for the component, and one per continuous value.
        noise_dims = [layout.num_variables, 1, continuous_dim if config.noise_scale else 0]
        super().__init__(noise_dim=sum(noise_dims))
        self.noise_dims, self.noise_scale = noise_dims, config.noise_scale
        self.num_components = config.mixture_components
        self.continuous_dim, self.vector_dim, self.layout = continuous_dim, vector_dim, layout
        mixture_dim = self.num_components * continuous_dim
        latent_dims = [self.num_components, mixture_dim, mixture_dim, layout.flat_size]
        self.output_dims = [num_bins, 1, *latent_dims, num_bins if config.conditional_reward else 0]
        self.reward_head = (
            MLP(input_dim + vector_dim, *REWARD_HIDDEN_DIMS, num_bins, zero_init_output=True)
            if config.conditional_reward and vector_dim
            else None
        )
        self.mlp = MLP(input_dim, config.hidden, config.hidden, sum(self.output_dims), zero_init_output=True)
        self.categorical_skip = (
            MLP(layout.flat_size, layout.flat_size, zero_init_output=True)
            if config.categorical_skip and layout.num_variables
            else None
        )
        self.categorical_weights = (
            CategoricalWeights(layout.sizes) if config.downweight_noise and layout.num_variables else None
        )
        with torch.no_grad():
            bias = self._split_outputs(self.mlp.output_bias, inputs=torch.empty(0))
            bias.reward_termination.termination_logit.fill_(TERMINATION_BIAS_INIT)
            bias.delta_mean.normal_(std=0.1)  # Breaks the symmetry between the components.
            bias.raw_std.copy_(torch.linspace(-1, 1, self.num_components).unsqueeze(1))
        self.register_buffer("delta_scale", torch.ones(continuous_dim))  # The RMS change in one step.
        self.register_buffer(
            "latent_range", torch.tensor([[-math.inf], [math.inf]]).repeat(1, continuous_dim)
        )
        self.register_buffer("grid_step", torch.zeros(continuous_dim))
        can_downweight = torch.arange(continuous_dim) < config.downweight_noise * vector_dim
        self.register_buffer("can_downweight", can_downweight.float(), persistent=False)

    def _revert_to_mean(self, latent: Tensor) -> Tensor:
        """The linear prediction that `delta_mean` corrects, so that the network need not cancel pure noise.

        A stationary feature with a variance of 1 and an RMS change δ has the autocorrelation 1 - δ² / 2.
        """
        autocorrelation = 1 - self.can_downweight * self.delta_scale.square() / 2
        return latent[..., : self.continuous_dim] * autocorrelation.clamp_min(0)

    def _weight_by_predictability(self, std: Tensor) -> Tensor:
        """The share of each feature's variance that is explained. Otherwise, noise dominates the gradient."""
        weight = (1 - (self.can_downweight * self.delta_scale * std).square()).clamp_min(MIN_FEATURE_WEIGHT)
        return weight / weight.mean(-1, keepdim=True)

    def get_termination_weight(self) -> float | Tensor:
        """It is small if the whole latent is noise, which would be a key to memorize terminations by.

        A policy would then choose its actions to avoid those keys.
        """
        if not self.categorical_weights:
            return 1.0
        weight_sum = self.categorical_weights.weights.sum() + self.continuous_dim
        return (weight_sum / (self.layout.num_variables + self.continuous_dim)).square()

    def _compute_categorical_logits(self, prediction: MixtureParams, latent: Tensor) -> Tensor:
        """The linear term carries over or moves the cells of a board, so the network predicts the changes."""
        if self.categorical_skip is None:
            return prediction.categorical_logits
        one_hot = self.layout.center(latent[..., self.continuous_dim :])
        return prediction.categorical_logits + self.categorical_skip(CATEGORICAL_SKIP_SCALE * one_hot)

    def forward(self, inputs: Tensor) -> MixtureParams:
        return self._split_outputs(self.mlp(inputs), inputs)

    def _split_outputs(self, outputs: Tensor, inputs: Tensor) -> MixtureParams:
        pieces = outputs.split(self.output_dims, -1)
        reward, termination, mixture_logits, *components, categorical, terminal_reward = pieces
        delta_mean, raw_std = (
            flat.unflatten(-1, (self.num_components, self.continuous_dim)) for flat in components
        )
        reward_termination = RewardTerminationLogits(
            reward, termination.squeeze(-1), terminal_reward if self.output_dims[-1] else None
        )
        return MixtureParams(reward_termination, mixture_logits, delta_mean, raw_std, categorical, inputs)

    def sample_next_latent(self, latent: Tensor, prediction: MixtureParams, noise: Tensor) -> Tensor:
        pieces = []
        class_noise, component_noise, value_noise = noise.split(self.noise_dims, -1)
        if self.continuous_dim:
            batch_index = torch.arange(len(latent), device=latent.device)
            component = sample_categorical(prediction.mixture_logits, component_noise.squeeze(-1))
            delta = prediction.delta_mean[batch_index, component]
            values = torch.addcmul(self._revert_to_mean(latent), delta, self.delta_scale)
            if self.noise_scale:
                std = _to_std(prediction.raw_std.detach()[batch_index, component])
                values = values + self._sample_offset(
                    values.detach(), std * (self.noise_scale * self.delta_scale), value_noise
                )
            pieces.append(values.clamp(*self.latent_range))
        if self.layout.num_variables:
            groups, logits = self.layout.groups, self._compute_categorical_logits(prediction, latent)
            group_noise = class_noise.split([len(group.variables) for group in groups], -1)
            indices = [
                sample_categorical(group.select(logits), uniform)
                for group, uniform in zip(groups, group_noise, strict=True)
            ]
            pieces.append(self.layout.one_hot(self.layout.merge_groups(indices)))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def _sample_offset(self, mean: Tensor, std: Tensor, uniform: Tensor) -> Tensor:
        """A sample minus `mean`: normal for a continuous feature, and on its grid for an integer one."""
        centered = 2 * uniform - 1
        offset = math.sqrt(2) * std * centered.clamp(-MAX_ERF, MAX_ERF).erfinv()
        step = self.grid_step  # Where it is 0, the values below are not finite, and are discarded.
        position = (mean - self.latent_range[0]) / step
        integer = sample_integer(position, std / step, offset / step, centered)
        return torch.where(step > 0, (integer - position) * step, offset)

    def predict_reward_termination(
        self, prediction: MixtureParams, latent: Tensor, next_latent: Tensor
    ) -> RewardTerminationLogits:
        """A reward for progress must follow the sampled change of the vector features.

        Otherwise, noise would undo progress at no cost, and the policy would be paid to repeat it.
        """
        logits = prediction.reward_termination
        if self.reward_head is None:
            return logits
        size = self.vector_dim
        change = (next_latent[..., :size] - latent[..., :size]) / self.delta_scale[:size]
        inputs = prediction.inputs.expand(*change.shape[:-1], -1)
        correction = self.reward_head(torch.cat([inputs, change.clamp(-MAX_CHANGE, MAX_CHANGE)], -1))
        return logits._replace(reward_logits=logits.reward_logits + correction)

    def compute_latent_loss(
        self, prediction: MixtureParams, latent: Tensor, next_latent: Tensor, terminated: Tensor
    ) -> Tensor:
        """The negative log-likelihood of `next_latent`, averaged over its values and its categoricals."""
        losses = []
        if self.continuous_dim:
            change = next_latent[..., : self.continuous_dim] - self._revert_to_mean(latent)
            delta = (change / self.delta_scale).unsqueeze(-2)
            std = _to_std(prediction.raw_std)
            error = (delta - prediction.delta_mean) / std
            nll = F.huber_loss(error, torch.zeros_like(error), "none", HUBER_THRESHOLD) + std.log()
            log_weights = prediction.mixture_logits.log_softmax(-1)
            responsibilities = (log_weights - nll.sum(-1)).detach().softmax(-1)
            # Weighting by std keeps predictable values from dominating the gradient (Seitzer et al., 2022).
            weight = std.detach() * self._weight_by_predictability(std.detach())
            component_losses = (nll * weight).mean(-1) - MIXTURE_WEIGHT_LOSS_COEF * log_weights
            losses.append((responsibilities * component_losses).sum(-1))
        if self.layout.num_variables:
            weights = self.categorical_weights.weights if self.categorical_weights else 1
            losses.append(
                (weights * self.compute_categorical_losses(prediction, latent, next_latent)).mean(-1)
            )
        return sum(losses[1:], losses[0]) * ~terminated

    def compute_categorical_losses(
        self, prediction: MixtureParams, latent: Tensor, next_latent: Tensor
    ) -> Tensor:
        """[..., variables]: the negative log-likelihood of each categorical of `next_latent`."""
        logits = self._compute_categorical_logits(prediction, latent)
        target = next_latent[..., self.continuous_dim :]
        log_likelihoods = [
            (group.select(logits).log_softmax(-1) * group.select(target, fill=0)).sum(-1)
            for group in self.layout.groups
        ]
        return -self.layout.merge_groups(log_likelihoods)


def sample_integer(mean: Tensor, std: Tensor, normal_offset: Tensor, centered_uniform: Tensor) -> Tensor:
    """An integer with about that mean and deviation. `centered_uniform` is from -1 to 1.

    A rounded normal variate would almost never show a rare change. So a narrow distribution is replaced by
    the nearest integer and its two neighbors, with the same moments. A mean that lies further from that
    integer than the deviation allows is the model's error, and is ignored.
    """
    nearest = mean.round()
    second_moment = std.square() + (mean - nearest).square()
    first_moment = (mean - nearest).clamp(-second_moment, second_moment)
    is_above = centered_uniform > 1 - second_moment - first_moment
    is_below = centered_uniform < second_moment - first_moment - 1
    neighbor = nearest + is_above.float() - is_below.float()
    return torch.where(second_moment < MAX_NARROW_MOMENT, neighbor, (mean + normal_offset).round())


def _to_std(raw_std: Tensor) -> Tensor:
    return F.softplus(raw_std) + MIN_STD
