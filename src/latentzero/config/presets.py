"""Named presets of defaults, selected by the env's specs, and the validation that depends on those specs."""

from latentzero.config import parsing
from latentzero.config.parsing import FlatConfig
from latentzero.config.schema import Config, ModelConfig
from latentzero.core.errors import SettingError
from latentzero.core.specs import MIN_BOARD_SIDE, EnvSpecs
from latentzero.core.step_batch import get_bytes_per_step

MAX_DEFAULT_REPLAY_BYTES = 4_500_000_000
LARGE_IMAGE_MIN_SIZE = 48 * 48 * 3  # Images with this many values are costly enough to need their own preset.
MIN_KEYPOINT_PIXELS = 48 * 48  # Smaller images tend to be grids, in which each cell matters.
MIN_PATHWISE_ACTIONS = 4  # The variance of PPO's gradient grows with the number of action dimensions.
# A horizon far beyond the time limit inflates the values, and the critic's errors dominate their gradient.
MAX_HORIZON_FRACTION, MIN_HORIZON = 1 / 3, 20
# One token cannot hold this many categoricals. The cost of their linear map is the square of their classes.
MIN_SKIP_CATEGORICALS, MAX_SKIP_CLASSES = 32, 512
MAX_SMALL_GAME_SIZE = 64  # In observed values. A larger game repeats few positions, and costs more to encode.

