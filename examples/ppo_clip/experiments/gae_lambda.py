"""The exact bias and variance of GAE, for critics that predict 1, 0.5 and 0 times the true value.

A uniform policy selects one of two chains of ten steps. The mean reward per step is +0.1 in one and -0.1 in
the other. Without discounting the initial state has value 0, so selecting the first has an advantage of 1.
"""

import torch
from from_scratch import compute_gae
from matplotlib.figure import Figure

from experiments.output import save_figure, save_table

NUM_STEPS, REWARD_STD = 10, 0.2
# The fraction of the true value that each critic predicts.
CRITIC_SCALES = {"Exact critic": 1.0, "Half-right critic": 0.5, "Blank critic": 0.0}


def compute_squared_bias_and_variance(gae_lambda: float, critic_scale: float) -> tuple[float, float]:
    mean_reward = torch.full((NUM_STEPS,), 1 / NUM_STEPS, dtype=torch.float64, requires_grad=True)
    value = critic_scale * torch.linspace(1, 0, NUM_STEPS + 1, dtype=torch.float64)
    value[0] = 0  # The initial state precedes the selection of a chain.
    is_last = torch.arange(NUM_STEPS) == NUM_STEPS - 1
    estimate = compute_gae(
        mean_reward, value[:-1], value[1:], is_last, torch.zeros_like(is_last), gamma=1, gae_lambda=gae_lambda
    )[0]
    # GAE is linear in the rewards: their means give its mean, and their coefficients give its variance.
    (coefficient,) = torch.autograd.grad(estimate, mean_reward)
    return (estimate.item() - 1) ** 2, REWARD_STD**2 * coefficient.square().sum().item()


def main() -> None:
    lambdas = [step / 100 for step in range(101)]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(CRITIC_SCALES), sharey=True)
    rows = []
    for axes, (name, critic_scale) in zip(panels, CRITIC_SCALES.items(), strict=True):
        squared_bias, variance = torch.tensor(
            [compute_squared_bias_and_variance(gae_lambda, critic_scale) for gae_lambda in lambdas]
        ).T
        error = squared_bias + variance
        best_index = int(error.argmin())
        axes.plot(lambdas, error, color="0.75", linewidth=5, label="mean squared error")
        axes.plot(lambdas, squared_bias, label="squared bias")
        axes.plot(lambdas, variance, "--", label="variance")
        axes.plot(lambdas[best_index], error[best_index], "ko", label="best λ")
        axes.set(title=name, xlabel="λ")
        rows.append(
            [
                name,
                f"{error[0]:.2f}",
                f"{error[-1]:.2f}",
                f"{lambdas[best_index]:.2f}",
                f"{error[best_index]:.2f}",
            ]
        )
    panels[0].legend(loc="upper left")
    save_table("gae_lambda", ["", "Error at λ = 0", "Error at λ = 1", "Best λ", "Error there"], rows)
    save_figure("gae_lambda", figure)


if __name__ == "__main__":
    main()
