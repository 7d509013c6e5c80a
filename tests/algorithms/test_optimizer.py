"""The optimizer, on the kinds of parameters that a custom encoder can have."""

import copy

import pytest
import torch
from gymnasium import spaces
from helpers.envs import ActionValidatingEnv, ContextualBanditEnv
from helpers.loops import make_tiny_loop
from helpers.runs import have_equal_weights, train_tiny
from torch import nn

import latentzero
from latentzero.algorithms.optimizer import Optimizer
from latentzero.core.errors import RunError

IMAGE_SPACE = spaces.Box(0, 1, (3, 8, 8), seed=0)
IMAGES = [IMAGE_SPACE.sample(), IMAGE_SPACE.sample()]
CONVERSIONS = {
    "channels-last": {"memory_format": torch.channels_last},
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16},
}
parametrize_conversion = pytest.mark.parametrize("conversion", CONVERSIONS.values(), ids=CONVERSIONS)


def make_convolution(**conversion):
    torch.manual_seed(0)
    return nn.Conv2d(3, 4, 3).to(**conversion)


def assert_matches_torch_adamw(module, reference, compute_loss):
    optimizer = Optimizer(dict(module.named_parameters()), 1e-4, weight_decay=0.1)
    adamw = torch.optim.AdamW(reference.parameters(), 1e-4, (0.9, 0.99), 1e-6, weight_decay=0.1)
    for _ in range(200):
        optimizer.step(compute_loss(module))
        adamw.zero_grad()
        compute_loss(reference).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 1)
        adamw.step()
    # bfloat16 rounds these weights by up to 1e-3, and the steps add up to 2e-2.
    tolerance = 2e-3 if module.weight.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(module.weight, reference.weight, check_dtype=False, atol=tolerance, rtol=0)


@parametrize_conversion
def test_steps_match_adamw_in_any_layout_and_dtype(conversion):
    module, reference = make_convolution(**conversion), make_convolution()
    gradient = torch.randn(module.weight.shape)
    assert_matches_torch_adamw(module, reference, lambda module: (module.weight * gradient).sum())


def test_sparse_embedding_matches_a_dense_one():
    reference = nn.Embedding(5, 3)
    module = copy.deepcopy(reference)
    module.sparse = True
    assert_matches_torch_adamw(module, reference, lambda module: module(torch.tensor([1, 3, 1])).sum())


@parametrize_conversion
def test_skipped_step_keeps_weights_that_were_loaded_later(conversion):
    module = make_convolution(**conversion)
    optimizer = Optimizer(dict(module.named_parameters()), 0.1)
    nn.init.ones_(module.weight)
    optimizer.step(module.weight.sum(), skip=torch.tensor(True))
    assert (module.weight == 1).all()


@parametrize_conversion
def test_run_with_such_an_encoder_resumes_exactly_and_acts(conversion, tmp_path):
    def train(name, max_env_step):
        return train_tiny(make_env, tmp_path / name, max_env_step=max_env_step, encoder=encoder)

    def make_env():
        return ContextualBanditEnv(IMAGE_SPACE, IMAGES)

    encoder = make_convolution(**conversion)
    train("resumed", 32)
    run = train("resumed", 64)
    assert have_equal_weights(run, train("uninterrupted", 64))
    assert latentzero.load(run, encoder=encoder).act(IMAGES[0]) in (0, 1)


def test_restore_error_names_the_stored_key():
    loop = make_tiny_loop("CartPole-v1")
    for key in ("policy_optimizer.actor.linears.0.bias.exp_avg", "replay.write_counts", "replay.rng"):
        state = loop.state_dict()
        del state[key]
        with pytest.raises(RunError, match=f"cannot restore '{key}': the stored state has no such key"):
            loop.load_state_dict(state)
    with pytest.raises(RunError, match=r"'replay.write_counts': expected shape \(\d+,\), got \(99,\)"):
        loop.load_state_dict(loop.state_dict() | {"replay.write_counts": torch.zeros(99)})


def test_ppo_diagnostics_reflect_a_single_step():
    class LinearRewardEnv(ActionValidatingEnv):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action[0]), *rest

    overrides = {"ppo.epochs": 1, "ppo.clip_ratio": 1e-3}
    record = make_tiny_loop(lambda: LinearRewardEnv(spaces.Box(-1, 1, (1,))), **overrides).run_iteration()
    assert record["ppo_steps"] == 1
    assert record["approx_kl"] > 1e-6
    assert record["clip_fraction"] > 0.5
