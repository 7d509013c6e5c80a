"""Tune two settings on CartPole with Optuna, pruning trials whose evaluations fall behind.

pip install optuna
python examples/optuna_tuning.py --trials 20 --max-env-step 10000
latentzero report runs/optuna
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp
from typing import Any

import optuna

import latentzero

EVALUATIONS_PER_TRIAL = 5


def run_trial(trial: optuna.Trial, output_directory: Path, max_env_step: int, **settings: Any) -> float:
    """Return the mean return of the trial's last evaluation."""

    def prune_if_behind(event: latentzero.Event) -> bool:
        if event.kind != "evaluation":
            return False
        trial.report(fmean(event.line["returns"]), event.env_step)
        return event.env_step < max_env_step and trial.should_prune()  # True saves the run and ends it.

    run = latentzero.train(
        "CartPole-v1",
        policy="unizero_ppo",
        learning_rate=trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
        ppo={"clip_ratio": trial.suggest_float("clip_ratio", 0.1, 0.4)},
        max_env_step=max_env_step,
        eval_every=max_env_step // EVALUATIONS_PER_TRIAL,
        callback=prune_if_behind,
        out=output_directory / f"trial{trial.number}",
        quiet=True,
        **settings,
    )
    last_evaluation = run.evaluations[-1]
    if last_evaluation["env_step"] < max_env_step:
        raise optuna.TrialPruned
    return fmean(last_evaluation["returns"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune two settings on CartPole with Optuna.")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--max-env-step", type=int, default=10_000)
    parser.add_argument("--out", type=Path, default=Path("runs/optuna"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    study_directory = Path(mkdtemp(prefix="study-", dir=arguments.out))  # Trial numbers restart at 0.
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )
    objective = partial(run_trial, output_directory=study_directory, max_env_step=arguments.max_env_step)
    study.optimize(objective, n_trials=arguments.trials)
    best_directory = study_directory / f"trial{study.best_trial.number}"
    print(f"Best return {study.best_value:.4g} with {study.best_params}, in {best_directory}")


if __name__ == "__main__":
    main()
