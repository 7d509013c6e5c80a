"""LunarLander with observation features that are pure noise, a test of robustness to irrelevant inputs.

latentzero train examples.noise_features:NoisyLunarLander-v0 --policy unizero_ppo
"""

import gymnasium as gym
import numpy as np


class NoiseFeatures(gym.ObservationWrapper):
    """Appends `count` independent standard normal features to a vector observation."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        self.count, self.noise_generator = count, np.random.default_rng()
        size = env.observation_space.shape[0] + count
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def reset(self, *, seed=None, options=None):
        if seed is not None:  # With its own generator, the wrapper leaves the env's episodes unchanged.
            (self.noise_generator,) = np.random.default_rng(seed).spawn(1)
        return super().reset(seed=seed, options=options)

    def observation(self, observation):
        noise = self.noise_generator.standard_normal(self.count)
        return np.concatenate([observation, noise], dtype=np.float32)


def make_noisy_lunar_lander(count: int = 20, **env_kwargs) -> gym.Env:
    return NoiseFeatures(gym.make("LunarLander-v3", **env_kwargs), count)


gym.register("NoisyLunarLander-v0", make_noisy_lunar_lander)
