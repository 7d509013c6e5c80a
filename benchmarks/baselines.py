"""Stable-Baselines3, sb3-contrib, SBX and fixed policies under the benchmark's protocol."""

import os
import time
from collections.abc import Callable
from pkgutil import resolve_name

import gymnasium as gym
import numpy as np
import torch
from baseline_settings import Baseline
from curves import CurvePoint, find_hold_start
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tasks import Task

import latentzero
from examples.inventory import tune_capped_base_stock
from latentzero.core.seeding import SeedStream, derive_evaluation_seeds, derive_seed

# Name -> a function from an env to a policy, which maps an observation to an action.
FIXED_POLICIES = {
    "random": lambda env: lambda observation: env.action_space.sample(),
    "capped-base-stock": lambda env: tune_capped_base_stock(env.unwrapped),
}
JAX_COMPILE_EVENTS = {
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
}


class Stopwatch:
    """Accumulates wall-clock and CPU seconds. It starts paused, and pauses may be nested."""

    def __init__(self) -> None:
        self.seconds, self.pause_depth = np.zeros(2), 1

    def resume(self) -> None:
        self.pause_depth -= 1
        self.start_times = np.array([time.perf_counter(), time.process_time()])

    def pause(self) -> None:
        if not self.pause_depth:
            self.seconds += np.array([time.perf_counter(), time.process_time()]) - self.start_times
        self.pause_depth += 1


class InfoActionMaskWrapper(gym.Wrapper):
    """Exposes `info["action_mask"]` through `action_masks()`, which MaskablePPO calls."""

    def reset(self, **kwargs):
        observation, self.info = self.env.reset(**kwargs)
        return observation, self.info

    def step(self, action):
        *transition, self.info = self.env.step(action)
        return *transition, self.info

    def action_masks(self):
        return self.info["action_mask"].astype(bool)


def make_env(task: Task, baseline: Baseline) -> gym.Env:
    env = latentzero.make_env(task.env, **task.env_kwargs)
    return resolve_name(baseline.wrapper)(env) if baseline.wrapper else env


def evaluate_policy(model, envs: list[gym.Env], seeds: list[int]) -> float:
    """Return the mean return of one greedy episode per env, with actions computed in one batch."""
    observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    normalizer = model.get_vec_normalize_env()
    total_reward, active_indices, state = 0.0, set(range(len(envs))), None
    while active_indices:
        batch = normalizer.normalize_obs(np.array(observations)) if normalizer else np.array(observations)
        masks = {}
        if isinstance(model, MaskablePPO):
            masks["action_masks"] = np.array([env.action_masks() for env in envs])
        actions, state = model.predict(batch, state, deterministic=True, **masks)
        for index in sorted(active_indices):
            observations[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total_reward += reward
            if terminated or truncated:
                active_indices.remove(index)
    return float(total_reward / len(envs))


class ThresholdEvalCallback(BaseCallback):
    """Evaluates every `task.eval_every` steps, untimed, and stops once the threshold is held."""

    def __init__(self, task: Task, baseline: Baseline, seed: int, stopwatch: Stopwatch):
        super().__init__()
        self.task, self.seeds = task, derive_evaluation_seeds(seed, task.num_episodes)
        self.envs = [make_env(task, baseline) for _ in self.seeds]
        self.points: list[CurvePoint] = []
        self.stopwatch, self.last_update_count = stopwatch, -1

    def _on_training_start(self) -> None:
        self.stopwatch.resume()

    def _on_step(self) -> bool:
        if self.num_timesteps < (len(self.points) + 1) * self.task.eval_every:
            return True
        self.stopwatch.pause()
        # The episodes are seeded, so an unchanged agent would repeat its previous return.
        has_changed = self.model._n_updates != self.last_update_count or self.model.get_vec_normalize_env()
        if has_changed:
            mean_return = evaluate_policy(self.model, self.envs, self.seeds)
        else:
            mean_return = self.points[-1].mean_return
        self.last_update_count = self.model._n_updates
        seconds, cpu_seconds = self.stopwatch.seconds.tolist()
        self.points.append(CurvePoint(self.num_timesteps, seconds, mean_return, cpu_seconds))
        self.stopwatch.resume()
        return find_hold_start(self.points, self.task.threshold) is None


def evaluate_fixed_policy(task: Task, baseline: Baseline, seed: int) -> float:
    env, total_reward = make_env(task, baseline), 0.0
    env.action_space.seed(seed)
    policy = FIXED_POLICIES[baseline.algorithm](env)
    for episode_seed in derive_evaluation_seeds(seed, task.num_episodes):
        observation, _ = env.reset(seed=episode_seed)
        done_flags = [False]
        while not any(done_flags):
            observation, reward, *done_flags, _ = env.step(policy(observation))
            total_reward += reward
    return float(total_reward / task.num_episodes)


def configure_jax(stopwatch: Stopwatch) -> None:
    """Limit JAX to one CPU thread, and pause `stopwatch` during compilation, which counts as start-up."""
    os.environ |= {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1"}  # JAX reads them once.
    import jax

    def make_listener(action: Callable[[], None]) -> Callable[..., None]:
        return lambda event, *_, **__: action() if event in JAX_COMPILE_EVENTS else None

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.monitoring.register_scalar_listener(make_listener(stopwatch.pause))  # called at an event's start
    jax.monitoring.register_event_duration_secs_listener(make_listener(stopwatch.resume))


def make_model(task: Task, baseline: Baseline, seed: int) -> BaseAlgorithm:
    torch.set_num_threads(1)
    max_steps, hyperparameters = baseline.max_steps or task.baseline_max_steps, dict(baseline.hyperparameters)
    if baseline.uses_relu:
        relu = resolve_name("flax.linen.relu" if baseline.uses_jax else "torch.nn.ReLU")
        hyperparameters["policy_kwargs"] = hyperparameters["policy_kwargs"] | {"activation_fn": relu}
    if baseline.exploration_steps:
        hyperparameters["exploration_fraction"] = baseline.exploration_steps / max_steps
    envs = DummyVecEnv([lambda: make_env(task, baseline)] * baseline.num_envs)
    if baseline.normalize_kwargs is not None:
        envs = VecNormalize(envs, gamma=hyperparameters.get("gamma", 0.99), **baseline.normalize_kwargs)
    algorithm = resolve_name(baseline.algorithm)
    return algorithm(
        baseline.policy,
        envs,
        seed=derive_seed(seed, SeedStream.TRAINING_EPISODES),
        device="cpu",
        **hyperparameters,
    )


def run_baseline(task: Task, baseline: Baseline, seed: int) -> list[CurvePoint]:
    if baseline.algorithm in FIXED_POLICIES:
        return [CurvePoint(0, 0.0, evaluate_fixed_policy(task, baseline, seed), 0.0)]
    stopwatch = Stopwatch()
    if baseline.uses_jax:
        configure_jax(stopwatch)
    model, callback = make_model(task, baseline, seed), ThresholdEvalCallback(task, baseline, seed, stopwatch)
    model.learn(baseline.max_steps or task.baseline_max_steps, callback=callback)
    return callback.points
