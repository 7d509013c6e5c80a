"""Incremental replication of a run directory to another machine."""

import os
from pathlib import Path
from typing import NamedTuple

from latentzero.runs.run_directory import (
    CHECKPOINT_DIRECTORY,
    CONFIG_FILE,
    EVAL_LOG_FILE,
    LOCK_FILE,
    METRICS_LOG_FILE,
    RUN_INFO_FILE,
    TENSORBOARD_DIRECTORY,
)
from latentzero.runs.serialization import write_atomically

# Path prefixes in transfer order; "" matches every other file. With this order an interrupted sync leaves
# a resumable copy that does not appear finished. Among checkpoint files, replay segments sort before states.
SYNC_ORDER = (CONFIG_FILE, RUN_INFO_FILE, METRICS_LOG_FILE, f"{CHECKPOINT_DIRECTORY}/", "", EVAL_LOG_FILE)
# TensorBoard keeps each event file open, so it would miss every update after the file was replaced.
EVENT_FILE_PREFIX = f"{TENSORBOARD_DIRECTORY}/"
APPEND_ONLY_PREFIXES = (METRICS_LOG_FILE, EVAL_LOG_FILE, EVENT_FILE_PREFIX)


class ChangeSet(NamedTuple):
    chunks: list[tuple[str, int, bytes]]  # (relative path, byte offset, content from that offset)
    file_names: set[str]  # Relative paths of all files in the source directory.


def _list_files(directory: Path) -> dict[str, os.stat_result]:
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != LOCK_FILE]
    return {path.relative_to(directory).as_posix(): path.stat() for path in paths}


def _get_sync_priority(name: str) -> tuple[int, str]:
    longest_prefix = max([prefix for prefix in SYNC_ORDER if name.startswith(prefix)], key=len)
    return SYNC_ORDER.index(longest_prefix), name


class ChangeTracker:
    """Tracks which files in `directory` have changed since they were last collected."""

    def __init__(self, directory: Path, is_copy_of_remote: bool = False) -> None:
        """If `is_copy_of_remote`, the checkpoint and event files in `directory` count as synced."""
        self.directory = directory
        self.synced_files = {
            name: stat
            for name, stat in _list_files(directory).items()
            if is_copy_of_remote and name.startswith((f"{CHECKPOINT_DIRECTORY}/", EVENT_FILE_PREFIX))
        }

    def has_new_checkpoint(self) -> bool:
        return any(
            f"{CHECKPOINT_DIRECTORY}/{path.name}" not in self.synced_files
            for path in self.directory.glob(f"{CHECKPOINT_DIRECTORY}/*")
        )

    def collect_changes(self) -> ChangeSet:
        """Return the changes since the previous call, and mark them as synced."""
        files, chunks = _list_files(self.directory), []
        for name in sorted(files, key=_get_sync_priority):
            old, new = self.synced_files.get(name), files[name]
            if old is None or (old.st_mtime_ns, old.st_size) != (new.st_mtime_ns, new.st_size):
                with (self.directory / name).open("rb") as file:
                    offset = file.seek(old.st_size if old and name.startswith(APPEND_ONLY_PREFIXES) else 0)
                    # A background thread may have appended to an event file since `stat`.
                    chunks.append((name, offset, file.read(new.st_size - offset)))
        self.synced_files = files
        return ChangeSet(chunks, set(files))


def apply_changes(changes: ChangeSet, directory: Path) -> None:
    """Write `changes` to `directory`, and delete checkpoint files that the source no longer has."""
    for name, offset, content in changes.chunks:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if offset or name.startswith(EVENT_FILE_PREFIX):
            with (directory / name).open("ab") as file:
                file.truncate(offset)
                file.write(content)
        else:
            write_atomically(directory / name, content)
    for name in _list_files(directory).keys() - changes.file_names:
        if name.startswith(f"{CHECKPOINT_DIRECTORY}/"):
            (directory / name).unlink()
