"""Envs that keep state outside the episode: running statistics, a global simulator or an exclusive device."""

import itertools
import random
import threading
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from helpers.envs import RandomWalkEnv
from helpers.runs import make_tiny_config

from latentzero.config import parsing, presets
from latentzero.core.errors import EnvError, SettingError
from latentzero.envs import probe, profiling
from latentzero.envs.factory import EnvFactory
from latentzero.envs.instances import open_eval_envs, open_training_envs
from latentzero.envs.profiling import profile_env
from latentzero.envs.shared_rngs import SharedRngs
from latentzero.training.loop import TrainingLoop


class UnseededEnv(RandomWalkEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class OwnGeneratorEnv(UnseededEnv):
    def __init__(self):
        super().__init__()
        self.np_random = np.random.default_rng(0)


class GlobalGeneratorEnv(RandomWalkEnv):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def get_observation(self):
        return super().get_observation() + np.float32(np.random.normal())


class CurriculumEnv(RandomWalkEnv):
    def reset(self, **kwargs):
        self.bonus += 0.01
        return super().reset(**kwargs)


class DatasetEnv(RandomWalkEnv):
    def reset(self, **kwargs):
        self.bonus = (self.bonus + 1) % 37
        return super().reset(**kwargs)


class MovingAverageWrapper(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.var = np.zeros(2), np.ones(2)

    def observation(self, observation):
        self.mean += 0.01 * (observation - self.mean)
        self.var += 0.01 * ((observation - self.mean) ** 2 - self.var)
        return (observation - self.mean) / np.sqrt(self.var)


def make_closure_normalizer(wrapper_class):
    """Standardize by running statistics that no attribute reveals."""
    values = []

    def normalize(value):
        values.append(value)
        return (value - np.mean(values, axis=0)) / (np.std(values, axis=0) + 1e-8)

    arguments = [None] if wrapper_class is wrappers.TransformObservation else []
    return wrapper_class(RandomWalkEnv(bonus=3), normalize, *arguments)


class RewardScalingWrapper(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.statistics = RunningMeanStd()

    def reward(self, reward):
        self.statistics.update(np.array([reward]))
        return reward / np.sqrt(self.statistics.var)


@pytest.mark.parametrize(
    ("env_fn", "expected_name"),
    [
        (lambda: gym.Wrapper(wrappers.NormalizeObservation(RandomWalkEnv())), "NormalizeObservation"),
        (lambda: wrappers.NormalizeReward(UnseededEnv()), "NormalizeReward"),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([RandomWalkEnv] * 2)), "NormalizeObs"),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([RandomWalkEnv] * 2)), "NormalizeReward"),
        (lambda: SyncVectorEnv([lambda: wrappers.NormalizeReward(RandomWalkEnv())] * 2), "NormalizeReward"),
        (
            lambda: AsyncVectorEnv([lambda: wrappers.NormalizeReward(gym.make("CartPole-v1"))]),
            "NormalizeReward",
        ),
        (lambda: MovingAverageWrapper(RandomWalkEnv()), "MovingAverageWrapper.mean"),
        (lambda: MovingAverageWrapper(UnseededEnv()), "MovingAverageWrapper.mean"),
        (lambda: RewardScalingWrapper(UnseededEnv()), "RewardScalingWrapper.statistics.var"),
        (partial(make_closure_normalizer, wrappers.TransformReward), "rewards of TransformReward"),
        (partial(make_closure_normalizer, wrappers.TransformObservation), "observations of TransformObs"),
    ],
)
def test_running_normalization_is_refused_by_name(env_fn, expected_name):
    with pytest.raises(SettingError, match=f"{expected_name}.*Remove the normalization"):
        profile_env(EnvFactory(env_fn, {}), 2)


def make_frozen_normalizer():
    env = wrappers.NormalizeObservation(RandomWalkEnv())
    env.update_running_mean = False
    return env


class DriftingEnv(RandomWalkEnv):
    """Adds a function of the instance's total step count to observations and rewards."""

    def __init__(self, get_offset):
        super().__init__()
        self.get_offset, self.step_count = get_offset, 0

    def step(self, action):
        self.step_count += 1
        observation, reward, *rest = super().step(action)
        offset = float(self.get_offset(self.step_count))
        return observation + offset, reward + offset, *rest


