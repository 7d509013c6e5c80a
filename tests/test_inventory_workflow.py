"""The example that goes from logs to a served agent runs, with tiny settings."""

import importlib
from pathlib import Path

import pytest
from helpers.runs import make_tiny_config

import latentzero


@pytest.mark.filterwarnings("ignore:.*Overriding environment Inventory-v0")
def test_workflow_runs_every_stage(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    settings = make_tiny_config(
        max_env_step=None, quiet=True, offline={"cloning_iterations": 2, "iterations": 2}
    )
    returns = importlib.import_module("inventory_workflow").run_workflow(tmp_path, 300, 16, **settings)
    assert len(returns) == 5
    assert all(value < 0 for value in returns.values())
    assert latentzero.Run(tmp_path / "offline").config.max_env_step == 0
    tuned = latentzero.Run(tmp_path / "tuned").config
    assert (tuned.init_from, tuned.env_kwargs) == (str(tmp_path / "offline"), {"mean_demand": 7})
