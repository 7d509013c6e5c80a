import csv
import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pytest
from helpers.envs import RandomWalkEnv
from helpers.runs import train_tiny
from matplotlib.figure import Figure
from PIL import Image

import latentzero
from latentzero.cli import main
from latentzero.config import parsing
from latentzero.core import extras
from latentzero.core.errors import MissingExtraError, RunError
from latentzero.reporting.aggregation import compute_interquartile_mean
from latentzero.reporting.charts import make_return_chart
from latentzero.reporting.comparison import compare_runs
from latentzero.reporting.health_checks import run_health_checks
from latentzero.reporting.log_reader import MAX_SAMPLED_ITERATIONS, load_runs
from latentzero.runs.status import get_failure_path

MARKUP_NAME = "=</script><img src=x onerror=document.title='ran'>\"$\\frac$"
HEALTHY_METRICS = {
    "entropy": 0.5,
    "kl_stop": 0.0,
    "explained_variance": 0.8,
    "collect_seconds": 1,
    "model_seconds": 3,
}


def write_fake_run(
    directory, mean_returns, metric_overrides=(), num_iterations=40, episode_fields=(), **overrides
):
    """Write a run with an evaluation every 100 steps. `metric_overrides` apply after the first iteration."""
    config = {
        "env": "Toy-v0",
        "policy": "unizero_ppo",
        "max_env_step": 100 * len(mean_returns) or 1,
    } | overrides
    path = directory / f"run{len(list(directory.glob('run*/')))}"
    path.mkdir()
    (path / "config.toml").write_text(parsing.to_toml(parsing.validate_config(config)))
    logs = {
        "eval": [
            {"env_step": 100 * i, "train_seconds": i, "returns": [mean - 1, mean + 1]} | dict(episode_fields)
            for i, mean in enumerate(mean_returns, 1)
        ],
        "metrics": [
            {"env_step": 5 * i + 5, "returns": []} | HEALTHY_METRICS | dict(metric_overrides if i else ())
            for i in range(num_iterations)
        ],
    }
    incomplete_line = '{"env_s'
    for name, records in logs.items():
        lines = [json.dumps(record) for record in records]
        (path / f"{name}.jsonl").write_text("\n".join([*lines, incomplete_line]))
    return path


def load_env_results(directory, threshold=None):
    (env_results,) = compare_runs(load_runs([directory]), threshold)
    return env_results


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_interquartile_mean_interval_matches_reference_bootstrap():
    values = np.array([3.0, -100, 1, 4, 2, 900, 6, 5])
    point_estimate, low, high = compute_interquartile_mean(values)
    assert point_estimate == 3.5
    assert low < point_estimate < high
    values = np.random.default_rng(1).normal(size=(20, 2))
    resampled = np.sort(values[np.random.default_rng(2).integers(20, size=(20_000, 20))], 1)[:, 5:15].mean(1)
    np.testing.assert_allclose(
        compute_interquartile_mean(values)[1:], np.percentile(resampled, [2.5, 97.5], 0), atol=0.05
    )


def test_conclusion_names_winner_only_with_enough_seeds_and_disjoint_intervals(tmp_path):
    for seed in range(3):
        write_fake_run(tmp_path, [0, 10 + seed], seed=seed)
        write_fake_run(tmp_path, [0, seed], seed=seed, policy="unizero")
        env_results = load_env_results(tmp_path)
        assert env_results.conclusion.startswith("unizero_ppo has the highest" if seed == 2 else "No winner")
        assert (env_results.groups[0].final_return.low is None) == (seed == 0)
    assert env_results.differing_keys == ["policy"]
    write_fake_run(tmp_path, [0, 50], seed=3, policy="unizero")
    assert load_env_results(tmp_path).conclusion.startswith("No clear winner")
    write_fake_run(tmp_path, [0, 1, 2], seed=4)
    assert "different budgets" in load_env_results(tmp_path).conclusion
    write_fake_run(tmp_path, [9], seed=5, stop_value=9)
    assert "steps to the threshold" in load_env_results(tmp_path).conclusion


