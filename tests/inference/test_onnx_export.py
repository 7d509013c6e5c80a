import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers.bouncing_ball_env import BouncingBallEnv, make_landmark_loop
from helpers.envs import RandomWalkEnv
from helpers.loops import make_agent, perturb_weights
from helpers.runs import train_tiny
from helpers.serving import SPACE_PAIRS, assert_actions_close, make_random_agent

import latentzero
from latentzero.cli import main
from latentzero.core.pytree import tree_index
from latentzero.core.space_leaves import get_leaf

ONNX_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(int64)": np.int64,
    "tensor(uint8)": np.uint8,
}


@pytest.mark.parametrize(
    ("name", "action_rule", "batch"),
    [
        ("Discrete", "greedy", False),
        ("Discrete", "sample", False),
        ("MultiDiscrete", "sample", True),
        ("MultiBinary", "greedy", True),
        ("Box", "greedy", False),
        ("hybrid", "sample", True),
    ],
)
def test_onnx_actions_match_agent(tmp_path, name, action_rule, batch):
    observation_space, action_space = SPACE_PAIRS[name]
    agent, rng = make_random_agent(observation_space, action_space, action_rule), np.random.default_rng(0)
    session = onnxruntime.InferenceSession(latentzero.export(agent, tmp_path / "agent.onnx", batch=batch))
    inputs, actions = {node.name: node for node in session.get_inputs()}, agent.specs.actions
    assert [node.name for node in session.get_outputs()] == [
        *(leaf.name for leaf in actions.leaves),
        "next_memory",
    ]
    observation_paths = json.loads(session.get_modelmeta().custom_metadata_map["observation_paths"])
    observation_space.seed(0)
    distinct_actions = set()
    for seed, batch_size in [(0, 1), (7, 3), (2**24 - 1, 5)]:
        agent.reset(seed)
        memory = np.zeros((batch_size, inputs["memory"].shape[-1]), np.float32)
        memory[-1, -1] = seed  # The last row is compared. The others have another seed.
        memory = memory if batch else memory[-1]
        for _ in range(5 * agent.config.context):
            observation = observation_space.sample()
            feed = {
                name: np.asarray(get_leaf(observation, path), ONNX_DTYPES[inputs[name].type])
                for name, path in observation_paths.items()
            }
            if "action_mask" in inputs:
                masks = [
                    rng.permutation(size) != int(rng.integers(2 * size)) for size in actions.discrete_sizes
                ]
                feed["action_mask"] = np.concatenate(masks)
            expected = agent.act(observation, feed.get("action_mask"))
            if batch:
                feed = {name: np.stack([value] * batch_size) for name, value in feed.items()}
            *leaves, memory = session.run(None, feed | {"memory": memory})
            leaves = tree_index(tuple(leaves), -1) if batch else leaves
            for leaf, value in zip(actions.leaves, leaves, strict=True):
                assert (value.dtype, value.shape) == (leaf.spec.dtype, leaf.spec.shape)
            assert_actions_close(action_space, actions.nest(iter(leaves)), expected)
            distinct_actions.add(repr(leaves))
    assert len(distinct_actions) > 2


# With one landmark, the pairwise features are empty.
@pytest.mark.parametrize(("landmark_count", "batch"), [(1, False), (6, True)])
def test_onnx_with_landmarks_matches_agent_actions_and_state(landmark_count, batch, tmp_path):
    loop, env = make_landmark_loop(**{"landmarks.count": landmark_count}), BouncingBallEnv()
    loop.run_iteration()
    perturb_weights(loop.learner.model)
    agent = make_agent(loop)
    session = onnxruntime.InferenceSession(latentzero.export(agent, tmp_path / "agent.onnx", batch=batch))
    memory, observation = np.zeros(session.get_inputs()[0].shape[-1], np.float32), env.reset(seed=0)[0]
    for _ in range(8):
        feed = {"memory": memory, "observation": observation, "action_mask": np.ones(3, bool)}
        outputs = tuple(session.run(None, tree_index(feed, None) if batch else feed))
        action, memory = tree_index(outputs, 0) if batch else outputs
        assert action == agent.act(observation)
        observation = env.step(action)[0]
    expected_prefix = torch.cat(
        [agent._episode.state.kv_cache.flatten(), agent._episode.state.action.flatten()]
    )
    np.testing.assert_allclose(memory[: len(expected_prefix)], expected_prefix, atol=1e-3)


def test_onnx_file_is_self_contained_and_runs_without_pytorch(tmp_path, capsys):
    run, onnx_path = train_tiny(RandomWalkEnv, tmp_path / "run", "unizero"), tmp_path / "out" / "agent.onnx"
    assert main(["export", str(run.path), "--out", str(run.path / "agent.safetensors")]) == 2
    assert main(["export", str(run.path), "--out", str(onnx_path)]) == 0
    assert "without search" in capsys.readouterr().err
    assert list(onnx_path.parent.iterdir()) == [onnx_path]
    assert latentzero.__path__[0].encode() not in onnx_path.read_bytes()
    assert onnx.load(onnx_path).ir_version == 10  # As docs/deploying.md says.
    script = """
import sys
sys.modules.update(torch=None, latentzero=None)
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("agent.onnx")
memory = np.zeros(session.get_inputs()[0].shape, np.float32)
feed = {"memory": memory, "observation": np.float32([0.3, 0]), "action_mask": np.ones(3, bool)}
print(session.run(["action"], feed)[0])
"""
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=onnx_path.parent)
    assert int(stdout) == latentzero.load(run, simulations=0).act([0.3, 0])
