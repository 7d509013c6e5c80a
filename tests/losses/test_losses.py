"""The losses, returns and two-hot encoding, against values that are worked out in each test."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from latentzero.losses.ppo import compute_ppo_loss, normalize_advantages
from latentzero.losses.returns import compute_gae, compute_leave_one_out_baseline, compute_vtrace_targets
from latentzero.losses.two_hot import decode_two_hot, encode_two_hot, make_support

deterministic_examples = settings(max_examples=50, derandomize=True, deadline=None)


def test_ppo_loss_equals_worked_example():
    ratio, advantage = tensor([1.5, 0.5, 1.5, 0.5, 9.0]), tensor([2.0, 2.0, -2.0, -2.0, 100.0])
    result = compute_ppo_loss(ratio.log(), torch.zeros(5), advantage, tensor([1.0, 1, 1, 1, 0]), 0.2)
    assert result.loss.item() == pytest.approx(-(2.4 + 1.0 - 3.0 - 1.6) / 4)
    assert result.approx_kl.item() == pytest.approx(-math.log(0.75) / 2)
    assert result.clip_fraction.item() == 1


@pytest.mark.parametrize("advantage", [1.0, -1.0])
def test_ppo_loss_with_extreme_log_ratio_is_finite(advantage):
    log_prob = tensor([100.0, -100.0], requires_grad=True)
    result = compute_ppo_loss(log_prob, torch.zeros(2), torch.full((2,), advantage), torch.ones(2), 0.2)
    result.loss.backward()
    assert torch.stack(result).isfinite().all()
    assert log_prob.grad.isfinite().all()


def test_equal_advantages_normalize_to_zero():
    assert normalize_advantages(torch.full((7,), 0.7), torch.ones(7)).tolist() == [0] * 7


def test_advantage_epsilon_limits_amplification():
    actual = normalize_advantages(tensor([0.999, 1.001]), torch.ones(2), epsilon=0.499)
    assert_close(actual, tensor([-0.002, 0.002]))


def test_gae_with_truncation_and_termination_equals_worked_example():
    # Step 1 is truncated, and step 2 terminates.
    reward, value, next_value = tensor([[1.0, 2, 3]]), tensor([[0.5, 1, 2]]), tensor([[1.0, 4, 7]])
    advantage = compute_gae(reward, value, next_value, tensor([[0.5, 0.5, 0]]), tensor([[0.8, 0, 0]]))
    assert_close(advantage, tensor([[1 + 0.4 * 3, 3, 1]]))


def test_leave_one_out_baseline_excludes_own_advantage():
    advantage = tensor([[1.0], [10], [2], [20], [6], [30]])
    assert compute_leave_one_out_baseline(advantage, 3).flatten().tolist() == [4, 25, 3.5, 20, 1.5, 15]
    assert not compute_leave_one_out_baseline(advantage, 1).any()


def test_vtrace_equals_worked_example():
    reward, value, next_value = tensor([[1.0, 2]]), tensor([[0.0, 1]]), tensor([[1.0, 4]])
    discount = trace = torch.full((1, 2), 0.5)
    # The TD errors are 1.5 and 3, and the ratios are clipped to 1 and 0.5.
    actual = compute_vtrace_targets(reward, value, next_value, discount, trace, tensor([[3.0, 0.5]]).log())
    assert_close(actual, tensor([[1.5 + 0.25 * 1.5, 2.5]]))


@deterministic_examples
@given(st.integers(0, 2**31))
def test_on_policy_vtrace_equals_lambda_return(seed):
    inputs = torch.rand(5, 3, 6, generator=torch.Generator().manual_seed(seed))
    reward, value, next_value, discount, trace = inputs
    expected = value + compute_gae(reward, value, next_value, discount, trace)
    actual = compute_vtrace_targets(reward, value, next_value, discount, trace, torch.zeros(3, 6))
    assert_close(actual, expected)


@deterministic_examples
@given(st.floats(-3000, 3000))
def test_two_hot_encoding_preserves_expectation(target):
    support = make_support(3000, 41)
    probs = encode_two_hot(tensor(target), support)
    assert probs.count_nonzero() <= 2
    assert decode_two_hot(probs.log(), support).item() == pytest.approx(target, rel=1e-5, abs=1e-6)
