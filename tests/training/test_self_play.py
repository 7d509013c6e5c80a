"""Self-play: what is learned, what a player sees, and a run's evaluations."""

import io
import random
from functools import partial

import pytest
import torch
from helpers.games import CoinGame, ExtraTurnGame, NimGame, SecretGame, play_nim_perfectly
from helpers.loops import make_agent, make_tiny_loop, perturb_weights
from helpers.runs import drop_timing_metrics, have_equal_weights, make_tiny_config, to_cli_args, train_tiny
from pettingzoo.classic.tictactoe import tictactoe

import latentzero
from latentzero.cli import main
from latentzero.core.errors import RunError, SettingError
from latentzero.envs.episode_stats import EpisodeStats
from latentzero.inference.agent_file import read_agent_file
from latentzero.training.league import Match, compute_rating

train_tiny_game = partial(train_tiny, context=None)
NIM_ID = "helpers.games:NimGame"


def train_small(env, output_directory, policy):
    overrides = {"model.width": 32, "model.hidden": 32, "model.batch_size": 64, "model.replay_ratio": 0.15}
    overrides |= {"model.learning_rate": 0.01, "learning_rate": 0.01, "n_envs": 16, "rollout_steps": 4}
    if policy == "unizero":
        overrides |= {"search.simulations": 4, "search.reanalysis_roots": 32, "search.outcomes": 4}
    else:
        overrides |= {"imagination.starts": 32, "imagination.rounds": 2, "ppo.epochs": 4}
    return train_tiny_game(env, output_directory, policy, max_env_step=1280, **overrides)


def get_value(agent, observation):
    return agent.get_value(agent.predict(observation)[1])


def test_value_keeps_its_sign_over_an_extra_turn(policy, tmp_path):
    run = train_small(ExtraTurnGame, tmp_path, policy)
    for simulations in (0, 8):
        agent = latentzero.load(run, simulations=simulations)
        assert [agent.act(observation) for observation in range(3)] == [1, 0, 1]
    assert get_value(agent, 0) > 0.6


def test_turn_is_predicted_jointly_with_the_next_state(policy, tmp_path):
    # The first player wins after either outcome. A sign that was independent of the state would give 0.
    agent = latentzero.load(train_small(CoinGame, tmp_path, policy), simulations=16)
    observation = (torch.zeros(1, dtype=torch.long),)
    state = agent.step(agent.initial_state(1), observation, None)[1]
    assert agent.planner.plan(state, None).search_output.q_values.min() > 0.7
    assert get_value(agent, 0) > 0.7


def test_nim_is_solved_in_both_seats(policy, tmp_path):
    run = train_small(NimGame, tmp_path, policy)
    assert latentzero.evaluate(run, NimGame, episodes=2, opponent=play_nim_perfectly).returns == [1, -1]
    result = latentzero.evaluate(run, partial(NimGame, 3), episodes=2, opponent=play_nim_perfectly)
    assert (result.returns, result.wins, result.draws, result.losses) == ([-1, 1], 1, 0, 1)


def test_second_player_sees_neither_the_secret_nor_the_first_action(policy, tmp_path):
    loop = make_tiny_loop(SecretGame, policy, context=None)
    model = loop.learner.model
    perturb_weights(model)
    rollout, _ = loop.collector.collect(loop.learner.algorithm.act, 16)
    agent = make_agent(loop, 0)
    expected = agent.predict(2)[1].features
    with torch.no_grad():
        contexts = loop.replay.sample_contexts(32)
        replayed = model.prefill(contexts).features[contexts.observation[0][:, -1] == 2]
    collected = rollout.features[rollout.steps.observation[0] == 2]
    continued = agent.predict(2, agent.predict(1)[1], previous_action=1)[1].features
    for features in (collected, replayed, continued):
        assert len(features)
        torch.testing.assert_close(features, expected.expand_as(features))


def test_longer_context_is_refused(tmp_path):
    with pytest.raises(SettingError, match="context: expected 1 in a two-player game, got 3"):
        train_tiny(SecretGame, tmp_path)


def play_randomly(observation, action_mask):
    return random.choice(action_mask.nonzero()[0].tolist())


def test_resumed_run_has_the_weights_and_ratings_of_an_uninterrupted_one(policy, tmp_path):
    train = partial(train_tiny_game, tictactoe.env, policy=policy, eval_every=16, opponent=play_randomly)
    expected = train(tmp_path / "whole", max_env_step=64)
    train(tmp_path / "resumed", max_env_step=32)
    actual = train(tmp_path / "resumed", max_env_step=64)
    assert have_equal_weights(expected.path, actual.path)
    assert drop_timing_metrics(actual.evaluations) == drop_timing_metrics(expected.evaluations)
    game_counts = {kind: sum(counts.values()) for kind, counts in actual.evaluations[-1]["matches"].items()}
    assert game_counts == {"random": 2, "opponent": 2, "earlier": 4}
    best = max(reversed(actual.evaluations), key=lambda record: record["rating"])
    assert read_agent_file(actual.path / "best.safetensors").metadata["env_step"] == best["env_step"]
    assert latentzero.evaluate(actual, opponent=play_randomly).returns == actual.evaluations[-1]["returns"]


