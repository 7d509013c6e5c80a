"""The data of each chart of a report."""

from itertools import product

import numpy as np

from latentzero.reporting.aggregation import ConfidenceInterval, compute_interquartile_mean
from latentzero.reporting.comparison import EnvResults, RunGroup
from latentzero.reporting.renderer import Chart, Trace
from latentzero.runs.status import OFFLINE_ITERATION_KEY

MAX_CURVE_POINTS = 200
NUM_METRIC_BINS = 50
MAX_EPISODE_CHARTS = 24  # The tables have every statistic.
# The keys are attribute names of RunRecord.
AXIS_LABELS = {"steps": "environment steps", "seconds": "seconds of training"}
# The keys are those of metrics.jsonl.
METRIC_AXIS_LABELS = {OFFLINE_ITERATION_KEY: "offline iterations", "env_step": AXIS_LABELS["steps"]}
# Section -> key in metrics.jsonl -> (title, caption).
DIAGNOSTICS = {
    "Policy": {
        "mean_return": ("Training return", "Of episodes collected with exploration."),
        "mean_length": ("Training episode length", "In environment steps."),
        "success_rate": ("Training success rate", "Of episodes collected with exploration."),
        "entropy": ("Entropy", "It should decrease slowly, and not to zero."),
        "approx_kl": ("Approximate KL", "Policy change per PPO update."),
        "clip_fraction": ("Clip fraction", "Ratios outside the clip range."),
        "kl_stop": ("KL stops", "Updates stopped early by ppo.target_kl."),
        "explained_variance": ("Explained variance", "1 is a perfect critic; 0 is a constant."),
        "advantage_mean": ("Advantage mean", "Far from 0, the critic lags the policy."),
        "advantage_std": ("Advantage standard deviation", "Before normalization, in scaled rewards."),
        "policy_loss": ("Policy loss", "PPO's surrogate, or the fit to search targets."),
        "value_loss": ("Value loss", "On on-policy rollouts."),
        "imagined_approx_kl": ("Imagined KL", "Approximate KL on imagined rollouts."),
        "imagined_explained_variance": ("Imagined explained variance", "On imagined rollouts."),
    },
    "World model on new steps": {
        "prediction_error_1": ("Error at step 1", "1 equals predicting no change."),
        "prediction_error_5": ("Error at step 5", "1 equals predicting no change."),
        "prediction_error_15": ("Error at step 15", "1 equals predicting no change."),
        "prediction_coverage_1": ("Coverage at step 1", "Real values inside the 90% interval."),
        "prediction_coverage_5": ("Coverage at step 5", "Real values inside the 90% interval."),
        "prediction_coverage_15": ("Coverage at step 15", "Real values inside the 90% interval."),
        "imagined_return": ("Imagined return", "Of the policy in the model, over up to 15 steps."),
        "real_return": ("Real return", "From the same starts, over the same steps."),
    },
    "World model": {
        "latent_loss": ("Next-latent loss", "Prediction loss of the next latent state."),
        "tracking_loss": ("Tracking loss", "Image change that the landmarks do not explain."),
        "keypoint_loss": ("Keypoint loss", "Image content that the keypoints do not explain."),
        "cloning_loss": ("Cloning loss", "Negative log-likelihood of the logged actions."),
        "reward_loss": ("Reward loss", "Cross-entropy of the predicted reward."),
        "termination_loss": ("Termination loss", "Cross-entropy of the predicted termination."),
        "legality_loss": ("Legality loss", "Cross-entropy of the predicted action mask."),
        "replay_value_loss": ("Value loss on replay", "An auxiliary loss for the features."),
        "anchor_loss": ("Anchor loss", "KL penalty to the reference policy."),
        "policy_drift": ("Policy drift", "Policy KL caused by world model updates."),
        "model_gradient_norm": ("Gradient norm", "Before clipping."),
        "steps_per_second": ("Throughput", "Environment steps per second."),
    },
}


def make_return_chart(env_results: EnvResults, axis: str) -> Chart:
    return Chart(
        f"Return by {AXIS_LABELS[axis]}",
        AXIS_LABELS[axis],
        [_make_evaluation_trace(group, axis, "mean_return") for group in env_results.groups],
        caption="Thin: each seed. Thick: their interquartile mean, with its 95% interval.",
        threshold=env_results.threshold,
    )


