"""The handler of each command: it calls the public API and prints the result."""

import json
import shlex
import sys
from argparse import Namespace
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

import latentzero
from latentzero.config import parsing

if TYPE_CHECKING:
    from latentzero.inference.evaluation import Evaluation


def _collect_overrides(args: Namespace) -> parsing.FlatConfig:
    """Merge the `--config` file with the flags, which take precedence."""
    flag_values = {name: value for name, value in vars(args).items() if name in parsing.FIELD_NAMES}
    return (parsing.read_config_file(args.config) if args.config else {}) | flag_values


def run_train(args: Namespace) -> None:
    overrides = _collect_overrides(args)
    parsing.validate_config(overrides)  # Report an invalid config before the slow import of PyTorch.
    latentzero.train(overwrite=args.overwrite, quiet=args.quiet, opponent=args.opponent, **overrides)


def run_sweep(args: Namespace) -> None:
    # A boolean flag without a value is parsed as [], and means True.
    valueless_flags: parsing.FlatConfig = {name: True for name, value in vars(args).items() if value == []}
    runs = latentzero.sweep(
        jobs=args.jobs,
        ray=args.ray,
        opponent=args.opponent,
        overwrite=args.overwrite,
        quiet=args.quiet,
        **_collect_overrides(args) | valueless_flags,
    )
    if not args.quiet:
        sweep_directory = shlex.quote(str(runs[0].path.parent))
        print(f"To compare the runs: latentzero report {sweep_directory}", file=sys.stderr)


def run_eval(args: Namespace) -> None:
    agent = latentzero.load(args.agent, simulations=args.simulations)
    if args.video:
        episode_return = latentzero.record(
            agent, args.video, args.env, env_kwargs=args.env_kwargs, seed=args.seed
        )
        print(f"Wrote {args.video}, an episode with return {episode_return:.5g}", file=sys.stderr)
    result = latentzero.evaluate(
        agent,
        args.env,
        env_kwargs=args.env_kwargs,
        episodes=args.episodes,
        seed=args.seed,
        opponent=args.opponent,
    )
    print(json.dumps({"mean": result.mean, **result.to_record()}) if args.json else format_evaluation(result))


def format_evaluation(result: Evaluation) -> str:
    returns, lengths = result.returns, result.lengths
    truncation_note = f"; {result.capped} truncated at the step limit" if result.capped else ""
    lines = [
        f"mean return {result.mean:.5g} over {len(returns)} episodes "
        f"(std {pstdev(returns):.3g}, min {min(returns):.5g}, max {max(returns):.5g}{truncation_note})",
        f"mean length {fmean(lengths):.5g} steps (min {min(lengths)}, max {max(lengths)})",
    ]
    if result.wins is not None:
        lines.append(f"{result.wins} wins, {result.draws} draws, {result.losses} losses")
    if result.success_rate is not None:
        lines.append(f"success rate {100 * result.success_rate:.3g}%")
    last_info = result.info or {}
    for key, step_mean in (result.info_mean or {}).items():
        last_step = f", {last_info[key]:.5g} at the last step" if key in last_info else ""
        lines.append(f"info[{key!r}]: mean {step_mean:.5g} per step{last_step}")
    return "\n".join(lines)


def run_play(args: Namespace) -> None:
    agent = latentzero.load(args.agent, simulations=args.simulations)
    latentzero.play(agent, args.env, env_kwargs=args.env_kwargs, seat=args.seat, seed=args.seed)


def run_report(args: Namespace) -> None:
    print(*latentzero.report(*args.runs, out=args.out, threshold=args.threshold), sep="\n")


def run_export_dataset(args: Namespace) -> None:
    env_kwargs = parsing.parse_env_kwargs(args.env_kwargs)
    print(latentzero.export_dataset(args.run, args.dataset_id, args.env, env_kwargs=env_kwargs))


def run_export(args: Namespace) -> None:
    agent = latentzero.load(args.agent, simulations=0)
    print(latentzero.export(agent, args.out, batch=args.batch))
    if agent.config.evaluation_simulations:
        print(
            "The exported policy acts without search. To evaluate it, run eval with --simulations 0.",
            file=sys.stderr,
        )
