"""The settings as typed keywords, for editors. Generated from schema.py by docs/make_settings.py."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal, TypedDict


class ImaginationSettings(TypedDict, total=False):
    """PPO on imagined trajectories. Not for unizero when it reanalyzes."""

    rounds: float
    """Batches of imagined trajectories per iteration. 0 disables imagination."""
    starts: int
    """Start states per batch, sampled from the replay buffer."""
    siblings: int
    """Imagined trajectories per start state. They share dynamics noise and use a leave-one-out baseline."""
    horizon: int
    """Steps per imagined trajectory."""
    pathwise_weight: float
    """Share of the policy gradient that is backpropagated through the model. Only for continuous actions."""
    pathwise_lambda: float
    """Lambda of the return that is backpropagated. Lower values rely more on the critic's gradient."""
    epochs: int
    """Epochs per batch of imagined trajectories."""
    minibatch_size: int
    """Maximum imagined transitions per minibatch."""


class LandmarksSettings(TypedDict, total=False):
    """Encoding of an image as the positions of its moving objects. Only for stacks of gray frames."""

    count: int
    """Maximum number of tracked objects. With 0, a convolutional encoder is trained with the world model."""
    start: int
    """Env steps with random actions before the first fit of the detector. No other training precedes it."""
    updates: int
    """Gradient updates in the first fit. Each later fit uses 0.3 times as many."""


class ModelSettings(TypedDict, total=False):
    """The world model and its training on the replay buffer."""

    width: int
    """Dimension of tokens, features and learned latents."""
    layers: int
    """Transformer blocks."""
    heads: int
    """Attention heads. Must divide model.width."""
    hidden: int
    """Dimension of the hidden layers of the prediction heads."""
    head_layers: int
    """Hidden layers in the actor and in the critic."""
    mixture_components: int
    """Gaussians in the predicted distribution of the next latent."""
    categorical_skip: bool
    """Give the heads the observation's categoricals, and add a linear map from them to their next logits."""
    board_channels: int
    """Channels of the filters that read a game's board. With 0, its cells are unordered categoricals."""
    conditional_reward: bool
    """Predict the reward given termination or, without it, the sampled change of the vector features."""
    downweight_noise: bool
    """Weight each feature's loss by its predictability, and predict a vector's reversion to the mean."""
    noise_scale: float
    """Factor on the predicted standard deviation of a sampled latent. 0 takes a component's mean."""
    disagreement_weight: float
    """Reward for the model's own uncertainty, in typical rewards. If negative, it is a penalty."""
    channels: int
    """Channels of the keypoint or landmark detector, or of the first image convolution."""
    keypoints: int
    """Maximum keypoints per image. With 0, convolutions are trained with the world model."""
    learning_rate: float
    """Initial AdamW learning rate for world model updates."""
    weight_decay: float
    """AdamW weight decay for world model updates."""
    batch_size: int
    """Transitions per update."""
    replay_ratio: float
    """Updates per env step. 0 disables world model training."""
    latent_weight: float
    """Weight of the next-latent loss. The reward and termination losses have weight 1."""
    reconstruction_weight: float
    """Weight of the loss that decodes an image from its learned latent. Not for keypoints or landmarks."""
    value_weight: float
    """Weight of the value loss on replay data. Its gradient reaches the backbone, except with landmarks."""
    value_lambda: float
    """Lambda of the off-policy return targets of the value loss."""
    anchor_weight: float
    """Weight of the KL penalty to the reference policy, which limits policy drift as the features change."""


class OfflineSettings(TypedDict, total=False):
    """Training on a dataset, before any env step. Only with `dataset`."""

    cloning_iterations: int
    """Iterations that fit the world model and, without init_from, the policy to the logged actions."""
    iterations: int
    """Further iterations that also improve the policy in the model. 0 leaves plain behavior cloning."""
    cloning_weight: float
    """Share of the policy that each of those iterations moves back towards the logged actions."""


