"""The saved agent is a moving average of the weights."""

import pytest
import torch
from helpers.envs import RandomWalkEnv
from helpers.loops import make_tiny_loop


def test_average_follows_its_window_and_keeps_current_statistics():
    loop = make_tiny_loop(RandomWalkEnv, averaging_fraction=1)
    biases = []
    for _ in range(5):
        loop.run_iteration()
        biases.append(loop.learner.model.critic.output_bias.clone())
    # The rates are 1, 1, 1/2, 1/3 and 1/4.
    torch.testing.assert_close(loop.learner.agent_model.critic.output_bias, torch.stack(biases[1:]).mean(0))
    buffers = (dict(model.named_buffers()) for model in (loop.learner.agent_model, loop.learner.model))
    average_buffers, current_buffers = buffers
    assert torch.equal(
        average_buffers["encoder.normalizer.shift"], current_buffers["encoder.normalizer.shift"]
    )


@pytest.mark.parametrize("averaging_fraction", [0.5, 1])
def test_average_does_not_affect_training(averaging_fraction):
    loops = [make_tiny_loop(RandomWalkEnv, averaging_fraction=value) for value in (0, averaging_fraction)]
    for loop in loops * 5:
        loop.run_iteration()
    torch.testing.assert_close(*(loop.learner.model.state_dict() for loop in loops), rtol=0, atol=0)
