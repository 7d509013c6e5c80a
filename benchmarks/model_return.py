"""The mean 50-step return of a trained agent in its own model and in the real env, on inventory control."""

import sys
import tempfile
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
from csv_output import Row, make_parser, write_rows
from tasks import TASKS, THREE_SEEDS

import latentzero

sys.path.append(str(Path(__file__).parents[1]))  # For the env in examples/.

HORIZON = 50
EPISODE_COUNT = 1_000


def measure_mean_return(agent: latentzero.Agent, envs: gym.vector.VectorEnv) -> float:
    """Return the mean over the first HORIZON steps, in which no episode of `envs` may end."""
    observations, _ = envs.reset(seed=0)
    state, total_reward = None, 0.0
    for _ in range(HORIZON):
        actions, state = agent.predict(observations, state)
        observations, rewards, *_ = envs.step(actions)
        total_reward += np.mean(rewards)
    return float(total_reward)


def compare_returns(task_name: str, seed: int) -> Row:
    task = TASKS[task_name]
    with tempfile.TemporaryDirectory() as directory:
        run = latentzero.train(
            task.env,
            env_kwargs=task.env_kwargs,
            policy="unizero_ppo",
            seed=seed,
            max_env_step=task.max_steps,
            threads=1,
            out=directory,
            quiet=True,
        )
        agent, model_envs = latentzero.load(run), latentzero.make_model_env(run, num_envs=EPISODE_COUNT)
    real_return = measure_mean_return(agent, gym.make_vec(task.env, EPISODE_COUNT, **task.env_kwargs))
    model_return = measure_mean_return(agent, model_envs)
    return {
        "task": task_name,
        "seed": seed,
        "real_return": round(real_return, 1),
        "model_return": round(model_return, 1),
        "error": f"{(model_return - real_return) / abs(real_return):+.1%}",
    }


def main() -> None:
    parser = make_parser(__doc__, "model_return")
    parser.add_argument("--seeds", type=int, nargs="+", default=THREE_SEEDS)
    arguments = parser.parse_args()
    jobs = product(["Inventory-9", "Inventory-39"], arguments.seeds)
    write_rows(arguments.out, (compare_returns(*job) for job in jobs))


if __name__ == "__main__":
    main()