def test_summary_accounts_for_unsolved_failed_and_duplicate_seeds(tmp_path):
    for seed, mean_returns in enumerate([[9, 9, 9], [0, 9, 6], [0, 0, 0]]):
        write_fake_run(tmp_path, mean_returns, seed=seed)
    write_fake_run(tmp_path, [99], seed=0)
    failed_run = write_fake_run(tmp_path, [99], seed=3, max_env_step=300)
    get_failure_path(failed_run).write_text('{"error": "reward is nan"}')
    failure = {
        "error": "startup failed",
        "settings": parsing.read_config_file(tmp_path / "run0/config.toml") | {"seed": 4},
    }
    get_failure_path(tmp_path / "never_started").write_text(json.dumps(failure))
    html_path, png_path, curves_path, summary_path = latentzero.report(
        tmp_path, out=tmp_path / "r.html", threshold=5
    )
    expected = {"seeds": "3", "failed": "2", "final_return": "5", "best_return": "6", "seeds_reached": "2"}
    assert read_csv_rows(summary_path)[0].items() >= (expected | {"steps_to_threshold": "200"}).items()
    assert len(read_csv_rows(curves_path)) == 11
    html = html_path.read_text("utf-8")
    for text in ("reward is nan", "startup failed", "run twice", "model 75%"):
        assert text in html
    assert Image.open(png_path).width > 1000


def test_return_curve_extends_solved_seed_and_ends_with_unfinished_seed(tmp_path):
    write_fake_run(tmp_path, [10], seed=0, stop_value=10, max_env_step=400)
    write_fake_run(tmp_path, [0, 2, 4, 6], seed=1, stop_value=10)
    trace = make_return_chart(load_env_results(tmp_path), "steps").traces[0]
    assert trace.y.point_estimate.tolist() == [5, 6, 7, 8]
    write_fake_run(tmp_path, [2, 3], seed=2, stop_value=10, max_env_step=400)
    env_results = load_env_results(tmp_path)
    trace = make_return_chart(env_results, "steps").traces[0]
    assert trace.y.point_estimate.tolist() == pytest.approx([4, 5])
    assert (env_results.threshold, env_results.groups[0].count_runs("unfinished")) == (10, 1)


@pytest.mark.parametrize(
    ("mean_returns", "metric_overrides", "expected_titles"),
    [
        (range(12), {}, []),
        ([0, 1], {"entropy": 0.001}, ["Entropy collapsed"]),
        ([0, 100], {"entropy": 0.001}, []),
        ([0, 1], {"entropy": -0.5}, []),
        ([0, 1], {"kl_stop": 1}, ["PPO keeps stopping on KL"]),
        ([0, 1], {"explained_variance": -0.1}, ["The critic explains nothing"]),
        ([0, 1], {"policy_drift": 0.5}, ["Model learning moves the policy"]),
        ([0] * 4 + [9] * 4 + [1] * 4, {}, ["The return fell back"]),
    ],
)
def test_health_checks_report_expected_findings(tmp_path, mean_returns, metric_overrides, expected_titles):
    write_fake_run(tmp_path, mean_returns, metric_overrides)
    findings = run_health_checks(load_env_results(tmp_path, threshold=100))
    assert [finding.title for finding in findings] == expected_titles


@pytest.mark.parametrize(
    ("episode_fields", "training_return", "expected_titles"),
    [
        ({"success_rate": 0.0}, 0, ["No episode succeeded"]),
        ({"success_rate": 0.05}, 0, []),
        ({"info": {"crashed": 1.0, "speed": 1.0}}, 0, ["Every episode ended in failure"]),
        ({"info": {"crashed": 0.5, "speed": 1.0}}, 0, []),
        ({}, 1, ["The return did not improve"]),
    ],
)
def test_health_checks_detect_agent_that_fails_every_episode(
    tmp_path, episode_fields, training_return, expected_titles
):
    write_fake_run(tmp_path, [0, 1], {"returns": [training_return]}, episode_fields=episode_fields)
    assert [finding.title for finding in run_health_checks(load_env_results(tmp_path))] == expected_titles


