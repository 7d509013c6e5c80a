"""`forecast.json`: the model's predictions of evaluation episodes, beside what really happened.

Each list has one value per step after the start, and NaN where no episode lasted that long.
"""

import zlib
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from latentzero.runs.file_names import FORECAST_FILE


class _Record(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    pass


class ExampleTrajectory(_Record, frozen=True):
    real: list[float]
    median: list[float]
    low: list[float]  # With `high`, the 90% interval.
    high: list[float]


class FeatureForecast(_Record, frozen=True):
    """For a categorical, `error` and `spread` are probabilities of a wrong class."""

    name: str
    kind: Literal["vector", "categorical", "reward"]
    spread: float  # The error of a prediction that ignores the state: the standard deviation.
    error: list[float]  # The RMS error of the mean prediction.
    coverage: list[float]  # The fraction of real values inside the 90% interval.
    examples: list[ExampleTrajectory]


class FrameSequence(_Record, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """Three rows: the real frames, and the training frames nearest to the imagined and the real latents."""

    horizons: list[int]  # Each column's steps after the start.
    frame_size: tuple[int, int]
    pixels: bytes  # RGB, compressed by zlib.

    @classmethod
    def from_images(cls, horizons: list[int], images: np.ndarray) -> Self:
        """images: uint8, [3, horizons, height, width, 3]"""
        return cls(horizons=horizons, frame_size=images.shape[2:4], pixels=zlib.compress(images.tobytes()))

    def to_images(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.pixels), np.uint8).reshape(3, -1, *self.frame_size, 3)


class Forecast(_Record, frozen=True):
    env_step: int
    episode_count: int
    start_count: int
    feature_count: int  # Of the observation, if it can be decoded. `features` may hold fewer.
    features: list[FeatureForecast]  # The reward is the last.
    latent_error: list[float]  # Relative to that of predicting no change.
    frames: list[FrameSequence] = []  # Of the first image leaf.


def read_forecast(run_path: Path) -> Forecast | None:
    """Return None if the run has no readable file, as in format 1 or before its first evaluation."""
    try:
        return Forecast.model_validate_json((run_path / FORECAST_FILE).read_bytes())
    except FileNotFoundError, ValidationError:
        return None
