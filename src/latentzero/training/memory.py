"""Estimating a run's memory, so that one that cannot fit is rejected before it starts."""

import psutil
import torch

from latentzero.config.schema import Config
from latentzero.core.errors import SettingError
from latentzero.core.hardware import get_available_memory
from latentzero.core.specs import EnvSpecs
from latentzero.core.step_batch import get_bytes_per_step


def check_memory(config: Config, specs: EnvSpecs, device: torch.device, dataset_rows: int = 0) -> int:
    """Return the bytes that replay will grow to. Raise SettingError if the run cannot fit."""
    capacity = config.replay.capacity
    if device.type == "cuda":
        available_bytes, step_count = torch.cuda.mem_get_info(device)[0], capacity
    else:  # Pages are committed only when written, and a step that ends an episode takes two rows.
        available_bytes, step_count = (
            get_available_memory(),
            min(capacity, dataset_rows + 2 * config.max_env_step),
        )
    bytes_per_step = get_bytes_per_step(specs)
    replay_bytes, reserved_bytes = step_count * bytes_per_step, capacity * bytes_per_step
    if replay_bytes > available_bytes or reserved_bytes > max(available_bytes, psutil.virtual_memory().total):
        raise SettingError(
            f"replay.capacity: {capacity:,} steps need {reserved_bytes / 1e9:.1f} GB, "
            f"and {available_bytes / 1e9:.1f} GB are available"
        )
    for description, working_bytes in _estimate_working_memory(config, specs).items():
        if replay_bytes + working_bytes > available_bytes:
            raise SettingError(
                f"{description} needs about {working_bytes / 1e9:.1f} GB beside replay's "
                f"{replay_bytes / 1e9:.1f} GB, and {available_bytes / 1e9:.1f} GB are available"
            )
    return replay_bytes


def _estimate_working_memory(config: Config, specs: EnvSpecs) -> dict[str, int]:
    """The peak bytes of each phase, under a description that starts with the settings that determine it."""
    model, imagination = config.model, config.imagination
    observation_size = sum(spec.size for spec in specs.observations)
    rollout_bytes = config.n_envs * config.rollout_steps * (40 * observation_size + 64 * model.hidden)
    imagines = "imagination" not in config.unused_sections and imagination.rounds > 0
    imagined_step_count = imagines * imagination.starts * imagination.siblings * imagination.horizon
    weight_count = (8 * model.layers + 2) * model.width**2 + model.hidden * (4 * model.width + model.hidden)
    token_count = max(model.batch_size // config.sequence_length, 1) * (
        config.sequence_length + config.context
    )
    return {
        "n_envs, rollout_steps: a rollout": rollout_bytes,
        "imagination: a batch of these starts, siblings and horizon": (
            12 * imagined_step_count * (model.width + model.hidden)
        ),
        "model: training at this width, hidden, layers and batch_size": (
            24 * weight_count + 100 * token_count * (model.layers * model.width + model.hidden)
        ),
    }
