"""A run is never returned or resumed for another env or encoder, and a resume loses no result."""

import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers.envs import RandomWalkEnv
from helpers.runs import drop_timing_metrics, have_equal_weights, train_tiny
from torch import nn

import latentzero
from latentzero.core.errors import EnvError, RunError, SettingError
from latentzero.inference.agent_file import read_agent_file


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def make_crash_callback(crash_step):
    return lambda event: event.env_step >= crash_step and 1 / 0


@pytest.mark.parametrize("max_env_step", [16, 32])
@pytest.mark.parametrize("name", ["env", "eval_env"])
def test_another_lambda_is_rejected_and_the_run_is_unchanged(name, max_env_step, tmp_path):
    envs = {"env": lambda: RandomWalkEnv(), "eval_env": lambda: RandomWalkEnv(bonus=1)}
    expected = snapshot_directory(train_tiny(output_directory=tmp_path, max_env_step=16, **envs))
    with pytest.raises(RunError, match=f"another {name}: .*reward.*--out.*--overwrite"):
        train_tiny(
            output_directory=tmp_path,
            max_env_step=max_env_step,
            **envs | {name: lambda: RandomWalkEnv(bonus=2)},
        )
    with pytest.raises(RunError, match="eval_env was 'function <lambda>' and is now None"):
        train_tiny(envs["env"], tmp_path)
    assert snapshot_directory(tmp_path) == expected
    assert len(train_tiny(output_directory=tmp_path, **envs).metrics) == 3


def test_run_resumes_after_a_crash_in_the_env_is_fixed(policy, tmp_path):
    events = []

    class CrashingEnv(RandomWalkEnv):
        def step(self, action):
            if len(events) == 2:
                raise KeyError("missing")
            return super().step(action)

    with pytest.raises(EnvError, match="KeyError"):
        train_tiny(lambda: CrashingEnv(), tmp_path / "run", policy, callback=events.append)
    for name in ("agent", "best"):
        assert read_agent_file(tmp_path / "run" / f"{name}.safetensors").metadata["env_step"] == 32
    del CrashingEnv.step
    run = train_tiny(lambda: CrashingEnv(), tmp_path / "run", policy)
    assert have_equal_weights(run, train_tiny(RandomWalkEnv, tmp_path / "expected", policy))


