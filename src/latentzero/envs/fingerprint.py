"""JSON data that identifies an env, and the comparison of two such fingerprints.

Each section holds only values that were equal in every instance that was probed, so an env's randomness is no
part of it. Only keys that both fingerprints have are compared.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

TOLERANCE = 1e-4  # relative to the largest value of a column, for rounding that differs between libraries

# "reward", "observation" and "done" -> one number for each reset and step of a probe.
Trace = dict[str, list[float]]


class Fingerprint(TypedDict):
    behavior: Trace
    is_repeatable: bool  # whether an episode's seed and actions determine it, so replay can be re-simulated
    arguments: dict[str, Any]  # of the constructors of the env and its wrappers
    constants: dict[str, Any]  # the numbers that the user's code reads from modules, classes and closures
    code: dict[str, str]  # digests of the user's functions


def describe_difference(stored: Any, current: Any, is_unfinished: bool = False) -> str | None:
    """Return how two fingerprints differ, or None if they identify the same env or either is None.

    A run that `is_unfinished` may have crashed, so it accepts edits that are not seen to change behavior.
    """
    if stored is None or current is None:
        return None
    changed_values = [
        f"{name} was {stored[section][name]!r} and is {current[section][name]!r}"
        for section in ("arguments", "constants")
        for name in _list_changed_keys(stored[section], current[section])
    ]
    if difference := describe_trace_difference(stored["behavior"], current["behavior"]):
        return "; ".join([f"with the same seeds and actions, {difference}", *changed_values[:3]])
    is_conclusive = _is_conclusive(stored["behavior"]) and _is_conclusive(current["behavior"])
    if is_unfinished:
        is_verifiable = is_conclusive or current["is_repeatable"]
        if is_verifiable or not _list_changed_keys(stored["arguments"], current["arguments"]):
            return None
    if changed_values:
        return "; ".join(changed_values[:3])
    if not is_conclusive and (names := _list_changed_keys(stored["code"], current["code"])):
        return f"the code of {', '.join(names[:3])} differs"
    return None


def has_edits(stored: Any, current: Any) -> bool:
    """Return whether the arguments, constants or code differ, whatever their effect on behavior."""
    sections = ("arguments", "constants", "code")
    return stored is not None and any(stored[section] != current[section] for section in sections)


def _list_changed_keys(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [key for key, value in stored.items() if current.get(key, value) != value]


def _is_conclusive(trace: Trace) -> bool:
    """A probe that saw only one reward and no episode's end says little about a sparse task."""
    return "reward" in trace and (len(set(trace["reward"]) - {0}) > 1 or any(trace.get("done", ())))


def find_differing_rows(first: Sequence[float], second: Sequence[float]) -> np.ndarray:
    """Compare the rows that both columns have. A timeout or an exception can end a probe early."""
    values = np.array(list(zip(first, second, strict=False))).reshape(-1, 2)
    return np.flatnonzero(abs(values[:, 0] - values[:, 1]) > TOLERANCE * abs(values).max(initial=0))


def describe_trace_difference(first: Trace, second: Trace) -> str | None:
    first_rows = {
        name: rows[0]
        for name in ("reward", "done", "observation")
        if name in first and name in second and len(rows := find_differing_rows(first[name], second[name]))
    }
    if not first_rows:
        return None
    name = min(first_rows, key=first_rows.__getitem__)
    row = first_rows[name]
    if name == "reward":
        return f"the reward at step {row} was {first[name][row]:g} and is {second[name][row]:g}"
    return f"the {'end of the episode' if name == 'done' else name} at step {row} differs"


def select_stable_columns(traces: Sequence[Trace]) -> Trace:
    """Return the columns on which all `traces` agree, cut to the rows that they all have."""
    return {
        name: column[: min(len(trace[name]) for trace in traces)]
        for name, column in traces[0].items()
        if not any(len(find_differing_rows(column, trace[name])) for trace in traces[1:])
    }
