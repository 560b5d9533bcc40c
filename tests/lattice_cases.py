"""Samples and cached fits that the tests of the lattice potential share."""

from functools import cache

import numpy as np
from scipy.stats import norm

import bridgematch as bm

NORMAL_QUANTILES = norm.ppf((np.arange(20_000) + 0.5) / 20_000)
BIMODAL_QUANTILES = np.concatenate([0.3 * NORMAL_QUANTILES - 2, 0.3 * NORMAL_QUANTILES + 2])


def sample_normal(count, dim=1, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dim))


@cache
def fit_bimodal():
    source, target = NORMAL_QUANTILES[:, None], BIMODAL_QUANTILES[:, None]
    return bm.fit(source, target, eps=1.0, beta=1.0, check=False)


@cache
def fit_moons():
    source, target = bm.sample_toy("normal", 5000), bm.sample_toy("moons", 5000, 1)
    return bm.fit(source, target, eps=1.0, beta=1.0, steps=20, check=False)
