"""`sample_training_batch`, the one call of a custom training loop."""

import pytest
import torch
from helpers import compute_paired_covariance, compute_schrodinger_covariance, sample_gaussians

import bridgematch as bm
from bridgematch.maths.paths import PATHS
from bridgematch.runtime.randomness import create_generator

X_0, X_1 = torch.randn(2, 32, 2, 3, generator=create_generator(0))
LABELS = torch.arange(32) % 3


@pytest.mark.parametrize("target_count", [32, 20])
@pytest.mark.parametrize("coupling", ["independent", "exact", "entropic"])
def test_indices_identify_the_paired_samples(coupling, target_count):
    batch = bm.sample_training_batch(
        X_0, X_1[:target_count], coupling=coupling, eps=1.0, generator=create_generator(0)
    )
    x_0, x_1 = X_0[batch.source_indices], X_1[batch.target_indices]
    assert batch.t.shape == (32,)
    torch.testing.assert_close(batch.x_t, x_0.lerp(x_1, batch.t[:, None, None]))
    torch.testing.assert_close(batch.velocity, x_1 - x_0)


def test_independent_coupling_keeps_the_order_of_equal_batches():
    batch = bm.sample_training_batch(X_0, X_1)
    assert torch.equal(batch.x_0, X_0) and torch.equal(batch.x_1, X_1)


def test_labels_restrict_the_pairs():
    batch = bm.sample_training_batch(X_0, X_1, coupling="exact", labels=(LABELS, LABELS))
    assert torch.equal(LABELS[batch.source_indices], LABELS[batch.target_indices])


@pytest.mark.parametrize("path", PATHS)
def test_generator_determines_the_batch(path):
    state = torch.get_rng_state()
    first, second = (
        bm.sample_training_batch(X_0, X_1, path, eps=1.0, generator=create_generator(0))
        for _ in range(2)
    )
    assert torch.equal(first.x_t, second.x_t) and torch.equal(torch.get_rng_state(), state)


def test_noise_and_std_give_the_deviation_from_the_mean():
    batch = bm.sample_training_batch(X_0, X_1, "brownian", eps=2.0, t=0.25)
    torch.testing.assert_close(batch.std, torch.full((32,), (2 * 0.25 * 0.75) ** 0.5))
    deviation = batch.std[:, None, None] * batch.noise
    torch.testing.assert_close(batch.x_t, X_0.lerp(X_1, 0.25) + deviation)


def test_entropic_pairs_follow_the_reference_process_of_the_path():
    x_0, x_1 = (torch.tensor(x).float() for x in sample_gaussians(1, 2, 1500))
    path = {"name": "ornstein_uhlenbeck", "theta": 2.0}
    batch = bm.sample_training_batch(
        x_0, x_1, path, {"name": "entropic", "draws": 20}, eps=1.0, generator=create_generator(0)
    )
    expected = compute_schrodinger_covariance(1, 2, float(torch.tensor(2.0).sinh()) / 2)
    assert compute_paired_covariance(batch.x_0, batch.x_1) == pytest.approx(expected, rel=0.02)


def test_gradients_reach_the_inputs():
    x_1 = X_1.clone().requires_grad_()
    bm.sample_training_batch(X_0, x_1, coupling="exact", t=0.25).x_t.sum().backward()
    torch.testing.assert_close(x_1.grad, torch.full_like(x_1, 0.25))


@pytest.mark.parametrize(
    "x_1, options, message",
    [
        (X_1.numpy(), {}, "x_1 must be a non-empty floating-point tensor, not ndarray"),
        (X_1[:, 0], {}, "same shape after the first axis"),
        (X_1, {"path": "brownian"}, "needs eps"),
        (X_1, {"coupling": "entropic"}, "needs eps > 0"),
        (X_1, {"path": "cosine", "smoothing": 0.1}, "has no effect"),
        (X_1, {"cost": torch.cdist}, "cost has no effect"),
        (X_1, {"t": torch.zeros(3)}, "t has 3 values"),
    ],
)
def test_invalid_arguments_are_rejected(x_1, options, message):
    with pytest.raises(bm.InputError, match=message):
        bm.sample_training_batch(X_0, x_1, **options)
