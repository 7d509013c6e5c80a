"""The run directory: its lock, config and logs, and the rules for resuming it."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock
from pydantic import TypeAdapter

from latentzero.config import parsing, presets
from latentzero.config.schema import Config
from latentzero.config.secrets import check_secrets_given, redact_config
from latentzero.core.errors import RunError, SettingError, wrap_write_errors
from latentzero.core.specs import EnvSpecs
from latentzero.envs.fingerprint import describe_difference
from latentzero.runs.file_names import (
    AGENT_FILE,
    BEST_AGENT_FILE,
    CHECKPOINT_DIRECTORY,
    CONFIG_FILE,
    ENV_SAMPLE_FILE,
    EVAL_LOG_FILE,
    FORECAST_FILE,
    LOCK_FILE,
    METRICS_LOG_FILE,
    OPPONENT_DIRECTORY,
    RANKS_DIRECTORY,
    RUN_INFO_FILE,
    TENSORBOARD_DIRECTORY,
    TRACKING_ID_FILE,
)
from latentzero.runs.migrations.upgrade import upgrade_config
from latentzero.runs.resume_settings import (
    MUTABLE_ON_RESUME,
    describe_changes,
    get_adaptive_settings,
    get_user_values,
    merge_stored_values,
)
from latentzero.runs.serialization import (
    FORMAT_VERSION,
    TEMP_SUFFIX,
    CorruptFileError,
    check_format_version,
    write_atomically,
)
from latentzero.runs.status import OFFLINE_ITERATION_KEY, is_finished, parse_record, read_last_record

OPPONENT_FILE_PATTERN = re.compile(r"agent-\d{12}\.safetensors(\.partial)?")
# Files with other names, such as a user's backups, are never read or deleted.
CHECKPOINT_FILE_PATTERN = re.compile(r"(state-\d+|replay-\d+-[0-9a-f]{8})\.safetensors(\.partial)?")
RESULT_FILES = (AGENT_FILE, BEST_AGENT_FILE, EVAL_LOG_FILE, METRICS_LOG_FILE)

NEW_RUN_HINT = "For a new run, use another --out, or replace this one with --overwrite (overwrite=True)."


def get_default_run_directory(config: Config) -> Path:
    env_name = re.sub(r"[^\w.-]+", "_", config.env).strip("._")[-100:]
    components = [env_name, config.policy, config.init_from and "finetuned", config.dataset and "dataset"]
    components += [f"seed{config.seed}", config.run_tag]
    return Path("runs", "-".join(filter(None, components)))


@dataclass(frozen=True)
class RunInfo:
    """The content of `run.json`. A run that started in format 1 has None for both lists."""

    format_version: int  # of `config.toml`
    presets: list[str] | None  # in order of application
    user_settings: list[str] | None  # the dotted names of the settings that the user gave
    # The values of the settings that the trainer adapts. `config.toml` has them only as comments.
    adaptive_settings: dict[str, int] = field(default_factory=dict)
    callback_stop_step: int | None = None  # the env step at which a callback ended the run
    env_fingerprint: dict[str, Any] | None = None
    eval_env_fingerprint: dict[str, Any] | None = None
    encoder_fingerprint: dict[str, Any] | None = None
    dataset_fingerprint: str | None = None
    init_from_fingerprint: str | None = None


def read_run_info(run_path: Path) -> RunInfo:
    path = run_path / RUN_INFO_FILE
    if not path.exists():
        return RunInfo(format_version=1, presets=None, user_settings=None)
    try:
        fields = json.loads(path.read_bytes())
        check_format_version(path, fields["format_version"])  # A later version may have other fields.
        return TypeAdapter(RunInfo).validate_python(fields)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(f"{path} is corrupt: {type(error).__name__}: {error}") from None


@dataclass(frozen=True, init=False)
class Run:
    """A run directory, finished or not. It is accepted wherever a path is."""

    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "path", Path(path).expanduser())

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def config(self) -> Config:
        """The stored config, migrated to the current format."""
        run_info = read_run_info(self.path)
        stored_values = run_info.adaptive_settings | parsing.read_config_file(self.path / CONFIG_FILE)
        return parsing.validate_config(upgrade_config(stored_values, run_info.format_version))

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """The records of `eval.jsonl`."""
        return self._read_records(EVAL_LOG_FILE)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of `metrics.jsonl`."""
        return self._read_records(METRICS_LOG_FILE)

    def _read_records(self, log_file: str) -> list[dict[str, Any]]:
        path = self.path / log_file
        content = path.read_bytes() if path.exists() else b""
        # A last line without a newline is still being written.
        return [record for line in content.split(b"\n")[:-1] if (record := parse_record(line))]


