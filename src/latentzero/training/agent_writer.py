"""Writing a run's agent files, so that a resume never replaces one with an older or a worse agent.

A crash can leave these files ahead of the last checkpoint, so each is compared with its own metadata.
"""

from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from latentzero.config.secrets import redact_secrets
from latentzero.inference.agent import Agent
from latentzero.inference.agent_file import read_agent_file, save_agent
from latentzero.runs.run_directory import AGENT_FILE, BEST_AGENT_FILE, Run
from latentzero.runs.serialization import CorruptFileError, save_tensors


class AgentRecord(NamedTuple):
    env_step: int
    mean_return: float | None  # None if these weights were not evaluated. A game's best agent has its rating.


class AgentWriter:
    """Create it before the logs are truncated to the checkpoint."""

    def __init__(self, run_path: Path) -> None:
        self.run_path = run_path
        self.latest, self.best = self._read_record(AGENT_FILE), self._read_record(BEST_AGENT_FILE)

    def _read_record(self, file_name: str) -> AgentRecord | None:
        try:
            file = read_agent_file(self.run_path / file_name)
        except CorruptFileError:  # It is missing or unusable, so any agent may replace it.
            return None
        metadata: dict[str, Any] = file.metadata
        if "mean_return" not in metadata:  # Format 1 has it only in the log, and may hold credentials.
            returns = {record["env_step"]: record["returns"] for record in Run(self.run_path).evaluations}
            logged_returns = returns.get(metadata["env_step"])
            metadata["mean_return"] = fmean(logged_returns) if logged_returns else None
            metadata["config"]["env_kwargs"] = redact_secrets(metadata["config"].get("env_kwargs", {}))
            save_tensors(file.path, "agent", file.tensors, metadata)
        return AgentRecord(metadata["env_step"], metadata["mean_return"])

    def save_latest(self, agent: Agent, record: AgentRecord, is_final: bool) -> None:
        """A run can finish before the step of an earlier attempt. Its agent then needs a higher return."""
        stored = self.latest
        if stored is None or record.env_step >= stored.env_step or (is_final and _is_better(record, stored)):
            save_agent(agent, self.run_path / AGENT_FILE, *record)
            self.latest = record
            if self.best is None or self.best.mean_return is None:  # The first evaluation may be far away.
                self.save_if_best(agent, record)

    def save_if_best(self, agent: Agent, record: AgentRecord) -> None:
        if self.best is None or not _is_better(self.best, record):
            save_agent(agent, self.run_path / BEST_AGENT_FILE, *record)
            self.best = record


def _is_better(first: AgentRecord, second: AgentRecord) -> bool:
    first_return, second_return = first.mean_return, second.mean_return
    return first_return is not None and second_return is not None and first_return > second_return
