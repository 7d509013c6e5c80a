"""Which settings a resumed run has, given those that it stored and those that the user gives now."""

from collections.abc import Iterable

from latentzero.config import parsing
from latentzero.config.schema import Config
from latentzero.config.secrets import redact_config

# These settings do not affect what is learned by a given env step, so a resumed run may change them.
MUTABLE_ON_RESUME = {
    "max_env_step",
    "stop_value",
    "eval_every",
    "checkpoint_every",
    "workers",
    "threads",
    "device",
    "cuda_graphs",
    "tensorboard",
    "wandb",
    "mlflow",
}
# Unless the user gives these, the trainer adapts them to the cost of evaluation.
ADAPTIVE_SETTINGS = ("eval_every", "eval_step_limit")


def get_user_values(user_config: Config) -> parsing.FlatConfig:
    """Return the settings that the user gave, except `out` and credentials, which are not stored."""
    return parsing.flatten_config(redact_config(user_config).model_dump(exclude_unset=True, exclude={"out"}))


def merge_stored_values(
    stored_values: parsing.FlatConfig, reverted_names: set[str], user_values: parsing.FlatConfig
) -> Config:
    """Return `user_values` over `stored_values`, with `reverted_names` left for the defaults to fill."""
    # `model.channels` is stored without images too, where any value but the current default is rejected.
    reverted_names = reverted_names | {"model.channels"}
    all_stored_values = parsing.flatten_config(parsing.parse_config(stored_values).model_dump())
    values = {
        name: value for name, value in stored_values.items() if name not in reverted_names
    } | user_values
    applicable_values = parsing.filter_applicable(parsing.parse_config(values), values)
    fields = parsing.validate_config(applicable_values).model_dump(exclude_unset=True)
    # A stored None is set explicitly, so that a new preset cannot replace it.
    for name, value in all_stored_values.items():
        if value is None and name not in reverted_names:
            section, _, key = name.rpartition(".")
            (fields.setdefault(section, {}) if section else fields).setdefault(key, None)
    return Config(**fields)


def get_adaptive_settings(config: Config, given_names: Iterable[str]) -> dict[str, int]:
    return {name: getattr(config, name) for name in ADAPTIVE_SETTINGS if name not in given_names}


def describe_changes(
    names: Iterable[str], stored_values: parsing.FlatConfig, new_values: parsing.FlatConfig
) -> str:
    """Describe the settings among `names` that differ and may not. The text is empty if there are none."""
    immutable_names = set(names) - MUTABLE_ON_RESUME
    changed_names = [
        name
        for name in parsing.FIELD_NAMES
        if name in immutable_names and stored_values.get(name) != new_values.get(name)
    ]
    return ", ".join(
        f"{name} was {stored_values.get(name)!r} and is now {new_values.get(name)!r}"
        for name in (["policy"] if "policy" in changed_names else changed_names)
    )
