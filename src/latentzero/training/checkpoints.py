"""Checkpoints: the complete state of a training loop at one env step.

A checkpoint is one state file and the replay segments that it lists. A segment holds the steps added between
two checkpoints and is never rewritten, so the time to save is proportional to the new data. The state file is
written last, and its atomic rename commits the checkpoint.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from torch import Tensor

from latentzero.core import distributed
from latentzero.core.errors import RunError
from latentzero.core.pytree import tree_leaves
from latentzero.core.specs import EnvSpecs, deserialize_specs
from latentzero.core.step_batch import StepBatch
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.inference.agent_file import load_weights, serialize_specs
from latentzero.runs.migrations.upgrade import upgrade_checkpoint, upgrade_replay_segment
from latentzero.runs.run_directory import CHECKPOINT_FILE_PATTERN, NEW_RUN_HINT
from latentzero.runs.serialization import CorruptFileError, load_tensors, save_tensors
from latentzero.training.loop import TrainingLoop

MAX_TO_KEEP = 2
MAX_SEGMENT_BYTES = 256_000_000  # Bounds the memory that saving needs.


def _flatten_steps(steps: StepBatch) -> dict[str, Tensor]:
    """Return the arrays by field path, such as `observation.0` or `reward`."""
    fields = steps._asdict()
    arrays = {f"observation.{index}": leaf for index, leaf in enumerate(fields.pop("observation"))}
    return arrays | {name: array for name, array in fields.items() if array is not None}


def _unflatten_steps(arrays: dict[str, Tensor], template: StepBatch) -> StepBatch:
    fields: dict[str, Any] = {name: arrays.get(name) for name in template._fields}
    fields["observation"] = tuple(arrays[f"observation.{i}"] for i in range(len(template.observation)))
    return StepBatch(**fields)


def _get_flat_indices(replay: ReplayBuffer, segment: dict[str, Any]) -> np.ndarray:
    spans = enumerate(zip(segment["start"], segment["stop"], strict=True))
    return np.concatenate(
        [replay.to_flat_indices(np.array(index), np.arange(*span)) for index, span in spans]
    )


def load_segment(replay: ReplayBuffer, specs: EnvSpecs, directory: Path, segment: dict[str, Any]) -> None:
    path = directory / segment["file"]
    file = upgrade_replay_segment(load_tensors(path, "replay"), specs)
    if (expected := sorted(_flatten_steps(replay.storage))) != (actual := sorted(file.tensors)):
        raise RunError(f"cannot restore replay from {path}: expected arrays {expected}, got {actual}")
    arrays = {name: array.to(replay.device) for name, array in file.tensors.items()}
    replay.write_rows(_get_flat_indices(replay, segment), _unflatten_steps(arrays, replay.storage))


def list_checkpoints(directory: Path) -> dict[int, Path]:
    """Return the state files by `Learner.total_step`, newest first."""
    paths = {
        int(path.stem.removeprefix("state-")): path
        for path in directory.glob("state-*.safetensors")
        if CHECKPOINT_FILE_PATTERN.fullmatch(path.name)
    }
    return dict(sorted(paths.items(), reverse=True))


class CheckpointManager:
    def __init__(self, checkpoint_directory: Path, loop: TrainingLoop) -> None:
        self.checkpoint_directory, self.loop = checkpoint_directory, loop
        self.segments: list[dict[str, Any]] = []  # each has `file`, and `start` and `stop` positions per env
        self.retained_files: list[set[str]] = []  # the file names of each valid checkpoint, oldest first

    def save(self, trainer_state: dict[str, Any]) -> None:
        self._save_new_segments()
        state = self.loop.state_dict()
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        metadata = {
            "specs": serialize_specs(self.loop.collector.envs.specs),
            "segments": self.segments,
            "trainer_state": trainer_state,
            "loop_state": {name: value for name, value in state.items() if name not in tensors},
        }
        state_path = self.checkpoint_directory / f"state-{self.loop.learner.total_step:012d}.safetensors"
        save_tensors(state_path, "checkpoint", tensors, metadata)
        self._retain_checkpoint(state_path)
        # Reverse order deletes state files before segments, so a crash leaves no state without its segments.
        for path in sorted(self.checkpoint_directory.iterdir(), reverse=True):
            is_retained = any(path.name in names for names in self.retained_files)
            if CHECKPOINT_FILE_PATTERN.fullmatch(path.name) and not is_retained:
                path.unlink()

    def _retain_checkpoint(self, state_path: Path) -> None:
        other_checkpoints = [names for names in self.retained_files if state_path.name not in names]
        file_names = {state_path.name, *(segment["file"] for segment in self.segments)}
        self.retained_files = [*other_checkpoints, file_names][-MAX_TO_KEEP:]

    def _save_new_segments(self) -> None:
        replay = self.loop.replay
        oldest_positions = replay.get_oldest_positions()
        start = np.maximum(self.segments[-1]["stop"] if self.segments else 0, oldest_positions)
        storage_bytes = sum(leaf.nbytes for leaf in tree_leaves(replay.storage))
        max_steps_per_segment = max(MAX_SEGMENT_BYTES * replay.capacity_per_env // storage_bytes, 1)
        while (start < replay.write_counts).any():
            stop = np.minimum(start + max_steps_per_segment, replay.write_counts)
            # The name is unique, so steps that are repeated after a resume never overwrite a listed segment.
            file_name = f"replay-{self.loop.env_step:012d}-{uuid4().hex[:8]}.safetensors"
            segment = {"file": file_name, "start": start.tolist(), "stop": stop.tolist()}
            arrays = _flatten_steps(replay.read_rows(_get_flat_indices(replay, segment)))
            save_tensors(self.checkpoint_directory / file_name, "replay", arrays, segment)
            self.segments.append(segment)
            start = stop
        self.segments = [segment for segment in self.segments if (segment["stop"] > oldest_positions).any()]

    def restore_on_all_ranks(self, warn: Callable[[str], None]) -> dict[str, Any] | None:
        """Load the newest checkpoint that every rank has. Returns its trainer state, or None."""
        has_checkpoint = distributed.all_gather_object(bool(list_checkpoints(self.checkpoint_directory)))
        if not any(has_checkpoint):
            return None
        if not all(has_checkpoint):
            raise RunError(
                f"only {sum(has_checkpoint)} of {len(has_checkpoint)} ranks have a checkpoint to resume from"
            )
        trainer_state = self.restore(warn)
        # The steps differ if some ranks were killed before they saved.
        while len(steps := set(distributed.all_gather_object(self.loop.learner.total_step))) > 1:
            trainer_state = self.restore(warn, max_step=min(steps))
        return trainer_state

    def restore(self, warn: Callable[[str], None], max_step: int | None = None) -> dict[str, Any]:
        """Load the newest valid checkpoint at or before `max_step`, and return its trainer state."""
        errors: dict[str, None] = {}  # An ordered set: checkpoints share segments, so errors can repeat.
        for total_step, path in list_checkpoints(self.checkpoint_directory).items():
            if max_step is not None and total_step > max_step:
                continue
            if errors and total_step == 0:  # Restarting from step 0 would overwrite the trained agent.
                break
            try:
                trainer_state = self._load_checkpoint(path)
            except CorruptFileError as error:
                errors[str(error)] = None
                continue
            if errors:
                warn(f"{'; '.join(errors)}. Falling back to the checkpoint of step {self.loop.env_step:,}.")
            return trainer_state
        reasons = "; ".join(errors)
        raise RunError(
            f"{self.checkpoint_directory} holds no checkpoint that can be resumed. {reasons}".strip()
        )

    def _load_checkpoint(self, path: Path) -> dict[str, Any]:
        model, specs = self.loop.learner.model, self.loop.collector.envs.specs
        trainable_names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        file = upgrade_checkpoint(load_tensors(path, "checkpoint"), self.loop.config, trainable_names)
        if (expected := deserialize_specs(file.metadata["specs"])) != specs:
            raise RunError(
                f"the env's spaces do not match {path}: expected {expected.describe()}, "
                f"got {specs.describe()}. {NEW_RUN_HINT}"
            )
        weights = {
            name.removeprefix("model."): tensor
            for name, tensor in file.tensors.items()
            if name.startswith("model.")
        }
        load_weights(model, weights, path)  # Unlike `load_state_dict`, it explains a mismatched `encoder`.
        for segment in file.metadata["segments"]:
            load_segment(self.loop.replay, specs, self.checkpoint_directory, segment)
        try:
            self.loop.load_state_dict(file.tensors | file.metadata["loop_state"])
        except RunError as error:
            raise RunError(f"{path}: {error}") from None
        self.segments = file.metadata["segments"]
        self._retain_checkpoint(path)
        return file.metadata["trainer_state"]
