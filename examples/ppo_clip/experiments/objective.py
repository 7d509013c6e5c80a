"""Plot one sample's clipped objective and its autograd gradient against the ratio."""

import torch
from from_scratch import compute_clipped_surrogate
from matplotlib.figure import Figure

from experiments.output import save_figure

EPSILON = 0.2


def main() -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    columns = figure.subplots(2, 2, sharex=True).T
    for (top, bottom), sign in zip(columns, (1.0, -1.0), strict=True):
        ratio = torch.linspace(0.4, 1.6, 1200)
        log_prob = ratio.log().requires_grad_()
        objective = compute_clipped_surrogate(log_prob.exp(), torch.tensor(sign), EPSILON)
        (gradient,) = torch.autograd.grad(objective.sum(), log_prob)
        for axes, curve in ((top, objective.detach()), (bottom, gradient)):
            axes.axvspan(1 - EPSILON, 1 + EPSILON, color="0.93", label=f"1 ± ε, with ε = {EPSILON}")
            # r * A is its own derivative with respect to log r, so one dashed line serves both rows.
            axes.plot(ratio, ratio * sign, "--", color="0.5", label="unclipped")
            axes.plot(ratio, curve, linewidth=2.5, label="clipped")
        top.set(title=f"{'A good' if sign > 0 else 'A bad'} action: A = {sign:+.0f}", ylabel="objective")
        bottom.set(xlabel="ratio r", ylabel="d objective / d log-probability")
    columns[0, 0].legend(loc="upper left")
    save_figure("objective", figure)


if __name__ == "__main__":
    main()
