"""The pathwise gradient, on a linear system whose gradients are known."""

import pytest
import torch

from latentzero.losses.pathwise import MAX_RELATIVE_NORM, compute_action_gradients, compute_pathwise_loss


def compute_gradients(trace, reward_scale=1.0, batch_size=1):
    """Each action adds to the state. The reward is the new state, and the value is 4 times the state."""
    actions = [torch.zeros(batch_size, 1, requires_grad=True) for _ in range(3)]
    next_state = torch.cat(actions, 1).cumsum(1)
    state = torch.cat([torch.zeros(batch_size, 1), next_state[:, :-1]], 1)
    discount = torch.full_like(state, 0.5)
    return compute_action_gradients(
        actions, reward_scale * next_state, 4 * state, 4 * next_state, discount, trace
    )


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        (1.0, [1 + 0.5 + 0.25 + 0.125 * 4, 1 + 0.5 + 0.25 * 4, 1 + 0.5 * 4]),
        (0.5, [1 + 0.5 * (2 + 0.5 * 2.75), 1 + 0.5 * (2 + 0.5 * 3), 3]),
    ],
)
def test_action_gradients_equal_those_of_each_steps_lambda_return(trace, expected):
    assert compute_gradients(trace).flatten().tolist() == pytest.approx(expected)


def test_action_gradients_limit_an_exploding_sample():
    reward_scale = torch.ones(100, 1)
    reward_scale[0] = 1000
    gradients = compute_gradients(1.0, reward_scale, batch_size=100)
    unclipped_mean = (99 * (2.25 + 2.5 + 3) + (1750.5 + 1501 + 1002)) / 300
    assert gradients[0].flatten().tolist() == pytest.approx([MAX_RELATIVE_NORM * unclipped_mean] * 3)
    assert gradients[1].flatten().tolist() == pytest.approx([2.25, 2.5, 3])


def test_pathwise_loss_ignores_samples_outside_the_trust_region():
    action = torch.zeros(2, 1, requires_grad=True)
    compute_pathwise_loss(
        action, torch.tensor([[3.0], [5.0]]), torch.tensor([0.1, 2.0]), torch.ones(2)
    ).backward()
    assert action.grad.flatten().tolist() == [-1.5, 0]
