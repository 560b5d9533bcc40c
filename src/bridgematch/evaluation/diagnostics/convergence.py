"""The check that follows every fit: did training finish, and does the model reach the target?"""

import math
import warnings
from typing import Any

import torch
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.bridges.segment import Segment
from bridgematch.errors import FitWarning, NumericalError
from bridgematch.evaluation.diagnostics.thresholds import CheckThresholds, load_check_thresholds
from bridgematch.evaluation.sampling import subsample_pairs
from bridgematch.maths.distances import compute_mean_distance
from bridgematch.methods.base import Method

DIVERGENCE_MESSAGE = "Training diverged: the outputs lie far outside the data. Decrease lr."
ENERGY_SAMPLING_ALLOWANCE = 8  # over the sample count, added to `max_energy_distance`
MIN_TARGET_STD = 0.3  # in normalised units: a near point mass is judged on the problem's scale
MAX_ADVISED_BETA = 30  # A larger β changes the bridge too little to be worth advising.


def check_convergence(
    method: Method[Any], device: torch.device, thresholds: CheckThresholds | None = None
) -> bool:
    """Transport a subsample of the training data, and compare it with the target.

    Args:
        method: the trained method.
        device: the device to transport on.
        thresholds: the limits of the check; by default, those in conf/diagnostics.

    Returns:
        Whether the fit passed. Otherwise a `FitWarning` has been issued.

    Raises:
        NumericalError: if training has diverged.
    """
    thresholds, seed = thresholds or load_check_thresholds(), method.task.seed
    scale, full_target = method.scaling.scale, method.rows.x_1
    segment = Segment(method.leg().model.to(device), method.scaling)
    pairs = subsample_pairs(method.rows, seed, thresholds.convergence_sample_count)
    target = pairs.x_1.flatten(1).double() / scale
    try:
        options = SamplingOptions(condition=pairs.condition)
        outputs = segment.sample(pairs.x_0.double(), [1.0], options, seed)[0].flatten(1) / scale
    except NumericalError as error:
        raise NumericalError(DIVERGENCE_MESSAGE) from error
    target_range = float((full_target.amax(0) - full_target.amin(0)).max()) / scale
    distance = (outputs - target.mean(0)).square().mean().sqrt()
    if not distance < thresholds.max_distance_in_ranges * (1 + target_range):
        raise NumericalError(DIVERGENCE_MESSAGE)

    messages = _check_training_length(method)
    messages += _check_marginal(outputs, target, method.settings, thresholds)
    if pairs.paired and not method.settings.eps:
        messages += _check_paired_error(outputs, target, thresholds)
    if messages:
        warnings.warn(" ".join(messages), FitWarning, stacklevel=2)
    return not messages


def _check_training_length(method: Method[Any]) -> list[str]:
    """Report training that had too few steps, or that stopped early."""
    steps, module, messages = method.settings.steps, method.module, []
    if steps < method.min_steps:
        messages.append(f"steps={steps} is too few for the fit to converge.")
    if not 0 < module.global_step < module.total_steps:  # It is 0 after training in forked ranks.
        return messages
    if module.phase_count > 1:
        messages.append(
            f"Training stopped in phase {-(-module.global_step // steps)} of {module.phase_count}, "
            "so the coupling has not converged, and a direction may be untrained."
        )
    elif _has_timed_out(module.trainer):
        messages.append(
            f"max_time stopped training at step {module.global_step} of {module.total_steps}, so "
            "the fit is incomplete."
        )
    return messages


def _has_timed_out(trainer: Any) -> bool:
    timers = (callback for callback in trainer.callbacks if isinstance(callback, Timer))
    return any((seconds := timer.time_remaining()) is not None and seconds <= 0 for timer in timers)


def _check_marginal(
    outputs: Tensor, target: Tensor, settings: Any, thresholds: CheckThresholds
) -> list[str]:
    """Report outputs whose energy distance to the target is large."""
    target_distance = compute_mean_distance(target)
    cross_distance = compute_mean_distance(outputs, target)
    energy_distance = 2 * cross_distance - compute_mean_distance(outputs) - target_distance
    error = energy_distance / max(target_distance, MIN_TARGET_STD * math.sqrt(target.shape[1]))
    if error <= thresholds.max_energy_distance + ENERGY_SAMPLING_ALLOWANCE / len(target):
        return []
    advice = [f"more steps than {settings.steps}"]
    if settings.eps and settings.family != "adversarial":
        advice.append("a larger eps")
    if getattr(settings, "beta", math.inf) < MAX_ADVISED_BETA:
        advice.append("a larger beta")
    return [
        f"The transported source is far from the target: their energy distance is {error:.1%} of "
        f"the mean distance between target samples. Try {', or '.join(advice)}."
    ]


def _check_paired_error(outputs: Tensor, target: Tensor, thresholds: CheckThresholds) -> list[str]:
    """Report a deterministic model that does not map samples to their given partners."""
    error, random_error = (outputs - target).square().mean(), 2 * target.var(0).mean()
    if not error > thresholds.max_paired_error * random_error:
        return []
    return [
        f"The paired MSE is {error / random_error:.2f} of that of random partners, above the "
        f"threshold {thresholds.max_paired_error:g}. An ODE cannot represent pairs that are noisy, "
        "or whose straight paths cross. Use sf2m."
    ]
