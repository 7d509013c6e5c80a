"""The config schema. Each field is a flag, a TOML key and a Python keyword; its docstring is its help."""

import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _parse_count(value: Any) -> Any:
    """Accept integer strings such as "1e5" and "100_000"."""
    try:
        if isinstance(value, str) and abs(Decimal(value)) < 1e30:
            return Decimal(value)
        return _reject_bool(value)
    except ArithmeticError:
        return value


def _parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f'must be a JSON object such as {{"size": 9}} ({error})') from None


def _get_dataset_name(value: Any) -> Any:
    """Episodes in memory are stored as a name, like an env that a function makes."""
    return value if isinstance(value, str) or not isinstance(value, Iterable) else IN_MEMORY_DATASET


IN_MEMORY_DATASET = "episodes from Python"
Int = Annotated[int, BeforeValidator(_parse_count)]
Float = Annotated[float, BeforeValidator(_reject_bool)]
JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(_parse_json)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class PPOConfig(ConfigSection):
    """PPO. Not for unizero when it reanalyzes."""

    gamma: Float = Field(default=0.995, ge=0, le=1)
    """Discount factor."""
    gae_lambda: Float = Field(default=0.92, ge=0, le=1)
    """GAE lambda: 0 gives one-step TD errors, 1 gives Monte Carlo returns."""
    clip_ratio: Float = Field(default=0.2, gt=0)
    """Clipping range (epsilon) of the surrogate objective."""
    entropy_weight: Float = Field(default=0.003, ge=0)
    """Weight of the entropy bonus."""
    entropy_decay_steps: Int = Field(default=0, ge=0)
    """The entropy bonus and the barrier are divided by 1 + step / entropy_decay_steps. 0 disables decay."""
    barrier_weight: Float = Field(default=0.003, ge=0)
    """Weight of a log barrier that keeps the probability of every legal discrete action above 0."""
    rollout_weight: Float = Field(default=1.0, ge=0, le=1)
    """Weight of the actor's loss on env rollouts, relative to that on imagined trajectories."""
    epochs: Int = Field(default=4, ge=1, le=1000)
    """Epochs per env rollout."""
    minibatch_size: Int = Field(default=256, ge=1)
    """Maximum transitions per minibatch of an env rollout."""
    normalize_advantage: bool = True
    """Normalize each rollout's advantages by their mean and standard deviation."""
    advantage_floor: Float = Field(default=0.5, ge=0)
    """Added to that standard deviation, in normalized reward units, to limit the amplification of noise."""
    target_kl: Float = Field(default=0.03, gt=0)
    """Stop updating on a rollout when a minibatch's approximate KL exceeds this. Checked before each step."""
    fresh_ratio_tolerance: Float = Field(default=1e-5, gt=0)
    """Maximum distance of any probability ratio from 1 before the first gradient step on an env rollout."""
    world_model_update_per_collect: Int | None = Field(default=None, ge=0, le=100_000)
    """World model updates per iteration. Unset: derived from model.replay_ratio."""


class ImaginationConfig(ConfigSection):
    """PPO on imagined trajectories. Not for unizero when it reanalyzes."""

    rounds: Float = Field(default=1.5, ge=0, le=1000)
    """Batches of imagined trajectories per iteration. 0 disables imagination."""
    starts: Int = Field(default=128, ge=1, le=65_536)
    """Start states per batch, sampled from the replay buffer."""
    siblings: Int = Field(default=1, ge=1, le=256)
    """Imagined trajectories per start state. They share dynamics noise and use a leave-one-out baseline."""
    horizon: Int = Field(default=24, ge=1, le=256)
    """Steps per imagined trajectory."""
    pathwise_weight: Float = Field(default=0.0, ge=0, le=1)
    """Share of the policy gradient that is backpropagated through the model. Only for continuous actions."""
    pathwise_lambda: Float = Field(default=0.7, gt=0, le=1)
    """Lambda of the return that is backpropagated. Lower values rely more on the critic's gradient."""
    epochs: Int = Field(default=1, ge=1, le=1000)
    """Epochs per batch of imagined trajectories."""
    minibatch_size: Int = Field(default=384, ge=1)
    """Maximum imagined transitions per minibatch."""


