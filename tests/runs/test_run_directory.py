"""Reusing a run directory, the settings of a resumed run, and the directory's location."""

import json
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import pytest
from helpers.envs import RandomWalkEnv
from helpers.runs import have_equal_weights, make_tiny_config, train_tiny

import latentzero
from latentzero.config.schema import Config, ModelConfig
from latentzero.core import hardware
from latentzero.core.errors import RunError, SettingError
from latentzero.runs.serialization import FORMAT_VERSION


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@contextmanager
def patch_defaults(defaults):
    """Change defaults in the schema, as a later release might. `defaults` maps (section, name) to a value."""

    def rebuild_schema():
        for section in (ModelConfig, Config):
            section.model_rebuild(force=True)

    rebuild_schema()
    try:
        with pytest.MonkeyPatch.context() as patch:
            for (section, name), value in defaults.items():
                patch.setattr(section.model_fields[name], "default", value)
            rebuild_schema()
            yield
    finally:
        rebuild_schema()


def test_finished_run_is_unchanged_until_max_env_step_grows(policy, tmp_path):
    run = train_tiny(RandomWalkEnv, tmp_path, policy, max_env_step=16)
    evaluations, metrics = run.evaluations, run.metrics
    train_tiny(RandomWalkEnv, tmp_path, policy, max_env_step=16)
    assert (run.evaluations, run.metrics) == (evaluations, metrics)
    train_tiny(RandomWalkEnv, tmp_path, policy, max_env_step=40)
    assert [record["env_step"] for record in run.metrics] == [16, 32, 40]
    assert run.config.max_env_step == 40


def test_run_stops_at_stop_value_and_continues_without_it(policy, tmp_path):
    for stop_value, expected_steps in [(-100, [16]), (-100, [16]), (None, [16, 32, 48])]:
        run = train_tiny(RandomWalkEnv, tmp_path, policy, eval_every=16, stop_value=stop_value)
        assert [record["env_step"] for record in run.evaluations] == expected_steps


def test_omitted_mutable_settings_revert_to_defaults(tmp_path):
    train_tiny(RandomWalkEnv, tmp_path, max_env_step=16)
    train_tiny(RandomWalkEnv, tmp_path, max_env_step=32, eval_every=16)
    run = train_tiny(RandomWalkEnv, tmp_path, max_env_step=None, callback=lambda _: True)
    assert (run.config.max_env_step, run.config.eval_every) == (100_000, 2_000)


def test_changed_settings_are_rejected_by_name(tmp_path):
    expected = snapshot_directory(train_tiny(RandomWalkEnv, tmp_path, max_env_step=16))
    with pytest.raises(RunError, match="seed was 0 and is now 1, context was 3 and is now 4"):
        train_tiny(RandomWalkEnv, tmp_path, seed=1, context=4)
    with pytest.raises(RunError, match="policy was 'unizero_ppo' and is now 'unizero'"):
        train_tiny(RandomWalkEnv, tmp_path, "unizero")
    assert snapshot_directory(tmp_path) == expected


def test_omitting_a_given_setting_is_rejected_only_if_its_value_changes(tmp_path):
    train_tiny(RandomWalkEnv, tmp_path, max_env_step=16, seed=0, preset="scarce-data")
    with pytest.raises(RunError, match="context was 3 and is now 8"):
        train_tiny(RandomWalkEnv, tmp_path, preset="scarce-data", context=None)
    with pytest.raises(RunError, match="preset was 'scarce-data' and is now None"):
        train_tiny(RandomWalkEnv, tmp_path)
    assert len(train_tiny(RandomWalkEnv, tmp_path, preset="scarce-data").metrics) == 3


def test_run_keeps_its_settings_after_schema_defaults_change(policy, tmp_path):
    expected = train_tiny("Walk-v0", tmp_path / "expected", policy)
    run = train_tiny("Walk-v0", tmp_path / "resumed", policy, max_env_step=16)
    # Giving every setting in one resume does not make them required in the next.
    latentzero.train(config=run.path / "config.toml", out=run, max_env_step=16, quiet=True)
    new_defaults = {
        (Config, "learning_rate"): 0.1,
        (Config, "eval_every"): 16,
        (ModelConfig, "heads"): 5,
        (ModelConfig, "channels"): 8,
    }
    with patch_defaults(new_defaults):
        assert Config(env="Walk-v0", policy=policy).model.heads == 5
        train_tiny("Walk-v0", run, policy)
    assert run.config == expected.config
    assert have_equal_weights(run, expected)


