import itertools
import json
import traceback

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers.envs import ActionMaskEnv, ActionValidatingEnv, RandomWalkEnv
from helpers.hybrid_envs import HybridBanditEnv
from helpers.runs import train_tiny
from PIL import Image

import latentzero
from latentzero.cli import main
from latentzero.core.errors import SettingError
from latentzero.inference import video, video_bars, video_overlay


class RenderWrapper(gym.Wrapper):
    def render(self):
        return np.zeros((8, 12, 3), np.uint8)


@pytest.fixture
def captured_frames(monkeypatch):
    """The `FrameData` passed to `save_animation`."""
    captured, save_animation = [], video_overlay.save_animation

    def capture_and_save(frames, *args):
        captured.extend(frames)
        save_animation(frames, *args)

    monkeypatch.setattr(video_overlay, "save_animation", capture_and_save)
    return captured


def test_eval_video_records_first_evaluation_episode(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run, video_path = train_tiny("CartPole-v1", tmp_path / "run"), tmp_path / "new" / "play.gif"
    assert main(["eval", str(run.path), "--video", str(video_path), "--json", "--seed", "3"]) == 0
    assert Image.open(video_path).n_frames == json.loads(capsys.readouterr().out)["returns"][0] + 1


def test_record_shows_probabilities_and_visit_counts_of_legal_actions(tmp_path, captured_frames):
    agent = latentzero.load(train_tiny(ActionMaskEnv, tmp_path / "run"), simulations=6)
    episode_return = latentzero.record(agent, tmp_path / "play.webp", lambda: RenderWrapper(ActionMaskEnv()))
    expected_return = latentzero.evaluate(agent, ActionMaskEnv, episodes=1).mean
    assert episode_return == expected_return == captured_frames[-1].episode_return
    assert len(captured_frames) == 5
    for frame, next_frame in itertools.pairwise(captured_frames):
        reward = next_frame.episode_return - frame.episode_return  # ActionMaskEnv's reward is the action.
        for bars in frame.bars["policy"], frame.bars["search visits"]:
            assert sum(bar.fraction for bar in bars) == pytest.approx(1)
            assert sum(bar.fraction > 0 for bar in bars) == 2
            assert [int(bar.label) for bar in bars if bar.is_selected] == [reward]


@pytest.mark.parametrize("action_space", [spaces.Box(-2, 2, (2,)), spaces.MultiDiscrete([7, 6])])
def test_record_limits_bar_count_for_multidimensional_actions(tmp_path, captured_frames, action_space):
    run = train_tiny(lambda: ActionValidatingEnv(action_space), tmp_path / "run")
    agent = latentzero.load(run, simulations=2)
    latentzero.record(agent, tmp_path / "play.png", lambda: RenderWrapper(ActionValidatingEnv(action_space)))
    assert Image.open(tmp_path / "play.png").n_frames == 4
    assert all(0 < len(bars) <= video_bars.MAX_BARS for bars in captured_frames[0].bars.values())


def test_record_shows_each_part_of_hybrid_action(tmp_path, captured_frames):
    env = RenderWrapper(HybridBanditEnv(use_masks=True))
    agent = latentzero.load(
        train_tiny(lambda: HybridBanditEnv(use_masks=True), tmp_path / "run"), simulations=4
    )
    latentzero.record(agent, tmp_path / "play.png", lambda: env)
    bars, action = captured_frames[0].bars, env.unwrapped.last_action
    assert [bar.label for bar in bars["policy"] if bar.is_selected] == [
        f"valve: {action['valve']}",
        f"1: {action['dose'][1][0]}",
    ][::-1]
    assert [bar.text for bar in bars["action"]] == [f"{action['dose'][0][0]:.2f}"]
    assert sum(bar.fraction for bar in bars["search visits"]) == pytest.approx(1)


def test_record_passes_env_kwargs(tmp_path):
    def make_env(bonus=0.0):
        return RenderWrapper(RandomWalkEnv(bonus))

    run, env_kwargs = train_tiny(make_env, tmp_path / "run"), {"bonus": 100}
    episode_return = latentzero.record(run, tmp_path / "play.gif", make_env, env_kwargs=env_kwargs)
    assert episode_return == latentzero.evaluate(run, make_env, episodes=1, env_kwargs=env_kwargs).mean > 100


def test_record_keeps_credentials_out_of_errors(tmp_path):
    def make_env(api_key):
        raise ConnectionError(f"rejected {api_key}")

    run = train_tiny(RandomWalkEnv, tmp_path / "run")
    with pytest.raises(latentzero.LatentZeroError) as raised:
        latentzero.record(run, tmp_path / "play.gif", make_env, env_kwargs={"api_key": "abc" * 8})
    text = "".join(traceback.format_exception(raised.value))
    assert "rejected" in text
    assert "abc" * 8 not in text


def test_record_subsamples_episode_longer_than_max_frames(tmp_path, captured_frames, monkeypatch):
    def make_nonterminating_env():
        env = RenderWrapper(RandomWalkEnv())
        env.step = lambda action: (np.zeros(2, np.float32), 1.0, False, False, {})
        return env

    monkeypatch.setattr(video, "MAX_FRAMES", 4)
    run = train_tiny(RandomWalkEnv, tmp_path / "run")
    latentzero.record(run, tmp_path / "play.gif", make_nonterminating_env)
    assert [frame.step for frame in captured_frames] == [0, 4, 8, 12]


def test_record_rejects_unsupported_suffix_and_env_without_rendering(tmp_path):
    class NonRenderingEnv(RandomWalkEnv):
        def render(self):
            return None

    run = train_tiny(RandomWalkEnv, tmp_path / "run")
    with pytest.raises(SettingError, match=r"\.gif"):
        latentzero.record(run, tmp_path / "play.mp4", RandomWalkEnv)
    with pytest.raises(SettingError, match="rgb_array"):
        latentzero.record(run, tmp_path / "play.gif", NonRenderingEnv)
