"""Compare a sweep's jobs with their stored runs, before any job starts."""

from latentzero.config import parsing
from latentzero.config.secrets import redact_errors
from latentzero.envs.fingerprint import has_edits
from latentzero.runs.run_directory import EVAL_LOG_FILE, RunDirectory, RunInfo
from latentzero.runs.status import get_failure_path, is_finished, read_last_record
from latentzero.sweeps.grid import Job
from latentzero.training.env_setup import EnvSetup


def select_pending_jobs(jobs: list[Job], overwrite: bool) -> list[Job]:
    """Return the jobs to start, each with the config that `train` will use.

    Raise `RunError` if a stored run has other settings or another env, unless `overwrite` is set.
    """
    pending_jobs = []
    probe_results: dict[str, RunInfo] = {}  # Probing steps the env, so it is done once for all its runs.
    for job in jobs:
        run_directory, user_config = RunDirectory(job.path, overwrite), job.user_config
        run_directory.check_resumable(user_config)
        config, stored = run_directory.resolve_config(user_config, job.specs, job.vector_size)
        job, needs_replay_check = job._replace(config=config), False
        if stored.env_fingerprint is not None:
            key = repr(
                (job.env, job.eval_env, user_config.env_kwargs, config.observation_kinds, config.n_envs)
            )
            if key not in probe_results:
                with redact_errors(user_config.env_kwargs):
                    env_setup = EnvSetup(job.env, job.eval_env, user_config, run_directory)
                    probe_results[key] = env_setup.probe_envs(config, stored)
            current = probe_results[key]
            run_directory.check_fingerprints(current.env_fingerprint, current.eval_env_fingerprint)
            # The probe may have missed an edit's effect, so `train` must re-simulate stored episodes. Without
            # its callback, though, a run that a callback ended would continue.
            is_edited = has_edits(stored.env_fingerprint, current.env_fingerprint)
            has_source = bool(config.dataset or config.init_from)  # Only `train` compares its content.
            needs_replay_check = (is_edited or has_source) and stored.callback_stop_step is None
        if overwrite or needs_replay_check or not is_job_finished(job, stored.callback_stop_step):
            pending_jobs.append(job)
    return pending_jobs


def is_job_finished(job: Job, callback_stop_step: int | None = None) -> bool:
    last_evaluation = read_last_record(job.path / EVAL_LOG_FILE)
    return is_finished(parsing.to_flat_config(job.config), last_evaluation, callback_stop_step)


def delete_stored_runs(jobs: list[Job]) -> None:
    """Delete all of them at once, so that an interrupted sweep never has both old and new runs."""
    for job in jobs:
        RunDirectory(job.path).delete_run()
        get_failure_path(job.path).unlink(missing_ok=True)