class Encoder(nn.Module):
    """Its frozen layer is in bfloat16 and seeded, and its trainable layer is random."""

    def __init__(self, width=6, activation=torch.tanh, frozen_seed=0):
        super().__init__()
        self.frozen = nn.Linear(2, 4, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        self.frozen.weight.normal_(generator=torch.Generator().manual_seed(frozen_seed))
        self.linear, self.activation = nn.Linear(4, width), activation

    def forward(self, observation):
        return self.activation(self.linear(self.frozen(observation.bfloat16()).float()))


def test_another_encoder_is_rejected_and_one_with_new_initial_weights_resumes(tmp_path):
    run = train_tiny(RandomWalkEnv, tmp_path, encoder=Encoder(), max_env_step=16)
    for encoder, expected_message in [
        (Encoder(width=7), r"linear\.bias\[6\]"),
        (Encoder(activation=torch.relu), "another output"),
        (Encoder(frozen_seed=1), "frozen weights"),
    ]:
        with pytest.raises(RunError, match=f"another encoder: .*{expected_message}.*--overwrite"):
            train_tiny(RandomWalkEnv, run, encoder=encoder, max_env_step=16)
    assert len(train_tiny(RandomWalkEnv, run, encoder=Encoder()).metrics) == 3
    model = latentzero.load(run, encoder=Encoder(frozen_seed=1)).model
    assert torch.equal(model.get_parameter("encoder.custom.module.frozen.weight"), Encoder().frozen.weight)


def test_overwrite_starts_again_and_keeps_the_files_of_the_user(tmp_path):
    run = train_tiny(partial(RandomWalkEnv, 100), tmp_path / "run", tensorboard=True, max_env_step=64)
    user_paths = [run.path / "notes.txt", run.path / "checkpoints" / "backup.safetensors"]
    for path in user_paths:
        path.write_text("mine")
    expected_files = snapshot_directory(run)
    for overrides in ({"overwrite": "false"}, {"overwrite": True, "model.heads": 5}):
        with pytest.raises(SettingError):
            train_tiny(RandomWalkEnv, run, **overrides)
    assert snapshot_directory(run) == expected_files
    train_tiny(RandomWalkEnv, run, seed=1, overwrite=True)
    expected = train_tiny(RandomWalkEnv, tmp_path / "expected", seed=1)
    assert have_equal_weights(run, expected) and not (run.path / "tensorboard").exists()
    assert drop_timing_metrics(run.evaluations) == drop_timing_metrics(expected.evaluations)
    assert read_agent_file(run.path / "best.safetensors").metadata["env_step"] == 48
    assert [path.read_text() for path in user_paths] == ["mine", "mine"]


@pytest.mark.parametrize("names", [["agent.safetensors"], ["metrics.jsonl", "config.toml"]])
def test_overwrite_never_touches_a_directory_that_is_not_a_run(names, tmp_path):
    for name in names:
        (tmp_path / name).write_text("unrelated = 1")
    expected = snapshot_directory(tmp_path)
    with pytest.raises(RunError, match="not a run"):
        train_tiny(RandomWalkEnv, tmp_path, overwrite=True)
    assert snapshot_directory(tmp_path) == expected


def test_overwrite_is_rejected_while_another_trainer_holds_the_lock(tmp_path):
    def overwrite_run(_):
        with pytest.raises(RunError, match="in use"):
            train_tiny(RandomWalkEnv, tmp_path, overwrite=True)

    assert len(train_tiny(RandomWalkEnv, tmp_path, callback=overwrite_run).metrics) == 3


def test_finished_run_says_that_nothing_was_trained(tmp_path, capsys):
    for overrides, expected_steps, expected_message in [
        ({"callback": lambda _: True}, 16, "Finished at step 16"),
        (
            {"callback": lambda _: True},
            16,
            "Nothing was trained: this run had finished at step 16, because a callback",
        ),
        ({"callback": lambda _: True, "max_env_step": 64}, 32, "Finished at step 32"),
        ({}, 48, "Finished at step 48"),
        ({}, 48, "Nothing was trained: this run had finished at step 48, because it reached max_env_step"),
    ]:
        run = train_tiny(RandomWalkEnv, tmp_path, quiet=False, **overrides)
        assert run.evaluations[-1]["env_step"] == expected_steps
        assert expected_message in capsys.readouterr().err


def test_resume_keeps_a_newer_agent_and_a_better_best_agent(policy, tmp_path):
    offset = [0]

    class OffsetEnv(RandomWalkEnv):
        def step(self, action):
            self.bonus = offset[0]
            return super().step(action)

    def train_until(crash_step, bonus):
        def callback(event):
            offset[0] = bonus
            return make_crash_callback(crash_step)(event)

        offset[0] = 0
        train_tiny("Walk-v0", tmp_path, policy, eval_env=OffsetEnv, eval_every=16, callback=callback)

    paths = [tmp_path / "agent.safetensors", tmp_path / "best.safetensors"]
    with pytest.raises(ZeroDivisionError):
        train_until(48, bonus=100)  # The only checkpoint is at step 0.
    expected = [path.read_bytes() for path in paths]
    with pytest.raises(ZeroDivisionError):
        train_until(32, bonus=0)
    assert [path.read_bytes() for path in paths] == expected
    train_until(64, bonus=0)
    assert read_agent_file(paths[0]).metadata["env_step"] == 48
    assert paths[1].read_bytes() == expected[1]


def test_format1_best_agent_is_compared_by_its_logged_return(tmp_path):
    run = latentzero.Run(
        shutil.copytree(Path(__file__).parents[1] / "fixtures/format1/masked-unizero_ppo", tmp_path / "run")
    )
    best_path, last_step = run.path / "best.safetensors", run.metrics[-1]["env_step"]
    shutil.copy(run.path / "agent.safetensors", best_path)
    (run.path / "eval.jsonl").write_text(f'{{"env_step": {last_step}, "returns": [1000]}}\n')
    latentzero.train(run.config.env, policy="unizero_ppo", out=run, max_env_step=last_step + 16, quiet=True)
    assert read_agent_file(best_path).metadata["env_step"] == last_step


@pytest.mark.parametrize("log_file", ["eval.jsonl", "metrics.jsonl"])
def test_half_written_log_line_is_dropped_on_resume(log_file, tmp_path):
    run = train_tiny(RandomWalkEnv, tmp_path, eval_every=16, max_env_step=32)
    os.truncate(tmp_path / log_file, (tmp_path / log_file).stat().st_size - 20)
    train_tiny(RandomWalkEnv, tmp_path, eval_every=16)
    assert [record["env_step"] for record in run.evaluations] == [16, 32, 48]
    expected_steps = [16, 48] if log_file == "metrics.jsonl" else [16, 32, 48]
    assert [record["env_step"] for record in run.metrics] == expected_steps
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == len(expected_steps)


def test_callbacks_run_in_order_and_get_an_independent_agent(policy, tmp_path):
    events, returns = [], []

    def use_agent(event):
        kind, _, line = pickle.loads(pickle.dumps(events[-1]))
        if kind == "evaluation":
            returns.append(latentzero.evaluate(event.agent).returns == line["returns"])
        for parameter in event.agent.model.parameters():
            parameter.zero_()

    run = train_tiny("Walk-v0", tmp_path / "run", policy, eval_every=16, callback=(events.append, use_agent))
    assert returns == [True] * 3
    assert have_equal_weights(run, train_tiny("Walk-v0", tmp_path / "expected", policy))
    assert latentzero.Run(str(run.path)) == run
    with pytest.raises(SettingError, match=r"^callback: "):
        train_tiny("Walk-v0", run, callback=[use_agent, 1])
