"""Predicting stored steps with the model, and comparing the predictions with them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from latentzero.core.pytree import tree_index, tree_map, tree_stack
from latentzero.core.seeding import SeedStream, derive_seed
from latentzero.core.step_batch import StepBatch
from latentzero.model.encoders.base import LATENT_CLIP
from latentzero.model.world_model import WorldModel

# A value from the same distribution lies within the range of n samples with probability (n - 1) / (n + 1).
SAMPLE_COUNT = 19  # So their range is a 90% interval.


class SampledSteps(NamedTuple):
    """[samples, starts, horizon]"""

    latent: Tensor
    reward: Tensor  # Its expectation, unnormalized.
    continuation: Tensor  # The expectation of `StepBatch.continuation`.


class Window(NamedTuple):
    """Stored steps, split at the start of a prediction."""

    contexts: StepBatch  # [starts, context]
    future: StepBatch  # [starts, horizon]

    @property
    def in_episode(self) -> Tensor:
        """[starts, horizon]: whether the step is in the start's episode, and not after a termination."""
        terminated = self.future.terminated.long()
        return ((self.future.episode_step == 0).cumsum(1) + terminated.cumsum(1) - terminated) == 0

    @property
    def has_target(self) -> Tensor:
        """The model is not trained on the observation that comes with a termination."""
        return self.in_episode & ~self.future.terminated


def split_window(steps: StepBatch, context: int) -> Window:
    """`steps` is a result of `ReplayBuffer.read`."""
    return Window(tree_index(steps, np.s_[:, :context]), tree_index(steps, np.s_[:, context:]))


def make_generator(seed: int, env_step: int, device: torch.device) -> Generator:
    """It depends only on the arguments, so a checkpoint needs no state for it."""
    return Generator(device).manual_seed(derive_seed(seed, SeedStream.EVALUATION_EPISODES, env_step, 1))


def select_evenly(candidate_count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices below `candidate_count`."""
    count = min(candidate_count, max_count)
    return np.arange(count) * candidate_count // max(count, 1)


def sample_steps(
    model: WorldModel, window: Window, generator: Generator, replay_count: int, policy_count: int = 0
) -> SampledSteps:
    """Continue each context in the model, with independent noise for each sample.

    The first `replay_count` samples take the stored actions, and the other `policy_count` follow the policy.
    They share one batch, because the cost of a step hardly depends on its size.
    """
    contexts, future = window
    sample_count, first_policy_row = replay_count + policy_count, replay_count * len(future.reward)
    state = tree_map(lambda leaf: torch.cat([leaf] * sample_count), model.prefill(contexts))
    action_mask = tree_map(lambda leaf: leaf[:, -1].repeat(policy_count, 1), contexts.action_mask)
    steps = []
    for index, stored_action in enumerate(future.action.unbind(1)):
        action = stored_action.repeat(replay_count, 1)
        if policy_count:
            features = state.features[first_policy_row:]
            policy = model.policy(features, model.predict_action_mask(features) if index else action_mask)
            noise_shape = (len(features), model.action_adapter.noise_dim)
            action_noise = torch.rand(noise_shape, generator=generator, device=generator.device)
            action = torch.cat([action, policy.sample_from_noise(action_noise)])
        prediction = model.predict_transition(state.features, action)
        noise = model.dynamics.sample_noise(1, len(action), generator)[0]
        latent = model.dynamics.sample_next_latent(state.latent, prediction, noise)
        reward, continuation = model.predict_reward_continuation(prediction, state.latent, latent)
        continuation = model.apply_turn_sign(continuation, state.features, action, latent)
        steps.append(SampledSteps(latent, reward * model.reward_normalizer.scale, continuation))
        state = model.step(state.kv_cache, latent, action, state.episode_step + 1)
    return tree_map(lambda leaf: leaf.unflatten(0, (sample_count, -1)), tree_stack(steps, dim=1))


def average_over_starts(values: Tensor, mask: Tensor) -> Tensor:
    """[starts, horizon, dim] -> [horizon]: the mean where `mask` holds, or NaN if it holds nowhere."""
    return values.where(mask, 0).sum((0, 2)) / mask.expand_as(values).sum((0, 2))


def compute_relative_error(samples: Tensor, real: Tensor, start: Tensor, mask: Tensor) -> Tensor:
    """[horizon]: the RMS error of the mean latent, divided by that of predicting the `start` latent.

    Shapes are [samples, starts, horizon, dim], [starts, horizon, dim], [starts, 1, dim] and
    [starts, horizon, 1]. It is NaN where no real latent differs from its start.
    """
    real = real.clamp(-LATENT_CLIP, LATENT_CLIP)
    error, baseline = (
        average_over_starts((predicted.clamp(-LATENT_CLIP, LATENT_CLIP) - real).square(), mask)
        for predicted in (samples.mean(0), start)
    )
    return (error / baseline.where(baseline > 0, torch.nan)).sqrt()


def compute_coverage(samples: Tensor, real: Tensor, mask: Tensor) -> Tensor:
    """[horizon]: the fraction of real values within the range of their samples. Shapes are as above.

    Ties are ranked at random, in expectation, so calibrated discrete values also give 90%. A value that
    equals all its samples is left out, or constants and one-hot zeros would hide the others.
    """
    tie_count = (samples == real).sum(0)
    extreme_rank_count = (real <= samples.amin(0)).float() + (real >= samples.amax(0))
    return average_over_starts(1 - extreme_rank_count / (tie_count + 1), mask & (tie_count < len(samples)))
