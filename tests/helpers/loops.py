"""Build and inspect a `TrainingLoop` directly, without a trainer or a run directory."""

import numpy as np
import torch
from helpers.runs import make_tiny_config

from latentzero.config import parsing, presets
from latentzero.envs.factory import EnvFactory
from latentzero.envs.timestep import TimeStep
from latentzero.inference.agent import Agent
from latentzero.training.loop import TrainingLoop

# The default config with smaller networks and batches. Unlike the tiny config, it can learn a probe env.
SMALL_CONFIG = {
    "device": "cpu",
    "context": 2,
    "rollout_steps": 10,
    "warmup_steps": 80,
    "early_update_steps": 0,
    "model.width": 32,
    "model.hidden": 32,
    "model.batch_size": 64,
    "model.replay_ratio": 0.2,
    "replay.capacity": 20_000,
}
SMALL_CONFIG_BY_POLICY = {
    "unizero_ppo": {"imagination.starts": 32, "imagination.horizon": 4, "imagination.rounds": 3},
    "unizero": {"search.simulations": 6, "search.reanalysis_roots": 64, "search.reanalysis_simulations": 6},
}


def make_loop(env, overrides):
    """Return a loop whose envs are reset, with `overrides` applied to the default config."""
    return make_loop_from_factory(EnvFactory(env, {}), overrides)


def make_loop_from_factory(factory, overrides):
    config = presets.apply_defaults(parsing.validate_config({"env": "probe"} | overrides), factory.specs)
    envs = factory.make_train_envs(config.n_envs, num_workers=0, num_threads=1)
    loop = TrainingLoop(config, envs, torch.device(config.device))
    loop.collector.reset_envs()
    return loop


def make_tiny_loop(env, policy="unizero_ppo", **overrides):
    return make_loop(env, make_tiny_config(policy, max_env_step=10**6, **overrides))


def train_loop(env, policy, num_steps, **overrides):
    """Return a loop with the small config that has trained for at least `num_steps` env steps."""
    loop = make_loop(env, {"policy": policy} | SMALL_CONFIG | SMALL_CONFIG_BY_POLICY[policy] | overrides)
    while loop.env_step < num_steps:
        loop.run_iteration()
    return loop


def make_agent(loop, simulations=None):
    """Return an agent that shares the loop's model."""
    return Agent(loop.learner.model, loop.collector.envs.specs, loop.config, simulations)


@torch.no_grad()
def compute_state(loop, *observations):
    """Return the latent state after an episode's first `observations`, with greedy actions between them."""
    agent = make_agent(loop, simulations=0)
    agent_state = agent.initial_state(1)
    action_mask = np.ones(agent.specs.mask_size, bool) if agent.specs.mask_size else None
    for observation in observations:
        timestep = TimeStep(agent.specs.parse_observation(observation), action_mask)
        agent_state, latent_state = agent.step_timesteps(agent_state, [timestep])
    return latent_state


@torch.no_grad()
def compute_unscaled_value(loop, *observations):
    """Return the critic's value after `observations`, in the env's reward units."""
    model = loop.learner.model
    return float(model.value(compute_state(loop, *observations).features) * model.reward_normalizer.scale)


@torch.no_grad()
def perturb_weights(model, seed=0):
    """Add noise to every parameter, so that zero-initialized layers affect the output too."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
