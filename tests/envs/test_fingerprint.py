"""The env fingerprint and the re-simulation of replay tell an edit from an irrelevant change."""

import argparse
import json
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers.envs import ActionMaskEnv, RandomWalkEnv
from helpers.loops import make_tiny_loop

from latentzero.envs.factory import EnvFactory
from latentzero.envs.fingerprint import describe_difference, has_edits
from latentzero.envs.profiling import profile_env

SOURCE = """
import gymnasium as gym
import numpy as np

GOAL_REWARD = 1.0

class Line(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self, speed=1.0, api_key=None, connection=None, mode="easy", seed=None):
        self.speed = speed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.uniform(), 0
        return np.float32([self.position]), {}

    def step(self, action):
        self.position += self.speed * (action - 0.5)
        self.step_count += 1
        reward = GOAL_REWARD * 2 if self.step_count == 50 else -0.1 * action - 0.1
        return np.float32([self.position]), reward, False, self.step_count == 50, {}
"""
NOISE = {"self.np_random.uniform()": "np.random.default_rng().uniform()", "-0.1 * action": "self.position"}
CRASH = {"self.step_count += 1": "self.step_count += 1; assert self.step_count < 20"}


def define_env(replacements=None):
    source = SOURCE
    for old, new in (replacements or {}).items():
        assert old in source
        source = source.replace(old, new)
    exec(source, namespace := {"__name__": "user_env"})
    return namespace["Line"]


def get_fingerprint(env_fn, num_envs=2):
    fingerprint = profile_env(EnvFactory(env_fn, {}), num_envs).fingerprint
    return json.loads(json.dumps(fingerprint, allow_nan=False))


@pytest.mark.parametrize("is_unfinished", [False, True])
@pytest.mark.parametrize(
    ("replacements", "expected_text"),
    [
        ({"-0.1 * action": "-0.2 * action"}, "was -0.2 and is -0.3"),
        ({"action - 0.5": "action - 0.51"}, "the observation at step 1 differs"),
        ({"speed=1.0": "speed=2.0"}, "Line.speed was 1.0 and is 2.0"),
        ({"False, self.step_count == 50": "False, self.step_count == 9"}, "end of the episode at step 9"),
    ],
)
def test_edit_of_behavior_is_described(replacements, expected_text, is_unfinished):
    stored, current = get_fingerprint(define_env()), get_fingerprint(define_env(replacements))
    assert expected_text in describe_difference(stored, current, is_unfinished)


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("noise", [{}, NOISE])
def test_arguments_and_constants_differ_also_where_the_probe_sees_no_effect(noise, num_envs):
    env_class = define_env(noise)
    stored = get_fingerprint(lambda: env_class(1.0), num_envs)
    speed = 1.00001
    for env_fn, expected_text in [
        (partial(env_class, speed=1.0), None),
        (lambda: env_class(speed), "Line.speed was 1.0 and is 1.00001"),
        (partial(env_class, mode="hard"), "Line.mode"),
        (define_env(noise | {"GOAL_REWARD = 1.0": "GOAL_REWARD = 5.0"}), "GOAL_REWARD was 1.0 and is 5.0"),
    ]:
        difference = describe_difference(stored, get_fingerprint(env_fn, num_envs))
        assert expected_text in difference if expected_text else difference is None


def test_code_decides_for_a_finished_run_of_a_nondeterministic_env():
    stored = get_fingerprint(define_env(NOISE))
    current = get_fingerprint(define_env(NOISE | {"GOAL_REWARD * 2": "GOAL_REWARD * 3"}))
    assert "the code of Line.step" in describe_difference(stored, current)


@pytest.mark.parametrize(
    ("stored_value", "current_value", "expected_text"),
    [
        (np.zeros((1000, 2)), np.zeros((2000, 2)), "Line.connection.shape.0 was 1000 and is 2000"),
        ("2020-01-01", "2021-01-01", "Line.connection was"),
        (argparse.Namespace(speed=1), argparse.Namespace(speed=2), "Line.connection.speed was 1 and is 2"),
        (argparse.Namespace(speed=1, total_steps=10), argparse.Namespace(speed=1, total_steps=20), None),
        ({"speed": 1, "max_env_step": 10}, {"speed": 1, "max_env_step": 20}, None),
    ],
)
def test_data_and_used_config_fields_are_compared(stored_value, current_value, expected_text):
    stored, current = (
        get_fingerprint(partial(define_env(), connection=value)) for value in (stored_value, current_value)
    )
    difference = describe_difference(stored, current)
    assert expected_text in difference if expected_text else difference is None


@pytest.mark.parametrize("name", ["use_gui", "showPlot", "print_every", "n_threads"])
def test_incidental_argument_is_no_edit(name):
    env_class = define_env({"connection=None": f"{name}=0"})
    assert not has_edits(*(get_fingerprint(partial(env_class, **{name: value})) for value in (1, 2)))


