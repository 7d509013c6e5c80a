"""The board encoder: its layout, its line filters, its selection, and what it learns."""

import numpy as np
import onnxruntime
import pytest
import torch
from helpers.games import CoinGame, LineGame
from helpers.loops import perturb_weights
from helpers.runs import train_tiny
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe import tictactoe

import latentzero
from latentzero.config.parsing import parse_config
from latentzero.config.presets import apply_defaults
from latentzero.core.errors import SettingError
from latentzero.core.specs import ObservationSpec
from latentzero.envs.factory import EnvFactory
from latentzero.model.board.lines import INPUT_SCALE, LineFilters
from latentzero.model.board.planes import BoardLayout


def make_spec(shape):
    size = int(np.prod(shape))
    return ObservationSpec((), "categorical", shape, "int64", (2,) * size, (0,) * size)


def encode_board(board):
    return torch.nn.functional.one_hot(torch.as_tensor(board).long(), 2).flatten()[None].float()


def resolve_config(env, **overrides):
    return apply_defaults(
        parse_config({"env": "game", "policy": "unizero"} | overrides), EnvFactory(env, {}).specs
    )


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((6, 7), (6, 7)),
        ((6, 7, 2), (6, 7)),
        ((3, 6, 7), (6, 7)),
        ((5, 5, 17), (5, 5)),
        ((3, 3, 2), None),
        ((42,), None),
    ],
)
def test_board_shape(shape, expected):
    assert make_spec(shape).board_shape == expected


@pytest.mark.parametrize("plane_axis", [0, 2])
def test_planes_hold_each_cells_classes(plane_axis):
    grids = np.random.default_rng(0).integers(2, size=(3, 4, 5))
    board = np.moveaxis(grids, 0, plane_axis)
    layout, flat = BoardLayout(make_spec(board.shape)), encode_board(board)
    planes = layout.to_planes(flat)
    assert planes[0, 1::2].tolist() == grids.tolist()
    assert torch.equal(layout.to_flat(planes), flat)


def test_one_filter_finds_each_line_of_four_and_no_other_pattern():
    filters = LineFilters(BoardLayout(make_spec((6, 7))), 1).requires_grad_(False)
    filters.linear.linears[0].weight.copy_(torch.tensor([[0, 1] * 4 + [0, 0]]) / INPUT_SCALE)
    filters.linear.output_bias.zero_()
    assert filters.line_count == 69
    lines = range(3, 7), range(20, 42, 7), range(14, 42, 8), range(3, 22, 6)
    for cells, expected in [*((line, 4) for line in lines), (range(5, 9), 2)]:  # The last spans two rows.
        board = np.isin(np.arange(42), cells).reshape(6, 7)
        assert filters(encode_board(board)).max() == expected


def test_only_a_deterministic_board_gets_a_single_outcome():
    deterministic, stochastic = resolve_config(connect_four.env), resolve_config(LineGame)
    assert deterministic.model.board_channels == stochastic.model.board_channels > 0
    assert deterministic.search.outcomes == 1 < stochastic.search.outcomes
    assert EnvFactory(CoinGame, {}).specs.has_chance


def test_board_channels_can_be_disabled_and_need_a_board():
    assert resolve_config(connect_four.env, model={"board_channels": 0}).model.categorical_skip
    with pytest.raises(SettingError, match="board_channels: applies only to a game"):
        resolve_config(tictactoe.env, model={"board_channels": 8})


def test_search_learns_to_complete_a_line(policy, tmp_path):
    overrides = {"model.width": 16, "model.hidden": 32, "model.batch_size": 64, "model.replay_ratio": 0.2}
    overrides |= {"n_envs": 32, "rollout_steps": 2, "context": None}
    if policy == "unizero":
        overrides |= {"search.simulations": 16, "search.reanalysis_roots": 16, "search.outcomes": 1}
    else:
        overrides |= {"imagination.starts": 128, "imagination.horizon": 2, "imagination.rounds": 2}
    run = train_tiny(LineGame, tmp_path / "run", policy, max_env_step=1920, **overrides)
    game, searcher = LineGame(), latentzero.load(run, simulations=16)
    win_count = 0
    for seed in range(20):
        game.reset(seed)
        game.step(searcher.act(game.observe("first")))
        win_count += game.rewards["first"]
    assert win_count >= 19


def test_exported_policy_matches_the_agent_on_a_batch(tmp_path):
    run = train_tiny(LineGame, tmp_path / "run", "unizero_ppo", max_env_step=16, context=None)
    agent = latentzero.load(run)
    perturb_weights(agent.model)
    session = onnxruntime.InferenceSession(latentzero.export(agent, tmp_path / "agent.onnx", batch=True))
    boards = np.random.default_rng(0).integers(2, size=(9, 4, 4))
    memory_size = session.get_outputs()[-1].shape[-1]
    feed = {"observation": boards, "memory": np.zeros((9, memory_size), np.float32)}
    actions = session.run(None, feed | {"action_mask": np.ones((9, 16), bool)})[0].tolist()
    assert actions == [agent.act(board) for board in boards]
    assert len(set(actions)) > 1
