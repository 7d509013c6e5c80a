"""Digests of the user's env code, and the constants and names that it uses."""

import dis
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from latentzero.envs.registry import is_installed

# Bytecode differs between Python versions, so their digests have different keys and are never compared.
BYTECODE_TAG = f" (Python {sys.version_info.major}.{sys.version_info.minor})"


def compute_digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def is_table(value: Any) -> bool:
    """Return whether `value` is an array, a tensor or a data frame."""
    return hasattr(type(value), "__array__") and isinstance(getattr(value, "shape", None), tuple)


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        is_nested_code = isinstance(instruction.argval, CodeType)
        yield from _iter_instructions(instruction.argval) if is_nested_code else [instruction]


class CodeReader:
    """Follows the user's classes and functions to those that they name. Installed packages are skipped."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.values: dict[str, Any] = {}  # class attributes, globals and closure values
        self.assigned: set[str] = set()
        self.used_names: set[str] = set()  # attributes, parameters and string constants
        self.visited: set[type | FunctionType] = set()

    def read(self, name: str, value: Any) -> bool:
        """Return whether `value` is code."""
        if not isinstance(value, (type, FunctionType)):
            return False
        module_file = getattr(sys.modules.get(value.__module__), "__file__", None)
        if value not in self.visited and not (
            value.__module__ == "builtins" or (module_file and is_installed(Path(module_file)))
        ):
            self.visited.add(value)
            if isinstance(value, FunctionType):
                self._read_function(name, value)
            else:
                self._read_class(value)
        return True

    def _read_class(self, user_class: type) -> None:
        for base in user_class.__bases__:
            self.read(base.__name__, base)
        for name, value in list(vars(user_class).items()):
            is_incidental = name in ("render", "close", "metadata") or (
                name[:2] == "__" and name != "__init__"
            )
            if not is_incidental:
                function = value.fget if isinstance(value, property) else value
                self._read_value(f"{user_class.__name__}.{name}", function)

    def _read_function(self, name: str, function: FunctionType) -> None:
        namespace = dict(function.__globals__)
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                namespace[variable] = cell.cell_contents
        operations = []
        self.used_names.update(function.__code__.co_varnames)
        for instruction in _iter_instructions(function.__code__):
            opname, argument = instruction.opname, instruction.argval
            if isinstance(argument, str):
                self.used_names.add(argument)
            if opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                self.assigned.add(argument)
            if opname in ("LOAD_GLOBAL", "LOAD_DEREF") and argument in namespace:
                self._read_value(argument, namespace[argument])
            # Jump targets and NOPs depend on the layout, and a string constant may be a credential.
            if opname not in ("NOP", "EXTENDED_ARG"):
                is_number = opname != "LOAD_CONST" or isinstance(argument, (int, float))
                is_semantic = is_number and instruction.opcode not in (*dis.hasjump, *dis.haslocal)
                operations.append((opname, argument if is_semantic else None))
        self.digests[name + BYTECODE_TAG] = compute_digest(operations)

    def _read_value(self, name: str, value: Any) -> None:
        function = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        if self.read(name, function):
            return
        # A container under a lowercase name is often mutable state, such as a simulator or a log.
        if name.split(".")[-1].isupper() or np.isscalar(value):
            self.values[name] = value
        elif is_table(value):
            self.values[f"{name}.shape"] = value.shape
