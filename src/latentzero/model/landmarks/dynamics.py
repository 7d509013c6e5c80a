"""The dynamics of landmarks: each is present or absent, and a present one moves at a discretized velocity.

The velocity is predicted as a categorical variable, and the position follows from it. So an imagined ball
either bounces or passes. A regression would average the two, into states that no head was trained on.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.core.distributed import all_reduce_max
from latentzero.losses.two_hot import encode_two_hot, soft_cross_entropy
from latentzero.model.dynamics import (
    TERMINATION_BIAS_INIT,
    Dynamics,
    RewardTerminationLogits,
    sample_categorical,
)
from latentzero.model.landmarks.state import (
    FIELD_DIMS,
    MAX_VELOCITY,
    POSITION_SCALE,
    PRESENCE_THRESHOLD,
    LandmarkState,
    decode_velocity,
    encode_velocity,
)
from latentzero.model.layers import MLP

NUM_VELOCITY_BINS = 25  # Per axis, denser near 0.
MAX_VALID_VELOCITY = 3.0  # A higher velocity may be a detection error.
INVERSE_TEMPERATURE = 1.5  # Of sampling: the tails of a predicted distribution are mostly model error.
NEXT_LATENT_INPUT_SCALE = 2.0
LOSS_WEIGHT = 1 / 6  # Per landmark. A mean would let inactive landmarks dilute the loss.


class LandmarkPrediction(NamedTuple):
    inputs: Tensor
    velocity_logits: Tensor  # [..., landmarks, 2, NUM_VELOCITY_BINS]
    presence_logit: Tensor  # [..., landmarks, 1]
    size_delta: Tensor  # [..., landmarks, 1]
    spawn_position: Tensor  # [..., landmarks, 2]: where an absent object would appear.


class LandmarkDynamics(Dynamics):
    velocity_bins: Tensor
    position_bounds: Tensor

    def __init__(self, num_landmarks: int, input_dim: int, hidden_dim: int, num_bins: int) -> None:
        # Landmarks share one variate per axis and one for presence, so that an object's parts stay together.
        super().__init__(noise_dim=3)
        self.num_landmarks = num_landmarks
        self.output_dims = [num_landmarks * dim for dim in (2 * NUM_VELOCITY_BINS, 1, 1, 2)]
        self.mlp = MLP(input_dim, hidden_dim, hidden_dim, sum(self.output_dims), zero_init_output=True)
        self.reward_termination_head = MLP(
            input_dim + num_landmarks * sum(FIELD_DIMS), hidden_dim, num_bins + 1, zero_init_output=True
        )
        nn.init.constant_(self.reward_termination_head.output_bias[num_bins], TERMINATION_BIAS_INIT)
        spacing = (2.2 * torch.linspace(-1, 1, NUM_VELOCITY_BINS)).sinh()
        self.register_buffer("velocity_bins", 0.9 * MAX_VELOCITY * spacing / spacing[-1], persistent=False)
        # The negated minimum and the maximum of each landmark's observed positions.
        self.register_buffer("position_bounds", torch.full((2, num_landmarks, 2), -POSITION_SCALE))

    def forward(self, inputs: Tensor) -> LandmarkPrediction:
        outputs = self.mlp(inputs).split(self.output_dims, -1)
        velocity_logits, *others = (flat.unflatten(-1, (self.num_landmarks, -1)) for flat in outputs)
        return LandmarkPrediction(inputs, velocity_logits.unflatten(-1, (2, NUM_VELOCITY_BINS)), *others)

    def update_position_bounds(self, latent: Tensor) -> None:
        state = LandmarkState.from_latent(latent)
        speed = state.velocity.abs().amax(-1, keepdim=True)
        is_moving = ((speed > 0) & (speed < MAX_VALID_VELOCITY)).unsqueeze(1)
        extents = torch.stack([-state.position, state.position], 1).where(is_moving, -torch.inf)
        self.position_bounds.copy_(all_reduce_max(torch.cat([self.position_bounds[None], extents]).amax(0)))

    def sample_next_latent(self, latent: Tensor, prediction: LandmarkPrediction, noise: Tensor) -> Tensor:
        state, noise = LandmarkState.from_latent(latent), noise.unsqueeze(-2)
        is_present = (prediction.presence_logit * INVERSE_TEMPERATURE).sigmoid() > noise[..., 2:]
        velocity = self._sample_velocity(prediction.velocity_logits, noise[..., :2])
        # The model is imprecise at walls, and a policy would learn to exploit positions beyond them.
        next_position = (state.position + decode_velocity(velocity)).clamp(
            (-self.position_bounds[0]).minimum(state.position),
            self.position_bounds[1].maximum(state.position),
        )
        velocity = encode_velocity(next_position - state.position) * (state.is_present & is_present)
        position = torch.where(state.is_present, next_position, prediction.spawn_position)
        size = (state.size + prediction.size_delta).clamp_min(PRESENCE_THRESHOLD)
        previous_velocity = state.velocity.expand_as(velocity)
        return LandmarkState(
            position * is_present, size * is_present, previous_velocity, velocity
        ).to_latent()

    def _sample_velocity(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Sample a bin, and interpolate between it and its neighbors by their probabilities."""
        index = sample_categorical(logits * INVERSE_TEMPERATURE, uniform)
        neighbors = torch.stack([index - 1, index, index + 1]).clamp(0, NUM_VELOCITY_BINS - 1)
        neighbor_logits = logits.expand(*neighbors.shape, NUM_VELOCITY_BINS).gather(
            -1, neighbors.unsqueeze(-1)
        )
        return (neighbor_logits.squeeze(-1).softmax(0) * self.velocity_bins[neighbors]).sum(0)

    def predict_reward_termination(
        self, prediction: LandmarkPrediction, latent: Tensor, next_latent: Tensor
    ) -> RewardTerminationLogits:
        """Both are conditioned on `next_latent`, so they are consistent with the sampled transition."""
        inputs = prediction.inputs.expand(*next_latent.shape[:-1], -1)
        outputs = self.reward_termination_head(torch.cat([inputs, NEXT_LATENT_INPUT_SCALE * next_latent], -1))
        return RewardTerminationLogits(outputs[..., :-1], outputs[..., -1])

    def compute_latent_loss(
        self, prediction: LandmarkPrediction, latent: Tensor, next_latent: Tensor, terminated: Tensor
    ) -> Tensor:
        """An episode's final latent counts too, since termination is predicted from it."""
        state, next_state = LandmarkState.from_latent(latent), LandmarkState.from_latent(next_latent)
        was_present, is_present = state.is_present, next_state.is_present
        velocity_target = encode_two_hot(next_state.velocity, self.velocity_bins)
        losses = [
            soft_cross_entropy(prediction.velocity_logits, velocity_target) * (was_present & is_present),
            F.binary_cross_entropy_with_logits(
                prediction.presence_logit, is_present.float(), reduction="none"
            ),
            (state.size + prediction.size_delta - next_state.size).abs() * is_present,
            (prediction.spawn_position - next_state.position).abs() * (is_present & ~was_present),
        ]
        return LOSS_WEIGHT * torch.cat(losses, -1).sum((-2, -1))
