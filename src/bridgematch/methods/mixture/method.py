"""The mixture family: Light SB and Light SBB, with a mixture potential or a lattice potential."""

from typing import cast

from torch import Tensor

from bridgematch.bridges.lattice import LatticeModel
from bridgematch.bridges.mixture import MixtureModel
from bridgematch.data.samplers import PairSampler
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.limits import check_element_count
from bridgematch.maths.anonymity import count_distinct_samples
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.base import Method
from bridgematch.methods.mixture.fitter import MAX_DIMS, MixtureFitter, Structure, select_dtype
from bridgematch.methods.mixture.lattice import LatticeFitter, resample_weighted_pairs
from bridgematch.methods.mixture.reverse import fit_reverse_process
from bridgematch.methods.mixture.selection import StructureSearch
from bridgematch.methods.mixture.settings import MixtureSettings
from bridgematch.potentials.mixture.denoising import denoise_sample
from bridgematch.potentials.mixture.initialisation import (
    find_anonymous_components,
    initialise_from_fitted,
)
from bridgematch.potentials.mixture.mixed_precision import MixedPrecisionPotential
from bridgematch.potentials.optimality import DualPotential, Optimality
from bridgematch.runtime.randomness import CPU, create_generator, subsample
from bridgematch.training.lattice import LatticeModule
from bridgematch.training.mixture import MixtureModule

MAX_PARAMETERS, MAX_COMPONENTS = 20_000_000, 1000
ADAM_BETAS = (0.8, 0.95)
# The defaults of `steps` and `batch_size`
LARGE_BATCH_STEPS, HIGH_DIM_STEPS, FROZEN_STEPS = 250, 400, 10
MIN_GAUSSIAN_STEPS, GAUSSIAN_EPOCHS = 60, 8
SMALL_BATCH_SIZE, LARGE_BATCH_SIZE = 512, 2048
# Denoising gains nothing for larger samples, or for a potential with fewer components.
MAX_DENOISED_SAMPLE_COUNT, MIN_DENOISED_COMPONENTS, DENOISED_COPY_COUNT = 25_000, 8, 8
# An error in the target's mixture reaches the outputs, but the noise smooths one in the source's.
MAX_DENOISING_COMPONENTS = {"source": 24, "target": 12}
MIN_REVERSE_SAMPLE_COUNT, MAX_REVERSE_SAMPLE_COUNT, MAX_REVERSE_NUMEL = 1000, 30_000, 2**22
# The numbers of paths for `Optimality`. A mixture's must add little to a fit of a second or two.
MIN_PATH_COUNT, MIXTURE_PATH_COUNT, MIXTURE_PATH_NUMEL = 256, 4096, 2**19
LINE_PATH_COUNT, PLANE_PATH_COUNT, MARTINGALE_PATH_COUNT = 100_000, 20_000, 8192
MARTINGALE_TOLERANCE = 0.05  # on the Kolmogorov–Smirnov distance to the target


