"""Four float32 computations, each in its naive form and as implemented in from_scratch.py."""

import torch
from from_scratch import (
    compute_approx_kl,
    compute_clipped_surrogate,
    compute_log_ratio,
    compute_ppo_loss,
    normalize_advantages,
)

from experiments.output import save_table


def main() -> None:
    log_prob, old_log_prob = torch.tensor([-120.0]), torch.tensor([-120.1])
    large_log_ratio, zero, one = torch.tensor([100.0], requires_grad=True), torch.zeros(1), torch.ones(1)
    small_log_ratio, constant = torch.tensor([1e-4]), torch.full((7,), 0.7)
    cases = {
        "Ratio, at log-probabilities −120 and −120.1": (
            log_prob.exp() / old_log_prob.exp(),
            compute_log_ratio(log_prob, old_log_prob).exp(),
        ),
        "Gradient, at log r = 100 and A = 1": (
            torch.autograd.grad(-compute_clipped_surrogate(large_log_ratio.exp(), one, 0.2), large_log_ratio)[
                0
            ],
            torch.autograd.grad(compute_ppo_loss(large_log_ratio, zero, one).loss, large_log_ratio)[0],
        ),
        "Approximate KL, at log r = 1e-4 (truly 5e-9)": (
            small_log_ratio.exp() - 1 - small_log_ratio,
            compute_approx_kl(small_log_ratio),
        ),
        "Whitening seven copies of 0.7": (
            (constant[0] - constant.mean()) / (constant.std() + 1e-8),
            normalize_advantages(constant)[0],
        ),
    }
    rows = [[name, *(f"{result.item():z.3g}" for result in pair)] for name, pair in cases.items()]
    save_table("stability", ["In float32", "Written directly", "Here"], rows)


if __name__ == "__main__":
    main()
