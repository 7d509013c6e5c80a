"""The command-line interface. PyTorch is imported only when a command runs, so `--help` is fast."""

import io
import signal
import sys
import traceback
from collections.abc import Sequence

from latentzero.cli.parser import parse_arguments
from latentzero.core.errors import LatentZeroError, SettingError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # A pipe on Windows has a legacy encoding, which may lack a character of a path or an info key.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        args.handler(args)
    except (LatentZeroError, OSError) as error:
        if error.__cause__:  # the exception raised by the env's code
            traceback.print_exception(error.__cause__)
        print(f"latentzero: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
