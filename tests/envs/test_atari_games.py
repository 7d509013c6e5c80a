"""Atari envs made by id. Loading an emulator is slow, so the tests use few instances."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from helpers.loops import make_loop_from_factory
from helpers.runs import make_tiny_config, train_tiny

import latentzero
from latentzero.core.errors import SettingError
from latentzero.core.pytree import tree_index
from latentzero.core.step_batch import get_bytes_per_step
from latentzero.envs.atari import get_ale_kwargs
from latentzero.envs.factory import EnvFactory
from latentzero.sweeps.grid import expand_grid

pytest.importorskip("ale_py")
FAST_CONFIG = {"n_envs": 1, "n_evaluator_episode": 1, "landmarks.start": 8, "landmarks.updates": 2}


@pytest.mark.parametrize(
    ("env_id", "expected_probability"),
    [("PongNoFrameskip-v4", 0), ("ALE/Pong-v5", 0.25), ("ale_py:ALE/Pong-v5", 0.25), ("ALE/Pong", 0.25)],
)
def test_env_id_determines_sticky_action_probability(env_id, expected_probability):
    ale_kwargs = get_ale_kwargs(env_id, {})
    assert (ale_kwargs["game"], ale_kwargs["repeat_action_probability"]) == ("pong", expected_probability)


@pytest.mark.parametrize("env_kwargs", [{"frameskip": 2}, {"repeat_action_probability": "a lot"}])
def test_get_ale_kwargs_rejects_unknown_keys_and_invalid_values(env_kwargs):
    with pytest.raises(SettingError, match=f"env_kwargs: .*{next(iter(env_kwargs))}"):
        get_ale_kwargs("ALE/Pong-v5", env_kwargs)


def test_only_train_envs_clip_rewards_and_terminate_on_life_loss():
    factory, fire_action = EnvFactory("SpaceInvadersNoFrameskip-v4", {}), np.array([[1]])
    episodes = []
    for envs in (factory.make_train_envs(1, 0, 1), factory.make_eval_envs(1, 1)):
        episode = envs.reset([0], [3])
        while not episode[-1].done:
            episode += envs.step([0], fire_action)
        episodes.append(episode)
    train_steps, eval_steps = episodes
    assert [step.raw_reward for step in train_steps] == [step.raw_reward for step in eval_steps]
    assert max(step.raw_reward for step in eval_steps) >= 5
    assert [step.reward for step in train_steps] == [float(step.raw_reward > 0) for step in eval_steps]
    assert [sum(step.terminated for step in episode) for episode in episodes] == [3, 1]
    np.testing.assert_array_equal(train_steps[-1].observation, eval_steps[-1].observation)


def test_concurrent_eval_envs_match_make_env():
    factory, actions = EnvFactory("ALE/Pong-v5", {}), np.random.default_rng(0).integers(6, size=(30, 3, 1))
    envs, env_indices, seeds = factory.make_eval_envs(4, num_threads=2), [0, 2, 3], [5, 6, 7]
    envs.reset(env_indices, seeds)
    results = [envs.step(env_indices, action) for action in actions]
    reference_env = latentzero.make_env("ALE/Pong-v5")
    for index, seed in enumerate(seeds):
        reference_env.reset(seed=seed)
        for action, timesteps in zip(actions, results, strict=True):
            expected = reference_env.step(action[index, 0])[0]
            np.testing.assert_array_equal(timesteps[index].observation[0], expected)


def test_replay_stores_each_frame_once_and_reconstructs_frame_stacks():
    factory = EnvFactory("PongNoFrameskip-v4", {"max_num_frames_per_episode": 200})
    assert 64 * 64 < get_bytes_per_step(factory.specs) < 64 * 64 + 64
    overrides = make_tiny_config(n_envs=1, **{"replay.capacity": 80, "landmarks.count": 0})
    loop = make_loop_from_factory(factory, overrides)
    rollout, _ = loop.collector.collect(loop.learner.algorithm.act, 120)
    # In the buffer, the last step of an episode is followed by the first step of the next episode.
    done, replay = rollout.done[0].numpy(), loop.replay
    positions = np.arange(1, 121) + done.cumsum() - done
    is_stored = positions >= replay.get_oldest_positions()[0] + replay.history_length + 1
    assert done[is_stored].any() and not is_stored.all()
    for expected, offset in ((rollout.next_steps, 0), (rollout.steps, 1)):
        contexts = replay.read(np.zeros(is_stored.sum(), int), positions[is_stored] - offset)
        actual = tree_index(contexts, np.s_[:, -1])
        assert torch.equal(actual.observation[0], expected.observation[0][0, is_stored])


@pytest.mark.parametrize(
    ("env_id", "policy"), [("PongNoFrameskip-v4", "unizero"), ("ALE/Pong-v5", "unizero_ppo")]
)
def test_pong_resumes_with_truncation_warning(env_id, policy, tmp_path, capsys):
    for max_env_step in (16, 32):
        run = train_tiny(env_id, tmp_path, policy, max_env_step=max_env_step, **FAST_CONFIG)
    assert "1 episode(s) in progress could not be restored, and were truncated" in capsys.readouterr().err
    assert [record["env_step"] for record in run.evaluations] == [16, 32]
    env = latentzero.make_env(env_id)
    assert env.action_space.contains(latentzero.load(run).act(env.reset(seed=0)[0]))


def test_train_warns_if_budget_ends_before_first_landmark_fit(tmp_path, capsys):
    train_tiny("ALE/Pong-v5", tmp_path, max_env_step=8, **FAST_CONFIG)
    assert "Nothing is learned until after landmarks.start, step 8" in capsys.readouterr().err


def test_episode_depends_on_seed_and_not_on_previous_episodes():
    env, actions = latentzero.make_env("ALE/Pong-v5"), np.random.default_rng(0).integers(6, size=60)
    episodes = [[env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)] for seed in (1, 2, 1)]
    assert np.array_equal(episodes[0], episodes[2]) and not np.array_equal(episodes[0], episodes[1])


def test_expand_grid_applies_landmark_overrides_only_to_atari_envs():
    overrides = {"env": ["PongNoFrameskip-v4", "CartPole-v1"], "policy": "unizero", "landmarks.count": [3, 4]}
    assert [job.config.landmarks.count for job in expand_grid(overrides, None)] == [3, 4, 0]
    with pytest.raises(SettingError, match=r"landmarks\.count: applies only"):
        expand_grid(overrides | {"env": "CartPole-v1"}, None)


@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "BreakoutNoFrameskip-v4"])
def test_evaluation_games_have_distinct_starts(env_id):
    envs = EnvFactory(env_id, {}).make_eval_envs(3, 1)
    envs.reset([0, 1, 2], [7, 7, 7])
    assert len({env.start_frame for env in envs.atari_envs}) == 3


def register_pong(monkeypatch, max_episode_steps=None, **kwargs):
    spec = EnvSpec(
        "Own-v0", "ale_py.env:AtariEnv", max_episode_steps=max_episode_steps, kwargs={"game": "pong"} | kwargs
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return spec.id


@pytest.mark.parametrize(
    "options", [{"mode": 1}, {"difficulty": 1}, {"frameskip": 2}, {"max_episode_steps": 50}]
)
def test_registered_option_that_preprocessing_cannot_apply_is_refused(options, monkeypatch):
    with pytest.raises(SettingError, match=f"registered with {next(iter(options))}="):
        latentzero.make_env(register_pong(monkeypatch, **options))


def test_ram_and_continuous_games_are_made_as_registered(monkeypatch):
    factory = EnvFactory(register_pong(monkeypatch, 50, obs_type="ram", continuous=True), {})
    assert (factory.specs.observations[0].shape, factory.specs.actions.shape, factory.specs.time_limit) == (
        (128,),
        (3,),
        50,
    )


def test_function_that_calls_make_env_matches_an_agent_of_the_id(monkeypatch):
    monkeypatch.setattr(gym.vector.VectorEnv, "metadata", {})
    id_factory = EnvFactory("ALE/Pong-v5", {})
    factory = EnvFactory(lambda: latentzero.make_env("ALE/Pong-v5", render_mode="rgb_array"), {})
    factory.check_specs(id_factory.specs)
    assert (factory.specs, factory.specs.time_limit) == (id_factory.specs, 27_000)
    assert gym.vector.VectorEnv.metadata == {}


def test_vector_env_that_clips_rewards_is_refused(monkeypatch):
    monkeypatch.setattr(gym.vector.VectorEnv, "metadata", {})
    with pytest.raises(SettingError, match="reward_clipping=False"):
        EnvFactory(lambda: gym.make_vec("ALE/Pong-v5", 1), {})
    assert EnvFactory(lambda: gym.make_vec("ALE/Pong-v5", 1, reward_clipping=False), {}).vector_size == 1
