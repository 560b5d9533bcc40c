"""A custom path is evaluated in the data's units, and defines the regression targets."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import sample_gaussians

import bridgematch as bm
from bridgematch.maths.paths import PathSample
from bridgematch.methods.neural.path_normalisation import NormalisedPath
from bridgematch.transforms.scaling import Scaling

SOURCE, CENTRED_TARGET = sample_gaussians(1, 4, 2000)
TARGET = CENTRED_TARGET + 5
SETTINGS = {"steps": 200, "width": 16, "batch_size": 512, "solver_steps": 8, "check": False}


@dataclass
class CosinePath:
    """x_t = cos(πt/2) x_0 + sin(πt/2) x_1 + `amplitude` √sin(πt) z."""

    eps: float = 0.0
    amplitude: float = 0.0
    starts_from_noise: bool = False

    def sample(self, x_0, x_1, t, noise):
        start = noise if self.starts_from_noise else x_0
        cos, sin = (math.pi / 2 * t).cos(), (math.pi / 2 * t).sin()
        root = (math.pi * t).sin().sqrt()
        x_t = cos * start + sin * x_1 + self.amplitude * root * noise
        slope = cos * x_1 - sin * start + self.amplitude * (math.pi * t).cos() / root * noise
        return PathSample(t, x_t, math.pi / 2 * slope, x_1 - start, noise, start)


def assert_midpoint(x_t, amplitude=0.0):
    assert x_t.mean() == pytest.approx(5 / math.sqrt(2), abs=0.15)
    assert x_t.std() == pytest.approx(math.sqrt(17 / 2 + amplitude**2), rel=0.05)


def test_path_is_evaluated_in_data_units():
    bridge = bm.fit(SOURCE, TARGET, "icfm", path=CosinePath(), **SETTINGS)
    assert_midpoint(bridge.transport(SOURCE, t=0.5))


def test_noise_argument_is_standard_normal_in_data_units():
    bridge = bm.fit("noise", TARGET, "icfm", path=CosinePath(starts_from_noise=True), **SETTINGS)
    assert_midpoint(bridge.generate(20_000, t=0.5, seed=0).numpy())
    assert bridge.generate(20_000, seed=0).std() == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("eps, amplitude", [(0.0, 0.0), (2.0, 1.2)])
def test_drift_matching_uses_the_targets_of_the_path(eps, amplitude):
    settings = SETTINGS | {"steps": 600, "iterations": 1, "pairs": 2000}
    bridge = bm.fit(SOURCE, TARGET, "dsbm_imf", path=CosinePath(eps, amplitude), **settings)
    # Only the first phase, which is the forward one, trains on independent pairs.
    assert_midpoint(bridge.transport(SOURCE.repeat(5, 0), t=0.5, seed=0), amplitude)
    assert bridge.transport(SOURCE, seed=0).std() == pytest.approx(4, rel=0.06)
    assert bridge.transport(TARGET, reverse=True, seed=0).std() == pytest.approx(1, rel=0.06)


def test_large_offset_loses_no_precision():
    class StraightPath:
        eps = 0.0

        def sample(self, x_0, x_1, t, noise):
            return PathSample(t, x_0 + t * (x_1 - x_0), x_1 - x_0, x_1 - x_0, noise, x_0)

    mean = torch.tensor([1e9], dtype=torch.float64)
    x_0, x_1 = torch.tensor([[0.25]]), torch.tensor([[0.75]])
    path = NormalisedPath(StraightPath(), Scaling(mean, 2 * mean, 2.0))
    sample = path.sample(x_0, x_1, torch.tensor([0.5]), x_0)
    np.testing.assert_allclose([sample.x_t.item(), sample.velocity.item()], 0.5, atol=1e-6)


def test_normalised_path_compiles_without_a_graph_break():
    path = NormalisedPath(CosinePath(1.0, 1.0), Scaling(torch.zeros(2), torch.ones(2), 2.0))
    x, t = torch.ones(3, 2), torch.full((3,), 0.3)
    compiled = torch.compile(lambda: path.sample(x, -x, t, x).std, fullgraph=True, backend="eager")
    expected = torch.full((3, 2), math.sqrt(math.sin(0.3 * math.pi)) / 2)
    torch.testing.assert_close(compiled(), expected)


@pytest.mark.parametrize(
    "method, path, message",
    [
        ("dsb", CosinePath(1.0, 1.0), "only for the Brownian bridge"),
        ("dsbm_imf", CosinePath(1.0, 0.0), "Set its eps to 0"),
    ],
)
def test_path_without_valid_targets_is_rejected(method, path, message):
    with pytest.raises(bm.UnsupportedError, match=message):
        bm.fit(SOURCE, TARGET, method, path=path)
