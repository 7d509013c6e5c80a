"""Registers the benchmark's envs that need wrappers. Their ids have the form `task_envs:NAME-v0`."""

import os

import gymnasium as gym
from gymnasium.wrappers import AddRenderObservation, ResizeObservation, TransformObservation

IMAGE_SIZE = (64, 64)
DOOM_FRAME_SKIP = 4
CONTROL_SUITE_ACTION_REPEAT = 2
CONTROL_SUITE_TASKS = (
    "cheetah-run",
    "walker-run",
    "quadruped-walk",
    "finger-turn_hard",
    "hopper-hop",
    "cartpole-swingup_sparse",
)


class ActionRepeat(gym.Wrapper):
    """Takes each action `count` times, and sums the rewards."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        self.count = count

    def step(self, action):
        total_reward = 0.0
        for _ in range(self.count):
            observation, reward, terminated, truncated, _ = self.env.step(action)
            total_reward += reward
            if terminated or truncated:
                break
        return observation, total_reward, terminated, truncated, {}


def make_control_suite_env(name: str) -> gym.Env:
    os.environ.setdefault("MUJOCO_GL", "disable")
    return ActionRepeat(gym.make(f"shimmy:dm_control/{name}-v0"), CONTROL_SUITE_ACTION_REPEAT)


def make_rendered_env(env_id: str, **attributes: int) -> gym.Env:
    """Return `env_id` with its resized rendering as the only observation."""
    env = gym.make(env_id, render_mode="rgb_array")
    vars(env.unwrapped).update(attributes)
    return ResizeObservation(AddRenderObservation(env), IMAGE_SIZE)


def make_minigrid_env(env_id: str) -> gym.Env:
    """Return `env_id` with the agent's partial view, 56 × 56 RGB, as the only observation."""
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gym.make(env_id)))


def make_doom_env(scenario: str) -> gym.Env:
    """Return `scenario` with its resized screen as the only observation."""
    env = gym.make(f"vizdoom.gymnasium_wrapper:Vizdoom{scenario}-v1", frame_skip=DOOM_FRAME_SKIP)
    screen_env = TransformObservation(env, lambda leaves: leaves["screen"], env.observation_space["screen"])
    return ResizeObservation(screen_env, IMAGE_SIZE)


for task_name in CONTROL_SUITE_TASKS:
    gym.register(f"{task_name}-v0", make_control_suite_env, kwargs={"name": task_name})
for scenario in ("Basic", "DefendCenter"):
    gym.register(f"Doom{scenario}-v0", make_doom_env, kwargs={"scenario": scenario})
gym.register("PixelCartPole-v0", make_rendered_env, kwargs={"env_id": "CartPole-v1"})
gym.register("PixelPendulum-v0", make_rendered_env, kwargs={"env_id": "Pendulum-v1", "screen_dim": 128})
gym.register("PixelDoorKey-v0", make_minigrid_env, kwargs={"env_id": "MiniGrid-DoorKey-6x6-v0"})
