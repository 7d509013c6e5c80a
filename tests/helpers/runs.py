"""Config overrides under which a run takes a fraction of a second, and utilities to compare runs."""

from pathlib import Path

import pytest
import torch
from helpers import envs  # noqa: F401 (registers Walk-v0 and Masked-v0)
from safetensors.torch import load_file

import latentzero

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")

TINY_CONFIG = {
    "max_env_step": 48,
    "n_envs": 2,
    "rollout_steps": 8,
    "context": 3,
    "warmup_steps": 0,
    "early_update_steps": 0,
    "n_evaluator_episode": 2,
    "eval_step_limit": 12,
    "device": "cpu",
    "model.width": 16,
    "model.hidden": 16,
    "model.batch_size": 16,
    "model.replay_ratio": 0.0625,
    "replay.capacity": 1000,
}
TINY_CONFIG_BY_POLICY = {
    "unizero_ppo": {
        "ppo.epochs": 1,
        "imagination.rounds": 1,
        "imagination.starts": 4,
        "imagination.horizon": 2,
    },
    "unizero": {
        "search.simulations": 2,
        "search.outcomes": 2,
        "search.epochs": 1,
        "search.reanalysis_rounds": 1,
        "search.reanalysis_roots": 4,
        "search.reanalysis_simulations": 2,
    },
}


def make_tiny_config(policy="unizero_ppo", **overrides):
    """Return a flat config whose iterations take 16 env steps and run every phase.

    An override of None removes the key.
    """
    config = {"policy": policy} | TINY_CONFIG | TINY_CONFIG_BY_POLICY[policy] | overrides
    return {key: value for key, value in config.items() if value is not None}


def to_cli_args(config):
    """Convert a flat config to command-line arguments."""
    return [f"--{key.replace('_', '-')}={value}" for key, value in config.items()]


def train_tiny(env, output_directory, policy="unizero_ppo", **overrides):
    """Call `latentzero.train` with the tiny config, quietly unless `overrides` sets `quiet`."""
    config = make_tiny_config(policy, **overrides)
    return latentzero.train(env, **{"out": output_directory, "quiet": True} | config)


def have_equal_weights(first_directory, second_directory):
    """Return whether the latest agents of two run directories have bit-identical weights."""
    first, second = (
        load_file(Path(directory, "agent.safetensors")) for directory in (first_directory, second_directory)
    )
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def drop_timing_metrics(records):
    """Return the log records without the keys that depend on wall-clock time."""
    return [{key: value for key, value in record.items() if "second" not in key} for record in records]