def test_report_appends_episode_statistics_to_released_columns(tmp_path):
    for seed in range(2):
        fields = {"lengths": [10, 20 + 10 * seed], "success_rate": 0.5 * seed, "info": {"cost": 3.0 + seed}}
        write_fake_run(
            tmp_path, [0, 1], fields, episode_fields=fields | {"info_mean": {"cost": 1}}, seed=seed
        )
    write_fake_run(tmp_path, [0, 1], policy="unizero")
    html_path, _, curves_path, summary_path = latentzero.report(tmp_path, out=tmp_path / "r.html")
    assert curves_path.read_text().splitlines()[:2] == [
        "env,group,seed,run,state,env_step,train_seconds,mean_return,"
        "mean_length,success_rate,info.cost,info_mean.cost",
        "Toy-v0,unizero_ppo,0,run0,finished,100,1,0,15,0,3,1",
    ]
    with_statistics, without_statistics = read_csv_rows(summary_path)
    assert list(with_statistics.items())[14:] == [
        ("final_mean_length", "17.5"),
        ("final_success_rate", "0.25"),
        ("final_info.cost", "3.5"),
        ("final_info_mean.cost", "1"),
    ]
    assert list(without_statistics.values())[14:] == [""] * 4
    for text in ("Episode length", "Success rate", "cost, last step", "cost, mean", "Training success rate"):
        assert f"<b>{text}</b>" in html_path.read_text("utf-8")
    latentzero.report(tmp_path, out=html_path)  # The longer headers still identify a report's files.


@pytest.mark.parametrize("file_name", ["r.html", "r.png", "r.csv", "r-summary.csv"])
@pytest.mark.parametrize("has_previous_report", [False, True])
def test_report_refuses_to_overwrite_unrelated_file(tmp_path, file_name, has_previous_report):
    run_directory, unrelated_path = write_fake_run(tmp_path, [0, 1]), tmp_path / "out" / file_name
    unrelated_path.parent.mkdir()
    if has_previous_report:
        latentzero.report(run_directory, out=tmp_path / "out/r.html")
    if file_name == "r.png":
        Figure().savefig(unrelated_path)
    else:
        unrelated_path.write_text("env,group\n")
    contents = {path: path.read_bytes() for path in unrelated_path.parent.iterdir()}
    with pytest.raises(RunError, match=f"would overwrite {re.escape(str(unrelated_path))}, which"):
        latentzero.report(run_directory, out=tmp_path / "out/r.html")
    assert {path: path.read_bytes() for path in unrelated_path.parent.iterdir()} == contents


def test_report_replaces_files_of_version_0_1(tmp_path):
    (tmp_path / "r.html").write_text("<title>Toy-v0 · latentzero</title>", "utf-8")
    Figure().savefig(tmp_path / "r.png")
    _, png_path, _, _ = latentzero.report(write_fake_run(tmp_path, [0, 1]), out=tmp_path / "r.html")
    assert Image.open(png_path).info["Software"] == "latentzero report"


def test_load_runs_skips_partial_line_inside_log(tmp_path):
    path = write_fake_run(tmp_path, [0, 1], num_iterations=2)
    for log_path in path.glob("*.jsonl"):
        log_path.write_bytes(log_path.read_bytes() * 2)  # The first record follows the partial last line.
    (run,) = load_runs([path])
    assert run.metrics["env_step"].tolist() == [5, 10, 5, 10]
    assert run.mean_returns.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("other_value", [1, None])  # With None, config.toml holds a JSON string.
