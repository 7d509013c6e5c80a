"""Tests of from_scratch.py against analytically derived values. Run this file directly or with pytest."""

import math
import subprocess
import sys
import unittest
from pathlib import Path

import torch
from from_scratch import compute_gae, compute_ppo_loss, normalize_advantages

LESSON_DIRECTORY = Path(__file__).parent
LN2 = math.log(2)


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_close(actual, expected, rtol=1e-6):
    """Compare with atol=0, so that an expected zero must be exactly zero."""
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype), rtol=rtol, atol=0)


def compute_loss_and_gradient(log_ratio, advantage, epsilon=0.2):
    """Return the output of compute_ppo_loss, and the gradient of the loss with respect to log_prob."""
    old_log_prob = torch.full_like(log_ratio, -3)
    log_prob = (old_log_prob + log_ratio).requires_grad_()
    result = compute_ppo_loss(log_prob, old_log_prob, torch.tensor(advantage, dtype=log_ratio.dtype), epsilon)
    result.loss.sum().backward()
    return result, log_prob.grad


class TestObjective(unittest.TestCase):
    def assert_loss_and_gradient(self, ratio, advantage, loss, gradient, epsilon=0.2):
        result, actual_gradient = compute_loss_and_gradient(make_tensor(ratio).log(), advantage, epsilon)
        assert_close(result.loss, loss)
        assert_close(actual_gradient, gradient)

    def test_positive_advantage_above_clip_range_has_zero_gradient(self):
        self.assert_loss_and_gradient([1.5], [2], loss=-1.2 * 2, gradient=[0])

    def test_positive_advantage_below_clip_range_is_unclipped(self):
        self.assert_loss_and_gradient([0.5], [2], loss=-0.5 * 2, gradient=[-1])

    def test_negative_advantage_above_clip_range_is_unclipped(self):
        self.assert_loss_and_gradient([1.5], [-2], loss=1.5 * 2, gradient=[3])

    def test_negative_advantage_below_clip_range_has_zero_gradient(self):
        self.assert_loss_and_gradient([0.5], [-2], loss=0.8 * 2, gradient=[0])

    def test_loss_is_the_mean_over_the_batch(self):
        # The four cases above: (-2.4 - 1 + 3 + 1.6) / 4.
        self.assert_loss_and_gradient(
            [1.5, 0.5, 1.5, 0.5], [2, 2, -2, -2], loss=0.3, gradient=[0, -0.25, 0.75, 0]
        )

    def test_ratio_inside_clip_range_has_full_gradient(self):
        self.assert_loss_and_gradient([1.1, 0.9], [2, -4], loss=(-2.2 + 3.6) / 2, gradient=[-1.1, 1.8])

    def test_gradient_becomes_zero_at_clip_boundary(self):
        self.assert_loss_and_gradient([1.1999, 1.2001], [2, 2], loss=-2.3999, gradient=[-1.1999, 0])
        self.assert_loss_and_gradient([0.8001, 0.7999], [-2, -2], loss=1.6001, gradient=[0.8001, 0])

    def test_epsilon_0_has_gradient_only_where_objective_decreased(self):
        # The objectives are 2, 1, -3 and -2.
        self.assert_loss_and_gradient(
            [1.5, 0.5, 1.5, 0.5], [2, 2, -2, -2], loss=0.5, gradient=[0, -0.25, 0.75, 0], epsilon=0
        )

    def test_epsilon_0_at_ratio_1_has_half_gradient(self):
        self.assert_loss_and_gradient([1, 1], [2, -4], loss=1, gradient=[-0.5, 1], epsilon=0)

    def test_epsilon_100_is_unclipped_up_to_a_ratio_of_101(self):
        self.assert_loss_and_gradient([50, 0.01], [2, -2], loss=-49.99, gradient=[-50, 0.01], epsilon=100)
        self.assert_loss_and_gradient([200], [2], loss=-202, gradient=[0], epsilon=100)

    def test_leading_axes_are_independent_batches(self):
        self.assert_loss_and_gradient([[1.5], [0.5]], [[2], [2]], loss=[-2.4, -1], gradient=[[0], [-1]])

    def test_extreme_log_ratios_stay_finite_in_float32(self):
        max_ratio, min_ratio = math.exp(20), math.exp(-20)
        for magnitude in (100, 1e4, math.inf):
            log_ratio = torch.tensor(
                [[magnitude], [magnitude], [-magnitude], [-magnitude]], dtype=torch.float32
            )
            result, gradient = compute_loss_and_gradient(log_ratio, [[1], [-1], [1], [-1]])
            assert_close(result.loss, [-1.2, max_ratio, -min_ratio, 0.8])
            assert_close(result.approx_kl, [max_ratio - 21, max_ratio - 21, 19, 19])
            assert_close(gradient, [[0]] * 4)

    def test_ratio_is_correct_when_probabilities_underflow(self):
        result = compute_ppo_loss(torch.tensor([-1001.0]), torch.tensor([-1000.0]), torch.ones(1))
        assert_close(result.loss, -1 / math.e)

    def test_only_log_prob_receives_gradient(self):
        inputs = [make_tensor([x]).requires_grad_() for x in (-1, -1, 2)]
        compute_ppo_loss(*inputs).loss.backward()
        self.assertEqual([x.grad is not None for x in inputs], [True, False, False])

    def test_invalid_arguments_raise_value_error(self):
        zeros = torch.zeros(3)
        with self.assertRaisesRegex(ValueError, r"expected equal shapes .* got \(3,\), \(3,\) and \(3, 1\)"):
            compute_ppo_loss(zeros, zeros, zeros[:, None])
        with self.assertRaisesRegex(ValueError, r"expected epsilon >= 0, got -0\.1"):
            compute_ppo_loss(zeros, zeros, zeros, epsilon=-0.1)


