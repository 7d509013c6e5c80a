"""The effect of epsilon, from 0 to no clipping, and of the gradient steps per batch, on the bandit."""

import math

from matplotlib.figure import Figure

from experiments.bandit import NUM_RUNS, NUM_UPDATES, History, make_ppo_update, train_policy
from experiments.output import format_mean_and_stderr, save_figure, save_runs, save_table


def save_results(name: str, histories: dict[str, History]) -> None:
    rows, run_columns = [], {}
    for label, history in histories.items():
        final_reward, kl, ratio = history.reward[:, -1], history.kl[:, 0], history.max_ratio[:, 0]
        run_columns |= {
            f"{label}: final reward": final_reward,
            f"{label}: KL": kl,
            f"{label}: largest ratio": ratio,
        }
        success_summary = f"{(final_reward > 0.95).sum()} of {NUM_RUNS}"
        rows.append(
            [
                label,
                f"{kl.mean():.2g}",
                f"{ratio.mean():.2f}",
                format_mean_and_stderr(final_reward),
                success_summary,
            ]
        )
    header = ["", "KL, first update", "Largest ratio, first update", "Final reward", "Runs above 0.95"]
    save_table(name, header, rows)
    save_runs(name, run_columns)


def main() -> None:
    epsilon_histories = {
        f"ε = {epsilon}": train_policy(make_ppo_update(epsilon)) for epsilon in (0, 0.05, 0.2, 0.5, 100)
    }
    reuse_histories = {
        f"{label}, {num_steps} steps": train_policy(make_ppo_update(epsilon, num_steps))
        for num_steps in (30, 300)
        for label, epsilon in (("ε = 0.2", 0.2), ("No clipping", math.inf))
    }
    save_results("epsilon", epsilon_histories)
    save_results("clipping", reuse_histories)

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    updates = range(1, NUM_UPDATES + 1)
    for axes, (label, history) in zip(panels.flat, reuse_histories.items(), strict=True):
        axes.plot(updates, history.reward.T, color="C0", alpha=0.25, linewidth=0.8)
        axes.plot(
            updates, history.reward.mean(0), color="black", linewidth=2, label=f"mean of {NUM_RUNS} runs"
        )
        axes.set(title=label, xlabel="update", ylabel="expected reward")
        axes.label_outer()
    panels[0, 0].legend(loc="lower right")
    save_figure("clipping", figure)


if __name__ == "__main__":
    main()
