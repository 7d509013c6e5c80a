"""Adapters convert the actor's output to a distribution, and an action to the model's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from latentzero.core.action_specs import ActionSpec
from latentzero.model.distributions.families import Categorical, Distribution, Product, SquashedNormal
from latentzero.model.layers import MASKED_LOGIT, MultiCategoricalLayout


class DiscreteActionAdapter(nn.Module):
    dtype = torch.long
    class_order: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.layout = MultiCategoricalLayout(sizes)
        self.action_dim = self.noise_dim = self.layout.num_variables
        self.input_dim = self.output_dim = self.layout.flat_size
        # For each class, its index in the concatenation of the padded groups. Padding sorts last.
        columns = [group.columns.masked_fill(group.padding, self.output_dim) for group in self.layout.groups]
        class_order = torch.cat([piece.flatten() for piece in columns]).argsort()[: self.output_dim]
        self.register_buffer("class_order", class_order, persistent=False)

    def encode(self, action: Tensor) -> Tensor:
        return self.layout.one_hot(action)

    def make_distribution(self, outputs: Tensor, action_mask: Tensor | None) -> Distribution:
        logits = outputs if action_mask is None else torch.where(action_mask, outputs, MASKED_LOGIT)
        groups = self.layout.groups
        factors = tuple(Categorical(group.select(logits).log_softmax(-1)) for group in groups)
        if len(factors) == 1:
            return factors[0]
        return Product(factors, tuple(group.variables for group in groups), self.layout.variable_order)

    def get_probabilities(self, policy: Distribution) -> Tensor:
        """[..., sum(sizes)]: the probability of each discrete value, in the order of an action mask."""
        factors = policy.factors if isinstance(policy, Product) else (policy,)
        pieces = [factor.log_probs.exp().flatten(-2) for factor in factors if isinstance(factor, Categorical)]
        return torch.cat(pieces, -1)[..., self.class_order]

    def predict_action_mask(self, logits: Tensor) -> Tensor:
        """The classes that are more likely legal than not, and always the likeliest of each variable."""
        likeliest = self.encode(self.make_distribution(logits, None).mode())
        return (logits > 0) | likeliest.bool()


class ContinuousActionAdapter(nn.Module):
    dtype = torch.float32
    is_bounded: Tensor
    LOG_STD_RANGE = (-3.0, 1.0)

    def __init__(self, bounds: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        self.action_dim = self.input_dim = len(bounds)
        self.output_dim = self.noise_dim = 2 * self.action_dim
        low, high = torch.tensor(bounds, dtype=torch.float64).T
        self.register_buffer("is_bounded", (high - low).isfinite().float(), persistent=False)

    def encode(self, action: Tensor) -> Tensor:
        return torch.lerp(action, 2 * action.tanh(), self.is_bounded)

    def make_distribution(self, outputs: Tensor, action_mask: Tensor | None) -> Distribution:
        mean, raw_std = outputs.chunk(2, -1)
        low, high = self.LOG_STD_RANGE
        log_std = low + (high - low) * (raw_std + 1).sigmoid()
        return SquashedNormal(mean, log_std, self.is_bounded.expand_as(mean))

    def get_probabilities(self, policy: Distribution) -> Tensor:
        """[..., 0]: there are no discrete values."""
        assert isinstance(policy, SquashedNormal)
        return policy.mean[..., :0]


class HybridActionAdapter(nn.Module):
    """Discrete dimensions followed by continuous ones. float32 holds each class index exactly."""

    dtype = torch.float32
    columns: Tensor

    def __init__(self, discrete: DiscreteActionAdapter, continuous: ContinuousActionAdapter) -> None:
        super().__init__()
        self.discrete, self.continuous = discrete, continuous
        self.action_dims = [discrete.action_dim, continuous.action_dim]
        self.action_dim = sum(self.action_dims)
        self.input_dim = discrete.input_dim + continuous.input_dim
        self.output_dim = discrete.output_dim + continuous.output_dim
        self.noise_dim = discrete.noise_dim + continuous.noise_dim
        self.register_buffer("columns", torch.arange(self.action_dim), persistent=False)

    def encode(self, action: Tensor) -> Tensor:
        """Differentiable in the continuous columns."""
        indices, values = action.split(self.action_dims, -1)
        return torch.cat([self.discrete.encode(indices.long()), self.continuous.encode(values)], -1)

    def make_distribution(self, outputs: Tensor, action_mask: Tensor | None) -> Distribution:
        logits, normal_outputs = outputs.split([self.discrete.output_dim, self.continuous.output_dim], -1)
        factors = (
            self.discrete.make_distribution(logits, action_mask),
            self.continuous.make_distribution(normal_outputs, None),
        )
        return Product(factors, self.columns.split(self.action_dims), self.columns)

    def get_probabilities(self, policy: Distribution) -> Tensor:
        assert isinstance(policy, Product)
        return self.discrete.get_probabilities(policy.factors[0])

    def predict_action_mask(self, logits: Tensor) -> Tensor:
        return self.discrete.predict_action_mask(logits)


def make_action_adapter(
    spec: ActionSpec,
) -> DiscreteActionAdapter | ContinuousActionAdapter | HybridActionAdapter:
    if not spec.has_continuous:
        return DiscreteActionAdapter(spec.discrete_sizes)
    continuous = ContinuousActionAdapter(spec.continuous_bounds)
    return (
        HybridActionAdapter(DiscreteActionAdapter(spec.discrete_sizes), continuous)
        if spec.has_discrete
        else continuous
    )