def test_report_omits_credentials_of_format_1_runs(tmp_path, other_value):
    env_kwargs = {"api_key": "DUMMY/KEY-123", "other": other_value}
    path = write_fake_run(tmp_path, [0], max_env_step=200)
    stored_value = json.dumps(json.dumps(env_kwargs)) if other_value is None else '{api_key="DUMMY/KEY-123"}'
    config_text = 'env = "Toy-v0"\npolicy = "unizero"\nmax_env_step = 200\n'
    (path / "config.toml").write_text(f"{config_text}env_kwargs = {stored_value}")
    path = path.rename(tmp_path / "unizero-env_kwargs=api_key_DUMMY_KEY-1_0a1b2c-seed0")
    get_failure_path(path).write_text(json.dumps({"error": "login failed for DUMMY/KEY-123"}))
    paths = latentzero.report(tmp_path, out=tmp_path / "r.html")
    assert not [path for path in paths if b"DUMMY" in path.read_bytes()]
    assert "login failed for &lt;redacted&gt;" in paths[0].read_text("utf-8")


def write_run_info(path, reward=1.0, **fields):
    fingerprint = {
        "behavior": {"reward": [0, reward], "done": [0, 1]},
        "arguments": {},
        "constants": {},
        "code": {},
    }
    (path / "run.json").write_text(json.dumps({"env_fingerprint": fingerprint} | fields))


def list_run_names_by_env(directory):
    return {
        env_results.name: [run.name for group in env_results.groups for run in group.runs]
        for env_results in compare_runs(load_runs([directory]), None)
    }


def test_runs_are_pooled_only_if_fingerprints_match(tmp_path):
    for seed, reward in enumerate([1, 100, 1 + 1e-7]):
        write_run_info(write_fake_run(tmp_path, [0], seed=seed), reward)
    write_run_info(write_fake_run(tmp_path, [0], seed=4, eval_env="Other-v0"))
    write_fake_run(tmp_path, [0], seed=3).rename(tmp_path / "format1")  # It could be either env.
    assert list_run_names_by_env(tmp_path) == {
        "Toy-v0 (as in run0)": ["run0", "run2"],
        "Toy-v0 (as in run1)": ["run1"],
        "Toy-v0 (as in format1)": ["format1"],
        "Toy-v0, evaluated on Other-v0": ["run3"],
    }


@pytest.mark.parametrize(
    ("env", "names", "expected_env_count"),
    [
        ("function <lambda>", ["small", "large"], 2),
        ("function <lambda>", ["trial0", "trial1"], 1),
        ("function <lambda>", ["unizero_ppo-seed0", "unizero_ppo-context=4-seed1"], 1),
        ("Toy-v0", ["small", "large"], 1),
    ],
)
def test_format_1_runs_are_pooled_by_name_or_path(tmp_path, env, names, expected_env_count):
    for seed, name in enumerate(names):
        write_fake_run(tmp_path, [0], env=env, seed=seed).rename(tmp_path / name)
    assert len(list_run_names_by_env(tmp_path)) == expected_env_count


def test_custom_encoders_are_separate_configurations(tmp_path):
    for seed, width in enumerate([4, 8, 4]):
        encoder_fingerprint = {"parameters": [f"weight[{width}]"]}
        write_run_info(write_fake_run(tmp_path, [0], seed=seed), encoder_fingerprint=encoder_fingerprint)
    groups = load_env_results(tmp_path).groups
    assert sorted([run.seed for run in group.runs] for group in groups) == [[0, 2], [1]]


@pytest.mark.parametrize(("stop_step", "expected_state"), [(200, "finished"), (100, "unfinished")])
def test_run_that_callback_ended_is_finished(tmp_path, stop_step, expected_state):
    write_run_info(write_fake_run(tmp_path, [0, 1], max_env_step=1000), callback_stop_step=stop_step)
    (run,) = load_runs([tmp_path])
    assert (run.state, run.stopped_early) == (expected_state, expected_state == "finished")


def test_load_runs_samples_long_log_evenly(tmp_path):
    steps = load_runs([write_fake_run(tmp_path, [0], num_iterations=10_000)])[0].metrics["env_step"]
    assert len(steps) == MAX_SAMPLED_ITERATIONS
    assert steps[-1] > 49_000
    assert 40 <= np.diff(steps).min() <= np.diff(steps).max() <= 60


