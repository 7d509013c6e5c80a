"""Selection and precedence of the named presets."""

from dataclasses import replace

import pytest

from latentzero.config import parsing, presets
from latentzero.core.errors import SettingError
from latentzero.core.specs import ContinuousActionSpec, DiscreteActionSpec, EnvSpecs, ObservationSpec

VECTOR = ObservationSpec((), "vector", (4,), "float32")
SMALL_IMAGE = ObservationSpec((), "image", (3, 47, 48), "uint8")
LARGE_IMAGE = ObservationSpec((), "image", (3, 48, 48), "uint8")
FRAME_STACK = ObservationSpec((), "image", (4, 64, 64), "uint8", is_frame_stack=True, has_fixed_scene=True)
DISCRETE = DiscreteActionSpec((), "int64", (2,), (0,))
CONTINUOUS = ContinuousActionSpec((1,), "float32", (-1.0,), (1.0,))
FOUR_CONTINUOUS = ContinuousActionSpec((4,), "float32", (-1.0,) * 4, (1.0,) * 4)


def make_user_config(overrides):
    return parsing.validate_config({"env": "Any-v0", "policy": "unizero_ppo"} | overrides)


@pytest.mark.parametrize(
    ("observation", "actions", "overrides", "has_custom_encoder", "expected"),
    [
        (VECTOR, DISCRETE, {}, False, []),
        (VECTOR, DISCRETE, {"policy": "unizero"}, False, ["imagination-search"]),
        (FRAME_STACK, DISCRETE, {"policy": "unizero"}, False, ["search", "landmarks"]),
        (VECTOR, CONTINUOUS, {"policy": "unizero"}, False, ["imagination-search", "continuous-control"]),
        (VECTOR, FOUR_CONTINUOUS, {}, False, ["continuous-control", "many-actions"]),
        (SMALL_IMAGE, FOUR_CONTINUOUS, {}, False, ["continuous-control"]),
        (SMALL_IMAGE, DISCRETE, {}, False, []),
        (SMALL_IMAGE, DISCRETE, {"model.keypoints": 4}, False, ["keypoints"]),
        (LARGE_IMAGE, DISCRETE, {}, False, ["keypoints"]),
        (
            ObservationSpec((), "image", (64, 64, 1), "uint8", channels_last=True),
            DISCRETE,
            {},
            False,
            ["keypoints"],
        ),
        (LARGE_IMAGE, DISCRETE, {"model.keypoints": 0}, False, ["image"]),
        (LARGE_IMAGE, DISCRETE, {}, True, ["image"]),
        (FRAME_STACK, DISCRETE, {}, False, ["landmarks"]),
        (FRAME_STACK, DISCRETE, {"landmarks.count": 0}, False, ["image"]),
        (FRAME_STACK, DISCRETE, {"model.keypoints": 4}, False, ["keypoints"]),
        (FRAME_STACK, CONTINUOUS, {}, False, ["keypoints", "continuous-control"]),
        (replace(FRAME_STACK, has_fixed_scene=False), DISCRETE, {}, False, ["keypoints"]),
        (replace(FRAME_STACK, has_fixed_scene=False), DISCRETE, {"landmarks.count": 4}, False, ["landmarks"]),
        (replace(FRAME_STACK, shape=(4, 64, 64, 3), channels_last=True), DISCRETE, {}, False, ["keypoints"]),
        (replace(FRAME_STACK, shape=(4, 10, 10)), DISCRETE, {}, False, []),
        (FRAME_STACK, DISCRETE, {}, True, ["image"]),
        (
            LARGE_IMAGE,
            CONTINUOUS,
            {"preset": "scarce-data"},
            False,
            ["keypoints", "continuous-control", "scarce-data"],
        ),
    ],
)
def test_select_presets_returns_names_in_order(observation, actions, overrides, has_custom_encoder, expected):
    specs = EnvSpecs((observation,), actions)
    assert presets.select_presets(make_user_config(overrides), specs, has_custom_encoder) == expected


@pytest.mark.parametrize(("size", "num_players", "expected"), [(64, 2, 16), (65, 2, 1), (64, 1, 1)])
def test_only_a_small_game_oversamples_reanalysis_roots(size, num_players, expected):
    specs = EnvSpecs((replace(VECTOR, shape=(size,)),), DISCRETE, num_players=num_players)
    config = presets.apply_defaults(make_user_config({"policy": "unizero"}), specs)
    assert config.search.reanalysis_oversampling == expected


