"""Keypoints recover the state of small objects, and an agent learns, resumes and exports with them."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers.keypoint_envs import TwoCameraEnv, use_short_fits
from helpers.loops import make_agent, make_tiny_loop, perturb_weights, train_loop
from helpers.runs import drop_timing_metrics, have_equal_weights, train_tiny

import latentzero
from examples import pixel_tasks
from latentzero.algorithms.optimizer import Optimizer
from latentzero.core.pytree import tree_index
from latentzero.core.specs import ObservationSpec
from latentzero.model.keypoints.features import ImageFeatures, combine_frames
from latentzero.model.keypoints.fitting import fit_features

KEYPOINTS = {"model.keypoints": 3}
PIXEL = 2 / pixel_tasks.SIZE  # In the units of a task's state.


@pytest.fixture
def short_fits():
    with use_short_fits():
        yield


def collect_frames(env_id, count=400):
    """Return the images and the states of random play."""
    env, images, states, done = gym.make(env_id), [], [], False
    env.action_space.seed(0)
    image, _ = env.reset(seed=0)
    for _ in range(count):
        images.append(image)
        states.append(env.unwrapped.state.flatten())
        image, _, *done = env.step(env.action_space.sample())
        image = env.reset()[0] if any(done) else image
    return torch.from_numpy(np.array(images)), np.array(states)


def fit_to_images(images, features=None):
    """Fit new features to `images`, or refit `features`."""
    torch.manual_seed(0)
    is_first_fit, generator = features is None, torch.Generator().manual_seed(0)
    spec = ObservationSpec((), "image", images.shape[1:], "float32", channels_last=True)
    features = features or ImageFeatures(spec, keypoint_count=8, channels=16)
    fit_features(
        features,
        lambda count: images[torch.randint(len(images), (count,))],
        generator,
        Optimizer,
        is_first_fit,
    )
    return features


@torch.no_grad()
def compute_probe_error(features, images, states):
    """Return the largest median error of a linear map from encodings to states, on held-out frames."""
    inputs = np.c_[features(images).double(), np.ones(len(images))]
    weights = np.linalg.lstsq(inputs[::2], states[::2])[0]
    return np.median(abs(inputs[1::2] @ weights - states[1::2]), axis=0).max()


@pytest.mark.parametrize("env_id", ["PixelCatch-v0", "PixelColors-v0", "PixelScrollingReach-v0"])
def test_positions_are_linear_in_the_encoding_within_a_pixel(env_id):
    images, states = collect_frames(env_id)
    assert compute_probe_error(fit_to_images(images), images, states) < PIXEL


def test_positions_are_recovered_from_noisy_images_in_any_units():
    images, states = collect_frames("PixelReach-v0")
    noise = 5 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    images = 1 + 1e-4 * (images + noise)
    assert compute_probe_error(fit_to_images(images), images, states) < PIXEL


def test_refit_adds_a_new_object_and_keeps_the_earlier_keypoints():
    images, states = collect_frames("PixelReach-v0")
    features = fit_to_images(images)
    was_active, before = (
        features.detector.is_active.clone(),
        features.detector(features.preprocess(images)[0]),
    )
    positions = np.random.default_rng(0).uniform(-0.8, 0.8, (len(images), 2))
    for image, position in zip(images.numpy(), positions, strict=True):
        pixel_tasks.draw_box(image, position, 2, pixel_tasks.GREEN)
    fit_to_images(images, features)
    assert compute_probe_error(features, images, np.c_[states, positions]) < PIXEL
    shift = features.detector(features.preprocess(images)[0]).centroid - before.centroid
    assert shift[:, was_active].abs().quantile(0.9) < 0.25


@pytest.mark.parametrize("value", [0, 255])
def test_constant_images_have_a_zero_encoding(value, short_fits):
    images = torch.full((8, 16, 16, 3), value, dtype=torch.uint8)
    assert not fit_to_images(images)(images).any()


def test_velocity_is_zero_unless_a_keypoint_is_present_in_both_frames():
    history = torch.zeros(2, 2, 1, 7 + 16)
    history[:, 1, 0, :3], history[0, 0, 0, :3] = torch.tensor([1, 10, 20]), torch.tensor([1, 8, 24])
    assert combine_frames(history)[:, 6:8].tolist() == [[5, -10], [0, 0]]


def test_agent_learns_to_reach_from_64x64_images():
    """Random play scores -25, and so does an agent that cannot see the target."""
    env_id = "PixelReach-v0"
    overrides = {
        "warmup_steps": 1200,
        "model.hidden": 128,
        "model.batch_size": 128,
        "imagination.starts": 128,
    }
    loop = train_loop(env_id, "unizero_ppo", 2000, **overrides, **{"model.keypoints": 8})
    assert latentzero.evaluate(make_agent(loop), env_id, episodes=10).mean > -15


@pytest.mark.parametrize(
    "action_space",
    [spaces.MultiDiscrete([2, 3]), spaces.Dict(key=spaces.Discrete(2), force=spaces.Box(-1, 1, (2,)))],
)
def test_agent_computes_the_latent_that_replay_caches(action_space, policy, short_fits):
    loop = make_tiny_loop(lambda: TwoCameraEnv(action_space), policy, **KEYPOINTS)
    for _ in range(3):
        loop.run_iteration()
    agent, replay, positions = make_agent(loop, simulations=0), loop.replay, np.arange(20)
    rows, state = replay.read_rows(positions), agent.initial_state(1)
    expected = loop.learner.model.encode_steps(replay.read(np.zeros_like(positions), positions))[:, -1]
    assert expected[:, 1:3].any()
    for index in positions:
        state = state if rows.episode_step[index] else agent.initial_state(1)
        state, latent_state = agent.step(state, tree_index(rows.observation, [index]), None)
        torch.testing.assert_close(latent_state.latent[0], expected[index], atol=1e-3, rtol=0)


def test_categorical_skip_gives_the_heads_the_other_leaves_classes(short_fits):
    model = make_tiny_loop(TwoCameraEnv, **KEYPOINTS, **{"model.categorical_skip": True}).learner.model
    latents = torch.zeros(2, model.encoder.latent_dim)
    latents[0, -1] = latents[1, -2] = 1
    skip_features = torch.cat(model.encoder.compute_skip_features(latents, torch.zeros(2, 2)), -1)
    assert skip_features.shape[1] == model.encoder.get_skip_dim(2) == model.encoder.latent_dim
    assert not torch.equal(*skip_features)


def test_resumed_run_equals_uninterrupted_run(policy, short_fits, tmp_path):
    expected = train_tiny(TwoCameraEnv, tmp_path / "expected", policy, max_env_step=80, **KEYPOINTS)
    train_tiny(TwoCameraEnv, tmp_path / "actual", policy, max_env_step=48, **KEYPOINTS)
    actual = train_tiny(TwoCameraEnv, tmp_path / "actual", policy, max_env_step=80, **KEYPOINTS)
    assert have_equal_weights(expected, actual)
    assert drop_timing_metrics(expected.metrics) == drop_timing_metrics(actual.metrics)


@pytest.mark.parametrize("batch", [False, True])
def test_onnx_actions_match_agent(batch, short_fits, tmp_path):
    env = TwoCameraEnv(spaces.Box(-1, 1, (2,)))
    loop = make_tiny_loop(lambda: TwoCameraEnv(env.action_space), **KEYPOINTS)
    for _ in range(2):
        loop.run_iteration()
    perturb_weights(loop.learner.model)
    agent = make_agent(loop)
    session = onnxruntime.InferenceSession(latentzero.export(agent, tmp_path / "agent.onnx", batch=batch))
    memory, observation = np.zeros(session.get_inputs()[0].shape[-1], np.float32), env.reset(seed=0)[0]
    for _ in range(3):
        feed = {"memory": memory} | {f"observation.{key}": np.asarray(x) for key, x in observation.items()}
        outputs = tuple(session.run(None, tree_index(feed, None) if batch else feed))
        action, memory = tree_index(outputs, 0) if batch else outputs
        np.testing.assert_allclose(action, agent.act(observation), atol=1e-3)
        observation = env.step(action)[0]


def test_offline_training_normalizes_the_fitted_keypoints(short_fits, tmp_path):
    env = gym.make("PixelCatch-v0")
    images = np.array([env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(12))])
    episode = {
        "observations": images,
        "actions": np.zeros(12, int),
        "rewards": np.zeros(12),
        "terminations": np.arange(12) == 11,
        "truncations": np.zeros(12, bool),
    }
    overrides = {"offline.cloning_iterations": 1, "offline.iterations": 1, "max_env_step": 0} | KEYPOINTS
    encoder = latentzero.load(
        train_tiny("PixelCatch-v0", tmp_path, dataset=[episode], **overrides)
    ).model.encoder
    encodings = encoder.encode_frame(torch.from_numpy(images))
    latents = encoder((torch.stack([encodings[:-1], encodings[1:]], 1),))
    assert 1 < latents.abs().max() < 5
