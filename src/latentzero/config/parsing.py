"""Conversion between `Config` and flags, TOML files or keywords, with validation."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from latentzero.config.schema import Config, ConfigSection
from latentzero.config.secrets import redact_secrets
from latentzero.core.errors import SettingError

FlatConfig = dict[str, Any]  # keyed by dotted name, such as "ppo.clip_ratio"


def iter_fields(section: type[ConfigSection] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield (dotted name, field) for every config field."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, ConfigSection):
            yield from iter_fields(field.annotation, f"{name}.")
        else:
            yield prefix + name, field


FIELD_NAMES = [name for name, _ in iter_fields()]
SECTION_NAMES = {name.partition(".")[0] for name in FIELD_NAMES if "." in name}
# unizero has its own discount, and PPO never reads its env rollouts.
ENV_ROLLOUT_SETTINGS = (
    "ppo.gamma",
    "ppo.rollout_weight",
    "ppo.epochs",
    "ppo.minibatch_size",
    "ppo.fresh_ratio_tolerance",
)
MIXTURE_DYNAMICS_SETTINGS = (
    "model.categorical_skip",
    "model.conditional_reward",
    "model.downweight_noise",
    "model.mixture_components",
    "model.noise_scale",
)


def flatten_config(values: Mapping[str, Any]) -> FlatConfig:
    """Convert nested sections to dotted names, hyphens in names to underscores, and paths to strings."""
    flat_config: FlatConfig = {}
    for key, value in values.items():
        items = [(key, value)]
        if key in SECTION_NAMES and isinstance(value, Mapping):
            items = [(f"{key}.{field_name}", item) for field_name, item in value.items()]
        for name, item in items:
            if (name := name.replace("-", "_")) in flat_config:
                first, second = _format_value(name, flat_config[name]), _format_value(name, item)
                raise SettingError(f"{name}: specified twice, as {first} and {second}")
            flat_config[name] = os.fspath(item) if isinstance(item, os.PathLike) else item
    return flat_config


def _unflatten_config(flat_config: FlatConfig) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat_config.items():
        section, _, key = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[key] = value
    return nested


def read_config_file(path: str | os.PathLike[str]) -> FlatConfig:
    try:
        return flatten_config(tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise SettingError(f"cannot read config file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not valid UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        # repr reveals an invisible character, such as a pasted no-break space.
        found = repr(error.doc[error.pos]) if error.pos < len(error.doc) else "the end of the file"
        raise SettingError(f"{path} is not valid TOML: {error}, found {found}") from None


def parse_config(overrides: Mapping[str, Any]) -> Config:
    """Build a Config. Raise SettingError for an unknown key or an invalid value. None means unset."""
    flat_config = flatten_config(overrides)
    for name in flat_config:
        if name not in FIELD_NAMES:
            raise SettingError(format_unknown_key_error(name))
    set_values = {name: value for name, value in flat_config.items() if value is not None}
    try:
        return Config(**_unflatten_config(set_values))
    except ValidationError as error:
        raise SettingError("; ".join(dict.fromkeys(map(_format_validation_error, error.errors())))) from None


def validate_config(overrides: Mapping[str, Any]) -> Config:
    """Like `parse_config`, but also reject fields that have no effect, given the policy and other fields."""
    config = parse_config(overrides)
    for name, value in flatten_config(overrides).items():
        if value is not None and (reason := _get_inapplicable_reason(name, config)):
            raise SettingError(f"{name}: does not apply {reason}")
    if not config.max_env_step and not config.dataset:
        raise SettingError("max_env_step: expected at least 1 without a dataset, got 0")
    return config


def parse_env_kwargs(text: str | None) -> dict[str, Any]:
    """Parse the flag's value as the setting of that name."""
    return parse_config({"env": "any", "policy": "unizero", "env_kwargs": text}).env_kwargs


def format_unknown_key_error(name: str) -> str:
    suffix_matches = [field_name for field_name in FIELD_NAMES if field_name.endswith(f".{name}")]
    # A top-level key that is appended to a TOML file is parsed as a member of the last table.
    top_level_matches = [key] if (key := name.rpartition(".")[2]) in FIELD_NAMES else []
    suggestions = suffix_matches or top_level_matches or difflib.get_close_matches(name, FIELD_NAMES, n=1)
    hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
    return f"{name}: unknown setting.{hint}"


