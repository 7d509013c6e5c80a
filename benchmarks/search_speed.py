"""Simulations per second of Gumbel search in latentzero and in mctx, on one core with equal networks.

Each node costs one token through two blocks of width 64, and the same heads. mctx has no attention cache, so
the context is 1. Compilation is not timed.
"""

import os
import statistics
import time
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import mctx
import torch
from csv_output import make_parser, write_rows

from latentzero.config import parsing
from latentzero.envs.factory import EnvFactory
from latentzero.model.factory import make_world_model
from latentzero.model.world_model import SKIP_INPUT_SCALE, WorldModel
from latentzero.search.mcts import gumbel_search
from latentzero.search.node_store import NodeStore
from latentzero.search.planner import Planner

NUM_SIMULATIONS, NUM_ACTIONS, OBSERVATION_DIM = 25, 4, 8  # The last two are LunarLander's.


def make_mctx_search(model: WorldModel, num_roots: int) -> Callable[[], object]:
    """Return an mctx search on the weights of `model`. With one token, attention returns its value vector."""
    weights = {name: jnp.array(tensor.numpy()) for name, tensor in model.state_dict().items()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def mlp(name, x):
        for depth in range(len(model.get_submodule(name).linears)):
            x = linear(f"{name}.linears.{depth}", jax.nn.silu(x) if depth else x)
        return x

    def decode_two_hot(logits):
        return jax.nn.softmax(logits + weights["bins.logit_bias"]) @ weights["bins.support"]

    def evaluate_node(latent, action):
        x = jax.nn.standardize(mlp("token_embedding", jnp.concatenate([latent, action], -1)))
        for layer, value in enumerate(jnp.split(linear("transformer.kv_proj", x), 4, -1)[1::2]):
            x += mlp(f"transformer.blocks.{layer}.out_proj", value)
            x = jax.nn.standardize(x + mlp(f"transformer.blocks.{layer}.mlp", x))
        features = jnp.concatenate([x, SKIP_INPUT_SCALE * latent], -1)
        return mlp("actor", features), decode_two_hot(mlp("critic", features)), (features, latent)

    def recurrent_fn(_, key, action, embedding):
        (features, latent), action = embedding, jax.nn.one_hot(action, NUM_ACTIONS)
        outputs = mlp("dynamics.mlp", jnp.concatenate([features, SKIP_INPUT_SCALE * action], -1))
        num_bins = len(model.bins.support)
        logits, value, embedding = evaluate_node(
            latent + outputs[:, num_bins + 4 :][:, :OBSERVATION_DIM], action
        )
        reward, discount = decode_two_hot(outputs[:, :num_bins]), 0.99 * jax.nn.sigmoid(-outputs[:, num_bins])
        return mctx.RecurrentFnOutput(
            reward=reward, discount=discount, prior_logits=logits, value=value
        ), embedding

    @jax.jit
    def search(key, latent):
        logits, value, embedding = evaluate_node(latent, jnp.zeros((num_roots, NUM_ACTIONS)))
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=embedding)
        return mctx.gumbel_muzero_policy((), key, root, recurrent_fn, NUM_SIMULATIONS).action

    key = jax.random.key(0)
    latent = jax.random.normal(key, (num_roots, OBSERVATION_DIM))
    return lambda: search(key, latent).block_until_ready()


def make_latentzero_search(planner: Planner, num_roots: int) -> Callable[[], object]:
    model, generator = planner.model, torch.Generator().manual_seed(0)
    latent, episode_step = torch.randn(num_roots, OBSERVATION_DIM), torch.zeros(num_roots, dtype=torch.long)
    return lambda: planner.plan(
        model.step(model.make_empty_cache(num_roots), latent, episode_step[:, None], episode_step),
        None,
        generator,
    )


def time_search(search: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    search()
    return time.perf_counter() - start_time


def measure_tree_fraction(search: Callable[[], object], repeats: int) -> float:
    """Return the fraction of the search time that is spent in tree operations, outside the model."""
    seconds_by_function = dict.fromkeys(["gumbel_search", "expand_leaves"], 0.0)

    def wrap_with_timer(function):
        def timed_function(*arguments):
            start_time, result = time.perf_counter(), function(*arguments)
            seconds_by_function[function.__name__] += time.perf_counter() - start_time
            return result

        return timed_function

    with (
        mock.patch.object(NodeStore, "expand_leaves", wrap_with_timer(NodeStore.expand_leaves)),
        mock.patch("latentzero.search.planner.gumbel_search", wrap_with_timer(gumbel_search)),
    ):
        total_seconds = sum(time_search(search) for _ in range(repeats))
    return (seconds_by_function["gumbel_search"] - seconds_by_function["expand_leaves"]) / total_seconds


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__, "search_speed")
    parser.add_argument("--repeats", type=int, default=200)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Before JAX starts its thread pool.
    config = parsing.validate_config(
        {"env": "LunarLander-v3", "policy": "unizero", "context": 1, "model.layers": 2}
    )
    model = make_world_model(EnvFactory(config.env, {}).specs, config)
    for parameter in model.parameters():  # Zero-initialized layers would make all actions tie.
        parameter += 0.05 * torch.randn(parameter.shape)
    rows = []
    for num_roots in (8, 256):
        planner = Planner(model, config.search, config.gamma, NUM_SIMULATIONS, num_chance_samples=1)
        latentzero_search = make_latentzero_search(planner, num_roots)
        mctx_search = make_mctx_search(model, num_roots)
        timings = [
            (time_search(latentzero_search), time_search(mctx_search)) for _ in range(arguments.repeats)
        ]
        latentzero_seconds, mctx_seconds = map(statistics.median, zip(*timings, strict=True))
        rows.append(
            {
                "roots": num_roots,
                "latentzero_simulations_per_second": round(
                    num_roots * NUM_SIMULATIONS / latentzero_seconds, -2
                ),
                "mctx_simulations_per_second": round(num_roots * NUM_SIMULATIONS / mctx_seconds, -2),
                "ratio": round(mctx_seconds / latentzero_seconds, 2),
                "tree_share": round(measure_tree_fraction(latentzero_search, arguments.repeats), 3),
            }
        )
    write_rows(arguments.out, rows)


if __name__ == "__main__":
    main()
