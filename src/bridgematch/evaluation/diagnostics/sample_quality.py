"""Post-fit checks that outputs are distributed like the target, and depend on their inputs.

They use training samples, so a fit that passes may still be overfitted. Held-out metrics show that.
"""

import math
import warnings
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.codecs.linear import LinearCodec
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.errors import FitWarning
from bridgematch.evaluation.diagnostics.thresholds import CheckThresholds, load_check_thresholds
from bridgematch.evaluation.metrics.sample_quality import (
    FOLD_COUNT,
    MIN_CLASSIFIER_SAMPLE_COUNT,
    compute_rank_correlation,
    iterate_fold_aucs,
)
from bridgematch.evaluation.sampling import (
    get_column_name,
    is_weighted,
    sample_outputs,
    select_initial_samples,
)
from bridgematch.maths.distances import compute_ks_distances
from bridgematch.runtime.randomness import create_generator

# Allowances for sampling error, in numbers of samples.
NEGATIVE_COUNT_ALLOWANCE, OUT_OF_RANGE_COUNT_ALLOWANCE = 5, 12
CLASSIFIER_BIN_COUNT = 63  # At the default resolution, this covers ±3 standard deviations.
DECISIVE_Z_SCORE = 3


def check_sample_quality(
    bridge: Bridge, marginals: Marginals, seed: int, thresholds: CheckThresholds | None = None
) -> None:
    """Issue a `FitWarning` for each interval whose outputs fail a check.

    Only fits to unpaired vectors, without a nonlinear codec, are checked.

    Args:
        bridge: the fitted bridge.
        marginals: its training samples.
        seed: the seed of the subsample and of the noise.
        thresholds: the limits of the checks; by default, those in conf/diagnostics.
    """
    is_linear = all(isinstance(codec, LinearCodec) for codec in bridge.codecs)
    if len(marginals.layout.shape) != 1 or not is_linear or marginals.paired:
        return
    thresholds = thresholds or load_check_thresholds()
    for index, (start, end) in enumerate(pairwise(marginals.times)):
        source, target = marginals.snapshots[index : index + 2]
        count = min(thresholds.quality_sample_count, len(target))
        count = count if marginals.noise_source else min(count, len(source))
        if count < MIN_CLASSIFIER_SAMPLE_COUNT:
            continue
        generator = create_generator(seed, "plausibility", index)
        target = target.draw_samples(count, generator)
        inputs = select_initial_samples(bridge, source, target, generator, (start, end))
        outputs, messages = sample_outputs(bridge, inputs, seed, start=start, t=end), []
        if not marginals.noise_source:
            messages += _check_input_dependence(bridge, inputs.x, outputs, end - start, thresholds)
        output_latents, target_latents = bridge.encode(outputs), bridge.encode(target.x)
        if target_latents.shape == target.x.shape:  # With `pca`, the columns were not fitted.
            messages += _check_columns(bridge, outputs, target.x, thresholds)
        if not messages and not is_weighted(bridge, marginals):
            messages += _check_classifier(bridge, output_latents, target_latents, thresholds)
        messages += _check_copied_columns(bridge, inputs, outputs, target, thresholds)
        if messages:
            prefix = f"At time {end:g}: " if len(marginals.times) > 2 else ""
            warnings.warn(prefix + " ".join(messages), FitWarning, stacklevel=2)


def _quantise_columns(outputs: Tensor, target: Tensor, resolution: float) -> tuple[Tensor, Tensor]:
    """Round both samples to `resolution` standard deviations, so a near miss is not an error."""
    centre, step = target.double().median(0).values, resolution * target.double().std(0)
    step = step.where(step > 1e-7 * centre.abs(), math.inf)  # A constant column becomes zero.
    return ((outputs - centre) / step).round(), ((target - centre) / step).round()


def _compute_ks_allowance(column_count: int, inverse_sample_count: float) -> float:
    """Return a high quantile of the largest KS distance that sampling error alone gives."""
    return math.sqrt((4 + math.log(column_count)) * inverse_sample_count)


def _check_input_dependence(
    bridge: Bridge, inputs: Tensor, outputs: Tensor, duration: float, thresholds: CheckThresholds
) -> list[str]:
    """Report noise that is so large, for most columns, that outputs ignore their inputs."""
    if bridge.codecs or bridge.traits.standardise:
        return []
    variances, noise_variance = (
        outputs.double().var(0),
        (bridge.settings.get("eps") or 0) * duration,
    )
    is_dominated = (variances > 0) & (thresholds.max_noise_ratio * variances < noise_variance)
    if 2 * is_dominated.sum() < len(is_dominated) or variances.max() < noise_variance:
        return []
    correlation = compute_rank_correlation(inputs, outputs)
    if correlation is None or correlation > thresholds.min_rank_correlation:
        return []
    return [
        f"Outputs are nearly independent of their inputs, with a median rank correlation of "
        f"{correlation:.2f}: eps far exceeds the variance of {is_dominated.sum()} of the "
        f"{len(is_dominated)} columns. Set standardise=quantiles."
    ]


