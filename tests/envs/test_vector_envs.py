"""User-supplied vector envs, and action masks from each source."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers.envs import ActionMaskEnv, ActionValidatingEnv, RandomWalkEnv
from helpers.loops import make_loop
from helpers.runs import make_tiny_config, train_tiny

import latentzero
from latentzero.core.errors import SettingError
from latentzero.envs.factory import EnvFactory

MASK_SOURCES = ["info", "observation", "method"]


def make_vector_env_fn(env_fn, mode, num_envs=2):
    return partial(SyncVectorEnv, [env_fn] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_valid_transitions_match_env_dynamics_in_each_autoreset_mode(mode, policy):
    loop = make_loop(make_vector_env_fn(RandomWalkEnv, mode), make_tiny_config(policy))
    rollout, returns = loop.collector.collect(loop.learner.algorithm.act, 40)
    valid, done, next_steps = rollout.valid, rollout.done, rollout.next_steps
    position, episode_step = rollout.steps.observation[0].unbind(-1)
    next_position, next_episode_step = next_steps.observation[0].unbind(-1)
    assert torch.equal(next_episode_step[valid], episode_step[valid] + 1)
    assert torch.equal(next_episode_step.long(), next_steps.episode_step)
    assert torch.equal(next_steps.reward[valid], next_position[valid])
    noise = next_position - position - 0.4 * (rollout.policy_output.action[..., 0] - 1)
    assert (noise[valid].abs() < 0.45).all()
    assert torch.equal(next_steps.terminated, (next_position.abs() > 1) & (next_episode_step > 1))
    assert torch.equal(done, next_steps.terminated | (next_episode_step == 7))
    assert len(returns) == done.sum() > 8
    assert valid.all() == (mode != AutoresetMode.NEXT_STEP)


@pytest.mark.parametrize("mask_source", MASK_SOURCES)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_receives_only_legal_actions(mode, mask_source, policy, tmp_path):
    env_fn = make_vector_env_fn(partial(ActionMaskEnv, mask_source), mode)
    run = train_tiny(env_fn, tmp_path, policy, n_evaluator_episode=3)
    assert len(run.evaluations[-1]["returns"]) == 3


@pytest.mark.parametrize("mask_source", MASK_SOURCES)
def test_actions_are_legal_in_training_resume_and_loaded_agent(mask_source, policy, tmp_path, capsys):
    env_kwargs = {"source": mask_source}
    for max_env_step in (16, 48):
        run = train_tiny("Masked-v0", tmp_path, policy, env_kwargs=env_kwargs, max_env_step=max_env_step)
    assert not capsys.readouterr().err
    agent, env = latentzero.load(run), ActionMaskEnv(mask_source)
    assert agent.specs.mask_source == mask_source
    observation, _ = env.reset(seed=5)
    for _ in range(4):
        action = agent.act(observation, None if mask_source == "observation" else env.mask)
        assert env.mask[action + 2]
        observation, *_ = env.step(action)


def test_action_masks_method_of_vector_env_is_used():
    class BatchedMaskWrapper(gym.vector.VectorWrapper):
        def action_masks(self):
            return np.eye(3)[[2, 0]]

    factory = EnvFactory(lambda: BatchedMaskWrapper(SyncVectorEnv([RandomWalkEnv] * 2)), {})
    timesteps = factory.make_train_envs(2, 0, 1).reset([0, 1], [0, 1])
    assert [timestep.action_mask.argmax() for timestep in timesteps] == [2, 0]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_evaluation_matches_single_env(mode, tmp_path):
    run = train_tiny(make_vector_env_fn(RandomWalkEnv, mode), tmp_path, n_evaluator_episode=5)
    assert run.evaluations[-1]["returns"] == latentzero.evaluate(run, RandomWalkEnv).returns


def test_iteration_with_only_autoresets_does_not_advance_env_step(policy, tmp_path):
    single_env_fn = partial(ActionValidatingEnv, gym.spaces.MultiDiscrete([2, 3]))
    env_fn = make_vector_env_fn(single_env_fn, AutoresetMode.NEXT_STEP)
    run = train_tiny(env_fn, tmp_path, policy, rollout_steps=1, max_env_step=10, checkpoint_every=1)
    assert [record["env_step"] for record in run.metrics] == [2, 4, 6, 6, 8, 10]


def test_native_vector_cartpole_resumes_with_truncation_warning(policy, tmp_path, capsys):
    env_fn = partial(gym.make_vec, "CartPole-v1", num_envs=3)
    train_tiny(env_fn, tmp_path, policy, n_envs=None)
    run = train_tiny(env_fn, tmp_path, policy, n_envs=None, max_env_step=150)
    assert "3 episode(s) in progress could not be restored" in capsys.readouterr().err
    assert run.config.n_envs == 3
    assert 150 <= run.evaluations[-1]["env_step"] < 153


@pytest.mark.parametrize("overrides", [{"n_envs": 3}, {"workers": 1}])
def test_config_that_conflicts_with_vector_env_is_rejected(overrides, tmp_path):
    with pytest.raises(SettingError, match=f"^{next(iter(overrides))}: "):
        train_tiny(make_vector_env_fn(RandomWalkEnv, AutoresetMode.NEXT_STEP), tmp_path / "run", **overrides)
    assert not (tmp_path / "run").exists()


class HybridActionEnv(RandomWalkEnv):
    """Nested actions with a dict of masks. An illegal action raises."""

    action_space = gym.spaces.Dict(
        gear=gym.spaces.Discrete(3, start=1),
        controls=gym.spaces.Tuple([gym.spaces.Box(2, 3, (2,)), gym.spaces.Box(5, 9, (1,), int)]),
    )

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.sample_info()

    def step(self, action):
        assert self.action_space.contains(action) and self.mask[action["gear"] - 1]
        return *super().step(action["gear"] - 1)[:4], self.sample_info()

    def sample_info(self):
        self.mask = np.arange(3) != self.np_random.integers(2)
        return {"action_mask": {"gear": self.mask, "controls": None}}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_receives_legal_hybrid_actions_and_placeholders(mode, policy, tmp_path):
    run = train_tiny(make_vector_env_fn(HybridActionEnv, mode), tmp_path, policy, n_evaluator_episode=5)
    assert len(run.evaluations[-1]["returns"]) == 5
