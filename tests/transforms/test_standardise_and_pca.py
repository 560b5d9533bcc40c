"""`standardise` and `pca` change the fit's geometry, and are inverted on output."""

import numpy as np
import pytest
from helpers import sample_gaussians

import bridgematch as bm

SOURCE, TARGET = (x * [1000, 0.01] + [0, 5] for x in sample_gaussians(1, 1, 4000, 2))


def save_and_load(bridge, directory):
    bridge.save(directory / "model.safetensors")
    return bm.load(directory)


def test_small_column_is_uncoupled_without_standardisation():
    with pytest.warns(bm.FitWarning, match="nearly independent of their inputs"):
        bridge = bm.fit(SOURCE, TARGET, standardise=False, components=2, backward=False)
    assert np.corrcoef(SOURCE[:, 1], bridge.transport(SOURCE, seed=0)[:, 1])[0, 1] < 0.1


def test_standardisation_couples_a_small_column(tmp_path):
    bridge = save_and_load(
        bm.fit(SOURCE, TARGET, standardise=True, components=2, backward=False), tmp_path
    )
    output = bridge.transport(SOURCE, seed=0)
    np.testing.assert_allclose(output.std(0), TARGET.std(0), rtol=0.05)
    assert np.corrcoef(SOURCE[:, 1], output[:, 1])[0, 1] > 0.8


@pytest.mark.parametrize("dim", [40, 2100], ids=["exact", "randomised"])
def test_pca_is_inverted_on_output(tmp_path, dim):
    plane = np.random.default_rng(0).normal(size=(2, dim))
    source, target = (x @ plane + 7 for x in sample_gaussians(1, 2, 1500, 2))
    bridge = save_and_load(
        bm.fit(source, target, pca=2, components=1, backward=False, check=False), tmp_path
    )
    assert bridge.part().layout.shape == (2,)
    np.testing.assert_allclose(bridge.transport(source, seed=0).std(0), target.std(0), rtol=0.06)
    assert abs(bridge.transport(source, t=0) - source).max() < 1e-4
