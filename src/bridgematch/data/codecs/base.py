"""Codecs, which map samples to the latent space in which a bridge is fitted, and back."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from bridgematch.errors import UnsupportedError


class Codec(Protocol):
    """The interface of a custom codec. Any object with these two methods can be passed to `fit`."""

    def encode(self, x: Tensor) -> Tensor:
        """Encode a batch.

        Args:
            x: Float32 samples (n, *sample_shape).

        Returns:
            Float32 latents (n, *latent_shape).
        """

    def decode(self, z: Tensor) -> Tensor:
        """Decode a batch.

        Args:
            z: Float32 latents (n, *latent_shape).

        Returns:
            Float32 samples (n, *sample_shape).
        """


class StoredCodec(nn.Module):
    """A codec that a model file can hold. A subclass implements `_encode` and `_decode`.

    Args:
        shape: The shape of one sample before encoding.
        **config: The subclass's other constructor arguments, as JSON values.

    Attributes:
        kind: The name of the subclass in a model file.
        dtype: The type that the subclass computes in.
        elements_per_chunk: The number of sample elements that are processed at once.
        config: The arguments that rebuild the codec, before its `state_dict` is loaded.
        anchor: A scalar buffer, whose device is the codec's device.
    """

    kind: ClassVar[str]
    dtype: ClassVar[torch.dtype] = torch.float32
    elements_per_chunk: ClassVar[int] = 2**18
    anchor: Tensor

    def __init__(self, shape: tuple[int, ...], **config: Any) -> None:
        super().__init__()
        self.shape, self.config = tuple(shape), {"shape": list(shape), **config}
        self.register_buffer("anchor", torch.zeros(()))

    def encode(self, x: Tensor) -> Tensor:
        """Return the latents of samples `x` (n, *shape), with the device and type of `x`."""
        return self._apply_in_chunks(self._encode, x)

    def decode(self, z: Tensor) -> Tensor:
        """Return the samples (n, *shape) of latents `z`, with the device and type of `z`."""
        return self._apply_in_chunks(self._decode, z)

    @property
    def is_elementwise(self) -> bool:
        """Whether each latent element depends only on the same element of the sample."""
        return False

    def compute_log_determinant(self) -> float:
        """Return log |det ∂z/∂x|, which only an invertible linear codec has."""
        raise UnsupportedError(
            "log_prob is undefined with pca or a codec, which discard information. Call "
            "bridge.part().log_prob on latents from bridge.encode, or fit without pca and codec."
        )

    def _encode(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _decode(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _apply_in_chunks(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply `function` on the codec's device, and return the result like `x`."""
        if torch.compiler.is_exporting():  # The batch size is symbolic, so it cannot be split.
            return function(x.to(self.dtype)).to(x.dtype)
        chunks = x.split(max(1, self.elements_per_chunk // math.prod(self.shape)))
        with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
            return torch.cat(
                [function(chunk.to(self.anchor.device, self.dtype)).to(x) for chunk in chunks]
            )


class CustomCodec(StoredCodec):
    """Wraps the caller's codec. A model file records only that it exists, so `load` needs it again.

    Args:
        shape: The shape of one sample before encoding.
        codec: The caller's codec.
    """

    kind = "own"

    def __init__(self, shape: tuple[int, ...], codec: Codec) -> None:
        super().__init__(shape)
        self._wrapped = (codec,)  # A tuple keeps a module's weights out of `state_dict`.

    def _move_codec(self, device: torch.device) -> Codec:
        """Return the caller's codec, after moving it to `device` if it is a module."""
        (codec,) = self._wrapped
        if isinstance(codec, nn.Module):
            codec.to(device)
        return codec

    def _encode(self, x: Tensor) -> Tensor:
        return self._move_codec(x.device).encode(x)

    def _decode(self, z: Tensor) -> Tensor:
        return self._move_codec(z.device).decode(z)
