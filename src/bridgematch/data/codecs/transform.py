"""The preprocessing that all segments of a bridge share: dequantisation, then the codecs."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Generator, Tensor

from bridgematch.data.codecs.base import StoredCodec
from bridgematch.transforms.base import ComposedTransform, Time, Transform
from bridgematch.transforms.column_support import ColumnSupport, Dequantisation

DIFFERENCE_STEP = 0.01  # of the central difference, which is exact for a linear codec


@dataclass(frozen=True)
class CodecTransform(Transform):
    """A codec as a transform, which does not depend on the time."""

    codec: StoredCodec

    def forward(self, x: Tensor, t: Time) -> Tensor:
        return self.codec.encode(x)

    def inverse(self, z: Tensor, t: Time) -> Tensor:
        return self.codec.decode(z)

    def log_abs_det_jacobian(self, z: Tensor, t: Time) -> Tensor:
        return z.new_full(z.shape[:1], self.codec.compute_log_determinant())

    def forward_vector(self, vector: Tensor, z: Tensor, t: Time) -> Tensor:
        x, step = self.codec.decode(z), DIFFERENCE_STEP * vector
        return (self.codec.encode(x + step) - self.codec.encode(x - step)) / (2 * DIFFERENCE_STEP)

    @property
    def is_elementwise(self) -> bool:
        return self.codec.is_elementwise


def compose_data_transform(
    codecs: Sequence[StoredCodec],
    column_support: ColumnSupport | None = None,
    generator: Generator | None = None,
) -> ComposedTransform:
    """Compose the transform from the data's units to latents.

    Args:
        codecs: The codecs, in the order of encoding.
        column_support: The support of a table. Without it, nothing is dequantised or quantised.
        generator: The source of the dequantisation noise. By default, torch's global generator.

    Returns:
        The composed transform.
    """
    dequantisation = [Dequantisation(column_support, generator)] if column_support else []
    return ComposedTransform([*dequantisation, *map(CodecTransform, codecs)])
