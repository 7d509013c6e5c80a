"""The latency from an observation to an env action, in CPU time on one thread."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from csv_output import make_parser, write_rows

import latentzero


def make_onnx_act_fn(agent: latentzero.Agent, path: Path) -> Callable:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(latentzero.export(agent, path), options)
    shapes = {node.name: node.shape for node in session.get_inputs()}
    inputs = {"memory": np.zeros(shapes["memory"], np.float32)}
    if "action_mask" in shapes:
        inputs["action_mask"] = np.ones(shapes["action_mask"], bool)

    def act(observation: np.ndarray) -> np.ndarray:
        action, inputs["memory"] = session.run(None, inputs | {"observation": observation})
        return action

    return act


def measure_latency(act: Callable, observations: list) -> dict[str, float]:
    latencies_us = []
    for observation in observations:
        start_time = time.thread_time()
        act(observation)
        latencies_us.append(1e6 * (time.thread_time() - start_time))
    # The first 10% of the calls are warm-up.
    median, p99 = np.percentile(latencies_us[len(latencies_us) // 10 :], [50, 99]).round(1)
    return {"median_us": median, "p99_us": p99}


def main() -> None:
    parser = make_parser(__doc__, "action_latency")
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Pendulum-v1", "PongNoFrameskip-v4"])
    parser.add_argument("--actions", type=int, default=5000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for env in arguments.envs:
        with tempfile.TemporaryDirectory() as temp_directory:
            # The default network for this env. The latency does not depend on the weights.
            overrides = {"max_env_step": 1, "n_evaluator_episode": 1, "eval_step_limit": 1, "device": "cpu"}
            agent = latentzero.load(
                latentzero.train(env, policy="unizero_ppo", out=temp_directory, quiet=True, **overrides)
            )
            space = latentzero.make_env(env).observation_space
            observations = [space.sample() for _ in range(arguments.actions)]
            for runtime, act in {
                "pytorch": agent.act,
                "onnxruntime": make_onnx_act_fn(agent, Path(temp_directory, "a.onnx")),
            }.items():
                rows.append({"env": env, "runtime": runtime} | measure_latency(act, observations))
    write_rows(arguments.out, rows)


if __name__ == "__main__":
    main()