class MixtureMethod(Method[MixtureSettings]):
    """Chooses the kind of potential and its structure, and initialises it for training."""

    family, Settings = "mixture", MixtureSettings
    inherited_settings = ("eps", "beta", "components", "covariance")

    def prepared(self, pairs: Pairs) -> Pairs:
        return resample_weighted_pairs(pairs, self.task.seed)

    def inside(self, pairs: Pairs) -> Pairs:
        return super().inside(pairs).map(lambda x: x.flatten(1))

    def resolve(self) -> MixtureSettings:
        self._lattice = LatticeFitter(self.rows, self.scaling, self.eps, self.settings, self.task)
        return self._resolve_lattice() if self._uses_lattice() else self._resolve_mixture()

    def build(self) -> MixtureModule | LatticeModule:
        if self.settings.potential == "mixture":
            return self._build_mixture_module()
        return self._lattice.build_module(self.sampler(), self.settings)

    def finish(self) -> None:
        module, pairs = self.module, self.module.data if self.task.stream else None
        pairs = (pairs or self.inside(self.rows)).map(lambda x: x.cpu())
        if isinstance(module, MixtureModule):
            potential = module.model().to(CPU).potential
            module.keep_components(find_anonymous_components(potential, pairs.x_1.double()))
        self.optimality = self._estimate_optimality(pairs)
        if isinstance(module, MixtureModule) and self.settings.backward:
            self._fit_reverse_process(module)
        if self.settings.is_martingale:
            self._check_martingale(self.optimality)

    def _uses_lattice(self) -> bool:
        settings, initial_segment = self.settings, self.task.initial_segment
        if initial_segment and isinstance(initial_segment.model, LatticeModel):
            # Inherited settings can come from another segment, and are not the caller's choice.
            if keys := [key for key in settings.mixture_keys if key not in self.inherited_settings]:
                raise UnsupportedError(
                    f"start_from has a lattice potential, which cannot be combined with {keys[0]}. "
                    "Omit one of the two."
                )
            return True
        if settings.needs_lattice:
            return True
        if initial_segment or self.task.stream or settings.mixture_keys:
            return False
        return self._lattice.is_preferred

    def _resolve_lattice(self) -> MixtureSettings:
        lattice = self._lattice
        lattice.check_feasible()
        self.scaling = lattice.build_scaling()
        self.min_steps = lattice.min_steps  # The solver does not reuse `start_from`'s potential.
        return self.settings.replace_values(
            potential="lattice", steps=lattice.resolve_steps(), components=None, covariance=None
        ).fill_nulls(batch_size=LARGE_BATCH_SIZE)

    def _resolve_mixture(self) -> MixtureSettings:
        settings, eps = self.settings, cast(float, self.settings.eps)
        self._fitter = fitter = MixtureFitter(
            self.rows, self.scaling, eps, settings, self.task.seed
        )
        _check_size(settings.covariance or "diagonal", settings.components or 1, fitter.dim)
        search, components = StructureSearch(fitter), settings.components
        # At small β, components also shape the Bass map, which the search at β = ∞ cannot see.
        if not components and settings.beta < settings.small_beta:
            maximum = fitter.count_max_components(settings.covariance or "full")
            components = maximum if search.prefers_more_components else None
        self._structure = search.select(settings.covariance, components, settings.loss == "dual")
        _check_size(*self._structure, fitter.dim)
        if not self.task.initial_segment:
            self.scaling = fitter.fit_scaling(self._structure)
        self.dtype = select_dtype(self.rows, self.scaling, eps)
        self._denoised = self._denoise_endpoints()
        if self._denoised[1] is not None and not (settings.components or settings.covariance):
            # The search saw the noisy target, which more components would have overfitted.
            covariance, count = self._structure
            count = min(2 * count, fitter.count_max_components(covariance))
            self._structure = Structure(covariance, count)
        steps, batch_size = self._get_default_schedule()
        self.min_steps = min(self.min_steps, steps)
        settings = settings.fill_nulls(
            potential="mixture", steps=steps, batch_size=batch_size, **self._structure._asdict()
        )
        element_count = cast(int, settings.batch_size) * (fitter.dim + self._structure.components)
        check_element_count("A batch", element_count, "Lower batch_size.")
        return settings

    def _get_default_schedule(self) -> tuple[int, int]:
        """Return the default `steps` and `batch_size` of a mixture."""
        dim, count = self._fitter.dim, len(self.rows.x_1)
        if dim <= self.settings.large_batch_max_dim:
            steps, batch_size = LARGE_BATCH_STEPS, LARGE_BATCH_SIZE
        elif dim <= MAX_DIMS["full"]:
            # More samples allow a closer fit, which the noise of the batches must not hide.
            steps = min(max(count // 100, 300), 500)
            steps //= 3 if self._structure.covariance == "full" else 1
            batch_size = min(max(count // 25, SMALL_BATCH_SIZE), LARGE_BATCH_SIZE)
        else:
            steps, batch_size = HIGH_DIM_STEPS, SMALL_BATCH_SIZE
        has_unseen_samples = self.task.initial_segment or self.task.stream
        is_initialised = not has_unseen_samples and self.settings.beta >= self.settings.small_beta
        if is_initialised and self._fitter.freezes_matrices(self._structure):
            steps = FROZEN_STEPS  # Moment matching has nearly converged in the other parameters.
        elif not has_unseen_samples and self._structure.components == 1:
            # One component starts at the exact bridge of a subsample, and only has to see the rest.
            steps = min(steps, max(MIN_GAUSSIAN_STEPS, GAUSSIAN_EPOCHS * count // batch_size))
        return steps, min(batch_size, 8 * max(count, len(self.rows.x_0), 16))

    def _build_mixture_module(self) -> MixtureModule:
        settings, structure, sampler = self.settings, self._structure, self._create_sampler()
        if initial_segment := self.task.initial_segment:
            x_0 = sampler.pairs.x_0
            potential = cast(MixtureModel, initial_segment.model).potential
            shrinkage = settings.shrinkage * self._fitter.uses_shrinkage(structure)
            initial = initialise_from_fitted(
                potential.to(x_0.device).to(self.dtype), x_0, shrinkage
            )
        else:
            initial = self._fitter.initialise(structure, self.scaling, settings.beta, self.dtype)
        return MixtureModule(
            initial,
            sampler,
            settings.build_optimisation(betas=ADAM_BETAS),
            settings.loss,
            settings.damping,
            self.task.seed,
        )

    def _denoise_endpoints(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the normalised, denoised source and target, or None for one that is unchanged."""
        settings, task = self.settings, self.task
        is_enabled = settings.denoising and self._fitter.dim <= settings.denoising_max_dim
        if task.stream or not is_enabled or self._structure.components < MIN_DENOISED_COMPONENTS:
            return None, None

        def denoise(x: Tensor, name: str) -> Tensor | None:
            # Repeated samples are discrete values or weights, which a density does not describe.
            if len(x) > MAX_DENOISED_SAMPLE_COUNT or count_distinct_samples(x) < 0.99 * len(x):
                return None
            generator = create_generator(task.seed, "denoising", name)
            shuffled, max_count = subsample(x, len(x), generator), MAX_DENOISING_COMPONENTS[name]
            return denoise_sample(
                shuffled, settings.denoising, max_count, DENOISED_COPY_COUNT, generator
            )

        pairs = self.inside(self.rows)
        x_0 = None if task.noise_source else denoise(pairs.x_0, "source")
        return x_0, denoise(pairs.x_1, "target")

    def _create_sampler(self) -> PairSampler:
        """Return the sampler of training batches, with the denoised endpoints."""
        sampler, (x_0, x_1) = self.sampler(), self._denoised
        if x_0 is None and x_1 is None:
            return sampler
        x_0, x_1 = (
            sampler.pairs.x_0 if x_0 is None else x_0,
            sampler.pairs.x_1 if x_1 is None else x_1,
        )
        return PairSampler(Pairs(x_0, x_1, paired=False), noise=sampler.noise)

    def _estimate_optimality(self, pairs: Pairs) -> Optimality:
        """Estimate it on the CPU, so that it does not depend on a device's random numbers."""
        model = cast(MixtureModel | LatticeModel, self.module.model()).to(CPU)
        potential: DualPotential = model.potential
        x_1 = pairs.x_1
        if isinstance(model, LatticeModel):
            x_1 = model.discount_states(x_1, 1.0)
            maximum = LINE_PATH_COUNT if max(model.potential.sizes) == 1 else PLANE_PATH_COUNT
            if self.min_steps == 1:  # Checking a 1-D martingale would take longer than solving it.
                maximum = MARTINGALE_PATH_COUNT
            count = min(max(len(pairs.x_0), len(pairs.x_1), MIXTURE_PATH_COUNT), maximum)
        else:
            count = max(MIXTURE_PATH_NUMEL // model.elements_per_sample, MIN_PATH_COUNT)
            count = min(count, MIXTURE_PATH_COUNT)
            potential = MixedPrecisionPotential.from_potential(model.potential)
        # A martingale's coordinates do not move, so its target is not centred yet.
        x_1 = x_1 - x_1.mean(0) if self.settings.is_martingale else x_1
        generator = create_generator(self.task.seed, "cost")
        optimality = Optimality.estimate(potential, pairs.x_0, x_1, count, generator)
        shift = self.scaling.compute_shift(1) - self.scaling.compute_shift(0)
        return optimality.denormalise(self.scaling.scale, float(shift.square().sum()) / 2)

    def _fit_reverse_process(self, module: MixtureModule) -> None:
        count = max(MIN_REVERSE_SAMPLE_COUNT, MAX_REVERSE_NUMEL // self._fitter.dim)
        count, seed = min(count, MAX_REVERSE_SAMPLE_COUNT), self.task.seed
        pairs = self.rows.map(lambda x: subsample(x, count, create_generator(seed, "backward")))
        pairs = self.inside(pairs)
        y_0, y_1 = module.underlying_ends(pairs.x_0, pairs.x_1)
        module.set_reverse_process(fit_reverse_process(y_0, y_1, self._fitter, self._structure))

    def _check_martingale(self, optimality: Optimality) -> None:
        """Raise `InputError` if a finished fit with β = 0 has missed the target."""
        is_finished = self.module.global_step >= max(self.module.total_steps, self.min_steps)
        limit = MARTINGALE_TOLERANCE + 2 * optimality.marginal_floor
        if is_finished and optimality.marginal_error > limit:
            raise InputError(
                "beta=0 found no martingale that reaches the target: the Kolmogorov–Smirnov "
                f"distance is {optimality.marginal_error:.2f}, above {limit:.2f}. The marginals "
                "may not be in convex order. Give beta above 0, which allows a drift."
            )


def _check_size(covariance: str, components: int, dim: int) -> None:
    """Raise `InputError` if a mixture with this structure would be too large."""
    if dim > MAX_DIMS[covariance]:
        raise InputError(
            f"covariance={covariance} is limited to {MAX_DIMS[covariance]} dimensions, "
            f"and the data has {dim}. Use covariance=diagonal, or reduce the data with pca."
        )
    component_size = dim**2 if covariance in ("full", "shared") else dim
    if components > (maximum := min(MAX_COMPONENTS, MAX_PARAMETERS // component_size)):
        raise InputError(
            f"components is limited to {maximum} with covariance={covariance} in {dim} dimensions, "
            f"and {components} was given. For a more flexible model, use method=sf2m."
        )