def test_changed_game_is_refused_and_overwrite_deletes_earlier_agents(tmp_path):
    train_tiny_game(NimGame, tmp_path, eval_every=16)
    with pytest.raises(RunError, match="another env"):
        train_tiny_game(partial(NimGame, 7), tmp_path, max_env_step=64)
    train_tiny_game(NimGame, tmp_path, max_env_step=16, overwrite=True)
    assert len(list((tmp_path / "opponents").iterdir())) == 1


@pytest.mark.parametrize(
    ("returns", "expected"), [([1] * 9 + [0], 200 + 400), ([1, -1, 0], 200), ([-1] * 49, 200 - 798.3)]
)
def test_rating_is_the_elo_performance_with_one_added_draw(returns, expected):
    match = Match("earlier", 200, [EpisodeStats(value) for value in returns], 0)
    assert compute_rating([match]) == pytest.approx(expected, abs=0.1)


@pytest.fixture(scope="module")
def nim_run(tmp_path_factory):
    return train_tiny_game(NIM_ID, tmp_path_factory.mktemp("nim"))


@pytest.mark.parametrize(
    ("opponent", "message"),
    [
        (lambda observation, action_mask: 1, "opponent: expected an action that the mask allows, got 1"),
        (lambda observation, action_mask: 2, "opponent: action"),
        (3, "opponent: expected an agent, a path or a function, got int"),
    ],
)
def test_invalid_opponent_is_refused(opponent, message, nim_run):
    with pytest.raises(SettingError, match=message):
        latentzero.evaluate(nim_run, env_kwargs={"stones": 1}, opponent=opponent)


def test_opponent_is_refused_without_a_game(tmp_path):
    with pytest.raises(SettingError, match="opponent: applies only to a two-player game"):
        train_tiny("CartPole-v1", tmp_path, opponent=play_randomly)


@pytest.mark.parametrize(
    ("seat", "text", "expected"),
    [(0, "x\n1\n0\n", "You win."), (1, "", "The agent wins."), (0, "q\n", "Your action (0): ")],
)
def test_play_command(seat, text, expected, nim_run, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(text))
    assert main(["play", str(nim_run.path), f"--seat={seat}", '--env-kwargs={"stones": 1}']) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith(expected)


@pytest.mark.parametrize("opponent_kind", ["function", "agent", "path"])
def test_sweep_evaluates_against_the_opponent(tmp_path, opponent_kind):
    config = make_tiny_config(context=None, max_env_step=16)
    env_id = "pettingzoo.classic.tictactoe.tictactoe:env"
    source = latentzero.train(env_id, out=tmp_path / "source", quiet=True, **config)
    opponents = {
        "function": lambda observation, action_mask: action_mask.argmax(),
        "agent": latentzero.load(source),
        "path": source.path,
    }
    [run] = latentzero.sweep(
        env_id, seeds=[1], opponent=opponents[opponent_kind], out=tmp_path / "sweep", quiet=True, **config
    )
    assert sum(run.evaluations[-1]["matches"]["opponent"].values()) == run.config.n_evaluator_episode


def test_sweep_rejects_an_opponent_for_one_player(tmp_path):
    with pytest.raises(SettingError, match="opponent: applies only to a two-player game"):
        latentzero.sweep("CartPole-v1", opponent=min, out=tmp_path)
    assert not any(tmp_path.iterdir())


def test_sweep_report_eval_and_export_commands(tmp_path, capsys):
    config = make_tiny_config(context=None, max_env_step=16)
    env_id, run_path = "pettingzoo.classic.tictactoe.tictactoe:env", tmp_path / "runs" / "unizero_ppo-seed0"
    assert main(["sweep", env_id, "--seeds=0", f"--out={run_path.parent}", *to_cli_args(config)]) == 0
    assert main(["report", str(run_path), f"--out={tmp_path / 'report.html'}"]) == 0
    assert main(["eval", str(run_path), f"--opponent={run_path}", f"--video={tmp_path / 'game.gif'}"]) == 0
    assert "mean return 0 over 2 episodes" in capsys.readouterr().out  # It plays itself in both seats.
    assert main(["export", str(run_path), f"--out={tmp_path / 'agent.onnx'}"]) == 0
