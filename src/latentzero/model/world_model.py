"""The whole network: encoder, transformer and heads."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.config.schema import ModelConfig
from latentzero.core.pytree import merge_leading_dims, tree_index
from latentzero.core.specs import EnvSpecs
from latentzero.core.step_batch import ObservationBatch, StepBatch
from latentzero.losses.two_hot import binary_cross_entropy
from latentzero.model.distributions import ContinuousActionAdapter, Distribution, make_action_adapter
from latentzero.model.dynamics import RewardTerminationLogits
from latentzero.model.encoders.base import LATENT_CLIP, Encoder
from latentzero.model.ensemble import DisagreementEnsemble, compute_disagreement_reward
from latentzero.model.layers import MLP
from latentzero.model.mixture_dynamics import MixtureDynamics
from latentzero.model.normalizers import MAX_ORDINARY_REWARD, RewardNormalizer
from latentzero.model.novelty import NoveltyBonus
from latentzero.model.transformer import Transformer
from latentzero.model.value_bins import NUM_BINS, ValueBins

ACTOR_CRITIC_PREFIXES = ("actor.", "critic.")
SKIP_INPUT_SCALE = 2.0  # Of actions and skip features, which are read beside many transformer features.


class LatentState(NamedTuple):
    """The state of B episodes: enough to act, and to continue in the env or in imagination."""

    features: Tensor  # [B, feature_dim]
    latent: Tensor  # [B, latent_dim]
    episode_step: Tensor  # [B]
    kv_cache: Tensor  # [B, context, kv_dim]


class WorldModel(nn.Module):
    input_scale: Tensor

    def __init__(
        self, specs: EnvSpecs, encoder: Encoder, config: ModelConfig, context: int, gamma: float
    ) -> None:
        super().__init__()
        self.context, width = context, config.width
        self.action_adapter = make_action_adapter(specs.actions)
        action_input_dim = self.action_adapter.input_dim
        self.reward_normalizer = RewardNormalizer()
        self.encoder = encoder
        self.token_embedding = MLP(encoder.latent_dim + action_input_dim, width, width)
        self.transformer = Transformer(width, config.layers, config.heads, context)
        self.feature_dim = width + encoder.get_skip_dim(action_input_dim)
        self.dynamics = encoder.make_dynamics(self.feature_dim + action_input_dim, config, NUM_BINS)
        self.action_mask_head = (
            MLP(self.feature_dim, config.hidden, specs.mask_size, zero_init_output=True)
            if specs.mask_size
            else None
        )
        self.head_input_offset = 0 if encoder.heads_read_transformer else width
        head_dims = [self.feature_dim - self.head_input_offset] + [config.hidden] * config.head_layers
        self.actor = encoder.make_head(*head_dims, self.action_adapter.output_dim)
        self.critic = encoder.make_head(*head_dims, NUM_BINS)
        self.bins = ValueBins(gamma)
        self.disagreement_weight = config.disagreement_weight
        self.ensemble = (
            DisagreementEnsemble(encoder.latent_dim, action_input_dim) if config.disagreement_weight else None
        )
        self.novelty = NoveltyBonus(snap_to_replay=not encoder.can_decode)
        self.turn_head = (
            MLP(self.feature_dim + action_input_dim + encoder.latent_dim, width, 1, zero_init_output=True)
            if specs.is_game
            else None
        )
        self.is_game = specs.is_game
        assert context == 1 or not specs.is_game, "earlier steps hold the other player's observations"
        self.register_buffer("input_scale", encoder.get_input_scale())

    # From observations to features

    def encode_steps(self, steps: StepBatch) -> Tensor:
        """[B, S] -> latents [B, S, latent_dim]"""
        return self.encoder(merge_leading_dims(steps.observation)).unflatten(0, steps.episode_step.shape)

    def unroll(self, steps: StepBatch) -> tuple[Tensor, Tensor]:
        """The features and latents of sequences [B, S], without the first `context - 1` steps."""
        latent = self.encode_steps(steps)
        return self.compute_features(latent, steps.action, steps.episode_step), latent[:, self.context - 1 :]

    def compute_features(self, latent: Tensor, previous_action: Tensor, episode_step: Tensor) -> Tensor:
        """As `unroll`, from latents."""
        action, first = self._encode_previous_action(previous_action, episode_step), self.context - 1
        attended = self.transformer.forward_sequence(self._embed_step(latent, action), episode_step)
        return self._append_skip_features(attended, latent[:, first:], action[:, first:])

    def prefill(self, contexts: StepBatch) -> LatentState:
        """The state at the end of each context [B, context], under the current weights."""
        latents = self.encode_steps(contexts)
        actions = self._encode_previous_action(contexts.action, contexts.episode_step)
        tokens = self._embed_step(latents, actions)
        latent, episode_step = latents[:, -1], contexts.episode_step[:, -1].clone()
        batch_index = torch.arange(len(latent), device=latent.device).unsqueeze(1)
        ring_order = self.context - 1 - self.transformer.get_relative_positions(episode_step)
        kv_cache = self.transformer.kv_proj(tokens[batch_index, ring_order])
        attended = self.transformer.forward_cached(tokens[:, -1], kv_cache, episode_step)
        features = self._append_skip_features(attended, latent, actions[:, -1])
        return LatentState(features, latent, episode_step, kv_cache)

    def step(
        self, kv_cache: Tensor, latent: Tensor, previous_action: Tensor, episode_step: Tensor
    ) -> LatentState:
        """The state after one more step. It writes to `kv_cache`; `episode_step` 0 starts a new episode."""
        action = self._encode_previous_action(previous_action, episode_step)
        token = self._embed_step(latent, action)
        batch_index = torch.arange(len(latent), device=latent.device)
        kv_cache[batch_index, episode_step % self.context] = self.transformer.kv_proj(token)
        attended = self.transformer.forward_cached(token, kv_cache, episode_step)
        return LatentState(
            self._append_skip_features(attended, latent, action), latent, episode_step, kv_cache
        )

    def make_empty_cache(self, batch_size: int) -> Tensor:
        return self.input_scale.new_zeros(batch_size, self.context, self.transformer.kv_dim)

    def _encode_previous_action(self, previous_action: Tensor, episode_step: Tensor) -> Tensor:
        """It is zero at an episode's start, and in a game, where it may be the other player's secret."""
        is_visible = torch.zeros_like(episode_step) if self.is_game else episode_step > 0
        return self.action_adapter.encode(previous_action) * is_visible.unsqueeze(-1)

    def _embed_step(self, latent: Tensor, encoded_action: Tensor) -> Tensor:
        """One token per step: its latent, and the action that led to it."""
        scaled_latent = latent.clamp(-LATENT_CLIP, LATENT_CLIP) * self.input_scale
        token = self.token_embedding(torch.cat([scaled_latent, encoded_action], -1))
        return F.layer_norm(token, token.shape[-1:])

    def _append_skip_features(self, attended: Tensor, latent: Tensor, encoded_action: Tensor) -> Tensor:
        if not (skip_features := self.encoder.compute_skip_features(latent, encoded_action)):
            return attended
        return torch.cat([attended, *(SKIP_INPUT_SCALE * piece for piece in skip_features)], -1)

    # Heads. Rewards and values are in units of `reward_normalizer.scale`.

    def _select_head_input(self, features: Tensor) -> Tensor:
        return features[..., self.head_input_offset :] if self.head_input_offset else features

    def policy(self, features: Tensor, action_mask: Tensor | None) -> Distribution:
        return self.action_adapter.make_distribution(
            self.actor(self._select_head_input(features)), action_mask
        )

    def value_logits(self, features: Tensor) -> Tensor:
        return self.critic(self._select_head_input(features)) + self.bins.logit_bias

    def value(self, features: Tensor) -> Tensor:
        return self.bins.decode(self.value_logits(features))

    def _encode_action(self, action: Tensor) -> Tensor:
        return self.action_adapter.encode(action) * SKIP_INPUT_SCALE

    def predict_transition(self, features: Tensor, action: Tensor) -> Any:
        return self.dynamics(torch.cat([features, self._encode_action(action)], -1))

    def predict_reward_termination(
        self, prediction: Any, latent: Tensor, next_latent: Tensor
    ) -> RewardTerminationLogits:
        logits = self.dynamics.predict_reward_termination(prediction, latent, next_latent)
        return logits.add_reward_bias(self.bins.reward_logit_bias)

    def predict_reward_continuation(
        self, prediction: Any, latent: Tensor, next_latent: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The expected reward, and the probability that the episode continues."""
        logits = self.predict_reward_termination(prediction, latent, next_latent)
        return self.bins.decode(logits.marginalize_reward_logits()), (-logits.termination_logit).sigmoid()

    def apply_turn_sign(
        self, continuation: Tensor, features: Tensor, action: Tensor, next_latent: Tensor
    ) -> Tensor:
        """Multiply by the expected sign of the next value, which is -1 if the other player moves next."""
        if not self.is_game:
            return continuation
        return continuation * (1 - 2 * self._predict_turn_logit(features, action, next_latent).sigmoid())

    def _predict_turn_logit(self, features: Tensor, action: Tensor, next_latent: Tensor) -> Tensor:
        """It reads `next_latent`, because chance may decide both. That may have more leading dimensions."""
        assert self.turn_head is not None
        inputs = torch.cat([features, self._encode_action(action)], -1).expand(*next_latent.shape[:-1], -1)
        return self.turn_head(torch.cat([inputs, next_latent.clamp(-LATENT_CLIP, LATENT_CLIP)], -1)).squeeze(
            -1
        )

    def add_disagreement_reward(self, reward: Tensor, latent: Tensor, action: Tensor) -> Tensor:
        """Add the reward for the model's uncertainty about `action`."""
        if self.ensemble is None:
            return reward
        disagreement = self.ensemble(latent * self.input_scale, self._encode_action(action))
        max_reward = self.reward_normalizer(self.reward_normalizer.abs_max.float()).clamp_max(
            MAX_ORDINARY_REWARD
        )
        bonus = compute_disagreement_reward(disagreement, self.disagreement_weight, max_reward)
        return reward + self.ensemble.reward_factor * bonus

    def predict_action_mask(self, features: Tensor) -> Tensor | None:
        """The action mask of an imagined state."""
        if self.action_mask_head is None:
            return None
        assert not isinstance(self.action_adapter, ContinuousActionAdapter)
        return self.action_adapter.predict_action_mask(self.action_mask_head(features))

    # Training

    def compute_auxiliary_losses(
        self, features: Tensor, latents: Tensor, steps: StepBatch, next_steps: StepBatch
    ) -> dict[str, Tensor]:
        """The loss [B, T] of each optional head. `latents` has T + 1 steps."""
        losses = {}
        if self.action_mask_head is not None and steps.action_mask is not None:
            losses["legality"] = binary_cross_entropy(
                self.action_mask_head(features), steps.action_mask
            ).mean(-1)
        if next_steps.has_turn_changed is not None:
            logit = self._predict_turn_logit(features, next_steps.action, latents[:, 1:])
            losses["turn"] = binary_cross_entropy(logit, next_steps.has_turn_changed) * ~next_steps.terminated
        if self.ensemble is not None:
            latents, action = latents * self.input_scale, self._encode_action(next_steps.action)
            losses["ensemble"] = self.ensemble.compute_loss(latents[:, :-1], action, latents[:, 1:])
        return losses

    def update_normalizers(
        self,
        observation: ObservationBatch,
        next_observation: ObservationBatch,
        terminated: Tensor,
        reward: Tensor,
    ) -> None:
        self.bins.update(self.reward_normalizer.update(reward))
        self.encoder.update_normalizers(observation, next_observation, terminated, self.dynamics)

    @torch.no_grad()
    def update_categorical_weights(
        self, features: Tensor, steps: StepBatch, next_steps: StepBatch, valid: Tensor
    ) -> None:
        """From `valid` new transitions that do not terminate. Encoding images again would be costly."""
        dynamics = self.dynamics
        if self.encoder.can_decode and isinstance(dynamics, MixtureDynamics) and dynamics.categorical_weights:
            is_predicted = valid & ~next_steps.terminated
            features, steps, next_steps = tree_index((features, steps, next_steps), is_predicted)
            prediction = self.predict_transition(features, next_steps.action)
            latents = self.encoder(steps.observation), self.encoder(next_steps.observation)
            dynamics.categorical_weights.update(dynamics.compute_categorical_losses(prediction, *latents))

    def actor_critic_parameters(self) -> dict[str, nn.Parameter]:
        return {
            name: value for name, value in self.named_parameters() if name.startswith(ACTOR_CRITIC_PREFIXES)
        }
