"""Saving codecs as plain values and tensors, and rebuilding them by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bridgematch.data.codecs.autoencoder import Autoencoder
from bridgematch.data.codecs.base import Codec, CustomCodec, StoredCodec
from bridgematch.data.codecs.linear import LinearCodec
from bridgematch.data.codecs.pretrained import PretrainedCodec
from bridgematch.errors import InputError, lookup_option

CODECS: dict[str, Callable[..., StoredCodec]] = {
    codec.kind: codec for codec in (LinearCodec, Autoencoder, PretrainedCodec)
}


def get_codec_state(codec: StoredCodec) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the JSON header and the tensors from which `restore_codec` rebuilds `codec`."""
    return {"kind": codec.kind, "config": codec.config}, codec.state_dict()


def restore_codec(
    header: dict[str, Any], tensors: dict[str, Tensor], custom_codec: Codec | None = None
) -> StoredCodec:
    """Rebuild a stored codec.

    Args:
        header: The header from `get_codec_state`.
        tensors: The tensors from `get_codec_state`.
        custom_codec: The caller's codec, which is required if the model was fitted with one.

    Returns:
        The codec, frozen and in evaluation mode.
    """
    if header["kind"] == CustomCodec.kind:
        if custom_codec is None:
            raise InputError(
                "was trained with a custom codec. Pass it again: bm.load(path, codec=...), or "
                "own_codec=module:name on the command line."
            )
        return CustomCodec(header["config"]["shape"], custom_codec)
    with torch.device("meta"):  # The sizes in a corrupt header then allocate no memory.
        codec = lookup_option("codec", header["kind"], CODECS)(**header["config"])
    codec.load_state_dict(tensors, assign=True)
    return codec.eval().requires_grad_(False)
