"""Writing a run's replay, or a list of episodes, as a local Minari dataset."""

import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from latentzero.config import secrets
from latentzero.config.schema import ReplayConfig
from latentzero.core.errors import RunError, SettingError
from latentzero.core.extras import require_extra
from latentzero.core.pytree import tree_index, tree_map
from latentzero.core.specs import MASK_KEY, EnvSpecs, deserialize_specs, get_observation_kinds
from latentzero.core.step_batch import StepBatch
from latentzero.data.dataset import iter_parsed_episodes
from latentzero.data.episodes import Episode, check_single_player
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.envs.factory import EnvFactory, EnvLike
from latentzero.envs.registry import import_stored_env_module
from latentzero.inference.env_sample import deserialize_space, serialize_space
from latentzero.inference.evaluation import select_run_kwargs
from latentzero.inference.observation_builder import build_observations
from latentzero.runs.migrations.upgrade import upgrade_checkpoint
from latentzero.runs.run_directory import CHECKPOINT_DIRECTORY, Run
from latentzero.runs.serialization import TensorFile, load_tensors
from latentzero.training.checkpoints import list_checkpoints, load_segment


def export_dataset(
    source: str | os.PathLike[str] | Iterable[Episode],
    dataset_id: str,
    env: EnvLike | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Path:
    """Create a local Minari dataset, and return its directory. An existing one is never replaced.

    Args:
        source: A run directory, for the replay of its last checkpoint, or a list of episodes.
        dataset_id: Minari's name for it, such as "warehouse/logs-v0".
        env: The env whose spaces the dataset has. Default: the id that the run was trained on.
        env_kwargs: Keyword arguments for the env, over those of the run. They are not stored.
    """
    _check_new_dataset_id(dataset_id)
    env_kwargs = dict(env_kwargs or {})
    with secrets.redact_errors(env_kwargs):
        if isinstance(source, str | os.PathLike):
            factory, episodes = _open_run(Run(source), env, env_kwargs)
        elif env is None:
            raise SettingError("env: expected the env of the episodes, got None")
        else:
            factory = EnvFactory(env, env_kwargs)
            episodes = iter_parsed_episodes(source, factory.specs)
    check_single_player(factory.specs)
    return _write_dataset(dataset_id, factory, episodes)


def _check_new_dataset_id(dataset_id: str) -> None:
    require_extra("minari", "Writing a dataset")
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except TypeError, ValueError:
        raise SettingError(f"dataset_id: expected [NAMESPACE/]NAME-vNUMBER, got {dataset_id!r}") from None
    if (path := get_dataset_path(dataset_id)).exists():
        raise SettingError(f"dataset_id: expected a new id, got {dataset_id!r}, which is at {path}")


def _open_run(
    run: Run, env: EnvLike | None, env_kwargs: dict[str, Any]
) -> tuple[EnvFactory, Iterator[StepBatch]]:
    if not (paths := list(list_checkpoints(run.path / CHECKPOINT_DIRECTORY).values())):
        raise RunError(f"expected a run directory with a checkpoint, got {run.path}")
    config = run.config
    checkpoint = upgrade_checkpoint(load_tensors(paths[0], "checkpoint"), config, [])
    specs = deserialize_specs(checkpoint.metadata["specs"])
    if env is None:
        import_stored_env_module(env := config.env, run.path)
    env_kwargs = secrets.merge_env_kwargs(select_run_kwargs(config, env), env_kwargs)
    secrets.check_secrets_given(env_kwargs, env_kwargs)
    factory = EnvFactory(env, env_kwargs, get_observation_kinds(specs))
    factory.check_specs(specs)
    return factory, _iter_replay_episodes(checkpoint, specs, config.replay.capacity)


def _iter_replay_episodes(checkpoint: TensorFile, specs: EnvSpecs, capacity: int) -> Iterator[StepBatch]:
    """The oldest episode of a ring that has wrapped lacks its beginning."""
    write_counts = checkpoint.tensors["replay.write_counts"].numpy()
    replay = ReplayBuffer(
        specs, ReplayConfig(capacity=capacity), len(write_counts), 1, torch.device("cpu"), 0
    )
    for segment in checkpoint.metadata["segments"]:
        load_segment(replay, specs, checkpoint.path.parent, segment)
    replay.write_counts[:] = write_counts
    for ring_index, oldest in enumerate(replay.get_oldest_positions().tolist()):
        ring = np.array([ring_index])
        positions = np.arange(oldest and oldest + replay.history_length, write_counts[ring_index])
        is_first = replay.storage.episode_step.numpy()[replay.to_flat_indices(ring, positions)] == 0
        for start, stop in pairwise([positions[0], *positions[is_first], positions[-1] + 1]):
            if stop - start > 1:
                yield tree_index(replay.read(ring, np.array([start]), stop - start - 1), 0)


def _convert_text_leaves(space: spaces.Space, batch: Any) -> Any:
    """Gymnasium batches text as a tuple, which Minari would take for the leaves of a Tuple space."""
    if isinstance(space, spaces.Dict):
        return {key: _convert_text_leaves(child, batch[key]) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_convert_text_leaves, space, batch, strict=True))
    return list(batch) if isinstance(space, spaces.Text) else batch


def _to_minari_fields(steps: StepBatch, specs: EnvSpecs, observation_space: spaces.Space) -> dict[str, Any]:
    arrays: Any = tree_map(Tensor.numpy, steps)
    is_last = np.arange(len(steps.reward) - 1) == len(steps.reward) - 2
    has_mask_field = arrays.action_mask is not None and specs.mask_source != "observation"
    observations = build_observations(observation_space, specs, arrays.observation, arrays.action_mask)
    return {
        "observations": _convert_text_leaves(observation_space, observations),
        "actions": specs.actions.to_env_actions(arrays.action[1:]),
        "rewards": arrays.reward[1:].astype(np.float64),
        "terminations": is_last & arrays.terminated[-1],  # An Atari game's lost lives are not episode ends.
        "truncations": is_last & ~arrays.terminated[-1],
        "infos": {MASK_KEY: arrays.action_mask} if has_mask_field else None,
    }


def _write_dataset(dataset_id: str, factory: EnvFactory, episodes: Iterable[StepBatch]) -> Path:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.storage import get_dataset_path

    # This turns every kind of text space into one that Minari can store.
    observation_space = deserialize_space(serialize_space(factory.observation_space))
    buffers: Any = (
        EpisodeBuffer(**_to_minari_fields(steps, factory.specs, observation_space)) for steps in episodes
    )
    path = get_dataset_path(dataset_id)
    try:
        # Minari warns of each optional field. The env's spec is left out, since it may hold credentials.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            minari.create_dataset_from_buffers(
                dataset_id,
                buffers,
                observation_space=observation_space,
                action_space=factory.action_space,
                data_format="hdf5" if find_spec("h5py") else "arrow",  # h5py has no build for Python 3.15.
                jpeg_encoding=False,
            )
    except BaseException:  # A partial dataset would look complete.
        shutil.rmtree(path, ignore_errors=True)
        raise
    return path
