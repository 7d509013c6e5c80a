"""The trainer: runs training iterations, with evaluations, logs and checkpoints between them."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from latentzero.core import distributed
from latentzero.core.errors import EnvError, RunError
from latentzero.envs.factory import EnvFactory
from latentzero.inference.env_sample import save_env_sample
from latentzero.inference.evaluation import Evaluation
from latentzero.runs.loggers import LoggerGroup
from latentzero.runs.progress import ProgressReporter
from latentzero.runs.run_directory import (
    AGENT_FILE,
    CHECKPOINT_DIRECTORY,
    EVAL_LOG_FILE,
    METRICS_LOG_FILE,
    NEW_RUN_HINT,
    RunDirectory,
    RunInfo,
)
from latentzero.runs.signals import exception_for_signal
from latentzero.runs.status import OFFLINE_ITERATION_KEY
from latentzero.training.agent_writer import AgentRecord, AgentWriter
from latentzero.training.callbacks import Callback, Event, EventKind, run_callbacks
from latentzero.training.checkpoints import CheckpointManager
from latentzero.training.episode_recorder import EpisodeRecorder
from latentzero.training.evaluator import Evaluator
from latentzero.training.forecast_writer import FORECAST_INTERVAL, save_forecast
from latentzero.training.loop import TrainingLoop
from latentzero.training.main_rank import run_on_main_rank


@dataclass
class TrainerState:
    """The trainer's part of a checkpoint. The field names are part of the file format."""

    train_seconds: float = 0.0
    train_cpu_seconds: float = 0.0
    last_eval_step: int = 0  # -1 until a run with `dataset` or `init_from` has been evaluated at step 0
    latest_return: float | None = None
    world_size: int = field(default_factory=distributed.get_world_size)


def _crosses_interval(interval: int, start: int, stop: int) -> bool:
    return stop // interval > start // interval


