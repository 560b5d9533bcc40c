"""The whitened metric of the regression error of images."""

import pytest
import torch
from torch.nn import functional

from bridgematch.maths.loss_whitening import RIDGE_FRACTION, fit_loss_whitening, whiten_errors


def sample_smooth_images(shape, seed=0):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return functional.avg_pool2d(noise, 3, 1, 1) + noise.mean(1, keepdim=True)


def compute_patch_covariance(images):
    return functional.unfold(images - images.mean(0), 4, stride=4).mT.flatten(0, 1).T.cov()


@pytest.mark.parametrize("exponent", [0.0, 0.3, 0.9])
def test_metric_is_a_power_of_the_patch_covariance(exponent):
    images = sample_smooth_images((500, 3, 8, 8))
    variances, axes = torch.linalg.eigh(compute_patch_covariance(images).double())
    whitening = fit_loss_whitening([images], exponent).double()
    actual = (axes.T @ whitening @ whitening @ axes).diagonal()
    expected = (variances + RIDGE_FRACTION * variances.mean()) ** -exponent
    torch.testing.assert_close(actual / actual[0], expected / expected[0], rtol=1e-3, atol=0)


@pytest.mark.parametrize("shape", [(200, 3, 8, 8), (200, 1, 7, 10), (20, 300, 4, 4)])
def test_whitening_preserves_the_total_variance(shape):
    images = sample_smooth_images(shape)
    centred = images - images.mean(0)
    whitened = whiten_errors(centred, fit_loss_whitening([images], 0.6))
    torch.testing.assert_close(whitened.norm(), centred.norm(), rtol=1e-3, atol=0)


def test_whitening_does_not_depend_on_the_units():
    images = sample_smooth_images((100, 3, 8, 8))
    actual, expected = (fit_loss_whitening([x], 0.6) for x in (255 * images + 9, images))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_constant_images_give_the_plain_squared_error():
    torch.testing.assert_close(fit_loss_whitening([torch.ones(9, 1, 4, 4)], 0.6), torch.eye(16))