PIXEL_DEFAULTS: FlatConfig = {
    "context": 4,
    "eval_every": 20_000,
    "checkpoint_every": 50_000,
    "n_evaluator_episode": 10,
    "precondition": False,
    "early_update_steps": 0,
    "novelty_weight": 0,
}
IMAGE_DEFAULTS: FlatConfig = PIXEL_DEFAULTS | {
    "n_envs": 16,
    "warmup_steps": 10_000,
    "model.width": 128,
    "model.hidden": 256,
    "model.learning_rate": 1e-3,
    "model.replay_ratio": 0.05,
    "model.batch_size": 128,
    "learning_rate": 1e-3,
    "decay_steps": 100_000,
    "imagination.starts": 128,
    "imagination.horizon": 12,
}
KEYPOINT_DEFAULTS: FlatConfig = {"model.keypoints": 8, "context": 4, "warmup_steps": 800, "novelty_weight": 0}
LANDMARK_DEFAULTS: FlatConfig = PIXEL_DEFAULTS | {
    "landmarks.count": 6,
    "n_envs": 8,
    "rollout_steps": 16,
    "warmup_steps": 4_000,
    "learning_rate": 2e-3,
    "decay_steps": 10_000,
    "model.head_layers": 2,
    "model.learning_rate": 3e-3,
    "model.replay_ratio": 0.125,
    "model.weight_decay": 0.1,
    "model.value_weight": 0,
    "model.anchor_weight": 0,
    "replay.recency": 2.5,
    "ppo.gamma": 0.99,
    "ppo.gae_lambda": 0.6,
    "ppo.entropy_weight": 0.005,
    "ppo.barrier_weight": 0.0005,
    "ppo.advantage_floor": 0.02,
    "ppo.epochs": 1,
    "imagination.rounds": 1.25,
    "imagination.epochs": 2,
    "imagination.starts": 64,
    "imagination.siblings": 4,
    "imagination.horizon": 16,
    "imagination.minibatch_size": 512,
    "search.simulations": 8,
    "search.outcomes": 2,
    "search.same_luck": True,
    "search.entropy_weight": 0.005,
    "search.reanalysis_rounds": 1.5,
}
CONTINUOUS_DEFAULTS: FlatConfig = {
    "warmup_steps": 500,
    "learning_rate": 4e-3,
    "decay_steps": 10_000,
    "model.learning_rate": 6e-3,
    "model.replay_ratio": 0.1,
    "ppo.gae_lambda": 0.9,
    "ppo.entropy_weight": 0.04,
    "ppo.entropy_decay_steps": 20_000,
    "ppo.epochs": 1,
    "ppo.target_kl": 0.05,
    "imagination.rounds": 2,
    "imagination.minibatch_size": 512,
    "search.candidates": 8,
}
MANY_ACTIONS_DEFAULTS: FlatConfig = {
    "warmup_steps": 2_000,
    "learning_rate": 2e-3,
    "model.batch_size": 384,
    "model.conditional_reward": False,  # It costs time, and showed no gain on Ant.
    "model.head_layers": 2,
    "model.hidden": 192,
    "model.learning_rate": 1e-2,
    "model.mixture_components": 1,  # The choice of a component would have no pathwise gradient.
    "model.replay_ratio": 0.15,
    "replay.recency": 1.5,
    "ppo.entropy_decay_steps": 30_000,
    "ppo.gamma": 0.996,
    "ppo.rollout_weight": 0.1,  # The ratio's gradient is far noisier than the pathwise one.
    "ppo.target_kl": 0.3,
    "imagination.horizon": 8,
    "imagination.pathwise_weight": 1,
    "imagination.starts": 384,
}
MANY_CATEGORICALS_DEFAULTS: FlatConfig = {"model.categorical_skip": True, "model.hidden": 256}
SELF_PLAY_DEFAULTS: FlatConfig = {
    "context": 1,
    "n_envs": 32,
    "novelty_weight": 0,  # It would not be zero-sum.
    "precondition": False,
    "overlap_updates": False,
    "model.learning_rate": 3e-3,
    "rollout_steps": 4,
    "n_evaluator_episode": 40,
    "model.head_layers": 2,
    "model.batch_size": 128,
    "model.replay_ratio": 0.2,
    "model.latent_weight": 2,
    "model.weight_decay": 0.1,
    # Without much exploration, self-play repeats a few games, and the model never learns other positions.
    "search.random_action_rate": 0.5,
    "ppo.entropy_weight": 0.15,
    "ppo.barrier_weight": 0.03,
    "imagination.rounds": 2,
    "imagination.starts": 192,
    "imagination.horizon": 6,
    "search.outcomes": 4,
    "search.reanalysis_simulations": 16,
    "search.epochs": 3,
}
# Copies of a few openings would take most of the roots, and each other position would rarely be searched.
SMALL_GAME_DEFAULTS: FlatConfig = {"search.reanalysis_oversampling": 16}
BOARD_DEFAULTS: FlatConfig = {
    "model.board_channels": 16,
    "model.value_weight": 0,
    "model.anchor_weight": 0,
    "model.replay_ratio": 0.05,
    # The rules are learned early, and random moves would end most games before their late positions.
    "search.random_action_rate": 0.15,
    "search.epochs": 2,
}
DETERMINISTIC_BOARD_DEFAULTS: FlatConfig = {"search.outcomes": 1, "search.reanalysis_outcomes": 1}
# Search follows the inherited model, so it would never test an action that this model underrates.
FINE_TUNING_DEFAULTS: FlatConfig = {
    "search.random_action_rate": 0.1,
    "novelty_weight": 0,
    "early_update_steps": 0,
}
DATASET_DEFAULTS: FlatConfig = {
    "warmup_steps": 0,
    "early_update_steps": 0,
    "novelty_weight": 0,
    "model.anchor_weight": 1,
    "model.disagreement_weight": -0.5,
}
# Search targets are sharp, so larger steps commit the actor to its first guess.
SEARCH_DEFAULTS: FlatConfig = {"search.reanalyze": True, "learning_rate": 3e-3, "model.learning_rate": 6e-3}
# A small search is a weak gradient and propagates values slowly, so imagination trains its prior and critic.
IMAGINATION_SEARCH_DEFAULTS: FlatConfig = {
    "search.reanalyze": False,
    "search.gamma": 0.995,
    "search.simulations": 8,
    "search.outcomes": 2,
    "search.same_luck": True,
    "search.epochs": 1,
}
PRESETS: dict[str, FlatConfig] = {
    "search": SEARCH_DEFAULTS,
    "imagination-search": IMAGINATION_SEARCH_DEFAULTS,
    "image": IMAGE_DEFAULTS,
    "keypoints": KEYPOINT_DEFAULTS,
    "landmarks": LANDMARK_DEFAULTS,
    "continuous-control": CONTINUOUS_DEFAULTS,
    "many-actions": MANY_ACTIONS_DEFAULTS,
    "many-categoricals": MANY_CATEGORICALS_DEFAULTS,
    "fine-tuning": FINE_TUNING_DEFAULTS,
    "self-play": SELF_PLAY_DEFAULTS,
    "small-game": SMALL_GAME_DEFAULTS,
    "board": BOARD_DEFAULTS,
    "deterministic-board": DETERMINISTIC_BOARD_DEFAULTS,
    "dataset": DATASET_DEFAULTS,
}
SCARCE_DATA_FACTORS = {"model.replay_ratio": 1.5, "imagination.rounds": 1.6, "search.reanalysis_rounds": 1.6}
# The `preset` setting multiplies the defaults that result from the other presets by these factors.
MULTIPLIERS: dict[str, dict[str, float]] = {
    "scarce-data": SCARCE_DATA_FACTORS,
    # For a GPU, on which a wider network and a larger batch take little longer.
    "large": {
        "model.width": 4,
        "model.hidden": 4,
        "model.batch_size": 4,
        "model.learning_rate": 0.5,
        "learning_rate": 0.5,
        "imagination.starts": 4,
        "imagination.minibatch_size": 4,
        "search.reanalysis_roots": 4,
        "search.minibatch_size": 4,
    }
    | SCARCE_DATA_FACTORS,
    # An iteration keeps its updates and collects four times the steps, so each schedule is stretched too.
    "fast": {
        "n_envs": 4,
        "model.replay_ratio": 0.25,
        "decay_steps": 4,
        "ppo.entropy_decay_steps": 4,
        "ppo.minibatch_size": 4,
    },
}


