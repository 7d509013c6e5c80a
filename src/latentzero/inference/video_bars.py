"""The bar charts beside each frame of a video: the policy, the continuous action and the search."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from latentzero.core.action_specs import ActionLeaf, ActionSpec, DiscreteActionSpec
from latentzero.inference.agent import Agent
from latentzero.inference.video_types import Bar
from latentzero.model.world_model import LatentState

MAX_BARS = 8


def make_bars(
    agent: Agent, state: LatentState, action_mask: Tensor | None, action: np.ndarray
) -> dict[str, list[Bar]]:
    """Return the bar charts of one frame, by heading. `state` and `action_mask` have batch size 1."""
    spec, model = agent.specs.actions, agent.model
    probabilities = model.action_adapter.get_probabilities(model.policy(state.features, action_mask))
    charts = {
        "policy": list(_iter_probability_bars(spec, probabilities[0].cpu().numpy(), action)),
        "action": list(_iter_continuous_bars(spec, action))[:MAX_BARS],
    }
    if agent.planner:
        # Without a generator the search is deterministic, so this repeats the one that selected `action`.
        output = agent.planner.plan(state, action_mask)
        candidates = output.candidates.actions[0].cpu().numpy()
        visit_counts = output.search_output.visit_counts[0].tolist()
        charts["search visits"] = [
            Bar(
                _format_action(spec, row),
                count / agent.simulations,
                f"{count:.0f}",
                np.array_equal(row, action),
            )
            for row, count in zip(candidates, visit_counts, strict=True)
        ]
    return {heading: _select_top_bars(bars) for heading, bars in charts.items() if bars}


def _iter_probability_bars(spec: ActionSpec, probabilities: np.ndarray, action: np.ndarray) -> Iterator[Bar]:
    for leaf in spec.leaves:
        if isinstance(leaf.spec, DiscreteActionSpec):
            rows = np.split(probabilities[leaf.mask_columns], leaf.spec.offsets[1:])
            for dim, (start, selected_index) in enumerate(
                zip(leaf.spec.starts, action[leaf.columns].tolist(), strict=True)
            ):
                prefix = f"{_format_dimension(leaf, dim)}: " if spec.action_dim > 1 else ""
                for index, probability in enumerate(rows[dim].tolist()):
                    yield Bar(
                        f"{prefix}{start + index}", probability, f"{probability:.0%}", index == selected_index
                    )


def _iter_continuous_bars(spec: ActionSpec, action: np.ndarray) -> Iterator[Bar]:
    for leaf in spec.leaves:
        if leaf.spec.has_continuous:
            fractions = ((np.tanh(action[leaf.columns]) + 1) / 2).tolist()
            for dim, value in enumerate(_decode_leaf(leaf, action)):
                text = f"{value:.2f}" if isinstance(value, float) else str(value)
                yield Bar(_format_dimension(leaf, dim), fractions[dim], text, True)


def _decode_leaf(leaf: ActionLeaf, action: np.ndarray) -> list[float | int]:
    return np.ravel(leaf.spec.decode(action[leaf.columns])).tolist()


def _format_dimension(leaf: ActionLeaf, dim: int) -> str:
    """Labels are short, so only the leaf's last key appears."""
    key = str(leaf.path[-1])[:5] if leaf.path else ""
    return key if key and leaf.spec.action_dim == 1 else f"{key} {dim}".lstrip()


def _format_action(spec: ActionSpec, action: np.ndarray) -> str:
    values = [value for leaf in spec.leaves for value in _decode_leaf(leaf, action)]
    return " ".join(f"{value:.2g}" if isinstance(value, float) else str(value) for value in values)


def _select_top_bars(bars: list[Bar]) -> list[Bar]:
    """Keep up to `MAX_BARS` bars in their original order, preferring selected bars and then the longest."""
    ranking = sorted(range(len(bars)), key=lambda i: (bars[i].is_selected, bars[i].fraction), reverse=True)
    return [bars[i] for i in sorted(ranking[:MAX_BARS])]
