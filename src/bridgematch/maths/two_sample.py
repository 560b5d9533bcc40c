"""Classifier two-sample tests: how well a linear classifier separates two sets of images."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import adaptive_avg_pool2d, conv2d

from bridgematch.runtime.randomness import create_generator

THUMBNAIL_SIDE, FILTER_COUNT, POOLED_SIDE = 8, 64, 3
DITHER_FRACTION = 0.05  # of the thumbnails' standard deviation
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 100, 400  # of each set
# At 100 samples a set, this is 3.7 standard errors above the 0.5 of equal distributions.
DIFFERENT_CONTENT_AUC = 0.65


def compute_classifier_auc(features_0: Tensor, features_1: Tensor) -> float:
    """Return the leave-one-out AUC of a ridge classifier between two sets of features (n, d)."""
    x = torch.cat([features_0, features_1]).double().cpu()
    x = (x - x.mean(0)) / (x.std(0) + 1e-6)
    labels = torch.cat([-x.new_ones(len(features_0)), x.new_ones(len(features_1))])
    precision = torch.linalg.inv(x @ x.T / x.shape[1] + torch.diag(x.new_ones(len(x))))
    scores = labels - precision @ labels / precision.diag()
    scores_0, scores_1 = scores.split([len(features_0), len(features_1)])
    return float((1 + (scores_1[:, None] - scores_0).sign().mean()) / 2)


def compute_content_auc(x_0: Tensor, x_1: Tensor) -> float:
    """Return the AUC between two sets of images (n, channels, height, width), ignoring style.

    Greyscale thumbnails drop colour, noise and fine detail. Ranks undo any tone curve, and equal
    power spectra undo any linear filter. The features are responses of random edge filters.
    """
    generator = create_generator(0)
    spectra = [torch.fft.fft2(_rank_thumbnails(x.cpu().double(), generator)) for x in (x_0, x_1)]
    amplitudes = [spectrum.abs().square().mean(0).sqrt() + 1e-6 for spectrum in spectra]
    filters = torch.randn(FILTER_COUNT, 1, 3, 3, generator=generator, dtype=torch.float64)
    filters -= filters.mean((2, 3), True)
    features = []
    for spectrum, amplitude in zip(spectra, amplitudes, strict=True):
        x = torch.fft.ifft2(spectrum * torch.minimum(*amplitudes) / amplitude).real
        responses = conv2d(x / (x.std((2, 3), keepdim=True) + 1e-3), filters).relu()
        features.append(adaptive_avg_pool2d(responses, POOLED_SIDE).flatten(1))
    return compute_classifier_auc(*features)


def _rank_thumbnails(x: Tensor, generator: Generator) -> Tensor:
    """Return each thumbnail's brightness quantiles within its set, centred per thumbnail."""
    thumbnails = adaptive_avg_pool2d(x.mean(1, True), THUMBNAIL_SIDE)
    # Ranks would magnify invisible differences in flat regions.
    dither = torch.randn(thumbnails.shape, generator=generator, dtype=thumbnails.dtype)
    thumbnails += DITHER_FRACTION * thumbnails.std() * dither
    ranks = torch.searchsorted(thumbnails.flatten().sort().values, thumbnails).double()
    return (ranks - ranks.mean((2, 3), True)) / thumbnails.numel()
