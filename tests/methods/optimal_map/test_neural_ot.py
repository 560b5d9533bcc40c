"""`neural_ot`, against closed forms and POT."""

import numpy as np
import ot
import pandas as pd
import pytest
import torch
from helpers import sample_gaussians
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from small_fits import allow_unconverged_fits
from torch.autograd.functional import jacobian
from torch.utils.data import TensorDataset

import bridgematch as bm
from bridgematch.training.semi_dual import SemiDualModule

SHORT_FIT = {"method": "neural_ot", "steps": 20, "batch_size": 64, "check": False}
DIRECTION = np.array([2.0, 1.0])


def compute_uvp(actual, expected):
    """Return the mean squared error, as a percentage of the variance of `expected`."""
    return 100 * ((actual - expected) ** 2).sum(1).mean() / expected.var(0).sum()


def sample_normal(count, dim, seed):
    return np.random.default_rng(seed).normal(size=(count, dim))


def apply_true_map(x):
    """Return the gradient of |x|²/2 + log cosh(2 x_1 + x_2), which is an optimal map."""
    return x + np.tanh(x @ DIRECTION)[:, None] * DIRECTION


@pytest.fixture(scope="module")
def bridge():
    source, target = sample_normal(4000, 2, 0), apply_true_map(sample_normal(4000, 2, 1))
    return bm.fit(source, target, "neural_ot", steps=250, width=32, depth=2)


def test_recovers_a_nonlinear_map(bridge):
    y = apply_true_map(x := sample_normal(2000, 2, 2))
    assert (
        compute_uvp(bridge.transport(x), y) < 0.5 < 5 < compute_uvp(x @ np.linalg.lstsq(x, y)[0], y)
    )


def test_recovers_the_inverse_map(bridge):
    x = sample_normal(2000, 2, 2)
    assert compute_uvp(bridge.transport(apply_true_map(x), reverse=True), x) < 0.5


@pytest.mark.parametrize("t", [0, 0.3, 0.8])
def test_samples_follow_straight_lines_at_the_drift(bridge, t):
    y = bridge.transport(x := sample_normal(500, 2, 2))
    (x_t,) = bridge.trajectory(x, [t])
    np.testing.assert_allclose(x_t, (1 - t) * x + t * y, atol=1e-5)
    np.testing.assert_allclose(bridge.drift(x_t, t), y - x, atol=0.02)


def test_reverse_follows_straight_lines_at_the_negative_drift(bridge):
    y = bridge.transport(x := sample_normal(500, 2, 2))
    np.testing.assert_allclose(bridge.drift(y, 1, reverse=True), x - y, atol=0.02)
    expected = (y + 3 * bridge.transport(y, reverse=True)) / 4
    np.testing.assert_allclose(bridge.transport(y, 0.25, reverse=True), expected, atol=1e-5)


def test_both_directions_have_the_true_jacobian(bridge):
    x, a = torch.tensor([[0.1, 0.1], [1.0, 0.5], [-0.5, -0.5]]).double(), torch.tensor(DIRECTION)
    y = torch.tensor(apply_true_map(x.numpy()))
    expected = torch.eye(2) + a.outer(a) / (x @ a).cosh()[:, None, None] ** 2
    forward = jacobian(lambda z: bridge.transport(z).sum(0), x)
    inverse = jacobian(lambda z: bridge.transport(z, reverse=True).sum(0), y)
    torch.testing.assert_close(forward.transpose(0, 1), expected, atol=0.25, rtol=0.15)
    torch.testing.assert_close(inverse.transpose(0, 1), expected.inverse(), atol=0.15, rtol=0)


def test_export_equals_transport_in_inference_mode(bridge):
    x = torch.tensor(sample_normal(7, 2, 2)).float()
    with torch.inference_mode():
        y = bridge.transport(x)
    torch.testing.assert_close(bridge.export().module()(x), y)


