"""Imagined latents as frames. No encoder has a decoder, so the nearest frame in replay stands for each."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentzero.core.pytree import tree_index
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.model.encoders.base import LATENT_CLIP
from latentzero.model.encoders.image import to_channels_first
from latentzero.model.world_model import WorldModel
from latentzero.runs.forecast_file import FrameSequence
from latentzero.training.forecasting import select_evenly

HORIZONS = (1, 2, 4, 8, 16, 32)
MAX_REFERENCE_STEPS = 4096
MAX_BATCH_VALUES = 2**22  # Of the observations that are read at once.
MAX_FRAME_SIDE = 96
THUMBNAIL_SIDE = 8
RIDGE_PENALTY = 0.01


class FrameIndex:
    """Evenly spaced steps of `replay`, to be looked up by their latents."""

    def __init__(self, model: WorldModel, replay: ReplayBuffer, leaf_index: int) -> None:
        self.replay, self.leaf_index = replay, leaf_index
        sizes = replay.write_counts - replay.get_oldest_positions()
        samples = select_evenly(int(sizes.sum()), MAX_REFERENCE_STEPS)
        env_indices = sizes.cumsum().searchsorted(samples, side="right")
        positions = (replay.write_counts - sizes.cumsum())[env_indices] + samples
        self.flat_indices = replay.to_flat_indices(env_indices, positions)
        value_count = len(samples) * sum(spec.size for spec in replay.observation_specs)
        batches = np.array_split(np.arange(len(samples)), math.ceil(value_count / MAX_BATCH_VALUES))
        encodings = [
            (
                model.encoder(replay.read_observations(env_indices[rows], positions[rows])),
                F.adaptive_avg_pool2d(self._to_rgb(self._read_frames(rows)), THUMBNAIL_SIDE).flatten(1),
            )
            for rows in batches
        ]
        latents, thumbnails = (torch.cat(parts).double() for parts in zip(*encodings, strict=True))
        latents = latents.clamp(-LATENT_CLIP, LATENT_CLIP)
        # A ridge regression on the thumbnails, so that each direction counts as much as it changes the frame.
        centered = latents - latents.mean(0)
        penalty = RIDGE_PENALTY * len(latents) * torch.eye(latents.shape[1], device=latents.device)
        self.projection = torch.linalg.solve(centered.T @ centered + penalty, centered.T @ thumbnails)
        self.keys = latents @ self.projection

    def find_frames(self, latents: Tensor) -> Tensor:
        queries = latents.double().clamp(-LATENT_CLIP, LATENT_CLIP) @ self.projection
        return self._read_frames(torch.cdist(queries, self.keys).argmin(1).cpu().numpy())

    def make_sequence(
        self, real_frames: Tensor, real_latents: Tensor, imagined_latents: Tensor
    ) -> FrameSequence:
        """Each argument holds the steps after one start. `real_frames` are as replay stores them."""
        horizons = [horizon for horizon in HORIZONS if horizon <= len(real_frames)]
        frames, *latents = tree_index((real_frames, imagined_latents, real_latents), np.array(horizons) - 1)
        images = _to_bytes(self._to_rgb(torch.cat([frames, *map(self.find_frames, latents)])))
        return FrameSequence.from_images(horizons, images.reshape(3, len(horizons), *images.shape[1:]))

    def _read_frames(self, rows: np.ndarray) -> Tensor:
        return self.replay.read_rows(self.flat_indices[rows]).observation[self.leaf_index]

    def _to_rgb(self, frames: Tensor) -> Tensor:
        """[B, 3, height, width]. Any other number of channels is shown as their mean."""
        images = to_channels_first(frames, self.replay.observation_specs[self.leaf_index]).float()
        return images if images.shape[1] == 3 else images.mean(1, keepdim=True).expand(-1, 3, -1, -1)


def _to_bytes(images: Tensor) -> np.ndarray:
    """[B, height, width, 3], reduced to MAX_FRAME_SIDE and stretched to the full range."""
    kernel_size = [math.ceil(side / MAX_FRAME_SIDE) for side in images.shape[-2:]]
    images = F.avg_pool2d(images.double() - images.min(), kernel_size)
    return (255 * images / images.max().clamp_min(1e-30)).round().byte().movedim(1, -1).cpu().numpy()
