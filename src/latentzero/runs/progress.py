"""Progress output on stderr: a live bar on a terminal, and plain lines otherwise."""

import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from latentzero.envs.timestep import SUCCESS_KEY

LOG_INTERVAL_SECONDS = 10
RECENT_EPISODE_COUNT = 20
MAX_INFO_COUNT = 4  # The logs have the other values.


def format_episode_stats(record: dict[str, Any]) -> str:
    """Return the mean length, success rate and final `info` values of an evaluation's record."""
    parts = [f"length {fmean(record['lengths']):.5g}"]
    if "success_rate" in record:
        parts.append(f"success {record['success_rate']:.0%}")
    for kind, counts in record.get("matches", {}).items():
        parts.append("{kind} +{wins} ={draws} -{losses}".format(kind=kind, **counts))
    if "rating" in record:
        parts.append(f"rating {record['rating']:.0f}")
    info_items = [item for item in record.get("info", {}).items() if item[0] != SUCCESS_KEY]
    parts += [
        f"{key if key.isprintable() else repr(key)} {value:.4g}" for key, value in info_items[:MAX_INFO_COUNT]
    ]
    return "  ".join(parts)


class _BestEffortStream:
    """Ignores write errors, because the run must still save after its terminal or pipe has closed."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self.stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class ProgressReporter:
    def __init__(self, total_steps: int, quiet: bool) -> None:
        self.total_steps = total_steps
        stream: Any = sys.stderr and _BestEffortStream(sys.stderr)
        self.console = Console(file=stream, quiet=quiet, markup=False, emoji=False, highlight=False)
        columns = BarColumn(bar_width=16), TextColumn("{task.description}")
        self.bar = Progress(
            *columns, console=self.console, transient=True, disable=not self.console.is_interactive
        )
        self.task_id = self.bar.add_task("", total=total_steps)
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODE_COUNT)
        self.recent_lengths: deque[int] = deque(maxlen=RECENT_EPISODE_COUNT)
        self.recent_successes: deque[float] = deque(maxlen=RECENT_EPISODE_COUNT)
        self.throughput_samples: deque[tuple[float, int]] = deque(maxlen=200)  # (time, env step)
        self.last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def info(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        """Print `message` even if `quiet` is set."""
        quiet, self.console.quiet = self.console.quiet, False
        self.console.print(f"warning: {message}", style="yellow", soft_wrap=True)
        self.console.quiet = quiet

    def log_iteration(self, record: dict[str, Any]) -> None:
        """Show a record of `metrics.jsonl`."""
        now, env_step = time.monotonic(), record["env_step"]
        self.recent_returns.extend(record["returns"])
        self.recent_lengths.extend(record.get("lengths", []))
        if "success_rate" in record or self.recent_successes:
            self.recent_successes.extend([record.get("success_rate", 0.0)] * len(record["returns"]))
        self.throughput_samples.append((now, env_step))
        start_time, start_step = self.throughput_samples[0]
        throughput = (
            (env_step - start_step) / (now - start_time)
            if env_step > start_step and now > start_time
            else record["steps_per_second"]
        )
        remaining_steps = max(self.total_steps - env_step, 0)
        eta = timedelta(seconds=round(min(remaining_steps / max(throughput, 1e-3), 1e10)))
        mean_return = f"{fmean(self.recent_returns):.4g}" if self.recent_returns else "-"
        mean_length = f"length {fmean(self.recent_lengths):.0f}  " if self.recent_lengths else ""
        success_rate = f"success {fmean(self.recent_successes):.0%}  " if self.recent_successes else ""
        status = (
            f"step {env_step:,}/{self.total_steps:,}  return {mean_return}  {mean_length}{success_rate}"
            f"{throughput:,.0f} steps/s  {eta} left"
        )
        self._show_status(status, env_step, self.total_steps, is_first=len(self.throughput_samples) == 1)

    def log_offline_iteration(self, iteration: int, total: int) -> None:
        self._show_status(
            f"offline iteration {iteration:,}/{total:,}", iteration, total, is_first=iteration == 1
        )

    def _show_status(self, status: str, completed: int, total: int, is_first: bool) -> None:
        self.bar.update(self.task_id, completed=completed, total=total, description=status)
        now = time.monotonic()
        if self.bar.disable and (is_first or now - self.last_log_time >= LOG_INTERVAL_SECONDS):
            self.last_log_time = now
            self.info(status)

    def log_evaluation(self, record: dict[str, Any]) -> None:
        """Show a record of `eval.jsonl`."""
        returns = record["returns"]
        capped = f" ({record['capped']} truncated at eval_step_limit)" if record["capped"] else ""
        rule = " with sampled actions" if record["action_rule"] == "sample" else ""
        self.info(
            f"step {record['env_step']:,}  evaluation {fmean(returns):.4g} over {len(returns)} episodes"
            f"{capped}{rule}  {format_episode_stats(record)}  "
            f"after {record['train_seconds']:.1f} s of training"
        )
