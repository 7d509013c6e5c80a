"""`make_model_env`: the learned model as a Gymnasium env, in the original spaces and units."""

import os
from pathlib import Path
from typing import Any, NamedTuple, overload

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from latentzero.core.errors import SettingError
from latentzero.core.hardware import limit_torch_threads
from latentzero.core.pytree import tree_index
from latentzero.core.space_leaves import get_leaf
from latentzero.core.specs import MASK_KEY, Observation
from latentzero.inference.agent import Agent
from latentzero.inference.agent_file import load
from latentzero.inference.batch_parsing import parse_single_or_batch
from latentzero.inference.env_sample import EnvSample, load_env_sample
from latentzero.inference.observation_builder import build_observations

RESET_OPTIONS = ("observation", MASK_KEY)
RunPath = str | os.PathLike[str]


@overload
def make_model_env(run: RunPath, *, max_episode_steps: int | None = None) -> ModelEnv: ...
@overload
def make_model_env(
    run: RunPath, *, num_envs: int, max_episode_steps: int | None = None
) -> ModelVectorEnv: ...
def make_model_env(
    run: RunPath, *, num_envs: int | None = None, max_episode_steps: int | None = None
) -> ModelEnv | ModelVectorEnv:
    """Return a run's world model as a Gymnasium env. The real env is not needed.

    Args:
        run: A run directory, or an agent file inside one.
        num_envs: If given, return a vector env that steps this many episodes as one batch.
        max_episode_steps: Episodes are truncated at this length. Default: the real env's time limit, or
            the run's `eval_step_limit` if it has none.
    """
    for name, value in {"num_envs": num_envs, "max_episode_steps": max_episode_steps}.items():
        if value is not None and not (isinstance(value, (int, np.integer)) and value > 0):
            raise SettingError(f"{name}: expected a positive integer, got {value!r}")
    if not isinstance(run, (str, os.PathLike)):
        raise SettingError(f"run: expected a run directory or an agent file, got {type(run).__name__}")
    path = Path(run).expanduser()
    agent = _load_decodable_agent(path)
    sample = load_env_sample(path if path.is_dir() else path.parent)
    time_limit = max_episode_steps or sample.max_episode_steps or agent.config.eval_step_limit
    envs = ModelVectorEnv(agent, sample, int(num_envs or 1), time_limit)
    return envs if num_envs else ModelEnv(envs)


def _load_decodable_agent(path: Path) -> Agent:
    message = (
        "the model env decodes latents, so it needs vector or categorical observations and no custom encoder"
    )
    try:
        agent = load(path, simulations=0)
    except SettingError as error:
        if not str(error).startswith("encoder:"):
            raise
        raise SettingError(f"{message}. {path} has a custom encoder.") from None
    if agent.specs.is_game:
        raise SettingError(f"the model env is a Gymnasium env, which has one player. {path} has two.")
    if not agent.model.encoder.can_decode:
        raise SettingError(f"{message}. The encoder of {path} is {agent.model.encoder.describe()}.")
    return agent


class EpisodeStarts(NamedTuple):
    observation: Observation  # [M, *shape] for each leaf
    action_mask: np.ndarray | None  # [M, mask_size]. If None, the model predicts it.


