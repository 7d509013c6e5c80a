"""Which env is evaluated, with which arguments, and what is reported about its episodes."""

import sys
import traceback
from functools import partial

import gymnasium as gym
import pytest
from helpers.runs import train_tiny

import latentzero
from latentzero.core.errors import EnvError, SettingError

SECRET = "dummy-s3cr3t"


class SplitEnv(gym.Env):
    """Two steps. The return is `scale` on the training split, and `-scale` on the test split."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, split="train", scale=1, database=None):
        if database and "unreachable" in database["url"]:
            raise ConnectionError(f"cannot connect to {database}")
        assert database is None or SECRET in database["password"]
        self.reward = scale / 2 if split == "train" else -scale / 2

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return (
            1,
            self.reward,
            self.step_count == 2,
            False,
            {"is_success": self.reward > 0, "cost": self.step_count},
        )


gym.register("Split-v0", SplitEnv)
gym.register("SplitTest-v0", SplitEnv, kwargs={"split": "test"})


def test_arguments_of_the_caller_override_those_of_the_run(tmp_path):
    run = train_tiny(SplitEnv, tmp_path, env_kwargs={"split": "train", "scale": 3}, max_env_step=1)
    assert latentzero.evaluate(run, SplitEnv).mean == 3
    assert latentzero.evaluate(run, partial(SplitEnv, split="test")).mean == -3
    assert latentzero.evaluate(run, partial(SplitEnv, "test")).mean == -3
    assert latentzero.evaluate(run, SplitEnv, env_kwargs={"split": "test"}).mean == -3
    assert latentzero.evaluate(run, "Split-v0", env_kwargs='{"split": "test"}').mean == -1
    with pytest.raises(SettingError, match=r"^env_kwargs: "):
        latentzero.evaluate(run, SplitEnv, env_kwargs=[1])


def test_eval_env_is_scored_in_training_and_by_evaluate(policy, tmp_path):
    run = train_tiny("Split-v0", tmp_path / "id", policy, eval_env="SplitTest-v0")
    assert (run.metrics[-1]["returns"][0], run.evaluations[-1]["returns"][0]) == (1, -1)
    assert (latentzero.evaluate(run).mean, latentzero.evaluate(run, "Split-v0").mean) == (-1, 1)
    overrides = {"eval_env": partial(SplitEnv, split="test"), "env_kwargs": {"split": "train", "scale": 3}}
    assert train_tiny(SplitEnv, tmp_path / "function", policy, **overrides).evaluations[-1]["returns"] == [
        -3,
        -3,
    ]
    with pytest.raises(SettingError, match="spaces do not match"):
        train_tiny("Split-v0", tmp_path / "other", policy, eval_env="CartPole-v1")


def test_length_success_rate_and_info_are_returned_logged_and_printed(tmp_path, capsys):
    run = train_tiny("Split-v0", tmp_path, quiet=False)
    evaluation = latentzero.evaluate(run)
    assert (evaluation.lengths, evaluation.success_rate) == ([2, 2], 1)
    assert (evaluation.info["cost"], evaluation.info_mean["cost"]) == (2, 1.5)
    assert evaluation.to_record().items() <= run.evaluations[-1].items()
    output = capsys.readouterr().err
    assert "return 1  length 2  success 100%" in output and "length 2  success 100%  cost 2" in output


def test_credentials_reach_no_file_and_are_given_again(tmp_path, capsys):
    database = {"url": f"db://user:{SECRET}@db.invalid", "password": SECRET, "table": "prices"}
    run = train_tiny(
        "Split-v0", tmp_path, env_kwargs={"scale": 3, "database": database}, max_env_step=16, quiet=False
    )
    for call in (
        partial(latentzero.evaluate, run),
        partial(train_tiny, "Split-v0", run),
        partial(latentzero.train, config=run.path / "config.toml", out=tmp_path / "copy"),
    ):
        with pytest.raises(SettingError, match=r"env_kwargs\.database\.password: a value is required"):
            call()
    rotated = {"url": database["url"], "password": f"{SECRET}-2"}
    assert latentzero.evaluate(run, env_kwargs={"database": rotated}).mean == 3
    train_tiny("Split-v0", run, env_kwargs={"scale": 3, "database": database | rotated})
    assert len(run.metrics) == 3 and SECRET not in capsys.readouterr().err
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


def test_credentials_are_removed_from_the_errors_of_the_env(tmp_path):
    run = train_tiny("Split-v0", tmp_path / "run", max_env_step=1)
    env_kwargs = {"database": {"url": f"db://user:{SECRET}@unreachable.invalid"}}
    for call in (partial(latentzero.evaluate, run), partial(train_tiny, "Split-v0", tmp_path / "new")):
        with pytest.raises(EnvError, match="cannot connect") as exception_info:
            call(env_kwargs=env_kwargs)
        text = "".join(traceback.format_exception(exception_info.value))
        assert SECRET not in text and "raise ConnectionError" in text


def test_module_beside_the_agent_file_is_imported_only_if_the_caller_names_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (module_path := tmp_path / "received_env.py").touch()
    run = train_tiny("received_env:Split-v0", tmp_path / "run", max_env_step=1)
    del sys.modules["received_env"]
    module_path.move_into(run.path)
    monkeypatch.chdir(run.path)
    with pytest.raises(SettingError, match="is not imported"):
        latentzero.evaluate(latentzero.load("."))
    assert "received_env" not in sys.modules
    assert latentzero.evaluate(".", "received_env:Split-v0").mean == 1
