"""Predicting an evaluation's episodes, and storing the comparison for the report."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentzero.core.pytree import tree_index
from latentzero.core.specs import ObservationSpec
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.model.world_model import WorldModel
from latentzero.runs.file_names import FORECAST_FILE
from latentzero.runs.forecast_file import ExampleTrajectory, FeatureForecast, Forecast
from latentzero.runs.serialization import write_atomically
from latentzero.training import forecasting
from latentzero.training.episode_recorder import EpisodeRecorder
from latentzero.training.forecasting import SAMPLE_COUNT, Window
from latentzero.training.frame_forecast import FrameIndex
from latentzero.training.learner import Learner

FORECAST_INTERVAL = 25_000  # In env steps. A run's final evaluation is always used.
MAX_HORIZON = 32
START_COUNT = 48
MAX_FEATURES = 32
EXAMPLE_COUNT = 3
MAX_SAMPLED_VALUES = 2**24  # Fewer starts are used if their latents would exceed this.


class FeatureSamples(NamedTuple):
    name: str
    kind: Literal["vector", "categorical", "reward"]
    samples: Tensor  # [samples, starts, horizon]
    real: Tensor  # [starts, horizon]
    mask: Tensor  # [starts, horizon]


@torch.inference_mode()
def save_forecast(run_path: Path, learner: Learner, recorder: EpisodeRecorder) -> None:
    if not recorder.episodes:  # Under torchrun, only rank 0 evaluates.
        return
    model = learner.agent_model
    replay = recorder.make_replay(model, learner.replay)
    positions, window = _read_window(replay, model)
    generator = forecasting.make_generator(learner.config.seed, learner.env_step, replay.device)
    samples = forecasting.sample_steps(model, window, generator, SAMPLE_COUNT)
    specs = replay.observation_specs if model.encoder.can_decode else ()
    features = [
        *islice(_decode_features(model, specs, samples.latent, window), MAX_FEATURES),
        FeatureSamples("reward", "reward", samples.reward, window.future.reward, window.in_episode),
    ]
    real_latents = model.encode_steps(window.future)
    latent_error = forecasting.compute_relative_error(
        samples.latent,
        real_latents,
        model.encode_steps(tree_index(window.contexts, np.s_[:, -1:])),
        window.has_target.unsqueeze(-1),
    )
    example_indices = _select_examples(window)
    frames = []
    if image_indices := [
        index for index, spec in enumerate(replay.observation_specs) if spec.kind == "image"
    ]:
        frame_index = FrameIndex(model, learner.replay, image_indices[0])
        for start in example_indices:
            if length := int(window.has_target[start].sum()):
                real_frames = replay.storage.observation[image_indices[0]][positions[start] + 1 :][:length]
                frames.append(
                    frame_index.make_sequence(real_frames, real_latents[start], samples.latent[0, start])
                )
    forecast = Forecast(
        env_step=learner.env_step,
        episode_count=len(recorder.episodes),
        start_count=len(window.future.reward),
        feature_count=sum(spec.size for spec in specs),
        features=[summarize_feature(feature, example_indices) for feature in features],
        latent_error=latent_error.tolist(),
        frames=frames,
    )
    write_atomically(run_path / FORECAST_FILE, forecast.model_dump_json().encode())


def _read_window(replay: ReplayBuffer, model: WorldModel) -> tuple[np.ndarray, Window]:
    """Return the positions of the starts, and their steps."""
    episode_step = replay.storage.episode_step.cpu().numpy()
    horizon, candidates = min(MAX_HORIZON, int(episode_step.max())), np.flatnonzero(episode_step[1:] > 0)
    affordable_count = max(MAX_SAMPLED_VALUES // (SAMPLE_COUNT * horizon * model.encoder.latent_dim), 1)
    positions = candidates[forecasting.select_evenly(len(candidates), min(START_COUNT, affordable_count))]
    steps = replay.read(np.zeros_like(positions), positions, horizon)
    return positions, forecasting.split_window(steps, replay.context)


def _select_examples(window: Window) -> list[int]:
    """Return the indices of starts with long futures, spread over the episodes whatever their error."""
    lengths = window.in_episode.sum(1).cpu().numpy()
    candidates = np.flatnonzero(lengths >= np.sort(lengths)[-EXAMPLE_COUNT:][0])
    return candidates[np.unique(np.linspace(0, len(candidates) - 1, EXAMPLE_COUNT).astype(int))].tolist()


def _decode_features(
    model: WorldModel, specs: tuple[ObservationSpec, ...], latent: Tensor, window: Window
) -> Iterator[FeatureSamples]:
    """Yield each element of the observation, in the env's units."""
    if not specs:
        return
    leaves, mask = model.encoder.decode(latent.flatten(0, 2)), window.has_target
    for spec, leaf, real_leaf in zip(specs, leaves, window.future.observation, strict=True):
        samples, real = leaf.reshape(*latent.shape[:3], -1), real_leaf.reshape(*mask.shape, -1)
        for index, element in enumerate(np.ndindex(spec.shape)):
            name, offset = f"{spec.name}{list(element) or ''}", spec.starts[index] if spec.starts else 0
            yield FeatureSamples(
                name,
                "categorical" if spec.kind == "categorical" else "vector",
                samples[..., index].double() + offset,
                real[..., index].double() + offset,
                mask,
            )


def summarize_feature(feature: FeatureSamples, example_indices: list[int]) -> FeatureForecast:
    samples, real = feature.samples.double().unsqueeze(-1), feature.real.double().unsqueeze(-1)
    mask, values = feature.mask.unsqueeze(-1), feature.real.double()[feature.mask]
    if feature.kind == "categorical":
        error = forecasting.average_over_starts((samples != real).double().mean(0), mask)
        spread = 1 - (values.unique(return_counts=True)[1] / len(values)).square().sum()
    else:
        error = forecasting.average_over_starts((samples.mean(0) - real).square(), mask).sqrt()
        spread = (values - values.mean()).square().mean().sqrt()
    # Sampled rewards are expectations, so their range is no interval for the real reward.
    coverage = [] if feature.kind == "reward" else forecasting.compute_coverage(samples, real, mask).tolist()
    return FeatureForecast(
        name=feature.name,
        kind=feature.kind,
        spread=float(spread),
        error=error.tolist(),
        coverage=coverage,
        examples=[_make_example(feature, index) for index in example_indices if feature.mask[index].any()],
    )


def _make_example(feature: FeatureSamples, start_index: int) -> ExampleTrajectory:
    mask = feature.mask[start_index]
    ordered = feature.samples[:, start_index, mask].sort(0).values
    low, median, high = ordered[[0, len(ordered) // 2, -1]].tolist()
    return ExampleTrajectory(real=feature.real[start_index, mask].tolist(), median=median, low=low, high=high)
