"""The noise for action sampling, as a pure function of a seed and a counter.

A `torch.Generator` would tie an episode's noise to its batch, and cannot be exported to ONNX.
"""

import torch
from torch import Tensor

NOISE_PERIOD = 2**24  # Seeds and counters stay below it, so ONNX's float32 `memory` holds them exactly.
SEED_STRIDE = 10_368_889  # Between successive episodes. With 1, seeds 0 and 1 would share most episodes.
HASH_MODULUS = 2**31 - 1  # A prime. The product of two residues fits in int64.
UNIFORM_LEVELS = 2**23


def compute_uniform_noise(seed: Tensor, counter: Tensor, noise_dim: int) -> Tensor:
    """seed, counter: [B] -> uniform variates in (0, 1), [B, noise_dim].

    The hash is a polynomial of degree 8 modulo a prime, which every runtime evaluates exactly.
    """
    key = seed * 1_327_217_885 + counter * 889_516_853
    index = torch.arange(1, noise_dim + 1, device=seed.device)
    value = (key.unsqueeze(1) + index * 1_572_067_139) % HASH_MODULUS
    for increment in (506_952_113, 1_386_762_791, 304_067_917):
        value = (value * value + increment) % HASH_MODULUS
    return (value % UNIFORM_LEVELS + 0.5) / UNIFORM_LEVELS
