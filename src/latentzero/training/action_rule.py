"""Choosing between greedy and sampled actions by measurement, for `action_rule="auto"`.

A trial plays both rules on seeds of its own, so the logged score is never the maximum of two noisy scores.
Training samples its actions, so its returns indicate at no cost when greedy actions need a trial.
"""

import math
from dataclasses import dataclass
from statistics import fmean, variance

from latentzero.inference.agent import ActionRule

MIN_EPISODES = 2  # A standard error needs two.
SCHEDULE_FACTOR = 2  # Without evidence from training, a trial is due when the env step grows by this factor.
BACKOFF_FACTOR = 1.5  # The same, after a trial has contradicted the training returns.


def _get_standard_error(values: list[float]) -> float:
    return math.sqrt(variance(values) / len(values)) if len(values) >= MIN_EPISODES else 0.0


@dataclass
class ActionRuleSelector:
    rule: ActionRule = "greedy"
    last_trial_step: int = 0
    last_rejection_step: int = 0  # of the last trial in which greedy actions kept their lead

    def is_trial_due(
        self, env_step: int, returns: list[float], training_returns: list[float], is_final: bool
    ) -> bool:
        """`returns` are those of the current rule. `training_returns` are recent, and of the same env."""
        if self.rule == "sample" or len(training_returns) < MIN_EPISODES:
            return is_final or env_step >= SCHEDULE_FACTOR * self.last_trial_step
        gap = fmean(training_returns) - fmean(returns)
        if is_final:
            return gap > 0
        standard_error = math.hypot(_get_standard_error(training_returns), _get_standard_error(returns))
        return gap > standard_error and env_step >= BACKOFF_FACTOR * self.last_rejection_step

    def update_rule(self, env_step: int, greedy_returns: list[float], sampled_returns: list[float]) -> None:
        """Apply a trial, whose episodes are paired by seed. Greedy actions win a tie."""
        gains = [sampled - greedy for sampled, greedy in zip(sampled_returns, greedy_returns, strict=True)]
        margin = 0.0
        if self.rule == "greedy":
            # The factor approximates the 92% quantile of Student's t.
            margin = 1.3 * (1 + 2 / (len(gains) - 1)) * _get_standard_error(gains)
            if fmean(gains) <= margin:
                self.last_rejection_step = env_step
        self.rule = "sample" if fmean(gains) > margin else "greedy"
        self.last_trial_step = env_step
