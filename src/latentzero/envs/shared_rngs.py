"""The random generators that all instances of an env share.

Sharing one changes which random numbers an instance draws, but not their distribution, so it is harmless.
"""

import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces


@contextmanager
def seed_global_rngs(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, which many envs use, and then restore them."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


class SharedRngs:
    """The global generators, and the generators and spaces in the classes and modules of an env's layers."""

    def __init__(self, env_classes: Iterable[type]) -> None:
        classes = dict.fromkeys(base for env_class in env_classes for base in env_class.__mro__)
        self.namespaces: list[Mapping[str, Any]] = [vars(one) for one in classes]
        self.namespaces += [getattr(vars(one).get("reset"), "__globals__", {}) for one in classes]

    def serialize_state(self) -> bytes:
        """Return a value that changes when any generator is used."""
        global_states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        return pickle.dumps((global_states, self._get_states()))

    @contextmanager
    def preserve_state(self, seed: int) -> Iterator[None]:
        """Undo the block's use of the generators. In the block, the global ones have `seed`."""
        states = self._get_states()
        with seed_global_rngs(seed):
            yield
        for path, rng in self._iter_rngs():  # Seeding may have replaced a generator with a new one.
            if path in states:
                rng.__setstate__(states[path])

    def _get_states(self) -> dict[str, Any]:
        return {path: rng.__getstate__() for path, rng in self._iter_rngs()}

    def _iter_rngs(self) -> Iterator[tuple[str, Any]]:
        for index, namespace in enumerate(self.namespaces):
            for name, value in list(namespace.items()):
                yield from _find_rngs(f"{index}.{name}", value)


def _find_rngs(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in (random.Random, np.random.RandomState):
        yield path, value
    elif type(value) is np.random.Generator:
        yield path, value.bit_generator
    elif isinstance(value, (spaces.Dict, spaces.Tuple)):
        for key, space in value.items() if isinstance(value, spaces.Dict) else enumerate(value):
            yield from _find_rngs(f"{path}.{key}", space)
    elif isinstance(value, spaces.Space):
        yield from _find_rngs(path, value.np_random)