@pytest.mark.parametrize(("observation", "has_custom_encoder"), [(VECTOR, False), (LARGE_IMAGE, True)])
def test_inapplicable_keypoints_are_rejected(observation, has_custom_encoder):
    user_config, specs = make_user_config({"model.keypoints": 4}), EnvSpecs((observation,), DISCRETE)
    with pytest.raises(SettingError, match=r"model\.keypoints.*expected 0, got 4"):
        presets.apply_defaults(user_config, specs, has_custom_encoder=has_custom_encoder)


def test_apply_defaults_prefers_user_values_then_later_presets():
    user_config = make_user_config({"preset": "scarce-data", "imagination.rounds": 1})
    config = presets.apply_defaults(user_config, EnvSpecs((LARGE_IMAGE,), CONTINUOUS))
    assert config.context == presets.PRESETS["keypoints"]["context"]
    assert config.warmup_steps == presets.PRESETS["continuous-control"]["warmup_steps"]
    base_replay_ratio = presets.PRESETS["continuous-control"]["model.replay_ratio"]
    assert config.model.replay_ratio == pytest.approx(1.5 * base_replay_ratio)
    assert config.imagination.rounds == 1


@pytest.mark.parametrize(
    ("actions", "overrides", "expected"),
    [
        (DISCRETE, {}, False),
        (DISCRETE, {"imagination.horizon": 4, "ppo.clip_ratio": 0.1}, False),
        (DISCRETE, {"search.reanalyze": True}, True),
        (CONTINUOUS, {}, False),
        (CONTINUOUS, {"search.reanalyze": True}, True),
        (CONTINUOUS, {"search.reanalysis_rounds": 1}, True),
        (CONTINUOUS, {"collect_with_pure_policy": True}, True),
    ],
)
def test_search_reanalyzes_a_single_player_vector_env_only_on_request(actions, overrides, expected):
    user_config = make_user_config({"policy": "unizero"} | overrides)
    config = presets.apply_defaults(user_config, EnvSpecs((VECTOR,), actions))
    stored_values = parsing.to_flat_config(config)
    assert config.uses_reanalysis == ("search.reanalysis_rounds" in stored_values) == expected
    assert ("ppo.entropy_weight" in stored_values) != expected
    assert "ppo.gamma" not in stored_values


def test_imagination_setting_is_rejected_where_reanalysis_is_the_default():
    user_config = make_user_config({"policy": "unizero", "imagination.horizon": 4})
    with pytest.raises(SettingError, match=r"imagination\.horizon: .* unless search\.reanalyze"):
        presets.apply_defaults(user_config, EnvSpecs((FRAME_STACK,), DISCRETE))


@pytest.mark.parametrize(
    ("actions", "time_limit", "overrides", "expected"),
    [
        (FOUR_CONTINUOUS, None, {}, 0.996),
        (FOUR_CONTINUOUS, 1000, {}, 0.996),
        (FOUR_CONTINUOUS, 100, {}, 0.97),
        (FOUR_CONTINUOUS, 100, {"policy": "unizero"}, 0.97),
        (FOUR_CONTINUOUS, 100, {"ppo.gamma": 0.999}, 0.999),
        (FOUR_CONTINUOUS, 1, {}, 0.95),
        (DISCRETE, 100, {}, 0.995),
    ],
)
def test_time_limit_bounds_the_default_discount_with_many_actions(actions, time_limit, overrides, expected):
    specs = EnvSpecs((VECTOR,), actions, time_limit=time_limit)
    assert presets.apply_defaults(make_user_config(overrides), specs).gamma == expected


def test_fast_preset_keeps_the_updates_of_an_iteration_and_collects_more():
    default, fast = (
        presets.apply_defaults(make_user_config({"preset": name}), EnvSpecs((VECTOR,), DISCRETE))
        for name in (None, "fast")
    )
    assert fast.steps_per_iteration == 4 * default.steps_per_iteration
    assert fast.model.replay_ratio == pytest.approx(default.model.replay_ratio / 4)
