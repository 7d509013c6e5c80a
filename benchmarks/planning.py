"""Mean return against the number of simulations, for partially trained agents of both algorithms."""

import statistics
import tempfile
from itertools import product

from csv_output import Row, make_parser, write_rows
from tasks import ALL_ALGORITHMS, THREE_SEEDS

import latentzero

EPISODE_COUNT = 200
SIMULATION_COUNTS = (0, 4, 16, 64, 256)
# (training steps, maximum simulations). With LunarLander's long episodes, 256 would take hours.
ENVS = {"LunarLander-v3": (5_000, 64), "Reacher-v5": (2_000, 256)}


def measure_agent(env: str, policy: str, seed: int) -> Row:
    row: Row = {"env": env, "policy": policy, "seed": seed}
    steps, max_simulations = ENVS[env]
    settings = {"max_env_step": steps, "eval_every": steps, "n_evaluator_episode": 1, "threads": 1}
    with tempfile.TemporaryDirectory() as directory:
        run = latentzero.train(env, policy=policy, seed=seed, out=directory, quiet=True, **settings)
        for count in SIMULATION_COUNTS:
            row[f"{count}_simulations"] = format_return(run, count) if count <= max_simulations else "not run"
    return row


def format_return(run: latentzero.Run, simulation_count: int) -> str:
    result = latentzero.evaluate(latentzero.load(run, simulations=simulation_count), episodes=EPISODE_COUNT)
    return f"{result.mean:.1f} ± {statistics.stdev(result.returns) / EPISODE_COUNT**0.5:.1f}"


def main() -> None:
    parser = make_parser(__doc__, "planning")
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=list(ENVS))
    parser.add_argument("--policies", nargs="+", default=ALL_ALGORITHMS)
    parser.add_argument("--seeds", type=int, nargs="+", default=THREE_SEEDS)
    args = parser.parse_args()
    write_rows(args.out, (measure_agent(*job) for job in product(args.envs, args.policies, args.seeds)))


if __name__ == "__main__":
    main()
