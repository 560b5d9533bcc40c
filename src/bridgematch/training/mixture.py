"""The Lightning module for mixture potentials, with either of two objectives.

dual       J = E_μ0 T[u_0] − E_μ1 T[u_1], where T is the Moreau envelope. By the envelope theorem,
           its gradient is that of E u_0(Y_0) − E u_1(Y_1) at fixed Y, the inverse Bass map of X.
matching   Regress ∇u_t(Y_t) on (Y_1 − Y_t)/(1 − t), along Brownian bridges between the endpoints
           that the previous stage's inverse Bass maps give.
"""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Generator, Tensor, nn

from bridgematch.bridges.mixture import MixtureModel, ReverseProcess
from bridgematch.data.samplers import PairSampler
from bridgematch.errors import lookup_option
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.paths import BrownianBridgePath, compute_drift_target
from bridgematch.potentials.mixture.bass import BassMap, InverseSolution
from bridgematch.potentials.mixture.initialisation import InitialPotential
from bridgematch.potentials.mixture.potential import MixturePotential
from bridgematch.potentials.mixture.sparse_quadratics import MIN_SPARSE_DIM
from bridgematch.potentials.mixture.trainable import TrainablePotential
from bridgematch.runtime.precision import use_full_precision
from bridgematch.runtime.randomness import sample_normal_like, subsample
from bridgematch.training.matching import MatchingModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.stored import StoredClass

# The limit is high, because the optimiser would exploit any point that has not converged.
MAX_INVERSE_ITERATIONS = 200
# Training needs Y only to these fractions of √ε and of a typical component's smallest deviation.
NOISE_TOLERANCE, STD_TOLERANCE = 0.01, 0.1
INVERSE_BLOCK_SIZE = 4096
TIMES_PER_BATCH, MIN_TIME = 8, 1e-4
SAMPLES_PER_STAGE = 20_000


