"""The model's accuracy on held-out steps: in the logs, and in the forecast file."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers.envs import ActionValidatingEnv, ContextualBanditEnv, RandomWalkEnv
from helpers.loops import make_tiny_loop, train_loop
from helpers.probe_envs import StepCounterEnv, TabularMDPEnv
from helpers.runs import drop_timing_metrics, have_equal_weights, train_tiny

from latentzero.core.step_batch import StepBatch
from latentzero.runs.file_names import FORECAST_FILE
from latentzero.runs.forecast_file import read_forecast
from latentzero.training import forecasting, model_accuracy, trainer
from latentzero.training.forecasting import SAMPLE_COUNT, SampledSteps, Window

IMAGE_SPACE = spaces.Box(0, 255, (8, 8, 3), np.uint8)


class NoisyCounterEnv(gym.Env):
    """Feature 0 increases by 100 per step. Feature 1 is noise with a standard deviation of 5."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_step = 0
        return self.get_observation(), {}

    def step(self, action):
        self.episode_step += 1
        return self.get_observation(), 7.0, False, self.episode_step == 10, {}

    def get_observation(self):
        return np.array([100 * self.episode_step, 5 * self.np_random.normal()], np.float32)


class MovingPixelEnv(gym.Env):
    """A bright pixel moves right along the first row, by its action."""

    observation_space, action_space = IMAGE_SPACE, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.column = self.episode_step = 0
        return self.get_observation(), {}

    def step(self, action):
        self.column, self.episode_step = self.column + action, self.episode_step + 1
        return self.get_observation(), float(action), False, self.episode_step == 7, {}

    def get_observation(self):
        image = np.zeros((8, 8, 3), np.uint8)
        image[0, self.column] = 255
        return image


@pytest.fixture
def measure_every_iteration(monkeypatch):
    monkeypatch.setattr(model_accuracy, "MEASUREMENT_INTERVAL", 1)


@pytest.mark.parametrize(
    ("sample", "width", "expected"),
    [
        (torch.randn, 1.0, 0.9),
        (torch.randn, 0.1, 0.146),
        (lambda *shape, generator: torch.randint(3, shape, generator=generator).float(), 1.0, 0.9),
    ],
)
def test_coverage_is_nominal_only_for_calibrated_samples(sample, width, expected):
    generator = torch.Generator().manual_seed(0)
    samples, real = (sample(*shape, 20_000, 1, 1, generator=generator) for shape in ([SAMPLE_COUNT], []))
    constant = torch.zeros_like(samples)
    coverage = forecasting.compute_coverage(
        torch.cat([width * samples, constant], -1), torch.cat([real, constant[0]], -1), torch.tensor(True)
    )
    assert float(coverage) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("episode_steps", "terminated", "expected_real", "expected_imagined"),
    [
        ([1, 2, 3, 4], [0, 0, 0, 0], 4, 8),
        ([1, 2, 0, 1], [0, 0, 0, 0], 2, 4),  # A truncation ends both.
        ([1, 2, 0, 1], [0, 1, 0, 0], 2, 8),  # The model missed the termination.
    ],
)
def test_returns_end_with_the_episode(episode_steps, terminated, expected_real, expected_imagined):
    ones = torch.ones(1, 4)
    future = StepBatch(
        (), None, ones, ones, ones, torch.tensor([terminated]).bool(), torch.tensor([episode_steps])
    )
    window = Window(future._replace(episode_step=torch.tensor([[0]])), future)
    returns = model_accuracy.compare_returns(SampledSteps(ones, 2 * ones[None], ones[None]), window)
    assert returns == {"imagined_return": expected_imagined, "real_return": expected_real}


@pytest.mark.parametrize(("rollout_steps", "capacity"), [(3, 1000), (20, 1000), (40, 60)])
def test_window_holds_only_consecutive_steps_of_the_new_rollout(rollout_steps, capacity):
    overrides = {"rollout_steps": rollout_steps, "replay.capacity": capacity}
    loop = make_tiny_loop(partial(StepCounterEnv, [1000]), **overrides)
    for _ in range(2):
        loop.run_iteration()
    window = model_accuracy.read_newest_window(loop.replay, rollout_steps)
    steps = torch.cat([window.contexts.observation[0], window.future.observation[0]], 1)[..., 1]
    assert (steps.diff() == 1).all()
    assert window.future.episode_step.min() > rollout_steps