class ModelVectorEnv(VectorEnv):
    """Episodes in the model. As in Gymnasium's own vector envs, the step after an ending is a reset."""

    def __init__(self, agent: Agent, sample: EnvSample, num_envs: int, max_episode_steps: int) -> None:
        self.model, self.specs, self.sample = agent.model, agent.specs, sample
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = (
            sample.observation_space,
            sample.action_space,
        )
        self.observation_space = batch_space(sample.observation_space, num_envs)
        self.action_space = batch_space(sample.action_space, num_envs)
        self._initial_state = agent.initial_state(num_envs)
        self._is_done: np.ndarray | None = None  # None before the first reset.

    @torch.inference_mode()
    @limit_torch_threads(1)
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """`options` may hold the first `observation` and its `action_mask`: one for all, or a batch."""
        super().reset(seed=seed)
        starts = self._parse_options(options) if options else self._sample_starts(self.num_envs)
        self._generator = torch.Generator().manual_seed(int(self.np_random.integers(2**63)))
        self._is_done, state = np.zeros(self.num_envs, bool), self._initial_state
        return self._observe(
            starts.observation, state.action, state.episode_step, ~self._is_done, starts.action_mask
        )

    @torch.inference_mode()
    @limit_torch_threads(1)
    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if (is_start := self._is_done) is None:
            raise gym.error.ResetNeeded("call reset() before step()")
        action = torch.from_numpy(self.specs.actions.from_env_actions(actions))
        if len(action) != self.num_envs:
            raise ValueError(f"actions has batch size {len(action)}, expected num_envs ({self.num_envs})")
        leaves, reward, terminated = self._sample_transition(action)
        episode_step, start_mask = self._state.episode_step + 1, None
        if is_start.any():
            first_leaves, start_mask = self._sample_starts(int(is_start.sum()))
            for leaf, first_leaf in zip(leaves, first_leaves, strict=True):
                leaf[is_start] = first_leaf
            episode_step.numpy()[is_start], reward[is_start], terminated[is_start] = 0, 0, False
        observation, info = self._observe(leaves, action, episode_step, is_start, start_mask)
        truncated = episode_step.numpy() >= self.max_episode_steps
        self._is_done = terminated | truncated
        return observation, reward, terminated, truncated, info

    def _sample_transition(self, action: Tensor) -> tuple[Observation, np.ndarray, np.ndarray]:
        """Return the next observation, the expected reward and a sampled termination."""
        model = self.model
        prediction = model.predict_transition(self._state.features, action)
        noise = model.dynamics.sample_noise(1, self.num_envs, self._generator)[0]
        latent = model.dynamics.sample_next_latent(self._state.latent, prediction, noise)
        logits = model.predict_reward_termination(prediction, self._state.latent, latent)
        terminated = self.np_random.random(self.num_envs) < logits.termination_logit.sigmoid().numpy()
        reward_logits = logits.select_reward_logits(torch.from_numpy(terminated))
        reward = model.bins.decode(reward_logits).double() * model.reward_normalizer.scale
        # The model continues from the observation that the caller sees, rounded and inside its space.
        observation = self._build_observations(tuple(leaf.numpy() for leaf in model.encoder.decode(latent)))
        return self.specs.parse_observations(observation), reward.numpy(), terminated

    def _observe(
        self,
        leaves: Observation,
        action: Tensor,
        episode_step: Tensor,
        is_start: np.ndarray,
        start_mask: np.ndarray | None,
    ) -> tuple[Any, dict[str, Any]]:
        """Add a step to the model's context, and return its observation and info."""
        latent = self.model.encoder(tuple(map(torch.from_numpy, leaves)))
        self._state = self.model.step(self._initial_state.kv_cache, latent, action, episode_step)
        if (predicted_mask := self.model.predict_action_mask(self._state.features)) is None:
            return self._build_observations(leaves), {}
        action_mask = predicted_mask.numpy().astype(np.int8)
        if start_mask is not None:
            action_mask[is_start] = start_mask
        info = {MASK_KEY: action_mask, f"_{MASK_KEY}": np.ones(self.num_envs, bool)}
        return self._build_observations(leaves, action_mask), info

    def _build_observations(self, leaves: Observation, action_mask: np.ndarray | None = None) -> Any:
        return build_observations(self.single_observation_space, self.specs, leaves, action_mask)

    def _sample_starts(self, count: int) -> EpisodeStarts:
        starts = EpisodeStarts(self.sample.observation, self.sample.action_mask)
        return tree_index(starts, self.np_random.integers(len(starts.observation[0]), size=count))

    def _parse_options(self, options: dict[str, Any]) -> EpisodeStarts:
        if "observation" not in options or options.keys() - RESET_OPTIONS:
            raise SettingError(
                f"options: expected observation and optionally {MASK_KEY}, got {list(options)}"
            )
        batch = parse_single_or_batch(self.specs, options["observation"], options.get(MASK_KEY))
        if batch.is_batch and (batch_size := len(batch.observation[0])) != self.num_envs:
            raise SettingError(f"options: expected one observation or {self.num_envs}, got {batch_size}")
        indices = np.arange(self.num_envs) * batch.is_batch
        return tree_index(EpisodeStarts(batch.observation, batch.action_mask), indices)


class ModelEnv(gym.Env):
    """A `ModelVectorEnv` of one episode, without the batch dimension and the automatic reset."""

    def __init__(self, envs: ModelVectorEnv) -> None:
        self.envs, self._needs_reset = envs, True
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """`options` may hold the first `observation` and its `action_mask`."""
        super().reset(seed=seed)
        self.envs.np_random = self.np_random
        result = self._remove_batch_dimension(*self.envs.reset(options=options))
        self._needs_reset = False
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._needs_reset:
            raise gym.error.ResetNeeded("call reset() before step(), and after each episode")
        spec = self.envs.specs.actions
        actions = spec.nest(np.asarray(get_leaf(action, leaf.path))[None] for leaf in spec.leaves)
        observations, rewards, terminated, truncated, infos = self.envs.step(actions)
        observation, info = self._remove_batch_dimension(observations, infos)
        self._needs_reset = bool(terminated[0] or truncated[0])
        return observation, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def _remove_batch_dimension(self, observations: Any, infos: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        info = {MASK_KEY: infos[MASK_KEY][0]} if MASK_KEY in infos else {}
        return _get_first_element(self.observation_space, observations), info


def _get_first_element(space: gym.Space, batch: Any) -> Any:
    """For a Box of shape (), Gymnasium's `iterate` gives a NumPy scalar, about which `check_env` warns."""
    match space:
        case gym.spaces.Dict():
            return {key: _get_first_element(child, batch[key]) for key, child in space.spaces.items()}
        case gym.spaces.Tuple():
            return tuple(map(_get_first_element, space.spaces, batch, strict=True))
        case gym.spaces.Box():
            return batch[0, ...]
        case gym.spaces.Discrete():
            return int(batch[0])
    return batch[0]