class PPOSettings(TypedDict, total=False):
    """PPO. Not for unizero when it reanalyzes."""

    gamma: float
    """Discount factor."""
    gae_lambda: float
    """GAE lambda: 0 gives one-step TD errors, 1 gives Monte Carlo returns."""
    clip_ratio: float
    """Clipping range (epsilon) of the surrogate objective."""
    entropy_weight: float
    """Weight of the entropy bonus."""
    entropy_decay_steps: int
    """The entropy bonus and the barrier are divided by 1 + step / entropy_decay_steps. 0 disables decay."""
    barrier_weight: float
    """Weight of a log barrier that keeps the probability of every legal discrete action above 0."""
    rollout_weight: float
    """Weight of the actor's loss on env rollouts, relative to that on imagined trajectories."""
    epochs: int
    """Epochs per env rollout."""
    minibatch_size: int
    """Maximum transitions per minibatch of an env rollout."""
    normalize_advantage: bool
    """Normalize each rollout's advantages by their mean and standard deviation."""
    advantage_floor: float
    """Added to that standard deviation, in normalized reward units, to limit the amplification of noise."""
    target_kl: float
    """Stop updating on a rollout when a minibatch's approximate KL exceeds this. Checked before each step."""
    fresh_ratio_tolerance: float
    """Maximum distance of any probability ratio from 1 before the first gradient step on an env rollout."""
    world_model_update_per_collect: int | None
    """World model updates per iteration. Unset: derived from model.replay_ratio."""


class ReplaySettings(TypedDict, total=False):
    """The replay buffer."""

    capacity: int
    """Maximum number of stored steps. The default is reduced to fit in 4.5 GB."""
    recency: float
    """Half of all samples come from the newest 1 / 2 ** recency of the buffer. Unused with priorities."""
    priority_exponent: float
    """Sample sequences in proportion to their value error to this power. 0 disables prioritization."""
    importance_exponent: float
    """Exponent of the importance weights that correct the bias of prioritized sampling. 1 removes it."""


class SearchSettings(TypedDict, total=False):
    """Tree search, and training on search targets. Only for unizero."""

    gamma: float
    """Discount factor."""
    algorithm: Literal["gumbel", "puct"]
    """Gumbel search with sequential halving, or MuZero's pUCT."""
    simulations: int
    """Simulations per action, in collection and evaluation."""
    candidates: int
    """Candidate actions per node. They are sampled if the action space is larger or continuous."""
    outcomes: int
    """Next-latent samples over which the value of each expanded node is averaged."""
    weight_subtrees: bool
    """Weight the search below a sampled outcome by the share of the `outcomes` that resemble it."""
    q_floor: float
    """Gumbel, outside training: Q-values that differ by much less than this many mean rewards are a tie."""
    average_actions: bool
    """With only continuous actions, act by the mean of the improved policy instead of its best candidate."""
    same_luck: bool
    """Use common random numbers for the dynamics of all actions in training. Evaluation always uses them."""
    temperature: float
    """pUCT: collection samples an action in proportion to visits ** (1 / temperature)."""
    root_noise: float
    """pUCT: weight of the Dirichlet noise in the root prior."""
    random_action_rate: float
    """Share of collection steps that replace the search's action with a random legal candidate."""
    reanalyze: bool
    """If false, imagination replaces reanalysis, and the imagination and ppo settings apply to it."""
    reanalysis_rounds: float
    """Reanalysis batches per iteration. Each runs a new search on states from the replay buffer."""
    reanalysis_roots: int
    """Root states per reanalysis batch."""
    reanalysis_oversampling: int
    """Draw this many replayed steps per root, and keep the roots among them whose states are rare."""
    reanalysis_simulations: int
    """Simulations per root state in reanalysis."""
    reanalysis_outcomes: int
    """The value of `outcomes` in reanalysis."""
    entropy_weight: float
    """Weight of the actor's entropy bonus."""
    epochs: int
    """Actor and critic epochs per batch of search targets."""
    minibatch_size: int
    """Maximum states per minibatch."""


