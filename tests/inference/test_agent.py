import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from helpers.envs import ActionMaskEnv
from helpers.loops import make_agent, make_tiny_loop, perturb_weights, train_loop
from helpers.serving import SPACE_PAIRS, RandomObservationEnv, assert_actions_close, make_random_agent

from latentzero.core.hardware import limit_torch_threads
from latentzero.core.pytree import tree_leaves
from latentzero.inference.action_noise import compute_uniform_noise


def play_episode(agent, seed=None):
    agent.reset(seed)
    return [agent.act(4) for _ in range(20)]


@pytest.mark.parametrize("action_rule", ["greedy", "sample"])
@pytest.mark.parametrize("name", SPACE_PAIRS)
def test_batch_matches_single_episodes(name, action_rule, policy):
    observation_space, action_space = SPACE_PAIRS[name]
    agent = make_random_agent(observation_space, action_space, action_rule, policy)
    observations, actions = batch_space(observation_space, 3), batch_space(action_space, 3)
    observations.seed(0), actions.seed(0)
    # Every other step executes actions that the agent did not select.
    steps = [(observations.sample(), actions.sample() if step % 2 else None) for step in range(7)]
    state, batch_actions = None, []
    for observation, executed in steps:
        action, state = agent.predict(observation, state, previous_action=executed)
        batch_actions.append(list(iterate(actions, action)))
    single_agent = copy.deepcopy(agent)
    agent.reset(seed=0), single_agent.reset(seed=0)
    for row in range(3):
        agent.reset()
        state = None
        for (observation, executed), expected in zip(steps, batch_actions, strict=True):
            observation = list(iterate(observations, observation))[row]
            executed = None if executed is None else list(iterate(actions, executed))[row]
            assert_actions_close(action_space, agent.act(observation, None, executed), expected[row])
            action, state = single_agent.predict(observation, state, previous_action=executed)
            assert_actions_close(action_space, action, expected[row])


def test_sampled_episodes_differ_and_repeat_for_a_seed(policy):
    agent = make_agent(make_tiny_loop(lambda: RandomObservationEnv(*SPACE_PAIRS["Discrete"]), policy))
    agent.action_rule = "sample"
    episodes = [play_episode(agent) for _ in range(3)]
    assert len(set(map(tuple, [*episodes, play_episode(agent, seed=1)]))) == 4
    assert [play_episode(agent, seed) for seed in (0, None, None)] == episodes
    agent.action_rule = "greedy"
    assert play_episode(agent, seed=0) == play_episode(agent, seed=1)


def test_sampled_frequencies_match_probabilities():
    agent = make_random_agent(*SPACE_PAIRS["Discrete"])
    masks = np.tile([0, 1, 1, 1, 0], (20_000, 1))
    actions, state = agent.predict(np.full(20_000, 4), deterministic=False, action_masks=masks)
    probabilities = agent.get_action_probabilities(state)[0]
    assert probabilities[[0, 4]].sum() == 0 and set(actions) == {-1, 0, 1}
    np.testing.assert_allclose(np.bincount(actions + 2, minlength=5) / 20_000, probabilities, atol=0.01)
    assert agent.predict(4, action_masks=masks[0])[0] + 2 == probabilities.argmax()


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["seed", "counter", "dimension"])
def test_neighboring_noise_is_jointly_uniform(axis):
    seed, counter = torch.cartesian_prod(torch.arange(64), torch.arange(64)).unbind(1)
    noise = compute_uniform_noise(seed, counter, 64).view(64, 64, 64).movedim(axis, 0).numpy()
    counts, *_ = np.histogram2d(noise[::2].ravel(), noise[1::2].ravel(), 16, [[0, 1], [0, 1]])
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert 170 < chi_square < 350  # 255 degrees of freedom


def test_predict_keeps_state_and_restarts_only_flagged_episodes():
    agent = make_random_agent(*SPACE_PAIRS["Box"])
    first, second = np.random.default_rng(0).normal(size=(2, 2, 3))
    _, state = agent.predict(first)
    saved_state = copy.deepcopy(state)
    continued, restarted = agent.predict(second, state)[0], agent.predict(second)[0]
    assert abs(continued - restarted).max(1).min() > 0.01
    actions, _ = agent.predict(second, state, episode_start=[True, False])
    np.testing.assert_allclose(actions, [restarted[0], continued[1]], atol=1e-5)
    assert all(
        map(torch.equal, tree_leaves(state.agent_state), tree_leaves(saved_state.agent_state), strict=True)
    )


