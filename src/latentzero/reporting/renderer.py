"""The chart renderer: one Matplotlib drawing routine, saved as inline SVG or as an image file."""

import io
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from latentzero.reporting.aggregation import ConfidenceInterval

TEXT_COLOR = "#5b6472"
# Applied over Matplotlib's defaults, so that the user's matplotlibrc has no effect.
STYLE: dict[str, Any] = {
    "text.parse_math": False,  # Dollar signs in labels are literal text.
    "svg.fonttype": "none",  # SVG text stays text, which page.css styles.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#aab1bd",
    "axes.labelcolor": TEXT_COLOR,
    "axes.titlelocation": "left",
    "axes.titlepad": 10,
    "axes.titleweight": "bold",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#eceef2",
    "xtick.color": TEXT_COLOR,
    "xtick.bottom": False,
    "ytick.color": TEXT_COLOR,
    "ytick.left": False,
}
SVG_MARGINS = (46, 18, 24, 10)  # left, right, bottom and top, in SVG units
SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"


class Trace(NamedTuple):
    label: str
    color: str
    x: np.ndarray
    y: ConfidenceInterval
    seed_curves: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # (x, y) of each run.


@dataclass
class Chart:
    title: str
    x_label: str
    traces: list[Trace]
    y_label: str = ""
    caption: str = ""
    threshold: float | None = None
    log_x: bool = False
    y_range: tuple[float, float] | None = None  # Default: the range of the data and the threshold.

    @cached_property
    def x_limits(self) -> tuple[float, float]:
        arrays = [x for trace in self.traces for x in (trace.x, *(x for x, _ in trace.seed_curves))]
        x = np.concatenate([[], *arrays])
        x_max = x.max(initial=0) or 1
        # A logarithmic axis spans a factor of at least 15, which gives it a labeled tick.
        return (x[x > 0].min(initial=x_max / 15) if self.log_x else 0), x_max

    @cached_property
    def y_limits(self) -> tuple[float, float]:
        if self.y_range:
            return self.y_range
        arrays = [
            y
            for trace in self.traces
            for y in (*trace.y, *(y for _, y in trace.seed_curves))
            if y is not None
        ]
        y = np.concatenate([[] if self.threshold is None else [self.threshold], *arrays])
        low, high = (y.min(), y.max()) if len(y := y[np.isfinite(y)]) else (0, 1)
        margin = 0.05 * (high - low) if high - low > 1e-9 * abs(high) else 0.05 * abs(high) or 1
        return low - margin, high + margin


def format_number(value: float) -> str:
    """Format `value` to four significant digits, with a k or M suffix if it is large."""
    scale, suffix = (1e6, "M") if abs(value) >= 999_950 else (1e3, "k") if abs(value) >= 9_999.5 else (1, "")
    return f"{value / scale:.4g}{suffix}".replace("-", "−")


