"""Creates the callbacks of iterative matching from a method's settings."""

from dataclasses import replace

import torch
from torch import Tensor

from bridgematch.errors import UnsupportedError, lookup_option
from bridgematch.maths.marginal_projection import MARGINAL_PROJECTIONS
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.perturbations import Perturbation
from bridgematch.methods.settings import MethodSettings
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices, sample_indices
from bridgematch.training.guard import BASELINE_DRAW_COUNT, DriftGuard
from bridgematch.training.iterative import MAX_MEASURED_SAMPLES, IterativeMatching
from bridgematch.training.schedules import SCHEDULES
from bridgematch.transforms.scaling import Scaling

HELD_OUT_FRACTION = 0.1
MIN_HELD_OUT_COUNT = 100  # With fewer samples, sampling noise hides all but the largest errors.
MIN_REFERENCE_COUNT = 10


def create_drift_guard(
    rows: Pairs, settings: MethodSettings, seed: int
) -> tuple[Pairs, DriftGuard | None]:
    """Hold out samples for a `DriftGuard`, if `settings.guard` is set.

    Args:
        rows: all training samples, in the data's units.
        settings: the method's settings.
        seed: the seed of the split.

    Returns:
        The samples that remain for training, and the guard or None.
    """
    if not settings.guard:
        return rows, None
    training, held_out, baseline = zip(
        _split_indices(rows.x_0, seed), _split_indices(rows.x_1, seed), strict=True
    )
    can_project = settings.has_key("anchor") and settings.anchor != "ot"
    guard = DriftGuard(
        Pairs(rows.x_0[held_out[0]], rows.x_1[held_out[1]], paired=False),
        Pairs(rows.x_0[baseline[0]], rows.x_1[baseline[1]], paired=False),
        settings.guard_tolerance,
        "anchor=ot, or more steps" if can_project else "more steps",
    )
    return replace(rows, paired=False).select(*training), guard


def _split_indices(x: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices of the training, held-out and baseline samples of `x`.

    Tensors of equal length get the same split, so labels and conditions stay aligned.
    """
    count = min(int(HELD_OUT_FRACTION * len(x)), MAX_MEASURED_SAMPLES)
    if count >= MIN_HELD_OUT_COUNT:
        order = sample_balanced_indices(x, len(x), create_generator(seed, "guard", len(x)))
        return order[count:], order[:count], order[count : (BASELINE_DRAW_COUNT + 1) * count]
    # A small sample is used whole for training and comparison, with a bootstrap baseline.
    count, generator = max(len(x), MIN_REFERENCE_COUNT), create_generator(seed, "guard floor")
    bootstrap = sample_indices(x, BASELINE_DRAW_COUNT * count, generator)
    reference = sample_balanced_indices(x, count, generator)
    return torch.arange(len(x), device=x.device), reference, bootstrap


def create_iterative_matching(
    settings: MethodSettings, scaling: Scaling, perturbation: Perturbation | None, warm: bool
) -> IterativeMatching | None:
    """Create the callback that runs a method's schedule.

    Args:
        settings: the method's resolved settings.
        scaling: maps the data's units to the module's coordinates.
        perturbation: an artificial error to apply in each iteration, or None.
        warm: whether the module can generate pairs before it is trained.

    Returns:
        The callback, or None if the method has no schedule.
    """
    if settings.schedule is None:
        if perturbation is not None:
            raise UnsupportedError(
                f"method={settings.name!r} has no iterations to perturb. Remove perturbation, or "
                "use method='dsbm_imf'."
            )
        return None
    assert settings.iterations and settings.pairs
    return IterativeMatching(
        lookup_option("schedule", settings.schedule, SCHEDULES),
        settings.iterations,
        settings.pairs,
        settings.resample,
        settings.refresh,
        perturbation,
        lookup_option("anchor", settings.anchor, MARGINAL_PROJECTIONS),
        settings.mix,
        scaling,
        warm and settings.has_key("pairs"),
    )
