"""Gymnasium envs distributed over worker processes. Results equal those of `SyncEnvs`."""

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle
import numpy as np

from latentzero.core.errors import EnvError, SettingError
from latentzero.core.specs import EnvSpecs
from latentzero.envs.sync import SyncEnvs
from latentzero.envs.timestep import TimeStep
from latentzero.envs.worker_lifetime import detach_worker, make_worker_killer

SHUTDOWN_TIMEOUT_SECONDS = 2  # time for a worker to close its envs


def _run_worker(connection: Connection, pickled_env_fn: bytes, specs: EnvSpecs, env_ids: range) -> None:
    detach_worker()
    with contextlib.suppress(ConnectionError):
        try:
            env_fn = cloudpickle.loads(pickled_env_fn)
            with contextlib.closing(SyncEnvs([env_fn() for _ in env_ids], specs, env_ids)) as envs:
                while True:
                    method_name, env_indices, values = connection.recv()
                    connection.send(getattr(envs, method_name)(env_indices, values))
        except Exception as error:
            worker_traceback = "".join(traceback.format_exception(error))
            connection.send(EnvError(f"{error}\n\nIn the worker:\n{worker_traceback}"))


class SubprocessEnvs:
    """A `BatchedEnv` in which env `i` runs in worker `i % num_workers`."""

    is_deterministic = True
    is_interrupted = False

    def __init__(self, env_fn: Callable[[], Any], specs: EnvSpecs, num_envs: int, num_workers: int) -> None:
        self.specs, self.num_envs, self.num_workers = specs, num_envs, num_workers
        self.step_count = 0
        self.connections: list[Connection] = []
        self.processes: list[BaseProcess] = []
        self.kill_workers = make_worker_killer(self, self.processes)
        try:
            pickled_env_fn = cloudpickle.dumps(env_fn)
        except Exception as error:
            raise SettingError(f"workers: the env factory function cannot be pickled: {error}") from None
        context = multiprocessing.get_context("spawn")  # Forking a multithreaded process can deadlock.
        for worker_index in range(num_workers):
            parent_connection, child_connection = context.Pipe()
            args = (child_connection, pickled_env_fn, specs, range(worker_index, num_envs, num_workers))
            process = context.Process(target=_run_worker, args=args)  # A daemon could not start processes.
            process.start()
            child_connection.close()
            self.connections.append(parent_connection)
            self.processes.append(process)

    def reset(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        return self._dispatch("reset", env_indices, seeds)

    reset_done = reset

    def step(self, env_indices: Sequence[int], actions: np.ndarray) -> list[TimeStep]:
        self.step_count += 1
        return self._dispatch("step", env_indices, actions)

    def _dispatch(self, method_name: str, env_indices: Sequence[int], values: Any) -> list[TimeStep]:
        """Call `method_name` in the workers concurrently. `values` has one seed or action per env index."""
        indices_by_worker: dict[int, list[int]] = {}  # worker index -> indices into `env_indices`
        for index, env_index in enumerate(env_indices):
            indices_by_worker.setdefault(env_index % self.num_workers, []).append(index)
        for worker_index, indices in indices_by_worker.items():
            local_env_indices = [env_indices[index] // self.num_workers for index in indices]
            local_values = [values[index] for index in indices]
            with contextlib.suppress(ConnectionError):  # `_receive_result` reports a failed worker.
                self.connections[worker_index].send((method_name, local_env_indices, local_values))
        timesteps: dict[int, TimeStep] = {}
        for worker_index, indices in indices_by_worker.items():
            timesteps.update(zip(indices, self._receive_result(worker_index), strict=True))
        return [timesteps[index] for index in range(len(env_indices))]

    def _receive_result(self, worker_index: int) -> list[TimeStep]:
        try:
            result = self.connections[worker_index].recv()
        except EOFError, ConnectionError:
            process = self.processes[worker_index]
            process.join(1)
            env_ids = list(range(worker_index, self.num_envs, self.num_workers))
            message = (
                f"the worker of envs {env_ids} exited at step {self.step_count} "
                f"with status {process.exitcode}"
            )
            if not self.step_count:
                message += '. A script that uses workers requires `if __name__ == "__main__":`.'
            raise EnvError(message) from None
        if isinstance(result, EnvError):
            raise result
        return result

    def close(self) -> None:
        for connection in self.connections:
            connection.close()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        self.kill_workers()