def test_measurement_leaves_training_unchanged_and_survives_a_resume(tmp_path, policy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_forecast", lambda *_: None)
        unmeasured = train_tiny("Walk-v0", tmp_path / "unmeasured", policy, eval_every=16)
    monkeypatch.setattr(model_accuracy, "MEASUREMENT_INTERVAL", 1)
    monkeypatch.setattr(trainer, "FORECAST_INTERVAL", 1)
    measured = train_tiny("Walk-v0", tmp_path / "measured", policy, eval_every=16)
    train_tiny("Walk-v0", tmp_path / "resumed", policy, eval_every=16, max_env_step=16)
    resumed = train_tiny("Walk-v0", tmp_path / "resumed", policy, eval_every=16)

    assert all("prediction_error_1" in record for record in measured.metrics)
    assert not any("prediction_error_1" in record for record in unmeasured.metrics)
    assert have_equal_weights(measured, unmeasured)
    assert drop_timing_metrics(resumed.metrics) == drop_timing_metrics(measured.metrics)
    assert (resumed.path / FORECAST_FILE).read_bytes() == (measured.path / FORECAST_FILE).read_bytes()


@pytest.mark.usefixtures("measure_every_iteration")
@pytest.mark.parametrize(
    ("env", "overrides", "feature_names"),
    [
        ("Masked-v0", {}, ["observation"]),
        (partial(ActionValidatingEnv, spaces.Box(-2, 2, (2,))), {}, ["observation[0]", "observation[1]"]),
        (RandomWalkEnv, {"encoder": torch.nn.Linear(2, 4)}, []),
        (partial(ContextualBanditEnv, IMAGE_SPACE, [IMAGE_SPACE.low, IMAGE_SPACE.high]), {}, []),
    ],
)
def test_every_kind_of_env_is_measured(tmp_path, policy, env, overrides, feature_names):
    run = train_tiny(env, tmp_path, policy, max_env_step=32, **overrides)
    assert math.isfinite(run.metrics[-1]["imagined_return"] - run.metrics[-1]["real_return"])
    assert [feature.name for feature in read_forecast(run.path).features] == [*feature_names, "reward"]


@pytest.mark.usefixtures("measure_every_iteration")
def test_trained_model_is_accurate_on_a_deterministic_cycle():
    transitions = [[[(3.0, (state + 1) % 3)]] * 2 for state in range(3)]
    record = train_loop(partial(TabularMDPEnv, transitions), "unizero_ppo", 600).run_iteration()
    assert record["real_return"] == 27  # 9 of the rollout's 10 steps
    assert record["imagined_return"] == pytest.approx(27, rel=0.05)
    assert record["prediction_error_5"] < 0.1


def test_forecast_is_in_the_units_of_the_env(tmp_path):
    overrides = {"model.replay_ratio": 0.25, "model.batch_size": 64}
    run = train_tiny(NoisyCounterEnv, tmp_path, max_env_step=1200, n_evaluator_episode=8, **overrides)
    counter, noise, reward = read_forecast(run.path).features
    assert counter.examples[0].real == list(range(100, 1001, 100))
    assert counter.error[0] < 20
    assert noise.error[0] == pytest.approx(5, rel=0.3)
    assert noise.coverage[0] == pytest.approx(0.9, abs=0.12)
    assert reward.examples[0].median == pytest.approx([7] * 10, rel=0.05)


def test_imagined_frames_follow_the_real_ones(tmp_path):
    overrides = {"model.replay_ratio": 0.25, "model.batch_size": 64, "model.width": 32}
    run = train_tiny(MovingPixelEnv, tmp_path, max_env_step=1200, **overrides)
    sequence = read_forecast(run.path).frames[0]
    real, imagined, nearest_to_real = sequence.to_images()[:, :, 0, :, 0].argmax(-1).tolist()
    assert real == sequence.horizons == [1, 2, 4]
    assert imagined == nearest_to_real == real


def test_overwrite_deletes_the_forecast(tmp_path, monkeypatch):
    train_tiny("Walk-v0", tmp_path)
    monkeypatch.setattr(trainer, "save_forecast", lambda *_: None)
    assert read_forecast(train_tiny("Walk-v0", tmp_path, overwrite=True).path) is None
