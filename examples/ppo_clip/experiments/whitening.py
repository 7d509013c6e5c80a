"""Final reward on the bandit with scaled or shifted advantages, with and without normalization."""

from functools import partial

import torch
from from_scratch import normalize_advantages
from torch import Tensor

from experiments.bandit import make_ppo_update, train_policy
from experiments.output import format_mean_and_stderr, save_runs, save_table

AFFINE_TRANSFORMS = {"A": (1, 0), "A × 0.01": (0.01, 0), "A × 100": (100, 0), "A + 10": (1, 10)}
OPTIMIZERS = {"SGD": (torch.optim.SGD, 1.0), "Adam": (torch.optim.Adam, 0.03)}


def apply_affine_transform(advantage: Tensor, scale: float, offset: float, normalize: bool) -> Tensor:
    advantage = scale * advantage + offset
    return normalize_advantages(advantage) if normalize else advantage


def main() -> None:
    rows, run_columns = [], {}
    for optimizer_name, (optimizer_class, learning_rate) in OPTIMIZERS.items():
        for normalize in (False, True):
            row = [f"{optimizer_name}, {'whitened' if normalize else 'raw'}"]
            for name, (scale, offset) in AFFINE_TRANSFORMS.items():
                transform_advantages = partial(
                    apply_affine_transform, scale=scale, offset=offset, normalize=normalize
                )
                history = train_policy(
                    make_ppo_update(
                        num_steps=8,
                        learning_rate=learning_rate,
                        optimizer_class=optimizer_class,
                        transform_advantages=transform_advantages,
                    )
                )
                run_columns[f"{row[0]}: {name}"] = history.reward[:, -1]
                row.append(format_mean_and_stderr(history.reward[:, -1]))
            rows.append(row)
    save_table("whitening", ["", *AFFINE_TRANSFORMS], rows)
    save_runs("whitening", run_columns)


if __name__ == "__main__":
    main()
