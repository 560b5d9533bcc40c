"""Moment matching on subsamples of the training data, for any structure of a mixture."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bridgematch.maths.anonymity import MAX_COPY_COUNT, count_distinct_samples, hash_rows
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.trimming import count_remote_samples
from bridgematch.methods.mixture.settings import CovarianceType, MixtureSettings
from bridgematch.potentials.joint_diagonalisation import diagonalise_jointly
from bridgematch.potentials.mixture.initialisation import (
    InitialPotential,
    MomentMatching,
    compute_dual_objective,
    compute_log_radii,
    initialise_potential,
)
from bridgematch.potentials.mixture.potential import MixturePotential
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices, subsample
from bridgematch.transforms.scaling import Scaling

type Endpoints = tuple[Tensor, Tensor]  # normalised source (n, d) and target (m, d) samples

MAX_DIMS = {"full": 128, "shared": 128, "principal": 4096, "diagonal": math.inf}
MAX_AUTOMATIC_PRINCIPAL_DIM = 2048
MIN_FULL_LIMIT = 16  # components that `max_matrix_elements` always allows
# The numbers of samples that moment matching uses
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT, SAMPLES_PER_COMPONENT = 4000, 40_000, 100
FINAL_WEIGHT_COUNT = 600_000  # samples times components, where no gradient training follows
REMOTE_SAMPLE_COUNT = 30  # the expected number from a rare, remote cluster
MAX_SUBSAMPLE_NUMEL = 2**24
MIN_SEARCH_SAMPLE_COUNT = 50
HELD_OUT_RATIO = 1.25  # held-out samples for each of `search_samples`
# The full fit from which shared axes are derived. A resumed run must find the same axes again.
SHARED_AXES_COMPONENTS, SHARED_AXES_ROUNDS, SHARED_AXES_MASS_SAMPLES = 12, 6, 6000
MIN_CONCENTRIC_COMPONENTS, MAX_CONCENTRIC_COMPONENTS = 3, 12
# float32 is accurate enough inside these limits, in normalised coordinates.
FLOAT32_MIN_VARIANCE, FLOAT32_MAX_VALUE, FLOAT32_EPS_RANGE = 1e-4, 100, (3e-3, 1e2)


class Structure(NamedTuple):
    """The structure of a mixture. The field names are those of the settings."""

    covariance: CovarianceType
    components: int


@dataclass(frozen=True)
class MixtureFitter:
    """Fits potentials between one source and one target by moment matching.

    Attributes:
        pairs: the training samples, before `scaling`.
        scaling: their normalisation, without a rotation.
        eps: ε, in the units of `pairs`.
        settings: the method's settings.
        seed: the seed of every subsample and clustering.
    """

    pairs: Pairs
    scaling: Scaling
    eps: float
    settings: MixtureSettings
    seed: int

    @property
    def dim(self) -> int:
        """The dimension d of a flattened sample."""
        return self.pairs.x_0[0].numel()

    @property
    def is_low_dimensional(self) -> bool:
        """Whether d is below `search_min_dim`."""
        return self.dim < self.settings.search_min_dim

    @cached_property
    def target_count(self) -> int:
        """The number of distinct target samples."""
        return count_distinct_samples(self.pairs.x_1)

    @cached_property
    def principal_scaling(self) -> Scaling:
        """`scaling`, rotated to the axes in which the Gaussian bridge is diagonal."""
        return self.scaling.fit_rotation(self.pairs.x_0, self.pairs.x_1, self.eps)

    @cached_property
    def search_pairs(self) -> tuple[Pairs, Pairs]:
        """Samples to fit candidates to, and held-out samples. Copies of a sample stay together."""
        fit_count, splits = self.settings.search_samples, []
        pairs = self.subsample_pairs(int(fit_count * (1 + HELD_OUT_RATIO)))
        for x in (pairs.x_0, pairs.x_1):
            hashes, inverse = hash_rows(x).unique(return_inverse=True)
            if MAX_COPY_COUNT * len(hashes) >= len(x) > len(hashes):
                ranks = sample_balanced_indices(hashes, len(hashes), create_generator(self.seed))
                x = x[ranks[inverse].argsort(stable=True)]
            splits.append(x.tensor_split([min(fit_count, max(1, len(x) * 4 // 5))]))
        fitted, held_out = (Pairs(x_0, x_1, False) for x_0, x_1 in zip(*splits, strict=True))
        return fitted, held_out

    @cached_property
    def concentric_structure(self) -> Structure | None:
        """The structure with concentric components, if it beats k-means on held-out samples."""
        count = min(
            self.target_count // (self.settings.samples_per_dim * self.dim),
            self.count_max_components("full"),
            MAX_CONCENTRIC_COMPONENTS,
        )
        is_too_small = len(self.pairs.x_0) < MIN_SEARCH_SAMPLE_COUNT
        if self.is_low_dimensional or count < MIN_CONCENTRIC_COMPONENTS or is_too_small:
            return None
        fitted, held_out = (self.normalise(pairs, self.scaling) for pairs in self.search_pairs)
        # In a normal sample, the variance of log r is about 1/2d, so most data skips the two fits.
        if compute_log_radii(fitted[1]).var() < 2 / self.dim:
            return None
        structure = Structure("full", count)
        adjacent, concentric = (
            compute_dual_objective(self.fit(fitted, structure, is_concentric=flag), *held_out)
            for flag in (False, True)
        )
        return structure if concentric < adjacent else None

    def count_max_components(self, covariance: CovarianceType) -> int:
        """Return the largest number of components that model selection may choose."""
        settings, count, dim = self.settings, self.target_count, self.dim
        if self.is_low_dimensional:
            samples_per_component = 25 * dim if covariance == "full" else 50
            limits = [count // samples_per_component, settings.max_components_low_dim]
        elif covariance == "full":
            limits = [count // (dim + 15), count_distinct_samples(self.pairs.x_0) // 20]
            limits.append(max(settings.max_matrix_elements // dim**2, MIN_FULL_LIMIT))
            limits.append(settings.max_components_full)
        else:
            limits = [count // 50, settings.max_components_diagonal]
        return max(1, min(limits))

    def uses_shrinkage(self, structure: Structure) -> bool:
        """Return whether `structure` has full matrices in enough dimensions to regularise."""
        return structure.covariance == "full" and self.dim >= self.settings.shrinkage_min_dim

    def freezes_matrices(self, structure: Structure) -> bool:
        """Return whether there are too few samples for training to improve shrunk matrices."""
        required_count = self.settings.samples_per_dim * structure.components * self.dim
        return self.uses_shrinkage(structure) and self.target_count < required_count

    def fit_scaling(self, structure: Structure) -> Scaling:
        """Return `scaling`, rotated if the matrices of `structure` are diagonal in other axes."""
        if structure.covariance != "shared":
            return self.principal_scaling if structure.covariance == "principal" else self.scaling
        endpoints = self.normalise(self.subsample_pairs(MAX_SAMPLE_COUNT), self.scaling)
        full = Structure("full", min(structure.components, SHARED_AXES_COMPONENTS))
        return self.fit_shared_scaling(self.fit(endpoints, full, SHARED_AXES_ROUNDS), endpoints[0])

    def fit_shared_scaling(self, potential: MixturePotential, x_0: Tensor) -> Scaling:
        """Rotate `scaling` to the axes that a potential's full matrices most nearly share.

        Args:
            potential: a potential with full matrices, in the coordinates of `scaling`.
            x_0: normalised source samples (n, d), which give the components their weights.

        Returns:
            The rotated scaling.
        """
        potential = potential.to(torch.float64)
        u_0 = potential.build_quadratics(0.0)
        masses = u_0.compute_weights(x_0[:SHARED_AXES_MASS_SAMPLES].T.double()).mean(1)
        matrices = u_0.build_matrices(potential.eigenvalues).unflatten(1, (self.dim, -1))
        return replace(self.scaling, rotation=diagonalise_jointly(matrices, masses).cpu())

    def initialise(
        self,
        structure: Structure,
        scaling: Scaling,
        beta: float,
        dtype: torch.dtype,
        is_final: bool = False,
    ) -> InitialPotential:
        """Fit the potential that a method starts from.

        Args:
            structure: its structure.
            scaling: its coordinates, from `fit_scaling`.
            beta: β.
            dtype: its dtype.
            is_final: whether no gradient training follows, so that more samples and rounds pay off.

        Returns:
            The potential, with the scales that training needs.
        """
        settings, is_frozen = self.settings, self.freezes_matrices(structure)
        options = self._build_options(structure)
        sample_count = self._count_clustered_samples(structure)
        if is_final:
            sample_count = max(sample_count, FINAL_WEIGHT_COUNT // structure.components)
        if self.uses_shrinkage(structure):
            required_count = settings.samples_per_dim * structure.components * self.dim
            sample_count = max(sample_count, min(required_count, MAX_SAMPLE_COUNT))
        if is_frozen:
            options = replace(
                options,
                round_count=settings.em_frozen_rounds,
                target_step=settings.em_frozen_target_step,
                refinement_count=settings.em_frozen_refinements,
            )
        elif is_final:
            options = replace(options, round_count=settings.em_backward_rounds)
        endpoints = self.normalise(self.subsample_pairs(sample_count), scaling, dtype)
        initial = self._match_moments(endpoints, structure, beta, options)
        return replace(initial, freezes_matrices=is_frozen)

    def fit(
        self,
        endpoints: Endpoints,
        structure: Structure,
        round_count: int | None = None,
        is_concentric: bool | None = None,
    ) -> MixturePotential:
        """Fit a candidate potential, with β = ∞.

        Args:
            endpoints: normalised samples.
            structure: the candidate's structure.
            round_count: the number of rounds; by default, `em_rounds`.
            is_concentric: whether to cluster by radius; by default, as `concentric_structure` says.

        Returns:
            The potential.
        """
        options = self._build_options(structure, round_count, is_concentric)
        return self._match_moments(endpoints, structure, math.inf, options).potential

    def subsample_pairs(self, max_count: int) -> Pairs:
        """Return shuffled subsamples, in one order so that a fit finds its candidate's clusters."""
        x_0, x_1 = (
            subsample(x, max_count, create_generator(self.seed, "start", is_target))
            for is_target, x in ((False, self.pairs.x_0), (True, self.pairs.x_1))
        )
        return Pairs(x_0, x_1, paired=False)

    def normalise(
        self, pairs: Pairs, scaling: Scaling, dtype: torch.dtype | None = None
    ) -> Endpoints:
        """Return `pairs`, flattened, in the coordinates of `scaling` and in a sufficient dtype."""
        return _normalise_pairs(pairs, scaling, dtype or self._search_dtype)

    @cached_property
    def _search_dtype(self) -> torch.dtype:
        """The dtype of the candidates. The principal axes reveal directions of low variance."""
        is_small = self.dim <= MAX_AUTOMATIC_PRINCIPAL_DIM
        scaling = self.principal_scaling if is_small else self.scaling
        return select_dtype(self.search_pairs[0], scaling, self.eps)

    @cached_property
    def _representative_count(self) -> int:
        """The size of a subsample that represents a rare, remote cluster at either endpoint."""
        sizes = [
            REMOTE_SAMPLE_COUNT * len(x) // count
            for x in (self.pairs.x_0, self.pairs.x_1)
            if (count := count_remote_samples(x))
        ]
        width = max(self.dim, self.settings.max_components_low_dim)
        return min(max(sizes, default=0), MAX_SUBSAMPLE_NUMEL // width)

    def _count_clustered_samples(self, structure: Structure) -> int:
        """Return the number of target samples that k-means sees."""
        count = max(MIN_SAMPLE_COUNT, SAMPLES_PER_COMPONENT * structure.components)
        return max(count, self._representative_count)

    def _build_options(
        self,
        structure: Structure,
        round_count: int | None = None,
        is_concentric: bool | None = None,
    ) -> MomentMatching:
        """Return the options of `initialise_potential` for `structure`."""
        settings, is_regularised = self.settings, self.uses_shrinkage(structure)
        if is_concentric is None:
            is_concentric = structure.covariance == "full" and bool(self.concentric_structure)
        return MomentMatching(
            round_count=round_count or settings.em_rounds,
            source_step=settings.em_source_step,
            target_step=settings.em_target_step,
            shrinkage=settings.shrinkage * is_regularised,
            whitening=settings.whitening * is_regularised,
            clustered_sample_count=self._count_clustered_samples(structure),
            is_concentric=is_concentric,
        )

    def _match_moments(
        self, endpoints: Endpoints, structure: Structure, beta: float, options: MomentMatching
    ) -> InitialPotential:
        is_full, eps = structure.covariance == "full", self.eps / self.scaling.scale**2
        generator = create_generator(self.seed, "clusters")
        return initialise_potential(
            *endpoints, structure.components, is_full, eps, beta, generator, options
        )


def select_dtype(pairs: Pairs, scaling: Scaling, eps: float) -> torch.dtype:
    """Choose float32, unless a low-variance axis, an outlier or ε makes the logits too large.

    Args:
        pairs: samples, before `scaling`.
        scaling: the coordinates of the fit.
        eps: ε, in the units of `pairs`.

    Returns:
        float32 or float64.
    """
    x_0, x_1 = _normalise_pairs(pairs, scaling, torch.float32)
    min_variance = float(x_1[:: len(x_1) // 4096 + 1].var(0, correction=0).min())
    max_value = max(max(-float(x.min()), float(x.max())) for x in (x_0, x_1))
    is_in_range = min_variance > FLOAT32_MIN_VARIANCE and max_value < FLOAT32_MAX_VALUE
    min_eps, max_eps = FLOAT32_EPS_RANGE
    is_accurate = is_in_range and min_eps < eps / scaling.scale**2 < max_eps
    return torch.float32 if is_accurate else torch.float64


def _normalise_pairs(pairs: Pairs, scaling: Scaling, dtype: torch.dtype) -> Endpoints:
    """Return both endpoints, flattened, in the coordinates of `scaling`."""
    x_0, x_1 = scaling.normalise(pairs.x_0, 0.0, dtype), scaling.normalise(pairs.x_1, 1.0, dtype)
    return x_0.flatten(1), x_1.flatten(1)