class RunDirectory:
    """The trainer's access to a run directory.

    A `user_config` argument is the `Config` of only the settings that the user gave, without presets.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        """With `overwrite`, a stored run is ignored, and `acquire_lock` deletes its results."""
        self.path, self.overwrite = path, overwrite

    def check_resumable(self, user_config: Config) -> None:
        """Raise unless the directory is absent, empty, or a run that agrees with the given settings.

        Omitted settings are checked by `resolve_config`, because their defaults depend on the env.
        """
        check_secrets_given(user_config.env_kwargs, user_config.env_kwargs)  # They may come from config.toml.
        if (stored_values := self._read_stored_values()) is not None:
            check_secrets_given(stored_values["env_kwargs"], user_config.env_kwargs)
            user_values = get_user_values(user_config)
            self._check_unchanged(user_values, stored_values, user_values)

    def resolve_config(
        self,
        user_config: Config,
        specs: EnvSpecs,
        vector_size: int | None = None,
        has_custom_encoder: bool = False,
        inherited_values: parsing.FlatConfig | None = None,
    ) -> tuple[Config, RunInfo]:
        """Return the config to train with and its `RunInfo`, or raise if the run cannot be resumed.

        A new run gets `inherited_values` and the current defaults. A stored run keeps its stored values,
        except that a setting that the user gave before and now omits reverts to its default. Only
        `MUTABLE_ON_RESUME` may change.
        """
        user_values = get_user_values(user_config)
        if (stored_values := self._read_stored_values()) is None:
            given = parsing.validate_config((inherited_values or {}) | user_values | {"out": user_config.out})
            config = presets.apply_defaults(given, specs, vector_size, has_custom_encoder)
            preset_names = presets.select_presets(given, specs, has_custom_encoder)
            adaptive_settings = get_adaptive_settings(config, user_values)
            return config, RunInfo(FORMAT_VERSION, preset_names, sorted(user_values), adaptive_settings)

        self._check_unchanged(user_values, stored_values, user_values)
        run_info = replace(read_run_info(self.path), format_version=FORMAT_VERSION)
        # Without the list, any mutable setting may have been given, and the others keep their stored values.
        previous_names = MUTABLE_ON_RESUME if run_info.user_settings is None else set(run_info.user_settings)
        previous_names = previous_names | {"env_kwargs"}  # The env has been made from the given ones.
        requested_config = merge_stored_values(stored_values, previous_names, user_values)
        requested_values = parsing.to_flat_config(
            presets.apply_defaults(requested_config, specs, vector_size, has_custom_encoder)
        )
        self._check_unchanged(previous_names, stored_values, requested_values)

        if run_info.user_settings is not None:
            user_settings = sorted({*run_info.user_settings, *(MUTABLE_ON_RESUME & user_values.keys())})
            run_info = replace(run_info, user_settings=user_settings)
        mutable_values = {name: requested_values.get(name) for name in MUTABLE_ON_RESUME}
        config = parsing.validate_config(stored_values | mutable_values | {"out": user_config.out})
        fixed_names = {"eval_step_limit"} - run_info.adaptive_settings.keys()
        run_info = replace(
            run_info, adaptive_settings=get_adaptive_settings(config, fixed_names | user_values.keys())
        )
        if config.max_env_step > stored_values["max_env_step"]:
            run_info = replace(run_info, callback_stop_step=None)
        return config, run_info

    def _read_stored_values(self) -> parsing.FlatConfig | None:
        """Return the migrated settings, or None for a new run. Raise if the path holds anything else."""
        if not os.path.exists(self.path):
            return None
        if not self.path.is_dir():
            raise RunError(f"{self.path} is a file, not a run directory")
        names = {entry.name for entry in self.path.iterdir()} - {LOCK_FILE}
        if names and not names & {CHECKPOINT_DIRECTORY, METRICS_LOG_FILE}:
            raise RunError(f"{self.path} is not empty and is not a run. Choose another directory with --out.")
        if CONFIG_FILE not in names:
            has_other_files = names - {CHECKPOINT_DIRECTORY, CONFIG_FILE + TEMP_SUFFIX}
            if has_other_files or any((self.path / CHECKPOINT_DIRECTORY).glob("*")):
                raise RunError(
                    f"{self.path} is not a run: it has no {CONFIG_FILE}. Choose another directory with --out."
                )
            return None
        try:
            stored_config = Run(self.path).config
        except SettingError as error:
            raise RunError(f"{self.path} is not a run that can be resumed: {error}") from None
        return None if self.overwrite else parsing.to_flat_config(redact_config(stored_config))

    def _check_unchanged(
        self, names: Iterable[str], stored_values: parsing.FlatConfig, new_values: parsing.FlatConfig
    ) -> None:
        if details := describe_changes(names, stored_values, new_values):
            raise RunError(f"{self.path} holds a run with other settings: {details}. {NEW_RUN_HINT}")

    def check_same(self, name: str, difference: str | None) -> None:
        """Raise if there is a `difference` between the stored run's env or encoder and the given one."""
        if difference:
            raise RunError(f"{self.path} holds a run with another {name}: {difference}. {NEW_RUN_HINT}")

    def check_fingerprints(self, env_fingerprint: Any, eval_env_fingerprint: Any = None) -> None:
        """Raise if the stored run has another env. An unfinished run accepts an edit that fixes a crash."""
        if (stored_values := self._read_stored_values()) is None:
            return
        run_info, last_evaluation = read_run_info(self.path), read_last_record(self.path / EVAL_LOG_FILE)
        is_unfinished = run_info.callback_stop_step is None and not is_finished(
            stored_values, last_evaluation
        )
        for name, stored, current in (
            ("env", run_info.env_fingerprint, env_fingerprint),
            ("eval_env", run_info.eval_env_fingerprint, eval_env_fingerprint),
        ):
            self.check_same(name, describe_difference(stored, current, is_unfinished))

    @contextmanager
    def acquire_lock(self, user_config: Config) -> Iterator[None]:
        """Exclude other trainers. The operating system releases the lock however the process exits."""
        self.check_resumable(user_config)
        with self._lock_directory():
            self.check_resumable(user_config)  # Another trainer may have written a run since the first check.
            if self.overwrite:
                self._delete_results()
            yield

    def _lock_directory(self) -> filelock.AcquireReturnProxy:
        with wrap_write_errors(self.path):
            (self.path / CHECKPOINT_DIRECTORY).mkdir(parents=True, exist_ok=True)
            try:
                return filelock.FileLock(self.path / LOCK_FILE).acquire(blocking=False)
            except filelock.Timeout:
                raise RunError(f"{self.path} is in use by another trainer") from None

    def delete_run(self) -> None:
        """Delete the run's own files, if there is a run. Raise if the path holds anything else."""
        if RunDirectory(self.path)._read_stored_values() is not None:
            with self._lock_directory():
                self._delete_results()
                for name in (RUN_INFO_FILE, CONFIG_FILE):
                    (self.path / name).unlink(missing_ok=True)

    def _delete_results(self) -> None:
        """The config stays, so that the directory is still a run after a crash."""
        for rank_path in (self.path / RANKS_DIRECTORY).glob(f"*/{CONFIG_FILE}"):
            RunDirectory(rank_path.parent).delete_run()
        checkpoint_paths = sorted((self.path / CHECKPOINT_DIRECTORY).iterdir(), reverse=True)
        names = (*RESULT_FILES, ENV_SAMPLE_FILE, FORECAST_FILE, TRACKING_ID_FILE)
        opponent_paths = (self.path / OPPONENT_DIRECTORY).glob("*")
        for path in [
            *(path for path in opponent_paths if OPPONENT_FILE_PATTERN.fullmatch(path.name)),
            *(path for path in checkpoint_paths if CHECKPOINT_FILE_PATTERN.fullmatch(path.name)),
            *(self.path / TENSORBOARD_DIRECTORY).glob("events.out.tfevents.*"),
            *(self.path / (name + suffix) for name in names for suffix in ("", TEMP_SUFFIX)),
        ]:
            with wrap_write_errors(path):
                path.unlink(missing_ok=True)
        for name in (TENSORBOARD_DIRECTORY, OPPONENT_DIRECTORY):
            with suppress(OSError):  # It is absent, or holds other files.
                (self.path / name).rmdir()

    def save_config(self, config: Config, run_info: RunInfo) -> None:
        config_text = parsing.to_toml(config)
        for name in run_info.adaptive_settings:  # Given to `--config`, a value would be obeyed exactly.
            config_text = re.sub(
                rf"(?m)^{name} = .*", r"# \g<0> (adapted unless given)", config_text, count=1
            )
        # In this order, a crash between the writes cannot mark an unmigrated config as the current format.
        write_atomically(self.path / CONFIG_FILE, config_text.encode())
        write_atomically(self.path / RUN_INFO_FILE, json.dumps(asdict(run_info), indent=2).encode() + b"\n")

    def has_results(self) -> bool:
        """Return whether a new run would overwrite an agent file or a log."""
        return any((path := self.path / name).exists() and path.stat().st_size for name in RESULT_FILES)

    def append_record(self, log_file: str, record: dict[str, Any]) -> None:
        with wrap_write_errors(self.path / log_file), (self.path / log_file).open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")

    def flush_logs(self) -> None:
        for log_file in (EVAL_LOG_FILE, METRICS_LOG_FILE):
            with wrap_write_errors(self.path / log_file), (self.path / log_file).open("ab") as file:
                os.fsync(file.fileno())

    def truncate_log(self, log_file: str, max_step: int, max_offline_iteration: int = 0) -> int:
        """Drop what follows the last intact record within both limits. Returns its step, or else -1."""
        kept_size, kept_step = 0, -1
        with wrap_write_errors(self.path / log_file), (self.path / log_file).open("a+b") as file:
            file.seek(0)
            for line in file:
                record = parse_record(line) if line.endswith(b"\n") else None
                if (
                    record
                    and record["env_step"] <= max_step
                    and record.get(OFFLINE_ITERATION_KEY, 0) <= max_offline_iteration
                ):
                    kept_size, kept_step = file.tell(), record["env_step"]
            file.truncate(kept_size)
        return kept_step
