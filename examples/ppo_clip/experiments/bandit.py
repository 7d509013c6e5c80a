"""A noisy ten-armed bandit with a softmax policy, so that expected reward and KL are exact sums.

The first axis of every tensor is the run. Runs share no parameters or samples, and are batched for speed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from from_scratch import compute_ppo_loss, normalize_advantages
from torch import Tensor

NUM_RUNS, BATCH_SIZE, NUM_UPDATES = 100, 32, 40
MEAN_REWARDS = torch.linspace(0, 1, 10)  # Per arm. The reward noise has standard deviation 1.


class Batch(NamedTuple):
    old_policy: Tensor  # [run, arm], log-probabilities
    action: Tensor  # [run, sample]
    advantage: Tensor  # [run, sample], the reward minus the old policy's exact value


class History(NamedTuple):
    reward: Tensor  # [run, update], the expected reward after each update
    kl: Tensor  # [run, update], KL(old || new)
    max_ratio: Tensor  # [run, update], the largest ratio in the batch after the update


def compute_kl(old_policy: Tensor, policy: Tensor) -> Tensor:
    return (old_policy.exp() * (old_policy - policy)).sum(-1)


def make_ppo_update(
    epsilon: float = 0.2,
    num_steps: int = 30,
    learning_rate: float = 0.3,
    optimizer_class: type[torch.optim.SGD | torch.optim.Adam] = torch.optim.SGD,
    transform_advantages: Callable[[Tensor], Tensor] = normalize_advantages,
) -> Callable[[Batch], Tensor]:
    """Return an update function with its own logits, initialized to the uniform policy.

    Each call takes `num_steps` full-batch gradient steps, and returns the new log-probabilities.
    """
    logits = torch.zeros(NUM_RUNS, len(MEAN_REWARDS), requires_grad=True)
    optimizer = optimizer_class([logits], lr=learning_rate)

    def update(batch: Batch) -> Tensor:
        old_log_prob, advantage = (
            batch.old_policy.gather(-1, batch.action),
            transform_advantages(batch.advantage),
        )
        for _ in range(num_steps):
            log_prob = logits.log_softmax(-1).gather(-1, batch.action)
            optimizer.zero_grad()
            compute_ppo_loss(log_prob, old_log_prob, advantage, epsilon).loss.sum().backward()
            optimizer.step()
        return logits.detach().log_softmax(-1)

    return update


def train_policy(update: Callable[[Batch], Tensor], num_updates: int = NUM_UPDATES) -> History:
    """Start from the uniform policy, and alternate sampling with `update`. Every call uses the same seed."""
    generator = torch.Generator().manual_seed(0)
    policy = torch.zeros(NUM_RUNS, len(MEAN_REWARDS)).log_softmax(-1)
    records = []
    for _ in range(num_updates):
        old_policy = policy
        action = torch.multinomial(old_policy.exp(), BATCH_SIZE, replacement=True, generator=generator)
        reward = MEAN_REWARDS[action] + torch.randn(NUM_RUNS, BATCH_SIZE, generator=generator)
        policy = update(Batch(old_policy, action, reward - (old_policy.exp() @ MEAN_REWARDS)[:, None]))
        max_ratio = (policy - old_policy).gather(-1, action).amax(-1).exp()
        records.append(torch.stack([policy.exp() @ MEAN_REWARDS, compute_kl(old_policy, policy), max_ratio]))
    return History(*torch.stack(records, dim=-1))
