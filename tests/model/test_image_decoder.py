"""An image's learned latent keeps what no reward has depended on yet."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers.loops import train_loop

from latentzero.model.encoders.image_decoder import MAX_THUMBNAIL_SIZE, ImageDecoder

SIDE = 6


class RandomCellEnv(gym.Env):
    """One random cell is lit, and no reward is given."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)
    action_space = gym.spaces.Discrete(2)
    images = 255 * np.eye(SIDE**2, dtype=np.uint8).reshape(-1, SIDE, SIDE, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.choice(self.images), {}

    def step(self, action):
        return self.np_random.choice(self.images), 0.0, False, False, {}


def test_latent_identifies_a_cell_that_is_unpredictable_and_unrewarded():
    encoder = train_loop(RandomCellEnv, "unizero_ppo", 800, novelty_weight=0).learner.model.encoder
    observation = (torch.from_numpy(RandomCellEnv.images),)
    with torch.no_grad():
        decoded_cells = encoder.decoders[0].mlp(encoder(observation)).argmax(1)
    assert (decoded_cells == torch.arange(SIDE**2)).float().mean() > 0.9


@pytest.mark.parametrize("shape", [(3, 7, 7), (4, 64, 64), (1, 5, 3000), (3, 210, 160)])
def test_untrained_decoder_explains_nothing_at_any_size(shape):
    decoder = ImageDecoder(8, 8, shape)
    pixels = torch.linspace(-2, 2, 4).view(4, 1, 1, 1).expand(4, *shape)
    assert decoder(torch.zeros(4, 8), pixels).mean().item() == pytest.approx(1, abs=0.01)
    assert decoder.mlp.output_bias.numel() <= 2 * MAX_THUMBNAIL_SIZE
