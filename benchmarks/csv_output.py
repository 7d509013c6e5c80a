"""CSV output for the benchmark scripts that do not produce learning curves: one file per script."""

import argparse
import csv
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from curves import RESULTS_DIRECTORY

type Row = dict[str, Any]


def make_parser(description: str, result_name: str) -> argparse.ArgumentParser:
    """Return a parser whose `--out` defaults to benchmarks/results/<result_name>.csv."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=RESULTS_DIRECTORY / f"{result_name}.csv")
    return parser


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write and print each row as soon as `rows` yields it, so that a killed process keeps its earlier rows.

    The first row's keys are the header. An existing file is replaced only once that row is available.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for index, row in enumerate(rows):
        records = [row.values()] if index else [row.keys(), row.values()]
        with path.open("a" if index else "w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(records)
        csv.writer(sys.stdout, lineterminator="\n").writerows(records)
        sys.stdout.flush()