def make_episode_charts(env_results: EnvResults) -> list[Chart]:
    """Return a chart of each episode statistic of the evaluations, without the curves of single seeds."""
    episode_charts = []
    for statistic in env_results.episode_statistics[:MAX_EPISODE_CHARTS]:
        traces = [_make_evaluation_trace(group, "steps", statistic) for group in env_results.groups]
        traces = [trace._replace(seed_curves=()) for trace in traces if len(trace.x)]
        title, caption = describe_statistic(statistic)
        episode_charts.append(Chart(title, AXIS_LABELS["steps"], traces, caption=caption))
    return episode_charts


def describe_statistic(statistic: str) -> tuple[str, str]:
    """Return the title and the caption of a key of `RunRecord.statistics`."""
    prefix, _, info_key = statistic.partition(".")
    return {
        "mean_length": ("Episode length", "In environment steps."),
        "success_rate": ("Success rate", "Episodes that end with is_success."),
        "rating": ("Rating", "Elo, with random play at 0."),
        "info": (f"{info_key}, last step", "From info, at each episode's last step."),
        "info_mean": (f"{info_key}, mean", "From info, averaged over each episode."),
    }[prefix]


def _make_evaluation_trace(group: RunGroup, axis: str, statistic: str) -> Trace:
    """Aggregate over the x range common to all seeds. A run that stopped early holds its last value."""
    seed_curves = [curve for run in group.runs if len((curve := run.get_curve(axis, statistic))[0])]
    runs = [run for run in group.included_runs if len(run.get_curve(axis, statistic)[0])]
    if not (curves := [run.get_curve(axis, statistic) for run in runs]):
        empty = np.empty(0)
        return Trace(group.label, group.color, empty, ConfidenceInterval(empty, None, None), seed_curves)
    ends = [x[-1] for (x, _), run in zip(curves, runs, strict=True) if not run.stopped_early]
    start = max(x[0] for x, _ in curves)
    end = max(min(ends, default=max(x[-1] for x, _ in curves)), start)
    grid = np.unique(np.concatenate([x for x, _ in curves]).clip(start, end))
    grid = grid if len(grid) <= MAX_CURVE_POINTS else np.linspace(start, end, MAX_CURVE_POINTS)
    interval = compute_interquartile_mean(np.array([np.interp(grid, *curve) for curve in curves]))
    return Trace(group.label, group.color, grid, interval, seed_curves)


def make_diagnostic_charts(env_results: EnvResults) -> dict[tuple[str, str], list[Chart]]:
    """Return the charts by section and x label, omitting metrics that no run logged."""
    charts_by_section: dict[tuple[str, str], list[Chart]] = {}
    for (x_key, x_label), (section, metrics) in product(METRIC_AXIS_LABELS.items(), DIAGNOSTICS.items()):
        for metric, (title, caption) in metrics.items():
            traces = [
                trace for group in env_results.groups if (trace := _make_metric_trace(group, x_key, metric))
            ]
            if traces:
                chart = Chart(title, x_label, traces, caption=caption)
                charts_by_section.setdefault((section, x_label), []).append(chart)
    return charts_by_section


def _make_metric_trace(group: RunGroup, x_key: str, metric: str) -> Trace | None:
    """Average `metric` in bins of `x_key`, then take the median and range over seeds."""
    if not (
        curves := [curve for run in group.runs if len((curve := run.get_metric_curve(x_key, metric))[0])]
    ):
        return None
    edges = np.linspace(0, max(x.max() for x, _ in curves), NUM_METRIC_BINS + 1)
    means = np.ma.masked_invalid([_average_in_bins(*curve, edges) for curve in curves])
    has_data = means.count(0) > 0
    median, low, high = (
        np.array(reduction(means, 0))[has_data] for reduction in (np.ma.median, np.ma.min, np.ma.max)
    )
    return Trace(group.label, group.color, edges[1:][has_data], ConfidenceInterval(median, low, high))


def _average_in_bins(x: np.ndarray, values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    bin_indices = (edges.searchsorted(x) - 1).clip(0, NUM_METRIC_BINS - 1)
    sums = np.bincount(bin_indices, values, NUM_METRIC_BINS)
    with np.errstate(invalid="ignore"):  # The mean of an empty bin is NaN.
        return sums / np.bincount(bin_indices, minlength=NUM_METRIC_BINS)
