"""Runs that earlier releases wrote still load, act and resume."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.fixture_envs import CASES, make_custom_encoder, record_actions
from helpers.runs import drop_timing_metrics, have_equal_weights, train_tiny
from safetensors.torch import load_file

import latentzero
from latentzero.config import parsing, presets
from latentzero.core.errors import RunError, SettingError
from latentzero.envs.factory import EnvFactory
from latentzero.runs.migrations import format1
from latentzero.runs.migrations.upgrade import MIGRATIONS, upgrade_config
from latentzero.runs.serialization import FORMAT_VERSION, load_tensors
from latentzero.training.checkpoints import CheckpointManager
from latentzero.training.loop import TrainingLoop

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format1"
# The masked runs have no expected.json. These are the sums of exp_avg_sq of their action mask head's four
# parameters, read from the optimizer that commit 53b04ff restores.
MASK_HEAD_SUMS = {
    "masked-unizero": [1.90871e-08, 1.55738e-09, 0.000763227, 0.000127519],
    "masked-unizero_ppo": [1.2815e-08, 2.01893e-09, 0.0014373, 0.000156855],
}


@pytest.fixture(params=CASES)
def name(request):
    if request.param == "landmarks":
        pytest.importorskip("ale_py")
    return request.param


def copy_fixture(name, output_directory):
    return latentzero.Run(shutil.copytree(FORMAT1_DIRECTORY / name, output_directory))


def read_expected(name):
    return json.loads((FORMAT1_DIRECTORY / name / "expected.json").read_bytes())


def get_state_path(run_path):
    return max(run_path.glob("checkpoints/state-*"))


def restore_loop(run, name):
    config = run.config
    with closing(EnvFactory(config.env, {}).make_train_envs(config.n_envs, 0, 1)) as envs:
        loop = TrainingLoop(config, envs, torch.device("cpu"), CASES[name].make_encoder())
        CheckpointManager(run.path / "checkpoints", loop).restore(pytest.fail)
    return loop


def resume_run(run, name, extra_steps, **overrides):
    """Give only the required settings, so that the others have to come from the stored config."""
    case, max_env_step = CASES[name], run.metrics[-1]["env_step"] + extra_steps
    overrides = {"max_env_step": max_env_step, "encoder": case.make_encoder(), "device": "cpu"} | overrides
    return latentzero.train(case.env_id, policy=case.policy, out=run, quiet=True, **overrides)


def test_every_earlier_format_has_a_migration_and_fixtures():
    assert list(MIGRATIONS) == list(range(1, FORMAT_VERSION))
    for version in MIGRATIONS:
        assert any(FORMAT1_DIRECTORY.with_name(f"format{version}").iterdir())
    assert sorted(path.name for path in FORMAT1_DIRECTORY.iterdir()) == sorted(CASES)


def test_format1_agent_takes_the_recorded_actions(name):
    run = latentzero.Run(FORMAT1_DIRECTORY / name)
    agent = latentzero.load(run, encoder=CASES[name].make_encoder())
    if name in MASK_HEAD_SUMS:
        assert latentzero.evaluate(agent).returns == run.evaluations[-1]["returns"]
    else:
        actions = record_actions(agent, CASES[name].env_id)
        np.testing.assert_allclose(actions, read_expected(name)["actions"], rtol=1e-4, atol=1e-5)


def test_format1_checkpoint_restores_optimizer_state_by_name(name):
    run = latentzero.Run(FORMAT1_DIRECTORY / name)
    loop, stored = restore_loop(run, name), load_file(get_state_path(run.path))
    state = loop.state_dict()
    for optimizer_name, optimizer in loop.learner.get_optimizers().items():
        sums = {key: float(state[f"{optimizer_name}.{key}.exp_avg_sq"].sum()) for key in optimizer.parameters}
        if name not in MASK_HEAD_SUMS:
            expected = read_expected(name)["exp_avg_sq_sums"][optimizer_name]
            expected = {format1.rename_weight(key): value for key, value in expected.items()}
            assert sums == pytest.approx(expected, rel=1e-4, abs=0)
            keys = list(expected)  # in format 1's order
            for field, stored_field in {"exp_avg": "first", "exp_avg_sq": "second", "step": "steps"}.items():
                actual = torch.cat([state[f"{optimizer_name}.{key}.{field}"].flatten() for key in keys])
                assert torch.equal(actual, stored[f"{optimizer_name.replace('z', 's')}.{stored_field}"])
        elif optimizer_name == "model_optimizer":
            keys = [f"action_mask_head.linears.{i}.{kind}" for i in (0, 1) for kind in ("weight", "bias")]
            assert [sums[key] for key in keys] == pytest.approx(MASK_HEAD_SUMS[name], rel=1e-4, abs=0)


def test_format1_checkpoint_restores_replay_and_counters(name):
    run = latentzero.Run(FORMAT1_DIRECTORY / name)
    loop, stored = restore_loop(run, name), load_tensors(get_state_path(run.path), "checkpoint")
    assert_replay_matches_segments(loop.replay, stored.metadata["segments"], run.path)
    state = loop.state_dict()
    assert state["env_step"] == run.metrics[-1]["env_step"]
    assert state["replay.max_priority"] == stored.metadata["top_priority"]
    assert json.loads(state["replay.rng"]) == json.loads(stored.metadata["replay_rng"])
    stored_keys = {
        "generator": "generator",
        "replay.write_counts": "written",
        "collector.episode_counts": "episodes",
        "collector.episode_returns": "scores",
    } | {f"replay.{key}": key for key in stored.tensors if key.startswith("priorities.")}
    for key, stored_key in stored_keys.items():
        assert torch.equal(state[key], stored.tensors[stored_key]), key


def assert_replay_matches_segments(replay, segments, run_path):
    """Compare each row that has not been overwritten with the numbered arrays of format-1 `segments`."""
    compared_count = 0
    for segment in segments:
        spans = enumerate(zip(segment["start"], segment["stop"], strict=True))
        env_indices, positions = np.array([(i, position) for i, span in spans for position in range(*span)]).T
        is_live = torch.from_numpy(positions >= replay.get_oldest_positions()[env_indices])
        steps = replay.read_rows(replay.to_flat_indices(env_indices, positions))
        arrays = [*steps.observation, *([] if steps.action_mask is None else [steps.action_mask])]
        arrays += [steps.action, steps.log_prob, steps.reward, steps.terminated, steps.episode_step]
        expected = load_file(run_path / "checkpoints" / segment["file"])
        assert len(arrays) == len(expected)
        for index, array in enumerate(arrays):
            assert torch.equal(array[is_live], expected[str(index)][is_live])
        compared_count += int(is_live.sum())
    assert compared_count


def test_format1_run_resumes_twice_with_segments_of_both_formats(name, tmp_path, capsys):
    original = latentzero.Run(FORMAT1_DIRECTORY / name)
    run = resume_run(copy_fixture(name, tmp_path / "run"), name, 16)
    state_file = load_tensors(get_state_path(run.path), "checkpoint")
    segment_paths = [
        run.path / "checkpoints" / segment["file"] for segment in state_file.metadata["segments"]
    ]
    assert {load_tensors(path, "replay").format_version for path in segment_paths} == {1, FORMAT_VERSION}
    original_segments = load_tensors(get_state_path(original.path), "checkpoint").metadata["segments"]
    assert_replay_matches_segments(restore_loop(run, name).replay, original_segments, original.path)

    resume_run(run, name, 16)
    last_step = original.metrics[-1]["env_step"]
    assert run.metrics[:-2] == original.metrics
    assert [record["env_step"] for record in run.metrics[-2:]] == [last_step + 16, last_step + 32]
    run_info = json.loads((run.path / "run.json").read_bytes())
    assert (
        run_info.items() >= {"format_version": FORMAT_VERSION, "presets": None, "user_settings": None}.items()
    )
    if name != "landmarks":  # An Atari episode is truncated, with a warning, at each resume.
        assert not capsys.readouterr().err
        assert have_equal_weights(run, resume_run(copy_fixture(name, tmp_path / "once"), name, 32))


def test_format1_run_keeps_its_settings_after_defaults_change(name, tmp_path, monkeypatch):
    expected = copy_fixture(name, tmp_path / "expected")
    resume_run(expected, name, 16, config=expected.path / "config.toml")
    new_defaults = {"model.latent_weight": 0.5, "model.heads": 8, "ppo.world_model_update_per_collect": 3}
    select_presets = presets.select_presets
    monkeypatch.setitem(presets.PRESETS, "new", new_defaults)
    monkeypatch.setattr(presets, "select_presets", lambda *args: [*select_presets(*args), "new"])
    actual = resume_run(copy_fixture(name, tmp_path / "actual"), name, 16)
    assert actual.config.model == expected.config.model
    assert have_equal_weights(actual, expected)
    assert drop_timing_metrics(actual.metrics) == drop_timing_metrics(expected.metrics)


def test_format1_run_rejects_a_changed_setting(tmp_path):
    with pytest.raises(RunError, match="context was 3 and is now 4"):
        resume_run(copy_fixture("vector", tmp_path / "run"), "vector", 16, context=4)


def test_format1_run_reverts_omitted_mutable_settings_to_defaults(tmp_path):
    run = resume_run(copy_fixture("masked-unizero_ppo", tmp_path / "run"), "masked-unizero_ppo", 16)
    assert run.config.checkpoint_every == 10_000


def test_format1_run_rejects_a_missing_or_different_encoder(tmp_path):
    run, frozen_encoder = copy_fixture("custom-encoder", tmp_path / "run"), make_custom_encoder()
    frozen_encoder.stem.requires_grad_(False)
    for encoder in (None, frozen_encoder, torch.nn.Linear(3, 3)):
        with pytest.raises(SettingError, match=r"^encoder: .* was trained with a custom encoder"):
            resume_run(run, "custom-encoder", 16, encoder=encoder)


def test_added_settings_reach_only_format1_runs_that_they_apply_to(tmp_path, monkeypatch):
    current_run = train_tiny("Walk-v0", tmp_path, max_env_step=1)
    # A stored config omits an unset setting, as it omits one that was added later.
    monkeypatch.setitem(format1.ADDED_SETTINGS, "ppo.world_model_update_per_collect", 7)
    ppo_values = {"env": "Walk-v0", "policy": "unizero_ppo"}
    assert upgrade_config(ppo_values, 1)["ppo.world_model_update_per_collect"] == 7
    assert current_run.config.ppo.world_model_update_per_collect is None
    assert latentzero.load(current_run).config.ppo.world_model_update_per_collect is None

    monkeypatch.delitem(format1.ADDED_SETTINGS, "ppo.world_model_update_per_collect")
    monkeypatch.setitem(format1.ADDED_SETTINGS, "run_tag", "added")
    monkeypatch.setitem(format1.ADDED_SETTINGS, "search.gamma", 0.5)
    run = latentzero.Run(FORMAT1_DIRECTORY / "vector")
    for config in (run.config, latentzero.load(run).config):
        assert config.run_tag == "added"
        assert "search.gamma" not in parsing.to_flat_config(config)
    assert latentzero.Run(FORMAT1_DIRECTORY / "nested").config.search.gamma == 0.99  # Its stored value wins.


def test_weight_renames_skip_keys_inside_a_custom_encoder():
    for key in ("embed.weight", "project.bias", "transformer.position", "encoder.standardise.mean"):
        assert format1.rename_weight(f"encoder.custom.module.{key}") == f"encoder.custom.module.{key}"
