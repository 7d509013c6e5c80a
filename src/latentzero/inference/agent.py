"""A trained agent: one object that acts for the evaluator and in the user's own loop."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from latentzero.config.schema import Config
from latentzero.core.errors import SettingError
from latentzero.core.hardware import limit_torch_threads
from latentzero.core.specs import MASK_KEY, EnvSpecs
from latentzero.core.step_batch import ObservationBatch, split_images
from latentzero.data.rollout import collate_observations
from latentzero.envs.timestep import TimeStep
from latentzero.inference.action_noise import NOISE_PERIOD, SEED_STRIDE, compute_uniform_noise
from latentzero.inference.agent_state import AgentState, EpisodeBuffers, PredictState
from latentzero.inference.batch_parsing import parse_single, parse_single_or_batch
from latentzero.model.distributions import Categorical
from latentzero.model.world_model import LatentState, WorldModel

MAX_SIMULATIONS = 4096
ActionRule = Literal["greedy", "sample"]
MASK_LOCATIONS = {
    "info": f'info["{MASK_KEY}"]',
    "observation": f'observation["{MASK_KEY}"]',
    "method": "env.action_masks()",
}


class Agent:
    def __init__(
        self,
        model: WorldModel,
        specs: EnvSpecs,
        config: Config,
        simulations: int | None = None,
        action_rule: ActionRule = "greedy",
    ) -> None:
        """With `simulations` above 0 it plans each action. None means as it was evaluated in training."""
        self.model, self.specs, self.config, self.action_rule = model, specs, config, action_rule
        self.simulations = config.evaluation_simulations if simulations is None else simulations
        if type(self.simulations) is not int or not 0 <= self.simulations <= MAX_SIMULATIONS:
            raise SettingError(
                f"simulations: expected an integer from 0 to {MAX_SIMULATIONS}, got {simulations!r}"
            )
        self.planner = None
        if self.simulations:
            from latentzero.search.planner import Planner  # Loads Numba.

            self.planner = Planner(
                model, config.search, config.gamma, self.simulations, config.search.outcomes
            )
        self._episode = EpisodeBuffers(self.initial_state(1))
        self.reset(seed=0)

    @property
    def action_rule(self) -> ActionRule:
        """Whether the agent selects the most likely action ("greedy") or samples one ("sample")."""
        return self._action_rule

    @action_rule.setter
    def action_rule(self, rule: ActionRule) -> None:
        if rule not in get_args(ActionRule):
            raise SettingError(f'action_rule: expected "greedy" or "sample", got {rule!r}')
        self._action_rule = rule

    def reset(self, seed: int | None = None) -> None:
        """Clear the context of `act`. Call it at the start of each episode.

        Args:
            seed: Determines the sampled actions of the episodes that `act` and `predict` start from now on.
                Without it, the sequence of the previous seed continues. A new agent has the seed 0.
        """
        if seed is not None:
            if not isinstance(seed, (int, np.integer)):
                raise SettingError(f"seed: expected an integer, got {seed!r}")
            self._next_seed = int(seed)
        self._is_episode_start = True
        self._last_predict_state: PredictState | None = None

    def act(self, obs: Any, action_mask: Any = None, previous_action: Any = None) -> Any:
        """The action for `obs` under `action_rule`, ready for `env.step`. Both enter the agent's context.

        Args:
            action_mask: The legal actions. Required if the training env gave masks outside the observation.
            previous_action: The action that led to `obs`, if it may differ from the one that `act` returned.
        """
        batch, episode = parse_single(self.specs, obs, action_mask), self._episode
        self._check_action_mask(batch.action_mask)
        # These operations are too small to share, and on a busy machine threads wait for each other.
        with torch.inference_mode(), limit_torch_threads(1):
            if self._is_episode_start:
                episode.start_episode(*self._draw_seeds(1))
                self._is_episode_start = False
            elif previous_action is not None:
                episode.state.action.copy_(self._parse_previous_action(previous_action, is_batch=False))
            if self.planner or self.model.encoder.has_custom_module:  # They may branch on tensor values.
                episode.run_step(self.step, batch)
            else:
                episode.replay_step(self.step, batch, variant=self._action_rule)
        return self.specs.actions.to_env_action(episode.state.action.cpu().numpy()[0])

    @torch.inference_mode()
    def predict(
        self,
        observation: Any,
        state: PredictState | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
        previous_action: Any = None,
    ) -> tuple[Any, PredictState]:
        """Stable-Baselines3's interface: the action and the next `state`, for one episode or a batch.

        Args:
            observation: One observation, or a batch as a vector env gives it.
            state: From the previous call. It is not modified. None starts new episodes.
            episode_start: A flag for each episode, set where `observation` is the first of a new one.
            deterministic: True follows `action_rule`, as evaluation does. False always samples.
            action_masks: The legal actions, as for `act`. For a batch, one mask per episode.
            previous_action: The actions that led to `observation`, if they may differ from those returned.
        """
        batch = parse_single_or_batch(self.specs, observation, action_masks)
        batch_size = len(batch.observation[0])
        with limit_torch_threads(1) if self.planner or batch_size == 1 else nullcontext():
            agent_state = self._continue_episodes(state, episode_start, batch_size)
            if previous_action is not None:
                action = self._parse_previous_action(previous_action, batch.is_batch)
                _check_batch_size("previous_action", len(action), batch_size)
                agent_state = agent_state._replace(action=action.to(agent_state.action))
            leaves, action_mask = batch.to_tensors(agent_state.kv_cache.device)
            agent_state, latent_state = self.step(agent_state, leaves, action_mask, not deterministic)
        self._last_predict_state = PredictState(
            agent_state, latent_state.features, action_mask, batch.is_batch
        )
        actions = agent_state.action.cpu().numpy()
        return self.specs.actions.to_env_action(
            actions if batch.is_batch else actions[0]
        ), self._last_predict_state

    @torch.inference_mode()
    def get_value(self, state: PredictState) -> np.ndarray:
        """The expected discounted return, in the env's units, in the `state` that `predict` returned."""
        return _to_numpy(self.model.value(state.features) * self.model.reward_normalizer.scale, state)

    @torch.inference_mode()
    def get_action_probabilities(self, state: PredictState) -> np.ndarray:
        """The policy's probability of each discrete value, in a flat action mask's order, before search."""
        if not self.specs.actions.has_discrete:
            raise SettingError(
                f"probabilities: expected discrete actions, got {self.specs.actions.describe()}"
            )
        policy = self.model.policy(state.features, state.action_mask)
        return _to_numpy(self.model.action_adapter.get_probabilities(policy), state)

    def initial_state(self, batch_size: int, seeds: Sequence[int] | None = None) -> AgentState:
        """`seeds` determines the sampled actions of each episode. Default: 0, 1, 2 and so on."""
        kv_cache, adapter = self.model.make_empty_cache(batch_size), self.model.action_adapter
        action = kv_cache.new_zeros(batch_size, adapter.action_dim, dtype=adapter.dtype)
        spec = self.model.encoder.frame_cache_spec
        frame_history = kv_cache.new_zeros(batch_size, spec.history_length, *spec.shape) if spec else None
        step = kv_cache.new_zeros(batch_size, dtype=torch.long)
        noise_seed = step.new_tensor(range(batch_size) if seeds is None else seeds) % NOISE_PERIOD
        return AgentState(kv_cache, action, step, frame_history, step.clone(), noise_seed)

    @torch.no_grad()
    def step_timesteps(self, state: AgentState, timesteps: list[TimeStep]) -> tuple[AgentState, LatentState]:
        """One step in a batch of episodes: the next state, which holds the actions, and the model's state."""
        return self.step(state, *collate_observations(timesteps, state.kv_cache.device))

    def step(
        self,
        state: AgentState,
        observation: ObservationBatch,
        action_mask: Tensor | None,
        force_sampling: bool = False,
    ) -> tuple[AgentState, LatentState]:
        """`step_timesteps`, on tensors. It writes to `state.kv_cache`."""
        self._check_action_mask(action_mask)
        model = self.model
        if state.frame_history is not None:
            images, other_leaves = split_images(self.specs.observations, observation)
            encoded_frame = model.encoder.encode_frame(*images).unsqueeze(1)
            observation = (torch.cat([state.frame_history[:, 1:], encoded_frame], 1), *other_leaves)
            state = state._replace(frame_history=observation[0])
        latent_state = model.step(
            state.kv_cache, model.encoder(observation), state.action, state.episode_step
        )
        uniform = None
        if force_sampling or self._action_rule == "sample":
            uniform = compute_uniform_noise(
                state.noise_seed, state.noise_counter, model.action_adapter.noise_dim
            )
            state = state._replace(noise_counter=(state.noise_counter + 1) % NOISE_PERIOD)
        action = self._select_action(latent_state, action_mask, uniform)
        return state._replace(action=action, episode_step=state.episode_step + 1), latent_state

    def _select_action(
        self, state: LatentState, action_mask: Tensor | None, uniform: Tensor | None
    ) -> Tensor:
        """Sample with the variates `uniform`. Without them, select the greedy action."""
        if not self.planner:
            policy = self.model.policy(state.features, action_mask)
            return policy.mode() if uniform is None else policy.sample_from_noise(uniform)
        plan = self.planner.plan(state, action_mask)
        if uniform is None:
            return plan.action
        log_probs = torch.from_numpy(plan.search_output.behavior_probs).to(uniform).log()
        index = Categorical(log_probs).sample_from_noise(uniform[:, 0])
        return plan.candidates.actions[torch.arange(len(index)), index]

    def _check_action_mask(self, action_mask: Any) -> None:
        """An actor that was trained with masks has not learned to avoid illegal actions."""
        if action_mask is None and (source := self.specs.mask_source):
            raise SettingError(
                f"{MASK_KEY}: expected the legal actions, got None. "
                f"This agent was trained with masks from {MASK_LOCATIONS[source]}, and needs one every step."
            )

    def _draw_seeds(self, count: int) -> list[int]:
        seeds = [(self._next_seed + index * SEED_STRIDE) % NOISE_PERIOD for index in range(count + 1)]
        self._next_seed = seeds.pop()
        return seeds

    def _parse_previous_action(self, action: Any, is_batch: bool) -> Tensor:
        spec = self.specs.actions
        try:
            return torch.from_numpy(
                spec.from_env_actions(action) if is_batch else spec.from_env_action(action)[None]
            )
        except ValueError as error:
            raise SettingError(f"previous_action: {error}") from None

    def _continue_episodes(
        self, state: PredictState | None, episode_start: Any, batch_size: int
    ) -> AgentState:
        """Return the state before a step of `predict`, in memory that the step may write to."""
        is_start = np.full(batch_size, state is None) if episode_start is None else np.ravel(episode_start)
        _check_batch_size("episode_start", len(is_start), batch_size)
        if state is None:
            # sb3-contrib's maskable `evaluate_policy` discards the state, but reports that episodes continue.
            state = self._last_predict_state
            if is_start.all() or state is None or len(state.features) != batch_size:
                return self.initial_state(batch_size, self._draw_seeds(batch_size))
        if not isinstance(state, PredictState):
            raise SettingError(f"state: expected None or a state from predict, got {type(state).__name__}")
        _check_batch_size("state", len(state.features), batch_size)
        agent_state = state.agent_state._replace(kv_cache=state.agent_state.kv_cache.clone())
        if is_start.any():
            return agent_state.restart_episodes(state.features.new_tensor(is_start, dtype=torch.bool))
        return agent_state


def _check_batch_size(name: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise SettingError(f"{name}: expected the observation's batch size {expected}, got {actual}")


def _to_numpy(values: Tensor, state: PredictState) -> np.ndarray:
    return values.cpu().numpy()[np.s_[:] if state.is_batch else 0]
