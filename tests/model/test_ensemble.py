"""Disagreement measures the model's own error, and not the env's noise."""

import torch

from latentzero.algorithms.optimizer import Optimizer
from latentzero.model.ensemble import DisagreementEnsemble, compute_disagreement_reward


def test_disagreement_is_high_on_unseen_actions_and_low_on_noisy_states():
    torch.manual_seed(0)
    ensemble = DisagreementEnsemble(latent_dim=2, action_input_dim=1)
    optimizer = Optimizer(dict(ensemble.named_parameters()), 3e-3)
    for _ in range(300):
        latent, action = torch.randn(128, 2), 0.3 * torch.randn(128, 1)
        noise = torch.randn(128, 2) * (latent[:, :1] > 0)
        optimizer.step(ensemble.compute_loss(latent, action, latent + action + noise).mean())
    with torch.no_grad():
        noisy_latent = latent.abs()
        assert 0.5 < ensemble(noisy_latent, action).mean() < 1.5
        assert ensemble(latent, action + 3).mean() > 3


def test_penalty_leaves_ordinary_disagreement_alone():
    disagreement = torch.tensor([0.5, 1.5, 5.5])
    assert compute_disagreement_reward(disagreement, -0.5, torch.tensor(0)).tolist() == [0, 0, -2]
    assert compute_disagreement_reward(disagreement, -0.5, torch.tensor(10)).tolist() == [0, 0, -4]
    assert compute_disagreement_reward(disagreement, 2.0, torch.tensor(10)).tolist() == [-1, 1, 9]
