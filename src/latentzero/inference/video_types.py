"""The data shown in one frame of a video."""

from typing import Any, NamedTuple


class Bar(NamedTuple):
    label: str
    fraction: float  # Bar length, in [0, 1].
    text: str
    is_selected: bool


class FrameData(NamedTuple):
    step: int
    episode_return: float  # Sum of raw rewards before this step.
    value: float | None  # In raw reward units; None in the final frame.
    bars: dict[str, list[Bar]]  # By heading.
    image: Any = None  # A PIL image. Pillow is optional, so its type is not imported.
