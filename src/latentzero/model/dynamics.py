"""The dynamics interface: a distribution over the next latent, the reward and termination.

Its form depends on the latent, so each encoder supplies an implementation.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import torch
from torch import Generator, Tensor, nn

TERMINATION_BIAS_INIT = -3.0  # A logit: terminations are initially predicted to be rare.


class RewardTerminationLogits(NamedTuple):
    reward_logits: Tensor  # [..., num_bins]
    termination_logit: Tensor  # [...]
    # If set, it applies given a termination, and `reward_logits` applies given none.
    terminal_reward_logits: Tensor | None = None

    def add_reward_bias(self, bias: Tensor) -> Self:
        terminal = None if self.terminal_reward_logits is None else self.terminal_reward_logits + bias
        return self._replace(reward_logits=self.reward_logits + bias, terminal_reward_logits=terminal)

    def select_reward_logits(self, terminated: Tensor) -> Tensor:
        if self.terminal_reward_logits is None:
            return self.reward_logits
        return torch.where(terminated.unsqueeze(-1), self.terminal_reward_logits, self.reward_logits)

    def marginalize_reward_logits(self) -> Tensor:
        """The reward's distribution before it is known whether the episode terminates."""
        if self.terminal_reward_logits is None:
            return self.reward_logits
        terminal_logit = self.termination_logit.unsqueeze(-1)
        return torch.logaddexp(
            self.terminal_reward_logits.log_softmax(-1) + terminal_logit, self.reward_logits.log_softmax(-1)
        )


class Dynamics(nn.Module, ABC):
    """`forward` maps features and an encoded action to a prediction, which only these methods interpret."""

    def __init__(self, noise_dim: int) -> None:
        """`noise_dim` is the number of uniform variates that one transition consumes."""
        super().__init__()
        self.noise_dim = noise_dim

    def sample_noise(self, num_samples: int, batch_size: int, generator: Generator) -> Tensor:
        """[num_samples, batch_size, noise_dim]: uniform variates, stratified over the first dimension."""
        offset = torch.rand(batch_size, self.noise_dim, generator=generator, device=generator.device)
        strata = torch.arange(num_samples, device=offset.device).view(-1, 1, 1) / num_samples
        return (offset + strata) % 1

    def get_termination_weight(self) -> float | Tensor:
        """The weight of the termination loss."""
        return 1.0

    @abstractmethod
    def sample_next_latent(self, latent: Tensor, prediction: Any, noise: Tensor) -> Tensor:
        """latent: [B, latent_dim]. Further leading dimensions of `noise` carry over to the result."""

    @abstractmethod
    def predict_reward_termination(
        self, prediction: Any, latent: Tensor, next_latent: Tensor
    ) -> RewardTerminationLogits:
        """The result broadcasts against the leading dimensions of `next_latent`."""

    @abstractmethod
    def compute_latent_loss(
        self, prediction: Any, latent: Tensor, next_latent: Tensor, terminated: Tensor
    ) -> Tensor:
        """[..., latent_dim] -> [...]"""


def sample_categorical(logits: Tensor, uniform: Tensor) -> Tensor:
    """Inverse transform sampling: logits [..., num_classes] and uniform [...] -> class indices [...]."""
    cumulative = logits.softmax(-1).cumsum(-1)
    return (cumulative < uniform.unsqueeze(-1) * cumulative[..., -1:]).sum(-1)