def _check_columns(
    bridge: Bridge, outputs: Tensor, target: Tensor, thresholds: CheckThresholds
) -> list[str]:
    """Report the column whose sign, range or distribution differs most from the target's."""
    is_negative = outputs < -thresholds.resolution * target.double().std(0)
    negative_fractions = is_negative.double().mean(0) * (target.amin(0) >= 0)
    outputs, target = _quantise_columns(outputs, target, thresholds.resolution)
    (count, column_count), (low, high) = target.shape, target.aminmax(dim=0)
    checks = [
        (
            negative_fractions,
            thresholds.max_negative_fraction + NEGATIVE_COUNT_ALLOWANCE / count,
            "is negative in {:.0%} of the samples, but never in the target",
        ),
        (
            ((outputs < low) | (outputs > high)).double().mean(0),
            thresholds.max_out_of_range_fraction + OUT_OF_RANGE_COUNT_ALLOWANCE / count,
            "is outside the target's range in {:.0%} of the samples",
        ),
        (
            compute_ks_distances(outputs, target),
            thresholds.max_ks_distance + _compute_ks_allowance(column_count, 1 / count),
            "differs from the target's by a Kolmogorov–Smirnov distance of {:.2f}",
        ),
    ]
    uses_quantiles = bridge.traits.standardise == "quantiles"
    advice = "Try more steps, or see `kinds`." if uses_quantiles else "Try standardise=quantiles."
    for values, limit, template in checks:
        if values.max() > limit:
            name = get_column_name(bridge, int(torch.argmax(values)))
            return [f"In the outputs, {name} {template.format(float(values.max()))}. {advice}"]
    return []


def _check_classifier(
    bridge: Bridge, outputs: Tensor, target: Tensor, thresholds: CheckThresholds
) -> list[str]:
    """Report outputs that fail a classifier two-sample test."""
    if target.shape[1] <= 2:  # There the energy distance has as much power, and costs far less.
        return []
    limit, aucs = thresholds.max_auc + 1 / math.sqrt(len(target)), []
    outputs, target = _quantise_columns(outputs, target, thresholds.resolution)
    for fold_auc in iterate_fold_aucs(outputs, target, thresholds.tree_count, CLASSIFIER_BIN_COUNT):
        aucs.append(fold_auc)
        # The remaining folds are skipped once they are very unlikely to change the decision.
        # An AUC on m samples of each class has a variance of at most about 1/(6 m).
        variance = (FOLD_COUNT / len(aucs) - 1) / (6 * len(target))
        if abs((auc := float(np.mean(aucs))) - limit) > DECISIVE_Z_SCORE * math.sqrt(variance):
            break
    if auc < limit:
        return []
    advice = "more steps, or light_sbb"
    if bridge.settings["family"] == "mixture":
        advice = "covariance=full, " if bridge.settings.get("covariance") != "full" else ""
        advice += "more components, or sf2m"
    return [
        f"A classifier distinguishes the outputs from target samples with an AUC of {auc:.2f}, "
        f"where 0.5 means indistinguishable. Try {advice}."
    ]


def _check_copied_columns(
    bridge: Bridge, inputs: Snapshot, outputs: Tensor, target: Snapshot, thresholds: CheckThresholds
) -> list[str]:
    """Report each copied column within whose categories the outputs differ from the target."""
    input_categories, target_categories = inputs.copied_categories, target.copied_categories
    if input_categories is None or target_categories is None:
        return []
    names = set(input_categories.dtype.names or ()) & set(target_categories.dtype.names or ())
    overall_distances, messages = compute_ks_distances(outputs, target.x), []
    for name in sorted(names):
        results = []
        for category in np.intersect1d(input_categories[name], target_categories[name]).tolist():
            is_member = input_categories[name] == category
            category_target = target.x[target_categories[name] == category]
            # Weights repeat samples, and the repeats do not reduce the sampling error.
            counts = [len(x.unique(dim=0)) for x in (inputs.x[is_member], category_target)]
            allowance = _compute_ks_allowance(outputs.shape[1], sum(1 / n for n in counts))
            distances = compute_ks_distances(outputs[is_member], category_target)
            excess, column = (distances - overall_distances).max(0)
            excess_over_allowance = float(excess) - allowance
            results.append((excess_over_allowance, category, int(column), float(distances[column])))
        if results and (worst := max(results))[0] > thresholds.max_ks_distance:
            _, category, column_index, distance = worst
            messages.append(
                f"Column {name!r} is copied from the input, but the features depend on it: where "
                f"it is {category!r}, {get_column_name(bridge, column_index)} differs from the "
                f"target's by a Kolmogorov–Smirnov distance of {distance:.2f}. Name it in "
                f"`features` to transport it as a category, or set condition={name!r} to keep it "
                "fixed."
            )
    return messages
