"""The action distributions, against `torch.distributions` and numerical integration."""

import math

import pytest
import torch
from gymnasium import spaces
from torch import distributions as reference
from torch.testing import assert_close

from latentzero.config.schema import ModelConfig
from latentzero.envs.space_conversion import convert_spaces
from latentzero.model.distributions import (
    Categorical,
    ContinuousActionAdapter,
    SquashedNormal,
    make_action_adapter,
)
from latentzero.model.layers import MultiCategoricalLayout
from latentzero.model.mixture_dynamics import MixtureDynamics

MIN_STD, MAX_STD = map(math.exp, ContinuousActionAdapter.LOG_STD_RANGE)


def integrate_squashed_entropy(mean, std):
    """Return the entropy of tanh(x) for x ~ Normal(mean, std), by the trapezoid rule over x."""
    normal, tanh = reference.Normal(mean, std), reference.TanhTransform()
    x = mean + std * torch.linspace(-8, 8, 4001, dtype=torch.float64).unsqueeze(1)
    squashed_log_prob = normal.log_prob(x) - tanh.log_abs_det_jacobian(x, x.tanh())
    return -torch.trapezoid(normal.log_prob(x).exp() * squashed_log_prob, x, dim=0)


def test_unbounded_normal_matches_torch():
    generator = torch.Generator().manual_seed(0)
    mean, log_std, other_mean, other_log_std, action = torch.randn(5, 4, 3, generator=generator)
    actual, expected = SquashedNormal(mean, log_std, torch.zeros(4, 3)), reference.Normal(mean, log_std.exp())
    assert_close(actual.log_prob(action), expected.log_prob(action).sum(-1))
    assert_close(actual.entropy(), expected.entropy().sum(-1))
    expected_kl = reference.kl_divergence(expected, reference.Normal(other_mean, other_log_std.exp())).sum(-1)
    other = SquashedNormal(other_mean, other_log_std, actual.is_bounded)
    assert_close(actual.kl_divergence(other), expected_kl)


# `entropy` integrates the log-Jacobian by two-point Gauss-Hermite quadrature. Its error is largest at mean 0,
# where it is about std⁴ / 3 for a small std. Omitting the term would give an error of 4.6 or more at mean ±3.
@pytest.mark.parametrize(
    ("std", "tolerance"), [(MIN_STD, 1e-5), (0.2, 1e-3), (0.5, 0.02), (1.0, 0.13), (MAX_STD, 0.9)]
)
def test_squashed_entropy_matches_numerical_integral(std, tolerance):
    mean = torch.linspace(-3, 3, 25, dtype=torch.float64).unsqueeze(1)
    actual = SquashedNormal(mean, torch.full_like(mean, math.log(std)), torch.ones_like(mean)).entropy()
    assert_close(actual, integrate_squashed_entropy(mean[:, 0], std), atol=tolerance, rtol=0)


def test_entropy_applies_tanh_correction_only_to_bounded_dimensions():
    mean, std = torch.tensor([2.0, -1.0, 40.0], dtype=torch.float64), 0.2  # tanh(40) rounds to 1.
    is_bounded = torch.tensor([True, False, True])
    actual = SquashedNormal(mean, torch.full_like(mean, math.log(std)), is_bounded.double()).entropy()
    expected = integrate_squashed_entropy(mean, std).where(is_bounded, reference.Normal(mean, std).entropy())
    assert_close(actual, expected.sum(), atol=1e-3, rtol=0)


def test_categorical_matches_torch():
    logits, other_logits = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
    actual, expected = Categorical(logits.log_softmax(-1)), reference.Categorical(logits=logits)
    assert_close(actual.entropy(), expected.entropy().sum())
    expected_kl = reference.kl_divergence(expected, reference.Categorical(logits=other_logits)).sum()
    assert_close(actual.kl_divergence(Categorical(other_logits.log_softmax(-1))), expected_kl)


def test_categorical_sample_frequencies_match_probabilities():
    probs = torch.tensor([0.1, 0.0, 0.6, 0.3])
    samples = Categorical(probs.log().expand(20_000, 1, 4)).sample(torch.Generator().manual_seed(0))
    assert_close(samples.flatten().bincount() / 20_000, probs, atol=0.01, rtol=0)


MIXED_SIZES = [2, 40, 3, 9, 2, 30]  # Three groups, whose variables interleave.