def test_one_dimension_matches_quantiles():
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=2000), rng.gamma(2, size=2000)
    bridge = bm.fit(source, target, "neural_ot", steps=120, width=16, depth=2)
    x, y = (np.quantile(z, np.linspace(0.02, 0.98, 49))[:, None] for z in (source, target))
    assert compute_uvp(bridge.transport(x), y) < 0.3
    assert compute_uvp(bridge.transport(y, reverse=True), x) < 0.3


def test_multimodal_target_matches_the_exact_plan():
    source, target = bm.sample_toy("normal", 1000), bm.sample_toy("8gaussians", 1000, 1)
    partners = target[ot.emd([], [], ot.dist(source, target), numItermax=10**7).argmax(1)]
    assert (
        compute_uvp(bm.fit(source, target, "neural_ot", width=32).transport(source), partners) < 3
    )


def test_small_sample_is_not_overfitted():
    """Between Gaussians, the networks can add only noise to the linear estimate."""
    matrix, x = np.cov(sample_normal(20, 10, 0).T), sample_normal(2000, 10, 3)
    source, target = sample_normal(300, 10, 1), sample_normal(300, 10, 2) @ matrix
    slope, shift = ot.gaussian.empirical_bures_wasserstein_mapping(source, target)
    output = bm.fit(source, target, "neural_ot").transport(x)
    assert compute_uvp(output, x @ matrix) < 2 * compute_uvp(x @ slope + shift, x @ matrix)


def test_ill_conditioned_distant_gaussians_get_the_euclidean_map():
    source, target = (
        z @ (np.eye(3) + 0.4 * sample_normal(3, 3, seed)) * [100, 1, 0.01] + shift
        for seed, (z, shift) in enumerate(
            zip(sample_gaussians(1, 1, 5000, 3), (1e6, -1e6), strict=True)
        )
    )
    matrix, _ = ot.gaussian.empirical_bures_wasserstein_mapping(source, target, reg=0)
    expected = (source - 1e6) @ matrix - 1e6
    bridge = bm.fit(source, target, "neural_ot", steps=100, width=16, depth=2)
    assert ((bridge.transport(source) - expected).std(0) < 0.1 * target.std(0)).all()
    assert ((bridge.transport(expected, reverse=True) - source).std(0) < 0.1 * source.std(0)).all()


def transport_degenerate_columns(count):
    """Fit and apply a map between samples whose column 3 repeats column 0, and 4 is constant."""
    source, target = (
        np.c_[z, z[:, 0], np.full(count, 5)]
        for z in sample_normal(2 * count, 3, 0).reshape(2, -1, 3)
    )
    return bm.fit(source, 2 * target, **SHORT_FIT | {"steps": 50}).transport(source)


@pytest.mark.parametrize("count", [3, 200])
@allow_unconverged_fits
def test_constant_column_stays_constant(count):
    output = transport_degenerate_columns(count)
    assert np.abs(output[:, 4] - 10).max() < 1e-4 and np.abs(output).max() < 20


@allow_unconverged_fits
def test_repeated_column_stays_repeated():
    output = transport_degenerate_columns(200)
    assert np.abs(output[:, 3] - output[:, 0]).max() < 0.1


@allow_unconverged_fits
def test_validation_of_a_stream_logs_the_gaussian_dual():
    samples, batches = [torch.tensor(z).float() for z in sample_gaussians(1, 3, 4000, dim=2)], []
    bridge = bm.fit(
        *map(TensorDataset, samples),
        **SHORT_FIT | {"lr": 1e-3},
        validation=[z[:1000] for z in samples],
        callbacks=LambdaCallback(on_train_batch_end=lambda *_: batches.append(None)),
        trainer={"max_epochs": 2},
    )
    # At the optimum J = E ⟨u, ∇f(u)⟩, which for Gaussians is the dimension.
    losses = [row["val/loss"] for row in bridge.history if "val/loss" in row]
    assert losses[-1] == pytest.approx(2, abs=0.2) and len(batches) == SHORT_FIT["steps"]