def select_presets(user_config: Config, specs: EnvSpecs, has_custom_encoder: bool = False) -> list[str]:
    """Return the names of the presets for `specs`, in order of application."""
    names = []
    has_landmarks = not has_custom_encoder and _are_landmarks_selected(user_config, specs)
    if user_config.policy == "unizero":
        is_default = (specs.is_game or has_landmarks) and not specs.actions.has_continuous
        names.append("search" if _is_reanalysis_selected(user_config, is_default) else "imagination-search")
    if has_landmarks:
        names.append("landmarks")
    elif not has_custom_encoder and _are_keypoints_selected(user_config, specs):
        names.append("keypoints")
    elif any(spec.kind == "image" and spec.size >= LARGE_IMAGE_MIN_SIZE for spec in specs.observations):
        names.append("image")
    if specs.actions.has_continuous:
        names.append("continuous-control")
    if not has_custom_encoder and _is_pathwise_selected(specs):
        names.append("many-actions")
    has_board = not has_custom_encoder and _is_board_selected(user_config, specs)
    if not has_custom_encoder and not has_board and _is_categorical_skip_selected(specs):
        names.append("many-categoricals")
    if user_config.init_from:
        names.append("fine-tuning")
    if specs.is_game:
        is_small = sum(spec.size for spec in specs.observations) <= MAX_SMALL_GAME_SIZE
        names += ["self-play", "small-game"] if is_small else ["self-play"]
    if has_board:
        names += ["board"] if specs.has_chance else ["board", "deterministic-board"]
    if user_config.dataset:
        names.append("dataset")
    if user_config.preset:
        names.append(user_config.preset)
    return names


def _is_reanalysis_selected(user_config: Config, is_default: bool) -> bool:
    given_names = user_config.search.model_fields_set
    if "reanalyze" in given_names:
        return user_config.search.reanalyze
    is_requested = user_config.collect_with_pure_policy or any(
        name.startswith("reanalysis_") for name in given_names
    )
    return is_requested or is_default


def _is_pathwise_selected(specs: EnvSpecs) -> bool:
    """The gradient must flow through every action and every latent, which a sampled class would stop."""
    is_differentiable = not specs.actions.has_discrete and all(
        spec.kind == "vector" for spec in specs.observations
    )
    return is_differentiable and len(specs.actions.continuous_bounds) >= MIN_PATHWISE_ACTIONS


def _is_categorical_skip_selected(specs: EnvSpecs) -> bool:
    sizes = [size for spec in specs.observations for size in spec.sizes]
    has_images = any(spec.kind == "image" for spec in specs.observations)
    return len(sizes) >= MIN_SKIP_CATEGORICALS and sum(sizes) <= MAX_SKIP_CLASSES and not has_images


def _is_board_selected(user_config: Config, specs: EnvSpecs) -> bool:
    if "board_channels" in user_config.model.model_fields_set and not user_config.model.board_channels:
        return False
    return specs.is_game and len(specs.observations) == 1 and bool(specs.observations[0].board_shape)


def _are_landmarks_selected(user_config: Config, specs: EnvSpecs) -> bool:
    if not specs.supports_landmarks:
        return False
    if "count" in user_config.landmarks.model_fields_set:
        return user_config.landmarks.count > 0
    is_suitable = specs.observations[0].has_fixed_scene and not specs.actions.has_continuous
    return is_suitable and _are_images_large(specs) and not user_config.model.keypoints


def _are_keypoints_selected(user_config: Config, specs: EnvSpecs) -> bool:
    if not any(spec.kind == "image" for spec in specs.observations):
        return False
    if "keypoints" in user_config.model.model_fields_set:
        return user_config.model.keypoints > 0
    return _are_images_large(specs) and not (
        specs.supports_landmarks and parsing.are_landmarks_disabled(user_config)
    )


def _are_images_large(specs: EnvSpecs) -> bool:
    images = [spec for spec in specs.observations if spec.kind == "image"]
    sides = [spec.shape[-3:-1] if spec.channels_last else spec.shape[-2:] for spec in images]
    return all(height * width >= MIN_KEYPOINT_PIXELS for height, width in sides)


