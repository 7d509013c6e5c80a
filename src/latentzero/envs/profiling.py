"""What short probes reveal about an env: its fingerprint, and whether its instances can coexist."""

import threading
import time
from collections.abc import Collection
from contextlib import closing
from functools import partial
from typing import NamedTuple

from latentzero.core.errors import LatentZeroError
from latentzero.envs.definition import (
    Definition,
    describe_definition,
    has_seed_argument,
    record_constructor_calls,
)
from latentzero.envs.factory import EnvFactory
from latentzero.envs.fingerprint import Fingerprint, Trace, describe_trace_difference, select_stable_columns
from latentzero.envs.normalization_check import check_standardization, check_wrapper_statistics
from latentzero.envs.probe import Recorder, iter_interleaved_timesteps, iter_timesteps, make_trace, run_probe
from latentzero.envs.shared_rngs import SharedRngs, seed_global_rngs
from latentzero.envs.timestep import TimeStep

ROW_COUNT = 128
SHORT_ROW_COUNT = 8  # for an env that may be hardware
INSTANCE_COUNT = 3  # With two, a random outcome would too often be equal by chance.
OPEN_TIMEOUT_SECONDS = 5  # added to a multiple of the time that the first instance took to open


class EnvProfile(NamedTuple):
    fingerprint: Fingerprint
    instance_conflict: str | None  # why only one instance may be open, if that is so

    @property
    def is_repeatable(self) -> bool:
        return self.fingerprint["is_repeatable"]


class _InstanceReport(NamedTuple):
    trace: Trace
    definition: Definition
    shared_rngs: SharedRngs
    is_repeatable: bool = False
    seed_dependent_columns: Collection[str] = ()  # those that follow a seed given to a constructor


def profile_env(factory: EnvFactory, num_envs: int) -> EnvProfile:
    """Probe the env, of which no instance may be open. Raise SettingError if it normalizes its outputs.

    With `num_envs` 1, an env that does not repeat may be hardware. It gets a few steps, and is never opened
    twice.
    """
    if factory.ale_kwargs:
        fingerprint = Fingerprint(
            behavior={}, is_repeatable=False, arguments=factory.ale_kwargs, constants={}, code={}
        )
        return EnvProfile(fingerprint, None)
    if num_envs == 1:
        reports = _probe_instances(factory, 2, SHORT_ROW_COUNT)
        if describe_trace_difference(reports[0].trace, reports[1].trace):
            # So few steps may agree by chance, so even their stable columns are no evidence.
            return EnvProfile(_make_fingerprint(reports, {}), "it does not repeat for a seed")
    conflict = _describe_exclusivity(factory) if (factory.vector_size or 1) == 1 else None
    reports = _probe_instances(factory, INSTANCE_COUNT, 2 * SHORT_ROW_COUNT if conflict else ROW_COUNT)
    behavior = select_stable_columns([report.trace for report in reports])
    conflict = conflict or _describe_shared_state(factory, behavior, reports[0].shared_rngs)
    return EnvProfile(_make_fingerprint(reports, behavior), conflict)


