"""Write tables, raw measurements and figures to the lesson's results directory."""

import csv
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULTS_DIRECTORY = Path(__file__).resolve().parent.parent / "results"


def format_mean_and_stderr(per_run: Tensor) -> str:
    """Format the mean over runs and its standard error."""
    return f"{per_run.mean():.3f} ± {per_run.std() / len(per_run) ** 0.5:.3f}"


def save_table(name: str, header: list[str], rows: list[list[str]]) -> None:
    """Print a Markdown table, and save it in the form that the README quotes."""
    text = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    (RESULTS_DIRECTORY / f"{name}.md").write_text(text, encoding="utf-8")
    print(text)


def save_runs(name: str, columns: dict[str, Tensor]) -> None:
    """Save the measurements behind a table, with a row for each run."""
    with (RESULTS_DIRECTORY / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["run", *columns])
        for run, row in enumerate(zip(*columns.values(), strict=True)):
            writer.writerow([run, *(f"{cell:.4g}" for cell in row)])


def save_figure(name: str, figure: Figure) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS_DIRECTORY / f"{name}.png", dpi=100)