def save_charts(
    charts: Sequence[Chart],
    path: Path,
    column_count: int,
    dpi: int = 130,
    metadata: dict[str, str] | None = None,
) -> None:
    """Save a grid of `charts` as an image. Each row has a legend of its traces."""
    row_count = math.ceil(len(charts) / column_count)
    with matplotlib.style.context(STYLE, after_reset=True):
        figure = Figure((13, row_count * (1.4 + 5 / column_count)), layout="constrained")
        grid = figure.add_gridspec(row_count, column_count)
        for row_index in range(row_count):
            colors: dict[str, str] = {}
            for column_index, chart in enumerate(charts[row_index * column_count :][:column_count]):
                axes = figure.add_subplot(grid[row_index, column_index])
                _draw_chart(chart, axes, max_ticks=16 // max(column_count, 2))
                axes.set(title=chart.title[:80], xlabel=chart.x_label, ylabel=chart.y_label)
                colors |= {trace.label: trace.color for trace in chart.traces}
            axes.legend(
                [Line2D([], [], color=color, linewidth=2) for color in colors.values()],
                [textwrap.fill(label, 32, max_lines=4) for label in colors],
                loc="upper left",
                bbox_to_anchor=(1, 1),
                frameon=False,
            )
        figure.savefig(path, dpi=dpi, metadata=metadata)


class SvgRenderer:
    """Renders charts of one size as `<svg>` elements. It reuses its axes, which cost more than a chart."""

    def __init__(self, width: int, height: int, max_ticks: int) -> None:
        left, right, bottom, top = SVG_MARGINS
        with matplotlib.style.context(STYLE, after_reset=True):
            self.figure = Figure((width / 72, height / 72), frameon=False)
            self.axes = self.figure.add_axes(
                (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height),
                facecolor="none",
            )
        self.axes.patch.set_gid("plot-area")
        self.axes.spines["bottom"].set_gid("gridline")
        self.max_ticks = max_ticks

    def render(self, chart: Chart) -> str:
        """Return markup whose groups have a `class`, and the `data-group` of their trace's label."""
        with matplotlib.style.context(STYLE, after_reset=True):
            artists = _draw_chart(chart, self.axes, self.max_ticks)
            for gridline in self.axes.get_ygridlines():
                gridline.set_gid("gridline")
            self.figure.savefig(svg_file := io.BytesIO(), format="svg")
        for artist in artists:
            artist.remove()
        root = ElementTree.fromstring(svg_file.getvalue())
        # The page has many charts, so no element may have an id. Nothing is clipped, so nothing needs one.
        root[:] = root.findall(f"{SVG_NAMESPACE}g")
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": chart.title}
        for element in root.iter():
            element.tag = element.tag.removeprefix(SVG_NAMESPACE)
            element.attrib.pop("clip-path", None)
            role, _, trace_index = element.attrib.pop("id", "").partition(":")
            if role and "_" not in role:  # Matplotlib's own ids have the form "line2d_1".
                element.set("class", role)
            if trace_index:
                element.set("data-group", chart.traces[int(trace_index)].label)
            if path_data := element.get("d"):  # One decimal halves the size of the page.
                element.set("d", re.sub(r"(?<=\.\d)\d+|\n", "", path_data))
        return ElementTree.tostring(root, "unicode")


def _draw_chart(chart: Chart, axes: Axes, max_ticks: int) -> list[Artist]:
    """Set the limits and ticks of `axes`, and return the artists that were added."""
    axes.set(xscale="log" if chart.log_x else "linear", xlim=chart.x_limits, ylim=chart.y_limits)
    linear_locator = MaxNLocator(max_ticks, steps=[1, 2, 2.5, 5, 10])
    for axis, locator, (low, high) in (
        (axes.xaxis, LogLocator(numticks=9) if chart.log_x else linear_locator, chart.x_limits),
        (axes.yaxis, linear_locator, chart.y_limits),
    ):
        ticks = [value for value in locator.tick_values(low, high) if low <= value <= high]
        axis.set_ticks(ticks, [format_number(0 if abs(x) < 1e-9 * (high - low) else x) for x in ticks])
        axis.set_minor_locator(NullLocator())

    artists: list[Artist] = []
    for index, (_, color, x, (point_estimate, low_y, high_y), seed_curves) in enumerate(chart.traces):
        if low_y is not None and high_y is not None:
            band = np.r_[x, x[::-1]], np.r_[low_y, high_y[::-1]]
            artists += axes.fill(*band, color=color, alpha=0.15, linewidth=0, gid=f"band:{index}")
        if seed_curves:
            segments = [np.column_stack(curve) for curve in seed_curves]
            lines = LineCollection(segments, color=color, linewidth=0.7, alpha=0.3, gid=f"seeds:{index}")
            artists.append(axes.add_collection(lines))
        is_dot = len(x) == 1  # It is drawn as a short line with round caps, because a marker needs an id.
        artists += axes.plot(
            x * [1, 0.999] if is_dot else x,
            point_estimate.repeat(2) if is_dot else point_estimate,
            color=color,
            linewidth=7 if is_dot else 2,
            solid_capstyle="round",
            clip_on=chart.y_range is not None,
            snap=False,
            gid=f"mean:{index}",
        )
    if chart.threshold is not None:
        artists += [
            axes.axhline(chart.threshold, color=TEXT_COLOR, linewidth=0.8, dashes=(4, 4), gid="threshold"),
            axes.annotate(
                f"threshold {format_number(chart.threshold)}",
                (0, chart.threshold),
                (4, 3),
                xycoords=axes.get_yaxis_transform(),
                textcoords="offset points",
                color=TEXT_COLOR,
                fontsize="small",
            ),
        ]
    return artists
