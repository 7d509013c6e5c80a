"""Adam in the eigenbasis of the gradients."""

import torch
from torch import nn

from latentzero.algorithms.optimizer import Optimizer


def fit_correlated_inputs(precondition, adapt=True, weight_decay=0.0):
    """Regress on inputs whose principal components differ in scale by a factor of 30."""
    torch.manual_seed(0)
    inputs = torch.randn(256, 16) * torch.logspace(0, -1.5, 16) @ torch.linalg.qr(torch.randn(16, 16)).Q
    model, targets = nn.Sequential(nn.Linear(16, 16)), inputs @ torch.randn(16, 16)
    optimizer = Optimizer(dict(model.named_parameters()), 0.03, weight_decay, precondition)
    for _ in range(80):
        for _ in range(5):
            optimizer.step(loss := (model(inputs) - targets).square().mean())
        if adapt:
            optimizer.finish_iteration()
    return loss.item(), model[0].weight


def test_correlated_inputs_are_fitted_in_fewer_steps():
    assert fit_correlated_inputs(True)[0] < fit_correlated_inputs(False)[0] / 1.5


def test_identity_basis_matches_adamw():
    weights = [fit_correlated_inputs(precondition, False, 0.1)[1] for precondition in (False, True)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_skipped_step_neither_moves_nor_decays_weights():
    model = nn.Sequential(nn.Linear(3, 3))
    optimizer = Optimizer(dict(model.named_parameters()), 0.1, 1.0, precondition=True)
    optimizer.step(model[0].weight.sum())
    expected = model[0].weight.clone()
    optimizer.step(model[0].weight.sum(), skip=torch.tensor(True))
    assert torch.equal(model[0].weight, expected)