class SearchConfig(ConfigSection):
    """Tree search, and training on search targets. Only for unizero."""

    gamma: Float = Field(default=0.99, ge=0, le=1)
    """Discount factor."""
    algorithm: Literal["gumbel", "puct"] = "gumbel"
    """Gumbel search with sequential halving, or MuZero's pUCT."""
    simulations: Int = Field(default=16, ge=1, le=4096)
    """Simulations per action, in collection and evaluation."""
    candidates: Int = Field(default=16, ge=2, le=256)
    """Candidate actions per node. They are sampled if the action space is larger or continuous."""
    outcomes: Int = Field(default=6, ge=1, le=64)
    """Next-latent samples over which the value of each expanded node is averaged."""
    weight_subtrees: bool = True
    """Weight the search below a sampled outcome by the share of the `outcomes` that resemble it."""
    q_floor: Float = Field(default=2.0, ge=0)
    """Gumbel, outside training: Q-values that differ by much less than this many mean rewards are a tie."""
    average_actions: bool = True
    """With only continuous actions, act by the mean of the improved policy instead of its best candidate."""
    same_luck: bool = False
    """Use common random numbers for the dynamics of all actions in training. Evaluation always uses them."""
    temperature: Float = Field(default=1.0, gt=0)
    """pUCT: collection samples an action in proportion to visits ** (1 / temperature)."""
    root_noise: Float = Field(default=0.25, ge=0, le=1)
    """pUCT: weight of the Dirichlet noise in the root prior."""
    random_action_rate: Float = Field(default=0.0, ge=0, le=1)
    """Share of collection steps that replace the search's action with a random legal candidate."""
    reanalyze: bool = True
    """If false, imagination replaces reanalysis, and the imagination and ppo settings apply to it."""
    reanalysis_rounds: Float = Field(default=2, ge=0, le=1000)
    """Reanalysis batches per iteration. Each runs a new search on states from the replay buffer."""
    reanalysis_roots: Int = Field(default=256, ge=1, le=65_536)
    """Root states per reanalysis batch."""
    reanalysis_oversampling: Int = Field(default=1, ge=1, le=64)
    """Draw this many replayed steps per root, and keep the roots among them whose states are rare."""
    reanalysis_simulations: Int = Field(default=8, ge=1, le=4096)
    """Simulations per root state in reanalysis."""
    reanalysis_outcomes: Int = Field(default=2, ge=1, le=64)
    """The value of `outcomes` in reanalysis."""
    entropy_weight: Float = Field(default=0.1, ge=0)
    """Weight of the actor's entropy bonus."""
    epochs: Int = Field(default=2, ge=1, le=1000)
    """Actor and critic epochs per batch of search targets."""
    minibatch_size: Int = Field(default=128, ge=1)
    """Maximum states per minibatch."""


class ModelConfig(ConfigSection):
    """The world model and its training on the replay buffer."""

    width: Int = Field(default=64, ge=4, le=4096)
    """Dimension of tokens, features and learned latents."""
    layers: Int = Field(default=1, ge=1, le=48)
    """Transformer blocks."""
    heads: Int = Field(default=4, ge=1, le=64)
    """Attention heads. Must divide model.width."""
    hidden: Int = Field(default=128, ge=4, le=8192)
    """Dimension of the hidden layers of the prediction heads."""
    head_layers: Int = Field(default=1, ge=1, le=8)
    """Hidden layers in the actor and in the critic."""
    mixture_components: Int = Field(default=3, ge=1, le=16)
    """Gaussians in the predicted distribution of the next latent."""
    categorical_skip: bool = False
    """Give the heads the observation's categoricals, and add a linear map from them to their next logits."""
    board_channels: Int = Field(default=0, ge=0, le=512)
    """Channels of the filters that read a game's board. With 0, its cells are unordered categoricals."""
    conditional_reward: bool = True
    """Predict the reward given termination or, without it, the sampled change of the vector features."""
    downweight_noise: bool = True
    """Weight each feature's loss by its predictability, and predict a vector's reversion to the mean."""
    noise_scale: Float = Field(default=1.0, ge=0, le=4)
    """Factor on the predicted standard deviation of a sampled latent. 0 takes a component's mean."""
    disagreement_weight: Float = 0.0
    """Reward for the model's own uncertainty, in typical rewards. If negative, it is a penalty."""
    channels: Int = Field(default=16, ge=1, le=512)
    """Channels of the keypoint or landmark detector, or of the first image convolution."""
    keypoints: Int = Field(default=0, ge=0, le=64)
    """Maximum keypoints per image. With 0, convolutions are trained with the world model."""
    learning_rate: Float = Field(default=3e-3, gt=0, le=1)
    """Initial AdamW learning rate for world model updates."""
    weight_decay: Float = Field(default=0.01, ge=0, le=10)
    """AdamW weight decay for world model updates."""
    batch_size: Int = Field(default=256, ge=1, le=65_536)
    """Transitions per update."""
    replay_ratio: Float = Field(default=0.08, ge=0, le=100)
    """Updates per env step. 0 disables world model training."""
    latent_weight: Float = Field(default=1.0, ge=0)
    """Weight of the next-latent loss. The reward and termination losses have weight 1."""
    reconstruction_weight: Float = Field(default=2.0, ge=0)
    """Weight of the loss that decodes an image from its learned latent. Not for keypoints or landmarks."""
    value_weight: Float = Field(default=0.25, ge=0)
    """Weight of the value loss on replay data. Its gradient reaches the backbone, except with landmarks."""
    value_lambda: Float = Field(default=0.9, ge=0, le=1)
    """Lambda of the off-policy return targets of the value loss."""
    anchor_weight: Float = Field(default=1.0, ge=0)
    """Weight of the KL penalty to the reference policy, which limits policy drift as the features change."""


