"""`record`: one episode as an animation of the env, beside the agent's value and policy at each step."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from latentzero.config import secrets
from latentzero.core import hardware
from latentzero.core.errors import SettingError
from latentzero.core.extras import require_extra
from latentzero.core.seeding import derive_evaluation_seeds
from latentzero.data.rollout import collate_observations
from latentzero.envs.factory import EnvLike, get_env_name
from latentzero.envs.sync import SyncEnvs, call_env
from latentzero.inference.agent import Agent
from latentzero.inference.agent_file import load
from latentzero.inference.evaluation import make_env_factory, parse_env_kwargs
from latentzero.inference.video_bars import make_bars
from latentzero.inference.video_types import FrameData

VIDEO_SUFFIXES = (".gif", ".webp", ".png")
MAX_FRAMES = 600  # Longer episodes are subsampled.


def record(
    agent: Agent | str | os.PathLike[str],
    out: str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | str | None = None,
) -> float:
    """Record a video of the first episode that `evaluate` runs. Return the episode return.

    Args:
        agent: An agent, an agent file or a run directory.
        out: Path of a GIF, WebP or animated PNG file.
        env: As for `evaluate`. A function must return an env whose `render_mode` is "rgb_array".
        seed: As for `evaluate`.
        env_kwargs: As for `evaluate`.
    """
    require_extra("video", "A video")
    from latentzero.inference import video_overlay

    path = Path(out).expanduser()
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        raise SettingError(f"video: expected a path ending in one of {', '.join(VIDEO_SUFFIXES)}, got {path}")
    agent = agent if isinstance(agent, Agent) else load(agent)
    if seed is not None and seed < 0:
        raise SettingError(f"seed: expected an integer of at least 0, got {seed}")
    with (
        secrets.redact_errors(parse_env_kwargs(agent, env_kwargs)),
        secrets.redact_errors(agent.config.env_kwargs),
    ):
        factory = make_env_factory(agent, env, env_kwargs)
        if factory.vector_size:
            raise SettingError(
                f"video: expected a single env, got a vector env of size {factory.vector_size}"
            )
        render_env = (
            factory.make() if callable(env) or factory.ale_kwargs else factory.make(render_mode="rgb_array")
        )
        frames: list[FrameData] = []
        stride = 1
        with (
            closing(SyncEnvs([render_env], factory.specs)) as envs,
            hardware.limit_torch_threads(agent.config.threads_per_operation),
        ):
            for frame in _iter_frames(agent, envs, agent.config.seed if seed is None else seed):
                is_final = not frame.bars
                if frame.step % stride == 0 or is_final:
                    frames.append(frame._replace(image=video_overlay.resize_frame(_render_frame(render_env))))
                if len(frames) > MAX_FRAMES and not is_final:
                    frames, stride = frames[::2], 2 * stride
    title = get_env_name(env) if env else agent.config.eval_env or agent.config.env
    path.parent.mkdir(parents=True, exist_ok=True)
    video_overlay.save_animation(frames, title, render_env.metadata.get("render_fps") or 15, path)
    return frames[-1].episode_return


def _render_frame(env: gym.Env) -> np.ndarray:
    image = call_env("the env's render()", env.render)
    if not isinstance(image, np.ndarray) or image.ndim != 3 or image.shape[2] != 3:
        actual = f"shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise SettingError(
            f"video: expected render() to return an array of shape (height, width, 3), got {actual}. "
            'The env needs render_mode "rgb_array".'
        )
    return image


@torch.no_grad()
def _iter_frames(agent: Agent, envs: SyncEnvs, seed: int) -> Iterator[FrameData]:
    """Yield each frame before stepping the env, so the caller can render it. The last one has no bars."""
    seeds = derive_evaluation_seeds(seed, 1)
    timesteps, agent_state, episode_return = envs.reset([0], seeds), agent.initial_state(1, seeds), 0.0
    for step in range(agent.config.eval_step_limit):
        observation, action_mask = collate_observations(timesteps, agent_state.kv_cache.device)
        agent_state, state = agent.step(agent_state, observation, action_mask)
        value = float(agent.model.value(state.features) * agent.model.reward_normalizer.scale)
        bars = make_bars(agent, state, action_mask, agent_state.action[0].cpu().numpy())
        yield FrameData(step, episode_return, value, bars)
        timesteps = envs.step([0], agent_state.action.cpu().numpy())
        episode_return += timesteps[0].raw_reward
        if timesteps[0].done:
            break
    yield FrameData(step + 1, episode_return, None, {})
