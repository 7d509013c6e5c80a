"""The agent file: weights, normalizers, env specs and config in one safetensors file."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from latentzero.config import parsing
from latentzero.config.secrets import redact_config
from latentzero.core import hardware
from latentzero.core.errors import RunError, SettingError
from latentzero.core.specs import EnvSpecs, deserialize_specs
from latentzero.inference.agent import Agent
from latentzero.model.factory import make_world_model
from latentzero.model.world_model import WorldModel
from latentzero.runs.migrations.upgrade import upgrade_agent
from latentzero.runs.run_directory import AGENT_FILE
from latentzero.runs.serialization import TensorFile, load_tensors, save_tensors


class LoadedAgent(Agent):
    """An agent from a file, which may have come from someone else."""

    source_directory: Path  # No env module is imported from it unless the caller names the env.


def serialize_specs(specs: EnvSpecs) -> dict[str, Any]:
    return dataclasses.asdict(specs)


def save_agent(agent: Agent, path: Path, env_step: int, mean_return: float | None = None) -> None:
    """`mean_return` is the result of the evaluation of these weights, if there was one."""
    metadata = {
        "config": parsing.to_flat_config(redact_config(agent.config)),
        "specs": serialize_specs(agent.specs),
        "action_rule": agent.action_rule,
        "env_step": env_step,
        "mean_return": mean_return,
    }
    save_tensors(path, "agent", agent.model.state_dict(), metadata)


def read_agent_file(path: Path) -> TensorFile:
    """Read and verify an agent file, and migrate it to the current format."""
    return upgrade_agent(load_tensors(path, "agent"))


def load(
    path: str | os.PathLike[str],
    *,
    simulations: int | None = None,
    encoder: nn.Module | None = None,
    device: str = "cpu",
) -> Agent:
    """Load an agent file, or the latest agent of a run directory.

    Args:
        simulations: Search simulations per action; 0 acts from the policy without search. The default
            is the number used for evaluation during training.
        encoder: For an agent trained with a custom encoder, a module of the same architecture. A copy of
            it receives the stored weights.
        device: "cpu", "cuda", "cuda:N" or "auto".
    """
    path = Path(path).expanduser()
    agent_path = path / AGENT_FILE if path.is_dir() else path
    if not agent_path.is_file():
        raise FileNotFoundError(f"there is no agent at {agent_path}")
    file = read_agent_file(agent_path)
    config = parsing.validate_config(file.metadata["config"])
    specs = deserialize_specs(file.metadata["specs"])
    with torch.random.fork_rng(devices=[]):
        model = make_world_model(specs, config, encoder)
    load_weights(model, file.tensors, agent_path)
    model.requires_grad_(False).to(hardware.resolve_device(device))
    agent = LoadedAgent(model, specs, config, simulations, file.metadata.get("action_rule", "greedy"))
    agent.source_directory = agent_path.absolute().parent
    return agent


def load_weights(model: WorldModel, weights: dict[str, torch.Tensor], source_path: Path | str) -> None:
    has_custom_encoder = any(name.startswith("encoder.custom.") for name in weights)
    if has_custom_encoder != model.encoder.has_custom_module:
        hint = (
            "with a custom encoder; pass a module with the same architecture as encoder="
            if has_custom_encoder
            else "without a custom encoder, but one was passed"
        )
        raise SettingError(f"encoder: {source_path} was trained {hint}")
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        if not has_custom_encoder:
            raise RunError(f"the weights in {source_path} do not match the model: {error}") from None
        raise SettingError(f"encoder: it does not match the weights in {source_path}: {error}") from None
