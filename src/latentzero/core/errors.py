"""User-facing errors. The command line prints their messages without a traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Extra -> its library, which pyproject.toml leaves out on Python 3.15 and later.
PYTHON_314_ONLY_EXTRAS = {"atari": "ale-py", "ray": "Ray"}


class LatentZeroError(Exception):
    """Base class of all user-facing errors."""


class SettingError(LatentZeroError, ValueError):
    """A config value, env id or space is invalid or unsupported."""


class EnvError(LatentZeroError, RuntimeError):
    """An env raised an exception, or returned a value that violates its spaces or the Gymnasium API."""


class RunError(LatentZeroError, RuntimeError):
    """A run directory, checkpoint or agent file is unusable, or training cannot continue."""


class MissingExtraError(LatentZeroError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)

    def __str__(self) -> str:
        feature, extra = self.args
        if extra in PYTHON_314_ONLY_EXTRAS and sys.version_info >= (3, 15):
            return (
                f"{feature} requires the '{extra}' extra, and {PYTHON_314_ONLY_EXTRAS[extra]} has no build "
                f"for Python {sys.version_info[0]}.{sys.version_info[1]}. Use Python 3.14. In the latentzero "
                f"checkout, run: python3.14 -m venv .venv-3.14 && .venv-3.14/bin/pip install '.[{extra}]'"
            )
        prerequisite = "Install SWIG and a C++ compiler to build it. " if extra == "box2d" else ""
        return (
            f"{feature} requires the '{extra}' extra. {prerequisite}"
            f"In the latentzero checkout, run: pip install '.[{extra}]'"
        )


@contextmanager
def wrap_write_errors(path: os.PathLike[str]) -> Iterator[None]:
    """Convert OSError to a RunError that names `path`, which the OSError for a full disk omits."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
