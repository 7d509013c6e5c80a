"""The training time per env step with a full replay buffer of a small and a large capacity, on one thread."""

import numpy as np
from csv_output import make_parser, write_rows
from profile_phases import PONG_ENV_ID, make_warmed_up_loop, measure_phase_seconds

from latentzero.data.replay_buffer import ReplayBuffer

# The timed steps lie between the landmark detector's fits at steps 2,000 and 4,000.
NUM_WARMUP_STEPS, NUM_TIMED_STEPS = 2_100, 1_500
CAPACITIES = (10_000, 1_000_000)


def fill_replay(replay: ReplayBuffer) -> None:
    """Fill `replay` with copies of its stored steps, so that reads miss the CPU caches as in a long run."""
    positions = np.arange(replay.capacity_per_env)
    for env_index, write_count in enumerate(replay.write_counts):
        source_indices = replay.to_flat_indices(np.array(env_index), positions % write_count)
        target_indices = replay.to_flat_indices(np.array(env_index), positions)
        replay.write_rows(target_indices, replay.read_rows(source_indices))
        if replay.frame_cache is not None:
            replay.frame_cache[target_indices] = replay.frame_cache[source_indices]
    replay.write_counts[:] = replay.capacity_per_env


def main() -> None:
    arguments, rows = make_parser(__doc__, "replay_size").parse_args(), []
    for env in ("CartPole-v1", PONG_ENV_ID):
        row = {"env": env}
        for capacity in CAPACITIES:
            overrides = {"policy": "unizero_ppo", "device": "cpu", "replay.capacity": capacity}
            with make_warmed_up_loop(env, NUM_WARMUP_STEPS, **overrides) as loop:
                fill_replay(loop.replay)
                seconds = sum(measure_phase_seconds(loop, NUM_TIMED_STEPS).values())
            row[f"cycle_us with {capacity:,} steps"] = round(1e6 * seconds)
        rows.append(row)
    write_rows(arguments.out, rows)


if __name__ == "__main__":
    main()
