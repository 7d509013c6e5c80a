"""Moving objects are detected without labels, and acting, replay and checkpoints agree on the landmarks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.bouncing_ball_env import FRAME_SIZE, BouncingBallEnv, make_landmark_loop
from helpers.loops import make_agent, perturb_weights

from latentzero.config import parsing, presets
from latentzero.config.schema import LandmarksConfig
from latentzero.core.errors import SettingError
from latentzero.core.specs import ObservationSpec
from latentzero.envs.factory import EnvFactory
from latentzero.envs.timestep import TimeStep
from latentzero.model.landmarks.detector import Detection, LandmarkDetector
from latentzero.model.landmarks.encoder import LandmarkEncoder
from latentzero.model.landmarks.losses import (
    compute_motion_nll,
    compute_smoothness_loss,
    compute_student_t_density,
)
from latentzero.model.landmarks.updater import compute_median_distances
from latentzero.training.checkpoints import CheckpointManager

IMAGE_SPEC = ObservationSpec((), "image", (4, FRAME_SIZE, FRAME_SIZE), "uint8", is_frame_stack=True)


def to_pixel_coordinates(centroid):
    return (centroid + 1) * FRAME_SIZE / 2 - 0.5


def measure_tracking_error(training_seed):
    """Return the larger of the ball's and the paddle's mean distance to its best landmark, in pixels."""
    overrides = {"rollout_steps": 200, "landmarks.start": 400, "landmarks.updates": 600}
    loop = make_landmark_loop(seed=training_seed, **overrides)
    loop.run_iteration()
    env, rng, frames, expected_positions = BouncingBallEnv(has_scored=True), np.random.default_rng(0), [], []
    for seed in range(5):
        env.reset(seed=seed)
        for _ in range(20):
            frames.append(env.step(rng.integers(3))[0][-2:])
            expected_positions.append([env.ball, (22, env.paddle + 1.5)])
    with torch.no_grad():
        centroids = loop.learner.model.encoder.detector(torch.from_numpy(np.array(frames)))[..., 1:]
    offsets = to_pixel_coordinates(centroids.numpy())[:, :, None] - np.array(expected_positions)[:, None]
    errors = np.linalg.norm(offsets, axis=-1).mean(0)  # [landmarks, objects]
    return errors.min(0).max()


def test_detector_locates_ball_and_paddle_despite_unseen_score_digit():
    # A single fit sometimes misses the ball, and rounding decides which seed does.
    assert np.median([measure_tracking_error(seed) for seed in range(3)]) < 1


def test_detector_refits_when_env_step_doubles_and_updates_wait_for_first_fit():
    loop = make_landmark_loop(**{"landmarks.start": 32})
    records = [loop.run_iteration() for _ in range(9)]
    assert [record["env_step"] for record in records if "tracking_loss" in record] == [32, 64, 128]
    for key in ("policy_loss", "latent_loss", "imagined_policy_loss"):
        assert [key in record for record in records] == [False] * 2 + [True] * 7


def test_detector_is_frozen_between_fits(policy):
    loop = make_landmark_loop(policy)
    for _ in range(4):
        loop.run_iteration()
    detector = loop.learner.model.encoder.detector
    expected = {name: tensor.clone() for name, tensor in detector.state_dict().items()}
    assert "latent_loss" in loop.run_iteration()
    torch.testing.assert_close(detector.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("iteration_count", [3, 4], ids=["encoded-on-add", "encoded-after-refit"])
def test_features_from_frame_cache_equal_agent_features_from_frames(iteration_count):
    loop = make_landmark_loop(episode_length=5, **{"replay.capacity": 60})
    for _ in range(iteration_count):
        loop.run_iteration()
    replay, model, agent = loop.replay, loop.learner.model, make_agent(loop, 0)
    assert model.encoder.detector.active_mask.any()
    perturb_weights(model.transformer)
    start = (replay.write_counts[0] // 6 - 1) * 6  # The first position of the last complete episode.
    steps = replay.read_rows(replay.to_flat_indices(np.array(0), start + np.arange(6)))
    frames = torch.cat([torch.zeros(3, FRAME_SIZE, FRAME_SIZE).byte(), *steps.observation])
    agent_state = agent.initial_state(1)
    for t in range(6):
        agent_state = agent_state._replace(action=steps.action[t : t + 1])
        timestep = TimeStep((frames[t : t + 4].numpy(),), None)
        agent_state, expected = agent.step_timesteps(agent_state, [timestep])
        actual = model.prefill(replay.read(np.array([0]), np.array([start + t])))
        torch.testing.assert_close(actual.features, expected.features, atol=1e-3, rtol=0)


def test_rollout_landmarks_equal_replay_landmarks():
    loop = make_landmark_loop()
    loop.run_iteration()
    rollout, _ = loop.collector.collect(loop.learner.algorithm.act, 3)
    landmarks = rollout.next_steps.observation[0]
    assert landmarks.any()
    assert torch.equal(landmarks[:, -1], loop.replay.get_latest_contexts().observation[0][:, -1])


def test_checkpoint_restore_rebuilds_frame_cache(tmp_path):
    original, restored = make_landmark_loop(), make_landmark_loop()
    for _ in range(3):
        original.run_iteration()
    CheckpointManager(tmp_path, original).save({})
    CheckpointManager(tmp_path, restored).restore(print)
    env_indices, positions = np.arange(2).repeat(24), np.tile(np.arange(24), 2)
    actual, expected = (loop.replay.read(env_indices, positions).observation for loop in (restored, original))
    torch.testing.assert_close(actual, expected)


def test_frame_sequences_exclude_zero_padding_and_episode_boundaries():
    loop = make_landmark_loop(episode_length=3)
    loop.run_iteration()
    frames = loop.replay.sample_frame_sequences(200, 4).long()
    assert (frames[..., 3, :] == 230).all()  # The scoreboard's border.
    ball_rows = (frames[..., 4:22, :] == 230).any(-1).long().argmax(-1)
    assert set(ball_rows.diff(dim=1).abs().flatten().tolist()) == {0, 1}


def test_pixel_scale_ignores_full_frame_flash(monkeypatch):
    def render_frames(self):
        frames = np.full((4, FRAME_SIZE, FRAME_SIZE), 255 * (self.episode_step == 0), np.uint8)
        frames[:, 0, 0] = 40 * (self.episode_step % 2)
        return frames

    monkeypatch.setattr(BouncingBallEnv, "render_frames", render_frames)
    loop = make_landmark_loop()
    loop.run_iteration()
    assert loop.learner.model.encoder.detector.pixel_scale == 40


def test_median_distances_exclude_frames_where_both_objects_are_absent():
    mass = torch.zeros(10, 4, 1)
    mass[:2, :3] = 50
    centroid = torch.tensor([[0.5, 0], [0.5, 0], [-0.5, 0], [0, 0]]).expand(10, 4, 2)
    expected = torch.tensor([[0, 0, 1, 0.5], [0, 0, 1, 0.5], [1, 1, 0, 0.5], [0.5, 0.5, 0.5, 0]])
    torch.testing.assert_close(compute_median_distances(Detection(mass, centroid)), expected)


def test_detector_with_open_gates_returns_foreground_mass_and_centroid():
    detector = LandmarkDetector(IMAGE_SPEC, 1, 4)
    detector.spatial_bias.data.fill_(20)
    frames = torch.zeros(1, 2, FRAME_SIZE, FRAME_SIZE)
    frames[0, 1, 3, 20], frames[0, 1, 7, 12] = 1, 3
    detection, _ = detector.detect_candidates(frames)
    assert detection.mass.flatten().tolist() == [4] * 3
    torch.testing.assert_close(to_pixel_coordinates(detection.centroid[0, 0, 0]), torch.tensor([6.0, 14]))


def test_losses_are_finite_for_constant_frames(monkeypatch):
    monkeypatch.setattr(BouncingBallEnv, "render_frames", lambda self: np.zeros(IMAGE_SPEC.shape, np.uint8))
    loop = make_landmark_loop()
    assert loop.run_iteration()["tracking_loss"] == 0
    assert np.isfinite(loop.run_iteration()["latent_loss"])


def test_pairwise_features_are_translation_invariant_and_ignore_inactive_landmarks():
    encoder = LandmarkEncoder(IMAGE_SPEC, LandmarksConfig(count=3), 4)
    encoder.detector.assignment[:2, :2] = torch.eye(2)

    def compute_features(ball, paddle):
        detections = torch.tensor([[9.0, *ball], [9.0, *paddle], [0, 0, 0]]).expand(1, 3, 3, 3)
        return encoder.compute_pairwise_features(encoder((detections,))).view(5, 3)

    hit, miss = compute_features((0.5, 0.8), (0.5, 0.8)), compute_features((0.5, 0.8), (0.0, 0.8))
    torch.testing.assert_close(hit, compute_features((-0.7, 0.1), (-0.7, 0.1)))
    assert hit[:, 0].tolist() == [0, 0, 2, 2, 4]
    assert miss[:, 0].tolist() == pytest.approx([1, 0, 0, 2, 0], abs=1e-3)
    assert not hit[:, 1:].any()


def test_model_update_changes_features_but_not_policy_or_value():
    loop = make_landmark_loop(overlap_updates=False)
    loop.run_iteration()
    model, contexts = loop.learner.model, loop.replay.sample_contexts(8)
    perturb_weights(model)

    def compute_outputs():
        features = model.prefill(contexts).features
        return model.policy(features, None).log_probs, model.value(features), features

    initial_outputs = compute_outputs()
    loop.learner.model_updater.update(3)
    assert list(map(torch.equal, initial_outputs, compute_outputs(), strict=True)) == [True, True, False]


@pytest.mark.parametrize("overrides", [{"model.value_weight": 1}, {"replay.priority_exponent": 1}], ids=str)
def test_value_targets_are_computed_when_config_requires_them(overrides):
    loop = make_landmark_loop(**overrides)
    batch, _ = loop.replay.sample_sequences(2, 8)
    assert loop.learner.model_updater.compute_targets(batch).value is not None


def test_motion_nll_is_minimal_for_densities_centered_on_changed_pixels():
    frames, axis, weights = torch.zeros(1, 2, 8, 8), torch.arange(8.0), torch.ones(1)
    frames[0, 0, 2, 3] = frames[0, 1, 5, 6] = 7
    centers = torch.tensor([[2.0, 3], [5, 6]]).view(1, 2, 1, 2)
    y_density, x_density = (
        compute_student_t_density(axis, center, torch.tensor(1e-3)) for center in centers.split(1, -1)
    )
    nll = compute_motion_nll(frames, y_density, x_density, weights)
    assert nll.item() == pytest.approx(np.log(2), abs=1e-3)
    assert compute_motion_nll(frames, x_density, y_density, weights) > 8


def test_smoothness_loss_penalizes_only_acceleration_and_mass_change():
    position, constant_mass = torch.arange(3.0).view(1, 3, 1, 1).expand(1, 3, 1, 2), torch.ones(1, 3, 1, 1)
    assert compute_smoothness_loss(position, constant_mass) == 0
    assert compute_smoothness_loss(position.square(), constant_mass) == 4
    assert compute_smoothness_loss(position, position[..., :1] % 2) > 1


def resolve_config(specs, has_custom_encoder=False, **overrides):
    user_config = parsing.validate_config({"env": "BouncingBall", "policy": "unizero_ppo"} | overrides)
    return presets.apply_defaults(user_config, specs, has_custom_encoder=has_custom_encoder)


def make_vector_and_stacked_specs():
    specs = EnvFactory("CartPole-v1", {}).specs
    stack = replace(IMAGE_SPEC, shape=(4, 64, 64), has_fixed_scene=True)
    return specs, replace(specs, observations=(stack,))


def test_landmarks_apply_only_to_frame_stacks_without_custom_encoder():
    vector_specs, stacked_specs = make_vector_and_stacked_specs()
    assert resolve_config(stacked_specs).landmarks.count
    assert not resolve_config(stacked_specs, has_custom_encoder=True).landmarks.count
    assert not resolve_config(stacked_specs, **{"landmarks.count": 0}).landmarks.count
    assert not resolve_config(vector_specs).landmarks.count
    for specs, has_custom_encoder in ((vector_specs, False), (stacked_specs, True)):
        with pytest.raises(SettingError, match=r"landmarks\.count: applies only"):
            resolve_config(specs, has_custom_encoder, **{"landmarks.count": 4})
        with pytest.raises(SettingError, match=r"landmarks\.start: does not apply"):
            resolve_config(specs, has_custom_encoder, **{"landmarks.start": 4})


def test_scarce_data_preset_increases_update_rates_unless_overridden(policy):
    for specs in make_vector_and_stacked_specs():
        default, scarce = (
            resolve_config(specs, policy=policy, preset=name) for name in (None, "scarce-data")
        )
        assert scarce.model.replay_ratio > default.model.replay_ratio
        assert scarce.synthetic_updates_per_iteration > default.synthetic_updates_per_iteration
        assert (
            presets.apply_defaults(parsing.validate_config(parsing.to_flat_config(scarce)), specs) == scarce
        )
        overridden = resolve_config(specs, preset="scarce-data", **{"model.replay_ratio": 0.01})
        assert overridden.model.replay_ratio == 0.01
