"""Sequences and sets of another length than the training length."""

import pytest
import torch
from torch import nn

import bridgematch as bm

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
MEAN, STD = torch.tensor([10.0, -5.0]), torch.tensor([2.0, 0.5])
SETTINGS = {"steps": 300, "batch_size": 64, "lr": 0.05, "check": False}


class ElementNetwork(nn.Module):
    """An MLP on each element of (n, length, 2), after `mix` has combined the elements."""

    def __init__(self, mix):
        super().__init__()
        self.mix, self.mlp = mix, nn.Sequential(nn.Linear(5, 32), nn.SiLU(), nn.Linear(32, 2))

    def forward(self, x, t):
        context = self.mix(x.mT).mT.expand_as(x)
        return self.mlp(torch.cat([x, context, t[:, None, None].expand(-1, x.shape[1], 1)], 2))


def create_network(name):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = {
            "set": nn.AdaptiveAvgPool1d(1),
            "sequence": nn.Conv1d(2, 2, 3, padding=1),
            "fixed_length": nn.Linear(8, 8),
        }
        return ElementNetwork(layers[name])


def sample_noise(count, length, seed):
    return torch.randn(count, length, 2, generator=torch.Generator().manual_seed(seed))


TARGET = MEAN + STD * sample_noise(1000, 8, seed=0)


def assert_has_target_moments(output):
    torch.testing.assert_close(output.mean((0, 1)) / STD, MEAN / STD, atol=0.1, rtol=0)
    torch.testing.assert_close(output.std((0, 1)), STD, atol=0, rtol=0.1)


@pytest.fixture(scope="module", params=["set", "sequence"])
def generator(request, tmp_path_factory):
    network, directory = create_network(request.param), tmp_path_factory.mktemp("model")
    bm.fit("noise", TARGET, "icfm", network=network, **SETTINGS).save(directory)
    return bm.load(directory, network)


@pytest.mark.parametrize("length", [5, 20])
def test_generate_takes_another_length(generator, length):
    output = generator.generate(500, shape=(length, 2), seed=0)
    assert output.shape == (500, length, 2)
    assert_has_target_moments(output)


def test_log_prob_takes_another_length(generator):
    y = MEAN + STD * sample_noise(20, 3, seed=1)
    expected = torch.distributions.Normal(MEAN, STD).log_prob(y).sum((1, 2))
    assert (generator.log_prob(y) - expected).abs().median() < 0.5


def test_transport_and_drift_take_another_length():
    network = create_network("sequence")
    bridge = bm.fit(3 + sample_noise(1000, 8, seed=1), TARGET, "icfm", network=network, **SETTINGS)
    x = (3 + sample_noise(300, 20, seed=2)).numpy()
    assert_has_target_moments(torch.from_numpy(bridge.transport(x)))
    assert bridge.drift(x, 0.5).shape == x.shape


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("mlp", r"shape \(5, 2\)"),
        (create_network("fixed_length"), r"network fails on shape \(5, 2\)"),
    ],
    ids=["built_in", "custom"],
)
def test_fixed_length_network_rejects_another_length(network, message):
    bridge = bm.fit(TARGET, TARGET, "icfm", network=network, **SETTINGS | {"steps": 2})
    with pytest.raises(bm.InputError, match=message):
        bridge.transport(TARGET[:, :5])
