"""From logs to a served agent, on inventory control: python examples/inventory_workflow.py

1. A planner's ordering rule, with occasional manual overrides, leaves logs.
2. An agent learns from those logs alone.
3. The mean demand rises from 5 to 7, and the agent is fine-tuned.
4. It recommends orders for many stores at once, while the planner still overrides some of them.
"""

import argparse
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import numpy as np
from inventory import EPISODE_LENGTH, MAX_ORDER, CappedBaseStock

import latentzero

ENV_ID = "inventory:Inventory-v0"
NEW_DEMAND = {"mean_demand": 7}
OVERRIDE_PROBABILITY = 0.2


def collect_logs(steps: int) -> list[latentzero.Episode]:
    rule, rng = CappedBaseStock(level=34, cap=MAX_ORDER), np.random.default_rng(0)

    def place_order(state: np.ndarray) -> int:
        return rng.integers(11) if rng.random() < OVERRIDE_PROBABILITY else rule(state)

    return latentzero.collect_episodes(place_order, ENV_ID, steps=steps)


def serve_stores(agent: latentzero.Agent, store_count: int) -> float:
    """Return the mean return of one episode in each store. The first store's orders are always overridden."""
    stores = gym.make_vec(ENV_ID, store_count, **NEW_DEMAND)
    observations, _ = stores.reset(seed=0)
    state, executed_orders, returns = None, None, np.zeros(store_count)
    for _ in range(EPISODE_LENGTH):
        # The agent's context must hold the orders that were placed, not the ones that it recommended.
        executed_orders, state = agent.predict(observations, state, previous_action=executed_orders)
        executed_orders[0] = NEW_DEMAND["mean_demand"]
        observations, rewards, *_ = stores.step(executed_orders)
        returns += rewards
    stores.close()
    return float(returns.mean())


def run_workflow(
    output_directory: Path, logged_steps: int = 20_000, tuning_steps: int = 10_000, **settings
) -> dict[str, float]:
    """Return the mean return after each stage. `settings` apply to both runs, except `offline`."""
    offline_settings = settings.pop("offline", {})
    settings = {"policy": "unizero_ppo"} | settings
    logs = collect_logs(logged_steps)
    offline_run = latentzero.train(
        ENV_ID,
        dataset=logs,
        max_env_step=0,
        out=output_directory / "offline",
        offline=offline_settings,
        **settings,
    )
    tuned_run = latentzero.train(
        ENV_ID,
        env_kwargs=NEW_DEMAND,
        init_from=offline_run,
        max_env_step=tuning_steps,
        out=output_directory / "tuned",
        **settings,
    )
    return {
        "logs, demand 5": fmean(episode["rewards"].sum() for episode in logs),
        "offline agent, demand 5": fmean(offline_run.evaluations[-1]["returns"]),
        "offline agent, demand 7": fmean(tuned_run.evaluations[0]["returns"]),
        "fine-tuned agent, demand 7": fmean(tuned_run.evaluations[-1]["returns"]),
        "served to 100 stores, demand 7": serve_stores(latentzero.load(tuned_run), store_count=100),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("runs/inventory-workflow"))
    for stage, mean_return in run_workflow(parser.parse_args().out).items():
        print(f"{stage}: {mean_return:.0f}")