def apply_defaults(
    user_config: Config, specs: EnvSpecs, vector_size: int | None = None, has_custom_encoder: bool = False
) -> Config:
    """Fill the unset fields of `user_config` from the presets for `specs`, and validate the result.

    `vector_size` is the `num_envs` of a user-supplied vector env, which becomes the default of `n_envs`.
    """
    preset_names = select_presets(user_config, specs, has_custom_encoder)
    if user_config.landmarks.count and "landmarks" not in preset_names:
        raise SettingError(
            "landmarks.count: applies only to one stack of gray frames, without a custom encoder; "
            f"expected 0, got {user_config.landmarks.count}"
        )
    if user_config.model.keypoints and "keypoints" not in preset_names:
        raise SettingError(
            "model.keypoints: applies only to images, without landmarks or a custom encoder; "
            f"expected 0, got {user_config.model.keypoints}"
        )
    if user_config.model.board_channels and "board" not in preset_names:
        raise SettingError(
            "model.board_channels: applies only to a game whose observation is one grid of categoricals, "
            f"at least {MIN_BOARD_SIDE} x {MIN_BOARD_SIDE}, without a custom encoder; "
            f"expected 0, got {user_config.model.board_channels}"
        )
    max_default_capacity = MAX_DEFAULT_REPLAY_BYTES // get_bytes_per_step(specs)
    defaults: FlatConfig = {
        "replay.capacity": min(user_config.replay.capacity, max_default_capacity),
        "landmarks.count": 0,  # An explicit 0 makes validation reject the other landmark fields.
        "imagination.pathwise_weight": 0,  # The same for pathwise_lambda.
    }
    if has_custom_encoder:
        defaults["novelty_weight"] = 0  # Without a decoder, distinct states may share a latent.
    for name in preset_names:
        defaults |= _get_preset_values(name, parsing.flatten_config(user_config.model_dump()) | defaults)
    if "image" in preset_names:  # Convolutions keep their low rate, whatever the actions.
        defaults["model.learning_rate"] = IMAGE_DEFAULTS["model.learning_rate"]
    if "many-actions" in preset_names and specs.time_limit:
        max_gamma = round(1 - 1 / max(MAX_HORIZON_FRACTION * specs.time_limit, MIN_HORIZON), 6)
        gamma_name = "search.gamma" if user_config.policy == "unizero" else "ppo.gamma"
        defaults[gamma_name] = min(defaults.get(gamma_name, user_config.gamma), max_gamma)
    if vector_size:
        defaults["n_envs"] = vector_size
    overrides = parsing.flatten_config(user_config.model_dump(exclude_unset=True))
    # This default decides which of the others apply.
    mode = {"search.reanalyze": defaults.get("search.reanalyze")}
    applicable_defaults = parsing.filter_applicable(parsing.parse_config(mode | overrides), defaults)
    config = parsing.validate_config(applicable_defaults | overrides)
    _check_resolved_config(config, specs)
    return config


def _get_preset_values(preset_name: str, base_values: FlatConfig) -> FlatConfig:
    if preset_name in PRESETS:
        return PRESETS[preset_name]
    return {name: round(factor * base_values[name], 6) for name, factor in MULTIPLIERS[preset_name].items()}


def _check_resolved_config(config: Config, specs: EnvSpecs) -> None:
    """Check the constraints between fields whose defaults depend on `specs`."""
    if config.model.width % config.model.heads:
        raise SettingError(
            f"model.heads: expected a divisor of model.width ({config.model.width}), got {config.model.heads}"
        )
    if specs.is_game and config.context != 1:
        raise SettingError(
            f"context: expected 1 in a two-player game, got {config.context}. Earlier steps would reveal "
            "the other player's observations, so put any history that a player may see in its observation."
        )
    has_images = any(spec.kind == "image" for spec in specs.observations)
    if not has_images and config.model.channels != ModelConfig().channels:
        raise SettingError("model.channels: does not apply to an observation space without images")
    if config.dataset and not (config.model.replay_ratio and config.ppo.world_model_update_per_collect != 0):
        raise SettingError("dataset: expected world model updates, got settings that disable them")
    if config.imagination.pathwise_weight and specs.actions.has_discrete:
        raise SettingError(
            "imagination.pathwise_weight: expected 0 unless every action is continuous, "
            f"got {config.imagination.pathwise_weight:g} for {specs.actions.describe()}"
        )
    if config.workers > config.n_envs:
        raise SettingError(f"workers: expected at most n_envs ({config.n_envs}), got {config.workers}")
    # Each env must hold one sequence, its context and its stacked frames.
    min_capacity = config.n_envs * (config.context + config.sequence_length + 8)
    if config.replay.capacity < min_capacity:
        raise SettingError(
            f"replay.capacity: expected at least {min_capacity:,} for n_envs={config.n_envs} and "
            f"context={config.context}, got {config.replay.capacity:,}"
        )
