"""The adapter for PettingZoo envs, and the envs that it refuses."""

from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from helpers.games import ExtraTurnGame, NimGame
from helpers.runs import train_tiny
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe

from latentzero.core.errors import SettingError
from latentzero.envs.factory import EnvFactory, get_env_name


def play_actions(env, actions):
    with closing(EnvFactory(env, {}).make_eval_envs(1, 1)) as envs:
        envs.reset([0], [0])
        return [envs.step([0], np.array([[action]]))[0] for action in actions]


@pytest.mark.parametrize(
    ("actions", "expected_turn", "expected_raw_reward"), [([1, 1], (0, False), 1), ([0, 0], (1, True), -1)]
)
def test_reward_is_the_movers_and_raw_reward_is_the_first_players(
    actions, expected_turn, expected_raw_reward
):
    first, last = play_actions(ExtraTurnGame, actions)
    assert first.turn[:2] == expected_turn
    assert (last.reward, last.raw_reward, last.terminated) == (1, expected_raw_reward, True)


def test_truncated_game_is_not_terminated():
    last = play_actions(lambda: rps.env(max_cycles=1), [0, 1])[-1]
    assert (last.reward, last.done, last.terminated) == (1, True, False)


class ResigningGame(ExtraTurnGame):
    """The first player pays 1 and leaves. The second collects it in two further moves."""

    def move(self, player, action):
        self.rewards[self.agent_selection] = 0.5 if player else -1
        self.terminations[self.agent_selection] = self.state != 1
        self.state = min(self.state + 1, 2)
        return 1


def test_player_may_finish_early_and_rewards_need_only_be_opposite_in_total():
    timesteps = play_actions(ResigningGame, [0, 0, 0])
    assert [timestep.done for timestep in timesteps] == [False, False, True]
    assert sum(timestep.raw_reward for timestep in timesteps) == -1


class CooperativeGame(NimGame):
    def finish(self, player, reward):
        super().finish(player, reward)
        self.rewards = dict.fromkeys(self.agents, 1)


class ThreePlayerGame(NimGame):
    def __init__(self):
        super().__init__()
        self.possible_agents.append("third")


class AsymmetricGame(NimGame):
    def action_space(self, agent):
        return spaces.Discrete(len(agent))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (CooperativeGame, "expected a zero-sum game, got the returns 1 for first and 1 for second"),
        (ThreePlayerGame, "expected 2 players in possible_agents, got 3"),
        (AsymmetricGame, r"same action_space for both players, got Discrete\(5\) for first"),
        (rps.parallel_env, "act simultaneously"),
        ("pettingzoo.classic.rps.rps:parallel_env", "act simultaneously"),
        ("tictactoe_v3", "pettingzoo.classic.tictactoe_v3:env"),
    ],
)
def test_other_multi_agent_envs_are_refused_before_a_run_starts(env, message, tmp_path):
    with pytest.raises(SettingError, match=message):
        train_tiny(env, tmp_path / "run", context=None)
    assert not (tmp_path / "run").exists()


def test_id_names_only_a_games_function_or_class():
    assert EnvFactory("helpers.games:NimGame", {"stones": 3}).specs.mask_source == "info"
    with pytest.raises(SettingError, match="cannot make env"):
        EnvFactory("helpers.games:play_nim_perfectly", {"stones": 1, "action_mask": None})


def test_pettingzoo_function_is_stored_as_an_id_and_its_board_is_categorical():
    specs = EnvFactory(get_env_name(tictactoe.env), {}).specs
    assert (specs.num_players, specs.mask_source, specs.observations[0].kind) == (
        2,
        "observation",
        "categorical",
    )
