import json
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from helpers.envs import ActionMaskEnv
from helpers.loops import SMALL_CONFIG, SMALL_CONFIG_BY_POLICY
from helpers.runs import train_tiny
from helpers.serving import HYBRID_ACTION_SPACE, NESTED_OBSERVATION_SPACE, SPACE_PAIRS, RandomObservationEnv
from torch import nn

import latentzero
from latentzero import make_model_env
from latentzero.inference.env_sample import deserialize_space, serialize_space

DECODABLE_SPACE = spaces.Dict(
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (), np.float64)]),
    flags=spaces.MultiBinary(3),
    stock=spaces.Box(0, 500, (2,), np.int32),
    grid=spaces.MultiDiscrete([[2, 9], [3, 2]], np.int32, start=[[1, -1], [0, 5]]),
)


class TankEnv(gym.Env):
    """Action 1 adds 100 to the level and pays 50. It terminates above 1,350, and truncates at step 6."""

    observation_space, action_space = spaces.Box(0, 2000, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.step_count = 1000 + 100 * self.np_random.integers(2), 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.level, self.step_count = self.level + 100 * action, self.step_count + 1
        return np.float32([self.level]), 50.0 * action, self.level > 1350, self.step_count == 6, {}


@pytest.fixture(scope="module")
def tank_run(tmp_path_factory):
    config = (
        SMALL_CONFIG
        | SMALL_CONFIG_BY_POLICY["unizero_ppo"]
        | {"warmup_steps": 800, "model.replay_ratio": 0.4}
    )
    out = tmp_path_factory.mktemp("tank")
    return latentzero.train(TankEnv, policy="unizero_ppo", max_env_step=1200, out=out, quiet=True, **config)


def test_transitions_are_in_the_real_units(tank_run):
    env = make_model_env(tank_run)
    assert env.reset(seed=0, options={"observation": [1100]})[0] == [1100]
    for action, level in [(1, 1200), (0, 1200), (1, 1300)]:
        observation, reward, terminated, truncated, _ = env.step(action)
        assert (observation[0], reward) == (pytest.approx(level, abs=15), pytest.approx(50 * action, abs=5))
        assert not (terminated or truncated)
    assert env.step(1)[2]
    with pytest.raises(gym.error.ResetNeeded):
        env.step(1)


@pytest.mark.parametrize(("max_episode_steps", "expected_length"), [(None, 6), (3, 3)])
def test_vector_env_truncates_and_restarts_from_stored_observations(
    tank_run, max_episode_steps, expected_length
):
    envs = make_model_env(
        tank_run.path / "best.safetensors", num_envs=40, max_episode_steps=max_episode_steps
    )
    assert set(envs.reset(seed=0)[0][:, 0]) == {1000, 1100}
    truncations = [envs.step(np.zeros(40, int))[3] for _ in range(expected_length)]
    assert not np.any(truncations[:-1]) and truncations[-1].mean() > 0.9
    observations, rewards, terminated, truncated, _ = envs.step(np.ones(40, int))
    is_start = truncations[-1]
    assert set(observations[is_start, 0]) == {1000, 1100}
    assert not np.any([rewards[is_start], terminated[is_start], truncated[is_start]])


@pytest.mark.parametrize(
    "env_fn",
    [
        partial(gym.make, "CartPole-v1"),
        partial(RandomObservationEnv, DECODABLE_SPACE, HYBRID_ACTION_SPACE),
        partial(RandomObservationEnv, *SPACE_PAIRS["Discrete"]),
        partial(ActionMaskEnv, "observation"),
        partial(ActionMaskEnv, "method"),
    ],
    ids=["CartPole", "nested", "Discrete", "mask-in-observation", "mask-method"],
)
def test_model_env_passes_check_env_in_the_original_spaces(env_fn, policy, tmp_path):
    run, real_env = train_tiny(env_fn, tmp_path, policy), env_fn()
    env, envs = make_model_env(run), make_model_env(run, num_envs=3)
    assert (env.observation_space, env.action_space) == (real_env.observation_space, real_env.action_space)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(infinity|spec|symmetric)")  # About the real env's spaces.
        check_env(env)
    envs.reset(seed=0)
    for _ in range(30):
        observations, *_, infos = envs.step(envs.action_space.sample())
        assert envs.observation_space.contains(observations)
        if isinstance(real_env, ActionMaskEnv):
            assert infos["action_mask"].shape == (3, 5) and infos["action_mask"].any(1).all()
        if isinstance(observations, dict) and "action_mask" in observations:
            np.testing.assert_array_equal(observations["action_mask"], infos["action_mask"])


def test_invalid_arguments_raise(tank_run, tmp_path):
    envs = make_model_env(tank_run, num_envs=2)
    with pytest.raises(gym.error.ResetNeeded):
        envs.step([0, 0])
    with pytest.raises(ValueError, match=r"expected observation .* got \['state'\]"):
        envs.reset(options={"state": 0})
    with pytest.raises(ValueError, match="expected one observation or 2, got 3"):
        envs.reset(options={"observation": np.zeros((3, 1))})
    envs.reset()
    with pytest.raises(ValueError, match="batch size 1, expected num_envs"):
        envs.step([0])
    with pytest.raises(ValueError, match="num_envs: expected a positive integer, got 0"):
        make_model_env(tank_run, num_envs=0)
    with pytest.raises(latentzero.LatentZeroError, match=r"env_sample\.safetensors, which is missing"):
        make_model_env((tank_run.path / "agent.safetensors").copy_into(tmp_path))


@pytest.mark.parametrize(
    ("observation_space", "encoder", "message"),
    [
        (NESTED_OBSERVATION_SPACE, None, "image"),
        (spaces.Box(0, 1, (3,)), nn.Linear(3, 4), "has a custom encoder"),
    ],
)
def test_encoder_that_cannot_decode_is_refused(observation_space, encoder, message, tmp_path):
    run = train_tiny(
        partial(RandomObservationEnv, observation_space, spaces.Discrete(2)), tmp_path, encoder=encoder
    )
    with pytest.raises(latentzero.LatentZeroError, match=f"decodes latents.*{message}"):
        make_model_env(run)


def test_spaces_survive_json():
    space = spaces.Tuple(
        [DECODABLE_SPACE, SPACE_PAIRS["Box"][1], spaces.Box(0, 1, (0, 2)), spaces.MultiBinary([2, 3])]
    )
    assert deserialize_space(json.loads(json.dumps(serialize_space(space)))) == space
