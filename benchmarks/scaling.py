"""The time per env step against the context length and the numbers of envs and actions, on one thread."""

import tempfile
from statistics import median

import gymnasium as gym
import numpy as np
from csv_output import make_parser, write_rows

import latentzero

CASES = [
    {},
    *[{"context": context} for context in (4, 16, 64, 256, 1024)],
    *[{"n_envs": count} for count in (1, 256)],
    *[{"env_kwargs": {"actions": count}} for count in (2, 1000)],
]


class RandomObservationEnv(gym.Env):
    """An env with negligible step time and episodes that never end, so that every context is full."""

    observation_space = gym.spaces.Box(-1, 1, (8,))

    def __init__(self, actions: int = 4) -> None:
        self.action_space = gym.spaces.Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.random(8, np.float32), self.np_random.random(), False, False, {}


def measure_step_time(policy: str, case: dict) -> dict[str, int]:
    """Return microseconds per env step: the median over the second half of a short run's iterations."""
    steps_per_iteration = 25 * case.get("n_envs", 4)
    overrides = {
        "max_env_step": max(2 * steps_per_iteration, 800),
        "n_evaluator_episode": 1,
        "eval_step_limit": 1,
    }
    with tempfile.TemporaryDirectory() as temp_directory:
        run = latentzero.train(
            RandomObservationEnv,
            policy=policy,
            out=temp_directory,
            device="cpu",
            quiet=True,
            **overrides,
            **case,
        )
        records = run.metrics[len(run.metrics) // 2 :]
    return {
        f"{policy} acting_us": round(
            1e6 * median(record["collect_seconds"] for record in records) / steps_per_iteration
        ),
        f"{policy} cycle_us": round(1e6 / median(record["steps_per_second"] for record in records)),
    }


def main() -> None:
    arguments = make_parser(__doc__, "scaling").parse_args()
    rows = []
    for case in CASES:
        ((name, value),) = (case.get("env_kwargs", case) or {"defaults": ""}).items()
        timings = measure_step_time("unizero_ppo", case) | measure_step_time("unizero", case)
        rows.append({"case": f"{name} {value}".strip()} | timings)
    write_rows(arguments.out, rows)


if __name__ == "__main__":
    main()
