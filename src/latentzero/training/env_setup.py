"""Preparing a run's envs: their factories, the check that they are the stored run's, and their instances."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from latentzero.config.schema import Config
from latentzero.core.specs import ObservationKinds, deserialize_specs, get_observation_kinds
from latentzero.envs import fingerprint
from latentzero.envs.factory import EnvFactory, EnvLike
from latentzero.envs.instances import open_training_envs
from latentzero.envs.profiling import profile_env
from latentzero.envs.timestep import BatchedEnv
from latentzero.inference.agent_file import read_agent_file
from latentzero.inference.evaluation import MAX_EVAL_ENVS, select_run_kwargs
from latentzero.runs.run_directory import AGENT_FILE, RunDirectory, RunInfo
from latentzero.runs.serialization import CorruptFileError
from latentzero.training.collector import Collector


def _get_observation_kinds(user_config: Config, run_directory: RunDirectory) -> ObservationKinds:
    """A stored run keeps the kinds and dtypes that it was trained with, whatever the current defaults."""
    if not run_directory.overwrite:
        with suppress(CorruptFileError):  # A new run has no agent file.
            metadata = read_agent_file(run_directory.path / AGENT_FILE).metadata
            return get_observation_kinds(deserialize_specs(metadata["specs"]))
    return user_config.observation_kinds


class EnvSetup:
    def __init__(
        self, env: EnvLike | None, eval_env: EnvLike | None, user_config: Config, run_directory: RunDirectory
    ) -> None:
        """`env` and `eval_env` default to the ids in `user_config`."""
        self.run_directory = run_directory
        kinds = _get_observation_kinds(user_config, run_directory)
        self.factory = EnvFactory(env or user_config.env, user_config.env_kwargs, kinds)
        self.eval_factory = None
        if eval_env := eval_env or user_config.eval_env:
            kinds = get_observation_kinds(self.factory.specs)
            self.eval_factory = EnvFactory(eval_env, select_run_kwargs(user_config, eval_env), kinds)
            self.eval_factory.check_specs(self.factory.specs)

    def probe_envs(self, config: Config, run_info: RunInfo) -> RunInfo:
        """Return `run_info` with the envs' fingerprints, or raise if the stored run has other envs."""
        self.profile = profile_env(self.factory, config.n_envs)
        eval_profile = self.eval_factory and profile_env(self.eval_factory, config.n_envs)
        current = dict(self.profile.fingerprint)
        current_eval = dict(eval_profile.fingerprint) if eval_profile else None
        self.run_directory.check_fingerprints(current, current_eval)
        self.has_edits = fingerprint.has_edits(run_info.env_fingerprint, current)
        return replace(run_info, env_fingerprint=current, eval_env_fingerprint=current_eval)

    @contextmanager
    def open_envs(self, config: Config, num_threads: int) -> Iterator[tuple[BatchedEnv, BatchedEnv]]:
        """Yield the training envs and the evaluation envs."""
        num_eval_envs = min(config.n_evaluator_episode, MAX_EVAL_ENVS)
        with open_training_envs(
            self.factory, self.profile, config, num_eval_envs, num_threads, self.eval_factory
        ) as envs:
            yield envs

    def check_replay(self, collector: Collector) -> None:
        """Raise if an edit that the probe missed changes episodes in the restored replay."""
        if self.has_edits and self.profile.is_repeatable:
            self.run_directory.check_same("env", collector.find_replay_difference())
