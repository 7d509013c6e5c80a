"""Evaluation runs the requested episodes, and a loaded agent reproduces the logged returns."""

import shutil
from functools import partial

import pytest
import torch
from helpers.envs import RandomWalkEnv
from helpers.runs import have_equal_weights, train_tiny
from safetensors.torch import load_file

import latentzero
from latentzero.core.errors import SettingError
from latentzero.core.seeding import derive_evaluation_seeds
from latentzero.inference import evaluation


def test_agent_file_reproduces_logged_returns_in_a_user_loop(policy, tmp_path):
    run = train_tiny(RandomWalkEnv, tmp_path / "run", policy, n_evaluator_episode=5)
    expected = run.evaluations[-1]["returns"]
    agent_path = shutil.copy(run.path / "agent.safetensors", tmp_path)
    shutil.rmtree(run)
    agent, env, returns = latentzero.load(agent_path), RandomWalkEnv(), []
    for seed in derive_evaluation_seeds(0, 5):
        agent.reset(seed)
        (observation, _), episode_return, done = env.reset(seed=seed), 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
            episode_return, done = episode_return + reward, terminated or truncated
        returns.append(episode_return)
    assert returns == expected


def test_returns_are_independent_of_the_number_of_envs(policy, tmp_path, monkeypatch):
    run = train_tiny("Walk-v0", tmp_path, policy)
    expected = latentzero.evaluate(run, episodes=7).returns
    monkeypatch.setattr(evaluation, "MAX_EVAL_ENVS", 3)
    assert latentzero.evaluate(run, episodes=7).returns == expected
    assert len(set(expected)) == 7
    assert not set(expected) & set(latentzero.evaluate(run, episodes=7, seed=1).returns)


def test_evaluation_seeds_are_fixed_and_disjoint_from_training_seeds(tmp_path):
    seeds_by_split = {"train": [], "test": []}

    class SeedRecordingEnv(RandomWalkEnv):
        def __init__(self, split):
            super().__init__()
            self.split = split

        def reset(self, *, seed=None, options=None):
            seeds_by_split[self.split].append(seed)
            return super().reset(seed=seed)

    def forget_probe_seeds(event):
        if (event.kind, event.env_step) == ("cycle", 16):
            for seeds in seeds_by_split.values():
                seeds.clear()

    train_tiny(
        partial(SeedRecordingEnv, "train"),
        tmp_path,
        eval_env=partial(SeedRecordingEnv, "test"),
        eval_every=16,
        action_rule="greedy",
        callback=forget_probe_seeds,
    )
    assert seeds_by_split["test"] == 3 * derive_evaluation_seeds(0, 2)
    all_seeds = [*seeds_by_split["train"], *derive_evaluation_seeds(0, 2)]
    assert len(set(all_seeds)) == len(all_seeds) > 2


def test_nonterminating_episodes_are_truncated_and_counted(policy, tmp_path, capsys):
    class NonterminatingEnv(RandomWalkEnv):
        def step(self, action):
            return super().step(action)[0], 1.0, False, False, {}

    (record,) = train_tiny(NonterminatingEnv, tmp_path, policy, quiet=False).evaluations
    assert (record["env_step"], record["returns"], record["capped"]) == (48, [12, 12], 2)
    assert "2 truncated at eval_step_limit" in capsys.readouterr().err


def test_best_agent_is_that_of_the_best_evaluation_and_not_the_last(tmp_path):
    offset = [0]

    class OffsetEnv(RandomWalkEnv):
        def step(self, action):
            self.bonus = offset[0]
            return super().step(action)

    def set_offset(event):
        offset[0] = 100 if event.env_step == 32 else 0

    run = train_tiny("Walk-v0", tmp_path / "run", eval_env=OffsetEnv, eval_every=16, callback=set_offset)
    best_run = train_tiny("Walk-v0", tmp_path / "best", max_env_step=32)
    best_weights = load_file(run.path / "best.safetensors")
    torch.testing.assert_close(best_weights, load_file(best_run.path / "agent.safetensors"), rtol=0, atol=0)
    assert not have_equal_weights(run, best_run)
    offset[0] = 100
    assert (
        latentzero.evaluate(run.path / "best.safetensors", OffsetEnv).returns == run.evaluations[1]["returns"]
    )


def test_evaluate_rejects_a_mismatched_or_missing_env(tmp_path):
    run = train_tiny(RandomWalkEnv, tmp_path, max_env_step=1)
    with pytest.raises(SettingError, match=r"spaces do not match .*expected .*\(2,\).*got .*\(4,\)"):
        latentzero.evaluate(run, "CartPole-v1")
    with pytest.raises(SettingError, match="Python function RandomWalkEnv"):
        latentzero.evaluate(run)
