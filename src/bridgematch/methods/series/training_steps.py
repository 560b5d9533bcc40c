"""From series to training samples: each step's residual, with the encoded past as its condition."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bridgematch.bridges.series_process import encode_past
from bridgematch.data.series import cut_windows
from bridgematch.errors import InputError
from bridgematch.limits import check_element_count
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.series.settings import SeriesSettings
from bridgematch.nn.step_network import StepNetwork
from bridgematch.runtime.randomness import create_generator, fork_global_rng, subsample
from bridgematch.transforms.increments import IncrementTransform

MIN_STEP_COUNT = 50
MIN_PATH_COUNT = 10  # Fewer paths do not show how a series starts, so windows are cut from them.
# Adjacent steps have similar features, so held-out steps form long blocks.
MAX_BLOCK_LENGTH, MIN_BLOCK_COUNT = 32, 50
CHUNK_ELEMENT_COUNT = 2**21
MIN_LAGS, LAG_SAMPLE_COUNT, LAG_STANDARD_ERRORS = 2, 20_000, 6


@dataclass(frozen=True)
class TrainingSteps:
    """The samples of a fit, and the untrained parts that were fitted to the series.

    Attributes:
        settings: The settings, with `window` and `lags` resolved.
        transform: The map between the series and their residuals.
        network: The initial network, whose encoder computed the conditions.
        training: Steps from 0 to their residuals (m, d), with features (m, tokens, features).
        held_out: Steps of the same form, from blocks of time that `training` excludes.
        distinct_count: The number of steps in the series. Overlapping windows repeat them.
    """

    settings: SeriesSettings
    transform: IncrementTransform
    network: StepNetwork
    training: Pairs
    held_out: Pairs
    distinct_count: int

    @classmethod
    def from_series(cls, series: Tensor, settings: SeriesSettings, seed: int) -> Self:
        """Prepare the float64 `series` (n, length, d) for a fit with `settings` and `seed`."""
        window, channel_count = _resolve_window(series, settings), series.shape[2]
        distinct_count, stride = series.shape[:2].numel(), math.ceil(window / settings.max_overlap)
        first_values = series[:, : series.shape[1] - window + 1].flatten(0, 1)
        transform = IncrementTransform.fit(series, first_values, settings.logarithm)
        levels = transform.compute_levels(series)
        generator = create_generator(seed, "series")
        residuals = _fill_deterministic(transform.compute_residuals(levels), generator)[:, 1:]
        lags = settings.lags or _select_lags(residuals, window, settings)
        factor_count = min(settings.factors, channel_count - 1)
        with fork_global_rng(seed, "network"):
            network = StepNetwork(
                channel_count, factor_count, window, lags, settings.width, settings.components
            )
        network.fit_correlation(residuals.flatten(0, 1))

        numel = network.encoder.token_count * network.encoder.feature_count
        check_element_count("One encoded window", window * numel, "Lower window or lags.")
        max_count = max(settings.max_feature_elements // numel, MIN_STEP_COUNT)
        # Overlapping windows add little once the distinct steps alone fill the memory.
        stride = min(window, max(stride, window * distinct_count // max_count))
        indices = cut_windows(torch.arange(distinct_count).view(len(series), -1), window, stride)
        fraction = max_count / indices.numel()
        parts = []
        for chunk in indices.split(max(1, CHUNK_ELEMENT_COUNT // (window * numel))):
            z = levels.flatten(0, 1)[chunk]
            is_kept = torch.rand(chunk.shape, generator=generator) < fraction
            features = encode_past(network.encoder, transform, z)[0][:, :-1]
            parts.append(
                (features[is_kept], transform.compute_residuals(z)[is_kept], chunk[is_kept])
            )
        features, targets, kept_indices = map(torch.cat, zip(*parts, strict=True))
        targets = _fill_deterministic(targets, generator)
        network.fit_normalisation(features)

        blocks = kept_indices // min(max(distinct_count // MIN_BLOCK_COUNT, 1), MAX_BLOCK_LENGTH)
        block_count = int(blocks.max()) + 1
        ranks = torch.randperm(block_count, generator=generator)
        is_held_out = ranks[blocks] < settings.holdout * block_count
        training, held_out = (
            Pairs(torch.zeros_like(targets[mask]), targets[mask], condition=features[mask])
            for mask in (~is_held_out, is_held_out)
        )
        settings = settings.replace_values(window=window, lags=lags)
        return cls(settings, transform, network, training, held_out, distinct_count)


def _resolve_window(series: Tensor, settings: SeriesSettings) -> int:
    path_count, length, channel_count = series.shape
    if path_count * (length - 1) < max(MIN_STEP_COUNT, 2 * channel_count):
        raise InputError(
            f"{path_count:,} series of {length:,} values in {channel_count:,} channels are too "
            f"few. Give at least {max(MIN_STEP_COUNT, 2 * channel_count):,} steps in all, with "
            "shape (n, length, channels) or (length, channels)."
        )
    if settings.window is None:
        if path_count >= MIN_PATH_COUNT and length <= 2 * settings.max_window:
            return length
        return min(settings.max_window, max(length // 4, 2))
    if path_count * (length - settings.window + 1) < MIN_PATH_COUNT:
        maximum = length + 1 - math.ceil(MIN_PATH_COUNT / path_count)
        raise InputError(
            f"window={settings.window:,} is too long for {path_count:,} series of {length:,} "
            f"values. Give at most {maximum:,}."
        )
    return settings.window


def _fill_deterministic(residuals: Tensor, generator: torch.Generator) -> Tensor:
    """Replace the NaN of each deterministic step by noise, which the transform scales to 0."""
    return residuals.where(residuals.isfinite(), torch.randn(residuals.shape, generator=generator))


def _select_lags(residuals: Tensor, window: int, settings: SeriesSettings) -> int:
    """Return the last lag that matters in a linear autoregression of any channel."""
    max_lags = min(settings.max_lags, window // 2, residuals.shape[1] // 2)
    if max_lags <= MIN_LAGS:
        return MIN_LAGS
    path_count, length, _ = residuals.shape
    starts = torch.arange(path_count * (length - max_lags))
    starts = subsample(starts, LAG_SAMPLE_COUNT, create_generator(0))
    paths, steps = starts % path_count, starts // path_count
    windows = residuals[paths[:, None], steps[:, None] + torch.arange(max_lags + 1)]
    x = windows.flip(1).asinh().permute(2, 0, 1)  # asinh limits the leverage of heavy tails.
    moments = (x.mT @ x).double() / len(starts)
    ridge = 1e-3 * torch.eye(max_lags)
    coefficients = torch.linalg.solve(moments[:, 1:, 1:] + ridge, moments[:, 1:, 0])
    threshold = max(settings.min_lag_coefficient, LAG_STANDARD_ERRORS / len(starts) ** 0.5)
    significant = (coefficients.abs() > threshold).any(0).nonzero()[:, 0] + 1
    return max([MIN_LAGS, *significant.tolist()])
