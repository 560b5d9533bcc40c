"""Model selection: a mixture's covariance type and number of components, from held-out samples.

Each candidate is fitted by a few rounds of moment matching, on m of the n samples. With p
parameters, its dual objective is about p/2m too low on those samples, and as much too high on
held-out ones. A fit to all n samples would therefore score about

    (fitted + held_out)/2 + (m/n) (held_out − fitted)/2,

where the second term is the overfitting penalty.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from bridgematch.maths.gaussian import is_gaussian
from bridgematch.maths.separated_clusters import count_separated_clusters
from bridgematch.methods.mixture.fitter import (
    MAX_AUTOMATIC_PRINCIPAL_DIM,
    MAX_DIMS,
    MIN_SEARCH_SAMPLE_COUNT,
    SHARED_AXES_COMPONENTS,
    MixtureFitter,
    Structure,
)
from bridgematch.methods.mixture.settings import CovarianceType
from bridgematch.potentials.mixture.initialisation import compute_dual_objective
from bridgematch.potentials.mixture.potential import MixturePotential
from bridgematch.transforms.scaling import Scaling

MAX_REQUESTED_NUMEL = 300_000  # in full matrices, for a number of components that was given
LARGE_SAMPLE_COUNT = 6000  # Above it, the shares of clusters hardly differ between subsamples.
MIN_HALVED_COMPONENTS = 4
MIN_EARLY_STOP_COMPONENTS = 13
# A full candidate's cost is K (d² + COMPONENT_OVERHEAD). Expensive ones are extrapolated.
COMPONENT_OVERHEAD, MAX_SEARCH_COST, MAX_CHEAP_COMPONENTS = 1000, 70_000, 31
SMALL_EPS = 0.1  # Below this normalised ε, the candidates' scores are noisy.
UNDERFIT_MARGINS = 5  # A larger gain from the last doubling shows that a type underfits.
NORMALITY_SAMPLE_COUNT, CLUSTER_SAMPLE_COUNT, AXES_SAMPLE_COUNT = 20_000, 1000, 3000


class _Candidate(NamedTuple):
    """A fitted structure. Its scores are in nats per sample, and lower is better."""

    structure: Structure
    potential: MixturePotential
    score: float  # extrapolated to all samples
    lenient_score: float  # the same, with `overfit_weight` applied to shrunk matrices
    held_out_score: float = math.inf
    last_gain: float = 0.0  # in `score`, from the last doubling of the components of its type
    is_extrapolated: bool = False  # whether `structure` is larger than `potential`


@dataclass(frozen=True)
class StructureSearch:
    """Selects the structure of a mixture for the samples of `fitter`."""

    fitter: MixtureFitter

    def select(
        self, covariance: CovarianceType | None, components: int | None, allows_full: bool = True
    ) -> Structure:
        """Choose whichever of `covariance` and `components` is None.

        Args:
            covariance: the required covariance type, or None.
            components: the required number of components, or None.
            allows_full: whether full and shared matrices are candidates from `search_min_dim` on.

        Returns:
            The structure.
        """
        fitter, dim = self.fitter, self.fitter.dim
        if covariance is None and fitter.is_low_dimensional:
            covariance = "full" if dim > 1 else "diagonal"
        base_type = covariance or self._select_diagonal_type()
        is_too_small = min(len(fitter.pairs.x_0), fitter.target_count) < MIN_SEARCH_SAMPLE_COUNT
        if (covariance and components) or dim > MAX_DIMS["full"] or is_too_small:
            return Structure(base_type, components or fitter.count_max_components(base_type))
        allows_full &= (components or 1) * dim**2 <= MAX_REQUESTED_NUMEL
        if covariance or not allows_full:
            return self._select_best(self._fit_candidates(base_type, components)).structure
        if concentric := fitter.concentric_structure:
            # Scores are dominated by typical samples, whereas the last components fit the tails.
            return Structure("full", components or concentric.components)
        structure = self._compare_types(base_type, components)
        is_large = fitter.target_count > 2 * LARGE_SAMPLE_COUNT
        if structure.covariance == "shared" and not components and is_large:
            # Without spare components, two clusters can share one. These need few samples each.
            return Structure("shared", max(structure.components, SHARED_AXES_COMPONENTS))
        return structure

    @cached_property
    def prefers_more_components(self) -> bool:
        """Whether the data is low-dimensional, but not Gaussian, for which K = 1 is exact."""
        fitter = self.fitter
        if not fitter.is_low_dimensional:
            return False
        pairs = fitter.subsample_pairs(NORMALITY_SAMPLE_COUNT)
        return not all(map(is_gaussian, fitter.normalise(pairs, fitter.scaling)))

    @property
    def _margin(self) -> float:
        """The gain in score that justifies a larger model."""
        return self.fitter.settings.search_margin * self.fitter.dim

    @property
    def _rotation_penalty(self) -> float:
        """Akaike's estimate of what a fitted rotation gains by chance, in nats per sample."""
        return self.fitter.dim**2 / 2 / self.fitter.target_count

    @cached_property
    def _min_components(self) -> int:
        """A lower bound, because short fits to subsamples do not show every useful component."""
        fitter, count = self.fitter, self.fitter.target_count
        if not fitter.is_low_dimensional and count < LARGE_SAMPLE_COUNT:
            # The clusters' shares differ by chance in the held-out samples, like overfitting.
            pairs = fitter.subsample_pairs(CLUSTER_SAMPLE_COUNT)
            return count_separated_clusters(fitter.normalise(pairs, fitter.scaling)[1])
        return min(20, max(8, count // 1500)) if self.prefers_more_components else 1

    def _compare_types(self, base_type: CovarianceType, components: int | None) -> Structure:
        """Return the best structure among `base_type`, shared axes and full matrices."""
        fitter, margin = self.fitter, self._margin
        diagonal = self._select_best(self._fit_candidates(base_type, components))
        candidates = self._fit_candidates("full", components)
        full = self._select_best(candidates)
        conservative = min(candidates, key=lambda candidate: candidate.held_out_score)
        if full.structure.components > 1 and not full.is_extrapolated:
            basis = conservative if conservative.structure.components > 1 else full
            x_0 = fitter.normalise(fitter.search_pairs[0], fitter.scaling)[0]
            scaling = fitter.fit_shared_scaling(basis.potential, x_0)
            shared = self._select_best(self._fit_candidates("shared", components, scaling))
            diagonal = shared if shared.score < diagonal.score - margin else diagonal
        if diagonal.last_gain < margin and fitter.target_count > LARGE_SAMPLE_COUNT:
            # The data has only a few clusters, and full matrices overfit the subsample too much for
            # their extrapolated score to be reliable. So both scores are extrapolated half as far.
            full, diagonal = (
                candidate._replace(score=(candidate.score + candidate.held_out_score) / 2)
                for candidate in (conservative, diagonal)
            )
        is_underfitted = diagonal.last_gain >= UNDERFIT_MARGINS * margin
        full_score = full.lenient_score if is_underfitted else full.score
        return (full if full_score < diagonal.score - margin else diagonal).structure

    def _select_diagonal_type(self) -> CovarianceType:
        """Return `principal` if its axes beat the data's columns by more than chance.

        Those axes suit correlated columns, but not clusters that extend along the columns.
        """
        fitter = self.fitter
        if fitter.dim > MAX_AUTOMATIC_PRINCIPAL_DIM:
            return "diagonal"
        pairs = fitter.subsample_pairs(AXES_SAMPLE_COUNT)
        structure, scores = Structure("diagonal", min(8, fitter.target_count // 100) or 1), []
        for scaling in (fitter.scaling, fitter.principal_scaling):
            endpoints = fitter.normalise(pairs, scaling)
            scores.append(compute_dual_objective(fitter.fit(endpoints, structure, 1), *endpoints))
        return "principal" if scores[0] - scores[1] > self._rotation_penalty else "diagonal"

    def _fit_candidates(
        self, covariance: CovarianceType, components: int | None, scaling: Scaling | None = None
    ) -> list[_Candidate]:
        """Fit one covariance type, doubling the number of components while the score improves."""
        fitter = self.fitter
        # Noisy scores must be worse twice in a row before the search stops.
        window = 2 if fitter.eps < SMALL_EPS * fitter.scaling.scale**2 else 1
        candidates: list[_Candidate] = []
        for count in [components] if components else self._list_component_counts(covariance):
            structure = Structure(covariance, count)
            if len(candidates) > 1 and self._is_expensive(structure):
                return candidates + self._extrapolate(candidates)
            candidates.append(
                self._fit_candidate(structure, scaling or fitter.fit_scaling(structure))
            )
            scores = [candidate.lenient_score for candidate in candidates]
            can_stop = len(scores) > 2 and count >= MIN_EARLY_STOP_COMPONENTS
            if can_stop and min(scores[-window:]) > min(scores):
                break
        return candidates

    def _is_expensive(self, structure: Structure) -> bool:
        """Return whether fitting `structure` would dominate the time of the search."""
        cost = structure.components * (self.fitter.dim**2 + COMPONENT_OVERHEAD)
        is_large = cost > MAX_SEARCH_COST and structure.components > MAX_CHEAP_COMPONENTS
        return is_large and self.fitter.uses_shrinkage(structure)

    def _extrapolate(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Return a larger structure, unfitted, if the last doubling gained clearly.

        Later doublings are projected to gain geometrically less, and must each gain the margin.
        """
        last = candidates[-1]
        gains = [a.lenient_score - b.lenient_score for a, b in pairwise(candidates[-3:])]
        if gains[-1] < UNDERFIT_MARGINS * self._margin:
            return []
        covariance, decay = last.structure.covariance, gains[-1] / max(gains)
        counts = [
            k for k in self._list_component_counts(covariance) if k > last.structure.components
        ]
        useful_counts = [k for i, k in enumerate(counts, 1) if gains[-1] * decay**i > self._margin]
        largest = last._replace(
            structure=Structure(covariance, max(useful_counts, default=counts[0])),
            lenient_score=last.lenient_score - gains[-1],
            held_out_score=math.inf,
            is_extrapolated=True,
        )
        return [largest]

    def _list_component_counts(self, covariance: CovarianceType) -> list[int]:
        """Return 1, the maximum, and its successive halves, in increasing order."""
        maximum = self.fitter.count_max_components(covariance)
        halves = (maximum >> shift for shift in range(maximum.bit_length()))
        counts = {1, *(count for count in halves if count >= MIN_HALVED_COMPONENTS)}
        return sorted({count for count in counts if count >= self._min_components} | {maximum})

    def _fit_candidate(self, structure: Structure, scaling: Scaling) -> _Candidate:
        """Fit `structure` to the search samples, and extrapolate its score to all samples."""
        fitter = self.fitter
        fitted, held_out = (fitter.normalise(pairs, scaling) for pairs in fitter.search_pairs)
        potential = fitter.fit(fitted, structure)
        low, high = (compute_dual_objective(potential, *x) for x in (fitted, held_out))
        if not math.isfinite(low + high):
            return _Candidate(structure, potential, math.inf, math.inf)
        # The principal axes were fitted to the held-out samples too.
        middle = (low + high) / 2 + self._rotation_penalty * (structure.covariance == "principal")
        penalty = (high - low) / 2 * len(fitted[1]) / len(fitter.pairs.x_1)
        # Noisy correlations cost likelihood, but harm samples far less than missing components do.
        weight = fitter.settings.overfit_weight if fitter.uses_shrinkage(structure) else 1
        return _Candidate(structure, potential, middle + penalty, middle + weight * penalty, high)

    def _select_best(self, candidates: list[_Candidate]) -> _Candidate:
        """Return a candidate within the margin of the best, with the best `score` of all."""
        limit = min(candidate.lenient_score for candidate in candidates) + self._margin
        eligible = [candidate for candidate in candidates if candidate.lenient_score <= limit]
        return eligible[-1 if self.prefers_more_components else 0]._replace(
            score=min(candidate.score for candidate in candidates),
            last_gain=candidates[-2:][0].score - candidates[-1].score,
        )
