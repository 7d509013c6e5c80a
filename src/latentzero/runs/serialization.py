"""Atomic file writes, and safetensors files with a format version, JSON metadata and a checksum."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from latentzero.core.errors import RunError, wrap_write_errors

FORMAT_VERSION = 2  # Shared by all tensor files and `run.json`. `runs.migrations` upgrades earlier versions.
TEMP_SUFFIX = ".partial"

type FileKind = Literal["agent", "checkpoint", "replay", "env_sample"]


class CorruptFileError(RunError):
    """A file is missing or unreadable, or its content differs from what was written."""


class TensorFile(NamedTuple):
    path: Path
    format_version: int
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or a power failure, `path` holds either its previous content or `content`."""
    temp_path = path.with_name(path.name + TEMP_SUFFIX)
    with wrap_write_errors(path):
        try:
            with temp_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temp_path.replace(path)
        finally:
            temp_path.unlink(missing_ok=True)
    # The rename is durable only after an fsync of the directory, which some file systems do not support.
    with suppress(OSError):
        directory_descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)


def check_format_version(path: Path, format_version: int) -> None:
    if format_version > FORMAT_VERSION:
        raise RunError(
            f"{path} has format version {format_version}, but this latentzero reads versions up to "
            f"{FORMAT_VERSION}. Upgrade latentzero."
        )
    if format_version < 1:
        raise CorruptFileError(
            f"{path} is corrupt: expected a format version of at least 1, got {format_version}"
        )


def compute_checksum(tensors: dict[str, Tensor], metadata_json: str) -> str:
    checksum = hashlib.sha256(metadata_json.encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)  # NumPy has no bfloat16.
    return checksum.hexdigest()


def save_tensors(path: Path, kind: FileKind, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    # Copy, because safetensors rejects tensors that share memory or are not contiguous.
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata_json = json.dumps(metadata)
    header = {
        "format": f"latentzero.{kind}",
        "format_version": str(FORMAT_VERSION),
        "metadata": metadata_json,
        "sha256": compute_checksum(tensors, metadata_json),
    }
    write_atomically(path, safetensors.torch.save(tensors, header))


def load_tensors(path: Path, kind: FileKind) -> TensorFile:
    """Read and verify a file without migrating it. No code in the file is executed."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != f"latentzero.{kind}":
                raise CorruptFileError(
                    f"{path} is not a latentzero {kind} file: expected format 'latentzero.{kind}', "
                    f"got {header.get('format')!r}"
                )
            check_format_version(path, format_version := int(header["format_version"]))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  (not a dict)
        metadata_json = header["description" if format_version == 1 else "metadata"]
        expected, actual = header["sha256"], compute_checksum(tensors, metadata_json)
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise CorruptFileError(f"{path} is corrupt, or is not a latentzero {kind} file: {error}") from None
    if actual != expected:
        raise CorruptFileError(f"{path} is corrupt: expected checksum {expected:.12}, got {actual:.12}")
    return TensorFile(path, format_version, tensors, json.loads(metadata_json))
