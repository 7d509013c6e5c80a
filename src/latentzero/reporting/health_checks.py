"""Heuristics that detect common training problems in a run's logs. They are not statistical tests."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from latentzero.reporting.aggregation import find_first_crossing
from latentzero.reporting.comparison import EnvResults, RunGroup
from latentzero.reporting.log_reader import RunRecord

MIN_ITERATIONS = 20  # With fewer, a persistent problem cannot be distinguished from the initial transient.
MIN_MODEL_MEASUREMENTS = 6  # The model's accuracy is logged in few iterations.

# Envs without is_success often flag a failure in info, such as highway-env's "crashed".
FAILURE_INFO_KEY = re.compile(
    r"(?i)(is_|has_)?(crash(ed)?|colli(sion|ded)|fail(ed|ure)?|dead|died|fell|fallen|out_of_(bounds|road))"
)

HealthCheck = Callable[[RunRecord, RunGroup], bool]


class Finding(NamedTuple):
    title: str
    message: str
    seeds_by_group: list[tuple[RunGroup, list[int]]]
    is_error: bool = False


def _get_second_half_mean(run: RunRecord, metric: str, min_count: int = MIN_ITERATIONS) -> float:
    """Return NaN, which makes every comparison false, if there are fewer than `min_count` values."""
    values = run.get_finite_values(metric)
    return values[len(values) // 2 :].mean() if len(values) >= min_count else np.nan


def _has_reached_threshold(run: RunRecord, group: RunGroup) -> bool:
    return (
        group.threshold is not None
        and find_first_crossing(run.steps, run.mean_returns, group.threshold) < np.inf
    )


def _has_entropy_collapsed(run: RunRecord, group: RunGroup) -> bool:
    # Only for discrete actions: differential entropy can be negative and has no lower bound.
    entropy = run.get_finite_values("entropy")
    is_discrete = len(entropy) > 0 and entropy.min() >= 0
    return (
        is_discrete
        and _get_second_half_mean(run, "entropy") < 0.03 * entropy.max()
        and not _has_reached_threshold(run, group)
    )


def _has_low_explained_variance(run: RunRecord, group: RunGroup) -> bool:
    return _get_second_half_mean(run, "explained_variance") < 0.05 and not _has_reached_threshold(run, group)


def _has_never_succeeded(run: RunRecord, _: RunGroup) -> bool:
    return len(run.steps) > 0 and run.get_statistic("success_rate")[-1] == 0


def _has_ended_in_failure(run: RunRecord, _: RunGroup) -> bool:
    return any(
        FAILURE_INFO_KEY.fullmatch(name.removeprefix("info.")) and values[-1] >= 1
        for name, values in run.statistics.items()
    )


def _has_not_improved(run: RunRecord, group: RunGroup) -> bool:
    """Compare the last evaluation with the first training episodes, whose policy is almost random."""
    if "rating" in run.statistics:  # In self-play, training returns are those of the first player.
        return False
    training_returns = run.get_finite_values("mean_return")
    if len(training_returns) < MIN_ITERATIONS or not len(run.steps) or _has_reached_threshold(run, group):
        return False
    return run.mean_returns[-1] <= training_returns[:5].mean()


def _is_model_optimistic(run: RunRecord, _: RunGroup) -> bool:
    if len(real_returns := run.get_finite_values("real_return")) < MIN_MODEL_MEASUREMENTS:
        return False
    gaps = run.metrics.get("imagined_return", np.nan) - run.metrics["real_return"]
    gaps = gaps[np.isfinite(gaps)][len(real_returns) // 2 :]
    typical_return = np.abs(real_returns).mean()  # With 0, no reward has been seen.
    return bool(
        len(gaps) > 1
        and typical_return > 0
        and gaps.mean() > max(0.25 * typical_return, 3 * gaps.std(ddof=1) / np.sqrt(len(gaps)))
    )


def _has_failed_with(error: str, run: RunRecord, _: RunGroup) -> bool:
    return run.error == error


def _has_regressed(run: RunRecord, _: RunGroup) -> bool:
    if len(returns := run.mean_returns) < 10:
        return False
    smoothed = np.convolve(returns, np.ones(3) / 3, "valid")
    gain = smoothed.max() - smoothed[0]
    return gain > 4 * np.median(np.abs(np.diff(returns))) and smoothed[-1] < smoothed.max() - gain / 2


# The titles are listed in docs/experiments.md.
HEALTH_CHECKS: dict[str, tuple[HealthCheck, str]] = {
    "No episode succeeded": (
        _has_never_succeeded,
        "The success rate of the last evaluation is 0. If the return rose, the reward pays for something "
        "other than success. Otherwise increase max_env_step, or reward progress toward the goal.",
    ),
    "Every episode ended in failure": (
        _has_ended_in_failure,
        "A failure flag in info, such as crashed, is set at the end of every episode of the last evaluation. "
        "If each step has a negative reward, check that failing early does not give the highest return.",
    ),
    "The return did not improve": (
        _has_not_improved,
        "The last evaluation is no better than the first training episodes. Increase max_env_step, and check "
        "that the reward depends on the actions.",
    ),
    "Entropy collapsed": (
        _has_entropy_collapsed,
        "The policy is almost deterministic, so it has stopped exploring. If the return is still low, "
        "increase the policy's entropy_weight or decrease learning_rate.",
    ),
    "PPO keeps stopping on KL": (
        lambda run, _: _get_second_half_mean(run, "kl_stop") > 0.8,
        "ppo.target_kl stopped the update early on over 80% of recent rollouts, so the step size is too "
        "large for the number of epochs. Decrease learning_rate or ppo.epochs.",
    ),
    "The critic explains nothing": (
        _has_low_explained_variance,
        "Values explain under 5% of the variance of returns, so advantages are mostly noise. The reward "
        "may be too sparse, or may depend on steps older than context.",
    ),
    "Model learning moves the policy": (
        lambda run, _: _get_second_half_mean(run, "policy_drift") > 0.1,
        "World model updates change the policy by a KL divergence of over 0.1 per iteration. Increase "
        "model.anchor_weight or decrease model.learning_rate.",
    ),
    "The model is overconfident": (
        lambda run, _: _get_second_half_mean(run, "prediction_coverage_1", MIN_MODEL_MEASUREMENTS) < 0.6,
        "Under 60% of new observations fall inside the model's 90% interval for one step, so imagination has "
        "too little noise. Check that model.noise_scale is 1, or decrease model.replay_ratio if it overfits.",
    ),
    "The model is too optimistic": (
        _is_model_optimistic,
        "The policy earns clearly more in the model than in the env, so it may be exploiting the model's "
        "errors. Increase model.replay_ratio, or decrease imagination.rounds or search.reanalysis_rounds.",
    ),
    "The return fell back": (
        _has_regressed,
        "The return has lost over half of its peak improvement. The best agent is saved in best.safetensors.",
    ),
    "Episodes were cut short": (
        lambda run, _: run.capped_count > 0,
        "The last evaluation reached eval_step_limit, so its returns include truncated episodes.",
    ),
    "A seed was run twice": (
        lambda run, group: sum(other.seed == run.seed for other in group.runs) > 1,
        "Runs with the same seed are not independent, so only the longest is included.",
    ),
}


def run_health_checks(env_results: EnvResults) -> list[Finding]:
    def find_matching_seeds(check: HealthCheck) -> list[tuple[RunGroup, list[int]]]:
        return [
            (group, seeds)
            for group in env_results.groups
            if (seeds := sorted({run.seed for run in group.runs if check(run, group)}))
        ]

    errors = sorted({run.error for group in env_results.groups for run in group.runs} - {""})
    findings = [
        Finding("Failed", error, find_matching_seeds(partial(_has_failed_with, error)), is_error=True)
        for error in errors
    ]
    findings += [
        Finding(title, message, find_matching_seeds(check))
        for title, (check, message) in HEALTH_CHECKS.items()
    ]
    return [finding for finding in findings if finding.seeds_by_group]
