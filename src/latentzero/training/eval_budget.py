"""The default evaluation interval and step limit, which keep evaluation to about a fifth of a run's time.

Cost is estimated from counted steps and never from the clock, so that logs are reproducible. Its unit is the
time of one training env step, updates included.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import batched, islice
from statistics import fmean

from latentzero.config.schema import Config
from latentzero.envs.probe import iter_timesteps
from latentzero.envs.shared_rngs import seed_global_rngs
from latentzero.envs.timestep import BatchedEnv

MAX_COST_RATIO = 0.2  # of evaluation to training
STOP_VALUE_ALLOWANCE = 4_000  # Added to the budget, so that a short task stops as soon as it is solved.
FINAL_COST_FACTOR = 2  # The final evaluation often includes a trial of the action rules.
# (cost per batch, cost per env step), by (has images, uses search). Fitted to CartPole, Pendulum and Pong.
STEP_COSTS = {
    (False, False): (0.25, 0.015),
    (False, True): (1.2, 0.125),
    (True, False): (0.4, 0.2),
    (True, True): (1.3, 0.28),
}
MIN_STEP_LIMIT = 1_000
STEP_LIMIT_DIVISOR = 10  # An episode that may never end is limited to max_env_step divided by this.
LENGTH_MARGIN = 4  # The limit is at least this multiple of the longest finished training episode.


@dataclass
class BudgetState:
    total_cost: float = 0.0  # of all evaluations and trials so far
    last_cost: float | None = None  # of the last logged evaluation
    step_limit: int = 0  # It is stored, so that a larger max_env_step does not change the scale of returns.
    can_episodes_end: bool | None = None  # None until an episode has ended or has been played to find out


class EvalBudget:
    def __init__(
        self, config: Config, envs: BatchedEnv, adaptive_names: Collection[str], time_limit: int | None
    ) -> None:
        """Only the settings in `adaptive_names` are adapted. `time_limit` is the env's own."""
        self.config, self.envs, self.adaptive_names = config, envs, adaptive_names
        has_images = any(spec.kind == "image" for spec in envs.specs.observations)
        self.batch_cost, self.step_cost = STEP_COSTS[has_images, config.evaluation_simulations > 0]
        self.state = BudgetState(step_limit=max(config.max_env_step // STEP_LIMIT_DIVISOR, MIN_STEP_LIMIT))
        self.time_limit = time_limit

    @property
    def step_limit(self) -> int:
        if "eval_step_limit" in self.adaptive_names and self.time_limit is None:
            return min(self.state.step_limit, self.config.eval_step_limit)
        return self.config.eval_step_limit

    def add_training_lengths(self, lengths: list[int]) -> None:
        self.state.step_limit = max(self.state.step_limit, LENGTH_MARGIN * max(lengths, default=0))
        if lengths:
            self.state.can_episodes_end = True

    def measure_episode_length(self, on_step: Callable[[], None]) -> None:
        """If no episode has ended yet, tell long episodes from endless ones by one with random actions."""
        if self.state.can_episodes_end is not None or self.step_limit == self.config.eval_step_limit:
            return
        max_length = self.config.eval_step_limit
        with seed_global_rngs(0):
            for length, timestep in enumerate(
                islice(iter_timesteps(self.envs, 0, max_length), max_length + 1)
            ):
                if timestep.done:
                    self.add_training_lengths([length])
                    return
                on_step()
        self.state.can_episodes_end = False

    @property
    def final_step_limit(self) -> int:
        """The final evaluation is the run's score, so the budget shortens only endless episodes."""
        return self.config.eval_step_limit if self.state.can_episodes_end else self.step_limit

    def add_evaluation(self, lengths: list[int], is_trial: bool) -> None:
        cost = self._estimate_cost(lengths)
        self.state.total_cost += cost
        if not is_trial:
            self.state.last_cost = cost

    def can_evaluate(self, env_step: int, training_lengths: list[int], may_be_solved: bool) -> bool:
        """Return whether an evaluation before the final one fits in the budget."""
        if "eval_every" not in self.adaptive_names:
            return True
        if (cost := self.state.last_cost) is None:
            length = min(fmean(training_lengths or [self.time_limit or self.step_limit]), self.step_limit)
            cost = self._estimate_cost([round(length)] * self.config.n_evaluator_episode)
        total_cost = self.state.total_cost - (0 if self.config.stop_value is None else STOP_VALUE_ALLOWANCE)
        if may_be_solved:  # This evaluation is likely to be the final one.
            return total_cost <= MAX_COST_RATIO * env_step
        final_budget = MAX_COST_RATIO * self.config.max_env_step - FINAL_COST_FACTOR * cost
        return total_cost + cost <= min(MAX_COST_RATIO * env_step, final_budget)

    def _estimate_cost(self, lengths: list[int]) -> float:
        batch_count = sum(map(max, batched(lengths, self.envs.num_envs, strict=False)))
        return self.batch_cost * batch_count + self.step_cost * sum(lengths)
