"""PPO's clipped objective and GAE, implemented with PyTorch only. Run this file for a demonstration.

The last axis of every tensor indexes samples or time steps. Leading axes are independent batches.

This file must not import latentzero: it is the reference implementation for the library's tests.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# exp overflows float32 just below 89, and its backward pass then turns even a zero gradient into NaN.
MAX_LOG_RATIO = 20.0


class PPOLossOutput(NamedTuple):
    loss: Tensor  # The quantity that the optimizer minimizes.
    approx_kl: Tensor  # An estimate of KL(old policy || new policy), without a gradient.
    clip_fraction: Tensor  # The fraction of ratios outside [1 - epsilon, 1 + epsilon].


def compute_log_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """Return log(new probability / old probability) of each action. `old_log_prob` is detached."""
    return (log_prob - old_log_prob.detach()).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def compute_clipped_surrogate(ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
    """Return the per-sample objective: an increase is clipped at `epsilon`, and a decrease is not."""
    unclipped = ratio * advantage
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon) * advantage
    return torch.minimum(unclipped, clipped)


def compute_approx_kl(log_ratio: Tensor) -> Tensor:
    """Return the mean of r - 1 - log r, over actions sampled from the old policy."""
    # Near r = 1, the result is about x**2 / 2, which exp(x) - 1 would lose to rounding.
    return (torch.expm1(log_ratio) - log_ratio).mean(-1)


def compute_clip_fraction(ratio: Tensor, epsilon: float) -> Tensor:
    """Return the fraction of ratios outside the clip range, including those with a nonzero gradient."""
    return ((ratio - 1).abs() > epsilon).to(ratio.dtype).mean(-1)


def compute_ppo_loss(
    log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, epsilon: float = 0.2
) -> PPOLossOutput:
    """Return the policy loss of a batch, its approximate KL and its clip fraction. Inputs are [..., B]."""
    # Advantages of shape [B, 1] would silently broadcast to [B, B] and give an incorrect loss.
    if not log_prob.shape == old_log_prob.shape == advantage.shape:
        raise ValueError(
            "expected equal shapes for log_prob, old_log_prob and advantage, got "
            f"{tuple(log_prob.shape)}, {tuple(old_log_prob.shape)} and {tuple(advantage.shape)}"
        )
    if not epsilon >= 0:
        raise ValueError(f"expected epsilon >= 0, got {epsilon}")
    log_ratio = compute_log_ratio(log_prob, old_log_prob)
    ratio = log_ratio.exp()
    objective = compute_clipped_surrogate(ratio, advantage.detach(), epsilon).mean(-1)
    approx_kl = compute_approx_kl(log_ratio.detach())
    return PPOLossOutput(-objective, approx_kl, compute_clip_fraction(ratio, epsilon))


def compute_gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Return generalized advantage estimates of consecutive steps. Inputs are [..., T]; the flags are bool.

    `next_value[t]` is the value of the state that step t reached, before any reset. It is replaced by 0
    where `terminated` is set. Where only `truncated` is set, as by a time limit, it is the bootstrap value.
    """
    td_error = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    done = terminated | truncated
    advantage = torch.zeros_like(td_error[..., 0])
    reversed_advantages = []
    for t in reversed(range(reward.shape[-1])):
        # After a termination or a truncation, step t + 1 belongs to another episode.
        advantage = td_error[..., t] + gamma * gae_lambda * torch.where(done[..., t], 0.0, advantage)
        reversed_advantages.append(advantage)
    return torch.stack(reversed_advantages[::-1], dim=-1)


def normalize_advantages(advantage: Tensor) -> Tensor:
    """Shift and scale a batch to mean 0 and standard deviation 1. A constant batch becomes zeros."""
    # The mean of equal values can have a rounding error, which the division would amplify to about 1.
    # Subtracting the first sample makes them exact zeros, and does not otherwise change the result.
    advantage = advantage - advantage[..., :1]
    # The sample standard deviation divides by B - 1, which gives NaN for a batch of one.
    std = advantage.std(-1, correction=0, keepdim=True)
    return (advantage - advantage.mean(-1, keepdim=True)) / (std + 1e-8)


