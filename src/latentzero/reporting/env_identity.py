"""Partition runs by env, so that runs on different envs are never pooled as seeds."""

import json
import re
from collections import defaultdict
from pathlib import PurePosixPath

from latentzero.envs.fingerprint import describe_difference
from latentzero.reporting.log_reader import RunRecord


def partition_by_env(runs: list[RunRecord]) -> dict[str, list[RunRecord]]:
    """Return the runs of each env, by a distinct display name."""
    runs_by_name: dict[str, list[RunRecord]] = defaultdict(list)
    for run in runs:
        runs_by_name[_format_env_name(run)].append(run)
    runs_by_env = {}
    for name in sorted(runs_by_name):
        clusters = _cluster_runs(runs_by_name[name])
        for cluster in clusters:
            runs_by_env[f"{name} (as in {cluster[0].name})" if len(clusters) > 1 else name] = cluster
    return runs_by_env


def _format_env_name(run: RunRecord) -> str:
    name = run.config["env"]
    if env_kwargs := run.config.get("env_kwargs"):
        name += f" {json.dumps(env_kwargs, sort_keys=True, ensure_ascii=False)}"
    return f"{name}, evaluated on {run.config['eval_env']}" if "eval_env" in run.config else name


def _cluster_runs(runs: list[RunRecord]) -> list[list[RunRecord]]:
    """Split runs that have the same env name. Fingerprints match within a tolerance, so they have no hash."""
    clusters: list[list[RunRecord]] = []
    is_name_ambiguous = "<lambda>" in runs[0].config["env"]

    def has_same_env(run: RunRecord, other: RunRecord) -> bool:
        if run.fingerprints and other.fingerprints:
            return run.fingerprints == other.fingerprints or not any(
                map(describe_difference, run.fingerprints, other.fingerprints, strict=True)
            )
        return not is_name_ambiguous or _get_experiment_path(run) == _get_experiment_path(other)

    for run in sorted(runs, key=lambda run: run.fingerprints is None):
        matches = (cluster for cluster in clusters if all(has_same_env(run, other) for other in cluster))
        if cluster := next(matches, None):
            cluster.append(run)
        else:
            clusters.append([run])
        is_name_ambiguous |= len(clusters) > 1
    return clusters


def _get_experiment_path(run: RunRecord) -> str:
    """Return a sweep's directory, or else the run's path without its seed."""
    path = PurePosixPath(run.name)
    if path.name.startswith(run.config["policy"]) and path.name.endswith(f"-seed{run.seed}"):
        return str(path.parent)
    return re.sub(rf"(?<!\d){run.seed}(?=\D*$)", "*", run.name)
