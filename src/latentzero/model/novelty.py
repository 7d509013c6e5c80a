"""A reward for latents that are far from those in replay: a nearest-neighbor estimate of state entropy.

It follows RE3 (Seo et al., 2021). Unlike prediction error, it is not attracted to a noisy transition as such.
A sample of replay cannot tell a rare state from a very rare one, so few distinct states are counted instead.
"""

import torch
from torch import Tensor, nn

from latentzero.model.encoders.base import LATENT_CLIP

# A latent's novelty is its mean distance to the nearest reference of each group.
GROUP_COUNT, GROUP_SIZE = 6, 96
REFERENCE_COUNT = GROUP_COUNT * GROUP_SIZE
# Relative to the spread of the latents. It bounds the bonus where a few states make up all of replay.
MIN_RELATIVE_DISTANCE = 0.015
MAX_COUNT_NOVELTY = 25.0  # The mean count over an observation's own count is limited to this.


class NoveltyBonus(nn.Module):
    """Training sets its buffers anew in each iteration, so they are not saved."""

    references: Tensor
    samples: Tensor  # Latents from replay, apart from `references`.
    sample_novelties: Tensor
    mean_novelty: Tensor
    weight: Tensor
    unit: Tensor  # The novelty for which the bonus is `weight`.

    def __init__(self, snap_to_replay: bool = False) -> None:
        """With `snap_to_replay`, a latent is as novel as the nearest one in a sample of replay.

        An imagined latent of an image lies between real ones, so its own distance would reward model errors.
        """
        super().__init__()
        self.is_enabled, self.snap_to_replay, self.is_snapped = False, snap_to_replay, snap_to_replay
        for name in ("references", "samples", "sample_novelties"):  # Most runs never fill them.
            self.register_buffer(name, torch.zeros(0), persistent=False)
        for name in ("mean_novelty", "weight", "unit"):
            self.register_buffer(name, torch.ones(()), persistent=False)

    def forward(self, reward: Tensor, next_latent: Tensor) -> Tensor:
        """Add a bonus whose mean over replay is 0, so that it favors no length of episode."""
        if not self.is_enabled:
            return reward
        latent = next_latent.clamp(-LATENT_CLIP, LATENT_CLIP)
        novelty = (
            self.sample_novelties[_compute_partial_distances(latent, self.samples).argmin(-1)]
            if self.is_snapped
            else self._compute_distance(latent)
        )
        return reward + self.weight / self.unit * (novelty - self.mean_novelty)

    def update(self, latents: Tensor, weight: float) -> None:
        """latents: [2 * REFERENCE_COUNT, latent_dim], sampled from replay."""
        references, samples = latents.clamp(-LATENT_CLIP, LATENT_CLIP).chunk(2)
        self.is_snapped = self.snap_to_replay
        self.references.resize_as_(references).copy_(references)
        self._set_samples(samples, self._compute_distance(samples))
        min_distance = MIN_RELATIVE_DISTANCE * (references.var(0).sum().sqrt() + 1)
        self.mean_novelty.copy_(self.sample_novelties.mean())
        self.unit.copy_(self.mean_novelty.maximum(min_distance))
        self.weight.fill_(weight)

    def update_from_counts(self, latents: Tensor, counts: Tensor, weight: float, unit: float) -> None:
        """latents: one for each distinct observation, of at most REFERENCE_COUNT. counts: their visits."""
        self.is_snapped, novelties = True, (counts.mean() / counts).clamp_max(MAX_COUNT_NOVELTY)
        self._set_samples(latents.clamp(-LATENT_CLIP, LATENT_CLIP), novelties)
        self.mean_novelty.copy_(novelties @ counts / counts.sum())
        self.unit.fill_(unit)
        self.weight.fill_(weight)

    def _set_samples(self, latents: Tensor, novelties: Tensor) -> None:
        """They are repeated to a fixed size, because a graph records the buffers' shapes and addresses."""
        indices = torch.arange(REFERENCE_COUNT, device=latents.device) % len(latents)
        self.samples.resize_(REFERENCE_COUNT, latents.shape[1]).copy_(latents[indices])
        self.sample_novelties.resize_(REFERENCE_COUNT).copy_(novelties[indices])

    def _compute_distance(self, latent: Tensor) -> Tensor:
        partial_distances = _compute_partial_distances(latent, self.references)
        nearest = partial_distances.unflatten(-1, (GROUP_COUNT, GROUP_SIZE)).amin(-1)
        return (nearest + latent.square().sum(-1, keepdim=True)).clamp_min(1e-6).sqrt().mean(-1)


def _compute_partial_distances(latent: Tensor, others: Tensor) -> Tensor:
    """|x - y|² is |x|² + |y|² - 2 x·y. This omits the first term, which does not affect the nearest y."""
    return nn.functional.linear(latent, -2 * others, others.square().sum(-1))
