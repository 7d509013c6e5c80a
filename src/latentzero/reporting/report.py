"""`report`: convert run directories to an HTML page, a PNG and CSV files."""

import math
import os
import tempfile
from pathlib import Path

from latentzero.core.errors import SettingError
from latentzero.core.extras import require_extra


def report(
    *runs: str | os.PathLike[str], out: str | os.PathLike[str] = "report.html", threshold: float | None = None
) -> list[Path]:
    """Compare runs, finished or not. Return the paths written: the HTML page, a PNG and two CSV files.

    Args:
        runs: Run directories, or directories that contain them at any depth.
        out: Path of the HTML page. The other file names are derived from it. An existing file that
            no report wrote is never overwritten.
        threshold: The mean return that counts as solved. Default: the runs' `stop_value`, or Gymnasium's
            `reward_threshold`.
    """
    require_extra("report", "A report")
    from latentzero.reporting import comparison, csv_writer, html_writer, log_reader, output_files, png_writer

    html_path = Path(out).expanduser()
    if html_path.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"out: expected a path ending in .html, got {html_path}")
    if threshold is not None and not math.isfinite(threshold):
        raise SettingError(f"threshold: expected a finite number, got {threshold}")
    run_records = log_reader.load_runs([Path(run).expanduser() for run in runs])
    results = comparison.compare_runs(run_records, threshold)
    paths = output_files.get_report_paths(html_path)
    writers = html_writer.write_html, png_writer.write_png, csv_writer.write_curves, csv_writer.write_summary
    html_path.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted write must not leave a partial file, which the next report would refuse to overwrite.
    with tempfile.TemporaryDirectory(dir=html_path.parent, prefix=".report-") as temp_directory:
        for path, write_file in zip(paths, writers, strict=True):
            write_file(results, Path(temp_directory, path.name))
        for path in paths:
            Path(temp_directory, path.name).replace(path)
    return list(paths)
