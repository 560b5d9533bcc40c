"""The deterministic flows, against Gaussian closed forms."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import compute_relative_energy_distance, sample_gaussians
from small_fits import allow_unconverged_fits
from torch import nn
from torch.distributions import Normal

import bridgematch as bm
from bridgematch.nn.mlp import MLP


@pytest.fixture(scope="module")
def flow():
    source, target = sample_gaussians(1, 2, dim=2)
    return bm.fit(source, target + 3, "icfm", steps=300, batch_size=2048, width=16, depth=1)


def test_log_prob_is_the_target_density(flow):
    y = 3 + 2 * torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    actual = flow.log_prob(y, lambda x: Normal(0, 1).log_prob(x).sum(1))
    assert (actual - Normal(3, 2).log_prob(y).sum(1)).abs().mean() < 0.06


@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
def test_reverse_inverts_the_flow(flow, solver):
    x = bm.sample_toy("normal", 50)
    recovered = flow.transport(flow.transport(x, solver=solver), reverse=True, solver=solver)
    np.testing.assert_allclose(recovered, x, atol=2e-3)


def test_transport_is_differentiable(flow):
    jacobian = torch.autograd.functional.jacobian(flow.transport, torch.zeros(1, 2))
    torch.testing.assert_close(jacobian.view(2, 2), 2 * torch.eye(2), atol=0.15, rtol=0)


@pytest.mark.parametrize(
    "method, settings, low, high",
    [
        ("icfm", {"steps": 60}, 0.1, np.inf),
        ("otcfm", {"blocks": 6, "block": 500}, -1, 0.005),
        ("otcfm", {"blocks": 1, "block": 64, "batch_size": 64, "refresh": 1}, -1, 0.03),
        (
            "reflow",
            {"iterations": 2, "pairs": 4000, "solver_steps": 10, "steps": 400, "width": 64},
            -1,
            0.005,
        ),
    ],
)
@allow_unconverged_fits
def test_only_straightened_flows_sample_in_one_step(method, settings, low, high):
    source, target = bm.sample_toy("normal", 4000), bm.sample_toy("runner_8gaussians", 4000)
    shared = {"steps": 200, "batch_size": 256, "width": 32, "depth": 2, "check": False}
    bridge = bm.fit(source, target, method, **shared | settings)
    assert (
        low
        < compute_relative_energy_distance(
            bridge.transport(source, solver="euler", solver_steps=1), target
        )
        < high
    )


class PointwiseConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = nn.Conv2d(2, 16, 1), nn.BatchNorm2d(16), nn.SiLU(), nn.Dropout(0.01)
        self.layers = nn.Sequential(*hidden, nn.Conv2d(16, 1, 1))

    def forward(self, x, t):
        return self.layers(torch.cat([x, t.view(-1, 1, 1, 1).expand_as(x)], 1))


@pytest.fixture(scope="module")
def convolution_fit(tmp_path_factory):
    """The input images, their outputs, and the path of the saved model."""
    source, target = (x.reshape(-1, 1, 2, 3) for x in sample_gaussians(1, 0.5, 3000, 6))
    torch.manual_seed(0)
    settings = {"steps": 250, "batch_size": 128, "lr": 0.02, "check": False}
    bridge = bm.fit(source, target + 2, "icfm", network=PointwiseConvolution(), **settings)
    bridge.save(path := tmp_path_factory.mktemp("model") / "model.safetensors")
    return source, bridge.transport(source), path


def test_custom_network_with_batch_norm_learns_the_target(convolution_fit):
    output = convolution_fit[1]
    assert (output.mean(), output.std()) == pytest.approx((2, 0.5), abs=0.06)


@allow_unconverged_fits
def test_custom_network_is_not_modified():
    network, images = PointwiseConvolution(), sample_gaussians(1, 2, 50, 6)
    expected = {name: x.clone() for name, x in network.state_dict().items()}
    bm.fit(*(x.reshape(-1, 1, 2, 3) for x in images), "icfm", network=network, steps=2, check=False)
    torch.testing.assert_close(network.state_dict(), expected, atol=0, rtol=0)


def test_custom_network_loads_into_its_architecture(convolution_fit):
    source, output, path = convolution_fit
    np.testing.assert_array_equal(bm.load(path, PointwiseConvolution()).transport(source), output)


@pytest.mark.parametrize("network, message", [(None, "network="), (MLP((1, 2, 3)), "do not fit")])
def test_custom_network_rejects_another_architecture(convolution_fit, network, message):
    with pytest.raises(bm.InputError, match=message):
        bm.load(convolution_fit[2], network=network)


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"compile": True}])
def test_execution_options_learn_the_same_map(settings, tmp_path, monkeypatch, device):
    if device == "cpu":  # The graphs are traced, but building C++ from them would take a minute.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
        monkeypatch.setattr(nn.Module, "compile", lambda _: None)
    source, target = sample_gaussians(1, 2, 5000)
    sizes = {"steps": 150, "width": 8, "depth": 1, "precondition": False, "lr": 0.05}
    bm.fit(source, target, "icfm", device=device, **sizes | settings).save(tmp_path / "model")
    assert np.abs(bm.load(tmp_path / "model").transport(source) - 2 * source).mean() < 0.08
