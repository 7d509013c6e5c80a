"""Write the return curves as a PNG, for a README or a slide."""

from dataclasses import replace
from pathlib import Path

from latentzero.reporting import charts
from latentzero.reporting.comparison import EnvResults
from latentzero.reporting.output_files import GENERATOR
from latentzero.reporting.renderer import save_charts


def write_png(results: list[EnvResults], path: Path) -> None:
    panels = []
    for env_results in results:
        for axis in charts.AXIS_LABELS:
            chart = charts.make_return_chart(env_results, axis)
            traces = [
                trace._replace(label=f"{trace.label} (n={len(group.included_runs)})")
                for trace, group in zip(chart.traces, env_results.groups, strict=True)
            ]
            title, y_label = (env_results.name, "evaluation return") if axis == "steps" else ("", "")
            panels.append(replace(chart, title=title, y_label=y_label, traces=traces))
    save_charts(panels, path, len(charts.AXIS_LABELS), metadata={"Software": GENERATOR})
