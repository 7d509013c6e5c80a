"""Serving costs in CPU time on one thread: batched `predict` and the model env."""

import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from csv_output import make_parser, write_rows
from gymnasium.vector.utils import batch_space

import latentzero


def measure_median_seconds(call: Callable[[], object], call_count: int) -> float:
    durations = []
    for _ in range(call_count):
        start_time = time.process_time()
        call()
        durations.append(time.process_time() - start_time)
    return float(np.median(durations[call_count // 10 :]))  # The first 10% of the calls are warm-up.


def make_predict_call(run: latentzero.Run, batch_size: int) -> Callable[[], None]:
    agent, state = latentzero.load(run), None
    observations = batch_space(latentzero.make_model_env(run).observation_space, batch_size).sample()

    def predict_actions() -> None:
        nonlocal state
        _, state = agent.predict(observations, state)

    return predict_actions


def make_model_step_call(run: latentzero.Run, batch_size: int) -> Callable[[], object]:
    envs = latentzero.make_model_env(run, num_envs=batch_size)
    envs.reset(seed=0)
    return partial(envs.step, envs.action_space.sample())


def main() -> None:
    parser = make_parser(__doc__, "serving")
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Pendulum-v1"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 1000])
    parser.add_argument("--calls", type=int, default=200)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for env in arguments.envs:
        with tempfile.TemporaryDirectory() as temp_directory:
            # The default network for this env. The cost does not depend on the weights.
            overrides = {"max_env_step": 1, "n_evaluator_episode": 1, "eval_step_limit": 1, "device": "cpu"}
            run = latentzero.train(env, policy="unizero_ppo", out=temp_directory, quiet=True, **overrides)
            for work, make_call in {"predict": make_predict_call, "model_env": make_model_step_call}.items():
                for batch_size in arguments.batch_sizes:
                    seconds = measure_median_seconds(make_call(run, batch_size), arguments.calls) / batch_size
                    figures = {"us_per_step": round(1e6 * seconds, 2), "steps_per_second": round(1 / seconds)}
                    rows.append({"env": env, "work": work, "batch_size": batch_size} | figures)
    write_rows(arguments.out, rows)


if __name__ == "__main__":
    main()
