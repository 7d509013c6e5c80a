"""The API reference matches the docstrings, and the logs page lists every key that runs log."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest
from helpers.envs import RandomWalkEnv
from helpers.runs import train_tiny

import latentzero
from latentzero.inference.evaluation import Evaluation
from latentzero.reporting.charts import DIAGNOSTICS
from latentzero.training import model_accuracy

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def find_undocumented_keys(keys):
    page = (DOCS_DIRECTORY / "logs.md").read_text(encoding="utf-8")
    documented = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| ([^|]*)", page))))
    return {key for key in keys if not {key, re.sub(r"^(imagined|reanalysed)_", "", key)} & documented}


def test_api_page_matches_the_docstrings():
    expected = runpy.run_path(str(DOCS_DIRECTORY / "make_api.py"))["render_page"]()
    assert (DOCS_DIRECTORY / "api.md").read_text(encoding="utf-8") == expected, "run python docs/make_api.py"
    assert all(f"\n## `{name}`\n" in expected for name in latentzero.__all__)


@pytest.mark.parametrize(
    ("env", "make_overrides"),
    [
        ("Masked-v0", partial(dict, rollout_steps=16)),
        ("Walk-v0", partial(dict, threads=2, model={"value_weight": 0, "anchor_weight": 0})),
        (
            "Walk-v0",
            lambda: {
                "dataset": latentzero.collect_episodes(lambda _: 1, RandomWalkEnv, steps=32),
                "offline": {"cloning_iterations": 1, "iterations": 1},
            },
        ),
    ],
    ids=["masks", "concurrent", "dataset"],
)
def test_logs_page_lists_every_logged_key(tmp_path, monkeypatch, policy, env, make_overrides):
    monkeypatch.setattr(model_accuracy, "MEASUREMENT_INTERVAL", 1)
    run = train_tiny(env, tmp_path, policy, max_env_step=32, **make_overrides())
    assert not find_undocumented_keys(set().union(*run.metrics, *run.evaluations))


def test_logs_page_lists_every_evaluation_field_and_charted_key():
    charted_keys = set().union(*DIAGNOSTICS.values()) - {"mean_return", "mean_length"}
    assert find_undocumented_keys({*Evaluation._fields, *charted_keys, "unknown"}) == {"unknown"}
