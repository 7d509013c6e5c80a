"""User callbacks, and the event that they receive."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from latentzero.core.errors import SettingError
from latentzero.inference.agent import Agent

EventKind = Literal["cycle", "evaluation"]  # "cycle" is a training iteration


class _EventFields(NamedTuple):
    kind: EventKind
    env_step: int
    line: dict[str, Any]  # the record written to metrics.jsonl or eval.jsonl


class Event(_EventFields):
    """The tuple `(kind, env_step, line)`, with the current agent as an attribute."""

    copy_agent: Callable[[], Agent]

    @cached_property
    def agent(self) -> Agent:
        """A copy, made on first access. Nothing that is done with it affects training."""
        return self.copy_agent()

    def __getstate__(self) -> None:
        """Pickle only the tuple."""


Callback = Callable[[Event], bool | None]


def parse_callbacks(callback: Callback | Sequence[Callback] | None) -> list[Callback]:
    if callback is None:
        return []
    callbacks = list(callback) if isinstance(callback, Sequence) and not callable(callback) else [callback]
    if not all(map(callable, callbacks)):
        raise SettingError(f"callback: expected a callable or a sequence of callables, got {callback!r}")
    return callbacks


def run_callbacks(callbacks: list[Callback], event: Event) -> bool:
    """Call every callback in order, and return whether any of them stops the run."""
    results = [callback(event) for callback in callbacks]
    # Only True stops the run. A lambda that calls a logger may return another truthy value.
    return any(result is True or result is np.True_ for result in results)
