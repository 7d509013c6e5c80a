"""Reinforcement learning on a transformer world model, improved by PPO or by tree search."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from latentzero.config.typed_settings import Settings
    from latentzero.core.errors import LatentZeroError
    from latentzero.data.episodes import Episode
    from latentzero.envs.factory import make_env
    from latentzero.inference.agent import Agent
    from latentzero.inference.agent_file import load
    from latentzero.inference.collection import collect_episodes
    from latentzero.inference.evaluation import evaluate
    from latentzero.inference.model_env import make_model_env
    from latentzero.inference.onnx_export import export
    from latentzero.inference.terminal_play import play
    from latentzero.inference.video import record
    from latentzero.reporting.report import report
    from latentzero.runs.run_directory import Run
    from latentzero.sweeps.scheduler import SweepError, sweep
    from latentzero.training.api import train
    from latentzero.training.callbacks import Event
    from latentzero.training.dataset_export import export_dataset

__all__ = [
    "Agent",
    "Episode",
    "Event",
    "LatentZeroError",
    "Run",
    "Settings",
    "SweepError",
    "collect_episodes",
    "evaluate",
    "export",
    "export_dataset",
    "load",
    "make_env",
    "make_model_env",
    "play",
    "record",
    "report",
    "sweep",
    "train",
]

# Public name -> module. Each is imported on first use, so `latentzero --help` does not import PyTorch.
_LAZY_IMPORTS = {
    "Agent": "inference.agent",
    "Episode": "data.episodes",
    "Event": "training.callbacks",
    "LatentZeroError": "core.errors",
    "Run": "runs.run_directory",
    "Settings": "config.typed_settings",
    "SweepError": "sweeps.scheduler",
    "collect_episodes": "inference.collection",
    "evaluate": "inference.evaluation",
    "export": "inference.onnx_export",
    "export_dataset": "training.dataset_export",
    "load": "inference.agent_file",
    "make_env": "envs.factory",
    "make_model_env": "inference.model_env",
    "play": "inference.terminal_play",
    "record": "inference.video",
    "report": "reporting.report",
    "sweep": "sweeps.scheduler",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'latentzero' has no attribute {name!r}")
    return getattr(import_module(f"latentzero.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
