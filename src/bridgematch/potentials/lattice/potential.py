"""The potential ψ_t of one block of coordinates, from ψ_1 and the heat flow on a lattice."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Generator, Tensor

from bridgematch.potentials.lattice.convex import Derivatives, invert_gradient, solve_newton_system
from bridgematch.potentials.lattice.interpolation import UniformInterpolant
from bridgematch.potentials.lattice.knots import Knots
from bridgematch.potentials.lattice.lattice import Lattice, compute_quasirandom_point, expand_box
from bridgematch.potentials.lattice.planes import Planes
from bridgematch.runtime.randomness import sample_normal_like
from bridgematch.runtime.state_dicts import add_prefix, extract_prefixed

# In standard deviations of the remaining noise, between any point in use and the lattice's edge
EDGE_MARGIN = 3.5
PADDING = 2.5  # in standard deviations of the whole noise, for inputs beyond the training range
INVERSE_TOLERANCE = 1e-7
MAX_CACHE_SIZE, SAMPLING_CHUNK_SIZE, MAP_NODE_COUNT = 64, 512, 4096
MAX_CACHED_ELEMENT_COUNT = 2**22


@dataclass(frozen=True)
class LatticePotential:
    """The potential of a block of d ≤ 3 coordinates, at every time.

    Attributes:
        terminal: ψ_1.
        box: The corners of the region in which Y moves, (2, d).
        initial_bound: The bound on |Y_0|, (d,).
        eps: The reference variance ε.
        beta: The penalty β.
    """

    terminal: Knots | Planes
    box: Tensor
    initial_bound: Tensor
    eps: float
    beta: float
    _cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], eps: float, beta: float) -> Self:
        """Rebuild a stored potential from its `tensors`, `eps` and `beta`."""
        terminal_class = Knots if "end.place" in tensors else Planes
        terminal = terminal_class.from_tensors(extract_prefixed("end.", tensors))
        return cls(terminal, tensors["box"], tensors["limit"], eps, beta)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        bounds = {"box": self.box, "limit": self.initial_bound}
        return bounds | add_prefix("end.", self.terminal.tensors)

    @property
    def dim(self) -> int:
        """The number d of coordinates."""
        return self.box.shape[1]

    @cached_property
    def lattice(self) -> Lattice:
        """The lattice on which the heat flow is computed."""
        box = expand_box(self.box, PADDING * math.sqrt(self.eps))
        return Lattice.from_box(box, self.eps, self.beta, 1.5)

    @cached_property
    def terminal_table(self) -> Tensor:
        """v_1 at the nodes of `lattice`."""
        return self.terminal.tabulate(self.lattice) - self.lattice.nodes.square().sum(-1) / 2

    def is_valid(self, dim: int) -> bool:
        """Return whether a stored potential is convex, and has `dim` coordinates."""
        has_shapes = (self.box.shape, self.initial_bound.shape) == ((2, dim), (dim,))
        return has_shapes and self.terminal.is_valid(dim) and bool(self.box.diff(dim=0).min() > 0)

    def to(self, device: torch.device) -> Self:
        """Return this potential on `device`."""
        if device == self.box.device:
            return self
        tensors = {key: x.to(device) for key, x in self.tensors.items()}
        return self.from_tensors(tensors, self.eps, self.beta)

    def __call__(self, t: float, y: Tensor) -> Derivatives:
        """Evaluate ψ_t at the points `y`, (n, d)."""
        return self.terminal(y) if t >= 1 else self._evaluate_spline(t, y)

    def apply_bass_map(self, t: float, y: Tensor) -> Tensor:
        """Return X_t = ∇ψ_t(Y_t), (n, d), for Y_t = `y`, (n, d)."""
        return self._get_map_table(t, False)(y) if self._can_interpolate(y) else self(t, y).gradient

    def invert_bass_map(self, t: float, x: Tensor, initial_y: Tensor | None = None) -> Tensor:
        """Return Y_t given X_t, or the nearest point of the lattice if Y_t lies beyond it.

        Args:
            t: The time.
            x: X_t, (n, d). Gradients flow to it.
            initial_y: An initial guess, (n, d).

        Returns:
            Y_t, (n, d).
        """
        if self._can_interpolate(x):
            table = self._get_map_table(t, True)
            return table(x.clamp(table.low, table.high))
        box, radius = self._get_valid_box(t), math.sqrt(self.eps)
        y = torch.zeros_like(x) if initial_y is None else initial_y
        tolerance = 1e-3 if t >= 1 else INVERSE_TOLERANCE
        y = invert_gradient(partial(self._evaluate_spline, t), x, y, box, radius, tolerance)
        if t >= 1:  # The spline only approximates ψ_1.
            spacing = min(self.lattice.spacing)
            y = invert_gradient(self.terminal, x, y, box, spacing, INVERSE_TOLERANCE)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return y
        # By the implicit function theorem, dy = (∇²ψ)⁻¹ dx.
        is_interior = ((y > box[0]) & (y < box[1])).all(1, keepdim=True)
        return y + is_interior * solve_newton_system(self(t, y).hessian, x - x.detach())

    def project_state(self, t: float, x: Tensor, y: Tensor) -> Tensor:
        """Return the point (n, d) nearest to `x` that the lattice covers, given its inverse `y`."""
        if not self._can_interpolate(x):
            return self(t, y).gradient
        table = self._get_map_table(t, True)
        return x.clamp(table.low, table.high)

    def sample_endpoint(self, y: Tensor, generator: Generator | None, t: float = 0.0) -> Tensor:
        """Sample Y_1 (n, d) given Y_t = `y` (n, d), for `t` below 1."""
        variance = self.eps * (1 - t)
        if not self.beta:
            noise = sample_normal_like(y.float(), generator)  # float64 draws are not vectorised.
            return torch.add(y, noise.double(), alpha=math.sqrt(variance))
        lattice, tilt = self.lattice, self.beta / self.eps
        conditionals = self._get_cached(
            ("conditionals", t),
            lambda: lattice.compute_conditionals(self.terminal_table, variance, tilt),
        )
        chunks = y.detach().split(SAMPLING_CHUNK_SIZE)
        draws = [lattice.sample_tilted(conditionals, c, variance, generator) for c in chunks]
        return torch.cat(draws) + (y - y.detach())

    def compute_expected_envelope(self, y_0: Tensor) -> Tensor:
        """Return E[v_1(Y_1) + |X_1 − Y_1|²/2 | Y_0], (n,), for Y_0 = `y_0`, (n, d)."""
        return self.lattice.evaluate_spline(self._expected_envelope_table, y_0).value

    def compute_laplacian_gradient(self, t: float, y: Tensor) -> Tensor:
        """Return ∇Δψ_t (n, d) at `y` (n, d), by central differences over one lattice spacing."""
        spacing = y.new_tensor(self.lattice.spacing)
        differences = [self(t, y + h).hessian - self(t, y - h).hessian for h in spacing.diag() / 2]
        return torch.stack(differences, 1).diagonal(dim1=2, dim2=3).sum(2) / spacing

    @cached_property
    def _expected_envelope_table(self) -> Tensor:
        """A conditional expectation of f is the heat flow's directional derivative along f."""
        lattice, tilt = self.lattice, self.beta / self.eps
        nodes, step = lattice.nodes.flatten(0, -2), 1e-6 / min(max(tilt, 1e-6), 1)
        # The integrand jumps at each gap, so in one dimension it is averaged over each cell.
        points = [compute_quasirandom_point(i, self.dim) for i in range(64 if self.dim == 1 else 1)]
        offsets = nodes.new_tensor(points) * nodes.new_tensor(lattice.spacing)
        y = (nodes + offsets[:, None]).flatten(0, 1)
        distances = (self.terminal(y).gradient - y).square().sum(1).view(-1, *lattice.shape)
        envelope = self.terminal_table + distances.mean(0) / 2
        perturbed = lattice.apply_heat_flow(self.terminal_table + step * envelope, self.eps, tilt)
        return (perturbed - self._get_table(0.0)) / step

    def _get_valid_box(self, t: float) -> Tensor:
        """Return the region (2, d) in which the lattice's edges do not distort ψ_t."""
        margin = EDGE_MARGIN * math.sqrt(self.eps * (1 - t)) + 1.5 * max(self.lattice.spacing)
        box = expand_box(self.box, PADDING * math.sqrt(self.eps) - margin)
        return box if t else box.clamp(-self.initial_bound, self.initial_bound)

    def _can_interpolate(self, z: Tensor) -> bool:
        """Return whether a table can replace the spline: for a martingale on the line."""
        return self.dim == 1 and not self.beta and not z.requires_grad

    def _get_map_table(self, t: float, is_inverse: bool) -> UniformInterpolant:
        def create_table() -> UniformInterpolant:
            low, high = self._get_valid_box(t)[:, 0].tolist()
            y = torch.linspace(low, high, MAP_NODE_COUNT, dtype=torch.float64).to(self.box)
            if t >= 1 and isinstance(self.terminal, Knots):
                y = torch.cat([y[[0, -1]], self.terminal.positions.clamp(low, high)]).sort().values
            x = self(t, y[:, None]).gradient[:, 0].cummax(0).values
            return UniformInterpolant(x, y) if is_inverse else UniformInterpolant(y, x)

        return self._get_cached(("map", t, is_inverse), create_table)

    def _get_table(self, t: float) -> Tensor:
        """Return the spline coefficients of v_t."""
        variance, tilt = self.eps * (1 - t), self.beta / self.eps
        return self._get_cached(
            ("flow", t), lambda: self.lattice.apply_heat_flow(self.terminal_table, variance, tilt)
        )

    def _get_cached[T](self, key: object, compute: Callable[[], T]) -> T:
        value: T | None = self._cache.get(key)
        if value is None:
            value, capacity = compute(), MAX_CACHED_ELEMENT_COUNT // math.prod(self.lattice.shape)
            if len(self._cache) >= min(capacity, MAX_CACHE_SIZE):
                self._cache.clear()
            self._cache[key] = value
        return value

    def _evaluate_spline(self, t: float, y: Tensor) -> Derivatives:
        return self.lattice.evaluate_spline(self._get_table(t), y).add_quadratic(y, 1.0)