def test_previous_action_replaces_the_selected_action():
    agent = make_random_agent(*SPACE_PAIRS["Discrete"])
    selected, state = agent.predict(4)
    values = {
        action: agent.get_value(agent.predict(5, state, previous_action=action)[1])
        for action in (None, *range(-2, 3))
    }
    assert values[None] == values[selected] and len(set(values.values())) == 5


class ConstantRewardEnv(gym.Env):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, 250.0, True, False, {}


def test_value_is_in_reward_units(policy):
    agent = make_agent(train_loop(ConstantRewardEnv, policy, 800))
    assert agent.get_value(agent.predict(0)[1]) == pytest.approx(250, rel=0.1)


@pytest.mark.parametrize("mask_source", ["info", "method"])
def test_missing_mask_raises(mask_source, policy):
    agent = make_agent(make_tiny_loop(lambda: ActionMaskEnv(mask_source), policy))
    observation, _ = ActionMaskEnv(mask_source).reset(seed=0)
    for call in (agent.act, agent.predict):
        with pytest.raises(ValueError, match="trained with masks"):
            call(observation)


def test_batch_uses_masks_in_observation(policy):
    agent = make_agent(make_tiny_loop(lambda: ActionMaskEnv("observation"), policy))
    observation, _ = gym.vector.SyncVectorEnv([lambda: ActionMaskEnv("observation")] * 20).reset(seed=0)
    actions, _ = agent.predict(observation, deterministic=False)
    assert observation["action_mask"][np.arange(20), actions + 2].all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": [4, 3]}, r"contains 3, expected a value in \[4, 12\]"),
        ({"observation": [4, 4, 4]}, "state: expected the observation's batch size 3, got 2"),
        ({"observation": []}, "empty batch"),
        ({"state": (np.zeros(2),)}, "state: expected None or a state from predict, got tuple"),
        ({"episode_start": [True]}, "episode_start: expected the observation's batch size 2, got 1"),
        ({"previous_action": [0]}, "previous_action: expected the observation's batch size 2, got 1"),
        ({"previous_action": [0, 3]}, "previous_action: action contains 3"),
        ({"action_masks": np.ones(5)}, "action_masks has length 5"),
        ({"action_masks": np.array([[1] * 5, [0] * 5])}, "no legal action"),
    ],
)
def test_invalid_predict_arguments_raise(arguments, message):
    agent = make_random_agent(*SPACE_PAIRS["Discrete"])
    with pytest.raises(ValueError, match=message):
        agent.predict(**{"observation": [4, 5], "state": agent.predict([4, 5])[1]} | arguments)


@pytest.mark.parametrize("use_masks", [False, True])
def test_evaluate_policy_keeps_each_episode_in_context(use_masks):
    module = pytest.importorskip(
        "sb3_contrib.common.maskable.evaluation" if use_masks else "stable_baselines3.common.evaluation"
    )
    env_fn = (lambda: ActionMaskEnv("method")) if use_masks else (lambda: gym.make("CartPole-v1"))
    agent = make_agent(make_tiny_loop(env_fn))
    episode_steps, predict = [], agent.predict

    def record_predict(observation, **arguments):
        action, state = predict(observation, **arguments)
        episode_steps.append(int(state.agent_state.episode_step))
        return action, state

    agent.predict = record_predict
    _, lengths = module.evaluate_policy(agent, env_fn(), 3, return_episode_rewards=True, warn=False)
    assert max(lengths) > 1
    assert episode_steps == [step + 1 for length in lengths for step in range(length)]


def test_act_follows_weight_updates_and_survives_copying():
    with torch.inference_mode():
        agent = make_random_agent(*SPACE_PAIRS["Box"])
        agent.act([1, 2, 3])
        copies = [copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))]
        expected = agent.act([3, 2, 1])
        for other in copies:
            np.testing.assert_allclose(other.act([3, 2, 1]), expected, atol=1e-6)
        perturb_weights(agent.model)
    agent.reset()
    np.testing.assert_allclose(agent.act([1, 2, 3]), agent.predict([1, 2, 3])[0], atol=1e-6)


def test_planning_uses_one_thread_and_restores_the_setting():
    agent, thread_counts = make_random_agent(*SPACE_PAIRS["Discrete"], policy="unizero"), set()
    agent.model.dynamics.register_forward_hook(lambda *_: thread_counts.add(torch.get_num_threads()))
    with limit_torch_threads(3):
        agent.act(4), agent.predict([4, 5])
        assert (thread_counts, torch.get_num_threads()) == ({1}, 3)
