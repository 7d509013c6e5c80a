"""Trains by self-play, and plays the result against minimax and random play, in both seats."""

import random
import tempfile
import time
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
from csv_output import Row, make_parser, write_rows
from tasks import ALL_ALGORITHMS, THREE_SEEDS

import latentzero

GAME_COUNT = 200
EVALUATION_SEED = 1_000
LONG_SEARCH_SIMULATIONS = 128


@dataclass
class Minimax:
    """Plays a game of `line_length` in a row, and breaks ties at random. A side is a bit set of its cells."""

    shape: tuple[int, int]
    line_length: int
    has_gravity: bool  # An action is a column if so, and a cell otherwise.
    depth: int  # in moves of either player
    values: dict[tuple[int, int, int], int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        rows, columns = map(range, self.shape)
        lines = []
        for row, column, (down, right) in product(rows, columns, [(0, 1), (1, 0), (1, 1), (1, -1)]):
            cells = [(row + i * down, column + i * right) for i in range(self.line_length)]
            if all(r in rows and c in columns for r, c in cells):
                lines.append(sum(1 << (r * len(columns) + c) for r, c in cells))
        grid = np.arange(len(rows) * len(columns)).reshape(self.shape)
        # For each action, the cells that it may fill, in order of preference.
        targets = grid[::-1].T if self.has_gravity else grid.reshape(-1, 1)
        self.targets = [[1 << cell for cell in cells] for cells in targets.tolist()]
        self.lines = {
            cell: [line for line in lines if line & cell] for cells in self.targets for cell in cells
        }

    def __call__(self, observation: dict[str, np.ndarray], action_mask: np.ndarray) -> int:
        planes = observation["observation"]
        own, other = (sum(1 << cell for cell in np.flatnonzero(planes[..., i]).tolist()) for i in (0, 1))
        values = self.get_action_values(own, other, self.depth)
        return random.choice([action for action, value in values.items() if value == max(values.values())])

    def get_action_values(self, own: int, other: int, depth: int) -> dict[int, int]:
        """A value is positive for a win within `depth` moves, and larger for an earlier one."""
        values = {}
        for action, cells in enumerate(self.targets):
            if cell := next((cell for cell in cells if not cell & (own | other)), 0):
                has_won = any((own | cell) & line == line for line in self.lines[cell])
                values[action] = depth if has_won else -self.get_value(other, own | cell, depth - 1)
        return values

    def get_value(self, own: int, other: int, depth: int) -> int:
        if depth and (key := (own, other, depth)) not in self.values:
            self.values[key] = max(self.get_action_values(*key).values(), default=0)
        return self.values[key] if depth else 0


class Game(NamedTuple):
    env_id: str
    minimax: Minimax
    steps: int
    seed_offset: int = 0  # Set once the game's results on THREE_SEEDS have led to a change in the code.


GAMES = {
    "tictactoe": Game(
        "pettingzoo.classic.tictactoe.tictactoe:env",
        Minimax((3, 3), 3, False, depth=9),
        20_000,
        seed_offset=100,
    ),
    "connect_four": Game(
        "pettingzoo.classic.connect_four.connect_four:env", Minimax((6, 7), 4, True, depth=4), 150_000
    ),
}


def measure_game(name: str, policy: str, seed: int) -> Row:
    game = GAMES[name]
    row: Row = {"game": name, "policy": policy, "seed": seed, "steps": game.steps}
    matches = {
        "random": (None, None),
        "minimax": (game.minimax, None),
        f"minimax_at_{LONG_SEARCH_SIMULATIONS}_simulations": (game.minimax, LONG_SEARCH_SIMULATIONS),
    }
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        run = latentzero.train(
            game.env_id,
            policy=policy,
            seed=seed,
            max_env_step=game.steps,
            eval_every=game.steps,
            threads=1,
            out=directory,
            quiet=True,
        )
        row["cpu_seconds"] = round(time.process_time() - start_time)
        for column, (opponent, simulations) in matches.items():
            agent = latentzero.load(run, simulations=simulations)
            result = latentzero.evaluate(agent, opponent=opponent, episodes=GAME_COUNT, seed=EVALUATION_SEED)
            row[column] = f"{result.wins} / {result.draws} / {result.losses}"
    return row


def main() -> None:
    parser = make_parser(__doc__, "self_play")
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--policies", nargs="+", default=ALL_ALGORITHMS)
    parser.add_argument("--seeds", nargs="+", type=int, help="default: each game's seeds")
    args = parser.parse_args()
    rows = (
        measure_game(name, policy, seed)
        for name, policy in product(args.games, args.policies)
        for seed in args.seeds or [seed + GAMES[name].seed_offset for seed in THREE_SEEDS]
    )
    write_rows(args.out, rows)


if __name__ == "__main__":
    main()