class Settings(TypedDict, total=False):
    """Top-level settings of a run."""

    policy: Literal["unizero_ppo", "unizero"]
    """unizero_ppo improves the policy by PPO, and unizero by tree search."""
    preset: Literal["scarce-data", "fast", "large"] | None
    """scarce-data computes more for each env step, and fast less. large also widens the model, for a GPU."""
    env_kwargs: Mapping[str, Any]
    """Keyword arguments for the env, as a JSON object or a TOML table."""
    observation_kinds: Mapping[str, Literal["vector", "image", "categorical"]]
    """Overrides how observation leaves are read, by name, as in {"observation.grid": "image"}."""
    init_from: str | PathLike[str] | None
    """An agent file or a run directory whose weights and architecture this run starts from."""
    seed: int
    """Seed from which every random stream is derived."""
    max_env_step: int
    """Training budget in env steps, summed over all envs. With a dataset, 0 trains offline only."""
    stop_value: float | None
    """Stop at the first evaluation whose mean return is at least this."""
    n_evaluator_episode: int
    """Episodes per evaluation."""
    eval_every: int
    """Env steps between evaluations. Unless given, it grows to keep evaluation near a fifth of the time."""
    action_rule: Literal["auto", "greedy", "sample"]
    """How the saved agent selects actions. auto keeps the rule that scores higher in evaluation."""
    eval_step_limit: int
    """Evaluation truncates an episode after this many steps. Unless given, it is lower for endless ones."""
    checkpoint_every: int
    """Env steps between checkpoints."""
    out: str | PathLike[str] | None
    """Run directory. Unset: runs/ENV-POLICY-seedSEED."""
    run_tag: str | None
    """Label appended to the name of the default run directory."""
    tensorboard: bool
    """Also log to tensorboard/ in the run directory. Requires the tensorboard extra."""
    wandb: bool
    """Also log to Weights & Biases, as its environment variables direct. Requires the wandb extra."""
    mlflow: bool
    """Also log to MLflow, as its environment variables direct. Requires the mlflow extra."""
    device: str
    """cpu, cuda or cuda:N. auto selects CUDA if it is available."""
    cuda_graphs: bool | None
    """Use CUDA graphs to act, search and update. Unset: on CUDA, except with torchrun or a custom encoder."""
    threads: int | None
    """CPU threads. Unset: one, and a second for overlap_updates. On CUDA, Atari's emulator gets all."""
    overlap_updates: bool
    """Train the policy in the previous iteration's world model, while a second core updates that model."""
    n_envs: int
    """Number of parallel training envs."""
    workers: int
    """Worker processes that step the envs. 0 steps them in the trainer process."""
    rollout_steps: int
    """Steps per env in each iteration."""
    context: int
    """Context length of the transformer in steps, including the current step."""
    learning_rate: float
    """Initial Adam learning rate of the actor and critic in policy updates."""
    precondition: bool
    """Run Adam in the eigenbasis of each linear layer's gradients (SOAP), which needs fewer updates."""
    decay_steps: int
    """Both learning rates are divided by sqrt(1 + step / decay_steps), for any budget. 0 disables decay."""
    early_update_steps: int
    """Updates on replay start at twice their rate, until they have added those of this many env steps."""
    averaging_fraction: float
    """The saved agent averages the weights of this newest share of the steps. 0 saves the latest weights."""
    novelty_weight: float
    """Bonus for rare states while rewards ignore the state. 0 by default with a custom encoder."""
    warmup_steps: int
    """Env steps before imagination or reanalysis starts."""
    collect_with_pure_policy: bool | None
    """Sample from the actor in collection, without search. Always on for unizero_ppo; opt-in for unizero."""
    ppo: PPOSettings
    """PPO. Not for unizero when it reanalyzes."""
    imagination: ImaginationSettings
    """PPO on imagined trajectories. Not for unizero when it reanalyzes."""
    search: SearchSettings
    """Tree search, and training on search targets. Only for unizero."""
    model: ModelSettings
    """The world model and its training on the replay buffer."""
    landmarks: LandmarksSettings
    """Encoding of an image as the positions of its moving objects. Only for stacks of gray frames."""
    replay: ReplaySettings
    """The replay buffer."""
    offline: OfflineSettings
    """Training on a dataset, before any env step. Only with `dataset`."""
