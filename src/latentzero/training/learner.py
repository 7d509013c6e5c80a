"""The updates of one iteration, and the state that they change. The learner has no env and no files."""

import math

import torch
from torch import nn

from latentzero.algorithms.cloning import BehaviorCloning
from latentzero.algorithms.exploration import ExplorationSchedule
from latentzero.algorithms.factory import make_algorithm
from latentzero.algorithms.optimizer import Optimizer
from latentzero.algorithms.overlapped_update import OverlappedUpdater, can_use_second_thread, copy_for_update
from latentzero.algorithms.weight_average import WeightAverage
from latentzero.algorithms.world_model_update import WorldModelUpdater
from latentzero.config.schema import Config
from latentzero.core.distributed import all_reduce_sum, get_rank, get_world_size
from latentzero.core.graphs import CudaGraphWrapper, GraphWrapper
from latentzero.core.pytree import tree_index
from latentzero.core.seeding import SeedStream, derive_seed
from latentzero.core.specs import EnvSpecs
from latentzero.core.state_dict import StateDict, add_prefix, copy_tensors, select_prefix
from latentzero.data.dataset import Dataset, iter_transitions
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.data.rollout import Rollout
from latentzero.inference.agent_file import load_weights
from latentzero.losses.metrics import Metrics
from latentzero.model.factory import make_world_model
from latentzero.model.world_model import WorldModel
from latentzero.training.phase_timer import PhaseTimer

# Fine-tuning starts at most this many `decay_steps` into the schedule: at half the initial learning rates.
MAX_INHERITED_DECAY = 3
FINE_TUNING_TEMPERATURE = 3.0
PENALTY_FADE_FRACTION = 0.1  # Of the logged steps: after that many env steps, disagreement has no reward.
# Per batch of a dataset's statistics, which bounds the memory that they need.
MAX_NORMALIZER_VALUES, MAX_NORMALIZER_STEPS = 1 << 20, 8192
COUNTER_NAMES = ("env_step", "offline_iteration", "inherited_steps", "logged_steps")


def _select_graph_wrapper(config: Config, device: torch.device, has_custom_encoder: bool) -> GraphWrapper:
    """A graph would not repeat the messages between ranks, nor a custom encoder's Python code."""
    can_capture = get_world_size() == 1 and not has_custom_encoder
    if device.type == "cpu":
        return GraphWrapper(can_capture)
    is_enabled = can_capture if config.cuda_graphs is None else config.cuda_graphs
    return CudaGraphWrapper(device) if is_enabled else GraphWrapper(enabled=False)