OFFSET_FUNCTIONS = {
    "counter": float,
    "standardized series": np.random.default_rng(0).normal(size=1000).item,
    "saturating curriculum": lambda count: min(count / 100, 1),
    "exploration bonus": lambda count: count**-0.5,
    "warm-up": lambda count: 20 * (1 - 0.99**count),
}


class StandardizedEnv(DriftingEnv):
    """Its observations alternate between -1 and 1, apart from the offset."""

    def get_observation(self):
        return np.full(2, (-1) ** self.episode_step, np.float32)

    def step(self, action):
        return *super().step(action)[:2], False, self.episode_step == 7, {}


class LoggingWrapper(MovingAverageWrapper):
    def observation(self, observation):
        super().observation(observation)
        return observation


class EpisodeNormalizer(MovingAverageWrapper):
    def reset(self, **kwargs):
        self.mean, self.var = np.zeros(2), np.ones(2)
        return super().reset(**kwargs)


class NoiseCurriculumWrapper(gym.ObservationWrapper):
    noise_mean = noise_std = 0.0

    def reset(self, **kwargs):
        self.noise_mean, self.noise_std = self.noise_mean + 0.01, self.noise_std + 0.01
        return super().reset(**kwargs)

    def observation(self, observation):
        return observation + self.np_random.normal(self.noise_mean, self.noise_std)


class SharedSpaceEnv(RandomWalkEnv):
    noise_space = gym.spaces.Dict(noise=gym.spaces.Box(-1, 1, (2,)))

    def reset(self, *, seed=None, options=None):
        self.noise_space.seed(seed)
        return super().reset(seed=seed)

    def get_observation(self):
        return super().get_observation() + self.noise_space.sample()["noise"]


MODULE_RNG = random.Random()


class SharedGeneratorEnv(RandomWalkEnv):
    def reset(self, *, seed=None, options=None):
        SharedGeneratorEnv.rng = np.random.default_rng(seed)
        MODULE_RNG.seed(seed)
        return super().reset(seed=seed)

    def get_observation(self):
        return super().get_observation() + self.rng.normal() + MODULE_RNG.random()


@pytest.mark.parametrize(
    "env_fn",
    [
        *(UnseededEnv, OwnGeneratorEnv, GlobalGeneratorEnv, SharedSpaceEnv, SharedGeneratorEnv),
        *(CurriculumEnv, DatasetEnv, make_frozen_normalizer),
        *(pytest.param(partial(DriftingEnv, one), id=name) for name, one in OFFSET_FUNCTIONS.items()),
        partial(StandardizedEnv, lambda count: -9999 * (count == 50)),
        partial(StandardizedEnv, lambda count: max(1 - count / 100, 0)),
        lambda: LoggingWrapper(UnseededEnv()),
        lambda: EpisodeNormalizer(UnseededEnv()),
        lambda: NoiseCurriculumWrapper(RandomWalkEnv()),
        lambda: SyncVectorEnv([SharedSpaceEnv] * 2),
        lambda: SyncVectorEnv([GlobalGeneratorEnv] * 2),
    ],
)
def test_other_state_between_episodes_is_accepted(env_fn):
    profile = profile_env(EnvFactory(env_fn, {}), 2)
    assert profile.instance_conflict is None
    assert profile.is_repeatable == (env_fn is make_frozen_normalizer)