class TestDiagnostics(unittest.TestCase):
    def test_diagnostics_of_unchanged_policy_are_zero(self):
        result, _ = compute_loss_and_gradient(make_tensor([0, 0]), [1, -1], epsilon=0)
        assert_close(result.approx_kl, 0)
        assert_close(result.clip_fraction, 0)

    def test_diagnostics_of_single_sample_match_formula(self):
        result, _ = compute_loss_and_gradient(make_tensor([LN2]), [1])
        assert_close(result.approx_kl, 1 - LN2)
        assert_close(result.clip_fraction, 1)

    def test_approx_kl_is_exact_when_action_frequencies_equal_old_policy(self):
        # From (3/4, 1/4) to (1/2, 1/2), with the first action sampled three times and the second once.
        result, _ = compute_loss_and_gradient(make_tensor([2 / 3, 2 / 3, 2 / 3, 2]).log(), [0] * 4)
        assert_close(result.approx_kl, 0.75 * math.log(1.5) + 0.25 * math.log(0.5))

    def test_approx_kl_of_small_log_ratio_is_accurate_in_float32(self):
        result, _ = compute_loss_and_gradient(torch.tensor([2.0**-13]), [1])
        assert_close(result.approx_kl, 2.0**-27, rtol=0.01)

    def test_clip_fraction_counts_both_sides_of_clip_range(self):
        result, _ = compute_loss_and_gradient(make_tensor([0.5, 0.81, 1, 1.21, 1.5]).log(), [1] * 5)
        assert_close(result.clip_fraction, 3 / 5)


