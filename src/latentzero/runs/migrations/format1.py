"""Format 1 to format 2.

Format 2 renames state-dict keys and metadata, and stores optimizer state and replay arrays by name. Format 1
stored them by position, so the orders below describe those files and must not follow changes to the model.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latentzero.config.parsing import FlatConfig
from latentzero.config.schema import Config
from latentzero.core.errors import RunError, SettingError
from latentzero.core.specs import EnvSpecs
from latentzero.runs.serialization import TensorFile

# Each setting that format 2 added, by dotted name, with the value that reproduces format 1's behavior.
# A run gets only those that apply to it.
ADDED_SETTINGS: FlatConfig = {
    "averaging_fraction": 0.0,
    "ppo.rollout_weight": 1.0,
    "early_update_steps": 0,
    "novelty_weight": 0.0,
    "overlap_updates": False,
    "precondition": False,
    "ppo.entropy_decay_steps": 0,
    "imagination.pathwise_weight": 0.0,
    "model.keypoints": 0,
    "model.mixture_components": 3,
    "model.noise_scale": 0.0,
    "model.categorical_skip": False,
    "model.board_channels": 0,
    "model.conditional_reward": False,
    "model.downweight_noise": False,
    "model.reconstruction_weight": 0.0,
    "search.average_actions": False,
    "search.q_floor": 0.0,
    "search.random_action_rate": 0.0,
    "search.reanalyze": True,
    "search.weight_subtrees": False,
    "model.disagreement_weight": 0.0,
}

# (pattern, replacement), applied in order. A pattern matches whole components at the start of a key, so the
# keys inside a custom encoder are never renamed.
WEIGHT_RENAMES = [
    (r"embed", "token_embedding"),
    (r"legality", "action_mask_head"),
    (r"prior", "bins.logit_bias"),
    (r"support", "bins.support"),
    (r"gain", "input_scale"),
    (r"reward_scale", "reward_normalizer"),
    (r"(reward_normalizer)\.unit", r"\1.scale"),
    (r"(reward_normalizer)\.total", r"\1.abs_sum"),
    (r"(reward_normalizer)\.largest", r"\1.abs_max"),
    (r"(encoder|encoder\.images\.\d+)\.standardise", r"\1.normalizer"),
    (r"(encoder)\.changes", r"\1.delta_normalizer"),
    (r"(encoder\.custom|encoder\.images\.\d+)\.project", r"\1.projection"),
    (r"(encoder)\.landmarks\.tracker", r"\1.detector"),
    (r"(encoder\.detector)\.looks", r"\1.gate_convolutions"),
    (r"(encoder\.detector)\.places", r"\1.spatial_bias"),
    (r"(encoder\.detector)\.choice", r"\1.assignment"),
    (r"(encoder\.detector)\.share_logits", r"\1.mixture_logits"),
    (r"(encoder\.detector)\.log_spread", r"\1.log_scale"),
    (r"(encoder\.detector)\.contrast", r"\1.pixel_scale"),
    (r"(transformer)\.entries", r"\1.kv_proj"),
    (r"(transformer)\.position", r"\1.relative_position_bias"),
    (r"(transformer\.blocks\.\d+)\.query", r"\1.q_proj"),
    (r"(transformer\.blocks\.\d+)\.mix", r"\1.out_proj"),
    (r"(dynamics)\.unit", r"\1.delta_scale"),
    (r"(dynamics)\.referee", r"\1.reward_termination_head"),
    (r"(dynamics)\.reach", r"\1.position_bounds"),
]

NUM_HISTOGRAM_BUCKETS = 81

CUSTOM_MODULE_PREFIX = "encoder.custom.module."
# Format 1's `named_parameters()` order. Where two keys first differ, their components are either indices
# or in this list. The parameters of a custom encoder's module precede all others.
PARAMETER_COMPONENT_ORDER = [
    *("encoder", "embed", "transformer", "dynamics", "legality", "actor", "critic"),  # WorldModel
    *("custom", "images", "convolutions", "project"),  # Encoder
    *("position", "entries", "blocks", "query", "mix"),  # Transformer
    *("mlp", "referee"),  # The last module of a transformer block, and the dynamics
    *("linears", "weight", "bias"),
]

CHECKPOINT_TENSOR_RENAMES = {
    "generator": "generator",
    "written": "replay.write_counts",
    "episodes": "collector.episode_counts",
    "scores": "collector.episode_returns",
}
TRAINER_STATE_RENAMES = {"evaluated_at": "last_eval_step", "ranks": "world_size", "logs": "log_sizes"}
# The arrays of a replay segment that follow its observation leaves and its optional action mask.
TRAILING_STEP_FIELDS = ["action", "log_prob", "reward", "terminated", "episode_step"]


def migrate_config(values: FlatConfig) -> FlatConfig:
    return ADDED_SETTINGS | values


def migrate_agent(file: TensorFile) -> TensorFile:
    metadata = {
        "config": file.metadata["settings"],
        "specs": _migrate_specs(file.metadata["spaces"]),
        "env_step": file.metadata["env_step"],
    }
    return file._replace(tensors=_migrate_weights(file.tensors, file.metadata["spaces"]), metadata=metadata)


def migrate_checkpoint(file: TensorFile, config: Config, trainable_names: Sequence[str]) -> TensorFile:
    weights = {
        name.removeprefix("model."): tensor
        for name, tensor in file.tensors.items()
        if name.startswith("model.")
    }
    tensors = {
        f"model.{name}": tensor for name, tensor in _migrate_weights(weights, file.metadata["spaces"]).items()
    }
    for optimizer, names in _list_optimizer_parameters(weights, config, trainable_names).items():
        tensors |= _split_optimizer_state(file, optimizer, {name: weights[name] for name in names})
    tensors |= {new_name: file.tensors[name] for name, new_name in CHECKPOINT_TENSOR_RENAMES.items()}
    tensors |= {
        f"replay.{name}": tensor for name, tensor in file.tensors.items() if name.startswith("priorities.")
    }
    metadata = {
        "specs": _migrate_specs(file.metadata["spaces"]),
        "segments": file.metadata["segments"],
        "trainer_state": _rename_keys(file.metadata["progress"], TRAINER_STATE_RENAMES),
        "loop_state": {
            "env_step": file.metadata["env_step"],
            **dict.fromkeys(("offline_iteration", "inherited_steps", "logged_steps"), 0),
            "generator_device": file.metadata["device"],
            "replay.max_priority": file.metadata["top_priority"],
            "replay.rng": file.metadata["replay_rng"],
        },
    }
    return file._replace(tensors=tensors, metadata=metadata)


def migrate_replay_segment(file: TensorFile, specs: EnvSpecs) -> TensorFile:
    names = [
        *(f"observation.{index}" for index in range(len(specs.observations))),
        *(["action_mask"] if specs.mask_size else []),
        *TRAILING_STEP_FIELDS,
    ]
    return file._replace(tensors=_rename_keys(file.tensors, {str(i): name for i, name in enumerate(names)}))


def _rename_keys(mapping: dict[str, Any], renames: dict[str, str]) -> dict[str, Any]:
    return {renames.get(key, key): value for key, value in mapping.items()}


def _migrate_specs(specs: dict[str, Any]) -> dict[str, Any]:
    observations = [
        _rename_keys(spec, {"stacked": "is_frame_stack"})
        | {"has_fixed_scene": spec["stacked"]}
        | {"kind": "categorical" if spec["kind"] == "categories" else spec["kind"]}
        for spec in specs["parts"]
    ]
    return _rename_keys(
        specs | {"parts": observations}, {"parts": "observations", "left_out": "ignored_keys"}
    )


def rename_weight(name: str) -> str:
    for pattern, replacement in WEIGHT_RENAMES:
        name = re.sub(rf"^{pattern}(?=\.|$)", replacement, name)
    return name


def _migrate_weights(weights: dict[str, Tensor], specs: dict[str, Any]) -> dict[str, Tensor]:
    """Convert the model's state dict, for agent files and checkpoints. Add format 2's new keys here."""
    has_landmarks = any(name.startswith("encoder.landmarks.") for name in weights)
    # A landmark encoder had vector normalizers of size 0.
    removed_prefixes = ("encoder.standardise.", "encoder.changes.") if has_landmarks else ()
    weights = {
        rename_weight(name): tensor
        for name, tensor in weights.items()
        if not name.startswith(removed_prefixes)
    }
    _migrate_normalizers(weights, specs)
    return weights


def _migrate_normalizers(weights: dict[str, Tensor], specs: dict[str, Any]) -> None:
    """Convert running moments to histograms, in place. No value counts as an outlier yet."""
    count, abs_sum = (weights.pop(f"reward_normalizer.{key}") for key in ("count", "abs_sum"))
    abs_mean = (abs_sum / count.clamp_min(1)).view(1)
    weights["reward_normalizer.histogram.moments"] = _make_histogram(count, abs_mean, torch.zeros(1))
    weights["reward_normalizer.step_count"] = count  # A lower bound: format 1 counted the nonzero rewards.
    weights["reward_normalizer.outlier_age"] = torch.zeros(1, dtype=torch.long)
    weights["bins.reward_logit_bias"] = weights["bins.logit_bias"]
    weights["bins.min_outlier_scale"] = torch.ones(())
    weights["bins.min_probs"] = torch.zeros_like(weights["bins.support"])
    if "encoder.normalizer.mean" in weights:
        histograms = {"normalizer": "normalizer.histogram", "delta_normalizer": "delta_histogram"}
        for name, histogram in histograms.items():
            moments = [weights.pop(f"encoder.{name}.{key}") for key in ("count", "mean", "variance")]
            weights[f"encoder.{histogram}.moments"] = _make_histogram(*moments)
        del weights["encoder.delta_normalizer.shift"], weights["encoder.delta_normalizer.scale"]
        weights |= _make_outlier_bounds("encoder.normalizer", len(weights["encoder.normalizer.shift"]))
        weights["encoder.observed_range"] = _make_unbounded_range(len(weights["encoder.normalizer.shift"]))
        weights["encoder.is_integer"] = torch.zeros_like(
            weights["encoder.normalizer.shift"], dtype=torch.bool
        )
        weights["dynamics.grid_step"] = torch.zeros_like(weights["dynamics.delta_scale"])
        weights["dynamics.latent_range"] = _make_unbounded_range(len(weights["dynamics.delta_scale"]))
    for index, spec in enumerate(spec for spec in specs["parts"] if spec["kind"] == "image"):
        pixel_mean = weights.get(f"encoder.images.{index}.normalizer.mean")
        if pixel_mean is not None and spec["dtype"] != "uint8":
            prefix, zeros = f"encoder.images.{index}.outlier_filter", torch.zeros(len(pixel_mean))
            weights[f"{prefix}.histogram.moments"] = _make_histogram(zeros, zeros, zeros)
            weights[f"{prefix}.shift"], weights[f"{prefix}.scale"] = zeros, zeros + 1
            weights |= _make_outlier_bounds(prefix, len(zeros))


def _make_histogram(count: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """All values are in the first bucket. The next update moves it to the right index."""
    moments = torch.zeros(3, len(mean), NUM_HISTOGRAM_BUCKETS, dtype=torch.float64)
    moments[0, :, 0], moments[1, :, 0], moments[2, :, 0] = count, mean, variance
    return moments


def _make_unbounded_range(num_features: int) -> Tensor:
    return torch.tensor([[-math.inf], [math.inf]]).repeat(1, num_features)


def _make_outlier_bounds(prefix: str, num_features: int) -> dict[str, Tensor]:
    unbounded = _make_unbounded_range(num_features)
    return {
        f"{prefix}.inlier_range": unbounded,
        f"{prefix}.clip_range": unbounded,
        f"{prefix}.outlier_slope": torch.ones(num_features),
    }


def _list_optimizer_parameters(
    weights: dict[str, Tensor], config: Config, trainable_names: Sequence[str]
) -> dict[str, list[str]]:
    """Return the format-1 names of each optimizer's parameters, in the order of its flat vectors."""

    def get_sort_key(name: str) -> list[int]:
        return [
            int(component) if component.isdigit() else PARAMETER_COMPONENT_ORDER.index(component)
            for component in name.split(".")
        ]

    custom_names = [
        name for name in trainable_names if name.startswith(CUSTOM_MODULE_PREFIX) and name in weights
    ]
    builtin_names = [
        name
        for name in weights
        if name.endswith((".weight", ".bias", ".position"))  # The other keys are buffers.
        and not name.startswith((CUSTOM_MODULE_PREFIX, "encoder.landmarks."))  # No detector state was saved.
    ]
    names = custom_names + sorted(builtin_names, key=get_sort_key)
    # The model optimizer excluded a head whose loss weight was 0.
    loss_weights = {"actor.": config.model.anchor_weight, "critic.": config.model.value_weight}
    excluded_prefixes = tuple(prefix for prefix, weight in loss_weights.items() if not weight)
    return {
        "policy": [name for name in names if name.startswith(("actor.", "critic."))],
        "model": [name for name in names if not name.startswith(excluded_prefixes)],
    }


