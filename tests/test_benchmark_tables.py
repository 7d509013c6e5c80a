"""The benchmark tables in the docs equal those that benchmarks/publish.py computes from the raw results."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE_TEXTS = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# Independent of publish.TABLE_PATTERN: if that pattern matched nothing, `fill_tables` would return its input.
TABLE_PATTERN = re.compile(r"(?m)^<!-- results: (\S+) -->\n((?:\|.*\|\n)*(?:\n†.*\n)?)<!-- end -->$")
PUBLISHED_TABLES = [
    (page_name, table_name, table_text)
    for page_name, page_text in PAGE_TEXTS.items()
    for table_name, table_text in TABLE_PATTERN.findall(page_text)
]
UNPUBLISHED_RESULTS = {"gpu.csv"}  # Written by benchmarks/gpu.py; no page has a table for it.


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("publish")


@pytest.mark.parametrize(
    ("table_name", "table_text"),
    [pytest.param(name, text, id=f"{page_name}:{name}") for page_name, name, text in PUBLISHED_TABLES],
)
def test_tables_follow_from_the_raw_results(table_name, table_text, publish):
    assert len(table_text.splitlines()) > 2, "expected at least one row below the header"
    assert table_text == publish.format_table(table_name), "run python benchmarks/publish.py"


def test_every_table_and_result_file_is_published(publish):
    result_files = {path.name for path in publish.curves.RESULTS_DIRECTORY.glob("*.csv")}
    expected = set(publish.TABLE_FACTORIES) | result_files
    actual = {table_name for _, table_name, _ in PUBLISHED_TABLES}
    assert actual == expected - UNPUBLISHED_RESULTS


def test_every_marker_delimits_a_table():
    for page_name, page_text in PAGE_TEXTS.items():
        markers = re.findall(r"<!--\s*(results|end)\b", page_text)
        assert markers == ["results", "end"] * len(TABLE_PATTERN.findall(page_text)), page_name


@pytest.mark.parametrize("page_name", sorted({page_name for page_name, _, _ in PUBLISHED_TABLES}))
def test_fill_tables_replaces_outdated_tables(page_name, publish):
    expected = PAGE_TEXTS[page_name]
    outdated = TABLE_PATTERN.sub(r"<!-- results: \1 -->\n| outdated |\n<!-- end -->", expected)
    assert outdated != expected
    assert publish.fill_tables(outdated) == expected


def test_write_rows_saves_each_row_before_requesting_the_next(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    path, snapshots = tmp_path / "results.csv", []
    path.write_text("previous\n")

    def iter_rows():
        for index in range(2):
            snapshots.append(path.read_text())
            yield {"index": index, "seconds": 1.5}

    importlib.import_module("csv_output").write_rows(path, iter_rows())
    assert snapshots == ["previous\n", "index,seconds\n0,1.5\n"]
    assert path.read_text() == "index,seconds\n0,1.5\n1,1.5\n"
