"""The causal transformer, and the one definition of context.

A step's features depend on the last `context` steps of its own episode, itself included, and on nothing
else. Every layer takes its keys and values from the tokens, not from the layer below, so that depth does not
widen the context and a cached key-value pair never depends on steps that have since left it. Cached and
uncached features are therefore the same function.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.model.layers import MASKED_LOGIT, MLP

POSITION_BIAS_SCALE = 24.0  # Lets Adam's small steps move a head's attention to another distance quickly.
POSITION_BIAS_DECAY = 4.0  # Without it, heads can suppress a distance permanently before it proves useful.


class Block(nn.Module):
    head_mask: Tensor  # [num_heads, 1, width]: 1 in each head's own columns.

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.query_scale = (width // num_heads) ** -0.5
        head_mask = torch.eye(num_heads).repeat_interleave(width // num_heads, 1).unsqueeze(1)
        self.register_buffer("head_mask", head_mask, persistent=False)
        self.q_proj = nn.Linear(width, width)
        nn.init.zeros_(self.q_proj.weight)  # Initially, attention depends on the relative position alone.
        self.out_proj = MLP(width, width, zero_init_output=True)  # Initially, earlier steps have no effect.
        self.mlp = MLP(width, 2 * width, width)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        """x: [B, T, width]; keys, values: [B, S, width]; bias: [B, num_heads, T, S]

        Each head's query is padded with zeros to the full width. With so few queries, one product for all
        heads is faster than a product for each, and than PyTorch's fused attention.
        """
        queries = (self.q_proj(x).unsqueeze(1) * self.head_mask).flatten(1, 2)
        weights = torch.baddbmm(bias.flatten(1, 2), queries, keys.mT, alpha=self.query_scale).softmax(-1)
        attended = (weights @ values).unflatten(1, (len(self.head_mask), -1)) * self.head_mask
        x = x + self.out_proj(attended.sum(1))
        return F.layer_norm(x + self.mlp(x), x.shape[-1:])


class Transformer(nn.Module):
    cache_indices: Tensor

    def __init__(self, width: int, num_layers: int, num_heads: int, context: int) -> None:
        super().__init__()
        self.context, self.num_layers, self.num_heads = context, num_layers, num_heads
        self.kv_dim = 2 * num_layers * width
        self.kv_proj = nn.Linear(width, self.kv_dim)  # A token's keys and values, for every layer.
        self.blocks = nn.ModuleList(Block(width, num_heads) for _ in range(num_layers))
        self.relative_position_bias = nn.Parameter(torch.zeros(context, num_layers * num_heads))
        self.register_buffer("cache_indices", torch.arange(context), persistent=False)

    def forward(self, tokens: Tensor, kv: Tensor, relative_position: Tensor, is_masked: Tensor) -> Tensor:
        """The features of `tokens` [B, T, width], attending to the key-value pairs `kv` [B, S, kv_dim].

        relative_position: [B or 1, T, S], the number of steps from each pair to each token, below `context`.
        is_masked: [B, T, S], True where a pair is outside a token's context.
        """
        bias = F.embedding(relative_position, self.relative_position_bias * POSITION_BIAS_SCALE)
        biases = torch.where(is_masked.unsqueeze(1), MASKED_LOGIT, bias.movedim(-1, 1))
        split = kv.chunk(2 * self.num_layers, -1)
        layers = zip(self.blocks, split[::2], split[1::2], biases.split(self.num_heads, 1), strict=True)
        for block, keys, values, bias in layers:
            tokens = block(tokens, keys, values, bias)
        return tokens

    def forward_sequence(self, tokens: Tensor, episode_step: Tensor) -> Tensor:
        """[B, S, width] -> [B, S - context + 1, width]. The leading tokens serve only as context."""
        positions, first = torch.arange(tokens.shape[1], device=tokens.device), self.context - 1
        distance = positions[None, first:, None] - positions
        is_masked = (distance < 0) | (distance > episode_step[:, first:, None].clamp_max(first))
        return self(tokens[:, first:], self.kv_proj(tokens), distance.clamp(0, first), is_masked)

    def forward_cached(self, token: Tensor, kv_cache: Tensor, episode_step: Tensor) -> Tensor:
        """The features of one token [B, width], which is already in `kv_cache` [B, context, kv_dim].

        The cache is a ring: the key-value pair of step t has the index `t % context`. So an episode has not
        yet written the indices above its `episode_step`.
        """
        relative_position = self.get_relative_positions(episode_step).unsqueeze(1)
        is_masked = self.cache_indices > episode_step[:, None, None]
        return self(token.unsqueeze(1), kv_cache, relative_position, is_masked).squeeze(1)

    def get_relative_positions(self, episode_step: Tensor) -> Tensor:
        """[B] -> [B, context]: the number of steps from each cache entry to `episode_step`."""
        return (episode_step.unsqueeze(1) - self.cache_indices) % self.context

    @torch.no_grad()
    def decay_position_bias(self, learning_rate: Tensor) -> None:
        """Weight decay for the position bias, which needs far more of it than other parameters."""
        self.relative_position_bias.mul_((1 - learning_rate * POSITION_BIAS_DECAY).clamp_min(0))