def _split_optimizer_state(
    file: TensorFile, optimizer: str, parameters: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Split the flat moments and step counts of `optimizer` ("policy" or "model") by parameter."""
    exp_avg, exp_avg_sq, steps = (
        file.tensors[f"{optimizer}_optimiser.{key}"] for key in ("first", "second", "steps")
    )
    sizes = [parameter.numel() for parameter in parameters.values()]
    if (len(sizes), sum(sizes)) != (len(steps), len(exp_avg)):
        mismatch = (
            f"expected {len(steps)} trainable parameters with {len(exp_avg):,} elements in the {optimizer} "
            f"optimizer, got {len(sizes)} with {sum(sizes):,}"
        )
        if any(name.startswith("model.encoder.custom.") for name in file.tensors):
            raise SettingError(
                f"encoder: {file.path} was trained with a custom encoder; pass a module with the same "
                f"architecture and trainable parameters as encoder= ({mismatch})"
            )
        raise RunError(f"cannot restore {file.path} with this run's config: {mismatch}")
    state = {}
    chunks = zip(parameters.items(), exp_avg.split(sizes), exp_avg_sq.split(sizes), steps, strict=True)
    for (name, parameter), first_moment, second_moment, step in chunks:
        prefix = f"{optimizer}_optimizer.{rename_weight(name)}"
        state[f"{prefix}.exp_avg"] = first_moment.view(parameter.shape)
        state[f"{prefix}.exp_avg_sq"] = second_moment.view(parameter.shape)
        state[f"{prefix}.step"] = step
    return state
