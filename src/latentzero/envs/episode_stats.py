"""The return, length and `info` values of episodes, and their summary for logs and evaluations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from latentzero.envs.timestep import MAX_INFO_KEYS, SUCCESS_KEY, TimeStep


@dataclass(slots=True)
class EpisodeStats:
    """Accumulates one episode. All fields are JSON data."""

    episode_return: float = 0.0  # the sum of raw rewards
    length: int = 0  # the number of actions
    last_info: dict[str, float] = field(default_factory=dict)
    info_sums: dict[str, float] = field(default_factory=dict)
    info_counts: dict[str, int] = field(default_factory=dict)  # the number of steps that had each key

    def add_step(self, timestep: TimeStep) -> None:
        if timestep.is_first:  # A vector env spent this step on a reset.
            return
        self.episode_return += timestep.raw_reward
        self.length += 1
        self.last_info = timestep.info
        sums, counts = self.info_sums, self.info_counts
        for key, value in timestep.info.items():
            if key in sums:
                sums[key] += value
                counts[key] += 1
            elif len(sums) < MAX_INFO_KEYS:
                sums[key], counts[key] = value, 1

    def get_info_means(self) -> dict[str, float]:
        return {key: total / self.info_counts[key] for key, total in self.info_sums.items()}


def summarize_episodes(episodes: Sequence[EpisodeStats]) -> dict[str, Any]:
    """Return `returns`, and each of `lengths`, `success_rate`, `info` and `info_mean` that has a value."""
    summary: dict[str, Any] = {"returns": [episode.episode_return for episode in episodes]}
    if episodes:
        summary["lengths"] = [episode.length for episode in episodes]
    if any(SUCCESS_KEY in episode.last_info for episode in episodes):
        # An env often omits the key when a time limit ends the episode, which is a failure.
        summary["success_rate"] = fmean(bool(episode.last_info.get(SUCCESS_KEY)) for episode in episodes)
    if info := _average_by_key(episode.last_info for episode in episodes):
        summary["info"] = info
    if info_mean := _average_by_key(episode.get_info_means() for episode in episodes):
        summary["info_mean"] = info_mean
    return summary


def _average_by_key(infos: Iterable[dict[str, float]]) -> dict[str, float]:
    """Average each of the `MAX_INFO_KEYS` most frequent keys over the infos that have it."""
    values_by_key: dict[str, list[float]] = {}
    for info in infos:
        for key, value in info.items():
            values_by_key.setdefault(key, []).append(value)
    keys = sorted(values_by_key, key=lambda key: (-len(values_by_key[key]), key))[:MAX_INFO_KEYS]
    return {key: fmean(values_by_key[key]) for key in keys}
