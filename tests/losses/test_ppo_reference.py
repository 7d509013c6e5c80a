"""The library's masked, batched PPO loss and GAE against the example's reference, in values and gradients.

The reference supports neither weights nor masks. It receives each sample repeated by its weight, a softmax
over only the legal actions, and one rollout at a time.
"""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from latentzero.core.specs import DiscreteActionSpec
from latentzero.losses.ppo import compute_ppo_loss, normalize_advantages
from latentzero.losses.returns import compute_gae
from latentzero.model.distributions import make_action_adapter

REFERENCE_PATH = Path(__file__).parents[2] / "examples/ppo_clip/from_scratch.py"
reference = SimpleNamespace(**runpy.run_path(str(REFERENCE_PATH)))

deterministic_examples = settings(derandomize=True, database=None, deadline=None, max_examples=100)
seeds = st.integers(0, 2**32 - 1)
shapes = st.tuples(st.integers(1, 4), st.integers(1, 8))  # [batch, time]
clip_ratios = st.sampled_from([0.0, 0.1, 0.2, 0.5, 100.0])
fractions = st.sampled_from([0.0, 1.0]) | st.floats(0.01, 1)


def sample_normal(shape, generator):
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def sample_counts(shape, generator):
    """Return integer sample weights from 0 to 2, of which at least one is nonzero."""
    counts = torch.randint(3, shape, generator=generator)
    counts.view(-1)[torch.randint(counts.numel(), (), generator=generator)] = 1
    return counts


def repeat_samples(values, counts):
    return values.flatten().repeat_interleave(counts.flatten())


def assert_gradients_close(actual, expected, inputs, grad_output=None):
    assert_close(*(torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected)))


def assert_ppo_outputs_close(actual, expected, inputs):
    for field in ("loss", "approx_kl", "clip_fraction"):
        assert_close({field: getattr(actual, field)}, {field: getattr(expected, field)})
    assert_gradients_close(actual.loss, expected.loss, inputs)


@deterministic_examples
@given(seeds, shapes, clip_ratios, st.sampled_from([0, 0.1, 1, 30, 1000]), st.sampled_from([1, 0.01]))
def test_weighted_ppo_loss_matches_reference(seed, shape, clip_ratio, log_ratio_std, weight_scale):
    generator = torch.Generator().manual_seed(seed)
    counts = sample_counts(shape, generator)
    advantage, old_log_prob = sample_normal(shape, generator), sample_normal(shape, generator)
    log_prob = (old_log_prob + log_ratio_std * sample_normal(shape, generator)).requires_grad_()
    inputs = log_prob, old_log_prob, advantage

    actual = compute_ppo_loss(*inputs, weight_scale * counts.double(), clip_ratio)
    expected = reference.compute_ppo_loss(*(repeat_samples(values, counts) for values in inputs), clip_ratio)
    assert_ppo_outputs_close(actual, expected, log_prob)


@deterministic_examples
@given(seeds, st.integers(1, 8), st.lists(st.integers(1, 5), min_size=1, max_size=3), clip_ratios)
def test_ppo_loss_with_masked_logits_matches_reference_on_legal_actions(seed, batch_size, sizes, clip_ratio):
    generator = torch.Generator().manual_seed(seed)
    counts, advantage = sample_counts((batch_size,), generator), sample_normal(batch_size, generator)
    old_logits = sample_normal((batch_size, sum(sizes)), generator)
    logits = (old_logits + 0.5 * sample_normal(old_logits.shape, generator)).requires_grad_()
    action = torch.stack([torch.randint(size, (batch_size,), generator=generator) for size in sizes], -1)
    one_hot = torch.cat([action[:, [i]] == torch.arange(size) for i, size in enumerate(sizes)], -1)
    action_mask = one_hot | (sample_normal(one_hot.shape, generator) > 0)
    adapter = make_action_adapter(DiscreteActionSpec((len(sizes),), "int64", tuple(sizes), (0,) * len(sizes)))

    def compute_log_prob(logits):
        return adapter.make_distribution(logits, action_mask).log_prob(action)

    def compute_reference_log_prob(logits):
        chunks = (values.flatten().split(sizes * batch_size) for values in (logits, action_mask, one_hot))
        log_probs = [
            class_logits[is_selected] - class_logits[is_legal].logsumexp(0)
            for class_logits, is_legal, is_selected in zip(*chunks, strict=True)
        ]
        return repeat_samples(torch.cat(log_probs).view(batch_size, -1).sum(-1), counts)

    actual = compute_ppo_loss(
        compute_log_prob(logits), compute_log_prob(old_logits), advantage, counts.double(), clip_ratio
    )
    expected = reference.compute_ppo_loss(
        compute_reference_log_prob(logits),
        compute_reference_log_prob(old_logits),
        repeat_samples(advantage, counts),
        clip_ratio,
    )
    assert_close(repeat_samples(compute_log_prob(logits), counts), compute_reference_log_prob(logits))
    assert_ppo_outputs_close(actual, expected, logits)


@deterministic_examples
@given(seeds, shapes, st.sampled_from([1e-3, 1, 1e6]), st.sampled_from([0, 100]))
def test_weighted_advantage_normalization_matches_reference(seed, shape, scale, offset):
    generator = torch.Generator().manual_seed(seed)
    counts = sample_counts(shape, generator)
    advantage = (scale * (sample_normal(shape, generator) + offset)).requires_grad_()

    actual = repeat_samples(normalize_advantages(advantage, counts.double()), counts)
    expected = reference.normalize_advantages(repeat_samples(advantage, counts))
    assert_close(actual, expected)
    if counts.count_nonzero() > 1:  # The standard deviation is not differentiable at 0.
        assert_gradients_close(actual, expected, advantage, sample_normal(actual.shape, generator))


@deterministic_examples
@given(seeds, shapes, fractions, fractions, st.sampled_from([0, 0.2, 0.6]))
def test_batched_gae_with_termination_and_truncation_matches_reference(
    seed, shape, gamma, gae_lambda, done_probability
):
    generator = torch.Generator().manual_seed(seed)
    inputs = [sample_normal(shape, generator).requires_grad_() for _ in ("reward", "value", "next_value")]
    terminated, truncated = torch.rand((2, *shape), generator=generator) < done_probability

    discount, trace = gamma * (~terminated).double(), gae_lambda * (~(terminated | truncated)).double()
    actual = compute_gae(*inputs, discount, trace)
    rollouts = zip(*inputs, terminated, truncated, strict=True)
    expected = torch.stack([reference.compute_gae(*rollout, gamma, gae_lambda) for rollout in rollouts])
    assert_close(actual, expected)
    assert_gradients_close(actual, expected, inputs, sample_normal(shape, generator))
