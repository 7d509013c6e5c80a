"""Write the report as one self-contained HTML page."""

from pathlib import Path
from typing import Any

import jinja2

from latentzero.reporting import charts, forecast_charts
from latentzero.reporting.comparison import EnvResults
from latentzero.reporting.health_checks import run_health_checks
from latentzero.reporting.renderer import Chart, SvgRenderer, format_number


def write_html(results: list[EnvResults], path: Path) -> None:
    loader = jinja2.PackageLoader(__package__, "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["format_number"] = format_number
    html = environment.get_template("page.html").render(
        results=results,
        charts=charts,
        forecast_charts=forecast_charts,
        # These sizes equal those of page.css's grid cells at full width, in CSS pixels.
        wide_renderer=SvgRenderer(width=568, height=334, max_ticks=8),
        narrow_renderer=SvgRenderer(width=262, height=154, max_ticks=4),
        run_health_checks=run_health_checks,
        make_tooltip_data=_make_tooltip_data,
    )
    path.write_text(html, "utf-8", errors="replace")


def _make_tooltip_data(chart: Chart) -> dict[str, Any]:
    """Return the JSON data from which page.js fills the hover tooltip."""
    rows = [
        {
            "label": trace.label,
            "color": trace.color,
            "x": trace.x.round(1).tolist(),
            "y": list(map(format_number, trace.y.point_estimate)),
        }
        for trace in chart.traces
    ]
    return {"xMax": float(chart.x_limits[1]), "xLabel": chart.x_label, "rows": rows}
