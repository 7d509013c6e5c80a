"""Episode lengths, success rates and `info` values in the training log."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers.loops import make_tiny_loop
from helpers.runs import drop_timing_metrics, train_tiny

from latentzero.envs.episode_stats import EpisodeStats, summarize_episodes
from latentzero.envs.timestep import MAX_INFO_KEYS, TimeStep


class InfoEnv(gym.Env):
    """Three-step episodes."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {"speed": 100.0}

    def step(self, action):
        self.step_count += 1
        return 0, 1.0, self.step_count == 3, False, self.get_info()

    def get_info(self):
        ignored = {"name": "a", "nan": np.nan, "array": np.zeros(3), "nested": {"x": 1}}
        final = {"is_success": np.True_, "crashes": np.array([2])} if self.step_count == 3 else {}
        return {"speed": float(self.step_count)} | ignored | final


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_iteration_record_summarizes_its_episodes(mode):
    env_fn = partial(SyncVectorEnv, [InfoEnv] * 2, autoreset_mode=mode) if mode else InfoEnv
    record = make_tiny_loop(env_fn).run_iteration()
    assert (record["returns"], record["lengths"], record["success_rate"]) == ([3] * 4, [3] * 4, 1)
    assert record["info"] == {"speed": 3, "crashes": 2, "is_success": 1}
    assert record["info_mean"] == {"speed": 2, "crashes": 2, "is_success": 1}


def test_episode_without_the_success_key_is_a_failure():
    episodes = [EpisodeStats(), EpisodeStats()]
    episodes[0].add_step(TimeStep((), None, is_first=False, info={"is_success": 1.0}))
    assert summarize_episodes(episodes)["success_rate"] == 0.5
    assert summarize_episodes(episodes[1:]) == {"returns": [0], "lengths": [0]}
    assert summarize_episodes([]) == {"returns": []}


def test_huge_and_changing_infos_are_bounded():
    class HugeInfoEnv(InfoEnv):
        def get_info(self):
            numbers = {f"key_{self.np_random.integers(10**9)}": 1 for _ in range(1000)}
            return {"overflow": 10**400, 7: 1} | numbers | {"is_success": False}

    record = make_tiny_loop(HugeInfoEnv).run_iteration()
    assert (len(record["info"]), len(record["info_mean"]), record["success_rate"]) == (MAX_INFO_KEYS,) * 2 + (
        0,
    )


def test_statistics_of_episodes_in_progress_survive_a_resume(policy, tmp_path):
    for max_env_step in (16, 32, 48):
        resumed_run = train_tiny(InfoEnv, tmp_path / "resumed", policy, max_env_step=max_env_step)
    expected = drop_timing_metrics(train_tiny(InfoEnv, tmp_path / "whole", policy).metrics)
    assert drop_timing_metrics(resumed_run.metrics) == expected
    assert expected[-1]["info_mean"]["speed"] == 2
