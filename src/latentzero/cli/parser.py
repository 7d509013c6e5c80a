"""The commands' arguments and help."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import latentzero
from latentzero.cli import commands
from latentzero.config import parsing
from latentzero.config.schema import Config
from latentzero.core.errors import SettingError

AGENT_HELP = "An agent file, or a run directory to use its latest agent."
OPPONENT_HELP = "In a two-player game, an agent file or run directory to evaluate against."
# The settings that --help lists, with their metavars. --help-all lists the others too.
COMMON_SETTINGS = {
    "policy": "NAME",
    "env_kwargs": "JSON",
    "eval_env": "ID",
    "dataset": "ID",
    "init_from": "RUN",
    "seed": "N",
    "max_env_step": "N",
    "stop_value": "X",
    "out": "DIRECTORY",
    "device": "NAME",
    "context": "N",
}
TRAIN_EPILOG = """\
examples:
  latentzero train CartPole-v1 --policy unizero_ppo --stop-value 475
  latentzero train my_env:Maze-v0 --policy unizero --env-kwargs '{"size": 9}'
  latentzero train --config settings.toml --seed 1 --out runs/second

Defaults are in brackets. Some depend on the env's spaces: see docs/settings.md."""
SWEEP_EPILOG = """\
examples:
  latentzero sweep CartPole-v1 --max-env-step 10000
  latentzero sweep CartPole-v1 --policies unizero_ppo --context 4 16

Every setting accepts several values. Defaults are in brackets."""


def to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_train_arguments(parser: argparse.ArgumentParser, show_all: bool, accept_lists: bool = False) -> None:
    """Add a flag per config field. Values remain strings until `parsing.validate_config` converts them."""
    env_help = Config.model_fields["env"].description
    parser.add_argument("env", nargs="*" if accept_lists else "?", default=argparse.SUPPRESS, help=env_help)
    parser.add_argument("--help-all", action="help", help="Show this help with every setting.")
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. Flags override it.")
    parser.add_argument("--overwrite", action="store_true", help="Delete an existing run and start again.")
    parser.add_argument("--quiet", action="store_true", help="Disable progress output.")
    groups = {"": parser.add_argument_group("settings")}
    groups |= {name: parser.add_argument_group(name) for name in sorted(parsing.SECTION_NAMES)}
    for name, field in parsing.iter_fields():
        if name == "env" or (accept_lists and name in ("policy", "seed", "out")):
            continue
        section, dot, key = name.rpartition(".")
        default = "" if field.is_required() or field.default in (None, {}) else f" [{field.default}]"
        is_shown = show_all or name in COMMON_SETTINGS
        help_text = f"{field.description}{default}".replace("%", "%%") if is_shown else argparse.SUPPRESS
        add_argument = partial(groups[section].add_argument, dest=name, default=argparse.SUPPRESS)
        if field.annotation in (bool, bool | None):
            add_argument(
                to_flag(name),
                nargs="*" if accept_lists else "?",
                const=None if accept_lists else True,
                metavar="BOOL",
                help=help_text,
            )
            add_argument(to_flag(f"{section}{dot}no_{key}"), action="store_false", help=argparse.SUPPRESS)
        else:
            metavar = COMMON_SETTINGS.get(name, "X")
            add_argument(to_flag(name), nargs="+" if accept_lists else None, metavar=metavar, help=help_text)


def _add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add_list_argument = partial(parser.add_argument, nargs="+", default=argparse.SUPPRESS)
    add_list_argument(
        "--policies", "--policy", dest="policy", metavar="P", help="Default: unizero_ppo unizero."
    )
    add_list_argument("--seeds", "--seed", dest="seed", metavar="N", help="Default: 0 1 2.")
    parser.add_argument(
        "--out",
        default=argparse.SUPPRESS,
        metavar="DIRECTORY",
        help="Parent of the run directories. Default: runs/ENV-sweep.",
    )
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="Maximum concurrent runs. Default: derived from the CPU count."
    )
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="Train on this Ray cluster, and sync the run directories to --out."
    )


def _add_env_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", metavar="ID", help="Env id to use. Default: that of the run.")
    parser.add_argument(
        "--env-kwargs",
        metavar="JSON",
        help="Keyword arguments for the env. They override those of the run.",
    )


def _add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", help=AGENT_HELP)
    parser.add_argument(
        "--simulations", type=int, metavar="N", help="Search simulations per action. 0 disables search."
    )
    _add_env_arguments(parser)


