"""The families of action distributions. All have the same methods.

`sample_from_noise` maps variates in [0, 1], [..., noise_dim], to an action, as a pure and traceable function.
`sample_repeatedly` gives [B, count, action_dim]. Without `explore`, its first sample is the mode, and all
states share their noise.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from latentzero.model.layers import MASKED_LOGIT


def sample_gumbel(shape: tuple[int, ...], generator: Generator) -> Tensor:
    uniform = torch.rand(shape, generator=generator, device=generator.device)
    return uniform.clamp_min_(1e-20).log_().neg_().log_().neg_()


class CandidateActions(NamedTuple):
    """K actions for a search node to consider, in each of B states."""

    actions: Tensor  # [B, K, action_dim]
    logits: Tensor  # [B, K]: the log prior, normalized over the K candidates.
    log_probs: Tensor  # [B, K]: under the policy.


class Categorical(NamedTuple):
    log_probs: Tensor  # [..., action_dim, max_classes]

    @property
    def noise_dim(self) -> int:
        return self.log_probs.shape[-2]

    def sample(self, generator: Generator) -> Tensor:
        return (self.log_probs + sample_gumbel(self.log_probs.shape, generator)).argmax(-1)

    def sample_from_noise(self, uniform: Tensor) -> Tensor:
        """Inverse transform sampling. No rounding error can select a class whose probability is 0."""
        probs = self.log_probs.exp()
        is_reached = (probs.cumsum(-1) - probs <= uniform.unsqueeze(-1)) & (probs > 0)
        return (is_reached * torch.arange(probs.shape[-1], device=probs.device)).argmax(-1)

    def sample_repeatedly(self, count: int, generator: Generator, explore: bool) -> Tensor:
        batch_size, *shape = self.log_probs.shape
        noise = sample_gumbel((batch_size if explore else 1, count, *shape), generator)
        noise[:, 0] *= explore
        return (self.log_probs.unsqueeze(1) + noise).argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        log_probs = self.log_probs.expand(*action.shape, -1)
        return log_probs.gather(-1, action.long().unsqueeze(-1)).sum((-2, -1))

    def sample_candidates(self, count: int, generator: Generator, explore: bool) -> CandidateActions:
        """Without `explore`, the mode is a candidate, and all states share their noise."""
        batch_size, action_dim, num_classes = self.log_probs.shape
        if action_dim == 1:  # Distinct actions, with the policy as their prior.
            log_probs = self.log_probs.squeeze(1)
            if num_classes <= count:
                actions = torch.arange(num_classes, device=log_probs.device).expand(batch_size, -1)
                return CandidateActions(actions.unsqueeze(-1), log_probs, log_probs)
            scores = log_probs + sample_gumbel(log_probs.shape, generator) if explore else log_probs
            actions = scores.topk(count).indices
            log_probs = log_probs.gather(1, actions)
            return CandidateActions(actions.unsqueeze(-1), log_probs.log_softmax(1), log_probs)
        return _sample_candidates(self, count, generator, explore)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((-2, -1))

    def log_barrier(self) -> Tensor:
        """The mean negative log-probability of the legal actions.

        Unlike the entropy's, its gradient does not vanish when the softmax saturates.
        """
        is_legal = self.log_probs > MASKED_LOGIT / 2
        return -((self.log_probs * is_legal).sum(-1) / is_legal.sum(-1)).sum(-1)

    def kl_divergence(self, other: Distribution) -> Tensor:
        assert isinstance(other, Categorical)
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum((-2, -1))


class SquashedNormal(NamedTuple):
    """Squashing follows sampling and cancels in every ratio, so only the entropy accounts for it."""

    mean: Tensor  # [..., action_dim]
    log_std: Tensor
    is_bounded: Tensor  # 1 where the action is squashed by tanh.

    @property
    def noise_dim(self) -> int:
        return 2 * self.mean.shape[-1]

    def sample(self, generator: Generator) -> Tensor:
        noise = torch.randn(self.mean.shape, generator=generator, device=self.mean.device)
        return (self.mean + self.log_std.exp() * noise).float()

    def sample_from_noise(self, uniform: Tensor) -> Tensor:
        """The Box-Muller transform, because ONNX has no inverse of the normal CDF."""
        magnitude, angle = uniform.float().chunk(2, -1)
        noise = (-2 * magnitude.clamp_min(2**-24).log()).sqrt() * (2 * math.pi * angle).cos()
        return (self.mean + self.log_std.exp() * noise).float()

    def sample_repeatedly(self, count: int, generator: Generator, explore: bool) -> Tensor:
        batch_size, action_dim = self.mean.shape
        shape = (batch_size if explore else 1, count, action_dim)
        noise = torch.randn(shape, generator=generator, device=self.mean.device)
        noise[:, 0] *= explore
        return self.mean.unsqueeze(1) + self.log_std.exp().unsqueeze(1) * noise

    def mode(self) -> Tensor:
        return self.mean.float()

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return -(0.5 * z.square() + self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def sample_candidates(self, count: int, generator: Generator, explore: bool) -> CandidateActions:
        return _sample_candidates(self, count, generator, explore)

    def entropy(self) -> Tensor:
        """The log-Jacobian of tanh is averaged over mean ± std. It keeps the mean from saturating tanh."""
        std = self.log_std.exp()
        points = torch.stack([self.mean - std, self.mean + std])
        log_det_jacobian = 2 * (math.log(2) - points - F.softplus(-2 * points)).mean(0)
        normal_entropy = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return (normal_entropy + self.is_bounded * log_det_jacobian).sum(-1)

    def log_barrier(self) -> Tensor:
        """Zero: the gradient of a normal distribution's entropy never vanishes."""
        return torch.zeros_like(self.mean[..., 0])

    def kl_divergence(self, other: Distribution) -> Tensor:
        assert isinstance(other, SquashedNormal)
        second_moment = (2 * self.log_std).exp() + (self.mean - other.mean).square()
        return (other.log_std - self.log_std + 0.5 * second_moment / (2 * other.log_std).exp() - 0.5).sum(-1)