class LandmarksConfig(ConfigSection):
    """Encoding of an image as the positions of its moving objects. Only for stacks of gray frames."""

    count: Int = Field(default=0, ge=0, le=32)
    """Maximum number of tracked objects. With 0, a convolutional encoder is trained with the world model."""
    start: Int = Field(default=2_000, ge=1)
    """Env steps with random actions before the first fit of the detector. No other training precedes it."""
    updates: Int = Field(default=600, ge=1, le=1_000_000)
    """Gradient updates in the first fit. Each later fit uses 0.3 times as many."""


class ReplayConfig(ConfigSection):
    """The replay buffer."""

    capacity: Int = Field(default=1_000_000, ge=1, le=1_000_000_000)
    """Maximum number of stored steps. The default is reduced to fit in 4.5 GB."""
    recency: Float = Field(default=1, ge=1, le=10)
    """Half of all samples come from the newest 1 / 2 ** recency of the buffer. Unused with priorities."""
    priority_exponent: Float = Field(default=0.0, ge=0, le=1)
    """Sample sequences in proportion to their value error to this power. 0 disables prioritization."""
    importance_exponent: Float = Field(default=0.4, ge=0, le=1)
    """Exponent of the importance weights that correct the bias of prioritized sampling. 1 removes it."""


class OfflineConfig(ConfigSection):
    """Training on a dataset, before any env step. Only with `dataset`."""

    cloning_iterations: Int = Field(default=150, ge=1)
    """Iterations that fit the world model and, without init_from, the policy to the logged actions."""
    iterations: Int = Field(default=200, ge=0)
    """Further iterations that also improve the policy in the model. 0 leaves plain behavior cloning."""
    cloning_weight: Float = Field(default=0.1, ge=0, le=1)
    """Share of the policy that each of those iterations moves back towards the logged actions."""