class TestGAE(unittest.TestCase):
    """With gamma 0.5 and no done flag, TD errors are 1 + 2 - 2 = 1, 2 + 4 - 4 = 2 and 3 + 8 - 8 = 3."""

    def compute_advantages(
        self, gae_lambda, terminated=(0, 0, 0), truncated=(0, 0, 0), next_value=(4, 8, 16)
    ):
        flags = make_tensor(terminated).bool(), make_tensor(truncated).bool()
        return compute_gae(
            make_tensor([1, 2, 3]),
            make_tensor([2, 4, 8]),
            make_tensor(next_value),
            *flags,
            gamma=0.5,
            gae_lambda=gae_lambda,
        )

    def test_lambda_0_is_the_td_error(self):
        assert_close(self.compute_advantages(gae_lambda=0), [1, 2, 3])

    def test_lambda_1_is_the_bootstrapped_return_minus_the_value(self):
        assert_close(
            self.compute_advantages(gae_lambda=1), [1 + 2 / 2 + 3 / 4 + 16 / 8 - 2, 2 + 3 / 2 + 16 / 4 - 4, 3]
        )

    def test_other_lambdas_decay_by_gamma_times_lambda(self):
        assert_close(self.compute_advantages(gae_lambda=0.8), [1 + 0.4 * 2 + 0.16 * 3, 2 + 0.4 * 3, 3])

    def test_termination_drops_the_bootstrap_and_the_next_episode(self):
        # The middle TD error becomes 2 - 4, and the final state's value is never used.
        assert_close(
            self.compute_advantages(gae_lambda=0.8, terminated=(0, 1, 0), next_value=(4, math.nan, 16)),
            [0.2, -2, 3],
        )

    def test_truncation_bootstraps_from_the_final_state_and_drops_the_next_episode(self):
        # The bootstrap value is 20, not the next episode's initial value of 8: the TD error is 2 + 10 - 4.
        assert_close(
            self.compute_advantages(gae_lambda=0.8, truncated=(0, 1, 0), next_value=(4, 20, 16)), [4.2, 8, 3]
        )

    def test_termination_on_the_time_limit_is_a_termination(self):
        assert_close(
            self.compute_advantages(gae_lambda=0.8, terminated=(0, 1, 0), truncated=(0, 1, 0)), [0.2, -2, 3]
        )

    def test_single_step_rollout_equals_td_error(self):
        ones, terminated = make_tensor([[1], [1]]), torch.tensor([[True], [False]])
        assert_close(compute_gae(ones, 2 * ones, 10 * ones, terminated, ~terminated, 0.9, 0.95), [[-1], [8]])


class TestNormalizeAdvantages(unittest.TestCase):
    def test_each_batch_gets_mean_0_and_standard_deviation_1(self):
        # The first row has mean 2 and variance (4 * 1 + 16) / 5 = 4. The second is 100 times it, plus 7.
        advantage = make_tensor([[1, 1, 1, 1, 6], [107, 107, 107, 107, 607]])
        assert_close(normalize_advantages(advantage), [[-0.5, -0.5, -0.5, -0.5, 2]] * 2)

    def test_constant_batch_becomes_zeros(self):
        assert_close(normalize_advantages(make_tensor([3])), [0])
        assert_close(normalize_advantages(make_tensor([3, 3, 3])), [0, 0, 0])

    def test_rounding_error_in_mean_is_not_amplified(self):
        for size in range(2, 40):
            assert_close(normalize_advantages(torch.full((size,), 0.7)), [0] * size)


class TestLesson(unittest.TestCase):
    def test_demonstration_passes_its_checks_without_the_library(self):
        code = (
            "import runpy, sys; sys.modules['latentzero'] = None; "
            "runpy.run_path('from_scratch.py', run_name='__main__')"
        )
        process = subprocess.run(
            [sys.executable, "-c", code], cwd=LESSON_DIRECTORY, capture_output=True, text=True
        )
        self.assertEqual(process.returncode, 0, process.stderr)
        self.assertIn("All self-checks passed.", process.stdout)

    def test_readme_quotes_the_saved_tables(self):
        readme = (LESSON_DIRECTORY / "README.md").read_text(encoding="utf-8")
        tables = {
            path.name: path.read_text(encoding="utf-8") for path in LESSON_DIRECTORY.glob("results/*.md")
        }
        self.assertTrue(tables)
        self.assertEqual([name for name, table in tables.items() if table not in readme], [])


if __name__ == "__main__":
    unittest.main()
