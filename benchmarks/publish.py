"""Regenerate the plots, and each table of the docs between its two markers, from the raw results."""

import csv
import re
from pathlib import Path

import curves
import numpy as np
from plots import plot_curves
from table_cells import UNSTAMPED_MARK
from tables import TABLE_FACTORIES, Table
from tasks import CONTROL, DISCRETE

ROOT = Path(__file__).parents[1]
MAX_CSV_ROWS = 15  # A CSV file with more rows is subsampled to NUM_SAMPLED_ROWS.
NUM_SAMPLED_ROWS = 5
TABLE_PATTERN = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
UNSTAMPED_NOTE = (
    f"\n{UNSTAMPED_MARK} Measured at 0.1.0, on other seeds and in wall-clock seconds. "
    "One evaluation at a threshold counted as reaching it.\n"
)


def read_csv_table(file_name: str) -> Table:
    header, *rows = csv.reader((curves.RESULTS_DIRECTORY / file_name).read_text().splitlines())
    header = [
        re.sub("_(?!ppo)", " ", re.sub(r"(?<![a-z])us(?![a-z])", "µs", name).replace("_mb", "_MB"))
        for name in header
    ]
    if len(rows) > MAX_CSV_ROWS:
        rows = [rows[index] for index in np.linspace(0, len(rows) - 1, NUM_SAMPLED_ROWS).round().astype(int)]
    return [header, *rows]


def format_table(name: str) -> str:
    """Return a Markdown table. `name` is a key of TABLE_FACTORIES, or a CSV file in the results directory."""
    header, *rows = TABLE_FACTORIES[name]() if name in TABLE_FACTORIES else read_csv_table(name)
    text = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    return text + UNSTAMPED_NOTE if UNSTAMPED_MARK in text else text


def fill_tables(page_text: str) -> str:
    """Return `page_text` with the text between each pair of markers replaced by the table that it names."""
    return TABLE_PATTERN.sub(lambda match: match[1] + format_table(match[2]) + match[3], page_text)


def list_pages() -> list[Path]:
    """Return the Markdown files in which tables are regenerated."""
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def main() -> None:
    for page in list_pages():
        page.write_text(fill_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    plot_curves(list(DISCRETE), ROOT / "docs" / "curves.png")
    plot_curves(list(CONTROL)[:4], ROOT / "docs" / "control.png")


if __name__ == "__main__":
    main()