def _format_validation_error(error: Mapping[str, Any]) -> str:
    location = error["loc"]
    name = ".".join(location[:2] if location[0] in SECTION_NAMES else location[:1])
    if error["type"] == "missing":
        return f"{name}: a value is required" + (" (unizero_ppo or unizero)" if name == "policy" else "")
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{name}: {message}, got {_format_value(name, error['input'])}"


def _format_value(name: str, value: Any) -> str:
    """Malformed env_kwargs may hold a credential that `redact_secrets` would miss, so show only the type."""
    return f"a value of type {type(value).__name__}" if name == "env_kwargs" else repr(value)


def _get_inapplicable_reason(name: str, config: Config) -> str | None:
    """Return the clause that follows "does not apply", or None if the field `name` has an effect."""
    if name in ENV_ROLLOUT_SETTINGS and config.policy == "unizero":
        return "to policy unizero"
    # Unless it is set, search.reanalyze depends on the env, and `apply_defaults` validates again.
    is_algorithm_known = config.policy != "unizero" or "reanalyze" in config.search.model_fields_set
    if is_algorithm_known and name.partition(".")[0] in config.unused_sections:
        remedy = " unless search.reanalyze is set to false" if config.policy == "unizero" else ""
        return f"to policy {config.policy}{remedy}"
    if name.startswith("search.reanalysis_") and not config.search.reanalyze:
        return "when search.reanalyze is false"
    if (
        name == "collect_with_pure_policy"
        and config.policy == "unizero_ppo"
        and not config.collect_with_pure_policy
    ):
        return "to policy unizero_ppo, which always collects without search"
    if name in ("search.temperature", "search.root_noise") and config.search.algorithm != "puct":
        return "unless search.algorithm is puct"
    if name == "search.q_floor" and config.search.algorithm != "gumbel":
        return "unless search.algorithm is gumbel"
    if name == "search.random_action_rate" and config.collect_with_pure_policy:
        return "when collect_with_pure_policy is set"
    if name.startswith("imagination.") and name != "imagination.rounds" and not config.imagination.rounds:
        return "when imagination.rounds is 0"
    if name.startswith("landmarks.") and name != "landmarks.count" and are_landmarks_disabled(config):
        return "when landmarks.count is 0"
    is_pathwise_known = "pathwise_weight" in config.imagination.model_fields_set  # A preset may raise it.
    if name == "imagination.pathwise_lambda" and is_pathwise_known and not config.imagination.pathwise_weight:
        return "when imagination.pathwise_weight is 0"
    if name in MIXTURE_DYNAMICS_SETTINGS and config.landmarks.count:
        return "when landmarks.count is above 0"
    if name.startswith("offline.") and not config.dataset:
        return "without a dataset"
    if name == "ppo.advantage_floor" and not config.ppo.normalize_advantage:
        return "unless ppo.normalize_advantage is true"
    if name == "replay.importance_exponent" and not config.replay.priority_exponent:
        return "unless replay.priority_exponent is greater than 0"
    if name == "model.replay_ratio" and config.ppo.world_model_update_per_collect is not None:
        return "when ppo.world_model_update_per_collect is set"
    return None


def are_landmarks_disabled(config: Config) -> bool:
    """Return whether landmarks.count is explicitly 0. If it is unset, the env's specs determine it later."""
    return "count" in config.landmarks.model_fields_set and not config.landmarks.count


def filter_applicable(config: Config, values: Mapping[str, Any]) -> FlatConfig:
    """Return the items of `values` that are not None and have an effect under `config`."""
    return {
        name: value
        for name, value in values.items()
        if value is not None and not _get_inapplicable_reason(name, config)
    }


def to_flat_config(config: Config) -> FlatConfig:
    """Return the fields that reproduce a run, which exclude the output directory."""
    flat_config = flatten_config(config.model_dump(exclude={"out"}))
    # Parsing again marks default values as explicitly set.
    return filter_applicable(parse_config(flat_config), flat_config)


def to_toml(config: Config) -> str:
    """Return the settings file of a run, without the credentials in env_kwargs."""
    env_kwargs = redact_secrets(config.env_kwargs)
    nested = _unflatten_config(to_flat_config(config)) | {"env_kwargs": env_kwargs}
    try:
        return tomli_w.dumps(nested)
    except TypeError:  # TOML has no null, so write env_kwargs as the JSON string that the flag accepts.
        return tomli_w.dumps(nested | {"env_kwargs": json.dumps(env_kwargs)})
