"""Sampled landmark transitions follow the observed ones, and termination is consistent with the sample."""

import pytest
import torch
import torch.nn.functional as F
from helpers.bouncing_ball_env import FRAME_SIZE, make_landmark_loop
from helpers.loops import perturb_weights

from latentzero.algorithms.imagination import imagine_trajectories
from latentzero.algorithms.optimizer import Optimizer
from latentzero.config.schema import LandmarksConfig
from latentzero.core.specs import ObservationSpec
from latentzero.model.landmarks.dynamics import LandmarkDynamics
from latentzero.model.landmarks.encoder import LandmarkEncoder
from latentzero.model.landmarks.state import POSITION_SCALE, LandmarkState

IMAGE_SPEC = ObservationSpec((), "image", (4, FRAME_SIZE, FRAME_SIZE), "uint8", is_frame_stack=True)
SINGLE_LANDMARK_ENCODER = LandmarkEncoder(IMAGE_SPEC, LandmarksConfig(count=1), 4)


def make_tracks(*x_tracks):
    """Return detections [tracks, time, 1, 3] of one object at y = 0.2. An x of None means it is absent."""
    return torch.tensor([[[[0, 0, 0] if x is None else [5, 0.2, x]] for x in track] for track in x_tracks])


def encode_tracks(tracks):
    return SINGLE_LANDMARK_ENCODER((tracks,))


def make_dynamics_with_bounds(*x_tracks):
    """Return dynamics whose position bounds have been updated from `x_tracks`."""
    torch.manual_seed(0)
    dynamics = LandmarkDynamics(1, SINGLE_LANDMARK_ENCODER.latent_dim, 16, 1)
    dynamics.update_position_bounds(encode_tracks(make_tracks(*x_tracks)))
    return dynamics


def sample_noise(dynamics, num_samples=20):
    return dynamics.sample_noise(num_samples, 1, torch.Generator().manual_seed(0))


def test_sampled_transition_is_bimodal_and_determines_termination():
    # The ball either bounces, or leaves the image and terminates the episode.
    tracks, terminated = make_tracks([0.6, 0.7, 0.8, 0.7], [0.6, 0.7, 0.8, None]), torch.tensor([0.0, 1])
    latent, next_latent = encode_tracks(tracks[:, :3]), encode_tracks(tracks[:, 1:])
    dynamics = make_dynamics_with_bounds([0.6, 0.7, 0.8], [0.7, 0.8, 0.7])
    optimizer = Optimizer(dict(dynamics.named_parameters()), 1.0)
    for step in range(300):
        optimizer.learning_rate.fill_(0.03 * (1 - step / 300))
        prediction = dynamics(latent)
        termination_logit = dynamics.predict_reward_termination(
            prediction, latent, next_latent
        ).termination_logit
        termination_loss = F.binary_cross_entropy_with_logits(termination_logit, terminated)
        latent_loss = dynamics.compute_latent_loss(prediction, latent, next_latent, terminated.bool()).mean()
        optimizer.step(latent_loss + termination_loss)
    prediction = dynamics(latent[:1])
    samples = dynamics.sample_next_latent(latent[:1], prediction, sample_noise(dynamics))
    is_absent = ~LandmarkState.from_latent(samples).is_present.flatten()
    assert 9 <= is_absent.sum() <= 11
    torch.testing.assert_close(samples[:, 0], next_latent[is_absent.long()], atol=0.05, rtol=0)
    termination_prob = dynamics.predict_reward_termination(
        prediction, latent, samples
    ).termination_logit.sigmoid()
    torch.testing.assert_close(termination_prob[:, 0], is_absent.float(), atol=0.02, rtol=0)


def test_sampled_positions_stay_within_observed_bounds_excluding_detection_errors():
    # The third track jumps and the fourth has no velocity, so neither extends the bounds.
    x_tracks = [0.2, 0.3, 0.4], [0.4, 0.5, 0.6], [0.0, 0.1, 0.95], [None, None, -0.9]
    dynamics = make_dynamics_with_bounds(*x_tracks)
    latent = encode_tracks(make_tracks([0.4, 0.45, 0.5]))
    samples = dynamics.sample_next_latent(latent, dynamics(latent), sample_noise(dynamics, 200))
    state = LandmarkState.from_latent(samples)
    y, x = (state.position[state.is_present[..., 0]] / POSITION_SCALE).T
    assert y.tolist() == pytest.approx([0.2] * len(y))
    assert [x.min().item(), x.max().item()] == pytest.approx([0.4, 0.6])


def test_trajectories_in_group_diverge_only_by_their_actions():
    loop = make_landmark_loop()
    for _ in range(3):
        loop.run_iteration()
    model = loop.learner.model
    perturb_weights(model.dynamics)
    trajectory, *_ = imagine_trajectories(
        model, loop.replay.sample_contexts(50), 2, 2, loop.learner.generator
    )
    action, features = trajectory.action.unflatten(0, (2, 50)), trajectory.features.unflatten(0, (2, 50))
    is_equal = (features[0] - features[1]).abs().amax(-1) < 1e-4
    assert is_equal[:, 0].all()
    assert torch.equal(is_equal[:, 1], action[0, :, 0, 0] == action[1, :, 0, 0])
    assert 0 < is_equal[:, 1].sum() < 50