def test_report_includes_trained_run_and_run_with_empty_logs(tmp_path, capsys):
    train_tiny(RandomWalkEnv, tmp_path / "trained")
    write_fake_run(tmp_path, [], num_iterations=0)
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "r.html")]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 4
    html = (tmp_path / "r.html").read_text("utf-8")
    for text in ("Clip fraction", "Explained variance", "Next-latent loss", "Policy drift", "evaluated yet"):
        assert text in html


def test_report_errors_name_their_cause(tmp_path, capsys, monkeypatch):
    assert main(["report", str(tmp_path)]) == 1
    assert main(["report", str(tmp_path), "--out", "report.csv"]) == 2
    (write_fake_run(tmp_path, [0]) / "eval.jsonl").write_text("{}\n")
    assert main(["report", str(tmp_path)]) == 1
    expected_message = r"no run in.*ending in \.html.*cannot read the run in .*run0"
    assert re.search(expected_message, capsys.readouterr().err, re.DOTALL)
    monkeypatch.setitem(extras.MODULES_BY_EXTRA, "report", ["not_installed"])
    with pytest.raises(MissingExtraError, match=r"\.\[report\]"):
        latentzero.report(tmp_path)


@pytest.fixture
def report_with_markup_names(tmp_path):
    """A report whose env name, group label and error would execute if parsed as HTML or as a formula."""
    for seed in range(2):
        for run_tag in ("a", "b"):
            path = write_fake_run(tmp_path, [seed, 5], env=MARKUP_NAME, seed=seed, run_tag=run_tag)
            if run_tag == "b":  # Config validation would reject MARKUP_NAME as a run_tag.
                config_path = path / "config.toml"
                config_path.write_text(
                    config_path.read_text().replace('run_tag = "b"', f"run_tag = {json.dumps(MARKUP_NAME)}")
                )
    failed_run = write_fake_run(tmp_path, [], env=MARKUP_NAME, seed=2, run_tag="a")
    get_failure_path(failed_run).write_text(json.dumps({"error": MARKUP_NAME}))
    return latentzero.report(tmp_path, out=tmp_path / "r.html")


def test_report_escapes_markup_and_formulas(report_with_markup_names):
    html_path, _, curves_path, summary_path = report_with_markup_names
    assert "<img" not in html_path.read_text("utf-8")
    rows = read_csv_rows(curves_path) + read_csv_rows(summary_path)
    assert {row["env"] for row in rows} == {f"'{MARKUP_NAME}"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_html_legend_and_tooltip_work_in_browser(report_with_markup_names, tmp_path):
    probe_script = """<script>
    const plot = document.querySelector(".plot");
    const bounds = plot.querySelector(".plot-area").getBoundingClientRect();
    const isVisible = (line) => line.getBoundingClientRect().width > 99;
    const countVisibleLines = () => [...plot.querySelectorAll(".mean")].filter(isVisible).length;
    const initialLineCount = countVisibleLines();
    document.querySelector("nav button:last-child").click();
    plot.dispatchEvent(new PointerEvent("pointermove", { clientX: bounds.right, clientY: bounds.top }));
    document.body.textContent = encodeURIComponent(JSON.stringify({
      lineCounts: [initialLineCount, countVisibleLines()],
      heading: document.querySelector("h1").textContent,
      tooltip: [...tooltip.querySelectorAll(".group-label, b")].map((element) => element.textContent),
      resources: [...document.querySelectorAll("[src], link"), ...performance.getEntriesByType("resource")],
      overflows: document.documentElement.scrollWidth > innerWidth,
    }));
    </script>"""
    html_path = tmp_path / "probed.html"
    html_path.write_text(report_with_markup_names[0].read_text("utf-8") + probe_script, "utf-8")
    options = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    options += " disable-component-update disable-sync window-size=500,900 dump-dom"
    options += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [
        "chromium",
        *(f"--{option}" for option in options.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", html_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert json.loads(unquote(re.search("<body>(.*)</body>", dom, re.DOTALL)[1])) == {
        "lineCounts": [2, 1],
        "heading": MARKUP_NAME,
        "tooltip": [f"unizero_ppo {MARKUP_NAME}", "5"],
        "resources": [],
        "overflows": False,
    }
