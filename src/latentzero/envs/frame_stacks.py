"""Recognizing frame stacks from an env's observations, so that replay can store each frame once."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from latentzero.core.errors import EnvError
from latentzero.core.specs import Observation, ObservationSpec
from latentzero.envs.probe import iter_timesteps
from latentzero.envs.shared_rngs import seed_global_rngs
from latentzero.envs.timestep import BatchedEnv

MAX_STACK_LENGTH = 16
EPISODE_COUNT, MAX_EPISODE_STEPS = 4, 16  # Of the probe.
# In a fixed scene, at most this share of the pixels changes in at least this share of the steps.
MAX_MOVING_SHARE, MIN_STILL_SHARE = 0.1, 0.8


def can_be_frame_stack(spec: ObservationSpec) -> bool:
    """Whether the leaf is an image whose first axis is short, and is neither its height nor its width."""
    has_leading_axis = len(spec.shape) - spec.channels_last > 2
    return spec.kind == "image" and has_leading_axis and 2 <= spec.shape[0] <= MAX_STACK_LENGTH


def mark_frame_stacks(envs: BatchedEnv) -> tuple[ObservationSpec, ...]:
    """Play the start of a few episodes, and return the observation specs with each frame stack marked."""
    episodes = _record_episodes(envs)
    return tuple(
        _mark_frame_stack(spec, [np.array([leaves[index] for leaves in episode]) for episode in episodes])
        if can_be_frame_stack(spec)
        else spec
        for index, spec in enumerate(envs.specs.observations)
    )


def _record_episodes(envs: BatchedEnv) -> list[list[Observation]]:
    episodes: list[list[Observation]] = []
    timesteps = iter_timesteps(envs, step_limit=MAX_EPISODE_STEPS)
    with seed_global_rngs(0), suppress(EnvError):  # Training reports a faulty env.
        for _ in range(EPISODE_COUNT):
            episode = [next(timesteps)]
            while not episode[-1].done and len(episode) <= MAX_EPISODE_STEPS:
                episode.append(next(timesteps))
            episodes.append([timestep.observation for timestep in episode])
    return episodes


def _mark_frame_stack(spec: ObservationSpec, episodes: list[np.ndarray]) -> ObservationSpec:
    """Each episode is [steps, *spec.shape]."""
    is_shifted = all(np.array_equal(stacks[:-1, 1:], stacks[1:, :-1]) for stacks in episodes)
    has_changed = any((stacks != stacks[0]).any() for stacks in episodes)
    pads_with_zeros = not any(stacks[0, :-1].any() for stacks in episodes)
    repeats_first_frame = all((stacks[0] == stacks[0, -1]).all() for stacks in episodes)
    # If the first frames are blank, both paddings hold, and a later episode could contradict either.
    if not (is_shifted and has_changed and pads_with_zeros != repeats_first_frame):
        return spec
    has_fixed_scene = _has_fixed_scene([stacks[:, -1] for stacks in episodes])
    return replace(
        spec, is_frame_stack=True, repeats_first_frame=repeats_first_frame, has_fixed_scene=has_fixed_scene
    )


def _has_fixed_scene(episodes: list[np.ndarray]) -> bool:
    """Whether little moves, and whatever is still is the same in all episodes. Each is [steps, ...]."""
    moving_shares = [(old != new).mean() for frames in episodes for old, new in pairwise(frames)]
    return bool(np.quantile(moving_shares, MIN_STILL_SHARE) <= MAX_MOVING_SHARE) and not any(
        ((first == first[0]).all(0) & (second == second[0]).all(0) & (first[0] != second[0])).any()
        for first, second in pairwise(episodes)
    )
