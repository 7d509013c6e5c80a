"""`export`: one step of an agent as an ONNX file."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from latentzero.core.action_tensors import to_env_tensors
from latentzero.core.errors import RunError, SettingError
from latentzero.core.extras import require_extra
from latentzero.core.pytree import tree_index, tree_leaves, tree_map, tree_stack
from latentzero.core.specs import MASK_KEY
from latentzero.inference.agent import Agent
from latentzero.inference.agent_file import load
from latentzero.inference.agent_state import AgentState
from latentzero.runs.serialization import write_atomically

OPSET_VERSION = 18


def export(
    agent: Agent | str | os.PathLike[str], out: str | os.PathLike[str] = "agent.onnx", *, batch: bool = False
) -> Path:
    """Write the agent's policy and action rule, without search, as one ONNX file. Return its path.

    Args:
        agent: An agent, an agent file or a run directory.
        out: Path of the ONNX file.
        batch: Give each input and output a leading axis of any size, with one row per episode.
    """
    require_extra("onnx", "Export")
    from onnxscript import optimizer

    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx":
        raise SettingError(f"out: expected a path ending in .onnx, got {path}")
    module = PolicyStepModule(agent if isinstance(agent, Agent) else load(agent, simulations=0), batch)
    inputs, specs, batch_axis = module.make_example_inputs(), module.agent.specs, torch.export.Dim("batch")
    shapes = (tuple({0: batch_axis} for _ in inputs),) if batch else None
    try:
        with _suppress_warnings(), torch.no_grad():
            # Without `strict`, `len(tensor)` would fix the batch size. With it, fewer custom encoders trace.
            traced = torch.export.export(
                module.eval(), tuple(inputs.values()), dynamic_shapes=shapes, strict=batch
            )
            program = torch.onnx.export(
                traced,
                input_names=list(inputs),
                output_names=[*(leaf.name for leaf in specs.actions.leaves), "next_memory"],
                dynamic_shapes=shapes,
                opset_version=OPSET_VERSION,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            # The full optimizer writes an invalid graph if one value is clamped to two ranges of size 1:
            # its rewrite to Clip names both bounds after that value.
            optimizer.fold_constants(program.model, onnx_shape_inference=True)
            optimizer.remove_unused_nodes(program.model)
    except RuntimeError as error:  # The base class of tracing and conversion errors.
        raise RunError(f"PyTorch cannot export this agent to ONNX opset {OPSET_VERSION}") from error
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold stack traces with local file paths.
    program.model.metadata_props.update(
        env=module.agent.config.env,
        action_rule=module.agent.action_rule,
        observation_paths=json.dumps({spec.name: spec.path for spec in specs.observations}),
        action_paths=json.dumps({leaf.name: leaf.path for leaf in specs.actions.leaves}),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, program.model_proto.SerializeToString())
    return path


class PolicyStepModule(nn.Module):
    """`Agent.act` as a pure function. With `is_batched`, each input and output has a leading batch axis.

    The `memory` input is the `AgentState` flattened to one vector. It is zero at the start of an episode,
    except that its last element, the noise seed, may be set.
    """

    def __init__(self, agent: Agent, is_batched: bool) -> None:
        super().__init__()
        self.model, self.is_batched = copy.deepcopy(agent.model).cpu().requires_grad_(False), is_batched
        self.agent = Agent(self.model, agent.specs, agent.config, 0, agent.action_rule)
        self.initial_state = self.agent.initial_state(1)
        # Strict tracing would otherwise translate the NumPy code that computes the constant bounds.
        self.to_env_tensors = torch.compiler.allow_in_graph(
            lambda action: to_env_tensors(agent.specs.actions, action)
        )

    def make_example_inputs(self) -> dict[str, Tensor]:
        """Return the arguments of `forward`, by ONNX input name."""
        specs = self.agent.specs
        inputs = {"memory": _flatten_state(self.initial_state)[0]}
        for spec in specs.observations:
            if spec.name in inputs:
                raise SettingError(
                    f"ONNX input names must be unique, got two observation leaves named {spec.name}"
                )
            inputs[spec.name] = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype))
        if specs.actions.has_discrete:
            inputs[MASK_KEY] = torch.ones(sum(specs.actions.discrete_sizes), dtype=torch.bool)
        # The exporter would treat a batch size of 1 as a constant.
        return tree_stack([inputs, inputs]) if self.is_batched else inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.is_batched:
            return self._step(*inputs)
        return tree_index(self._step(*tree_index(inputs, None)), 0)

    def _step(self, memory: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        specs, context = self.agent.specs, self.model.context
        chunks = iter(memory.split([leaf.numel() for leaf in tree_leaves(self.initial_state)], 1))
        state = tree_map(
            lambda leaf: next(chunks).reshape(-1, *leaf.shape[1:]).to(leaf.dtype, copy=True),
            self.initial_state,
        )
        observation = tuple(
            leaf - torch.tensor(spec.starts).view(spec.shape) if any(spec.starts) else leaf
            for spec, leaf in zip(specs.observations, inputs, strict=False)
        )
        next_state, _ = self.agent.step(
            state, observation, inputs[-1] if specs.actions.has_discrete else None
        )
        # Once the context is full, only episode_step modulo context matters. Wrapping it keeps it exactly
        # representable in float32.
        step = next_state.episode_step
        next_state = next_state._replace(episode_step=torch.where(step < 2 * context, step, step - context))
        return *self.to_env_tensors(next_state.action), _flatten_state(next_state)


def _flatten_state(state: AgentState) -> Tensor:
    return torch.cat([leaf.unsqueeze(-1).flatten(1).float() for leaf in tree_leaves(state)], 1)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings about its own internals and about unused optional packages."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
