"""Envs that violate the Gymnasium API or reuse their buffers."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers.envs import ActionMaskEnv, ActionValidatingEnv, RandomWalkEnv
from helpers.runs import have_equal_weights, train_tiny

from latentzero.core.errors import EnvError, SettingError


class FaultInjectionEnv(RandomWalkEnv):
    """Passes the result of step 12, which is in the second training iteration, through `inject_fault`."""

    def __init__(self, inject_fault=None):
        super().__init__()
        self.inject_fault, self.step_count = inject_fault, 0

    def step(self, action):
        self.step_count += 1
        result = super().step(action)
        return self.inject_fault(*result) if self.inject_fault and self.step_count == 12 else result


FAULTS_BY_MESSAGE = {
    "observation contains NaN": lambda obs, *rest: (obs * np.nan, *rest),
    r"observation has shape \(1,\), expected \(2,\)": lambda obs, *rest: (obs[:1], *rest),
    "reward is inf": lambda obs, _, *rest: (obs, np.inf, *rest),
    "reward is None": lambda obs, _, *rest: (obs, None, *rest),
    "returned 4 values": lambda *result: (*result[:3], {}),
    "info has an action_mask": lambda *result: (*result[:2], False, False, {"action_mask": [1, 1, 1]}),
    "raised ZeroDivisionError": lambda *_: 1 / 0,
}


@pytest.mark.parametrize("expected_message", FAULTS_BY_MESSAGE)
def test_env_fault_reports_env_step_and_field_and_run_resumes(expected_message, policy, tmp_path):
    overrides = {"max_env_step": 32, "checkpoint_every": 16}
    env_fn = partial(FaultInjectionEnv, FAULTS_BY_MESSAGE[expected_message])
    with pytest.raises(EnvError, match=rf"env 0 at episode step \d .*{expected_message}") as exc_info:
        train_tiny(env_fn, tmp_path / "resumed", policy, **overrides)
    assert isinstance(exc_info.value.__cause__, ZeroDivisionError) == ("raised" in expected_message)
    resumed_run = train_tiny(FaultInjectionEnv, tmp_path / "resumed", policy, **overrides)
    uninterrupted_run = train_tiny(FaultInjectionEnv, tmp_path / "uninterrupted", policy, **overrides)
    assert have_equal_weights(resumed_run, uninterrupted_run)


@pytest.mark.parametrize(
    ("mask_source", "inject_fault", "expected_message"),
    [
        ("info", lambda obs, info: (obs, {"action_mask": [0] * 5}), "no legal action"),
        ("info", lambda obs, info: (obs, {"action_mask": [1] * 4}), "has 4 entries, expected 5"),
        ("info", lambda obs, info: (obs, {}), "info has no action_mask"),
        ("observation", lambda obs, info: ({"age": 1}, {}), "observation has no action_mask"),
    ],
)
def test_invalid_mask_in_nonterminal_state_raises(mask_source, inject_fault, expected_message, tmp_path):
    class InvalidMaskEnv(ActionMaskEnv):
        def sample_observation_and_info(self):
            result = super().sample_observation_and_info()
            return inject_fault(*result) if self.episode_step == 1 else result

    with pytest.raises(EnvError, match=f"at episode step 1 .*{expected_message}"):
        train_tiny(partial(InvalidMaskEnv, mask_source), tmp_path)


class BufferReusingWrapper(gym.Wrapper):
    """Returns the same observation buffer on every call, and overwrites the action in place."""

    def __init__(self, env):
        super().__init__(env)
        self.buffer = np.zeros(2, np.float32)

    def reset(self, **kwargs):
        self.buffer[:], info = self.env.reset(**kwargs)
        return self.buffer, info

    def step(self, action):
        self.buffer[:], *rest = self.env.step(action)
        action[:] = 99
        return self.buffer, *rest


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_reused_buffers_and_mutated_actions_do_not_affect_weights(mode, policy, tmp_path):
    runs = []
    for wrapper in (gym.Wrapper, BufferReusingWrapper):

        def make_single_env(wrapper=wrapper):
            return wrapper(ActionValidatingEnv(gym.spaces.Box(-1, 1, (2,))))

        env_fn = make_single_env
        if mode:
            env_fn = partial(gym.vector.SyncVectorEnv, [make_single_env] * 2, copy=False, autoreset_mode=mode)
        runs.append(train_tiny(env_fn, tmp_path / wrapper.__name__, policy, max_env_step=32))
    assert have_equal_weights(*runs)


class LegacyResetEnv(RandomWalkEnv):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class MissingActionSpaceEnv(RandomWalkEnv):
    action_space = None


SHARED_ENV, SHARED_VECTOR_ENV = RandomWalkEnv(), gym.vector.SyncVectorEnv([RandomWalkEnv])


@pytest.mark.parametrize(
    ("env", "error_type", "expected_message"),
    [
        (LegacyResetEnv, EnvError, r"reset\(\) returned ndarray, expected \(observation, info\)"),
        (MissingActionSpaceEnv, SettingError, "action_space must be a Gymnasium space"),
        (lambda: None, SettingError, "must return a Gymnasium env"),
        (lambda: 1 / 0, EnvError, "ZeroDivisionError"),
        (lambda: SHARED_ENV, SettingError, "a new env on each call"),
        (lambda: SHARED_VECTOR_ENV, SettingError, "a new env on each call"),
        (SHARED_ENV, SettingError, "a function that makes an env, got RandomWalkEnv"),
    ],
)
def test_invalid_env_is_rejected_before_run_directory_is_created(env, error_type, expected_message, tmp_path):
    with pytest.raises(error_type, match=expected_message):
        train_tiny(env, tmp_path / "run", n_envs=1, n_evaluator_episode=1)
    assert not (tmp_path / "run").exists()
