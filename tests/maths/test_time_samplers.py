"""The distributions of training times, against SciPy's."""

import pytest
import torch
from scipy import special, stats

import bridgematch as bm
from bridgematch.maths.time_samplers import create_time_sampler, sample_times
from bridgematch.runtime.randomness import create_generator


@pytest.mark.parametrize(
    "specification, cdf",
    [
        ("uniform", stats.uniform.cdf),
        ("arcsine", stats.arcsine.cdf),
        ({"name": "power", "exponent": 3}, stats.beta(3, 1).cdf),
        ({"name": "logit_normal", "mean": -1}, lambda t: stats.norm(-1).cdf(special.logit(t))),
        (torch.sqrt, stats.beta(2, 1).cdf),
    ],
)
def test_stratified_times_have_their_distribution(specification, cdf):
    t = sample_times(create_time_sampler(specification), torch.zeros(40, 2), create_generator(0))
    assert t.shape == (40,)
    assert stats.kstest(t.numpy(), cdf).statistic <= 1 / 40 + 1e-6


def test_fixed_batch_index_receives_every_time():
    sampler, generator = create_time_sampler("uniform"), create_generator(0)
    times = [sample_times(sampler, torch.zeros(64), generator)[0] for _ in range(400)]
    assert torch.stack(times).histc(4, 0, 1).min() > 70


def test_times_avoid_the_poles():
    t = sample_times(create_time_sampler("arcsine"), torch.zeros(1000), create_generator(0))
    assert 0 < t.min() < t.max() < 1


@pytest.mark.parametrize("specification", ["logit", {"name": "logit_normal", "std": 0}, 0.5])
def test_invalid_specification_is_rejected(specification):
    with pytest.raises(bm.InputError, match="time_sampler"):
        create_time_sampler(specification)
