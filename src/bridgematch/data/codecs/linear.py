"""Per-column standardisation and projection onto principal components.

    z = ((x − mean) / std) V

Unlike the `Scaling` of every model, this changes the transport cost.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from bridgematch.data.codecs.base import StoredCodec
from bridgematch.errors import InputError
from bridgematch.transforms.moments import compute_column_means, iterate_float64_blocks
from bridgematch.transforms.pca import fit_principal_components


class LinearCodec(StoredCodec):
    """The codec of `standardise=true` and `pca`.

    Args:
        shape: The shape of one sample, which has d elements.
        pca: The number k of principal components, or None to keep every column.

    Attributes:
        mean: The mean (d,).
        std: The standard deviations (d,), or ones.
        components: The principal components V (d, k), or None.
    """

    kind = "linear"
    dtype = torch.float64
    mean: Tensor
    std: Tensor
    components: Tensor | None

    def __init__(self, shape: tuple[int, ...], pca: int | None) -> None:
        super().__init__(shape, pca=pca)
        dim = math.prod(shape)
        self.register_buffer("mean", torch.zeros(dim, dtype=self.dtype))
        self.register_buffer("std", torch.ones(dim, dtype=self.dtype))
        self.register_buffer("components", torch.zeros(dim, pca, dtype=self.dtype) if pca else None)

    @classmethod
    def fit(cls, samples: Sequence[Tensor], standardise: bool, pca: int | None) -> Self:
        """Fit the codec to the pooled samples of all snapshots.

        Args:
            samples: The samples (n, ...) of each snapshot.
            standardise: Whether to divide each column by its standard deviation.
            pca: The number of principal components, or None to keep every column.

        Returns:
            The fitted codec.
        """
        matrices, row_count = [x.flatten(1) for x in samples], sum(map(len, samples))
        dim = matrices[0].shape[1]
        if pca and pca > min(dim, row_count):
            raise InputError(
                f"pca={pca}, but the data has only {dim} columns and {row_count} rows. "
                f"Set pca to at most {min(dim, row_count)}."
            )
        codec = cls(tuple(samples[0].shape[1:]), pca)
        means = [compute_column_means(x) for x in matrices]
        offsets = ((mean - means[0]) * len(x) for mean, x in zip(means, matrices, strict=True))
        codec.mean = means[0] + sum(offsets) / row_count
        if standardise:
            blocks = (block for x in matrices for block in iterate_float64_blocks(x))
            scatter = torch.stack([(block - codec.mean).square().sum(0) for block in blocks])
            std = (scatter.sum(0) / row_count).sqrt()
            codec.std = torch.where(std > 0, std, 1)
        if pca:
            codec.components = fit_principal_components(matrices, codec.mean, codec.std, pca)
        return codec

    @property
    def is_elementwise(self) -> bool:
        return self.components is None

    def compute_log_determinant(self) -> float:
        if self.components is not None and self.components.shape[1] < len(self.mean):
            return super().compute_log_determinant()
        return -float(self.std.log().sum())

    def _encode(self, x: Tensor) -> Tensor:
        z = (x.flatten(1) - self.mean) / self.std
        return z.view(x.shape) if self.components is None else z @ self.components

    def _decode(self, z: Tensor) -> Tensor:
        x = z.flatten(1) if self.components is None else z @ self.components.T
        return (x * self.std + self.mean).view(-1, *self.shape)
