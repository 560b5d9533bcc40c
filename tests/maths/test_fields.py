"""The noise and the evaluation count of `Fields.sample`."""

import pytest
import torch

from bridgematch.bridges.neural import NeuralModel
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.maths.fields import Fields
from bridgematch.nn.mlp import MLP

X = torch.zeros(8, 2)


@pytest.mark.parametrize("generator", [None, torch.default_generator])
def test_global_generator_gives_new_noise_and_follows_the_seed(generator):
    fields = Fields(MLP((2,), 4, 1), "two_way", 1.0, solver_steps=2)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        first, second = (fields.sample(X, [1.0], generator=generator) for _ in range(2))
        torch.manual_seed(0)
        assert torch.equal(fields.sample(X, [1.0], generator=generator), first)
    assert (first != second).all()


def test_explicit_generator_leaves_the_global_one_unchanged():
    fields = Fields(MLP((2,), 4, 1), "two_way", 1.0, solver_steps=2)
    state = torch.get_rng_state()
    fields.sample(X, [1.0], generator=torch.Generator())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "roles, eps, sampler, solver, calls",
    [
        ("flow", 0.0, "ode", "euler", None),
        ("flow", 0.0, "ode", "rk4", None),
        ("flow_score", 1.0, "ode", "adams", None),
        ("flow_score", 1.0, "sde", "heun", None),
        ("flow_score", 1.0, "ode", "midpoint", None),
        ("two_way", 1.0, "sde", "euler", None),
        ("two_way", 1.0, "ode", "heun", None),
        ("two_way", 0.0, "ode", "midpoint", None),
        ("paired", 1.0, "sde", "heun", None),
        ("flow_score", 1.0, "sde", "heun", 2),
    ],
)
def test_nfe_is_the_number_of_network_calls(roles, eps, sampler, solver, calls):
    network, inputs = MLP((2,), 4, 1, paired=roles == "paired"), []
    network.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments))
    fields = Fields(network, roles, eps, sampler, solver)
    fields.set_calibrated_steps(3)
    fields.set_distilled_sampler(calls and fields.undistilled(calls))
    model = NeuralModel(fields)
    model.sample(X, [1.0], SamplingOptions(), torch.Generator())
    assert model.nfe == len(inputs)