class Config(ConfigSection):
    """Top-level settings of a run."""

    env: str = Field(min_length=1)
    """A Gymnasium id, module:Id to import the module that registers it, or module:env for a game."""
    policy: Literal["unizero_ppo", "unizero"]
    """unizero_ppo improves the policy by PPO, and unizero by tree search."""
    preset: Literal["scarce-data", "fast", "large"] | None = None
    """scarce-data computes more for each env step, and fast less. large also widens the model, for a GPU."""
    env_kwargs: JsonObject = {}
    """Keyword arguments for the env, as a JSON object or a TOML table."""
    eval_env: str | None = Field(default=None, min_length=1)
    """A Gymnasium id to evaluate on. Unset: the training env."""
    observation_kinds: Annotated[
        dict[str, Literal["vector", "image", "categorical"]], BeforeValidator(_parse_json)
    ] = {}
    """Overrides how observation leaves are read, by name, as in {"observation.grid": "image"}."""
    dataset: Annotated[str, BeforeValidator(_get_dataset_name)] | None = Field(default=None, min_length=1)
    """The id or directory of a local Minari dataset to train on before any env step."""
    init_from: str | None = Field(default=None, min_length=1)
    """An agent file or a run directory whose weights and architecture this run starts from."""
    seed: Int = Field(default=0, ge=0, lt=2**63)
    """Seed from which every random stream is derived."""
    max_env_step: Int = Field(default=100_000, ge=0, lt=2**63)
    """Training budget in env steps, summed over all envs. With a dataset, 0 trains offline only."""
    stop_value: Float | None = None
    """Stop at the first evaluation whose mean return is at least this."""
    n_evaluator_episode: Int = Field(default=20, ge=1, le=100_000)
    """Episodes per evaluation."""
    eval_every: Int = Field(default=2_000, ge=1)
    """Env steps between evaluations. Unless given, it grows to keep evaluation near a fifth of the time."""
    action_rule: Literal["auto", "greedy", "sample"] = "auto"
    """How the saved agent selects actions. auto keeps the rule that scores higher in evaluation."""
    eval_step_limit: Int = Field(default=30_000, ge=1)
    """Evaluation truncates an episode after this many steps. Unless given, it is lower for endless ones."""
    checkpoint_every: Int = Field(default=10_000, ge=1)
    """Env steps between checkpoints."""
    out: str | None = Field(default=None, min_length=1)
    """Run directory. Unset: runs/ENV-POLICY-seedSEED."""
    run_tag: str | None = Field(default=None, pattern=r"^\w[\w .+=-]*$", max_length=64)
    """Label appended to the name of the default run directory."""
    tensorboard: bool = False
    """Also log to tensorboard/ in the run directory. Requires the tensorboard extra."""
    wandb: bool = False
    """Also log to Weights & Biases, as its environment variables direct. Requires the wandb extra."""
    mlflow: bool = False
    """Also log to MLflow, as its environment variables direct. Requires the mlflow extra."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """cpu, cuda or cuda:N. auto selects CUDA if it is available."""
    cuda_graphs: bool | None = None
    """Use CUDA graphs to act, search and update. Unset: on CUDA, except with torchrun or a custom encoder."""
    threads: Int | None = Field(default=None, ge=1, le=1024)
    """CPU threads. Unset: one, and a second for overlap_updates. On CUDA, Atari's emulator gets all."""
    overlap_updates: bool = True
    """Train the policy in the previous iteration's world model, while a second core updates that model."""
    n_envs: Int = Field(default=4, ge=1, le=4096)
    """Number of parallel training envs."""
    workers: Int = Field(default=0, ge=0, le=256)
    """Worker processes that step the envs. 0 steps them in the trainer process."""
    rollout_steps: Int = Field(default=25, ge=1, le=65_536)
    """Steps per env in each iteration."""
    context: Int = Field(default=8, ge=1, le=1024)
    """Context length of the transformer in steps, including the current step."""
    learning_rate: Float = Field(default=6e-3, gt=0, le=1)
    """Initial Adam learning rate of the actor and critic in policy updates."""
    precondition: bool = True
    """Run Adam in the eigenbasis of each linear layer's gradients (SOAP), which needs fewer updates."""
    decay_steps: Int = Field(default=4_000, ge=0)
    """Both learning rates are divided by sqrt(1 + step / decay_steps), for any budget. 0 disables decay."""
    early_update_steps: Int = Field(default=3_000, ge=0)
    """Updates on replay start at twice their rate, until they have added those of this many env steps."""
    averaging_fraction: Float = Field(default=0.04, ge=0, le=1)
    """The saved agent averages the weights of this newest share of the steps. 0 saves the latest weights."""
    novelty_weight: Float = Field(default=4.0, ge=0)
    """Bonus for rare states while rewards ignore the state. 0 by default with a custom encoder."""
    warmup_steps: Int = Field(default=200, ge=0)
    """Env steps before imagination or reanalysis starts."""
    collect_with_pure_policy: bool | None = None
    """Sample from the actor in collection, without search. Always on for unizero_ppo; opt-in for unizero."""

    ppo: PPOConfig = Field(default_factory=PPOConfig)
    imagination: ImaginationConfig = Field(default_factory=ImaginationConfig)
    search: SearchConfig = Field(default_factory=SearchConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    landmarks: LandmarksConfig = Field(default_factory=LandmarksConfig)
    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    offline: OfflineConfig = Field(default_factory=OfflineConfig)

    # These properties keep shared code independent of the algorithm.

    @property
    def gamma(self) -> float:
        return self.search.gamma if self.policy == "unizero" else self.ppo.gamma

    @property
    def synthetic_updates_per_iteration(self) -> float:
        """Batches of imagination or reanalysis per training iteration."""
        return self.search.reanalysis_rounds if self.uses_reanalysis else self.imagination.rounds

    @property
    def uses_reanalysis(self) -> bool:
        return self.policy == "unizero" and self.search.reanalyze

    @property
    def evaluation_simulations(self) -> int:
        return self.search.simulations if self.policy == "unizero" else 0

    @property
    def threads_per_operation(self) -> int:
        """By default one: operations are small, and on a busy machine threads wait for each other."""
        return self.threads or 1

    @property
    def sequence_length(self) -> int:
        """Transitions per sampled sequence: enough to amortize the cost of its leading context."""
        return min(max(self.context, 8), 32)

    @property
    def steps_per_iteration(self) -> int:
        return self.n_envs * self.rollout_steps

    @property
    def total_offline_iterations(self) -> int:
        return self.offline.cloning_iterations + self.offline.iterations if self.dataset else 0

    @property
    def unused_sections(self) -> set[str]:
        if self.policy == "unizero_ppo":
            return {"search"}
        return {"ppo", "imagination"} if self.uses_reanalysis else set()
