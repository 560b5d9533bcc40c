"""The static optimisers, against torch's own and against the SVD."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bridgematch.runtime.randomness import create_generator
from bridgematch.training.optimisers import Muon, StaticAdamW, orthogonalise
from bridgematch.training.soap import Soap


def run_steps(optimiser, weight, first_step=0, count=5):
    for step in range(first_step, first_step + count):
        weight.grad = torch.randn(weight.shape, generator=create_generator(step))
        optimiser.step()
    return weight


def create_weight(*shape):
    return torch.nn.Parameter(torch.randn(shape, generator=create_generator(0, "weight")))


@given(st.integers(1, 40), st.integers(60, 90), st.booleans(), st.floats(1e-6, 1e6))
def test_orthogonalise_keeps_singular_vectors(rows, columns, transposed, scale):
    matrix = scale * torch.randn(rows, columns, generator=create_generator(rows, columns))
    matrix = matrix.T if transposed else matrix
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalise(matrix[None])[0] @ vh.T
    assert (core - core.diag().diag()).abs().max() < 0.02
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25


def test_static_adamw_equals_torch_adamw():
    weights = [create_weight(30, 40) for _ in range(2)]
    for optimiser_class, weight in zip((StaticAdamW, torch.optim.AdamW), weights, strict=True):
        run_steps(optimiser_class([weight], lr=0.1, betas=(0.8, 0.9), weight_decay=0.3), weight)
    torch.testing.assert_close(*weights)


def test_static_adamw_continues_from_torch_adamw_state():
    options = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.0}
    expected, weight = (create_weight(5) for _ in range(2))
    run_steps(torch.optim.AdamW([expected], **options), expected, count=10)
    run_steps(first := torch.optim.AdamW([weight], **options), weight)
    (second := StaticAdamW([weight], **options)).load_state_dict(first.state_dict())
    torch.testing.assert_close(run_steps(second, weight, first_step=5), expected)


@pytest.mark.parametrize("shape", [(32, 64), (64, 32), (32, 8, 3, 3)])
def test_muon_equals_torch_muon(shape):
    weight = create_weight(*shape)
    expected = torch.nn.Parameter(weight.detach().flatten(1).clone())
    run_steps(Muon([weight], 0.1, (0.9, 0.99), 0.0), weight)
    run_steps(torch.optim.Muon([expected], 0.1, weight_decay=0.0, momentum=0.9), expected)
    torch.testing.assert_close(weight.flatten(1), expected, atol=0.01, rtol=0)  # It uses bfloat16.


def test_soap_solves_a_problem_too_ill_conditioned_for_adam():
    torch.manual_seed(0)
    x = torch.logspace(0, -2, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8)).Q
    expected, errors = torch.randn(4, 8), []
    for optimiser_class in (Soap, torch.optim.Adam):
        weight = create_weight(4, 8)
        optimiser = optimiser_class([weight], lr=0.1, betas=(0.5, 0.95), weight_decay=0.0)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 200)
        for _ in range(200):
            optimiser.zero_grad()
            (x @ (weight - expected).T).square().sum().backward()
            optimiser.step()
            scheduler.step()
        errors.append(float((weight.detach() - expected).norm() / expected.norm()))
    assert errors[0] < 0.01 < 0.1 < errors[1]
