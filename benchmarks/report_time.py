"""The wall time of `latentzero report`, including startup, on synthetic logs with the real schema."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from csv_output import make_parser, write_rows

import latentzero
from latentzero.config import parsing

STEPS_PER_ITERATION = 100
STEPS_PER_EVALUATION = 2_000


def write_synthetic_runs(output_directory: Path, num_runs: int, steps: int) -> None:
    """Write runs of four configurations. The metrics are those of a real iteration, with noise added."""
    with tempfile.TemporaryDirectory() as temp_directory:
        real_run = latentzero.train(
            "CartPole-v1", policy="unizero_ppo", max_env_step=400, out=temp_directory, quiet=True
        )
        base_config, metrics = parsing.to_flat_config(real_run.config), real_run.metrics[-1]
    names = [name for name, value in metrics.items() if name != "env_step" and np.isscalar(value)]
    episode_fields = {"env_step": "%d", "returns": ["%.0f"], "lengths": ["%.0f"]}
    template = json.dumps(episode_fields | dict.fromkeys(names, "%.5g"))
    template = template.replace('"%d"', "%d").replace('"%.0f"', "%.0f").replace('"%.5g"', "%.5g") + "\n"
    for run_index in range(num_runs):
        rng, path = np.random.default_rng(run_index), output_directory / f"run{run_index}"
        run_config = base_config | {
            "seed": run_index // 4,
            "context": 4 << run_index % 4,
            "max_env_step": steps,
        }
        env_steps = np.arange(STEPS_PER_ITERATION, steps + 1, STEPS_PER_ITERATION)
        mean_returns = 490 / (
            1 + np.exp(4 - env_steps / steps * rng.uniform(8, 14) * (1 + run_index % 4 / 2))
        )
        values = np.array([metrics[name] for name in names]) * rng.lognormal(
            0, 0.3, (len(env_steps), len(names))
        )
        evaluations = [
            {
                "env_step": step,
                "train_seconds": step / 500,
                "returns": rng.normal(mean, 40, 20).round().tolist(),
            }
            for step, mean in zip(env_steps.tolist(), mean_returns, strict=True)
            if step % STEPS_PER_EVALUATION == 0
        ]
        path.mkdir(parents=True)
        (path / "config.toml").write_text(parsing.to_toml(parsing.validate_config(run_config)))
        (path / "eval.jsonl").write_text("".join(json.dumps(record) + "\n" for record in evaluations))
        rows = np.column_stack([env_steps, mean_returns, mean_returns, values]).tolist()
        (path / "metrics.jsonl").write_text("".join(template % tuple(row) for row in rows))


def main() -> None:
    parser = make_parser(__doc__, "report_time")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as temp_directory:
        runs_directory, page_path = Path(temp_directory, "runs"), Path(temp_directory, "report.html")
        write_synthetic_runs(runs_directory, arguments.runs, arguments.steps)
        input_size = {"runs": arguments.runs, "steps": arguments.steps}
        input_size["log_mb"] = round(sum(log.stat().st_size for log in runs_directory.rglob("*.jsonl")) / 1e6)
        for _ in range(arguments.repeats):
            start_time = time.perf_counter()
            command = [sys.executable, "-m", "latentzero", "report", runs_directory, "--out", page_path]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds = round(time.perf_counter() - start_time, 2)
            rows.append(
                input_size | {"page_mb": round(page_path.stat().st_size / 1e6, 2), "seconds": seconds}
            )
    write_rows(arguments.out, rows)


if __name__ == "__main__":
    main()