@allow_unconverged_fits
def test_each_condition_and_interval_has_a_separate_map():
    z, scales = sample_gaussians(1, 1, 500)[0][:, 0], {"a": (1, 2, 4), "b": (1, 0.5, 1)}
    table = pd.concat(
        pd.DataFrame({"x": scale * z, "day": day, "kind": kind})
        for kind in scales
        for day, scale in enumerate(scales[kind])
    )
    bridge = bm.fit_course(table, "day", condition="kind", **SHORT_FIT | {"steps": 5, "lr": 1e-3})
    rows = pd.DataFrame({"x": [1.0, 1.0], "kind": ["a", "b"]})
    np.testing.assert_allclose(bridge.transport(rows, 1.5).x, [3, 0.75], atol=0.05)
    np.testing.assert_allclose(bridge.transport(rows, reverse=True).x, [0.25, 1], atol=0.05)


def test_fine_tuning_starts_from_a_copy_of_the_map(bridge):
    original = bridge.transport(x := sample_normal(2000, 2, 3))
    tuned = bm.fit(x, apply_true_map(x), **SHORT_FIT, lr=1e-4, start_from=bridge)
    assert 0 < compute_uvp(tuned.transport(x), original) < 0.5
    np.testing.assert_array_equal(bridge.transport(x), original)


@allow_unconverged_fits
def test_checkpoint_holds_the_map(tmp_path):
    x, saver = sample_normal(200, 2, 3), ModelCheckpoint(tmp_path, "last")
    expected = bm.fit(x, apply_true_map(x), **SHORT_FIT | {"steps": 3}, callbacks=saver).transport(
        x
    )
    module = SemiDualModule.load_from_checkpoint(saver.best_model_path)
    np.testing.assert_array_equal(module.bridge().transport(x), expected)


@pytest.mark.parametrize(
    "call, alternative",
    [
        (lambda bridge, x: bridge.transport(x, solver="euler"), "sf2m"),
        (lambda bridge, x: bridge.transport(x, underlying=True), "light_sbb"),
        (lambda bridge, x: bridge.log_prob(x, lambda z: z.sum(1)), "otcfm"),
        (lambda bridge, x: bridge.drift(x.requires_grad_(), 0.5), "otcfm"),
        (lambda bridge, x: bm.fit(x, -x, "neural_ot", paired=True), "icfm"),
        (lambda bridge, x: bm.fit(x.repeat(1, 1025), -x.repeat(1, 1025), "neural_ot"), "otcfm"),
    ],
)
def test_unsupported_call_names_an_alternative_method(bridge, call, alternative):
    with pytest.raises(bm.InputError, match=alternative):
        call(bridge, torch.tensor(sample_normal(9, 2, 0)))


@pytest.mark.parametrize("corruption", [{"width": 10**9}, {"depth": 10**9}, {"depth": 1}])
def test_corrupt_state_is_rejected(bridge, corruption):
    model = bridge.first_segment.model
    config, tensors = model.get_state()
    with pytest.raises(ValueError, match="weights"):
        model.from_state((config | corruption, tensors), (2,), None)


@pytest.mark.slow
def test_maps_suite_measures_the_error_from_the_true_map(cli):
    (source, target), x = sample_gaussians(1, 2, 2000, dim=2), sample_normal(500, 2, 0)
    np.savez("w2_2.npz", source=source, target=target, test_source=x, test_mapped=2.2 * x)
    arguments = "benchmark", "suite=maps", "seeds=[0]", "workers=1", "output=results", "maps=."
    assert "w2_16.npz" in cli(*arguments, status=1).err
    cli(*arguments, "suite.dims=[2]", "suite.shared={steps:100,width:16}")
    (row,) = pd.read_csv("results/results.csv").itertuples()
    assert row.linear_l2_uvp == pytest.approx(1, abs=0.1)  # The stated map is 10% longer.
    assert 0.5 < row.l2_uvp < 2 and 0.5 < row.inverse_l2_uvp < 2
