"""Logging a run's records to TensorBoard, Weights & Biases and MLflow."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, Self
from uuid import uuid4

from latentzero.config import parsing
from latentzero.config.schema import Config
from latentzero.config.secrets import redact_secrets
from latentzero.core import distributed
from latentzero.core.errors import RunError
from latentzero.core.extras import require_extra
from latentzero.runs.run_directory import TENSORBOARD_DIRECTORY, TRACKING_ID_FILE
from latentzero.runs.serialization import write_atomically
from latentzero.runs.status import OFFLINE_ITERATION_KEY

DEFAULT_PROJECT = "latentzero"
FLUSH_INTERVAL_SECONDS = 10
MLFLOW_ID_TAG = "latentzero.tracking_id"


class Logger(Protocol):
    def write(self, env_step: int, scalars: dict[str, float]) -> None: ...

    def close(self, has_failed: bool) -> None: ...


def to_scalars(kind: str, record: dict[str, Any]) -> dict[str, float]:
    """Flatten a log record to names such as `cycle/return` and `evaluation/info/distance`."""
    scalars: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            scalars |= to_scalars(f"{kind}/{name}", value)
        elif isinstance(value, list) and value:
            scalars[f"{kind}/{name.removesuffix('s')}"] = fmean(value)
        elif isinstance(value, int | float) and name != "env_step":
            scalars[f"{kind}/{name}"] = float(value)
    return scalars


def _get_tracking_id(run_path: Path) -> str:
    """Return the id under which every resume continues the same tracked run."""
    if not (path := run_path / TRACKING_ID_FILE).exists():
        write_atomically(path, uuid4().hex.encode())
    return path.read_text().strip()


class TensorBoardLogger:
    def __init__(self, config: Config, run_path: Path) -> None:
        self.log_directory = run_path / TENSORBOARD_DIRECTORY
        self.writer: Any = None

    def write(self, env_step: int, scalars: dict[str, float]) -> None:
        if self.writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # A resumed run repeats the steps since its checkpoint. `purge_step` hides their earlier events.
            self.writer = SummaryWriter(
                self.log_directory, purge_step=env_step, flush_secs=FLUSH_INTERVAL_SECONDS
            )
        for name, value in scalars.items():
            self.writer.add_scalar(name, value, env_step)

    def close(self, has_failed: bool) -> None:
        if self.writer is not None:
            self.writer.close()


class WandbLogger:
    def __init__(self, config: Config, run_path: Path) -> None:
        import wandb

        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
            name=os.environ.get("WANDB_NAME", run_path.absolute().name),
            dir=os.environ.get("WANDB_DIR", run_path),
            id=_get_tracking_id(run_path),
            resume="allow",
            reinit="create_new",  # The caller's own run, if there is one, stays active.
            config=parsing.to_flat_config(config),
            # The command line, the code and the console output may hold credentials.
            settings=wandb.Settings(
                console="off",
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
                x_disable_stats=True,
            ),
        )
        # W&B drops records whose own step does not increase, as after a resume.
        self.run.define_metric("*", step_metric="env_step")

    def write(self, env_step: int, scalars: dict[str, float]) -> None:
        self.run.log(scalars | {"env_step": env_step})

    def close(self, has_failed: bool) -> None:
        self.run.finish(exit_code=int(has_failed))


class MlflowLogger:
    def __init__(self, config: Config, run_path: Path) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self.client = client = MlflowClient()  # Unlike `start_run`, it leaves the caller's active run alone.
        if not (experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT)
            experiment = client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        tracking_id = _get_tracking_id(run_path)
        settings = {name: str(value) for name, value in parsing.to_flat_config(config).items()}
        if runs := client.search_runs([experiment_id], f"tags.`{MLFLOW_ID_TAG}` = '{tracking_id}'"):
            self.run_id = runs[0].info.run_id
            client.update_run(self.run_id, status="RUNNING")
            # Parameters are immutable, so the settings that a resume changes become tags.
            changes = settings.items() - runs[0].data.params.items()
            client.log_batch(self.run_id, tags=[RunTag(*item) for item in changes])
        else:
            tags, run_name = {MLFLOW_ID_TAG: tracking_id}, run_path.absolute().name
            self.run_id = client.create_run(experiment_id, tags=tags, run_name=run_name).info.run_id
            client.log_batch(self.run_id, params=[Param(*item) for item in settings.items()])
        self.pending_metrics: list[Any] = []
        self.last_flush_time = time.monotonic()

    def write(self, env_step: int, scalars: dict[str, float]) -> None:
        from mlflow.entities import Metric

        timestamp = round(time.time() * 1000)
        self.pending_metrics += [
            # MLflow rejects other characters, and names that are not normalized paths.
            Metric(re.sub(r"[^\w/ -]|(?<=/)/|/$", "_", name)[:250], value, timestamp, env_step)
            for name, value in scalars.items()
        ]
        if time.monotonic() - self.last_flush_time >= FLUSH_INTERVAL_SECONDS:
            self._flush_metrics()

    def _flush_metrics(self) -> None:
        self.client.log_batch(self.run_id, metrics=self.pending_metrics)
        self.pending_metrics, self.last_flush_time = [], time.monotonic()

    def close(self, has_failed: bool) -> None:
        self._flush_metrics()
        self.client.set_terminated(self.run_id, "FAILED" if has_failed else "FINISHED")


# By the name of the setting, which is also that of the extra.
LOGGER_TYPES: dict[str, Callable[[Config, Path], Logger]] = {
    "tensorboard": TensorBoardLogger,
    "wandb": WandbLogger,
    "mlflow": MlflowLogger,
}


def _list_enabled_loggers(config: Config) -> list[str]:
    return [name for name in LOGGER_TYPES if getattr(config, name)]


def require_logger_extras(config: Config) -> None:
    for name in _list_enabled_loggers(config):
        require_extra(name, f"Logging to {name}")


class LoggerGroup:
    """The loggers that a config enables. Once they are open, a failure does not stop training."""

    def __init__(self, config: Config, run_path: Path, warn: Callable[[str], None]) -> None:
        self.config, self.run_path, self.warn = config, run_path, warn
        self.loggers: dict[str, Logger] = {}

    def __enter__(self) -> Self:
        return self

    def open(self) -> None:
        for name in _list_enabled_loggers(self.config) if distributed.get_rank() == 0 else []:
            try:
                self.loggers[name] = LOGGER_TYPES[name](self.config, self.run_path)
            except Exception as error:
                raise RunError(f"{name}: cannot start logging: {redact_secrets(str(error))}") from None

    def write(self, kind: str, record: dict[str, Any]) -> None:
        step = record["env_step"]
        if OFFLINE_ITERATION_KEY in record:  # Their curves end at step 0, where those of the env begin.
            step = record[OFFLINE_ITERATION_KEY] - self.config.total_offline_iterations
        self._call_loggers(lambda logger: logger.write(step, to_scalars(kind, record)))

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._call_loggers(lambda logger: logger.close(has_failed=error_type is not None))

    def _call_loggers(self, call: Callable[[Logger], None]) -> None:
        for name, logger in list(self.loggers.items()):
            try:
                call(logger)
            except Exception as error:
                del self.loggers[name]
                self.warn(f"logging to {name} has stopped: {redact_secrets(str(error))}")