@pytest.mark.parametrize("failing_step", [0, 150, 250, 500])
def test_exception_that_does_not_repeat_is_raised(failing_step, monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT_SECONDS", 60)
    step_counter = itertools.count()
    env_fn = partial(DriftingEnv, lambda _: 0 / (next(step_counter) - failing_step))
    with pytest.raises(EnvError, match="ZeroDivisionError"):
        profile_env(EnvFactory(env_fn, {}), 2)


def test_curriculum_that_all_instances_share_is_accepted():
    bonus = 0

    class SharedCurriculumEnv(RandomWalkEnv):
        def reset(self, **kwargs):
            self.bonus = bonus
            return super().reset(**kwargs)

    factory = EnvFactory(SharedCurriculumEnv, {})
    behavior = profile_env(factory, 2).fingerprint["behavior"]
    bonus = 1
    assert profiling.describe_interference(factory, behavior, SharedRngs([]), num_workers=0) is None


def test_dataset_that_the_probe_exhausts_is_accepted():
    profile = profile_env(EnvFactory(partial(DriftingEnv, np.zeros(10).item), {}), 2)
    assert profile.instance_conflict is None


class GlobalSimulatorEnv(gym.Wrapper):
    simulator = RandomWalkEnv()

    def __init__(self):
        super().__init__(RandomWalkEnv())
        self.reset, self.step = self.simulator.reset, self.simulator.step


class ExclusiveEnv(RandomWalkEnv):
    lock = threading.Lock()
    should_wait = False

    def __init__(self, bonus=0.0):
        super().__init__(bonus)
        self.is_open = self.lock.acquire(blocking=self.should_wait)
        if not self.is_open:
            raise OSError("the device is busy")

    def close(self):
        if self.is_open:
            self.is_open = False
            self.lock.release()


class WaitingEnv(ExclusiveEnv):
    should_wait = True


def open_envs(env_fn, policy="unizero_ppo", eval_env_fn=None, **overrides):
    factory, eval_factory = EnvFactory(env_fn, {}), eval_env_fn and EnvFactory(eval_env_fn, {})
    user_config = parsing.validate_config({"env": "probe"} | make_tiny_config(policy, **overrides))
    config = presets.apply_defaults(user_config, factory.specs)
    return config, open_training_envs(
        factory, profile_env(factory, config.n_envs), config, 3, 1, eval_factory
    )


def train_with_interruptions(env_fn, policy, eval_env_fn=None):
    """Return the weights, and the rewards of one evaluation step after each iteration."""
    config, env_context = open_envs(env_fn, policy, eval_env_fn, n_envs=1)
    with env_context as (train_envs, eval_envs):
        loop, rewards = TrainingLoop(config, train_envs, torch.device("cpu")), []
        loop.collector.reset_envs()
        for seed in range(3):
            loop.run_iteration()
            eval_envs.reset([0], [seed])
            rewards.append(eval_envs.step([0], np.array([[1]]))[0].reward)
    return torch.nn.utils.parameters_to_vector(loop.learner.model.parameters()).tolist(), rewards


@pytest.mark.parametrize("env_fn", [GlobalSimulatorEnv, ExclusiveEnv, WaitingEnv])
def test_single_instance_gives_the_results_of_independent_instances(env_fn, policy, monkeypatch):
    monkeypatch.setattr(profiling, "OPEN_TIMEOUT_SECONDS", 0.2 if env_fn is WaitingEnv else 5)
    assert train_with_interruptions(env_fn, policy) == train_with_interruptions(RandomWalkEnv, policy)
    with closing(open_eval_envs(EnvFactory(env_fn, {}), 4, 20, 1)) as envs:
        assert envs.num_envs == 1
    assert not ExclusiveEnv.lock.locked()


def test_separate_evaluation_env_takes_turns_on_an_exclusive_device(policy):
    actual = train_with_interruptions(ExclusiveEnv, policy, partial(ExclusiveEnv, bonus=100))
    assert actual == train_with_interruptions(RandomWalkEnv, policy, partial(RandomWalkEnv, bonus=100))
    assert min(actual[1]) > 90


@pytest.mark.parametrize(
    ("env_fn", "expected_reason"),
    [
        (GlobalSimulatorEnv, "share state"),
        (partial(SyncVectorEnv, [GlobalSimulatorEnv] * 2), "share state"),
        (ExclusiveEnv, "the device is busy"),
    ],
)
def test_several_conflicting_instances_are_refused(env_fn, expected_reason):
    with pytest.raises(SettingError, match=f"{expected_reason}.*n_envs=1"), open_envs(env_fn)[1]:
        pass
    assert not ExclusiveEnv.lock.locked()


def test_workers_isolate_a_global_simulator():
    with open_envs(GlobalSimulatorEnv, workers=2)[1] as (train_envs, eval_envs):
        assert (train_envs.num_envs, eval_envs.num_envs) == (2, 1)


def test_hardware_gets_a_short_probe_and_is_never_opened_twice():
    calls = []

    class HardwareEnv(UnseededEnv):
        def __init__(self):
            super().__init__()
            calls.append("open")

        def step(self, action):
            calls.append("step")
            return super().step(action)

        def close(self):
            calls.append("close")

    with open_envs(HardwareEnv, n_envs=1)[1] as (_, eval_envs):
        eval_envs.reset([0], [0])
    assert calls.count("step") < 24
    assert [call for call in calls if call != "step"] == ["open", "close"] * calls.count("open")