class Learner:
    def __init__(
        self, specs: EnvSpecs, replay: ReplayBuffer, config: Config, custom_encoder: nn.Module | None = None
    ) -> None:
        self.config, self.replay, self.env_step, device = config, replay, 0, replay.device
        self.offline_iteration = 0
        self.inherited_steps = self.logged_steps = 0  # Those behind `init_from`, and those of the dataset.
        self.timer = PhaseTimer(device)
        with torch.random.fork_rng(devices=[]):  # The caller's random state is left unchanged.
            torch.default_generator.manual_seed(derive_seed(config.seed, SeedStream.WEIGHTS))
            self.model = make_world_model(specs, config, custom_encoder).to(device)
        self.generator = torch.Generator(device)
        self.generator.manual_seed(derive_seed(config.seed, SeedStream.LEARNING, get_rank()))
        self.wrap_graph = _select_graph_wrapper(config, device, custom_encoder is not None)

        if frame_cache_spec := self.model.encoder.frame_cache_spec:
            replay.allocate_frame_cache(frame_cache_spec)
        self.encoder_updater = self.model.encoder.make_updater(replay, self.generator, Optimizer)
        self.algorithm = make_algorithm(self.model, config, self.generator, self.wrap_graph)
        self.cloning = BehaviorCloning(specs.actions, device) if config.dataset else None
        self.exploration = (
            ExplorationSchedule(replay, self.model.action_adapter.input_dim, config.novelty_weight)
            if config.novelty_weight
            else None
        )
        self.model_updater = WorldModelUpdater(
            copy_for_update(self.model) if config.overlap_updates else self.model,
            replay,
            config.model,
            config.gamma,
            config.sequence_length,
            train_encoder=self.encoder_updater is None,
            precondition=config.precondition,
            wrap_graph=self.wrap_graph,
            cloning=self.cloning,
        )
        self.overlapped_updater = (
            OverlappedUpdater(self.model, self.model_updater, can_use_second_thread(config.threads, device))
            if config.overlap_updates
            else None
        )
        self.average = (
            WeightAverage(self.model, self.encoder_updater is None) if config.averaging_fraction else None
        )

    @property
    def agent_model(self) -> WorldModel:
        """The model that is evaluated and saved as the agent."""
        return self.average.model if self.average else self.model

    @property
    def total_step(self) -> int:
        """The clock of update schedules and checkpoints. An offline iteration counts as an online one."""
        return self.offline_iteration * self.config.steps_per_iteration * get_world_size() + self.env_step

    def add_dataset(self, dataset: Dataset) -> None:
        """Move the episodes to an empty replay, and fit the encoder and the normalizers to them."""
        dataset.move_to(self.replay)
        self.logged_steps = dataset.step_count
        self._refresh_frame_cache()
        if self.encoder_updater:
            # It must be fitted before its outputs are normalized, however few steps were logged.
            self.logged_steps = max(self.logged_steps, self.encoder_updater.start_step)
            self.encoder_updater.update(self.inherited_steps, self.inherited_steps + self.logged_steps)
        observation_size = sum(spec.size for spec in self.replay.observation_specs)
        batch_size = min(math.ceil(MAX_NORMALIZER_VALUES / observation_size), MAX_NORMALIZER_STEPS)
        for steps, next_steps in iter_transitions(self.replay, batch_size):
            self.model.update_normalizers(
                steps.observation, next_steps.observation, next_steps.terminated, next_steps.reward
            )

    @torch.no_grad()
    def soften_policy(self, discrete_sizes: tuple[int, ...]) -> None:
        """Divide the logits of discrete actions, which changes no greedy action.

        A converged policy would never try the actions that a change to the env has made better.
        """
        for parameter in self.model.actor.linears[-1].parameters():
            parameter[: sum(discrete_sizes)] /= FINE_TUNING_TEMPERATURE

    def prepare_collection(self) -> dict[str, float]:
        """Set the novelty bonus. It is not saved, and search already reads it in collection."""
        if not self.exploration:
            return {}
        weight = self.exploration.set_bonus(self.model)
        self.wrap_graph.variant = self.model.novelty.is_enabled, self.model.novelty.is_snapped
        return {"novelty_weight": weight}

    def update_offline(self) -> Metrics:
        """Run the replay updates of one iteration, on the dataset alone."""
        config, start = self.config, self.total_step
        is_improving = self.offline_iteration >= config.offline.cloning_iterations
        self.offline_iteration += 1
        self._set_schedules(start)
        # An inherited policy is only anchored while the model is fitted: it may be better than the logs.
        self._set_cloning_share(config.offline.cloning_weight if is_improving else not config.init_from)
        metrics = self._run_replay_updates(
            self._count_model_updates(start), is_improving * self._count_synthetic_updates(start)
        )
        self.update_average(start)
        return metrics

    def update(self, rollout: Rollout) -> Metrics:
        """Learn from a new rollout, whose steps are already in replay."""
        start, encoder_start = self.total_step, self.inherited_steps + self.logged_steps + self.env_step
        step_count = int(all_reduce_sum(rollout.valid.sum()))
        self.env_step += step_count
        if self.exploration:
            self.exploration.update_progress(self.model, rollout)
        self._set_schedules(start)
        self._set_cloning_share(0)
        is_encoder_ready = not self.encoder_updater or encoder_start >= self.encoder_updater.start_step
        with self.timer.time_phase("policy"):
            self._update_normalizers(rollout)
            metrics = self.algorithm.update_from_rollout(rollout) if is_encoder_ready else {}
        if self.encoder_updater:
            with self.timer.time_phase(self.encoder_updater.name):
                metrics |= self.encoder_updater.update(encoder_start, encoder_start + step_count)
        metrics |= self._run_replay_updates(
            is_encoder_ready * self._count_model_updates(start),
            is_encoder_ready * self._count_synthetic_updates(start),
        )
        self.update_average(start)
        return metrics

    def update_average(self, start: int = 0) -> None:
        """Add the current weights, for the steps since `total_step` was `start`. From 0, they replace it."""
        if self.average:
            window = self.config.averaging_fraction * start
            self.average.update((self.total_step - start) / window if window else 1.0)

    def _run_replay_updates(self, num_model_updates: int, num_synthetic_updates: int) -> Metrics:
        """Update the world model, and train the policy on data that the model generates."""

        def update_policy() -> Metrics:
            metrics = self.algorithm.update_from_model(self.replay, num_synthetic_updates)
            self.algorithm.optimizer.finish_iteration()
            return metrics

        if self.overlapped_updater:
            with self.timer.time_phase("model_and_rehearse"):
                return self.overlapped_updater.update(num_model_updates, update_policy)
        with self.timer.time_phase("model"):
            metrics = self.model_updater.update(num_model_updates)
        with self.timer.time_phase("rehearse"):
            return metrics | update_policy()

    def _set_cloning_share(self, share: float) -> None:
        if self.cloning:
            self.cloning.share.fill_(share)

    def _set_schedules(self, step: int) -> None:
        config = self.config
        step += min(self.inherited_steps, MAX_INHERITED_DECAY * config.decay_steps)
        decay = (1 + step / config.decay_steps) ** -0.5 if config.decay_steps else 1.0
        self.model_updater.optimizer.learning_rate.fill_(config.model.learning_rate * decay)
        self.algorithm.optimizer.learning_rate.fill_(config.learning_rate * decay)
        self.algorithm.set_schedules(step, bool(self.exploration and self.exploration.critic_only_iterations))
        if self.model.ensemble:  # Online, a penalty would keep the agent as close to the logs as before.
            fade = self.env_step / (PENALTY_FADE_FRACTION * self.logged_steps) if self.logged_steps else 0
            self.model.ensemble.reward_factor.fill_(max(1 - fade, 0))

    def _update_normalizers(self, rollout: Rollout) -> None:
        transitions = rollout.steps.observation, rollout.next_steps.observation, rollout.next_steps.terminated
        self.model.update_normalizers(*tree_index(transitions, rollout.valid), rollout.next_steps.reward)
        self.model.update_categorical_weights(
            rollout.features, rollout.steps, rollout.next_steps, rollout.valid
        )

    def _count_due_updates(self, updates_per_step: float, start: int) -> int:
        """The number of updates that have become due since `total_step` was `start`."""
        rate = updates_per_step / get_world_size()
        boost = self.config.early_update_steps
        first, last = (
            math.floor(rate * (step - boost * math.expm1(-step / max(boost, 1))) + 1e-9)
            for step in (start, self.total_step)
        )
        return last - first

    def _count_model_updates(self, start: int) -> int:
        fixed_count = self.config.ppo.world_model_update_per_collect
        return (
            self._count_due_updates(self.config.model.replay_ratio, start)
            if fixed_count is None
            else fixed_count
        )

    def _count_synthetic_updates(self, start: int) -> int:
        config = self.config
        if self.total_step < config.warmup_steps:
            return 0
        return self._count_due_updates(
            config.synthetic_updates_per_iteration / config.steps_per_iteration, start
        )

    # State. The target network and replay's frame cache are not part of it: they follow from the weights.

    def get_optimizers(self) -> dict[str, Optimizer]:
        return {"policy_optimizer": self.algorithm.optimizer, "model_optimizer": self.model_updater.optimizer}

    def state_dict(self) -> StateDict:
        state = add_prefix("model", self.model.state_dict())
        for name, optimizer in self.get_optimizers().items():
            state |= add_prefix(name, optimizer.state_dict())
        if self.average:
            state |= add_prefix("average", self.average.model.state_dict())
        if self.exploration:
            state |= add_prefix("exploration", self.exploration.state_dict())
        generator_state = {
            "generator": self.generator.get_state(),
            "generator_device": self.generator.device.type,
        }
        return state | generator_state | {name: getattr(self, name) for name in COUNTER_NAMES}

    def load_state_dict(self, state: StateDict) -> None:
        """Replay must be restored first."""
        load_weights(self.model, select_prefix("model", state), "the checkpoint")
        for name, optimizer in self.get_optimizers().items():
            optimizer.load_state_dict(select_prefix(name, state))
        if self.average:
            load_weights(self.average.model, select_prefix("average", state), "the checkpoint")
        if self.exploration:
            copy_tensors(self.exploration.state_dict(), select_prefix("exploration", state))
        for name in COUNTER_NAMES:
            setattr(self, name, state[name])
        if state["generator_device"] == self.generator.device.type:
            self.generator.set_state(state["generator"])
        else:  # Each device type has its own generator algorithm.
            self.generator.manual_seed(self.generator.initial_seed() + self.total_step)
        self._refresh_frame_cache()

    def _refresh_frame_cache(self) -> None:
        if self.model.encoder.frame_cache_spec:
            self.replay.refresh_frame_cache(self.model.encoder.encode_frame)