class Product(NamedTuple):
    """Independent distributions over disjoint columns of an action."""

    factors: tuple[Distribution, ...]
    columns: tuple[Tensor, ...]  # For each factor, its columns of the action.
    order: Tensor  # For each column of the action, its index in the concatenation of `columns`.

    @property
    def noise_dim(self) -> int:
        return sum(factor.noise_dim for factor in self.factors)

    def sample(self, generator: Generator) -> Tensor:
        return self._merge([factor.sample(generator) for factor in self.factors])

    def sample_from_noise(self, uniform: Tensor) -> Tensor:
        pieces = uniform.split([factor.noise_dim for factor in self.factors], -1)
        pairs = zip(self.factors, pieces, strict=True)
        return self._merge([factor.sample_from_noise(piece) for factor, piece in pairs])

    def sample_repeatedly(self, count: int, generator: Generator, explore: bool) -> Tensor:
        return self._merge([factor.sample_repeatedly(count, generator, explore) for factor in self.factors])

    def mode(self) -> Tensor:
        return self._merge([factor.mode() for factor in self.factors])

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.factors, self.columns, strict=True)
        return _add([factor.log_prob(action[..., columns]) for factor, columns in pairs])

    def sample_candidates(self, count: int, generator: Generator, explore: bool) -> CandidateActions:
        return _sample_candidates(self, count, generator, explore)

    def entropy(self) -> Tensor:
        return _add([factor.entropy() for factor in self.factors])

    def log_barrier(self) -> Tensor:
        return _add([factor.log_barrier() for factor in self.factors])

    def kl_divergence(self, other: Distribution) -> Tensor:
        assert isinstance(other, Product)
        return _add([p.kl_divergence(q) for p, q in zip(self.factors, other.factors, strict=True)])

    def _merge(self, actions: list[Tensor]) -> Tensor:
        """Type promotion converts class indices to float32 if a factor is continuous."""
        return torch.cat(actions, -1)[..., self.order]


Distribution = Categorical | SquashedNormal | Product


def _add(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _sample_candidates(
    policy: Distribution, count: int, generator: Generator, explore: bool
) -> CandidateActions:
    """Samples already occur in proportion to the policy, so their prior is uniform (Hubert et al., 2021)."""
    actions = policy.sample_repeatedly(count, generator, explore)
    log_probs = policy.log_prob(actions.transpose(0, 1)).T.contiguous()  # [K, B] broadcasts against [B].
    return CandidateActions(actions, torch.full_like(log_probs, -math.log(count)), log_probs)
