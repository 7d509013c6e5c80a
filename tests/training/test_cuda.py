"""A run on CUDA has the same guarantees as a run on a CPU."""

from functools import partial

import pytest
import torch
from gymnasium import spaces
from helpers.envs import ActionValidatingEnv, ContextualBanditEnv
from helpers.loops import make_agent, train_loop
from helpers.runs import drop_timing_metrics, have_equal_weights, requires_cuda, train_tiny

import latentzero
from latentzero.config import parsing
from latentzero.core import hardware
from latentzero.training.api import get_emulator_thread_count

IMAGE_SPACE = spaces.Box(0, 255, (12, 12, 3), "uint8", seed=0)
IMAGES = [IMAGE_SPACE.sample(), IMAGE_SPACE.sample()]
ENVS = {
    "continuous": partial(ActionValidatingEnv, spaces.Box(-1, 1, (2,))),
    "multi-discrete": partial(ActionValidatingEnv, spaces.MultiDiscrete([2, 3])),
    "image": partial(ContextualBanditEnv, IMAGE_SPACE, IMAGES),
}


@requires_cuda
@pytest.mark.parametrize("env", ENVS.values(), ids=ENVS)
def test_cuda_run_resumes_exactly_and_saved_agent_reproduces_logged_returns(env, policy, tmp_path):
    train_on_cuda = partial(train_tiny, env, policy=policy, device="cuda")
    uninterrupted_run = train_on_cuda(tmp_path / "uninterrupted", max_env_step=160)
    train_on_cuda(tmp_path / "resumed", max_env_step=80)
    resumed_run = train_on_cuda(tmp_path / "resumed", max_env_step=160)
    assert have_equal_weights(uninterrupted_run, resumed_run)
    assert drop_timing_metrics(uninterrupted_run.metrics) == drop_timing_metrics(resumed_run.metrics)
    assert latentzero.evaluate(uninterrupted_run, env).returns == uninterrupted_run.evaluations[-1]["returns"]


@requires_cuda
def test_run_resumes_on_another_device(policy, tmp_path):
    for max_env_step, device in [(80, "cuda"), (96, "cpu"), (176, "cuda")]:
        run = train_tiny(ENVS["continuous"], tmp_path, policy, device=device, max_env_step=max_env_step)
    assert [record["env_step"] for record in run.metrics] == list(range(16, 177, 16))


@requires_cuda
def test_custom_encoder_with_host_sync_trains_with_default_config(tmp_path):
    class HostSyncEncoder(torch.nn.Linear):
        def forward(self, x):
            assert x.isfinite().all()
            return super().forward(x)

    encoder = HostSyncEncoder(2, 4)
    run = train_tiny(ENVS["continuous"], tmp_path, encoder=encoder, device="cuda", max_env_step=96)
    assert run.metrics[-1]["env_step"] == 96


@requires_cuda
def test_image_task_is_learned_in_mixed_precision(policy):
    agent = make_agent(train_loop(ENVS["image"], policy, 800, device="cuda"))
    assert latentzero.evaluate(agent, ENVS["image"]).mean == 1


@pytest.mark.parametrize(
    ("device", "overrides", "expected_count"), [("cuda", {}, 12), ("cuda", {"threads": 1}, 1), ("cpu", {}, 1)]
)
def test_emulator_uses_all_cores_only_on_cuda_with_threads_unset(
    device, overrides, expected_count, monkeypatch
):
    monkeypatch.setattr(hardware, "get_cpu_count", lambda: 12)
    config = parsing.validate_config({"env": "Pong", "policy": "unizero_ppo"} | overrides)
    assert get_emulator_thread_count(config, torch.device(device)) == expected_count
