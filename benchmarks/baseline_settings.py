"""The baselines of each task, with their settings.

Settings follow the RL Baselines3 Zoo's entry for each task, and the library's defaults where it has none.
RecurrentPPO's follow the Zoo's velocity-free CartPole entry. SBX gets those of Stable-Baselines3.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from tasks import PIXELS, TASKS


@dataclass(frozen=True)
class Baseline:
    algorithm: str  # The import path of a class, or the name of a fixed policy in baselines.py.
    num_envs: int = 1
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    normalize_kwargs: dict[str, bool] | None = None  # Keyword arguments of VecNormalize.
    max_steps: int = 0  # If set, replaces the task's `baseline_max_steps`, for a slow baseline.
    wrapper: str | None = None  # The import path of a Gymnasium wrapper.
    policy: str = "MlpPolicy"
    uses_relu: bool = False  # Replaces PPO's tanh activations.
    exploration_steps: int = 0  # DQN: the steps over which epsilon decays, for any budget.

    @property
    def uses_jax(self) -> bool:
        return self.algorithm.startswith("sbx.")


PPO, DQN, SAC = (f"stable_baselines3.{name}" for name in ("PPO", "DQN", "SAC"))


def linear_schedule(initial_value: float):
    return lambda progress_remaining: initial_value * progress_remaining


def make_mlp_kwargs(*widths: int, **policy_kwargs: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": list(widths), **policy_kwargs}}


def make_mujoco_ppo(**hyperparameters: Any) -> Baseline:
    network = make_mlp_kwargs(256, 256, log_std_init=-2, ortho_init=False)
    return Baseline(PPO, 1, network | {"n_steps": 512} | hyperparameters, {}, uses_relu=True)


def with_sbx(name: str, baseline: Baseline, **changes: Any) -> dict[str, Baseline]:
    """Return `baseline` under `name`, and SBX's implementation of it with the same settings."""
    return {name: baseline, f"SBX-{name}": replace(baseline, algorithm=f"sbx.{name}", **changes)}


# fmt: off
RANDOM = {"random": Baseline("random")}
SHORT_ROLLOUTS = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
CARTPOLE = with_sbx("PPO", Baseline(PPO, 8, SHORT_ROLLOUTS | {
    "learning_rate": linear_schedule(1e-3), "clip_range": linear_schedule(0.2),
})) | with_sbx("DQN", Baseline(DQN, 1, make_mlp_kwargs(256, 256) | {
    "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000,
    "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128, "exploration_final_eps": 0.04,
}, exploration_steps=8_000))
LUNAR_LANDER_DQN = with_sbx("DQN", Baseline(DQN, 1, make_mlp_kwargs(256, 256) | {
    "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0,
    "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1, "exploration_final_eps": 0.1,
}, max_steps=200_000, exploration_steps=12_000))
LUNAR_LANDER_PPO = with_sbx("PPO", Baseline(PPO, 16, {
    "n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01,
}))
RECURRENT_PPO = {"RecurrentPPO": Baseline(
    "sb3_contrib.RecurrentPPO", 8,
    SHORT_ROLLOUTS | {"learning_rate": 1e-3} | make_mlp_kwargs(64, lstm_hidden_size=64, ortho_init=False),
    {"norm_obs": False}, policy="MlpLstmPolicy", uses_relu=True,
)}
MUJOCO_SAC = {"SAC": Baseline(SAC, 1, {"learning_starts": 10_000})}
CROSSQ = {"SBX-CrossQ": Baseline("sbx.CrossQ", max_steps=15_000)}  # It takes about 8 steps per CPU second.
CNN_PPO = Baseline(PPO, 8, {  # The Zoo's entry for Atari.
    "n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01,
    "learning_rate": linear_schedule(2.5e-4), "clip_range": linear_schedule(0.1),
}, {"norm_obs": False}, policy="CnnPolicy")
INVENTORY = {
    "capped-base-stock": Baseline("capped-base-stock"), "PPO": Baseline(PPO, 4, {"n_steps": 256}, {}),
}

