"""Applying the migrations that a file's format version needs, in order.

To change a released format, increment `serialization.FORMAT_VERSION`, write a module like `format1` for
the previous version, and add it to `MIGRATIONS`.
"""

from collections.abc import Sequence
from typing import Protocol

from latentzero.config import parsing
from latentzero.config.schema import Config
from latentzero.core.specs import EnvSpecs
from latentzero.runs.migrations import format1
from latentzero.runs.serialization import FORMAT_VERSION, TensorFile


class Migration(Protocol):
    """A module that converts one format version to the next."""

    def migrate_config(self, values: parsing.FlatConfig) -> parsing.FlatConfig: ...

    def migrate_agent(self, file: TensorFile) -> TensorFile: ...

    def migrate_checkpoint(
        self, file: TensorFile, config: Config, trainable_names: Sequence[str]
    ) -> TensorFile: ...

    def migrate_replay_segment(self, file: TensorFile, specs: EnvSpecs) -> TensorFile: ...


MIGRATIONS: dict[int, Migration] = {1: format1}  # By the version that each reads.


def _list_migrations(format_version: int) -> list[Migration]:
    return [MIGRATIONS[version] for version in range(format_version, FORMAT_VERSION)]


def upgrade_config(stored_values: parsing.FlatConfig, format_version: int) -> parsing.FlatConfig:
    """Upgrade the settings of a `config.toml` or an agent file."""
    values = stored_values
    for migration in _list_migrations(format_version):
        values = migration.migrate_config(values)
    # A migration may add a setting that does not apply to this run, which validation would reject.
    applicable = parsing.filter_applicable(parsing.parse_config(values), values)
    return {name: value for name, value in values.items() if name in stored_values or name in applicable}


def upgrade_agent(file: TensorFile) -> TensorFile:
    for migration in _list_migrations(file.format_version):
        file = migration.migrate_agent(file)
    metadata = file.metadata | {"config": upgrade_config(file.metadata["config"], file.format_version)}
    return file._replace(format_version=FORMAT_VERSION, metadata=metadata)


def upgrade_checkpoint(file: TensorFile, config: Config, trainable_names: Sequence[str]) -> TensorFile:
    """Upgrade a checkpoint's state file.

    Args:
        config: The run's config.
        trainable_names: The live model's trainable parameters, in `named_parameters()` order. Only those
            of a custom encoder are read: the file does not record their order.
    """
    for migration in _list_migrations(file.format_version):
        file = migration.migrate_checkpoint(file, config, trainable_names)
    return file._replace(format_version=FORMAT_VERSION)


def upgrade_replay_segment(file: TensorFile, specs: EnvSpecs) -> TensorFile:
    """Segments are never rewritten, so one checkpoint can list segments of several versions."""
    for migration in _list_migrations(file.format_version):
        file = migration.migrate_replay_segment(file, specs)
    return file._replace(format_version=FORMAT_VERSION)
