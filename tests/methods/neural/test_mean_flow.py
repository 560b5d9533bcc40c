"""`meanflow`, against maps that are known in closed form."""

import numpy as np
import pytest
import torch
from helpers import sample_gaussians
from scipy import stats
from torch import nn
from torch.distributions import Normal

import bridgematch as bm

QUANTILES = np.linspace(0.03, 0.97, 48)
X, Y = stats.norm.ppf(QUANTILES)[:, None], stats.gamma(4).ppf(QUANTILES)[:, None]
SMALL = {"steps": 400, "width": 24, "depth": 2, "batch_size": 1024, "lr": 0.01, "check": False}


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    """A saved and reloaded model of the monotone map from N(0, 1) to Gamma(4)."""
    path, target = tmp_path_factory.mktemp("model") / "model", stats.gamma(4).rvs(10_000, 0)
    bm.fit(sample_gaussians(1, 1, 10_000)[0], target[:, None], "meanflow", **SMALL).save(path)
    return bm.load(path)


def test_one_call_gives_the_monotone_map(bridge):
    assert bridge.settings["nfe"] == bridge.first_segment.model.measure_nfe(torch.zeros(2, 1)) == 1
    assert np.abs(bridge.transport(X) - Y).mean() < 0.1


def test_one_call_gives_the_inverse_map(bridge):
    assert np.abs(bridge.transport(Y, reverse=True) - X).mean() < 0.1


@pytest.mark.parametrize("options", [{"solver_steps": 4}, {"solver": "heun"}])
def test_more_steps_give_the_same_map(bridge, options):
    assert np.abs(bridge.transport(X, **options) - Y).mean() < 0.1 * Y.std()


def test_log_prob_is_the_density_of_the_instantaneous_flow(bridge):
    x, source = torch.tensor(X).requires_grad_(), Normal(0, 1)
    y = bridge.transport(x, solver="heun")
    expected = source.log_prob(x) - torch.autograd.grad(y.sum(), x)[0].log()
    actual = bridge.log_prob(y.detach(), lambda z: source.log_prob(z).sum(1))
    torch.testing.assert_close(actual, expected.detach()[:, 0], atol=0.02, rtol=0)


def test_export_equals_transport(bridge):
    x = torch.tensor(X).float()
    torch.testing.assert_close(bridge.export().module()(x), bridge.transport(x))


def test_one_call_follows_a_class():
    labels, target = np.arange(4000) % 2, sample_gaussians(1, 1, 4000)[1]
    target = np.where(labels[:, None], target + 1, 0.5 * target - 1)
    bridge = bm.fit(
        "noise",
        target,
        "meanflow",
        condition=(None, labels),
        **SMALL | {"lr": 0.02, "batch_size": 512},
    )
    for label, expected in enumerate([(-1, 0.5), (1, 1)]):
        output = bridge.generate(4000, condition=label, seed=0)
        assert (float(output.mean()), float(output.std())) == pytest.approx(expected, abs=0.15)


class DropoutNetwork(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 32), nn.Tanh(), nn.Dropout(0.01), nn.Linear(32, 1))

    def forward(self, x, t, interval):
        return x * super().forward(4 * torch.cat([t[:, None] - 0.5, interval], 1))


def test_custom_network_with_dropout_learns_and_loads(tmp_path):
    torch.manual_seed(0)
    source, target = sample_gaussians(1, 2, 4000)
    bm.fit(source, target, "meanflow", network=DropoutNetwork(), steps=300).save(tmp_path / "model")
    output = bm.load(tmp_path / "model", network=DropoutNetwork()).transport(source)
    assert np.abs(output - 2 * source).mean() < 0.1


@pytest.mark.parametrize(
    "settings", [{"prediction": "noise"}, {"calls": 2}, {"path": "gaussian_source"}]
)
def test_unsupported_setting_names_icfm(settings):
    with pytest.raises(bm.UnsupportedError, match="icfm"):
        bm.fit("noise", Y, "meanflow", **settings)