def make_hybrid_policy(batch_size):
    """Return (adapter, actor outputs, policy). All states are equal, and every class 0 is masked."""
    space = spaces.Tuple([spaces.Box(-math.inf, math.inf, (2,)), spaces.MultiDiscrete(MIXED_SIZES)])
    adapter = make_action_adapter(convert_spaces(spaces.Discrete(2), space, {}, False).actions)
    outputs = torch.randn(adapter.output_dim, generator=torch.Generator().manual_seed(0)).requires_grad_()
    action_mask = torch.cat([torch.arange(size) > 0 for size in MIXED_SIZES])
    return adapter, outputs, adapter.make_distribution(outputs.expand(batch_size, -1), action_mask)


def test_hybrid_policy_matches_independent_torch_distributions():
    adapter, outputs, policy = make_hybrid_policy(5)
    *logits, mean, _ = outputs.split([*MIXED_SIZES, 2, 2])
    categoricals = [reference.Categorical(logits=row[1:]) for row in logits]
    normal = reference.Normal(mean, policy.factors[1].log_std.exp())
    candidates = policy.sample_candidates(4, torch.Generator().manual_seed(0), explore=False)
    actions = candidates.actions.transpose(0, 1)
    expected = sum(one.log_prob(actions[..., index] - 1) for index, one in enumerate(categoricals))
    assert_close(candidates.log_probs.T, expected + normal.log_prob(actions[..., -2:]).sum(-1))
    assert_close(actions[0], policy.mode())
    assert_close(policy.entropy(), sum(one.entropy() for one in categoricals) + normal.entropy().sum(-1))
    probabilities = torch.cat([torch.cat([torch.zeros(1), one.probs]) for one in categoricals])
    assert_close(adapter.get_probabilities(policy)[0], probabilities)


@pytest.mark.parametrize("from_noise", [False, True])
def test_hybrid_sample_statistics_match_policy(from_noise):
    adapter, _, policy = make_hybrid_policy(10_000)
    generator, normal = torch.Generator().manual_seed(0), policy.factors[1]
    uniform = torch.rand(10_000, adapter.noise_dim, generator=generator)
    actions = policy.sample_from_noise(uniform) if from_noise else policy.sample(generator)
    frequencies = adapter.encode(actions)[:, :-2].mean(0)
    assert_close(frequencies, adapter.get_probabilities(policy)[0], atol=0.02, rtol=0)
    standardized = (actions[:, -2:] - normal.mean) / normal.log_std.exp()
    assert_close(standardized.T @ standardized / 10_000, torch.eye(2), atol=0.05, rtol=0)


@pytest.mark.parametrize("uniform", [0.0, 1.0])
def test_extreme_noise_gives_legal_finite_action(uniform):
    adapter, _, policy = make_hybrid_policy(1)
    action = policy.sample_from_noise(torch.full((1, adapter.noise_dim), uniform))[0]
    assert action.isfinite().all()
    assert all(0 < index < size for index, size in zip(action[:-2], MIXED_SIZES, strict=True))


def test_encoded_hybrid_sample_is_differentiable_in_continuous_part():
    adapter, outputs, policy = make_hybrid_policy(1)
    adapter.encode(policy.sample(torch.Generator().manual_seed(0))).sum().backward()
    assert (outputs.grad != 0).tolist() == [False] * sum(MIXED_SIZES) + [True] * 4


@pytest.mark.parametrize(
    "sizes", [[2] * 200 + [2000], list(range(1, 300)), [5] * 7], ids=["skewed", "ramp", "equal"]
)
def test_layout_cost_follows_sum_of_sizes(sizes):
    layout = MultiCategoricalLayout(sizes)
    assert sum(group.select(torch.zeros(sum(sizes))).numel() for group in layout.groups) <= 2 * sum(sizes)
    assert len(layout.groups) <= 1 + math.log2(max(sizes) / min(sizes))


def test_dynamics_with_mixed_sizes_samples_and_scores_each_variable():
    layout, indices = MultiCategoricalLayout(MIXED_SIZES), torch.tensor([[1, 37, 0, 8, 0, 11]])
    dynamics, latent = MixtureDynamics(0, layout, 1, ModelConfig(), 1, 0), layout.one_hot(indices)
    prediction = dynamics(torch.zeros(1, 1))
    loss = dynamics.compute_latent_loss(prediction, latent, latent, torch.tensor([False]))
    assert_close(loss[0], torch.tensor(MIXED_SIZES).log().mean())
    noise = dynamics.sample_noise(3, 1, torch.Generator().manual_seed(0))
    samples = dynamics.sample_next_latent(latent, prediction._replace(categorical_logits=50 * latent), noise)
    assert_close(samples, latent.expand(3, -1, -1))
