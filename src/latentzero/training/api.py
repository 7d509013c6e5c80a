"""`train`: resolves the config, opens the envs and the run directory, and runs a `Trainer`."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch
from torch import nn

from latentzero.config import parsing
from latentzero.config.schema import Config
from latentzero.config.secrets import redact_errors
from latentzero.config.typed_settings import Settings
from latentzero.core import distributed, hardware
from latentzero.core.errors import SettingError
from latentzero.data.dataset import DatasetLike
from latentzero.envs.factory import EnvLike, get_env_name
from latentzero.inference.evaluation import OpponentLike
from latentzero.runs.loggers import require_logger_extras
from latentzero.runs.progress import ProgressReporter
from latentzero.runs.run_directory import (
    RANKS_DIRECTORY,
    Run,
    RunDirectory,
    RunInfo,
    get_default_run_directory,
)
from latentzero.runs.signals import defer_signals
from latentzero.training.callbacks import Callback, parse_callbacks
from latentzero.training.encoder_fingerprint import compute_encoder_fingerprint, describe_encoder_difference
from latentzero.training.env_setup import EnvSetup
from latentzero.training.eval_budget import EvalBudget
from latentzero.training.evaluator import Evaluator
from latentzero.training.initializer import Initializer
from latentzero.training.league import make_league
from latentzero.training.loop import TrainingLoop
from latentzero.training.memory import check_memory
from latentzero.training.trainer import Trainer


def train(
    env: EnvLike | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    eval_env: EnvLike | None = None,
    opponent: OpponentLike | None = None,
    dataset: DatasetLike | None = None,
    encoder: nn.Module | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **overrides: Unpack[Settings],
) -> Run:
    """Train an agent, or resume the run in `out` if it has the same settings, env and encoder.

    Args:
        env: A Gymnasium id, or a function that returns an env, a vector env or a PettingZoo AEC env.
        config: A TOML file of settings. Keywords override it.
        eval_env: The env to evaluate on, with the same spaces. Default: `env`.
        opponent: In a two-player game, a further opponent in each evaluation, as for `evaluate`.
        dataset: Logged episodes to train on first: a list of `Episode` dicts, or a Minari dataset or id.
        encoder: A custom module that encodes observations. A copy of it is trained.
        callback: One callable or several. Each is called with an `Event` after each training iteration and
            each evaluation. Returning True ends the run.
        overwrite: Delete the files of the run in `out`, and start again.
        quiet: Print no progress.
        **overrides: Settings, such as `policy="unizero_ppo"`, `seed=1` or `ppo={"clip_ratio": 0.1}`.
    """
    if encoder is not None and not isinstance(encoder, nn.Module):
        raise SettingError(f"encoder: expected a torch.nn.Module, got {encoder!r}")
    if not isinstance(overwrite, bool):  # A string such as "false" must not delete a run.
        raise SettingError(f"overwrite: expected True or False, got {overwrite!r}")
    callbacks = parse_callbacks(callback)
    user_config = parsing.validate_config(
        (parsing.read_config_file(config) if config else {})
        | parsing.flatten_config(overrides if dataset is None else overrides | {"dataset": dataset})
        | {name: get_env_name(one) for name, one in (("env", env), ("eval_env", eval_env)) if one is not None}
    )
    require_logger_extras(user_config)
    device = hardware.resolve_device(user_config.device)
    distributed.init_process_group(device)
    rank = distributed.get_rank()
    path = Path(user_config.out).expanduser() if user_config.out else get_default_run_directory(user_config)
    run_directory = RunDirectory(path / RANKS_DIRECTORY / str(rank) if rank else path, overwrite)
    run_directory.check_resumable(user_config)

    with redact_errors(user_config.env_kwargs), ExitStack() as stack:
        initializer = Initializer(user_config, run_directory, path)
        env_setup = EnvSetup(env, eval_env, initializer.get_env_config(), run_directory)
        factory = env_setup.factory
        league = make_league(factory.specs, run_directory.path, opponent)
        run_config, run_info = initializer.resolve_config(factory, dataset, encoder is not None)
        _check_cuda_graphs(run_config, device)
        replay_bytes = check_memory(run_config, factory.specs, device, initializer.get_dataset_row_count())
        run_info = env_setup.probe_envs(run_config, run_info)

        stack.enter_context(hardware.limit_torch_threads(run_config.threads_per_operation))
        num_threads = get_emulator_thread_count(user_config, device)
        train_envs, eval_envs = stack.enter_context(env_setup.open_envs(run_config, num_threads))
        loop = TrainingLoop(run_config, train_envs, device, encoder)
        encoder_fingerprint = compute_encoder_fingerprint(loop.learner.model)
        difference = describe_encoder_difference(run_info.encoder_fingerprint, encoder_fingerprint)
        run_directory.check_same("encoder", difference)
        run_info = replace(run_info, encoder_fingerprint=encoder_fingerprint)
        initializer.load_weights(loop.learner)  # A mismatched encoder is refused before anything is deleted.
        stack.enter_context(_lock_on_all_ranks(run_directory, run_config, user_config))

        reporter = stack.enter_context(ProgressReporter(run_config.max_env_step, quiet or rank > 0))
        reporter.info(f"{run_config.policy} on {run_config.env} ({device}), in {run_directory.path}")
        _report_setup(reporter, loop, run_info, replay_bytes)
        time_limit = (env_setup.eval_factory or factory).specs.time_limit
        budget = EvalBudget(run_config, eval_envs, run_info.adaptive_settings, time_limit)
        evaluator = Evaluator(loop.learner.agent_model, run_config, eval_envs, budget, league)
        signals = stack.enter_context(defer_signals())
        trainer = Trainer(loop, factory, evaluator, run_directory, run_info, reporter, callbacks, signals)
        if is_resumed := trainer.restore():
            env_setup.check_replay(loop.collector)
        initializer.load_dataset(loop.learner, budget, reporter, is_resumed)
        trainer.run(is_resumed)
    return Run(path)


def _check_cuda_graphs(config: Config, device: torch.device) -> None:
    world_size = distributed.get_world_size()
    if config.cuda_graphs and (device.type != "cuda" or world_size > 1):
        raise SettingError(
            f"cuda_graphs: expected a CUDA device and a world size of 1, got {device} and {world_size}"
        )


@contextmanager
def _lock_on_all_ranks(run_directory: RunDirectory, config: Config, user_config: Config) -> Iterator[None]:
    # Every setting counts as given here, in case another trainer has written a run since it was resolved.
    explicit_config = parsing.validate_config(
        parsing.to_flat_config(config) | {"env_kwargs": user_config.env_kwargs}
    )
    is_main_process = distributed.get_rank() == 0
    distributed.all_gather_object(None)  # Every rank has read its files before rank 0 may delete them.
    with ExitStack() as stack:
        for should_lock in (is_main_process, not is_main_process):  # Rank 0's directory contains the others.
            if should_lock:
                stack.enter_context(run_directory.acquire_lock(explicit_config))
            distributed.all_gather_object(None)  # barrier
        yield


def get_emulator_thread_count(config: Config, device: torch.device) -> int:
    """Use all cores on CUDA unless `threads` was given, or the GPU would idle. No result changes."""
    use_all_cores = device.type == "cuda" and config.threads is None
    return hardware.get_cpu_count() if use_all_cores else config.threads_per_operation


def _report_setup(
    reporter: ProgressReporter, loop: TrainingLoop, run_info: RunInfo, replay_bytes: int
) -> None:
    config, specs = loop.config, loop.collector.envs.specs
    preset_names = "not recorded" if run_info.presets is None else ", ".join(run_info.presets) or "none"
    reporter.info(
        f"Presets: {preset_names}. Encoder: {loop.learner.model.encoder.describe()}. "
        f"Replay memory: up to {math.ceil(replay_bytes / 1e6):,} MB."
    )
    if specs.ignored_keys:
        reporter.info(f"Text observations are ignored: {', '.join(specs.ignored_keys)}")
    updater, is_pretrained = loop.learner.encoder_updater, config.dataset or config.init_from
    if updater and not is_pretrained and config.max_env_step <= updater.start_step:
        reporter.warn(
            f"Nothing is learned until after {updater.start_name}, step {updater.start_step:,}, "
            f"and max_env_step is {config.max_env_step:,}."
        )
