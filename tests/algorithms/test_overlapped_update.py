"""The world model update runs beside `update_from_model`, and no result depends on the threads."""

import threading

import pytest
import torch
from helpers.bouncing_ball_env import make_landmark_loop
from helpers.envs import RandomWalkEnv
from helpers.loops import make_tiny_loop, perturb_weights
from helpers.runs import drop_timing_metrics

LOOP_FACTORIES = {
    "prioritized": lambda policy, **overrides: make_tiny_loop(
        RandomWalkEnv, policy, **{"replay.priority_exponent": 1}, **overrides
    ),
    "landmarks": make_landmark_loop,
}


def force_call_order(first, second):
    """Block each call of `second` until a call of `first` has returned. Each is (object, method name)."""
    semaphore, first_method, second_method = threading.Semaphore(0), getattr(*first), getattr(*second)

    def run_first(*args):
        result = first_method(*args)
        semaphore.release()
        return result

    def run_second(*args):
        assert semaphore.acquire(timeout=60)
        return second_method(*args)

    setattr(*first, run_first)
    setattr(*second, run_second)


@pytest.mark.parametrize("create_loop", LOOP_FACTORIES.values(), ids=LOOP_FACTORIES)
def test_result_is_independent_of_thread_count_and_order(create_loop, policy):
    results = []
    for threads, direction in [(1, 1), (2, 1), (2, -1)]:
        loop = create_loop(policy, threads=threads)
        loop.run_iteration()  # No update runs before the detector's first fit.
        methods = [(loop.learner.model_updater, "update"), (loop.learner.algorithm, "update_from_model")]
        force_call_order(*methods[::direction])
        records = drop_timing_metrics([loop.run_iteration() for _ in range(6)])
        results.append((records, loop.learner.model.state_dict()))
    for records, weights in results[1:]:
        assert records == results[0][0]
        torch.testing.assert_close(weights, results[0][1], rtol=0, atol=0)


def test_changes_of_both_updates_are_added():
    learner = (loop := make_tiny_loop(RandomWalkEnv)).learner
    loop.run_iteration()
    perturb_weights(learner.model)
    initial_bias = learner.model.critic.output_bias.detach().clone()

    def update_policy():
        learner.model.critic.output_bias.data += 1
        return {}

    learner.overlapped_updater.update(2, update_policy)
    updated_copy = learner.model_updater.model
    assert not torch.equal(updated_copy.critic.output_bias, initial_bias)
    expected_bias = (initial_bias + updated_copy.critic.output_bias) / 2 + 1
    torch.testing.assert_close(learner.model.critic.output_bias, expected_bias)
    torch.testing.assert_close(learner.model.dynamics.state_dict(), updated_copy.dynamics.state_dict())


def test_exception_in_second_thread_propagates():
    loop = make_tiny_loop(RandomWalkEnv, threads=2)
    loop.learner.model_updater.update = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        loop.run_iteration()
