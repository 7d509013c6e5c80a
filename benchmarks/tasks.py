"""The benchmark's tasks, the evaluation protocol of each, and the variants of latentzero."""

from dataclasses import dataclass, field
from typing import Any

from task_envs import CONTROL_SUITE_TASKS

ALL_ALGORITHMS = ("unizero_ppo", "unizero")
PPO_ONLY = ("unizero_ppo",)
ABLATIONS = ("no-imagination", "three-phases", "no-model")
# Nothing is tuned on seeds from 200. A task has three of them if a run takes over 5 minutes.
FIVE_SEEDS = (200, 201, 202, 203, 204)
THREE_SEEDS = FIVE_SEEDS[:3]
# For tasks that only check that a type of env is learned.
SMOKE_PROTOCOL: dict[str, Any] = {"methods": PPO_ONLY, "seeds": THREE_SEEDS}


@dataclass(frozen=True)
class Task:
    env: str
    threshold: float | None  # If None, the result is the return at `max_steps`.
    eval_every: int
    max_steps: int  # For latentzero.
    baseline_max_steps: int = 0
    methods: tuple[str, ...] = ALL_ALGORITHMS
    comparison_step: int = 0  # If set, unizero_ppo and its variants train to this step, solved or not.
    extension_factor: int = 5  # With it, unizero_ppo also trains to this multiple of its steps to solve.
    variant_max_steps: int = 0  # If set, replaces `max_steps` for variants.
    num_episodes: int = 20
    context: int | None = None  # `context` and `preset` are the only per-task training settings.
    preset: str | None = None
    seeds: tuple[int, ...] = FIVE_SEEDS
    seed_offset: int = 0  # For latentzero, once its results on `seeds` have led to a change in its code.
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    published_score: float | None = None  # UniZero's, at `max_steps` (Pu et al., arXiv:2406.10667).


NO_IMAGINATION = {"imagination.rounds": 0}
VARIANTS: dict[str, dict[str, Any]] = {  # Overrides of unizero_ppo's defaults.
    "no-imagination": NO_IMAGINATION,
    "three-phases": NO_IMAGINATION | {"model.value_weight": 0, "model.anchor_weight": 0},
    "no-model": NO_IMAGINATION | {"model.replay_ratio": 0},
    "heavy-imagination": {"imagination.rounds": 8},
    "plain-whitening": {"ppo.advantage_floor": 0, "ppo.barrier_weight": 0, "ppo.entropy_weight": 0.01},
}
METHODS: dict[str, dict[str, Any]] = {
    "unizero_ppo": {"policy": "unizero_ppo"},
    "two-threads": {"policy": "unizero_ppo", "threads": 2},
    "gpu": {"policy": "unizero_ppo", "device": "cuda", "threads": None},
    "unizero": {"policy": "unizero"},
    "unizero-puct": {"policy": "unizero", "search.algorithm": "puct"},
} | {name: {"policy": "unizero_ppo"} | overrides for name, overrides in VARIANTS.items()}
PARALLEL_METHODS = ("two-threads", "gpu")  # Their tables show wall-clock time, and the others' CPU time.

format_popgym_id = "popgym:popgym-{}-v0".format
format_minigrid_id = "minigrid:MiniGrid-{}-v0".format


def make_atari_task(game: str, published_score: float, methods: tuple[str, ...] = PPO_ONLY) -> Task:
    """Return a task under the Atari 100k protocol."""
    protocol: dict[str, Any] = {"num_episodes": 10, "preset": "scarce-data", "seeds": THREE_SEEDS}
    return Task(
        f"{game}NoFrameskip-v4",
        None,
        100_000,
        100_000,
        methods=methods,
        published_score=published_score,
        **protocol,
    )


