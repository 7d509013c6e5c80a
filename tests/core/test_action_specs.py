"""Conversion between the model's action vector and each kind of action space, and action masks."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

from latentzero.core.action_tensors import to_env_tensors
from latentzero.core.space_leaves import get_leaf
from latentzero.core.specs import deserialize_specs
from latentzero.envs.space_conversion import convert_spaces

INF = np.inf
HYBRID_SPACE = Dict(
    [("valve", Discrete(3, start=5)), ("dose", Tuple([Box(0, 4, (1,)), MultiDiscrete([2, 2])]))]
)
SPACES = {
    "Discrete": Discrete(3, start=-1),
    "MultiBinary": MultiBinary((2, 2)),
    "Box": Box(np.float32([-0.1, 3, 2, -INF, -INF]), np.float32([900, 3, INF, -5, INF])),
    "float16 Box": Box(0, INF, (2,), np.float16),
    "scalar integer Box": Box(-1, 1, (), np.int64),
    "bool Box": Box(0, 1, (2,), bool),
    "wide integer Box": Box(np.array([0, -1000]), np.array([1, 1000]), dtype=np.int32),
    "uint8 Box": Box(0, 255, (2,), np.uint8),
    "unbounded integer Box": Box(-INF, INF, (2,), np.int64),
    "lower-bounded integer Box": Box(0, INF, (2,), np.int16),
    "discrete Tuple": Tuple([Discrete(2), Discrete(40)]),
    "continuous Dict": Dict(b=Box(0, 1, ()), a=Box(-1, 1, (2, 1), np.float64)),
    "hybrid": HYBRID_SPACE,
}
parametrize_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


def make_spec(space, has_masks=False):
    return convert_spaces(Discrete(2), space, {}, has_masks).actions


def sample_actions(spec, scale):
    rng = np.random.default_rng(0)
    indices = rng.integers(np.array(spec.discrete_sizes, int), size=(50, len(spec.discrete_sizes)))
    values = scale * rng.normal(size=(50, len(spec.continuous_bounds)))
    return np.hstack([indices, values]).astype(np.float32 if spec.has_continuous else np.int64)


@parametrize_space
@pytest.mark.parametrize("scale", [1, 1e30])
def test_env_actions_are_in_space_and_match_tensor_form(space, scale):
    spec = make_spec(space)
    actions = sample_actions(spec, scale)
    assert all(space.contains(spec.to_env_action(action)) for action in actions)
    batch = spec.to_env_actions(actions)
    assert batch_space(space, len(actions)).contains(batch)
    for leaf, tensor in zip(spec.leaves, to_env_tensors(spec, torch.from_numpy(actions)), strict=True):
        torch.testing.assert_close(tensor, torch.from_numpy(get_leaf(batch, leaf.path)), atol=1e-4, rtol=1e-3)


@parametrize_space
@pytest.mark.parametrize("scale", [1, 100], ids=["interior", "at bounds"])
def test_from_env_action_inverts_to_env_action(space, scale):
    spec = make_spec(space)
    actions = sample_actions(spec, scale)
    batch = spec.to_env_actions(actions)
    recovered = spec.from_env_actions(batch)
    assert recovered.dtype == actions.dtype
    np.testing.assert_array_equal(spec.from_env_action(spec.to_env_action(actions[0])), recovered[0])
    for leaf in spec.leaves:
        actual, expected = (
            np.float64(get_leaf(one, leaf.path)) for one in (spec.to_env_actions(recovered), batch)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@parametrize_space
def test_specs_survive_json_round_trip(space):
    specs = convert_spaces(Dict(a=Tuple([Discrete(2), Box(0, 1, (2,))])), space, {}, False)
    assert deserialize_specs(json.loads(json.dumps(dataclasses.asdict(specs)))) == specs


@pytest.mark.parametrize(
    ("action", "expected_message"),
    [
        ({"valve": 8, "dose": ([1], [0, 0])}, "action.valve contains 8, expected .* from 5 to 7"),
        ({"valve": 5.5, "dose": ([1], [0, 0])}, "action.valve contains 5.5"),
        ({"valve": 5, "dose": ([4.5], [0, 0])}, "action.dose.0 contains 4.5, expected .* from 0 to 4"),
        ({"valve": 5, "dose": ([np.nan], [0, 0])}, "action.dose.0 contains nan"),
        ({"valve": 5, "dose": ([1], [0])}, r"action.dose.1 has shape \(1,\), expected \(2,\)"),
        ({"dose": ([1], [0, 0])}, "action.valve cannot be converted"),
    ],
)
def test_from_env_action_rejects_action_outside_space(action, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        make_spec(HYBRID_SPACE).from_env_action(action)


def test_rounded_integer_bounds_are_as_likely_as_interior_values():
    spec = make_spec(Box(0, 99, (1,), np.int64))
    uniform_actions = np.arctanh(np.linspace(-1, 1, 2001)[1::2, None])
    assert np.bincount(spec.to_env_actions(uniform_actions)[:, 0]).tolist() == [10] * 100


def test_masked_integer_box_is_discrete_however_wide():
    assert make_spec(Box(0, 99, (1,), np.int64), has_masks=True).discrete_sizes == (100,)


def test_dict_action_has_env_key_order_and_specs_do_not_depend_on_it():
    spec = make_spec(HYBRID_SPACE)
    assert list(spec.to_env_action(np.zeros(4))) == ["valve", "dose"]
    assert spec == make_spec(Dict(list(HYBRID_SPACE.items())[::-1]))


@pytest.mark.parametrize(
    "mask",
    [
        [1, 1, 0, 1, 0, 0, 1],
        {"valve": [0, 0, 1], "dose": (None, ([1, 1], [0, 1]))},
        {"valve": np.int8([0, 0, 1]), "dose": [1, 1, 0, 1]},
    ],
)
def test_hybrid_mask_is_flat_or_nested(mask):
    spec = make_spec(HYBRID_SPACE)
    is_legal = spec.parse_action_mask(mask)
    assert is_legal.tolist() == [1, 1, 0, 1, 0, 0, 1]
    action = spec.to_env_action(spec.make_placeholder_action(is_legal))
    assert (action["valve"], action["dose"][1].tolist()) == (7, [0, 1])


@pytest.mark.parametrize(
    ("mask", "expected_message"),
    [
        ([1, 1, 1], "has 3 entries, expected 7 .*4 for action.dose.1, 3 for action.valve"),
        ({"valve": [1, 1]}, r"\['valve'\] has 2 entries, expected 3"),
        ({"vlave": [1, 1, 1]}, "has the key 'vlave'"),
        ({"valve": [0, 0, 0]}, "no legal action"),
    ],
)
def test_invalid_hybrid_mask_is_rejected(mask, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        make_spec(HYBRID_SPACE).parse_action_mask(mask)