def _add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    _add_agent_arguments(parser)
    add_integer = partial(parser.add_argument, type=int, metavar="N")
    add_integer("--episodes", help="Number of episodes. Default: the run's n_evaluator_episode.")
    add_integer("--seed", help="Seed of the episodes. Default: the run's seed.")
    parser.add_argument("--opponent", metavar="AGENT", help=f"{OPPONENT_HELP} Default: random play.")
    parser.add_argument(
        "--video", metavar="FILE", help="Record the first episode to a .gif, .webp or .png file."
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object, with every return.")


def _add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="A run directory.")
    parser.add_argument("dataset_id", help="The new dataset's id, such as warehouse/logs-v0.")
    _add_env_arguments(parser)


def build_parser(show_all_settings: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="latentzero", description=latentzero.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"latentzero {latentzero.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_subcommand(
        name: str, handler: Callable[[argparse.Namespace], None], summary: str, **kwargs: Any
    ) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **kwargs,
        )
        subparser.set_defaults(handler=handler)
        return subparser

    train = add_subcommand(
        "train",
        commands.run_train,
        "Train an agent. Repeating the command resumes the run.",
        usage="latentzero train ENV --policy {unizero_ppo,unizero} [settings]",
        epilog=TRAIN_EPILOG,
    )
    _add_train_arguments(train, show_all_settings)
    train.add_argument("--opponent", metavar="AGENT", help=OPPONENT_HELP)

    _add_eval_arguments(add_subcommand("eval", commands.run_eval, "Evaluate a trained agent."))

    play = add_subcommand("play", commands.run_play, "Play a two-player game against an agent.")
    _add_agent_arguments(play)
    play.add_argument("--seat", type=int, choices=(0, 1), default=0, help="Your seat. [%(default)s]")
    play.add_argument("--seed", type=int, metavar="N", help="Seed of the game. Default: a random one.")

    sweep = add_subcommand(
        "sweep",
        commands.run_sweep,
        "Train each combination of policies, seeds and settings, or resume them.",
        usage="latentzero sweep ENV [--policies P ...] [--seeds N ...] [--out DIRECTORY] [settings]",
        epilog=SWEEP_EPILOG,
    )
    _add_sweep_arguments(sweep)
    sweep.add_argument("--opponent", metavar="AGENT", help=OPPONENT_HELP)
    _add_train_arguments(sweep, show_all_settings, accept_lists=True)

    report = add_subcommand(
        "report", commands.run_report, "Compare finished or unfinished runs in HTML, PNG and CSV files."
    )
    report.add_argument("runs", nargs="+", help="Run directories, or their parent directories.")
    report.add_argument("--out", default="report.html", metavar="FILE", help="The HTML file. [%(default)s]")
    report.add_argument("--threshold", type=float, metavar="X", help="The return that counts as solved.")

    export = add_subcommand(
        "export", commands.run_export, "Export an agent to one ONNX file, to run without PyTorch."
    )
    export.add_argument("agent", help=AGENT_HELP)
    export.add_argument("--out", default="agent.onnx", metavar="FILE", help="The ONNX file. [%(default)s]")
    export.add_argument(
        "--batch", action="store_true", help="Give the inputs and outputs a batch dimension of any size."
    )
    _add_dataset_arguments(
        add_subcommand(
            "export-dataset", commands.run_export_dataset, "Write a run's replay as a local Minari dataset."
        )
    )
    return parser


def _format_unknown_argument_error(argument: str, args: argparse.Namespace) -> str:
    """The message omits the values of flags, which may be credentials."""
    if argument.startswith("--"):
        argument = argument.partition("=")[0]
    elif getattr(args, "env_kwargs", None):
        return "unexpected argument. If it is a part of --env-kwargs, put the whole JSON object in quotes."
    if args.handler not in (commands.run_train, commands.run_sweep) or not argument.startswith("--"):
        return f"unexpected argument {argument}"
    name = argument.lstrip("-").replace("-", "_")
    if name in parsing.FIELD_NAMES:
        return f"{argument}: expected the spelling {to_flag(name)}"
    return f"{argument}: {parsing.format_unknown_key_error(name).partition(': ')[2]}"


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Return the arguments, with the command's function as `handler`."""
    args, unknown_args = build_parser(show_all_settings="--help-all" in argv).parse_known_args(argv)
    if unknown_args:
        raise SettingError(_format_unknown_argument_error(unknown_args[0], args))
    return args