def _make_fingerprint(reports: list[_InstanceReport], behavior: Trace) -> Fingerprint:
    arguments, constants, code = (
        {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
        for first, *others in zip(*(report.definition for report in reports), strict=True)
    )
    behavior = {name: behavior[name] for name in behavior if name not in reports[0].seed_dependent_columns}
    is_repeatable = reports[0].is_repeatable and behavior.keys() == reports[0].trace.keys()
    return Fingerprint(
        behavior=behavior, is_repeatable=is_repeatable, arguments=arguments, constants=constants, code=code
    )


def _probe_instances(factory: EnvFactory, instance_count: int, row_count: int) -> list[_InstanceReport]:
    return [
        run_probe(partial(_probe_instance, factory, should_repeat=not index), row_count)
        for index in range(instance_count)
    ]


def _probe_instance(factory: EnvFactory, recorder: Recorder, should_repeat: bool) -> _InstanceReport:
    """Record a new instance's trace. If `should_repeat`, check what the instance keeps between episodes."""
    # The global generators are not seeded here: what a constructor draws from them differs between runs too.
    env, arguments_by_class = record_constructor_calls(factory.make)
    definition, shared_rngs = describe_definition(env, arguments_by_class), SharedRngs(arguments_by_class)
    with closing(factory.adapt([env])) as envs, seed_global_rngs(0):
        initial_rng_state = shared_rngs.serialize_state()
        timesteps = recorder.record(iter_timesteps(envs))
        uses_shared_rngs = shared_rngs.serialize_state() != initial_rng_state
        report = _InstanceReport(make_trace(timesteps), definition, shared_rngs)
        if not should_repeat:
            return report

        def repeat_probe() -> list[TimeStep]:
            with seed_global_rngs(0):
                return recorder.record(iter_timesteps(envs))

        second_timesteps = repeat_probe()
        stable_columns = select_stable_columns([report.trace, make_trace(second_timesteps)])
        varying_columns = report.trace.keys() - stable_columns.keys()
        may_be_hardware = recorder.row_count < ROW_COUNT
        if varying_columns and not may_be_hardware:
            check_standardization(env, [timesteps, second_timesteps, repeat_probe()])
        if varying_columns and not recorder.error:
            check_wrapper_statistics(env, envs, may_be_hardware)
        is_repeatable = envs.is_deterministic and not (varying_columns or uses_shared_rngs)
    # In `lambda: Env(seed=run_seed)`, a generator that `reset` leaves alone follows the run's seed.
    seed_dependent_columns = varying_columns if has_seed_argument(arguments_by_class) else ()
    return report._replace(is_repeatable=is_repeatable, seed_dependent_columns=seed_dependent_columns)


def _describe_exclusivity(factory: EnvFactory) -> str | None:
    """Open two instances. If the second waits for the first, a timer closes the first."""
    start_time = time.monotonic()
    first_env, is_timed_out = factory.make(), threading.Event()

    def close_after_timeout() -> None:
        is_timed_out.set()
        first_env.close()

    timer = threading.Timer(OPEN_TIMEOUT_SECONDS + 5 * (time.monotonic() - start_time), close_after_timeout)
    try:
        with closing(factory.adapt([first_env])) as first_envs:
            first_envs.reset([0], [0])  # Some envs connect in `reset`.
            timer.start()
            with closing(factory.adapt([factory.make()])) as second_envs:
                second_envs.reset([0], [0])
                timer.cancel()
    except LatentZeroError as error:
        if not timer.ident:  # The first instance failed.
            raise
        return f"a second instance cannot be opened ({error})"
    finally:
        timer.cancel()
    return "a second instance waits until the first is closed" if is_timed_out.is_set() else None


def _describe_shared_state(factory: EnvFactory, behavior: Trace, shared_rngs: SharedRngs) -> str | None:
    if factory.vector_size:
        if factory.sub_env_fn is None:
            return None
        return profile_env(EnvFactory(factory.sub_env_fn, {}), factory.vector_size).instance_conflict
    return describe_interference(factory, behavior, shared_rngs, num_workers=0)


def describe_interference(
    factory: EnvFactory, behavior: Trace, shared_rngs: SharedRngs, num_workers: int
) -> str | None:
    """Check that an instance keeps its `behavior` while another instance moves between its steps."""

    def record_trace(recorder: Recorder, is_interleaved: bool = True) -> Trace:
        with closing(factory.make_train_envs(2, num_workers, 1)) as envs, seed_global_rngs(0):
            timesteps = (
                iter_interleaved_timesteps(envs, shared_rngs) if is_interleaved else iter_timesteps(envs)
            )
            return make_trace(recorder.record(timesteps))

    traces = []
    for _ in range(INSTANCE_COUNT):  # A difference that does not repeat is the env's randomness.
        traces.append(run_probe(record_trace, ROW_COUNT))
        if not describe_trace_difference(behavior, select_stable_columns(traces)):
            return None
    # A column that now differs in a lone instance too has drifted, as under a curriculum that all share.
    control = run_probe(partial(record_trace, is_interleaved=False), ROW_COUNT)
    difference = describe_trace_difference(
        select_stable_columns([behavior, control]), select_stable_columns(traces)
    )
    return difference and (
        f"its instances share state, such as one global simulator (beside a second instance, {difference})"
    )
