"""What an agent carries from one step to the next."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentzero.core.operation_replay import record_operations
from latentzero.core.pytree import tree_leaves, tree_map
from latentzero.core.step_batch import ObservationBatch
from latentzero.inference.batch_parsing import ParsedBatch
from latentzero.model.world_model import LatentState


class AgentState(NamedTuple):
    """The state of each of B episodes."""

    kv_cache: Tensor  # [B, context, kv_dim]
    action: Tensor  # [B, action_dim]: the previous action.
    episode_step: Tensor  # [B]: of the next observation.
    frame_history: Tensor | None  # [B, length, ...]: recent frame encodings, so each is computed only once.
    noise_counter: Tensor  # [B]: the number of sampled actions so far, modulo NOISE_PERIOD.
    noise_seed: Tensor  # [B]

    def restart_episodes(self, is_start: Tensor) -> AgentState:
        """Clear the context where `is_start` [B] is set. The noise continues, so that it does not repeat."""

        def clear(leaf: Tensor) -> Tensor:
            return leaf.masked_fill(is_start.view(-1, *[1] * (leaf.dim() - 1)), 0)

        # At `episode_step` 0, the model ignores `kv_cache` and `action`.
        episode_step, frame_history = tree_map(clear, (self.episode_step, self.frame_history))
        return self._replace(episode_step=episode_step, frame_history=frame_history)


class PredictState(NamedTuple):
    """The `state` of `Agent.predict`."""

    agent_state: AgentState
    features: Tensor  # [B, feature_dim]: those that the action was selected from.
    action_mask: Tensor | None
    is_batch: bool


StepFunction = Callable[[AgentState, ObservationBatch, Tensor | None], tuple[AgentState, LatentState]]


class RecordedStep(NamedTuple):
    observation: ObservationBatch  # `replay` reads these buffers.
    action_mask: Tensor | None
    replay: Callable[[], None]


class EpisodeBuffers:
    """The state and the inputs of one episode in fixed memory, so that its step can be replayed."""

    def __init__(self, state: AgentState) -> None:
        with torch.inference_mode(False):  # A recording cannot write to inference tensors.
            self.state = tree_map(torch.clone, state)
        self.recordings: dict[Hashable, RecordedStep] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must record its own steps: these recordings write to the original's memory."""
        return EpisodeBuffers, (self.state,)

    def start_episode(self, seed: int) -> None:
        for leaf in tree_leaves(self.state):
            leaf.zero_()
        self.state.noise_seed.fill_(seed)

    def run_step(self, step: StepFunction, batch: ParsedBatch) -> None:
        self._step_in_place(step, *batch.to_tensors(self.state.kv_cache.device))

    def replay_step(self, step: StepFunction, batch: ParsedBatch, variant: Hashable) -> None:
        """`run_step`, recorded at the first call for each `variant` of `step`."""
        key = variant, batch.action_mask is None
        if (recording := self.recordings.get(key)) is None:
            with torch.inference_mode(False):
                observation, action_mask = batch.to_tensors(self.state.kv_cache.device)
            replay = record_operations(partial(self._step_in_place, step, observation, action_mask)).replay
            self.recordings[key] = RecordedStep(observation, action_mask, replay)
            return
        for buffer, leaf in zip(recording.observation, batch.observation, strict=True):
            buffer.copy_(torch.from_numpy(leaf))
        if recording.action_mask is not None:
            recording.action_mask.copy_(torch.from_numpy(batch.action_mask))
        recording.replay()

    def _step_in_place(self, step: StepFunction, observation: ObservationBatch, mask: Tensor | None) -> None:
        next_state, _ = step(self.state, observation, mask)
        for buffer, value in zip(self.state, next_state, strict=True):
            if isinstance(buffer, Tensor) and isinstance(value, Tensor) and value is not buffer:
                buffer.copy_(value)
