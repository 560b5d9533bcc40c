"""The checkpoint file, which is written atomically and read without executing any code."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from bridgematch.errors import InputError
from bridgematch.io.atomic import replace_atomically

CHECKPOINT_VERSION = 3


class SafeCheckpointIO(TorchCheckpointIO):
    """A Lightning plugin that writes atomically, and loads only tensors and plain values."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        checkpoint = checkpoint | {"bridgematch_version": CHECKPOINT_VERSION}
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        with replace_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch wraps the OSError of a full disk.
                raise error.__context__ or error from None

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = read_checkpoint(path)
        # With its elapsed time restored, the same `max_time` would stop a resumed fit at once.
        checkpoint.get("callbacks", {}).pop(Timer().state_key, None)
        return checkpoint


def build_corrupt_checkpoint_error(path: Path) -> InputError:
    """Return the error for a file that cannot be restored as a checkpoint."""
    return InputError(f"{path}: is corrupt, or is not a bridgematch checkpoint.")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Verify a checkpoint's checksums and version, and load it.

    Args:
        path: A file that `SafeCheckpointIO` wrote.

    Returns:
        The checkpoint, with its tensors on the CPU.
    """
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not verify them.
            is_compressed = any(e.compress_type != zipfile.ZIP_STORED for e in archive.infolist())
            if is_compressed or archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["bridgematch_version"])
    except PermissionError:
        raise
    except Exception as error:  # The unpickler raises exceptions of many types on invalid bytes.
        raise build_corrupt_checkpoint_error(path) from error
    if version > CHECKPOINT_VERSION:
        raise InputError(f"{path}: is from a newer release. Upgrade bridgematch.")
    # Lightning can import an instantiator that is named in the hyperparameters.
    return {key: value for key, value in checkpoint.items() if "hyper_parameters" not in str(key)}
