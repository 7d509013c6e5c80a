"""The files of a report. An existing file is replaced only if its content shows that a report wrote it."""

import re
from pathlib import Path
from typing import NamedTuple

from latentzero.core.errors import RunError
from latentzero.reporting.csv_writer import CURVE_COLUMNS, SUMMARY_COLUMNS

GENERATOR = "latentzero report"  # The PNG's Software field.
MAX_HEADER_BYTES = 2**16


class ReportPaths(NamedTuple):
    page: Path
    png: Path
    curves: Path
    summary: Path


def get_report_paths(page_path: Path) -> ReportPaths:
    """Return the paths derived from `page_path`. Raise `RunError` if one holds anything but a report."""
    paths = ReportPaths(
        page_path,
        page_path.with_suffix(".png"),
        page_path.with_suffix(".csv"),
        page_path.with_name(f"{page_path.stem}-summary.csv"),
    )
    page, png, curves, summary = map(_read_header, paths)
    is_own_page = re.search("<title>[^<]* · latentzero</title>".encode(), page) is not None
    # Version 0.1.0 wrote neither GENERATOR nor a meta tag, so its PNG is identified by its page.
    is_old_png = is_own_page and b'<meta name="generator"' not in page and b"Software\0Matplotlib" in png
    is_own_file = (
        is_own_page,
        f"Software\0{GENERATOR}".encode() in png or is_old_png,
        _has_columns(curves, CURVE_COLUMNS),
        _has_columns(summary, SUMMARY_COLUMNS),
    )
    if conflicts := [
        str(path) for path, is_own in zip(paths, is_own_file, strict=True) if path.exists() and not is_own
    ]:
        raise RunError(
            f"out: a report at {page_path} would overwrite {', '.join(conflicts)}, which no report wrote. "
            "Choose another --out, or move the file."
        )
    return paths


def _read_header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(MAX_HEADER_BYTES)


def _has_columns(content: bytes, columns: str) -> bool:
    """Return whether the CSV header is `columns`, optionally followed by those of episode statistics."""
    pattern = ",".join(columns.split()) + r'(,(final_)?(mean_length|success_rate)|,"?(final_)?info.*)*\r?\n'
    return re.match(pattern.encode(), content) is not None
