"""Identifying a custom encoder, so that a run is not resumed or returned for a different one.

Trainable weights are left out, because they are random unless the caller seeds them.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from latentzero.model.encoders.custom import CustomEncoderWrapper
from latentzero.runs.serialization import compute_checksum

OUTPUT_TOLERANCE = 0.03  # relative to the norm. It allows for bfloat16 arithmetic on another CPU.


def compute_encoder_fingerprint(model: nn.Module) -> dict[str, Any] | None:
    """Return JSON data for the custom encoder of a newly built `model`, or None if it has none."""
    wrapper = next((module for module in model.modules() if isinstance(module, CustomEncoderWrapper)), None)
    if wrapper is None:
        return None
    parameters = dict(wrapper.module.named_parameters())
    frozen_weights = {
        name: value.detach().cpu() for name, value in parameters.items() if not value.requires_grad
    }
    return {
        "parameters": [f"{name}{list(value.shape)}" for name, value in parameters.items()],
        "frozen_weights": compute_checksum(frozen_weights, ""),
        "output": _compute_reference_output(copy.deepcopy(wrapper).cpu()),
    }


@torch.no_grad()
def _compute_reference_output(wrapper: CustomEncoderWrapper) -> list[float]:
    """Run the module with fixed weights on a fixed input, which reveals a change to its `forward`."""
    rng = np.random.RandomState(0)  # Its stream is the same in every NumPy release.
    for name, tensor in wrapper.state_dict().items():
        if name.endswith("_extra_state") or not tensor.is_floating_point():
            continue
        if tensor.dim() > 1:
            values = rng.normal(0, tensor.shape[1:].numel() ** -0.5, tensor.shape)
        else:  # Positive, because it may be a variance.
            values = rng.uniform(0.1, 1, tensor.shape)
        tensor.copy_(torch.as_tensor(values))
    observation = tuple(
        torch.as_tensor(rng.randint(0, 1 if spec.kind == "categorical" else 3, (2, *spec.shape)))
        for spec in wrapper.specs
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        output = wrapper(observation) - wrapper.projection.bias
    return output[:, :8].flatten().double().nan_to_num(0, 0, 0).tolist()


def describe_encoder_difference(stored: dict[str, Any] | None, current: dict[str, Any] | None) -> str | None:
    """Return None for the same encoder. A missing encoder is reported when the weights are loaded."""
    if stored is None or current is None:
        return None
    if changed_names := set(stored["parameters"]) ^ set(current["parameters"]):
        return f"these parameters are in only one of the two: {', '.join(sorted(changed_names)[:6])}"
    if stored["frozen_weights"] != current["frozen_weights"]:
        return "its frozen weights differ (random ones need a seed)"
    distance = np.linalg.norm(np.subtract(stored["output"], current["output"]))
    if distance > OUTPUT_TOLERANCE * np.linalg.norm(stored["output"]):
        return "it computes another output from the same weights"
    return None