class Trainer:
    def __init__(
        self,
        loop: TrainingLoop,
        factory: EnvFactory,
        evaluator: Evaluator,
        run_directory: RunDirectory,
        run_info: RunInfo,
        reporter: ProgressReporter,
        callbacks: list[Callback],
        received_signals: list[int],
    ) -> None:
        """`received_signals` is the list that `defer_signals` yields."""
        self.loop, self.config, self.factory, self.evaluator = loop, loop.config, factory, evaluator
        self.run_directory, self.run_info = run_directory, run_info
        self.reporter, self.callbacks, self.received_signals = reporter, callbacks, received_signals
        self.recorder = evaluator.envs = EpisodeRecorder(evaluator.envs)
        self.loggers = LoggerGroup(self.config, run_directory.path, reporter.warn)
        self.checkpoint_manager = CheckpointManager(run_directory.path / CHECKPOINT_DIRECTORY, loop)
        self.initial_eval_step = -1 if self.config.dataset or self.config.init_from else 0
        self.state = TrainerState(last_eval_step=self.initial_eval_step)

    def restore(self) -> bool:
        """Load the last checkpoint without writing anything. Returns False for a new run."""
        if (stored_state := self.checkpoint_manager.restore_on_all_ranks(self.reporter.warn)) is None:
            if self.run_directory.has_results():
                raise RunError(
                    f"{self.run_directory.path} holds a run, but no checkpoint to resume it from. "
                    f"{NEW_RUN_HINT}"
                )
            return False
        names = {state_field.name for state_field in fields(TrainerState)} & stored_state.keys()
        self.state = TrainerState(**{name: stored_state[name] for name in names})
        if "evaluator" in stored_state:  # Format 1 has none.
            self.evaluator.load_state_dict(stored_state["evaluator"])
        if self.state.world_size != distributed.get_world_size():
            raise RunError(
                f"{self.run_directory.path} needs torchrun with {self.state.world_size} ranks to resume, "
                f"got {distributed.get_world_size()}"
            )
        return True

    def run(self, is_resumed: bool) -> None:
        """Train until the run is finished. `is_resumed` is the result of `restore`."""
        self.agent_writer = AgentWriter(self.run_directory.path)
        learner = self.loop.learner
        initial_step = learner.total_step
        with self.loggers:
            if is_resumed:
                self._resume()
            else:
                self._start()
            while not self._is_finished():
                self._stop_if_signaled()
                start_step, was_offline = learner.total_step, self.loop.is_offline
                self._run_iteration()
                if self._is_evaluation_due():
                    self._run_evaluation()
                if (
                    _crosses_interval(self.config.checkpoint_every, start_step, learner.total_step)
                    or was_offline != self.loop.is_offline
                    or self._is_finished()
                ):
                    self._save_checkpoint()
        self._report_result(initial_step)

    def _start(self) -> None:
        self._save_config()
        self.loop.collector.reset_envs()
        self._save_checkpoint()
        self.loggers.open()
        if self._is_evaluation_due():
            self._run_evaluation()
            self._save_checkpoint()

    def _resume(self) -> None:
        has_callbacks = any(distributed.all_gather_object(bool(self.callbacks)))
        if not has_callbacks or self.run_info.callback_stop_step != self.loop.env_step:
            self.run_info = replace(self.run_info, callback_stop_step=None)
        if self.loop.is_offline and not self._is_finished():  # A callback's stop may have been evaluated.
            self.state.last_eval_step, self.state.latest_return = self.initial_eval_step, None
        self.run_directory.truncate_log(
            METRICS_LOG_FILE, self.loop.env_step, self.loop.learner.offline_iteration
        )
        logged_step = self.run_directory.truncate_log(EVAL_LOG_FILE, self.state.last_eval_step)
        logged_step = max(logged_step, self.initial_eval_step)
        if self.state.last_eval_step == self.loop.env_step:  # If its record was damaged, it is repeated.
            self.state.last_eval_step = min(distributed.all_gather_object(logged_step))
        self._save_inference_files()  # They may be missing, or older than the checkpoint.
        if self._is_evaluation_due() or not self._is_finished():
            self.loggers.open()
        if self._is_evaluation_due():  # A signal interrupted it, or `max_env_step` has been reduced.
            self._run_evaluation()
            self._save_checkpoint()
        if not self._is_finished():
            self._save_config()
            self.reporter.info(f"Resuming from {self._describe_position()}.")
            if truncated_count := self.loop.collector.restore_envs():
                self.reporter.warn(
                    f"{truncated_count} episode(s) in progress could not be restored, and were truncated."
                )

    def _get_finish_reason(self) -> tuple[str, str] | None:
        """Return why the run is finished, and how to continue it."""
        if self.evaluator.is_solved(self.state.latest_return):
            return "it reached stop_value", "raise or omit stop_value"
        if self.loop.env_step >= self.config.max_env_step and not self.loop.is_offline:
            return "it reached max_env_step", "raise max_env_step"
        if self.run_info.callback_stop_step is not None:
            return "a callback ended it", "raise max_env_step or omit the callback"
        return None

    def _is_finished(self) -> bool:
        return self._get_finish_reason() is not None

    def _describe_position(self) -> str:
        if self.loop.is_offline:
            return f"offline iteration {self.loop.learner.offline_iteration:,}"
        return f"step {self.loop.env_step:,}"

    def _is_evaluation_due(self) -> bool:
        env_step, last_eval_step = self.loop.env_step, self.state.last_eval_step
        if self._is_finished():
            return last_eval_step < env_step
        if last_eval_step < 0:
            return not self.loop.is_offline
        has_crossed_interval = _crosses_interval(self.config.eval_every, last_eval_step, env_step)
        return has_crossed_interval and self.evaluator.can_evaluate(env_step)

    def _stop_if_signaled(self) -> None:
        """Safe between iterations, and so during an evaluation, which may outlast a preemption notice."""
        if signals := max(distributed.all_gather_object(self.received_signals)):
            self._save_checkpoint()
            self.reporter.info(f"Stopped and saved at {self._describe_position()}. Run it again to resume.")
            raise exception_for_signal(signals[0])

    def _run_iteration(self) -> None:
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        try:
            metrics = self.loop.run_iteration()
        except (
            EnvError
        ):  # Replay holds part of a rollout, so no checkpoint is possible. The weights are valid.
            self._save_latest_agent()
            raise
        self.state.train_seconds += time.perf_counter() - start_time
        self.state.train_cpu_seconds += time.process_time() - start_cpu_time
        record = {
            name: float(f"{value:.5g}") if isinstance(value, float) else value
            for name, value in metrics.items()
        }
        # All ranks use the episodes of rank 0, so that they agree on when to evaluate.
        self.evaluator.add_training_record(distributed.all_gather_object(record)[0])
        self.run_directory.append_record(METRICS_LOG_FILE, record)
        if iteration := metrics.get(OFFLINE_ITERATION_KEY):
            self.reporter.log_offline_iteration(iteration, self.config.total_offline_iterations)
        else:
            self.reporter.log_iteration(record)
        self._publish_record("cycle", record)

    def _run_evaluation(self) -> None:
        env_step, state = self.loop.env_step, self.state
        is_forecast_due = _crosses_interval(FORECAST_INTERVAL, state.last_eval_step, env_step)
        self.recorder.clear()

        def evaluate(on_step: Callable[[], None]) -> tuple[Evaluation, dict[str, Any]]:
            return self.evaluator.evaluate(
                env_step, self._is_finished(), on_step
            ), self.evaluator.state_dict()

        evaluation, evaluator_state = run_on_main_rank(evaluate, self._stop_if_signaled)
        self.evaluator.load_state_dict(evaluator_state)
        state.last_eval_step, state.latest_return = env_step, evaluation.mean
        self._save_latest_agent()
        self.agent_writer.save_if_best(self.evaluator.make_agent(), AgentRecord(env_step, evaluation.score))
        record = {
            "env_step": env_step,
            "train_seconds": round(state.train_seconds, 3),
            "train_cpu_seconds": round(state.train_cpu_seconds, 3),
            "action_rule": self.evaluator.selector.rule,
            "step_limit": self.evaluator.budget.step_limit,
            **evaluation.to_record(),
        }
        self.run_directory.append_record(EVAL_LOG_FILE, record)
        self.reporter.log_evaluation(record)
        self._publish_record("evaluation", record)
        if is_forecast_due or self._is_finished():
            save_forecast(self.run_directory.path, self.loop.learner, self.recorder)

    def _publish_record(self, kind: EventKind, record: dict[str, Any]) -> None:
        self.loggers.write(kind, record)
        event = Event(kind, self.loop.env_step, record)
        event.copy_agent = self.evaluator.copy_agent
        if any(distributed.all_gather_object(run_callbacks(self.callbacks, event))):
            self.run_info = replace(self.run_info, callback_stop_step=self.loop.env_step)
            self._save_config()

    def _report_result(self, initial_step: int) -> None:
        env_step, agent_path = self.loop.env_step, self.run_directory.path / AGENT_FILE
        if self.loop.learner.total_step == initial_step and (finish_reason := self._get_finish_reason()):
            reason, remedy = finish_reason
            self.reporter.info(
                f"Nothing was trained: this run had finished at step {env_step:,}, because {reason}. "
                f"To continue, {remedy}. {NEW_RUN_HINT} The agent is {agent_path}"
            )
        else:
            self.reporter.info(f"Finished at step {env_step:,}. The agent is {agent_path}")
        if (latest := self.agent_writer.latest) and latest.env_step > env_step:
            self.reporter.warn(
                f"{agent_path} keeps the agent of step {latest.env_step:,}, which an earlier attempt reached."
            )

    def _save_config(self) -> None:
        self.run_directory.save_config(self.config, self.run_info)

    def _save_checkpoint(self) -> None:
        self.run_directory.flush_logs()
        self.checkpoint_manager.save(asdict(self.state) | {"evaluator": self.evaluator.state_dict()})
        self._save_inference_files()

    def _save_inference_files(self) -> None:
        self._save_latest_agent()
        if self.loop.learner.model.encoder.can_decode:
            save_env_sample(self.run_directory.path, self.factory, self.loop.replay)

    def _save_latest_agent(self) -> None:
        env_step, state = self.loop.env_step, self.state
        record = AgentRecord(env_step, state.latest_return if state.last_eval_step == env_step else None)
        self.agent_writer.save_latest(self.evaluator.make_agent(), record, self._is_finished())
