"""The landmark latent: the position, size and last two velocities of each landmark."""

from typing import NamedTuple

import torch
from torch import Tensor

# These scales give each quantity a standard deviation near 1 for an object that moves across the image.
POSITION_SCALE, SIZE_SCALE, VELOCITY_SCALE = 2.0, 0.5, 16.0
MAX_VELOCITY = 4.8  # Velocities saturate here, so that a jump across the image is not an outlier.
PRESENCE_THRESHOLD = 0.13  # The size below which an object is absent.
FIELD_DIMS = [2, 1, 2, 2]  # Of the fields of LandmarkState.


class LandmarkState(NamedTuple):
    """Each field is [..., landmarks, its dim]. A velocity is 0 unless the object is in both frames."""

    position: Tensor  # 0 for an absent object.
    size: Tensor  # 0 for an absent object.
    previous_velocity: Tensor
    velocity: Tensor

    @classmethod
    def from_latent(cls, latent: Tensor) -> LandmarkState:
        return cls(*latent.unflatten(-1, (-1, sum(FIELD_DIMS))).split(FIELD_DIMS, -1))

    def to_latent(self) -> Tensor:
        return torch.cat(self, -1).flatten(-2)

    @property
    def is_present(self) -> Tensor:
        return self.size > 0


def encode_velocity(displacement: Tensor) -> Tensor:
    return MAX_VELOCITY * (displacement * (VELOCITY_SCALE / POSITION_SCALE / MAX_VELOCITY)).tanh()


def decode_velocity(velocity: Tensor) -> Tensor:
    return (velocity / MAX_VELOCITY).atanh() * (MAX_VELOCITY * POSITION_SCALE / VELOCITY_SCALE)
