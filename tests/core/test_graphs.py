"""Captured functions must match eager ones."""

from unittest import mock

import pytest
import torch
from gymnasium import spaces
from helpers.bouncing_ball_env import make_landmark_loop
from helpers.envs import ActionMaskEnv, ActionValidatingEnv, ContextualBanditEnv
from helpers.keypoint_envs import TwoCameraEnv, use_short_fits
from helpers.loops import make_loop, make_tiny_loop, perturb_weights
from helpers.runs import drop_timing_metrics, requires_cuda
from torch.utils._python_dispatch import TorchDispatchMode

from latentzero.core import graphs
from latentzero.core.errors import RunError
from latentzero.core.graphs import CudaGraphWrapper, GraphWrapper
from latentzero.core.operation_replay import record_operations

IMAGE_SPACE = spaces.Box(0, 255, (12, 12, 3), "uint8", seed=0)
IMAGES = [IMAGE_SPACE.sample(), IMAGE_SPACE.sample()]
ENVS = {
    "action-mask": ActionMaskEnv,
    "pathwise": lambda: ActionValidatingEnv(spaces.Box(-1, 1, (4,))),
    "continuous": lambda: ActionValidatingEnv(spaces.Box(-1, 1, (2,))),
    "multi-discrete": lambda: ActionValidatingEnv(spaces.MultiDiscrete([2, 3])),
    "image": lambda: ContextualBanditEnv(IMAGE_SPACE, IMAGES),
}
parametrize_env = pytest.mark.parametrize("env", ENVS.values(), ids=ENVS)
parametrize_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
# These copy a value to or from the host, or have a data-dependent output shape.
HOST_SYNC_OPS = {
    "item",
    "is_nonzero",
    "_local_scalar_dense",
    "equal",
    "lift_fresh",
    "nonzero",
    "masked_select",
}


class CudaCaptureRules(TorchDispatchMode):
    """Fails on the operations that a CPU can record and a CUDA graph cannot."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in HOST_SYNC_OPS
        if name in ("index", "index_put_"):
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        return operation(*args, **(kwargs or {}))


@pytest.fixture
def recordings(monkeypatch):
    """Capture at the second call, under CUDA's rules. Returns the list that each recording is appended to."""
    recordings = []

    def capture(self, function, buffer_pool):
        def call_with_cuda_rules():
            # With "meta" as the default, a tensor that is created without a device causes a device mismatch.
            with torch.device("meta"), CudaCaptureRules():
                return function()

        recordings.append(record_operations(call_with_cuda_rules, buffer_pool))
        return recordings[-1]

    monkeypatch.setattr(graphs, "WARMUP_CALL_COUNT", 1)
    monkeypatch.setattr(GraphWrapper, "capture", capture)
    return recordings


def assert_graphs_match_eager(create_loop, iteration_count):
    def train():
        loop = create_loop()
        records = [loop.run_iteration() for _ in range(iteration_count)]
        return drop_timing_metrics(records), loop.learner.model.state_dict()

    records, weights = train()
    with mock.patch.object(graphs, "MAX_CAPTURED_GRAPHS", 0):
        eager_records, eager_weights = train()
    assert records == eager_records
    torch.testing.assert_close(weights, eager_weights, rtol=0, atol=0)


@parametrize_device
@parametrize_env
def test_graph_training_matches_eager(env, policy, device, recordings):
    assert_graphs_match_eager(lambda: make_tiny_loop(env, policy, decay_steps=10, device=device), 5)
    assert len(recordings) >= 6 or device == "cuda"


@parametrize_device
def test_graph_training_matches_eager_after_detector_refit(device, recordings):
    assert_graphs_match_eager(lambda: make_landmark_loop(device=device), 9)


@parametrize_device
def test_graph_training_matches_eager_after_keypoint_refit(device, recordings):
    with use_short_fits():
        assert_graphs_match_eager(
            lambda: make_tiny_loop(TwoCameraEnv, device=device, **{"model.keypoints": 3}), 6
        )


def test_graph_training_matches_eager_at_default_sizes(policy):
    assert_graphs_match_eager(
        lambda: make_loop("Pendulum-v1", {"policy": policy, "device": "cpu", "warmup_steps": 0}), 6
    )


def test_steps_after_kl_stop_change_nothing():
    def run_ppo_update(epochs):
        overrides = {"ppo.target_kl": 1e-4, "ppo.epochs": epochs, "ppo.minibatch_size": 4}
        loop = make_tiny_loop(ActionMaskEnv, **overrides)
        algorithm = loop.learner.algorithm
        metrics = algorithm.update_from_rollout(loop.collector.collect(algorithm.act, 8)[0])
        assert 0 < metrics["ppo_steps"] < 15
        return metrics, loop.learner.model.state_dict()

    torch.testing.assert_close(run_ppo_update(4), run_ppo_update(8))


@parametrize_device
def test_captured_ppo_update_rejects_off_policy_rollout(device):
    loop = make_tiny_loop(ActionMaskEnv, device=device)
    model, algorithm = loop.learner.model, loop.learner.algorithm
    for _ in range(5):
        loop.run_iteration()
    rollout = loop.collector.collect(algorithm.act, 8)[0]
    perturb_weights(model)
    initial_parameters = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(RunError, match="not on-policy"):
        algorithm.update_from_rollout(rollout)
    assert all(map(torch.equal, initial_parameters, model.parameters(), strict=True))


@requires_cuda
def test_capture_succeeds_when_earlier_graph_becomes_garbage():
    wrapper = CudaGraphWrapper(torch.device("cuda"))
    ones = torch.ones(3, device="cuda")
    earlier_graphs = [wrapper.capture(ones.neg)]

    def allocate_garbage(x):
        reference_cycle = [earlier_graphs.pop()]
        reference_cycle.append(reference_cycle)
        del reference_cycle
        return x + len([[] for _ in range(100_000)])  # Enough allocations to trigger a garbage collection.

    graph = wrapper.capture(lambda: allocate_garbage(ones))
    assert graph.outputs.tolist() == [100_001] * 3
