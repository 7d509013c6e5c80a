"""Expand list-valued overrides into one job per combination."""

import hashlib
import itertools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec

from latentzero.config import parsing, presets
from latentzero.config.parsing import FlatConfig
from latentzero.config.schema import Config
from latentzero.config.secrets import redact_errors, redact_secrets
from latentzero.core.errors import SettingError
from latentzero.core.specs import EnvSpecs
from latentzero.envs.atari import get_ale_kwargs
from latentzero.envs.factory import FACTORY_NAME_PREFIX, EnvFactory, EnvLike, get_env_name
from latentzero.envs.registry import find_spec
from latentzero.inference.evaluation import OpponentLike


class Job(NamedTuple):
    env: EnvLike
    eval_env: EnvLike | None
    overrides: FlatConfig  # The keyword arguments of `train`, with names in place of the two envs.
    config: Config  # `overrides` with defaults applied, or the stored config of a run that resumes.
    path: Path  # The run directory.
    gym_specs: list[EnvSpec]  # Lets another process register env ids that the user's script registered.
    specs: EnvSpecs
    vector_size: int | None
    opponent: OpponentLike | None = None

    @property
    def user_config(self) -> Config:
        """The config in which only the fields of `overrides` are set."""
        return parsing.validate_config(self.overrides)


def expand_grid(overrides: FlatConfig, output_directory: Path | None) -> list[Job]:
    """Return the jobs ordered by seed, so that a partial sweep already covers every configuration.

    Each job gets the overrides that apply to it. One that applies to no job raises `SettingError`.
    """
    axes: dict[str, list[Any]] = {
        name: list(values) for name, values in overrides.items() if _is_axis(name, values)
    }
    if empty_axes := [name for name, values in axes.items() if not values]:
        raise SettingError(f"{empty_axes[0]}: expected at least one value, got an empty list")
    varied_keys = [name for name in parsing.FIELD_NAMES if len(axes.get(name, ())) > 1]
    axis_names = sorted(axes, key=lambda name: name != "seed")
    # Beside unizero_ppo, unizero gets the ppo and imagination settings only if search.reanalyze is given.
    filter_defaults = {"search.reanalyze": True} if "unizero_ppo" in axes.get("policy", ()) else {}
    jobs: dict[Path, Job] = {}
    factories: dict[str, EnvFactory] = {}
    grid_points: list[tuple[FlatConfig, FlatConfig, EnvFactory]] = []
    for values in itertools.product(*[axes[name] for name in axis_names]):
        point = overrides | dict(zip(axis_names, values, strict=True))
        env, eval_env = point.get("env"), point.get("eval_env")
        point |= {key: get_env_name(point[key]) for key in ("env", "eval_env") if point.get(key) is not None}
        applicable_overrides = parsing.filter_applicable(parsing.parse_config(filter_defaults | point), point)
        user_config = parsing.validate_config(applicable_overrides)
        factory_arguments = env or user_config.env, user_config.env_kwargs, user_config.observation_kinds
        if (factory_key := repr(factory_arguments)) not in factories:
            with redact_errors(user_config.env_kwargs):
                factories[factory_key] = EnvFactory(*factory_arguments)
        factory = factories[factory_key]
        if not factory.specs.supports_landmarks:
            applicable_overrides = {
                name: value
                for name, value in applicable_overrides.items()
                if not name.startswith("landmarks.")
            }
        grid_points.append((applicable_overrides, point, factory))
        config = _apply_defaults(applicable_overrides, factory)
        output_directory = output_directory or Path(
            "runs", "sweep" if "env" in varied_keys else f"{_sanitize_path_component(config.env)}-sweep"
        )
        run_name = _make_run_name(config, [name for name in varied_keys if name in applicable_overrides])
        job = Job(
            env=env or user_config.env,
            eval_env=eval_env,
            overrides=applicable_overrides,
            config=config,
            path=output_directory / run_name,
            gym_specs=_find_script_specs(config),
            specs=factory.specs,
            vector_size=factory.vector_size,
        )
        first_job = jobs.setdefault(job.path, job)
        for key in ("env", "eval_env"):
            if getattr(first_job, key) != getattr(job, key):
                raise SettingError(f"{key}: expected distinct env names, got two envs named {point[key]}")
        if first_job.user_config.env_kwargs != user_config.env_kwargs:
            raise SettingError(
                "env_kwargs: expected values that differ in more than their credentials, "
                f"got {redact_secrets(user_config.env_kwargs)} twice"
            )
    used_keys = {name for job in jobs.values() for name in job.overrides}
    for applicable_overrides, point, factory in grid_points:
        if unused_overrides := {name: point[name] for name in point.keys() - used_keys}:
            # Raises the error that explains why the override does not apply.
            _apply_defaults(applicable_overrides | unused_overrides, factory)
    return list(jobs.values())


def _find_script_specs(config: Config) -> list[EnvSpec]:
    """Omit ids that name their module, and Atari ids, which each process registers on its own."""
    env_ids = [
        name for name in (config.env, config.eval_env) if name and not name.startswith(FACTORY_NAME_PREFIX)
    ]
    return [
        spec
        for env_id in env_ids
        if (spec := find_spec(env_id)) and ":" not in env_id and not get_ale_kwargs(env_id, {})
    ]


def _is_axis(name: str, values: Any) -> bool:
    """A list of episodes is one `dataset`, and a list of ids or paths is an axis."""
    if not isinstance(values, list | tuple | range):
        return False
    return name != "dataset" or all(isinstance(value, str | os.PathLike) for value in values)


def _apply_defaults(overrides: FlatConfig, factory: EnvFactory) -> Config:
    return presets.apply_defaults(parsing.validate_config(overrides), factory.specs, factory.vector_size)


def _make_run_name(config: Config, varied_keys: list[str]) -> str:
    """The name depends only on this run's values, so a sweep with more values finds the existing runs."""
    values = parsing.to_flat_config(config)
    labels = [
        f"{name}={_sanitize_path_component(str(redact_secrets(values[name])))}"
        for name in varied_keys
        if name not in ("policy", "seed")
    ]
    tag = [config.run_tag] if config.run_tag and "run_tag" not in varied_keys else []
    return "-".join([config.policy, *labels, *tag, f"seed{config.seed}"])


def _sanitize_path_component(text: str) -> str:
    """Return a valid directory name. If `text` had to be changed, a hash suffix keeps it unique."""
    sanitized = re.sub(r"[^\w.+-]+", "_", text).strip("._")[:40]
    return sanitized if sanitized == text else f"{sanitized}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"