def show_clipping_cases() -> None:
    ratio = torch.tensor([1.5, 0.5, 1.5, 0.5])
    advantage = torch.tensor([1.0, 1.0, -1.0, -1.0])
    log_prob = ratio.log().requires_grad_()
    objective = compute_clipped_surrogate(log_prob.exp(), advantage, epsilon=0.2)
    (gradient,) = torch.autograd.grad(objective.sum(), log_prob)

    print("The four cases, at epsilon 0.2\n  advantage  ratio  objective  d/d(log_prob)")
    for row in torch.stack([advantage, ratio, objective, gradient], dim=1).tolist():
        print("  {:+9.1f}  {:5.1f}  {:+9.1f}  {:+13.1f}".format(*row))
    torch.testing.assert_close(objective, torch.tensor([1.2, 0.5, -1.5, -0.8]))
    torch.testing.assert_close(gradient, torch.tensor([0.0, 0.5, -1.5, 0.0]))


def show_termination_and_truncation() -> None:
    reward, value = torch.ones(3), torch.full((3,), 10.0)
    all_false, is_last = torch.tensor([False, False, False]), torch.tensor([False, False, True])
    with_termination = compute_gae(
        reward, value, value, terminated=is_last, truncated=all_false, gamma=0.9, gae_lambda=0.5
    )
    with_truncation = compute_gae(
        reward, value, value, terminated=all_false, truncated=is_last, gamma=0.9, gae_lambda=0.5
    )

    print("\nGAE of three steps with reward 1 and value 1 / (1 - gamma) = 10 (gamma 0.9, lambda 0.5)")
    print("  terminated  {:+.2f}  {:+.2f}  {:+.2f}".format(*with_termination.tolist()))
    print("  truncated   {:+.2f}  {:+.2f}  {:+.2f}".format(*with_truncation.tolist()))
    torch.testing.assert_close(with_termination, torch.tensor([-9 * 0.45**2, -9 * 0.45, -9]))
    torch.testing.assert_close(with_truncation, torch.zeros(3))


def show_policy_update(epsilon: float) -> Tensor:
    """Train on one batch from a four-armed bandit for 100 steps, and return the final approximate KL."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.zeros(4, requires_grad=True)
    action = torch.multinomial(logits.softmax(-1), 64, replacement=True, generator=generator)
    reward = action + torch.randn(64, generator=generator)  # The mean reward of arm k is k.
    old_log_prob, advantage = logits.log_softmax(-1)[action].detach(), normalize_advantages(reward)

    print(f"\nOne batch, reused, at epsilon {epsilon}\n  step    loss  approx KL  clip fraction  P(best arm)")
    for step in range(101):
        output = compute_ppo_loss(logits.log_softmax(-1)[action], old_log_prob, advantage, epsilon)
        (gradient,) = torch.autograd.grad(output.loss, logits)
        with torch.no_grad():
            best_arm_prob = logits.softmax(-1)[-1]
            if step in (0, 1, 5, 25, 100):
                print("  {:4d}  {:+.3f}  {:9.4f}  {:13.2f}  {:11.2f}".format(step, *output, best_arm_prob))
            logits -= 0.2 * gradient
    assert best_arm_prob > 0.25, f"expected P(best arm) > 0.25, got {best_arm_prob:.2f}"
    return output.approx_kl


if __name__ == "__main__":
    show_clipping_cases()
    show_termination_and_truncation()
    clipped_kl, unclipped_kl = show_policy_update(epsilon=0.2), show_policy_update(epsilon=100)
    max_kl = unclipped_kl / 10
    assert clipped_kl < max_kl, f"expected a KL below {max_kl:.4f} with clipping, got {clipped_kl:.4f}"
    print("\nAll self-checks passed.")
