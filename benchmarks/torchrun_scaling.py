"""Training throughput under torchrun, for the same total of env steps, with one thread per rank.

With more ranks, each update averages more batches and there are fewer updates, so the return is recorded too.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from csv_output import make_parser, write_rows

import latentzero


def main() -> None:
    parser = make_parser(__doc__, "torchrun_scaling")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    arguments = parser.parse_args()
    rows = []
    for seed in arguments.seeds:
        for world_size in arguments.ranks:
            with tempfile.TemporaryDirectory() as temp_directory:
                launcher_args = (
                    f"-m torch.distributed.run --nproc-per-node {world_size} --master-addr 127.0.0.1"
                )
                train_args = f"-m latentzero train {arguments.env} --policy unizero_ppo --seed {seed} --quiet"
                step_args = f"--max-env-step {arguments.steps} --eval-every {arguments.steps}"
                subprocess.run(
                    [
                        sys.executable,
                        *f"{launcher_args} {train_args} {step_args}".split(),
                        "--out",
                        temp_directory,
                    ],
                    check=True,
                )
                final_evaluation = latentzero.Run(Path(temp_directory)).evaluations[-1]
            steps, seconds = final_evaluation["env_step"], final_evaluation["train_seconds"]
            row = {
                "env": arguments.env,
                "ranks": world_size,
                "seed": seed,
                "env_step": steps,
                "train_seconds": seconds,
            }
            rows.append(
                row
                | {
                    "steps_per_second": round(steps / seconds),
                    "mean_return": fmean(final_evaluation["returns"]),
                }
            )
    write_rows(arguments.out, rows)


if __name__ == "__main__":
    main()
