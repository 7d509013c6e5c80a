"""A frame stack is recognized from its observations, and replay rebuilds it from single frames."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from helpers.bouncing_ball_env import BouncingBallEnv
from helpers.loops import make_tiny_loop
from helpers.runs import make_tiny_config

import latentzero
from latentzero.envs.factory import EnvFactory


class NoiseEnv(gym.Env):
    """Independent random images, which are functions of the episode's seed."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.draw_image(), {}

    def step(self, action):
        self.step_count += 1
        return self.draw_image(), 0.0, self.step_count == 5, False, {}

    def draw_image(self):
        return self.np_random.integers(1, 256, self.observation_space.shape, np.uint8)


def make_stacked_env(shape=(8, 8), padding_type="reset"):
    return wrappers.FrameStackObservation(NoiseEnv(shape), 3, padding_type=padding_type)


def make_gray_stack(name):
    env = gym.make(f"examples.pixel_tasks:Pixel{name}-v0")
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)


def get_spec(env):
    return EnvFactory(env, {}).specs.observations[0]


@pytest.mark.parametrize("padding_type", ["reset", "zero"])
@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3), (3, 8, 8)])
def test_replay_stores_single_frames_and_returns_the_original_stacks(shape, padding_type):
    loop = make_tiny_loop(partial(make_stacked_env, shape, padding_type), n_envs=1, rollout_steps=16)
    rollout, _ = loop.collector.collect(loop.learner.algorithm.act, 16)
    assert loop.replay.storage.observation[0].shape[1:] == shape
    positions = np.arange(loop.replay.write_counts[0])
    (stacks,) = loop.replay.read_observations(np.array(0), positions)
    is_step = loop.replay.storage.episode_step[positions] > 0
    assert np.array_equal(stacks[is_step], rollout.next_steps.observation[0][0])


@pytest.mark.parametrize(
    "env",
    [
        partial(NoiseEnv, (3, 8, 8)),
        partial(make_stacked_env, padding_type=np.full((8, 8), 7, np.uint8)),
        lambda: wrappers.TransformObservation(make_stacked_env(), lambda stack: stack[::-1], None),
    ],
    ids=["color channels", "other padding", "newest first"],
)
def test_other_images_are_stored_whole(env):
    assert not get_spec(env).is_frame_stack


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (BouncingBallEnv, True),
        (partial(make_gray_stack, "Reach"), False),  # Its target is still, and differs between episodes.
        (partial(make_gray_stack, "ScrollingReach"), False),
    ],
)
def test_scene_is_fixed_if_only_moving_objects_vary(env, expected):
    spec = get_spec(env)
    assert (spec.is_frame_stack, spec.has_fixed_scene) == (True, expected)


def test_atari_frames_get_the_same_specs_from_an_id_and_from_a_function():
    pytest.importorskip("ale_py")
    from_id = get_spec("PongNoFrameskip-v4")
    from_function = get_spec(lambda: latentzero.make_env("PongNoFrameskip-v4"))
    assert from_id == from_function and from_id.has_fixed_scene and from_function.has_fixed_scene


def test_keypoint_agent_trains_on_a_color_stack_and_is_reloaded(tmp_path):
    env = partial(make_stacked_env, (8, 8, 3))
    config = make_tiny_config(max_env_step=780, rollout_steps=130, **{"model.keypoints": 2})
    run = latentzero.train(env, **config | {"out": tmp_path, "quiet": True})
    assert latentzero.load(run).specs.observations[0].is_frame_stack
    assert latentzero.evaluate(run, env, episodes=2).lengths == [5, 5]
