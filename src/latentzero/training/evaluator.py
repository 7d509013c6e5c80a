"""Evaluation during training: when it is due, and with which step limit and action rule."""

import copy
from collections.abc import Callable
from dataclasses import asdict
from statistics import fmean
from typing import Any, NamedTuple

from latentzero.config.schema import Config
from latentzero.core.seeding import SeedStream, derive_seed
from latentzero.envs.timestep import BatchedEnv
from latentzero.inference.agent import ActionRule, Agent
from latentzero.inference.evaluation import Evaluation, run_episodes
from latentzero.model.world_model import WorldModel
from latentzero.training.action_rule import MIN_EPISODES, ActionRuleSelector
from latentzero.training.eval_budget import BudgetState, EvalBudget
from latentzero.training.league import League

RECENT_EPISODE_COUNT = 20
LATEST_EPISODE_COUNT = 4  # Their mean return predicts whether an evaluation would reach stop_value.
RECENT_FRACTION = 0.2  # Only episodes that lie within this last part of the run describe the final policy.
ENDLESS_TRIAL_DIVISOR = 4  # If no episode ends, trials use the step limit divided by this.


class TrainingEpisode(NamedTuple):
    episode_return: float
    length: int
    start_step: int  # the approximate env step of its reset


class Evaluator:
    def __init__(
        self,
        model: WorldModel,
        config: Config,
        envs: BatchedEnv,
        budget: EvalBudget,
        league: League | None = None,
    ) -> None:
        """`league` is required for a two-player game."""
        self.league = league
        self.model, self.config, self.envs, self.budget = model, config, envs, budget
        self.selector = ActionRuleSelector("sample" if config.action_rule == "sample" else "greedy")
        self.recent_episodes: list[TrainingEpisode] = []
        self.agent_step_limit = config.eval_step_limit  # With it, `evaluate` repeats the last evaluation.

    def make_agent(self, model: WorldModel | None = None, rule: ActionRule | None = None) -> Agent:
        """Return an agent, by default with the live model and the selected rule."""
        config = self.config.model_copy(update={"eval_step_limit": self.agent_step_limit})
        return Agent(model or self.model, self.envs.specs, config, action_rule=rule or self.selector.rule)

    def copy_agent(self) -> Agent:
        """Return an independent agent on the CPU, as `load` does."""
        return self.make_agent(copy.deepcopy(self.model).cpu().requires_grad_(False))

    def add_training_record(self, record: dict[str, Any]) -> None:
        lengths = record.get("lengths", [])
        self.budget.add_training_lengths(lengths)
        self.recent_episodes += [
            TrainingEpisode(episode_return, length, record["env_step"] - length * self.config.n_envs)
            for episode_return, length in zip(record["returns"], lengths, strict=True)
        ]
        del self.recent_episodes[:-RECENT_EPISODE_COUNT]

    def is_solved(self, mean_return: float | None) -> bool:
        target_return = self.config.stop_value
        return target_return is not None and mean_return is not None and mean_return >= target_return

    def can_evaluate(self, env_step: int) -> bool:
        returns = [episode.episode_return for episode in self.recent_episodes[-LATEST_EPISODE_COUNT:]]
        lengths = [episode.length for episode in self.recent_episodes]
        return self.budget.can_evaluate(env_step, lengths, bool(returns) and self.is_solved(fmean(returns)))

    def evaluate(self, env_step: int, is_final: bool, on_step: Callable[[], None]) -> Evaluation:
        """No state changes before the last episode ends, so `on_step` can save a checkpoint."""
        self.budget.measure_episode_length(on_step)
        config, selector, step_limit = self.config, self.selector, self.budget.step_limit
        # Evaluate on the CPU, as a loaded agent does. A custom encoder may be too large for that.
        is_on_cpu = next(self.model.parameters()).is_cpu
        model = self.model if is_on_cpu or self.model.encoder.has_custom_module else self.copy_agent().model
        if self.league:
            agent = self.make_agent(model)
            evaluation, lengths = self.league.evaluate(agent, self.envs, env_step, step_limit, on_step)
            self.budget.add_evaluation(lengths, is_trial=False)
            return evaluation
        results: list[Evaluation] = []

        def play(rule: ActionRule, episode_count: int, seed: int, limit: int) -> Evaluation:
            results.append(
                run_episodes(self.make_agent(model, rule), self.envs, episode_count, seed, limit, on_step)
            )
            return results[-1]

        evaluation = play(selector.rule, config.n_evaluator_episode, config.seed, step_limit)
        if self._is_trial_due(env_step, evaluation, is_final):
            is_endless = not self.recent_episodes and evaluation.capped == len(evaluation.returns)
            trial = (
                max(config.n_evaluator_episode, MIN_EPISODES),
                derive_seed(config.seed, SeedStream.EVALUATION_EPISODES, env_step, 0),
                max(step_limit // ENDLESS_TRIAL_DIVISOR, 1) if is_endless else step_limit,
            )
            selector = copy.copy(selector)
            selector.update_rule(env_step, play("greedy", *trial).returns, play("sample", *trial).returns)
            if selector.rule != self.selector.rule:
                evaluation = play(selector.rule, config.n_evaluator_episode, config.seed, step_limit)
        if is_final and evaluation.capped and step_limit < self.budget.final_step_limit:
            step_limit = self.budget.final_step_limit
            evaluation = play(selector.rule, config.n_evaluator_episode, config.seed, step_limit)
            self.budget.state.step_limit = step_limit
        self.selector = selector
        self.agent_step_limit = step_limit if evaluation.capped else config.eval_step_limit
        for result in results:
            self.budget.add_evaluation(result.lengths, is_trial=result is not evaluation)
        return evaluation

    def _is_trial_due(self, env_step: int, evaluation: Evaluation, is_final: bool) -> bool:
        if self.config.action_rule != "auto" or self.is_solved(evaluation.mean):
            return False
        min_start_step = (1 - RECENT_FRACTION) * env_step if is_final else -float("inf")
        training_returns = [
            episode.episode_return
            for episode in self.recent_episodes
            if not self.config.eval_env and episode.start_step >= min_start_step
        ]
        return self.selector.is_trial_due(env_step, evaluation.returns, training_returns, is_final)

    def state_dict(self) -> dict[str, Any]:
        return {
            "budget": asdict(self.budget.state),
            "selector": asdict(self.selector),
            "recent_episodes": list(self.recent_episodes),
            "agent_step_limit": self.agent_step_limit,
        } | (self.league.state_dict() if self.league else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.budget.state = BudgetState(**state["budget"])
        self.selector = ActionRuleSelector(**state["selector"])
        self.recent_episodes = [TrainingEpisode(*fields) for fields in state["recent_episodes"]]
        self.agent_step_limit = state["agent_step_limit"]
        if self.league:
            self.league.load_state_dict(state)
