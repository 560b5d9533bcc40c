"""Users' networks: symmetries, hook-based reparametrisations and float64."""

import numpy as np
import pytest
import torch
from helpers import sample_gaussians
from torch import nn

import bridgematch as bm
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.neural.custom_network import find_equivariant_axes
from bridgematch.runtime.randomness import fork_global_rng

SOURCE, TARGET = sample_gaussians(1, 3, 400, 2)
SMALL = {"steps": 150, "batch_size": 128, "solver_steps": 8, "check": False}


class PointwiseNetwork(nn.Module):
    """One MLP on the last axis."""

    def __init__(self, dim, reparametrise=lambda layer: layer):
        super().__init__()
        with fork_global_rng(0):
            hidden = reparametrise(nn.Linear(dim + 1, 32))
            self.layers = nn.Sequential(hidden, nn.SiLU(), nn.Linear(32, dim))

    def forward(self, x, t):
        time = t.view(-1, *[1] * (x.ndim - 1)).expand_as(x[..., :1])
        return self.layers(torch.cat([x, time], -1))


@pytest.fixture
def default_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
@pytest.mark.parametrize("shape", [(5, 3), (5, 2, 3)])
def test_pointwise_network_stays_equivariant(shape):
    source, target = np.random.default_rng(0).normal(size=(2, 60, *shape))
    target += [0, 10, 100]
    settings = SMALL | {"steps": 10}
    bridge = bm.fit(source, target, "icfm", network=PointwiseNetwork(3), **settings)
    fine_tuned = bm.fit(source, target, start_from=bridge, **settings)
    order = [1, 0, 4, 2, 3]
    for model in (bridge, fine_tuned):
        output = model.transport(source)
        np.testing.assert_allclose(model.transport(source[:, order]), output[:, order], atol=1e-4)
        np.testing.assert_allclose(output.reshape(-1, 3).mean(0), [0, 10, 100], atol=0.3)


def test_zero_initialised_output_is_not_taken_for_a_symmetry():
    network = PointwiseNetwork(3)
    for parameter in network.layers[-1].parameters():
        nn.init.zeros_(parameter)
    pairs = Pairs(torch.zeros(2, 5, 3), torch.zeros(2, 5, 3))
    assert find_equivariant_axes(network, pairs, paired=False) == [0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reparametrise", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_reparametrised_network_trains_and_loads(reparametrise, tmp_path):
    bridge = bm.fit(SOURCE, TARGET, "icfm", network=PointwiseNetwork(2, reparametrise), **SMALL)
    bridge.save(tmp_path / "model")
    loaded = bm.load(tmp_path / "model", network=PointwiseNetwork(2, reparametrise))
    assert bridge.transport(SOURCE).std() == pytest.approx(3, rel=0.15)
    np.testing.assert_allclose(loaded.transport(SOURCE), bridge.transport(SOURCE), atol=1e-5)


@pytest.mark.usefixtures("default_float64")
@pytest.mark.parametrize(
    "method, settings",
    [
        ("icfm", {}),
        ("icfm", {"network": "custom"}),
        ("sf2m", {"blocks": 2, "calls": 4, "distil_steps": 10, "width": 16}),
        ("dsbm_imf", {"iterations": 1, "pairs": 800, "steps": 80, "width": 16}),
    ],
)
def test_fit_works_with_float64_as_the_default_dtype(method, settings):
    settings = settings | ({"network": PointwiseNetwork(2)} if "network" in settings else {})
    bridge = bm.fit(SOURCE, TARGET, method, **SMALL | settings)
    assert bridge.transport(SOURCE, seed=0).std() == pytest.approx(3, rel=0.15)
