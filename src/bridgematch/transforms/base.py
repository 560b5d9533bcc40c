"""The interface of every preprocessing step, and the composition of several steps.

A transform maps a sample x at time t to model coordinates z = f_t(x). For f = f_k ∘ … ∘ f_1,

    f⁻¹ = f_1⁻¹ ∘ … ∘ f_k⁻¹,        log |det ∂z/∂x| = Σ_i log |det ∂z_i/∂z_{i−1}|

so the density of x is log p(x) = log p(z) + log |det ∂z/∂x|.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

type Time = float | Tensor  # A tensor (n,) holds one time for each sample.


class Transform(ABC):
    """An invertible map from data to model coordinates, which may depend on the time in [0, 1]."""

    @abstractmethod
    def forward(self, x: Tensor, t: Time) -> Tensor:
        """Map samples to model coordinates.

        Args:
            x: Samples at time `t`, (n, ...).
            t: The time, as a float or a tensor (n,).

        Returns:
            The transformed samples z, (n, ...).
        """

    @abstractmethod
    def inverse(self, z: Tensor, t: Time) -> Tensor:
        """Map samples back from model coordinates.

        Args:
            z: Transformed samples at time `t`, (n, ...).
            t: The time, as a float or a tensor (n,).

        Returns:
            The samples x, (n, ...).
        """

    @abstractmethod
    def log_abs_det_jacobian(self, z: Tensor, t: Time) -> Tensor:
        """Compute log |det ∂z/∂x|.

        Args:
            z: Transformed samples at time `t`, (n, ...).
            t: The time, as a float or a tensor (n,).

        Returns:
            One value for each sample, (n,).
        """

    @abstractmethod
    def forward_vector(self, vector: Tensor, z: Tensor, t: Time) -> Tensor:
        """Map a displacement of x to model coordinates.

        Args:
            vector: A displacement or a velocity in the coordinates of x, (n, ...).
            z: The transformed samples at which the Jacobian is evaluated, (n, ...).
            t: The time, as a float or a tensor (n,).

        Returns:
            The product (∂z/∂x) `vector`, with the shape of `z`.
        """

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of z depends only on the same element of x."""
        return True


@dataclass(frozen=True)
class ComposedTransform(Transform):
    """Several transforms, which `forward` applies in order. With none, it is the identity."""

    transforms: Sequence[Transform]

    def forward(self, x: Tensor, t: Time) -> Tensor:
        for transform in self.transforms:
            x = transform.forward(x, t)
        return x

    def inverse(self, z: Tensor, t: Time) -> Tensor:
        for transform in reversed(self.transforms):
            z = transform.inverse(z, t)
        return z

    def log_abs_det_jacobian(self, z: Tensor, t: Time) -> Tensor:
        total = z.new_zeros(len(z))
        for transform, output in self._compute_outputs(z, t):
            total = total + transform.log_abs_det_jacobian(output, t)
        return total

    def forward_vector(self, vector: Tensor, z: Tensor, t: Time) -> Tensor:
        for transform, output in self._compute_outputs(z, t):
            vector = transform.forward_vector(vector, output, t)
        return vector

    @property
    def is_elementwise(self) -> bool:
        return all(transform.is_elementwise for transform in self.transforms)

    def _compute_outputs(self, z: Tensor, t: Time) -> list[tuple[Transform, Tensor]]:
        """Pair each transform with its own output, given the last output `z`."""
        outputs = [z]
        for transform in reversed(self.transforms[1:]):
            outputs.insert(0, transform.inverse(outputs[0], t))
        return list(zip(self.transforms, outputs, strict=False))


def broadcast_time(t: Time, x: Tensor) -> Time:
    """Reshape per-sample times so that they broadcast against samples.

    Args:
        t: A float, which is returned unchanged, or a tensor (n,).
        x: Samples (n, ...).

    Returns:
        `t`, as a float or as a float64 tensor (n, 1, ..., 1) on the device of `x`.
    """
    if not isinstance(t, Tensor):
        return t
    return t.to(x.device).double().reshape(-1, *[1] * (x.ndim - 1))
