"""What the model env needs of the real env, stored with the run: spaces, time limit and first steps.

It is not in the agent file, which users share, because it holds real observations.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from latentzero.core.errors import RunError
from latentzero.core.specs import Observation
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.envs.factory import EnvFactory
from latentzero.runs.run_directory import ENV_SAMPLE_FILE
from latentzero.runs.serialization import load_tensors, save_tensors

MAX_FIRST_STEPS = 1024


class EnvSample(NamedTuple):
    observation_space: spaces.Space
    action_space: spaces.Space
    max_episode_steps: int | None
    observation: Observation  # [N, *shape] for each leaf: the first observations of N episodes.
    action_mask: np.ndarray | None  # [N, mask_size]


def save_env_sample(run_directory: Path, factory: EnvFactory, replay: ReplayBuffer) -> None:
    """Store the newest first steps in `replay`. If it holds none, the previous file stays."""
    spans = zip(replay.get_oldest_positions(), replay.write_counts, strict=True)
    rings = [replay.to_flat_indices(np.array(index), np.arange(*span)) for index, span in enumerate(spans)]
    episode_step = replay.storage.episode_step.cpu().numpy()
    count_per_env = max(MAX_FIRST_STEPS // len(rings), 1)
    indices = np.concatenate([ring[episode_step[ring] == 0][-count_per_env:] for ring in rings])
    if not len(indices):
        return
    steps = replay.read_rows(indices)
    tensors = {f"observation.{index}": leaf for index, leaf in enumerate(steps.observation)}
    if steps.action_mask is not None:
        tensors["action_mask"] = steps.action_mask
    metadata = {
        "observation_space": serialize_space(factory.observation_space),
        "action_space": serialize_space(factory.action_space),
        "max_episode_steps": factory.specs.time_limit or _infer_time_limit(replay, rings),
    }
    save_tensors(run_directory / ENV_SAMPLE_FILE, "env_sample", tensors, metadata)


def _infer_time_limit(replay: ReplayBuffer, rings: list[np.ndarray]) -> int | None:
    """For an env that truncates episodes itself: the length of a truncated one that no episode exceeds."""
    episode_step, terminated = (
        replay.storage.episode_step.cpu().numpy(),
        replay.storage.terminated.cpu().numpy(),
    )
    last_steps = np.concatenate([ring[:-1][episode_step[ring[1:]] == 0] for ring in rings])
    max_length = episode_step[np.concatenate(rings)].max()
    is_truncated_at_max = (episode_step[last_steps] == max_length) & ~terminated[last_steps]
    return int(max_length) if is_truncated_at_max.any() else None


def load_env_sample(run_directory: Path) -> EnvSample:
    if not (path := run_directory / ENV_SAMPLE_FILE).is_file():
        raise RunError(
            f"the model env needs {path}, which is missing. Pass a run directory, or an agent file inside "
            "one. For a run of an earlier version, repeat its train command to write the file."
        )
    file = load_tensors(path, "env_sample")
    arrays = {name: tensor.numpy() for name, tensor in file.tensors.items()}
    action_mask = arrays.pop("action_mask", None)
    return EnvSample(
        deserialize_space(file.metadata["observation_space"]),
        deserialize_space(file.metadata["action_space"]),
        file.metadata["max_episode_steps"],
        tuple(arrays[f"observation.{index}"] for index in range(len(arrays))),
        action_mask,
    )


def serialize_space(space: Any) -> list[Any]:
    """Return JSON data: the space's type, then its constructor's arguments."""
    match space:
        case spaces.Dict():
            return ["Dict", *([key, serialize_space(child)] for key, child in space.spaces.items())]
        case spaces.Tuple():
            return ["Tuple", *map(serialize_space, space.spaces)]
        case spaces.Box():
            return ["Box", space.low.tolist(), space.high.tolist(), space.shape, str(space.dtype)]
        case spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start), str(space.dtype)]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
        case spaces.MultiBinary():
            return ["MultiBinary", np.asarray(space.n).tolist()]
    return ["Text"]  # The only other kind of leaf that training accepts. The model ignores it.


def deserialize_space(serialized: list[Any]) -> spaces.Space:
    match serialized:
        case ["Dict", *items]:
            return spaces.Dict([(key, deserialize_space(child)) for key, child in items])
        case ["Tuple", *children]:
            return spaces.Tuple(map(deserialize_space, children))
        case ["Box", low, high, shape, dtype]:
            return spaces.Box(
                np.array(low, dtype).reshape(shape), np.array(high, dtype).reshape(shape), dtype=dtype
            )
        case ["Discrete", size, start, dtype]:
            return spaces.Discrete(size, start=start, dtype=dtype)
        case ["MultiDiscrete", sizes, starts, dtype]:
            return spaces.MultiDiscrete(sizes, dtype, start=starts)
        case ["MultiBinary", shape]:
            return spaces.MultiBinary(shape)
    return spaces.Text(1, min_length=0)
