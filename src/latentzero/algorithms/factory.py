"""Choosing the algorithm that the `policy` setting names."""

from torch import Generator

from latentzero.algorithms.base import Algorithm
from latentzero.algorithms.imagination_update import ImaginationUpdater
from latentzero.algorithms.optimizer import Optimizer
from latentzero.algorithms.ppo_update import PPOUpdater
from latentzero.algorithms.unizero_ppo import UniZeroPPO
from latentzero.config.schema import Config
from latentzero.core.graphs import GraphWrapper
from latentzero.model.world_model import WorldModel


def make_algorithm(
    model: WorldModel, config: Config, generator: Generator, wrap_graph: GraphWrapper
) -> Algorithm:
    optimizer = Optimizer(
        model.actor_critic_parameters(), config.learning_rate, precondition=config.precondition
    )
    ppo_updater = PPOUpdater(model, optimizer, config.ppo, config.imagination.pathwise_weight, generator)
    imagination_updater = ImaginationUpdater(ppo_updater, config.imagination, config.gamma, wrap_graph)
    if config.policy == "unizero_ppo":
        return UniZeroPPO(imagination_updater, wrap_graph)
    from latentzero.algorithms.unizero import UniZero  # Imported here so that a PPO run never loads Numba.

    collect_with_search = not config.collect_with_pure_policy
    return UniZero(
        model, optimizer, config.search, imagination_updater, collect_with_search, generator, wrap_graph
    )
