import runpy
from functools import partial
from pathlib import Path
from statistics import fmean

import optuna
from helpers.runs import TINY_CONFIG

import latentzero

EXAMPLE_PATH = Path(__file__).parents[1] / "examples" / "optuna_tuning.py"


def test_pruned_trial_ends_at_first_evaluation_and_other_trial_completes(tmp_path):
    run_trial = runpy.run_path(str(EXAMPLE_PATH))["run_trial"]
    objective = partial(run_trial, output_directory=tmp_path, **TINY_CONFIG | {"max_env_step": 80})
    study = optuna.create_study(direction="maximize")
    study.optimize(objective, n_trials=1)
    study.pruner = optuna.pruners.ThresholdPruner(lower=1000)
    study.optimize(objective, n_trials=1)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    completed, pruned = (latentzero.Run(tmp_path / f"trial{index}").evaluations for index in range(2))
    assert (completed[-1]["env_step"], pruned[-1]["env_step"]) == (80, 16)
    assert study.best_value == fmean(completed[-1]["returns"])