def test_longer_data_file_is_an_edit(tmp_path):
    env_class = define_env({"self.speed = speed": "self.speed, self.prices = speed, np.load(connection)"})
    fingerprints = []
    for row_count in (100, 200):
        np.save(tmp_path / "prices.npy", np.arange(row_count))
        fingerprints.append(get_fingerprint(partial(env_class, connection=tmp_path / "prices.npy")))
    assert describe_difference(*fingerprints) == "Line.prices.shape.0 was 100 and is 200"


def test_class_without_a_constructor_has_constants():
    replacements = {"def __init__": "speed = 1.0\n\n    def configure"}
    stored = get_fingerprint(define_env(replacements))
    current = get_fingerprint(define_env(replacements | {"GOAL_REWARD = 1.0": "GOAL_REWARD = 5.0"}))
    assert describe_difference(stored, current) == "GOAL_REWARD was 1.0 and is 5.0"


@pytest.mark.parametrize("noise", [{}, NOISE])
def test_comments_and_credentials_are_no_edit(noise):
    comments = {
        "    def step(self, action):\n": '    def step(self, action):\n        """Move."""\n\n        # x\n'
    }
    stored = get_fingerprint(partial(define_env(noise), 1.0, "hunter", "tcp://me:first@sim", seed=1))
    current = get_fingerprint(
        partial(define_env(noise | comments), 1.0, "gather", "tcp://me:other@sim", seed=2)
    )
    assert describe_difference(stored, current) is None
    assert not has_edits(stored, current)
    assert not any(text in json.dumps(stored) for text in ("hunter", "first", "api_key"))


@pytest.mark.parametrize("noise", [{}, NOISE])
def test_fixing_a_crash_is_accepted(noise):
    stored, current = get_fingerprint(define_env(noise | CRASH)), get_fingerprint(define_env(noise))
    assert describe_difference(stored, current, is_unfinished=True) is None


@pytest.mark.parametrize("name", ["seed", "random_state", "rngSeed"])
def test_seed_of_the_envs_own_generator_is_no_edit(name):
    env_class = define_env(
        {
            '"easy", seed=None': f'"easy", {name}=None',
            "self.speed = speed": f"self.speed, self.rng = speed, np.random.default_rng({name})",
            "np_random": "rng",
        }
    )
    stored, current = (get_fingerprint(partial(env_class, **{name: seed})) for seed in (1, 2))
    assert describe_difference(stored, current) is None
    assert list(stored["behavior"]) == ["reward", "done"]


def test_rounding_is_no_edit():
    current = get_fingerprint(define_env({"action - 0.5": "action - 0.5000001"}))
    assert describe_difference(get_fingerprint(define_env()), current) is None


@pytest.mark.parametrize(
    "env_fn", [ActionMaskEnv, partial(gym.make_vec, "CartPole-v1", num_envs=2), "Pendulum-v1"]
)
def test_fingerprint_repeats_and_leaves_global_generators_alone(env_fn):
    stored = get_fingerprint(env_fn)
    random.seed(1)
    np.random.seed(1)
    assert describe_difference(stored, get_fingerprint(env_fn)) is None
    assert len(stored["behavior"]) == 3 and len(stored["behavior"]["reward"]) >= 4
    assert (random.random(), np.random.random()) == (
        random.Random(1).random(),
        np.random.RandomState(1).rand(),
    )


def test_vector_wrapper_is_part_of_the_fingerprint():
    def make_env(scale):
        env = gym.vector.SyncVectorEnv([RandomWalkEnv] * 2)
        return gym.wrappers.vector.TransformReward(env, lambda reward: scale * reward)

    stored, current = (get_fingerprint(partial(make_env, scale)) for scale in (1, 2))
    assert "the reward at step 1" in describe_difference(stored, current)


@pytest.mark.parametrize(
    ("replacements", "expected_text"),
    [
        ({"GOAL_REWARD * 2": "GOAL_REWARD * 3"}, "the reward at step 50 was 2 and is 3"),
        ({"GOAL_REWARD * 2": "2 * GOAL_REWARD"}, None),
        ({"action - 0.5": "action - 0.500001"}, None),
    ],
)
def test_replay_reveals_an_edit_beyond_the_probe(replacements, expected_text, policy):
    stored, current = get_fingerprint(define_env()), get_fingerprint(define_env(replacements))
    assert describe_difference(stored, current) is None and has_edits(stored, current)
    assert current["is_repeatable"]
    loop = make_tiny_loop(define_env(), policy, **{"replay.capacity": 240})
    loop.collector.collect(loop.learner.algorithm.act, 160)
    loop.collector.envs = EnvFactory(define_env(replacements), {}).make_train_envs(2, 0, 1)
    difference = loop.collector.find_replay_difference()
    assert expected_text in difference if expected_text else difference is None
