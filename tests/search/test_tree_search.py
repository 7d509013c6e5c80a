"""Search on tabular models, compared with known optimal actions and with reference implementations."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest

from latentzero.search.mcts import (
    RecurrentFnOutput,
    get_sequential_halving_schedule,
    gumbel_search,
    puct_search,
)


def run_gumbel(model, num_simulations, rng=None):
    return gumbel_search(model.roots, model.expand_leaves, num_simulations, rng)


def run_puct(model, num_simulations, rng=None):
    return puct_search(model.roots, model.expand_leaves, num_simulations, rng, root_noise=0.25, temperature=1)


parametrize_search = pytest.mark.parametrize("run_search", [run_gumbel, run_puct])


class TabularModel:
    """A deterministic MDP with the model interface of search. The root of tree b is state b."""

    def __init__(self, next_state, reward, discount, logits, value, batch_size):
        self.next_state, self.reward, self.discount = next_state, reward, discount
        self.logits, self.value = logits - np.log(np.exp(logits).sum(1, keepdims=True)), value
        self.roots = RecurrentFnOutput(self.logits[:batch_size], *[value[:batch_size]] * 3)
        self.states, self.call_count = {(index, 0): index for index in range(batch_size)}, 0

    def expand_leaves(self, leaves):
        self.call_count += 1
        batch_indices, parents, action, nodes = leaves
        state = np.array([self.states[key] for key in zip(batch_indices, parents, strict=True)])
        assert np.isfinite(self.logits[state, action]).all()
        next_state = self.next_state[state, action]
        self.states.update(zip(zip(batch_indices, nodes, strict=True), next_state, strict=True))
        reward, discount = self.reward[state, action], self.discount[state, action]
        return RecurrentFnOutput(self.logits[next_state], self.value[next_state], reward, discount)


def make_random_model(seed, batch_size=6, num_states=12, num_actions=5):
    rng, shape = np.random.default_rng(seed), (num_states, num_actions)
    logits = np.where(rng.random(shape) < 0.3, -np.inf, rng.normal(size=shape))
    logits[:, 2] = 0
    discount = 0.9 * (rng.random(shape) > 0.2)
    next_state, reward = rng.integers(num_states, size=shape), rng.normal(size=shape)
    return TabularModel(next_state, reward, discount, logits, rng.normal(size=num_states), batch_size)


def make_uniform_prior_model(next_state, reward, discount, is_legal=None, batch_size=1):
    logits = np.zeros(np.shape(next_state)) if is_legal is None else np.where(is_legal, 0.0, -np.inf)
    tables = np.array(next_state), np.array(reward, float), np.array(discount, float)
    return TabularModel(*tables, logits, np.zeros(len(next_state)), batch_size)


@dataclass
class ReferenceNode:
    model: TabularModel
    state: int
    returns: list = field(default_factory=list)
    children: dict = field(default_factory=dict)

    def get_legal_actions(self):
        return np.flatnonzero(np.isfinite(self.model.logits[self.state])).tolist()

    def get_visit_count(self, action):
        return len(self.children[action].returns) if action in self.children else 0

    def compute_return(self, action, next_value):
        return self.model.reward[self.state, action] + self.model.discount[self.state, action] * next_value

    def compute_q_value(self, action):
        if action in self.children:
            return self.compute_return(action, np.mean(self.children[action].returns))
        priors = np.exp(self.model.logits[self.state, list(self.children)])
        visited_q_values = [self.compute_q_value(visited_action) for visited_action in self.children]
        mean_q_value = np.average(visited_q_values, weights=priors) if self.children else 0
        total_visits = sum(map(self.get_visit_count, self.children))
        return (self.model.value[self.state] + total_visits * mean_q_value) / (total_visits + 1)

    def compute_improved_logits(self):
        q_values = {action: self.compute_q_value(action) for action in self.get_legal_actions()}
        min_q, q_range = min(q_values.values()), max(q_values.values()) - min(q_values.values())
        scale = (50 + max(map(self.get_visit_count, q_values))) * 0.1 / q_range if q_range > 1e-6 else 0
        logits = self.model.logits[self.state]
        return {action: logits[action] + scale * (q_value - min_q) for action, q_value in q_values.items()}

    def simulate(self, select_action, observed_q_values, action=None):
        if not self.returns:
            self.returns.append(self.model.value[self.state])
        else:
            action = select_action(self) if action is None else action
            child = self.children.setdefault(
                action, ReferenceNode(self.model, self.model.next_state[self.state, action])
            )
            self.returns.append(self.compute_return(action, child.simulate(select_action, observed_q_values)))
            observed_q_values.append(self.compute_q_value(action))
        return self.returns[-1]


def run_reference_gumbel(root, num_simulations):
    def select_action(node):
        weights = {action: math.exp(logit) for action, logit in node.compute_improved_logits().items()}
        scores = {
            action: weight / sum(weights.values()) - node.get_visit_count(action) / len(node.returns)
            for action, weight in weights.items()
        }
        return max(scores, key=scores.get)

    actions = root.get_legal_actions()
    for num_considered in get_sequential_halving_schedule(len(actions), num_simulations):
        actions = sorted(actions, key=root.compute_improved_logits().get, reverse=True)[:num_considered]
        for action in actions:
            root.simulate(select_action, [], action)


def run_reference_puct(root, num_simulations):
    observed_q_values = list(root.returns)

    def select_action(node):
        total_visits, min_q = len(node.returns), min(observed_q_values)
        q_range = max(max(observed_q_values) - min_q, 1e-6)
        weight = math.sqrt(total_visits) * (1.25 + math.log((total_visits + 19_653) / 19_652))

        def compute_score(action):
            prior = math.exp(node.model.logits[node.state, action])
            bonus = weight * prior / (node.get_visit_count(action) + 1)
            return (node.compute_q_value(action) - min_q) / q_range + bonus

        return max(node.get_legal_actions(), key=compute_score)

    for _ in range(num_simulations):
        root.simulate(select_action, observed_q_values)


@pytest.mark.parametrize("num_simulations", [3, 25])
@pytest.mark.parametrize(
    ("run_search", "run_reference"), [(run_gumbel, run_reference_gumbel), (run_puct, run_reference_puct)]
)
def test_search_matches_reference_implementation(run_search, run_reference, num_simulations):
    for seed in range(5):
        model = make_random_model(seed)
        output = run_search(model, num_simulations)
        for index in range(6):
            root = ReferenceNode(model, index, [model.value[index]])
            run_reference(root, num_simulations)
            assert output.visit_counts[index].tolist() == list(map(root.get_visit_count, range(5)))
            assert output.q_values[index] == pytest.approx(list(map(root.compute_q_value, range(5))))


@parametrize_search
def test_search_finds_delayed_reward_with_zero_value_estimates(run_search):
    # Action 0 gives reward 0.2 and terminates. Taking action 1 three times gives reward 1.
    model = make_uniform_prior_model(
        [[3, 1], [3, 2], [3, 3], [3, 3]], [[0.2, 0], [0, 0], [0, 1], [0, 0]], [[0, 1], [0, 1], [0, 0], [0, 0]]
    )
    assert run_search(model, 1000).action_index.tolist() == [1]


@parametrize_search
def test_search_with_negative_discounts_finds_the_minimax_move(run_search):
    # Take 1 or 2 of `state` stones. The last stone wins, so the winning move leaves a multiple of 3.
    remaining = np.arange(6)[:, None] - [1, 2]
    is_legal = (remaining >= 0) | [True, False]
    model = make_uniform_prior_model(
        remaining.clip(0), remaining == 0, -1.0 * (remaining > 0), is_legal, batch_size=6
    )
    assert run_search(model, 200).action_index[[1, 2, 4, 5]].tolist() == [0, 1, 0, 1]


@parametrize_search
@pytest.mark.parametrize("num_simulations", [16, 200])
def test_search_q_values_exclude_rewards_after_termination(run_search, num_simulations):
    model = make_uniform_prior_model(
        [[0, 1], [2, 2], [0, 0]], [[1, 0.5], [0.5, 0.5], [0.5, 0.5]], [[0, 1], [1, 1], [0, 0]]
    )
    model.value[:] = [1.5, 1, 0.5]
    output = run_search(model, num_simulations)
    assert (output.action_index.tolist(), output.q_values.tolist()) == ([1], [[1, 1.5]])


@parametrize_search
@pytest.mark.parametrize("num_simulations", [1, 2, 9])
def test_search_with_equal_values_and_few_simulations_returns_legal_policy(run_search, num_simulations):
    is_legal = np.array([[0, 0, 0, 1, 0, 0], [1, 1, 1, 0, 1, 1]], bool)
    model = make_uniform_prior_model(
        np.ones((2, 6), int), np.zeros((2, 6)), np.ones((2, 6)), is_legal, batch_size=2
    )
    output = run_search(model, num_simulations, np.random.default_rng(0))
    assert is_legal[[0, 1], output.action_index].all()
    assert output.action_weights.sum(1) == pytest.approx(1)
    assert not output.action_weights[~is_legal].any()
    assert output.value.tolist() == [0, 0]


@parametrize_search
def test_search_exploration_is_determined_by_seed(run_search):
    def select_actions(seed):
        model = make_uniform_prior_model(
            np.zeros((30, 4), int), np.zeros((30, 4)), np.ones((30, 4)), batch_size=30
        )
        return run_search(model, 8, np.random.default_rng(seed)).action_index.tolist()

    assert select_actions(0) == select_actions(0) != select_actions(1)


@pytest.mark.parametrize(("gain", "q_floor", "expected"), [(0.01, 0.0, 1), (0.01, 2.0, 0), (1.0, 2.0, 1)])
def test_q_floor_keeps_the_prior_action_unless_the_gain_is_large(gain, q_floor, expected):
    tables = np.zeros((1, 2), int), np.array([[0, gain]]), np.zeros((1, 2))
    model = TabularModel(*tables, np.array([[1.0, 0.0]]), np.zeros(1), batch_size=1)
    assert gumbel_search(model.roots, model.expand_leaves, 2, None, q_floor).action_index == [expected]


def test_sequential_halving_uses_all_simulations_with_one_model_call_per_round():
    assert get_sequential_halving_schedule(4, 25) == (4, 4, 4, 2, 2, 2, 2, 2, 2, 1)
    assert all(
        sum(get_sequential_halving_schedule(num_candidates, num_simulations)) == num_simulations
        for num_candidates in range(2, 20)
        for num_simulations in range(1, 70)
    )
    model = make_uniform_prior_model(np.zeros((1, 4), int), np.zeros((1, 4)), np.ones((1, 4)))
    assert (run_gumbel(model, 25).visit_counts.sum(), model.call_count) == (25, 10)