def resize_to_checkpoint(module: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """Give the tensors of `module` the shapes that they have in `checkpoint`.

    Clustering merges small groups, so a new fit can have other components or atoms than the run
    that it resumes.

    Args:
        module: the module, which is changed in place.
        checkpoint: a Lightning checkpoint.
    """
    state = checkpoint["state_dict"]
    for name, tensor in module.state_dict(keep_vars=True).items():
        if name in state and state[name].shape != tensor.shape:
            tensor.data = state[name].to(tensor).clone()


class MixtureModule(MatchingModule):
    """Trains a mixture potential by gradient descent.

    Args:
        start: the initial potential.
        data: normalised samples of both endpoints, or a sampler of them.
        optimisation: the steps, batch size and optimiser.
        objective: "dual" or "matching".
        damping: the fraction of the way that each stage of "matching" moves the Bass map toward
            the new fit. Without damping, the stages can cycle indefinitely.
        seed: the seed of every random draw.
        validation: held-out samples, for `val/loss`.
    """

    trains_on_generated_pairs = False
    stored_classes = (
        *MatchingModule.stored_classes,
        StoredClass(
            "Start",
            InitialPotential,
            ("potential", "source_std", "target_std", "least_excess", "keeps_shape"),
        ),
        StoredClass(
            "MixturePotential",
            MixturePotential,
            ("start", "end", "excess", "offset", "axes", "eps", "beta"),
        ),
    )

    def __init__(
        self,
        start: InitialPotential,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        objective: str = "dual",
        damping: float = 0.2,
        seed: int = 0,
        validation: Pairs | None = None,
    ) -> None:
        super().__init__(data, optimisation, seed, validation=validation)
        self.start, self.objective, self.damping = start, objective, damping
        # Checkpoints store `potential` and `stage_map` under these names.
        self.potential = TrainablePotential(start)
        has_stages = lookup_option("loss", objective, {"dual": False, "matching": True})
        self.stage_map = deepcopy(self.potential).requires_grad_(False) if has_stages else None
        min_std = float(start.target_std.median(0).values.min())
        tolerance = min(NOISE_TOLERANCE * math.sqrt(start.potential.eps), STD_TOLERANCE * min_std)
        self._tolerance = max(tolerance, 30 * torch.finfo(start.target_std.dtype).eps)
        self._component_indices: Tensor | None = None
        self._reverse_process: ReverseProcess | None = None

    @property
    def fitted(self) -> TrainablePotential:
        """The current fit. With stages it is the damped one, since each stage can overshoot."""
        return self.potential if self.stage_map is None or self.phase_count == 1 else self.stage_map

    def keep_components(self, indices: Tensor) -> None:
        """Restrict `model` to the components at `indices`."""
        self._component_indices = indices

    def set_reverse_process(self, reverse_process: ReverseProcess) -> None:
        """Give `model` a reverse process, which was fitted to the trained potential."""
        self._reverse_process = reverse_process

    def arguments(self) -> dict[str, Any]:
        arguments = {"start": self.start, "objective": self.objective, "damping": self.damping}
        return super().arguments() | arguments

    @torch.no_grad()
    def model(self) -> MixtureModel:
        potential = deepcopy(self.fitted).double()()
        if self._component_indices is not None:
            potential = potential.select_components(self._component_indices)
        return MixtureModel(potential, self._reverse_process)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resize_to_checkpoint(self, checkpoint)
        super().on_load_checkpoint(checkpoint)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.sampler and self.phase_count == 1:
            self.train_on({False: self.data})

    def adopt(self, batch: Pairs, generator: Generator) -> Pairs:
        if self.stage_map is None:
            return batch
        return batch.with_samples(*self.underlying_ends(batch.x_0, batch.x_1))

    def train_on(self, pairs: dict[bool, Pairs]) -> None:
        if self.stage_map is not None and math.isfinite(self.potential.beta):
            generator = self.create_generator("stage", self.global_step // self.optimisation.steps)
            x_0, x_1 = (
                subsample(x, SAMPLES_PER_STAGE, generator)
                for x in (pairs[False].x_0, pairs[False].x_1)
            )
            pairs = {False: Pairs(*self.underlying_ends(x_0, x_1), paired=False)}
        super().train_on(pairs)

    @torch.no_grad()
    def on_phase_end(self) -> None:
        if self.stage_map is not None:
            parameters = zip(self.stage_map.parameters(), self.potential.parameters(), strict=True)
            for damped, trained in parameters:
                damped.lerp_(trained, self.damping)

    @torch.no_grad()
    def simulate(self, x: Tensor, reverse: bool, generator: Generator) -> Pairs:
        potential = self.fitted()
        y_1 = potential.sample_endpoint(self._invert_samples(potential, 0.0, x), generator)
        return Pairs(x, potential.apply_bass_map(1.0, y_1))

    def loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        with use_full_precision(self.device):
            if self.stage_map is None:
                return self._compute_dual_loss(self.potential(), batch)
            return self._compute_matching_loss(batch.x_0, batch.x_1, generator)

    def held_out_loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        """Return the dual objective, which unlike the matching loss is comparable across stages."""
        return self._compute_dual_loss(self.fitted(), batch)

    @torch.no_grad()
    def underlying_ends(self, x_0: Tensor, x_1: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the inverse Bass maps of the last completed stage, or of the finished fit.

        Args:
            x_0: normalised source samples (n, d).
            x_1: normalised target samples (m, d).

        Returns:
            Y_0 (n, d) and Y_1 (m, d).
        """
        is_finished = self.global_step >= self.total_steps
        trainable = self.fitted if is_finished or self.stage_map is None else self.stage_map
        potential = trainable().to(x_0.device)
        return self._invert_samples(potential, 0.0, x_0), self._invert_samples(potential, 1.0, x_1)

    def _compute_dual_loss(self, potential: MixturePotential, batch: Pairs) -> Tensor:
        x_0, x_1 = batch.x_0, batch.x_1
        if x_0.shape[1] >= MIN_SPARSE_DIM or len(x_0) != len(x_1):
            first = self._compute_mean_envelope(potential.get_bass_map(0.0), x_0)
            return first - self._compute_mean_envelope(potential.get_bass_map(1.0), x_1)
        # In few dimensions, launching operations dominates, so both endpoints share each launch.
        times = torch.arange(2, dtype=x_0.dtype, device=x_0.device).view(2, 1, 1)
        bass_map = BassMap(potential.build_quadratics(times), potential.beta)
        first, last = self._compute_mean_envelope(bass_map, torch.stack([x_0, x_1])).unbind()
        return first - last

    def _compute_mean_envelope(self, bass_map: BassMap, x: Tensor) -> Tensor:
        """Return the mean (...,) of T[u] over `x` (..., n, d).

        At fixed weights, u is linear in its coefficients, so autograd needs to see only those.
        """
        u, coefficients = bass_map.u, bass_map.u.coefficients
        with torch.no_grad():
            solution = self._solve_inverse(bass_map, x)
            statistics = solution.weights @ u.compute_features(solution.y).mT / x.shape[-2]
        surrogate = (coefficients * statistics).sum((-2, -1))
        return surrogate + (solution.envelope.mean(-1) - surrogate.detach())

    def _compute_matching_loss(self, y_0: Tensor, y_1: Tensor, generator: Generator) -> Tensor:
        # Each time needs its own coefficients, so the samples share a few stratified times.
        time_count = min(TIMES_PER_BATCH, len(y_0))
        sample_count = len(y_0) // time_count * time_count
        y_0, y_1 = (y[:sample_count].view(time_count, -1, y.shape[1]).mT for y in (y_0, y_1))
        t = torch.rand(time_count, generator=generator, dtype=y_0.dtype, device=y_0.device)
        t = ((t + torch.arange(time_count, device=t.device)) / time_count).view(-1, 1, 1)
        # More times lie near t = 1, where the target's fine detail appears.
        t = (1 - (1 - t).square()).clamp(MIN_TIME, 1 - MIN_TIME)
        noise = sample_normal_like(y_0, generator)
        y_0, y_1, noise = y_0.repeat(1, 1, 2), y_1.repeat(1, 1, 2), torch.cat([noise, -noise], 2)
        eps = self.potential.eps
        sample = BrownianBridgePath(eps).sample(y_0, y_1, t, noise)
        drift = self.potential().build_quadratics(t).compute_gradient(sample.x_t)
        return ((drift - compute_drift_target(sample, eps)).square() * (1 - t).sqrt()).mean()

    def _invert_samples(self, potential: MixturePotential, t: float, x: Tensor) -> Tensor:
        """Return Y_t (n, d) for the samples `x` (n, d), in blocks of bounded memory."""
        if math.isinf(potential.beta):
            return x
        bass_map, blocks = potential.get_bass_map(t), x.split(INVERSE_BLOCK_SIZE)
        return torch.cat([self._solve_inverse(bass_map, block).y.T for block in blocks])

    def _solve_inverse(self, bass_map: BassMap, x: Tensor) -> InverseSolution:
        """Invert `bass_map` at the samples `x` (..., n, d), to the training tolerance."""
        with use_full_precision(x.device):
            return bass_map.solve(x.mT.contiguous(), self._tolerance, MAX_INVERSE_ITERATIONS)
