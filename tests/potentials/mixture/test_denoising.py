"""Denoising applies only to samples that a small Gaussian mixture describes."""

import torch

import bridgematch as bm
from bridgematch.maths.distances import compute_grid_tv
from bridgematch.potentials.mixture.denoising import denoise_sample


def sample_scaled_toy(name, count, seed):
    return torch.tensor(bm.sample_toy(name, count, seed)) / 4


def denoise(x):
    return denoise_sample(x, 0.75, 12, 8, torch.Generator().manual_seed(0))


def test_denoised_gaussian_mixture_is_closer_to_its_distribution():
    x, reference = (sample_scaled_toy("8gaussians", n, n) for n in (4000, 100_000))
    errors = [compute_grid_tv(sample, reference, -2, 2, 32) for sample in (denoise(x), x)]
    assert errors[0] < 0.7 * errors[1]


def test_sample_with_sharp_edges_is_not_denoised():
    assert denoise(sample_scaled_toy("moons", 4000, 0)) is None


def test_sample_on_a_line_is_not_denoised():
    x = torch.randn(1000, 1, generator=torch.Generator().manual_seed(0))
    assert denoise(x.expand(-1, 2)) is None
