"""The model's accuracy on a new rollout, measured before the model is trained on it."""

import math

import numpy as np
import torch
from torch import Tensor

from latentzero.core.distributed import get_world_size
from latentzero.core.pytree import tree_index
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.losses.metrics import Metrics
from latentzero.training import forecasting
from latentzero.training.forecasting import SAMPLE_COUNT, SampledSteps, Window
from latentzero.training.learner import Learner

# A measurement has a fixed size, so this interval in env steps bounds its share of training time.
MEASUREMENT_INTERVAL = 2_500
LOGGED_HORIZONS = (1, 5, 15)
START_COUNT = 8
POLICY_SAMPLE_COUNT = 4


@torch.inference_mode()
def measure_model_accuracy(learner: Learner, num_steps: int) -> dict[str, float]:
    """Call it when each env has taken `num_steps` steps, before the update. It is empty unless due."""
    model, replay, updater = learner.model, learner.replay, learner.encoder_updater
    start = learner.env_step
    stop = start + num_steps * learner.config.n_envs * get_world_size()
    is_encoder_ready = not updater or start > updater.start_step
    if stop // MEASUREMENT_INTERVAL == start // MEASUREMENT_INTERVAL or not is_encoder_ready:
        return {}
    if (window := read_newest_window(replay, num_steps)) is None:
        return {}
    generator = forecasting.make_generator(learner.config.seed, start, replay.device)
    samples = forecasting.sample_steps(model, window, generator, SAMPLE_COUNT, POLICY_SAMPLE_COUNT)
    start_latent = model.encode_steps(tree_index(window.contexts, np.s_[:, -1:]))
    metrics = _compare_latents(
        samples.latent[:SAMPLE_COUNT], model.encode_steps(window.future), start_latent, window
    ) | compare_returns(tree_index(samples, np.s_[SAMPLE_COUNT:]), window)
    return {name: number for name, value in metrics.items() if math.isfinite(number := float(value))}


def read_newest_window(replay: ReplayBuffer, num_steps: int) -> Window | None:
    """Return windows whose future lies within each env's newest `num_steps` steps."""
    num_steps = min(num_steps, replay.capacity_per_env - replay.history_length - 1)
    # Each env gets at least two positions, because an episode's last step starts no prediction.
    horizon = min(max(num_steps - 1, 1), max(LOGGED_HORIZONS))
    env_indices, offsets = np.indices((len(replay.write_counts), num_steps - horizon + 1)).reshape(2, -1)
    positions = replay.write_counts[env_indices] - 1 - num_steps + offsets
    next_indices = torch.from_numpy(replay.to_flat_indices(env_indices, positions + 1)).to(replay.device)
    candidates = np.flatnonzero(replay.storage.episode_step[next_indices].cpu().numpy() > 0)
    if not len(selected := candidates[forecasting.select_evenly(len(candidates), START_COUNT)]):
        return None
    steps = replay.read(env_indices[selected], positions[selected], horizon)
    return forecasting.split_window(steps, replay.context)


def _compare_latents(samples: Tensor, real: Tensor, start: Tensor, window: Window) -> Metrics:
    mask = window.has_target.unsqueeze(-1)
    values_by_name = {
        "prediction_error": forecasting.compute_relative_error(samples, real, start, mask),
        "prediction_coverage": forecasting.compute_coverage(samples, real, mask),
    }
    return {
        f"{name}_{horizon}": values[horizon - 1]
        for name, values in values_by_name.items()
        for horizon in LOGGED_HORIZONS
        if horizon <= len(values)
    }


def compare_returns(samples: SampledSteps, window: Window) -> Metrics:
    """The mean undiscounted returns over the window, of the policy in the model and of the stored steps."""
    future, in_episode = window.future, window.in_episode
    # The model knows no time limit, so imagined episodes end where the real ones were truncated.
    is_truncated = ~in_episode[:, -1] & ~(future.terminated & in_episode).any(1)
    start_step = window.contexts.episode_step[:, -1:]
    is_counted = in_episode | ~is_truncated.unsqueeze(1)
    if is_truncated.any():
        time_limit = (start_step[:, 0] + in_episode.sum(1))[is_truncated].max()
        is_counted &= start_step + torch.arange(in_episode.shape[1], device=start_step.device) < time_limit
    return {
        "imagined_return": _sum_rewards(samples.reward * is_counted, samples.continuation),
        "real_return": _sum_rewards(future.reward * in_episode, future.continuation),
    }


def _sum_rewards(reward: Tensor, continuation: Tensor) -> Tensor:
    """The mean over all leading dimensions. The last one is time."""
    weight = torch.cat([torch.ones_like(continuation[..., :1]), continuation[..., :-1]], -1).cumprod(-1)
    return (reward.double() * weight).sum(-1).mean()
