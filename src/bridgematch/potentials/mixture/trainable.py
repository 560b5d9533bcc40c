"""The parameters of a mixture potential, scaled so that one learning rate suits them all."""

import torch
from torch import Tensor, nn

from bridgematch.potentials.mixture.initialisation import InitialPotential
from bridgematch.potentials.mixture.potential import MixturePotential
from bridgematch.runtime.stored_keys import KeyedModule

# The change in a component's mean or axes per unit of a parameter, in its standard deviations.
PARAMETER_SCALE = 0.7
# Each axis rotates in d − 1 planes, whose steps add up, so angles shrink as 1/√d above this.
MAX_UNSCALED_ROTATION_DIM = 6


class TrainablePotential(KeyedModule):
    """Differences from an initial potential, each relative to its own component's size.

    A unit change of any parameter moves a component's distribution by about its own standard
    deviation, whatever that deviation and ε are. Calling the module returns the current potential.

    Args:
        initial: the potential when every parameter is zero.
    """

    stored_keys = {
        "min_excess": "least_excess",
        "rotation_unit": "turn_unit",
        "end_delta": "move",
        "log_scale_delta": "grow",
        "offset_delta": "lift",
        "rotation_delta": "turn",
    }
    start: Tensor
    end: Tensor
    excess: Tensor
    offset: Tensor
    axes: Tensor | None
    min_excess: Tensor
    end_unit: Tensor
    offset_unit: Tensor
    rotation_unit: Tensor

    def __init__(self, initial: InitialPotential) -> None:
        super().__init__()
        potential, target_std = initial.potential, initial.target_std
        self.eps, self.beta = potential.eps, potential.beta
        self.trains_matrices = not initial.freezes_matrices
        for name in ("start", "end", "excess", "offset", "axes"):
            self.register_buffer(name, getattr(potential, name))
        self.register_buffer("min_excess", initial.min_excess)

        # A component needs a larger offset step to gain mass if its logit varies widely over its
        # samples, or if its drift α is large: the Bass map blurs its boundary over |α|/β.
        logit_std = (initial.source_std * target_std).square().sum(1).sqrt()
        boundary = (potential.end - potential.start).square().sum(1) / potential.beta
        self.register_buffer("offset_unit", potential.eps + logit_std / 2 + boundary / 10)
        self.register_buffer("end_unit", PARAMETER_SCALE * target_std)
        self.end_delta = nn.Parameter(torch.zeros_like(potential.end))
        self.log_scale_delta = nn.Parameter(torch.zeros_like(self.excess), self.trains_matrices)
        self.offset_delta = nn.Parameter(torch.zeros_like(potential.offset))
        if potential.axes is not None:
            ratios = target_std[:, :, None] / target_std[:, None, :]
            unit = PARAMETER_SCALE * min(1, (MAX_UNSCALED_ROTATION_DIM / ratios.shape[1]) ** 0.5)
            self.register_buffer("rotation_unit", (unit / (ratios + 1 / ratios)).triu(1))
            zeros = torch.zeros_like(potential.axes)
            self.rotation_delta = nn.Parameter(zeros, self.trains_matrices)

    def forward(self) -> MixturePotential:
        """Return the current potential, which is differentiable in the parameters."""
        shift, axes = self.end_delta * self.end_unit, self.axes
        if axes is not None:
            shift = (axes * shift[:, None, :]).sum(2)
        if axes is not None and self.trains_matrices:
            angles = self.rotation_delta * self.rotation_unit
            identity = torch.eye(axes.shape[1], dtype=axes.dtype, device=axes.device)
            inverse = torch.linalg.inv_ex(identity - (angles - angles.mT))[0]
            axes = axes @ (2 * inverse - identity)  # the Cayley transform
        excess = (self.excess * (2 * self.log_scale_delta).exp()).maximum(self.min_excess)
        offset = self.offset + self.offset_delta * self.offset_unit
        return MixturePotential(
            self.start, self.end + shift, excess, offset, axes, self.eps, self.beta
        )
