"""Lost-sales inventory control (Zipkin, "Old and New Methods for Lost-Sales Inventory Systems", 2008).

    latentzero train examples.inventory:Inventory-v0 --policy unizero_ppo --env-kwargs '{"penalty": 39}'
    python examples/inventory.py    # tunes the baseline, a capped base-stock policy

In each period the agent places an order, which arrives `lead_time` periods later. A Poisson demand is then
served from stock. Each unit of unmet demand is lost and costs `penalty`, and each unit left over costs
`holding_cost`.
"""

from itertools import product
from typing import NamedTuple

import gymnasium as gym
import numpy as np

EPISODE_LENGTH = 100
MAX_ORDER = 15


class Inventory(gym.Env):
    """The observation is the stock on hand, followed by the outstanding orders in order of arrival."""

    def __init__(
        self, penalty: float = 9, holding_cost: float = 1, mean_demand: float = 5, lead_time: int = 4
    ) -> None:
        self.penalty, self.holding_cost, self.mean_demand = penalty, holding_cost, mean_demand
        self.initial_state = np.full(lead_time, round(mean_demand), np.float32)
        self.initial_state[0] *= 2
        self.observation_space = gym.spaces.Box(0, np.inf, (lead_time,), np.float32)
        self.action_space = gym.spaces.Discrete(MAX_ORDER + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.initial_state
        return self.state.copy(), {}

    def step(self, action):
        demand = self.np_random.poisson(self.mean_demand)
        self.state, cost = self.simulate_period(self.state, np.asarray(action), demand)
        return self.state.copy(), -float(cost), False, False, {}

    def simulate_period(self, state: np.ndarray, order: np.ndarray, demand) -> tuple[np.ndarray, np.ndarray]:
        """Return the next state and the cost. The arguments may have leading batch dimensions."""
        surplus = state[..., 0] - demand
        stock, lost_sales = np.maximum(surplus, 0), np.maximum(-surplus, 0)
        next_state = np.concatenate([state[..., 1:], order[..., None]], axis=-1, dtype=np.float32)
        next_state[..., 0] += stock
        return next_state, self.holding_cost * stock + self.penalty * lost_sales


class CappedBaseStock(NamedTuple):
    """Orders enough to raise the stock plus the outstanding orders to `level`, but at most `cap` units."""

    level: int
    cap: int

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        return np.clip(self.level - observation.sum(-1), 0, self.cap).astype(int)


def estimate_return(env: Inventory, policy: CappedBaseStock, num_episodes: int = 1000) -> float:
    """Return the mean return. Every call simulates the same demands, so that policies are comparable."""
    demands = np.random.default_rng(0).poisson(env.mean_demand, (EPISODE_LENGTH, num_episodes))
    state, total_cost = np.tile(env.initial_state, (num_episodes, 1)), 0.0
    for demand in demands:
        state, cost = env.simulate_period(state, policy(state), demand)
        total_cost += cost.mean()
    return -float(total_cost)


def tune_capped_base_stock(env: Inventory) -> CappedBaseStock:
    """Return the best policy of a grid, whose levels surround the mean demand of lead_time + 1 periods."""
    covered_demand = env.mean_demand * (len(env.initial_state) + 1)
    levels = range(int(0.8 * covered_demand), int(1.6 * covered_demand) + 1)
    caps = range(int(0.8 * env.mean_demand), MAX_ORDER + 1)
    policies = [CappedBaseStock(level, cap) for level, cap in product(levels, caps)]
    return max(policies, key=lambda policy: estimate_return(env, policy))


gym.register("Inventory-v0", Inventory, max_episode_steps=EPISODE_LENGTH)

if __name__ == "__main__":
    for env in (Inventory(penalty=9), Inventory(penalty=39)):
        policy = tune_capped_base_stock(env)
        print(f"penalty {env.penalty}: {policy}, mean return {estimate_return(env, policy):.0f}")
