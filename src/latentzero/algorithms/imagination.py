"""Rollouts of the current policy inside the model."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from latentzero.core.pytree import tree_map, tree_stack
from latentzero.core.step_batch import StepBatch
from latentzero.model.value_bins import MAX_IMAGINED_REWARD, mask_spurious_continuation
from latentzero.model.world_model import WorldModel


class ImaginedTrajectory(NamedTuple):
    """[group_size × starts, horizon]. Next latents are sampled; rewards and terminations are expectations."""

    features: Tensor
    action_mask: Tensor | None
    action: Tensor
    action_noise: Tensor  # The uniform variates that the policy mapped to `action`.
    reward: Tensor
    continuation: Tensor  # The probability that the episode continues after the action.


class Imagination(NamedTuple):
    trajectory: ImaginedTrajectory
    final_features: Tensor
    log_prob: Tensor  # Of `trajectory.action`.
    actions: list[Tensor]  # Each step's node in the autograd graph, if gradients are enabled.


class ReturnTerms(NamedTuple):
    """[B, horizon]: what the returns of imagined trajectories are computed from."""

    reward: Tensor
    value: Tensor
    next_value: Tensor
    discount: Tensor
    weight: Tensor  # The probability that the episode reaches the step.
    outlier_scale: Tensor  # The factor by which outlier rewards enlarge `value`.


def imagine_trajectories(
    model: WorldModel, contexts: StepBatch, horizon: int, group_size: int, generator: Generator
) -> Imagination:
    """Trajectories from the end of each context.

    The trajectories of a group share their start and their dynamics noise, and differ only by their actions.
    If gradients are enabled, they flow through actions and latents, but not through earlier keys and values.
    """
    with torch.no_grad():
        start = model.prefill(contexts), None if contexts.action_mask is None else contexts.action_mask[:, -1]
    state, action_mask = tree_map(lambda leaf: torch.cat([leaf] * group_size), start)
    noise_shape = (horizon, len(state.latent), model.action_adapter.noise_dim)
    steps, log_probs = [], []
    for action_noise in torch.rand(noise_shape, generator=generator, device=generator.device):
        policy = model.policy(state.features, action_mask)
        action = policy.sample_from_noise(action_noise)
        prediction = model.predict_transition(state.features, action)
        noise = model.dynamics.sample_noise(1, len(contexts.reward), generator)[0].repeat(group_size, 1)
        latent = model.dynamics.sample_next_latent(state.latent, prediction, noise)
        reward, continuation = model.predict_reward_continuation(prediction, state.latent, latent)
        continuation = model.apply_turn_sign(continuation, state.features, action, latent)
        reward = model.novelty(model.add_disagreement_reward(reward, state.latent, action), latent)
        steps.append(
            ImaginedTrajectory(state.features, action_mask, action, action_noise, reward, continuation)
        )
        with torch.no_grad():
            log_probs.append(policy.log_prob(action))
        kv_cache = state.kv_cache.detach().clone() if torch.is_grad_enabled() else state.kv_cache
        state = model.step(kv_cache, latent, action, state.episode_step + 1)
        action_mask = model.predict_action_mask(state.features)
    return Imagination(
        tree_stack(steps, dim=1), state.features, torch.stack(log_probs, 1), [step.action for step in steps]
    )


def compute_return_terms(
    model: WorldModel, contexts: StepBatch, imagination: Imagination, gamma: float
) -> ReturnTerms:
    trajectory = imagination.trajectory
    logits = model.value_logits(torch.cat([trajectory.features, imagination.final_features.unsqueeze(1)], 1))
    values = model.bins.decode(logits)
    # At an imagined state that predicts an outlier reward, the return ends with the critic's value.
    is_trusted = trajectory.reward.abs() < MAX_IMAGINED_REWARD
    is_trusted[:, 0].fill_(True)  # The first state is real.
    not_terminated = ~contexts.terminated[:, -1:].repeat(len(values) // len(contexts.reward), 1)
    outlier_scale = model.bins.compute_outlier_scale(logits.detach())
    continuation = mask_spurious_continuation(trajectory.continuation, outlier_scale[:, 1:])
    reach_probability = torch.cat([not_terminated, continuation.detach()[:, :-1].abs()], 1)
    return ReturnTerms(
        reward=torch.where(is_trusted, trajectory.reward, values[:, :-1]),
        value=values[:, :-1],
        next_value=values[:, 1:],
        discount=gamma * continuation * is_trusted,
        weight=(reach_probability * is_trusted).cumprod(1),
        outlier_scale=outlier_scale[:, :-1],
    )
