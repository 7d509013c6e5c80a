"""The CPU time of each command, with its start-up, on a small and a large env."""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from csv_output import Row, make_parser, write_rows

# In order: later commands read the run of the first `train`.
COMMANDS = {
    "help": "train --help",
    "train": "train {env} --policy {policy} --max-env-step 500 --threads 1 --out run",
    "resume finished": "train {env} --policy {policy} --max-env-step 500 --threads 1 --out run",
    "eval": "eval run --episodes 20",
    "report": "report run --out report.html",
}


def measure_cpu_seconds(arguments: list[str], directory: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "latentzero", *arguments]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 1)


def iter_rows(envs: list[str], policies: list[str]) -> Iterator[Row]:
    for env in envs:
        for policy in policies:
            row: Row = {"env": env, "policy": policy}
            with tempfile.TemporaryDirectory() as directory:
                for name, command in COMMANDS.items():
                    row[name] = measure_cpu_seconds(command.format(env=env, policy=policy).split(), directory)
            yield row


def main() -> None:
    parser = make_parser(__doc__, "command_time")
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Humanoid-v5"])
    parser.add_argument("--policies", nargs="+", default=["unizero_ppo", "unizero"])
    arguments = parser.parse_args()
    write_rows(arguments.out, iter_rows(arguments.envs, arguments.policies))


if __name__ == "__main__":
    main()
