"""The bias and standard deviation of three one-sample estimators of KL(old || new), between unit Gaussians.

The moments are integrals over a fine grid, so they have no sampling noise.
"""

import math

import torch
from from_scratch import compute_approx_kl

from experiments.output import save_table


def main() -> None:
    action = torch.linspace(-12, 12, 4801, dtype=torch.float64)
    old_probability = (-(action**2) / 2).softmax(0)
    rows = []
    for kl in (0.001, 0.01, 0.1, 0.5, 1, 2):
        shift = math.sqrt(2 * kl)
        log_ratio = (action**2 - (action - shift) ** 2) / 2
        row = [f"{kl}"]
        for estimate in (-log_ratio, log_ratio**2 / 2, compute_approx_kl(log_ratio[:, None])):
            mean = old_probability @ estimate
            std = (old_probability @ (estimate - mean) ** 2).sqrt()
            row.append(f"{mean / kl:.2f} ± {std / kl:.2f}")
        rows.append(row)
    save_table("kl_estimators", ["True KL", "−log r", "(log r)² / 2", "r − 1 − log r"], rows)


if __name__ == "__main__":
    main()
