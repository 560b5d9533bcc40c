"""Solvers and couplings do not synchronise with the device at each step."""

import warnings
from functools import partial

import pytest
import torch
from mock_device import DEVICE, Generator, MockDevice

from bridgematch.data.samplers import Pairing, PairSampler
from bridgematch.maths import couplings
from bridgematch.maths.fields import Fields
from bridgematch.maths.guidance import bind_condition
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.reference_process import ReferenceProcess
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.nn.mlp import MLP
from bridgematch.runtime import randomness
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices

X_0, X_1 = torch.randn(2, 64, 2, generator=create_generator(0))
SAMPLERS = [("flow", "ode", solver) for solver in ("euler", "midpoint", "heun", "adams", "rk4")]
SAMPLERS += [("flow_score", "sde", "heun"), ("two_way", "sde", "euler"), ("two_way", "ode", "heun")]
SAMPLERS += [("paired", "sde", "euler")]


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(randomness, "Generator", Generator)
    with MockDevice() as mode:
        yield mode


def count_synchronisations(mock, function, *arguments):
    before = mock.synchronisation_count
    function(*arguments)
    return mock.synchronisation_count - before


def build_fields(roles, sampler="sde", solver="heun", steps=4):
    network = MLP((2,), 4, 1, paired=roles == "paired", condition_shapes=[(2,)])
    return Fields(network, roles, 1.0, sampler, solver, steps).requires_grad_(False)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("roles, sampler, solver", SAMPLERS)
def test_fixed_step_solve_synchronises_at_most_once(mock, roles, sampler, solver, reverse):
    x, counts = X_0.to(DEVICE), []
    for steps in (2, 7):
        fields = bind_condition(build_fields(roles, sampler, solver, steps).to(DEVICE), x, 2.0)
        arguments = (
            x,
            create_time_grid(steps, reverse=reverse),
            reverse,
            create_generator(0, device=DEVICE),
        )
        counts.append(count_synchronisations(mock, fields.sample, *arguments))
    assert counts[0] == counts[1] <= 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is unavailable.")
@pytest.mark.parametrize("roles, sampler, solver", SAMPLERS)
def test_fixed_step_solve_synchronises_at_most_once_on_cuda(roles, sampler, solver):
    fields, x = build_fields(roles, sampler, solver, 7).cuda(), X_0.cuda()
    fields.sample(x, [1.0])  # Initialise cuBLAS.
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fields.sample(x, [1.0])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(record.message) for record in records) <= 1


@pytest.mark.parametrize("steps", [2, 7])
def test_reference_process_never_synchronises(mock, steps):
    arguments = X_0.to(DEVICE), [1.0], False, create_generator(0, device=DEVICE)
    assert count_synchronisations(mock, ReferenceProcess(1.0, steps).sample, *arguments) == 0


@pytest.mark.parametrize("calls", [1, 4])
@pytest.mark.parametrize("roles", ["flow", "two_way", "paired"])
def test_distilled_sampler_never_synchronises(mock, roles, calls):
    sampler = build_fields(roles).undistilled(calls).to(DEVICE)
    arguments = X_0.to(DEVICE), [1.0], False, create_generator(0, device=DEVICE)
    assert count_synchronisations(mock, sampler.sample, *arguments) == 0


def test_entropic_blocks_share_their_synchronisations(mock):
    x_0, x_1 = X_0.to(DEVICE), X_1.to(DEVICE)
    for block_count in (2, 40):
        pairing = Pairing(couplings.EntropicCoupling(1.0), 32, block_count)
        generator = create_generator(0, device=DEVICE)
        assert count_synchronisations(mock, pairing.indices, x_0, x_1, generator) <= 3


def test_slow_sinkhorn_solve_reads_its_error_rarely(mock):
    x_0, x_1, before = X_0.to(DEVICE), X_1.to(DEVICE), mock.synchronisation_count
    with pytest.raises(couplings.NumericalError, match="did not converge"):
        couplings.solve_entropic_plan(x_0, x_1, 1.0, tolerance=0.0, max_rounds=60)
    assert mock.synchronisation_count - before <= 11


def test_balanced_indices_on_a_device_are_permutations(mock):
    indices = sample_balanced_indices(X_0.to(DEVICE), 200, create_generator(0, device=DEVICE)).cpu()
    passes = indices[:192].view(3, 64)
    assert len(indices) == 200 and not torch.equal(passes[0], passes[1])
    assert torch.equal(passes.sort().values, torch.arange(64).expand(3, -1))


@pytest.mark.parametrize("labels", [None, torch.arange(64) % 3])
def test_independent_batches_never_synchronise(mock, labels):
    sampler = PairSampler(Pairs(X_0, X_1, False, labels=labels))
    sampler.prepare(DEVICE, 0)
    create_device_generator = partial(create_generator, 0, device=DEVICE)
    for position in range(5):  # Each pair buffer serves two batches of this size.
        arguments = 2**14, position, create_device_generator
        assert count_synchronisations(mock, sampler.draw_pairs, *arguments) == 0
