"""What a run starts from: the agent of `init_from`, and the episodes of `dataset`."""

from dataclasses import replace
from pathlib import Path

from latentzero.config.schema import IN_MEMORY_DATASET, Config
from latentzero.core.errors import SettingError
from latentzero.core.specs import get_observation_kinds
from latentzero.data.dataset import Dataset, DatasetLike
from latentzero.envs.factory import EnvFactory
from latentzero.runs.progress import ProgressReporter
from latentzero.runs.run_directory import RunDirectory, RunInfo
from latentzero.training.eval_budget import EvalBudget
from latentzero.training.learner import Learner
from latentzero.training.source_agent import SourceAgent, find_agent_file


class Initializer:
    def __init__(self, user_config: Config, run_directory: RunDirectory, run_path: Path) -> None:
        """`run_path` is the directory of rank 0."""
        self.user_config, self.run_directory = user_config, run_directory
        self.source: SourceAgent | None = None
        self.dataset: Dataset | None = None
        if user_config.init_from:
            path = find_agent_file(user_config.init_from)
            # A checkpoint has all the weights, so a run outlives its source.
            if path.exists() or run_directory.overwrite or not run_directory.has_results():
                self.source = SourceAgent(path, run_path)

    def get_env_config(self) -> Config:
        """The user's config, with observations read as the source agent reads them."""
        if self.source is None:
            return self.user_config
        kinds = get_observation_kinds(self.source.specs)
        return self.user_config.model_copy(update={"observation_kinds": kinds})

    def resolve_config(
        self, factory: EnvFactory, episodes: DatasetLike | None, has_custom_encoder: bool
    ) -> tuple[Config, RunInfo]:
        """As `RunDirectory.resolve_config`. It also reads the dataset: `episodes`, or the config's."""
        inherited_values = None
        if self.source:
            self.source.check_specs(factory.specs)
            inherited_values = self.source.get_inherited_settings(self.user_config)
        config, run_info = self.run_directory.resolve_config(
            self.user_config, factory.specs, factory.vector_size, has_custom_encoder, inherited_values
        )
        if self.source:
            self._check_same("init_from", run_info.init_from_fingerprint, self.source.fingerprint)
            run_info = replace(run_info, init_from_fingerprint=self.source.fingerprint)
        if config.dataset:
            if episodes is None and config.dataset == IN_MEMORY_DATASET:
                raise SettingError(
                    "dataset: these settings are of a run on episodes from Python; pass them again"
                )
            source = config.dataset if episodes is None else episodes
            self.dataset = Dataset(
                source, factory.specs, config.n_envs, clip_rewards=bool(factory.ale_kwargs)
            )
            self._check_same("dataset", run_info.dataset_fingerprint, self.dataset.fingerprint)
            run_info = replace(run_info, dataset_fingerprint=self.dataset.fingerprint)
            config = self._fit_replay_capacity(config, self.dataset)
        return config, run_info

    def _check_same(self, name: str, stored: str | None, current: str) -> None:
        if stored not in (None, current):
            self.run_directory.check_same(name, f"expected {stored}, got {current}")

    def _fit_replay_capacity(self, config: Config, dataset: Dataset) -> Config:
        min_capacity = config.n_envs * (dataset.max_ring_size + 1)  # Each env stores a first step after it.
        if config.replay.capacity >= min_capacity:
            return config
        if "capacity" in self.user_config.replay.model_fields_set:
            raise SettingError(
                f"replay.capacity: expected at least {min_capacity:,} to hold the dataset's episodes "
                f"with n_envs={config.n_envs}, got {config.replay.capacity:,}"
            )
        replay = config.replay.model_copy(update={"capacity": min_capacity + config.replay.capacity})
        return config.model_copy(update={"replay": replay})

    def get_dataset_row_count(self) -> int:
        return self.dataset.step_count + len(self.dataset.lengths) if self.dataset else 0

    def load_weights(self, learner: Learner) -> None:
        if self.source:
            learner.inherited_steps = self.source.load_into(learner.model)
            learner.update_average()

    def load_dataset(
        self, learner: Learner, budget: EvalBudget, reporter: ProgressReporter, is_resumed: bool
    ) -> None:
        """A resumed run has the episodes from its checkpoint, so it only releases them."""
        dataset, self.dataset = self.dataset, None
        if dataset and not is_resumed:
            reporter.info(f"Dataset: {dataset.fingerprint}, with a mean return of {dataset.mean_return:.4g}.")
            budget.add_training_lengths(dataset.lengths)
            learner.add_dataset(dataset)
            learner.update_average()
