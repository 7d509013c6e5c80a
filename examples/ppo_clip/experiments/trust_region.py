"""The size of a policy update on the bandit, with clipping and with a KL constraint."""

import torch
from from_scratch import compute_log_ratio, normalize_advantages
from torch import Tensor

from experiments.bandit import Batch, compute_kl, make_ppo_update, train_policy
from experiments.output import format_mean_and_stderr, save_runs, save_table

MAX_KL = 0.02


def update_with_kl_constraint(batch: Batch) -> Tensor:
    """Take TRPO's step: a natural gradient step, backtracked until KL <= MAX_KL and the surrogate rises."""
    old_policy, advantage = batch.old_policy, normalize_advantages(batch.advantage)

    def compute_surrogate(policy: Tensor) -> Tensor:
        return (compute_log_ratio(policy, old_policy).gather(-1, batch.action).exp() * advantage).mean(-1)

    logits = old_policy.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(compute_surrogate(logits.log_softmax(-1)).sum(), logits)
    # A softmax has the Fisher matrix F = diag(p) - p p', and its gradient g sums to 0, so F (g / p) = g.
    direction = gradient / old_policy.exp()
    step = direction * (2 * MAX_KL / (gradient * direction).sum(-1, keepdim=True)).sqrt()

    policy = old_policy
    # The step size increases, so each run keeps its largest valid step.
    for backtrack_count in reversed(range(20)):
        candidate = (old_policy + 0.8**backtrack_count * step).log_softmax(-1)
        is_valid = (compute_kl(old_policy, candidate) <= MAX_KL) & (
            compute_surrogate(candidate) > compute_surrogate(old_policy)
        )
        policy = torch.where(is_valid[:, None], candidate, policy)
    return policy


def main() -> None:
    update_functions = {
        f"Clip at 0.2, learning rate {learning_rate}": make_ppo_update(learning_rate=learning_rate)
        for learning_rate in (0.03, 0.3, 3, 10)
    }
    update_functions[f"KL at most {MAX_KL}"] = update_with_kl_constraint
    rows, run_columns = [], {}
    for name, update in update_functions.items():
        history = train_policy(update)
        mean_kl, max_kl = history.kl.mean(-1), history.kl.amax(-1)
        ratio, final_reward = history.max_ratio.amax(-1), history.reward[:, -1]
        run_columns |= {f"{name}: mean KL": mean_kl, f"{name}: max KL": max_kl}
        run_columns |= {f"{name}: max ratio": ratio, f"{name}: final reward": final_reward}
        update_size_cells = [f"{mean_kl.mean():.4f}", f"{max_kl.max():.3f}", f"{ratio.max():.1f}"]
        rows.append([name, *update_size_cells, format_mean_and_stderr(final_reward)])
    save_table("trust_region", ["Update", "Mean KL", "Largest KL", "Largest ratio", "Final reward"], rows)
    save_runs("trust_region", run_columns)


if __name__ == "__main__":
    main()