BASELINES: dict[str, dict[str, Baseline]] = {
    "CartPole-v0": CARTPOLE,
    "CartPole-v1": CARTPOLE,
    "Acrobot-v1": with_sbx("PPO", Baseline(PPO, 16, {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}, {}))
    | LUNAR_LANDER_DQN,  # The Zoo's DQN entries for the two tasks are equal.
    "LunarLander-v3": LUNAR_LANDER_PPO | LUNAR_LANDER_DQN,
    "RepeatPreviousEasy": RECURRENT_PPO,
    # Unlike Stable-Baselines3, SBX does not one-hot encode a Discrete observation.
    "FrozenLake-v1": with_sbx(
        "PPO", Baseline(PPO, 8, {"n_steps": 256}), wrapper="gymnasium.wrappers.FlattenObservation",
    ),
    "Taxi-v4": {"MaskablePPO": Baseline(
        "sb3_contrib.MaskablePPO", 8, {"n_steps": 256}, wrapper="baselines.InfoActionMaskWrapper",
    )},
    "Pendulum-v1": with_sbx("PPO", Baseline(PPO, 4, {
        "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4,
    })) | {"SAC": Baseline(SAC, 1, {"learning_rate": 1e-3})} | CROSSQ,
    "LunarLanderContinuous-v3": LUNAR_LANDER_PPO | {"SAC": Baseline(SAC, 1, make_mlp_kwargs(400, 300) | {
        "learning_rate": 7.3e-4, "tau": 0.01, "learning_starts": 10_000,
    }, max_steps=35_000)},
    "Hopper-v5": with_sbx("PPO", make_mujoco_ppo(
        batch_size=32, n_epochs=5, gamma=0.999, gae_lambda=0.99,
        learning_rate=9.8e-5, ent_coef=0.0023, max_grad_norm=0.7, vf_coef=0.84,
    )) | MUJOCO_SAC,
    "HalfCheetah-v5": with_sbx("PPO", make_mujoco_ppo(
        n_epochs=20, gamma=0.98, gae_lambda=0.92, clip_range=0.1,
        learning_rate=2.06e-5, ent_coef=0.0004, max_grad_norm=0.8, vf_coef=0.58,
    )) | MUJOCO_SAC,
    "MineSweeperEasy": RECURRENT_PPO | RANDOM,
    "Walker2d-v5": with_sbx("PPO", Baseline(PPO, 1, {
        "n_steps": 512, "batch_size": 32, "n_epochs": 20, "clip_range": 0.1,
        "learning_rate": 5.05e-5, "ent_coef": 0.00059, "max_grad_norm": 1, "vf_coef": 0.87,
    }, {})) | MUJOCO_SAC,
    "Ant-v5": with_sbx("PPO", Baseline(PPO, 1, {}, {})) | MUJOCO_SAC,
    "Humanoid-v5": with_sbx("PPO", make_mujoco_ppo(
        batch_size=256, n_epochs=5, gamma=0.95, gae_lambda=0.9, clip_range=0.3,
        learning_rate=3.57e-5, ent_coef=0.0024, max_grad_norm=2, vf_coef=0.43,
    )) | MUJOCO_SAC,
    "Inventory-9": INVENTORY,
    "Inventory-39": INVENTORY,
    "DeepSea-16": {"PPO": Baseline(PPO, 8, {"n_steps": 256})},
    "MountainCarContinuous-v0": {"SAC": Baseline(SAC, 1, make_mlp_kwargs(64, 64, log_std_init=-3.67) | {
        "buffer_size": 50_000, "batch_size": 512, "ent_coef": 0.1, "train_freq": 32, "gradient_steps": 32,
        "gamma": 0.9999, "tau": 0.01, "learning_starts": 0, "use_sde": True,
    })} | CROSSQ,
    "KeyCorridorS3R2": {"PPO": Baseline(
        PPO, 8, {"n_steps": 128, "learning_rate": 2.5e-4}, {}, wrapper="minigrid.wrappers.FlatObsWrapper",
    )},
    **{name: {"PPO": CNN_PPO} | RANDOM for name, task in PIXELS.items() if task.baseline_max_steps},
    "RepeatPreviousHard": RECURRENT_PPO,
    "NoisyLunarLander": LUNAR_LANDER_PPO | LUNAR_LANDER_DQN,
} | {name: RANDOM for name, task in TASKS.items() if task.threshold is None and not task.baseline_max_steps}
# The Zoo has no MinAtar entry. These follow PureJaxRL's settings for it, without the learning rate decay.
MINATAR_PPO = Baseline(PPO, 64, {
    "n_steps": 128, "batch_size": 1024, "n_epochs": 4, "learning_rate": 5e-3, "ent_coef": 0.01,
    "policy_kwargs": {},
}, wrapper="gymnasium.wrappers.FlattenObservation", uses_relu=True)
# fmt: on
