"""Opening a model file."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.series import SERIES_TYPE, SeriesModel
from bridgematch.data.codecs.base import Codec
from bridgematch.errors import InputError, add_error_context
from bridgematch.io.model_file import read_model, resolve_model_path
from bridgematch.runtime.devices import resolve_device

# A header with a valid checksum can still hold any JSON value in any position.
MALFORMED_STATE_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
)


def load(
    path: str | PathLike[str],
    network: nn.Module | None = None,
    *,
    codec: Codec | None = None,
    device: str | torch.device = "auto",
) -> Bridge | SeriesModel:
    """Open a model that `save` or `bridgematch train` wrote, in this or any earlier release.

    Loading verifies the file's checksum. It never unpickles, never imports a name from the file,
    and does not import Lightning.

    Args:
        path: A model file, or a directory that contains `model.safetensors`, such as a run.
        network: An instance of the custom network that the model was fitted with, if any. The file
            holds its weights but not its architecture. The instance is copied, and not modified.
        codec: The custom codec that the model was fitted with, if any. It is not in the file.
        device: The device to compute on: "cpu", "cuda", "cuda:N", or "auto" for CUDA if available.

    Returns:
        The `Bridge`, or the `SeriesModel` of `fit_series`.

    Raises:
        InputError: If the file is missing, corrupt or from a newer release, or if it needs a
            `network` or a `codec` that was not given.
    """
    path, device = resolve_model_path(path), resolve_device(device)
    with _report_invalid_file(path):
        state = read_model(path)
        is_series = state[0].get("type") == SERIES_TYPE
        model = (
            SeriesModel.from_state(state, network)
            if is_series
            else Bridge.from_state(state, network, codec)
        )
    return model.to(device)


def load_bridge(
    path: str | PathLike[str],
    network: nn.Module | None = None,
    *,
    codec: Codec | None = None,
    device: str | torch.device = "auto",
) -> Bridge:
    """Open a model file that must hold a `Bridge`. The arguments are those of `load`."""
    model = load(path, network, codec=codec, device=device)
    if not isinstance(model, Bridge):
        raise InputError(
            f"{path}: holds a time-series model, not a bridge. Open it with bm.load, and call "
            "its generate method."
        )
    return model


@contextmanager
def _report_invalid_file(path: Path) -> Iterator[None]:
    """Turn any error from malformed contents into an `InputError` that names `path`."""
    with add_error_context(path):
        try:
            yield
        except InputError:
            raise
        except MALFORMED_STATE_ERRORS as error:
            raise InputError(f"is not a valid bridgematch model ({error!r:.200}).") from error
