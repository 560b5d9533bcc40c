"""The model file: safetensors, with a JSON header and a SHA-256 checksum in its metadata."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from bridgematch.errors import InputError
from bridgematch.io.atomic import write_bytes_atomically

FORMAT_NAME = "bridgematch"
FORMAT_VERSION = 3
MODEL_FILE_NAME = "model.safetensors"


def resolve_model_path(path: str | PathLike[str]) -> Path:
    """Return `path` with `~` expanded, or the model file inside it if it is a directory."""
    path = Path(path).expanduser()
    return path / MODEL_FILE_NAME if path.is_dir() else path


def write_model(path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write a model file atomically.

    Args:
        path: The file to write.
        header: JSON values.
        tensors: The tensors by name, on any device.
    """
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    header_text = json.dumps(header)
    metadata = {
        "format": FORMAT_NAME,
        "format_version": str(FORMAT_VERSION),
        "header": header_text,
        "sha256": compute_checksum(header_text, tensors),
    }
    write_bytes_atomically(path, save(tensors, metadata))


def read_model(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read a model file, and verify its format version and its checksum.

    Args:
        path: The file to read.

    Returns:
        The header and the CPU tensors, as they were written.

    Raises:
        InputError: If the file is missing, corrupt or too new. The caller adds the path.
    """
    if not path.is_file():
        raise InputError("no such model file.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata)
            # The file is memory-mapped, so without a copy a later change to it would reach them.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError("is corrupt, truncated, or not a bridgematch model file.") from error
    header_text = metadata.get("header", "")
    if metadata.get("sha256") != compute_checksum(header_text, tensors):
        raise InputError("is corrupt: its checksum does not match its contents.")
    return json.loads(header_text), tensors


def compute_checksum(text: str, tensors: dict[str, Tensor]) -> str:
    """Hash a text and named tensors.

    Args:
        text: Any text, such as the JSON header.
        tensors: Tensors by name. Their names, types, shapes and bytes are hashed.

    Returns:
        The hexadecimal SHA-256 digest.
    """
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_format(metadata: dict[str, str]) -> None:
    """Raise `InputError` unless `metadata` declares a format version that this release reads."""
    version = metadata.get("format_version", "")
    if metadata.get("format") != FORMAT_NAME or not version.isdecimal():
        raise InputError("is a safetensors file, but not a bridgematch model.")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"has format version {version}, which is newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade bridgematch."
        )
