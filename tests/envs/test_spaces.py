"""Conversion and training for each supported space, and rejection of unsupported spaces."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers.envs import ActionValidatingEnv, ContextualBanditEnv
from helpers.hybrid_envs import HybridBanditEnv, OrderQuantityEnv
from helpers.loops import compute_state, make_agent, make_tiny_loop
from helpers.runs import have_equal_weights, make_tiny_config, train_tiny

import latentzero
from latentzero.core.errors import SettingError
from latentzero.core.specs import get_observation_kinds
from latentzero.envs.space_conversion import convert_spaces

INF = np.inf


def make_image_case(*shape):
    """Return an image space and two distinct observations in it."""
    blank_image, half_filled_image = np.zeros((2, *shape), np.uint8)
    half_filled_image.flat[: half_filled_image.size // 2] = 200
    return Box(0, 255, shape, np.uint8), (blank_image, half_filled_image)


def make_table_case(*shape):
    """Return an unbounded table whose first feature is about 1e6, and whose second holds the context."""
    tables = np.zeros((2, *shape), np.float32)
    tables[..., 0], tables[1, ..., 1] = 1e6, 1
    return Box(-INF, INF, shape), tuple(tables)


def make_nested_observation(context):
    return {
        "z": (1.0, {"context": context - 7}),
        "name": "abc",
        "image": np.ones((6, 6, 3), np.uint8),
        "a": [1, 0],
    }


NESTED_SPACE = Dict(
    [
        ("z", Tuple([Box(0, 2, ()), Dict(context=Discrete(2, start=-7))])),
        ("name", Text(5)),
        ("a", MultiBinary(2)),
        ("image", make_image_case(6, 6, 3)[0]),
    ]
)
OBSERVATION_CASES = {
    "offset Discrete": (Discrete(3, start=10), (10, 12)),
    "MultiDiscrete": (MultiDiscrete([[2, 3]], start=[[-1, 4]]), ([[0, 4]], [[0, 6]])),
    "MultiBinary": (MultiBinary(3), ([0, 1, 0], [0, 1, 1])),
    "scalar": (Box(0, 1, ()), (0.25, 0.75)),
    "bool": (Box(0, 1, (2,), bool), ([True, False], [True, True])),
    "float64, constant and 1.8e9 ± 1": (Box(-INF, INF, (2,), np.float64), ([5, 1.8e9 - 1], [5, 1.8e9 + 1])),
    "int64 1.8e9 ± 1": (Box(0, 2**40, (1,), np.int64), ([1_799_999_999], [1_800_000_001])),
    "table": make_table_case(5, 6, 5),
    "mixed category sizes": (MultiDiscrete([2, 20, 2]), ([0, 7, 0], [0, 7, 1])),
    "nested": (NESTED_SPACE, (make_nested_observation(0), make_nested_observation(1))),
    "HWC": make_image_case(12, 16, 3),
    "CHW": make_image_case(3, 12, 16),
    "HW": make_image_case(12, 16),
    "7×7×3": make_image_case(7, 7, 3),
}


# Every phase runs: the world model update, and imagination or reanalysis. The entropy weights keep the actor
# from converging before the model has learned to separate the contexts.
LEARNING_CONFIG = {
    "n_envs": 16,
    "rollout_steps": 2,
    "context": 1,
    "model.width": 32,
    "model.hidden": 64,
    "model.replay_ratio": 0.125,
    "model.batch_size": 32,
}
LEARNING_CONFIG_BY_POLICY = {
    "unizero_ppo": {
        "ppo.epochs": 2,
        "ppo.entropy_weight": 0.2,
        "learning_rate": 1e-3,
        "imagination.starts": 16,
    },
    "unizero": {"search.entropy_weight": 0.3, "search.simulations": 8, "search.reanalysis_simulations": 8},
}
MAX_ITERATIONS = 200


def assert_learns(env_fn, policy, is_solved):
    """Train until `is_solved(loop)`, and fail after MAX_ITERATIONS."""
    loop = make_tiny_loop(env_fn, policy, **LEARNING_CONFIG | LEARNING_CONFIG_BY_POLICY[policy])
    for _ in range(MAX_ITERATIONS):
        loop.run_iteration()
        if is_solved(loop):
            return
    pytest.fail(f"not solved in {loop.env_step} env steps")


# Both policies share the encoder and the dynamics, so search runs two cases that cover every kind.
@pytest.mark.parametrize(
    ("kind", "policy"),
    [*((kind, "unizero_ppo") for kind in OBSERVATION_CASES), ("nested", "unizero"), ("table", "unizero")],
)
def test_actor_and_reward_model_learn_each_observation_space(kind, policy):
    space, contexts = OBSERVATION_CASES[kind]
    # Search exploits any gap at once, after which replay gets few examples of the worse action.
    min_reward_gap = 0 if policy == "unizero" else 0.5

    @torch.no_grad()
    def is_context_solved(loop, best_action):
        model, state = loop.learner.model, compute_state(loop, contexts[best_action])
        actions = torch.tensor([[best_action], [1 - best_action]])
        prediction = model.predict_transition(state.features.expand(2, -1), actions)
        rewards, _ = model.predict_reward_continuation(prediction, *[state.latent.expand(2, -1)] * 2)
        probability = model.policy(state.features, None).log_prob(actions[:1]).exp()
        return probability > 0.7 and rewards[0] - rewards[1] > min_reward_gap

    env_fn = partial(ContextualBanditEnv, space, contexts)
    assert_learns(env_fn, policy, lambda loop: is_context_solved(loop, 0) and is_context_solved(loop, 1))


# (env function, maximum reward)
ACTION_CASES = {
    "hybrid": (HybridBanditEnv, 3),
    "masked hybrid": (partial(HybridBanditEnv, use_masks=True), 3),
    "categorical integer Box": (partial(OrderQuantityEnv, high=3, tolerance=0), 1),
    "rounded integer Box": (partial(OrderQuantityEnv, high=1000, tolerance=100), 1),
}


@pytest.mark.parametrize("kind", ACTION_CASES)
def test_actor_learns_each_action_space(kind, policy):
    env_fn, max_reward = ACTION_CASES[kind]
    env = env_fn()

    def is_context_solved(loop, context):
        env.context, action_mask = context, env.get_info().get("action_mask")
        return env.step(make_agent(loop, simulations=0).act([context], action_mask))[1] == max_reward

    assert_learns(env_fn, policy, lambda loop: is_context_solved(loop, 0) and is_context_solved(loop, 1))


def test_hybrid_run_resumes_exactly_and_loads(policy, tmp_path):
    env_fn = partial(HybridBanditEnv, use_masks=True)
    uninterrupted_run = train_tiny(env_fn, tmp_path / "uninterrupted", policy, max_env_step=32)
    for max_env_step in (16, 32):
        resumed_run = train_tiny(env_fn, tmp_path / "resumed", policy, max_env_step=max_env_step)
    assert have_equal_weights(uninterrupted_run, resumed_run)
    assert latentzero.evaluate(resumed_run, env_fn).returns == uninterrupted_run.evaluations[-1]["returns"]


def make_specs(observation_space, action_space=None, info=None, kinds=None):
    action_space = Discrete(2) if action_space is None else action_space
    return convert_spaces(observation_space, action_space, info or {}, False, kinds)


@pytest.mark.parametrize(
    ("shape", "dtype", "kind", "channels_last"),
    [
        ((60, 80, 3), np.uint8, "image", True),
        ((3, 60, 80), np.uint8, "image", False),
        ((60, 80), np.uint8, "image", False),
        ((10, 10, 10), bool, "image", True),
        ((4, 20, 20, 3), np.float32, "image", True),
        ((5, 6), np.float32, "vector", False),
        ((3, 3, 2), np.uint8, "vector", False),
    ],
)
def test_observation_kind_and_layout_are_inferred_from_shape(shape, dtype, kind, channels_last):
    (spec,) = make_specs(Box(0, 1, shape, dtype)).observations
    assert (spec.kind, spec.channels_last) == (kind, channels_last)


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (Box(-INF, INF, (16, 16)), "vector"),
        (Box(-INF, INF, (64, 64)), "vector"),
        (Box(-INF, INF, (5, 30, 8)), "vector"),
        (Box(-10, 10, (3, 32, 32), np.float64), "vector"),
        (Box(0, 1, (30, 20)), "vector"),
        (Box(0, 1, (10, 30, 8)), "vector"),
        (Box(0, 10**6, (20, 20), np.int64), "vector"),
        (Box(0, 1, (28, 28)), "image"),
        (Box(0, 1, (60, 80)), "image"),
        (Box(0, 255, (3, 24, 32)), "image"),
        (Box(0, 1, (10, 10, 7)), "image"),
        (Box(0, 10, (7, 7, 3), np.int64), "image"),
        (Box(-INF, INF, (3, 84, 84)), "image"),
    ],
    ids=str,
)
def test_tables_are_vectors_and_float_images_are_images(space, kind):
    assert make_specs(space).observations[0].kind == kind


@pytest.mark.parametrize(
    ("space", "dtype"),
    [
        (Box(0, 1, (2,)), "float32"),
        (Box(0, 1, (2,), np.float64), "float64"),
        (Box(0, 2**24, (2,), np.int64), "float32"),
        (Box(-(2**24) - 1, 0, (2,), np.int32), "float64"),
        (Box(-INF, INF, (2,), np.int64), "float64"),
    ],
    ids=str,
)
def test_vector_storage_dtype_holds_every_value_exactly(space, dtype):
    assert make_specs(space).observations[0].dtype == dtype


@pytest.mark.parametrize(
    ("space", "kind", "value", "expected"),
    [
        (Box(-INF, INF, (2, 2)), "image", [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        (MultiBinary((2, 2)), "image", [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
        (Box(0, 255, (5, 5), np.uint8), "vector", np.eye(5), np.eye(5)),
        (Discrete(10**9, start=5), "vector", 123_456_789, 123_456_789),
        (Box(-1, 1, (2,), np.int8), "categorical", [-1, 1], [0, 2]),
        (Box(1, 4, ()), "categorical", 3.0, 2),
    ],
)
def test_observation_kinds_overrides_named_leaf(space, kind, value, expected):
    specs = make_specs(Dict(grid=space, other=Discrete(2)), kinds={"observation.grid": kind})
    assert [spec.kind for spec in specs.observations] == [kind, "categorical"]
    assert specs.parse_observation({"grid": value, "other": 0})[0].tolist() == np.array(expected).tolist()


@pytest.mark.parametrize(
    ("kinds", "expected_message"),
    [
        ({"grid": "image"}, r"leaf name from \['observation.grid'\], got 'grid'"),
        ({"observation.grid": "image"}, "observation.grid cannot be 'image': expected 2 to 4 axes"),
        ({"observation.grid": "categorical"}, "cannot be 'categorical': expected finite integer bounds"),
    ],
)
def test_observation_kinds_rejects_unknown_leaf_and_impossible_kind(kinds, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        make_specs(Dict(grid=Box(0, INF, (4,))), kinds=kinds)


def test_observation_kinds_setting_applies_to_training_resume_and_evaluation(tmp_path):
    env_fn, kinds = partial(ContextualBanditEnv, *make_table_case(6, 6)), {"observation": "image"}
    for max_env_step in (16, 32):
        run = train_tiny(env_fn, tmp_path, observation_kinds=kinds, max_env_step=max_env_step)
    assert latentzero.load(run).specs.observations[0].kind == "image"
    assert latentzero.evaluate(run, env_fn).returns == run.evaluations[-1]["returns"]


def test_stored_kinds_and_dtypes_take_precedence_over_inference():
    float32_spaces = Dict(table=Box(0, 1, (16, 16)), clock=Box(0, INF, (1,)))
    stored = make_specs(float32_spaces)
    space = Dict(table=Box(-INF, INF, (16, 16), np.float64), clock=Box(0, INF, (1,), np.float64))
    assert make_specs(space) != stored
    assert make_specs(space, kinds=get_observation_kinds(stored)) == stored
    other_space = Dict(table=Discrete(2))
    assert make_specs(other_space, kinds=get_observation_kinds(stored)) == make_specs(other_space)


def test_parse_observations_matches_parse_observation():
    space = Dict(pair=Tuple([Discrete(3, start=4), Box(0, 1, ())]), grid=MultiDiscrete([[2, 3]]), seed=0)
    specs, observations = make_specs(space), [space.sample() for _ in range(3)]
    batch = concatenate(space, observations, create_empty_array(space, 3))
    expected = [np.stack(leaves) for leaves in zip(*map(specs.parse_observation, observations), strict=True)]
    np.testing.assert_equal(list(specs.parse_observations(batch)), expected)
    with pytest.raises(ValueError, match=r"observation.grid has shape \(1, 2\), expected a batch"):
        specs.parse_observations(observations[0])


def test_specs_are_independent_of_key_order_and_empty_leaves():
    items = [("b", Discrete(2)), ("a", Box(0, 1, (2,)))]
    assert make_specs(Dict(items)) == make_specs(Dict([("none", Box(0, 1, (0,))), *items[::-1]]))


def test_train_prints_encoder_replay_memory_and_ignored_keys(tmp_path, capsys):
    latentzero.train(
        partial(ContextualBanditEnv, *OBSERVATION_CASES["nested"]), out=tmp_path, **make_tiny_config()
    )
    stderr = capsys.readouterr().err
    assert "convolutions over 1 image" in stderr
    assert "Replay memory: up to 1 MB" in stderr
    assert "Text observations are ignored: name" in stderr


@pytest.mark.parametrize(
    ("observation_space", "action_space", "expected_message"),
    [
        (Dict(items=Sequence(Discrete(2))), None, "observation.items is a Sequence"),
        (Graph(Discrete(2), None), None, "Graph"),
        (Tuple([OneOf([Discrete(2)])]), None, "observation.0 is a OneOf"),
        (Text(3), None, "expected a non-empty numeric leaf"),
        (Discrete(2), Dict(a=Text(2)), "action.a is a Text"),
        (Discrete(2), Tuple([Discrete(2), Dict()]), "action.1 is empty"),
        (Discrete(2), Box(0, 1, (0,)), "is empty"),
        (Discrete(10**9), None, "the limit is 65,536"),
        (Box(0, 1, (65_537,)), None, "the limit is 65,536"),
        (Box(0, 255, (2049, 2048), np.uint8), None, "the limit is 4,194,304"),
        (Discrete(2), MultiDiscrete([65_536, 2]), "65,538 actions"),
    ],
)
def test_unsupported_or_oversized_space_is_rejected(observation_space, action_space, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        make_specs(observation_space, action_space)


def test_action_mask_with_box_actions_is_rejected():
    with pytest.raises(SettingError, match="cannot be used with Box"):
        make_specs(Discrete(2), Box(0, 1, (1,)), {"action_mask": [1]})


@pytest.mark.parametrize(
    ("space", "value", "expected_message"),
    [
        (Discrete(3), 1.5, "contains 1.5"),
        (Discrete(3, start=1), 0, r"contains 0, expected a value in \[1, 3\]"),
        (make_image_case(6, 6)[0], np.full((6, 6), 0.5), "contains 0.5, expected uint8"),
        (make_image_case(6, 6)[0], np.full((6, 6), np.nan), "contains nan"),
        (Box(-INF, INF, (1,), np.float64), [1e300], "NaN or infinity"),
        (Dict(a=Discrete(2)), {"b": 0}, "observation.a"),
    ],
)
def test_parse_observation_rejects_value_outside_space(space, value, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        make_specs(space).parse_observation(value)


def make_mixed_bounds_box(dtype):
    """Return a Box with asymmetric, narrow, degenerate, lower-only, upper-only and infinite bounds."""
    low, high = [[-0.1, 1, 3], [2, -INF, -INF]], [[900, 1 + 1e-6, 3], [INF, -5, INF]]
    return Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


ACTION_SPACES = {
    "Box": make_mixed_bounds_box(np.float32),
    "float64 Box": make_mixed_bounds_box(np.float64),
    "scalar Box": Box(-2, 3, ()),
    "MultiDiscrete": MultiDiscrete([[2, 1], [4, 3]], np.int32, start=[[0, 5], [-2, 1]]),
    "MultiBinary": MultiBinary((2, 2)),
    "integer Box": Box(-1, 1, (2,), np.int8),
    "single-value offset Discrete": Discrete(1, start=4),
}


@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_actions_are_valid_in_training_resume_and_loaded_agent(kind, policy, tmp_path):
    env_fn = partial(ActionValidatingEnv, ACTION_SPACES[kind])
    uninterrupted_run = train_tiny(env_fn, tmp_path / "uninterrupted", policy, max_env_step=32)
    train_tiny(env_fn, tmp_path / "resumed", policy, max_env_step=16)
    resumed_run = train_tiny(env_fn, tmp_path / "resumed", policy, max_env_step=32)
    assert have_equal_weights(uninterrupted_run, resumed_run)
    assert latentzero.evaluate(resumed_run, env_fn).returns == resumed_run.evaluations[-1]["returns"]
    env = env_fn()
    action = latentzero.load(resumed_run).act(env.reset(seed=0)[0])
    assert ACTION_SPACES[kind].contains(action)
    env.step(action)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_continuous_actions_are_monotonic_and_span_bounds(dtype):
    space = make_mixed_bounds_box(dtype)
    spec = make_specs(Discrete(2), space).actions
    actions = np.array([spec.to_env_action(np.full(6, raw)) for raw in (-1e30, -20, -0.3, 0, 0.7, 20, 1e30)])
    assert all(space.contains(action) for action in actions)
    assert (np.diff(actions, axis=0) >= 0).all()
    np.testing.assert_array_equal(actions[0, 0], space.low[0])
    np.testing.assert_array_equal(actions[-1, 0], space.high[0])


def test_multi_discrete_action_mask_accepts_flat_and_nested_input():
    spec = make_specs(Discrete(2), MultiDiscrete([2, 3])).actions
    assert spec.parse_action_mask(([0, 1], [1, 0, 1])).tolist() == [False, True, True, False, True]
    assert spec.parse_action_mask([0, 1, 1, 0, 1]).tolist() == [False, True, True, False, True]
    with pytest.raises(ValueError, match="no legal action"):
        spec.parse_action_mask([0, 0, 1, 1, 1])