# fmt: off
DISCRETE = {
    "CartPole-v0": Task(
        "CartPole-v0", 195, 500, 9_000, 100_000, (*ALL_ALGORITHMS, "unizero-puct", "heavy-imagination"),
        variant_max_steps=9_000,
    ),
    "CartPole-v1": Task("CartPole-v1", 475, 1_000, 15_000, 100_000),
    "Acrobot-v1": Task("Acrobot-v1", -100, 1_000, 30_000, 200_000),
    "LunarLander-v3": Task(
        "LunarLander-v3", 200, 2_500, 97_500, 1_000_000, (*ALL_ALGORITHMS, *ABLATIONS),
        comparison_step=40_000, seed_offset=100,
    ),
    "RepeatPreviousEasy": Task(
        format_popgym_id("RepeatPreviousEasy"), 0.95, 1_000, 45_000, 200_000,
        (*ALL_ALGORITHMS, "unizero-puct", *ABLATIONS), comparison_step=15_000, variant_max_steps=15_000,
    ),
    "RepeatPreviousMedium": Task(
        format_popgym_id("RepeatPreviousMedium"), 0.95, 5_000, 60_000, context=40,
    ),
    "FrozenLake-v1": Task(
        "FrozenLake-v1", 0.70, 2_500, 150_000, 300_000, (*ALL_ALGORITHMS, "plain-whitening"),
        variant_max_steps=50_000, num_episodes=500,
    ),
    "Taxi-v4": Task("Taxi-v4", 7, 5_000, 150_000, 600_000, num_episodes=100),
}
CONTROL = {
    "Pendulum-v1": Task("Pendulum-v1", -200, 1_000, 45_000, 200_000),
    "LunarLanderContinuous-v3": Task("LunarLanderContinuous-v3", 200, 2_500, 60_000, 1_000_000),
    "Hopper-v5": Task("Hopper-v5", None, 25_000, 100_000, 100_000, seeds=THREE_SEEDS),
    "HalfCheetah-v5": Task("HalfCheetah-v5", None, 25_000, 100_000, 100_000, seeds=THREE_SEEDS),
    "MineSweeperEasy": Task(
        format_popgym_id("MineSweeperEasy"), None, 10_000, 30_000, 30_000, num_episodes=200,
    ),
}
HARD = {  # Hard control, noise, sparse rewards and long memory.
    "Walker2d-v5": Task("Walker2d-v5", None, 25_000, 100_000, 100_000, seeds=THREE_SEEDS),
    **{
        name: Task(name, None, 25_000, 100_000, 100_000, PPO_ONLY, seeds=THREE_SEEDS)
        for name in ("Ant-v5", "Humanoid-v5")
    },
    **{
        f"Inventory-{penalty}": Task(
            "examples.inventory:Inventory-v0", None, 5_000, 30_000, 30_000, PPO_ONLY,
            num_episodes=200, env_kwargs={"penalty": penalty},
        )
        for penalty in (9, 39)
    },
    "NoisyLunarLander": Task(
        "examples.noise_features:NoisyLunarLander-v0", 200, 2_500, 100_000, 1_000_000, PPO_ONLY,
    ),
    "DeepSea-16": Task(
        "examples.deep_sea:DeepSea-v0", 0.9, 1_000, 30_000, 200_000, PPO_ONLY, seed_offset=100,
    ),
    "MountainCarContinuous-v0": Task(
        "MountainCarContinuous-v0", 90, 2_500, 30_000, 50_000, PPO_ONLY, seed_offset=100,
    ),
    "KeyCorridorS3R2": Task(
        format_minigrid_id("KeyCorridorS3R2"), 0.8, 10_000, 120_000, 500_000, PPO_ONLY, seeds=THREE_SEEDS,
    ),
    "MiniGrid-MemoryS7": Task(
        format_minigrid_id("MemoryS7"), 0.9, 10_000, 120_000, methods=PPO_ONLY, context=16, seeds=THREE_SEEDS,
    ),
    "RepeatPreviousHard": Task(
        format_popgym_id("RepeatPreviousHard"), 0.9, 10_000, 220_000, 220_000, PPO_ONLY,
        context=80, seeds=THREE_SEEDS,
    ),
}
CONTROL_SUITE = {  # No default is tuned on these. A step is two of the suite's.
    name: Task(f"task_envs:{name}-v0", None, 50_000, 100_000, num_episodes=10, **SMOKE_PROTOCOL)
    for name in CONTROL_SUITE_TASKS
}
PIXELS = {
    **{
        f"Pixel{name}": Task(f"examples.pixel_tasks:Pixel{name}-v0", None, 2_000, 4_000, **SMOKE_PROTOCOL)
        for name in ("Reach", "ScrollingReach", "Catch", "Colors")
    },
    **{
        name: Task(f"task_envs:{name}-v0", None, 15_000, 30_000, **SMOKE_PROTOCOL)
        for name in ("PixelCartPole", "PixelPendulum")
    },
    **{
        name: Task(f"task_envs:{name}-v0", None, 25_000, 50_000, 200_000, **SMOKE_PROTOCOL)
        for name in ("PixelDoorKey", "DoomBasic", "DoomDefendCenter")
    },
    "CarRacing-v3": Task("CarRacing-v3", None, 25_000, 50_000, 200_000, **SMOKE_PROTOCOL),
}
OTHER = {
    "DoorKey-5x5": Task(format_minigrid_id("DoorKey-5x5"), None, 5_000, 15_000, **SMOKE_PROTOCOL),
    "AutoencodeEasy": Task(
        format_popgym_id("AutoencodeEasy"), None, 20_000, 40_000, num_episodes=500, seeds=THREE_SEEDS,
    ),
    "MinAtar-Breakout": Task("MinAtar/Breakout-v1", None, 5_000, 15_000, **SMOKE_PROTOCOL),
}
ATARI = {
    "Pong": Task(
        "PongNoFrameskip-v4", 19, 20_000, 500_000, methods=(*PPO_ONLY, "two-threads", "gpu"),
        num_episodes=10, seeds=THREE_SEEDS,
    ),
    "Pong-100k": make_atari_task("Pong", -10, (*ALL_ALGORITHMS, "gpu")),
    "Breakout-100k": make_atari_task("Breakout", 8),
    "Boxing-100k": make_atari_task("Boxing", 7),
}
# fmt: on
UNTUNED_ATARI = {  # The first three of the benchmark's 26 games, in alphabetical order.
    "Alien-100k": make_atari_task("Alien", 600),
    "Amidar-100k": make_atari_task("Amidar", 96),
    "Assault-100k": make_atari_task("Assault", 608),
}
TASKS = DISCRETE | CONTROL | HARD | CONTROL_SUITE | PIXELS | OTHER | ATARI | UNTUNED_ATARI


def list_seeds(task_name: str, method: str) -> list[int]:
    task = TASKS[task_name]
    return [seed + task.seed_offset * (method in METHODS) for seed in task.seeds]
