"""Opening the envs of a run or an evaluation, also if only one instance may be open at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np

from latentzero.config.schema import Config
from latentzero.core.errors import SettingError
from latentzero.core.specs import EnvSpecs
from latentzero.envs.factory import EnvFactory
from latentzero.envs.profiling import EnvProfile, describe_interference, profile_env
from latentzero.envs.shared_rngs import SharedRngs
from latentzero.envs.timestep import BatchedEnv, TimeStep


@contextmanager
def open_training_envs(
    factory: EnvFactory,
    profile: EnvProfile,
    config: Config,
    num_eval_envs: int,
    num_threads: int,
    eval_factory: EnvFactory | None = None,
) -> Iterator[tuple[BatchedEnv, BatchedEnv]]:
    """Yield the training envs and the evaluation envs, which are `eval_factory`'s if it is given."""
    open_train = partial(factory.make_train_envs, config.n_envs, config.workers, num_threads)
    if profile.instance_conflict and config.n_envs == 1:
        with closing(_InstanceSlot()) as slot:
            open_eval = partial(eval_factory.make_eval_envs, 1, num_threads) if eval_factory else open_train
            eval_size = (eval_factory or factory).vector_size or 1
            train_envs = SharedEnvs(slot, open_train, factory.specs, 1)
            slot.acquire(train_envs)
            yield train_envs, SharedEnvs(slot, open_eval, (eval_factory or factory).specs, eval_size)
        return
    if profile.instance_conflict and not _is_isolated_by_workers(factory, profile, config):
        remedy = "a single env and n_envs=1" if factory.vector_size else "n_envs=1"
        alternative = "use an AsyncVectorEnv" if factory.vector_size else "set workers equal to n_envs"
        raise SettingError(
            f"n_envs: expected 1, got {config.n_envs}, because {profile.instance_conflict}. "
            f"Train with {remedy}. If each process has its own simulator, {alternative}."
        )
    with ExitStack() as stack:
        if eval_factory:  # It is probed while no other instance is open.
            eval_envs = open_eval_envs(eval_factory, config.n_envs, num_eval_envs, num_threads)
        else:
            eval_envs = factory.make_eval_envs(1 if profile.instance_conflict else num_eval_envs, num_threads)
        stack.callback(eval_envs.close)
        yield stack.enter_context(closing(open_train())), eval_envs


def _is_isolated_by_workers(factory: EnvFactory, profile: EnvProfile, config: Config) -> bool:
    behavior = profile.fingerprint["behavior"]
    return config.workers == config.n_envs and not describe_interference(
        factory, behavior, SharedRngs([]), num_workers=2
    )


def open_eval_envs(factory: EnvFactory, num_train_envs: int, num_envs: int, num_threads: int) -> BatchedEnv:
    """Make `num_envs` envs, or one if its instances cannot coexist."""
    conflict = num_envs > 1 and profile_env(factory, num_train_envs).instance_conflict
    if conflict and (factory.vector_size or 1) > 1:
        raise SettingError(f"env: expected a single env, got a vector env in which {conflict}")
    return factory.make_eval_envs(1 if conflict else num_envs, num_threads)


class _InstanceSlot:
    """Holds the one open instance. It is reopened only for a user that needs another env."""

    def __init__(self) -> None:
        self.user: SharedEnvs | None = None
        self.envs: BatchedEnv | None = None

    def acquire(self, user: SharedEnvs) -> BatchedEnv:
        if self.user and self.user.open_envs is not user.open_envs:
            self.close()
        self.user, self.envs = user, self.envs or user.open_envs()
        return self.envs

    def close(self) -> None:
        envs, self.envs = self.envs, None
        if envs:
            envs.close()


class SharedEnvs:
    """A `BatchedEnv` that takes turns with another on one instance. `reset` takes the instance."""

    def __init__(
        self, slot: _InstanceSlot, open_envs: Callable[[], BatchedEnv], specs: EnvSpecs, num_envs: int
    ) -> None:
        self.slot, self.open_envs, self.specs, self.num_envs = slot, open_envs, specs, num_envs

    @property
    def is_deterministic(self) -> bool:
        return self.slot.acquire(self).is_deterministic

    @property
    def is_interrupted(self) -> bool:
        return self.slot.user is not self

    def reset(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        return self.slot.acquire(self).reset(env_indices, seeds)

    def step(self, env_indices: Sequence[int], actions: np.ndarray) -> list[TimeStep]:
        assert not self.is_interrupted
        return self.slot.acquire(self).step(env_indices, actions)

    def reset_done(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        return self.slot.acquire(self).reset_done(env_indices, seeds)

    def close(self) -> None:
        self.slot.close()