def test_run_info_records_presets_and_user_settings(tmp_path, capsys):
    overrides = {"preset": "scarce-data", "max_env_step": 16}
    for _ in range(2):
        train_tiny("Pendulum-v1", tmp_path, quiet=False, **overrides)
        assert "Presets: continuous-control, scarce-data." in capsys.readouterr().err
        run_info = json.loads((tmp_path / "run.json").read_bytes())
        assert run_info["format_version"] == FORMAT_VERSION
        assert run_info["presets"] == ["continuous-control", "scarce-data"]
        assert run_info["user_settings"] == sorted(["env", *make_tiny_config(**overrides)])


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("{", "is corrupt"),
        ("[]", "is corrupt"),
        ('{"format_version": 0}', "is corrupt"),
        ('{"format_version": 2, "presets": 1, "user_settings": []}', "is corrupt"),
        ('{"format_version": 999}', "has format version 999"),
    ],
)
def test_invalid_run_info_is_rejected(content, expected_message, tmp_path):
    train_tiny(RandomWalkEnv, tmp_path, max_env_step=1)
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(RunError, match=rf"run\.json {expected_message}"):
        train_tiny(RandomWalkEnv, tmp_path)


def test_resume_rejects_an_env_with_other_spaces(tmp_path):
    train_tiny(lambda: RandomWalkEnv(), tmp_path, max_env_step=16)
    with pytest.raises(RunError, match=r"another env: .*--overwrite"):
        train_tiny(lambda: gym.make("CartPole-v1"), tmp_path)


def test_second_trainer_is_rejected_while_the_lock_is_held(tmp_path):
    def start_second_trainer(_):
        with pytest.raises(RunError, match="in use by another trainer"):
            train_tiny(RandomWalkEnv, tmp_path)

    assert (
        len(train_tiny(RandomWalkEnv, tmp_path, callback=start_second_trainer, max_env_step=16).metrics) == 1
    )
    assert len(train_tiny(RandomWalkEnv, tmp_path).metrics) == 3


@pytest.mark.parametrize(
    "file_names",
    [["notes.txt"], ["config.toml"], ["checkpoints/model.pt"], ["checkpoints/model.pt", "config.toml"], [""]],
)
def test_path_that_is_not_a_run_is_never_overwritten(file_names, tmp_path):
    for file_name in file_names:
        (path := tmp_path / "unrelated" / file_name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("unrelated = 1")
    expected = snapshot_directory(tmp_path)
    with pytest.raises(RunError, match="not a run"):
        train_tiny(RandomWalkEnv, tmp_path / "unrelated")
    assert snapshot_directory(tmp_path) == expected


def test_output_path_accepts_spaces_unicode_and_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "my runs [1]/実験 №1"
    for max_env_step in (16, 32):
        run = train_tiny("Walk-v0", f"~/{name}", max_env_step=max_env_step)
    assert run.path == tmp_path / name
    assert latentzero.evaluate(f"~/{name}").returns == run.evaluations[1]["returns"]


def test_run_tag_names_a_directory_inside_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for tag in ("../up", "a/../../up", "/root", "a\\b", "..", "a\n", "", "x" * 65):
        with pytest.raises(SettingError, match=r"^run_tag: "):
            latentzero.train("Walk-v0", **make_tiny_config(run_tag=tag))
    assert not list(tmp_path.iterdir())
    run = latentzero.train("Walk-v0", **make_tiny_config(run_tag="試 2.1", max_env_step=1))
    assert run.path == Path("runs", "Walk-v0-unizero_ppo-seed0-試 2.1")


def test_directory_creation_error_names_the_path(tmp_path):
    (tmp_path / "file").touch()
    for output_directory in (tmp_path / "file" / "run", tmp_path / ("x" * 300)):
        with pytest.raises(RunError, match=f"cannot write {output_directory}"):
            train_tiny(RandomWalkEnv, output_directory)


def test_run_above_the_container_memory_limit_is_rejected(tmp_path, monkeypatch):
    limit_path = tmp_path / "memory.max"
    monkeypatch.setattr(hardware, "_iter_cgroup_directories", lambda _: [tmp_path])
    limit_path.write_text("max\n")
    assert hardware.get_available_memory() > 0
    limit_path.write_text("1000000000\n")
    with pytest.raises(SettingError, match=r"^replay\.capacity: .* GB"):
        train_tiny(RandomWalkEnv, tmp_path / "run", max_env_step=10**8, **{"replay.capacity": 10**8})
    assert not (tmp_path / "run").exists()
