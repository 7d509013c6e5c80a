"""Evaluation in a two-player game: matches against random play, earlier agents and the user's opponent."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from latentzero.core.errors import wrap_write_errors
from latentzero.core.specs import EnvSpecs
from latentzero.envs.episode_stats import EpisodeStats
from latentzero.envs.timestep import BatchedEnv
from latentzero.inference.agent import Agent
from latentzero.inference.agent_file import read_agent_file, save_agent
from latentzero.inference.evaluation import Evaluation, OpponentLike, make_opponent, summarize_match
from latentzero.inference.matches import Player, make_player, play_match
from latentzero.runs.run_directory import OPPONENT_DIRECTORY
from latentzero.runs.serialization import CorruptFileError

SNAPSHOT_FACTOR = 1.3  # An agent is kept as an opponent each time that the env step has grown by this factor.
EARLIER_AGENT_COUNT = 2  # The newest snapshots, which each evaluation plays.
MAX_OPENING_MOVES = 2
ELO_SCALE = 400  # A lead of this many points means odds of 10 to 1.


class Snapshot(NamedTuple):
    env_step: int
    rating: float


class Match(NamedTuple):
    kind: str  # of opponent: "random", "earlier" or "opponent"
    opponent_rating: float
    games: list[EpisodeStats]
    capped_count: int


def compute_rating(matches: list[Match]) -> float:
    """Return the Elo rating at which the expected points equal the scored ones.

    One draw is added to each match, so that the rating is finite after only wins or only losses.
    """
    returns = [game.episode_return for match in matches for game in match.games]
    points = sum(1 + (value > 0) - (value < 0) for value in returns) / 2 + len(matches) / 2
    ratings = [match.opponent_rating for match in matches]
    low, high = min(ratings) - 10 * ELO_SCALE, max(ratings) + 10 * ELO_SCALE
    while high - low > 1e-3:
        rating = (low + high) / 2
        expected_points = sum(
            (len(match.games) + 1) / (1 + 10 ** ((match.opponent_rating - rating) / ELO_SCALE))
            for match in matches
        )
        low, high = (rating, high) if expected_points < points else (low, rating)
    return round(high, 1)


def make_league(specs: EnvSpecs, run_path: Path, opponent: OpponentLike | None) -> League | None:
    """Return None for an env with one player."""
    opponent_player = None if opponent is None else make_opponent(specs, opponent)
    return League(run_path / OPPONENT_DIRECTORY, opponent_player) if specs.is_game else None


class League:
    def __init__(self, snapshot_directory: Path, opponent: Player | None) -> None:
        self.snapshot_directory, self.opponent = snapshot_directory, opponent
        self.snapshots: list[Snapshot] = []
        self.opponent_rating: float | None = (
            None  # It is not stored: a resumed run may have another opponent.
        )

    def evaluate(
        self, agent: Agent, envs: BatchedEnv, env_step: int, step_limit: int, on_step: Callable[[], None]
    ) -> tuple[Evaluation, list[int]]:
        """Return the match against the user's opponent, or else random play, and the lengths of all games."""
        config = agent.config
        play = partial(
            play_match,
            envs=envs,
            num_games=config.n_evaluator_episode,
            seed=config.seed,
            step_limit=step_limit,
            on_step=on_step,
        )
        player, random_player = make_player(agent.specs, agent), make_player(agent.specs, None)
        matches = [Match("random", 0.0, *play(player, random_player))]
        if self.opponent:
            if self.opponent_rating is None:
                self.opponent_rating = compute_rating(
                    [Match("random", 0.0, *play(self.opponent, random_player))]
                )
            matches.append(Match("opponent", self.opponent_rating, *play(player, self.opponent)))
        evaluation = summarize_match(matches[-1].games, matches[-1].capped_count)
        earlier_snapshots = [snapshot for snapshot in self.snapshots if snapshot.env_step < env_step]
        for snapshot in earlier_snapshots[-EARLIER_AGENT_COUNT:]:
            with suppress(CorruptFileError):  # Training does not depend on it, so it may have been deleted.
                earlier_player = make_player(agent.specs, self._load_snapshot(snapshot, agent))
                result = play(player, earlier_player, max_opening_moves=MAX_OPENING_MOVES)
                matches.append(Match("earlier", snapshot.rating, *result))
        rating = compute_rating(matches)
        if not self.snapshots or env_step >= SNAPSHOT_FACTOR * self.snapshots[-1].env_step:
            self._save_snapshot(Snapshot(env_step, rating), agent)
        lengths = [game.length for match in matches for game in match.games]
        return evaluation._replace(matches=_count_outcomes(matches), rating=rating), lengths

    def _get_path(self, snapshot: Snapshot) -> Path:
        return self.snapshot_directory / f"agent-{snapshot.env_step:012d}.safetensors"

    def _save_snapshot(self, snapshot: Snapshot, agent: Agent) -> None:
        with wrap_write_errors(self.snapshot_directory):
            self.snapshot_directory.mkdir(exist_ok=True)
        save_agent(agent, self._get_path(snapshot), snapshot.env_step)
        self.snapshots.append(snapshot)

    def _load_snapshot(self, snapshot: Snapshot, agent: Agent) -> Agent:
        model = copy.deepcopy(agent.model)  # Unlike `load`, this keeps a custom encoder.
        model.load_state_dict(read_agent_file(self._get_path(snapshot)).tensors)
        return Agent(model, agent.specs, agent.config, action_rule=agent.action_rule)

    def state_dict(self) -> dict[str, Any]:
        return {"snapshots": list(self.snapshots)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.snapshots = [Snapshot(*fields) for fields in state["snapshots"]]


def _count_outcomes(matches: list[Match]) -> dict[str, dict[str, int]]:
    counts = {}
    for kind in dict.fromkeys(match.kind for match in matches):
        summary = summarize_match(
            [game for match in matches if match.kind == kind for game in match.games], 0
        )
        counts[kind] = {name: getattr(summary, name) for name in ("wins", "draws", "losses")}
    return counts
