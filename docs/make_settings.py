"""Write docs/settings.md from the settings' own docstrings: python docs/make_settings.py"""

from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from latentzero import defaults, settings
from latentzero.config import Config

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
<!-- Written by make_settings.py. -->
# Settings

Each setting is a flag, a key in a [settings file](runs.md#settings-files) and a Python keyword:

| Flag | TOML | Python |
|---|---|---|
| `--max-env-step 50000` | `max_env_step = 50000` | `max_env_step=50_000` |
| `--ppo.clip-ratio 0.1` | `clip_ratio = 0.1` under `[ppo]` | `ppo={"clip_ratio": 0.1}` |

Start with the defaults. Raise `context` if the task needs a longer memory. Defaults follow from the kind of
observation and action, never from an env's id: *screens* are images of at least 48 × 48 × 3 values,
*landmarks* are Atari's stacks of frames, unless `landmarks.count` is 0, and *controls* are `Box` actions.
"""
KINDS = {
    "screens": defaults.FOR_SCREENS,
    "landmarks": defaults.FOR_LANDMARKS,
    "controls": defaults.FOR_CONTROLS,
}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def shown(value: Any) -> str:
    if value is None:
        return "unset"
    return (
        f"{value:,}" if type(value) is int else f"{value:g}" if type(value) is float else str(value).lower()
    )


def row(name: str, field: FieldInfo) -> str:
    default = ["required" if field.is_required() else shown(field.default)]
    for kind, changes in KINDS.items():
        default += [f"{kind}: {shown(changes[name])}"] if name in changes else []
    limits = [
        f"{sign} {shown(getattr(bound, key))}".replace(shown(2**63), "2⁶³")
        for bound in field.metadata
        for key, sign in BOUNDS.items()
        if hasattr(bound, key)
    ]
    return f"| `{name}` | {'; '.join(default)} | {', '.join(limits)} | {field.description} |\n"


def page() -> str:
    text = INTRODUCTION
    for section, fields in groupby(settings.fields(), lambda field: field[0].rpartition(".")[0]):
        about = (Config.model_fields[section].annotation if section else Config).__doc__
        text += f"\n## {section or 'General'}\n\n{about}\n\n"
        text += "| Name | Default | Range | Meaning |\n|---|---|---|---|\n"
        text += "".join(row(*field) for field in fields)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
