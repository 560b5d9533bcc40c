"""Predicted quantities, loss weights and losses, against Gaussian closed forms."""

from dataclasses import replace

import pytest
import torch
from gaussian_networks import GaussianPredictor
from torch import nn

import bridgematch as bm
from bridgematch.maths.fields import Fields
from bridgematch.maths.loss_weights import compute_loss_weights, create_loss_weight
from bridgematch.maths.losses import FLOW
from bridgematch.maths.paths import compute_drift_target, create_path
from bridgematch.maths.prediction import PREDICTIONS, Prediction
from bridgematch.runtime.randomness import create_generator

X_0, X_1, NOISE = torch.randn(3, 9, 2, generator=create_generator(0), dtype=torch.float64)
TIMES = torch.linspace(0.1, 0.9, 9, dtype=torch.float64)
COVARIANCE = torch.tensor([[4.0, 1.0], [1.0, 1.0]], dtype=torch.float64)
each_path = pytest.mark.parametrize(
    "path", [create_path(name) for name in ("linear", "cosine", "variance_preserving")], ids=str
)


def create_exact_fields(path, prediction):
    network = GaussianPredictor(path, COVARIANCE, prediction)
    return Fields(network, "flow", path=path, prediction=prediction)


def compute_weighted_loss(fields, loss_weight):
    sample = fields.path.sample(X_0, X_1, TIMES, NOISE)
    weights = compute_loss_weights(create_loss_weight(loss_weight), sample.t, fields)
    return FLOW.value(fields, replace(sample, weight=weights), False)


@pytest.mark.parametrize("name, expected", [("endpoint", X_1), ("noise", X_0)])
@each_path
def test_regression_target_is_the_named_quantity(path, name, expected):
    sample = path.sample(X_0, X_1, TIMES, NOISE)
    target = Prediction(name, path).encode_drift(sample.velocity, sample.x_t, TIMES)
    torch.testing.assert_close(target, expected)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["brownian", "ornstein_uhlenbeck"])
def test_endpoint_target_of_a_bridge_drift_is_the_terminal_sample(name, reverse):
    path = create_path(name, eps=0.5)
    sample = path.sample(X_0, X_1, TIMES, NOISE)
    drift = compute_drift_target(sample, 0.5, reverse)
    target = Prediction("endpoint", path).encode_drift(drift, sample.x_t, TIMES, reverse)
    torch.testing.assert_close(target, X_0 if reverse else X_1)


@pytest.mark.parametrize("name", PREDICTIONS)
@each_path
def test_conversion_is_invertible_at_both_poles(path, name):
    prediction, t = Prediction(name, path), torch.linspace(0, 1, 9, dtype=torch.float64)
    torch.testing.assert_close(
        prediction.decode_drift(prediction.encode_drift(X_1, X_0, t), X_0, t), X_1
    )


@pytest.mark.parametrize("name", PREDICTIONS)
@each_path
def test_exact_prediction_gives_the_gaussian_velocity(path, name):
    alpha, beta, alpha_derivative, beta_derivative = path.compute_coefficients(TIMES[:, None, None])
    identity = torch.eye(2, dtype=torch.float64)
    covariance = alpha**2 * identity + beta**2 * COVARIANCE
    half_derivative = alpha * alpha_derivative * identity + beta * beta_derivative * COVARIANCE
    expected = (half_derivative @ torch.linalg.solve(covariance, X_0[:, :, None]))[:, :, 0]
    torch.testing.assert_close(create_exact_fields(path, name).drift(TIMES, X_0), expected)


@pytest.mark.parametrize("name", ["endpoint", "noise"])
@each_path
def test_velocity_weight_gives_the_loss_of_velocity_prediction(path, name):
    expected = compute_weighted_loss(create_exact_fields(path, "velocity"), "uniform")
    actual = compute_weighted_loss(create_exact_fields(path, name), "velocity")
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", PREDICTIONS)
@each_path
def test_min_snr_weight_scales_the_endpoint_error_by_the_clipped_snr(path, name):
    alpha, beta, _, _ = path.compute_coefficients(TIMES[:, None])
    endpoint = GaussianPredictor(path, COVARIANCE, "endpoint")(alpha * X_0 + beta * X_1, TIMES)
    expected = ((beta / alpha).square().clamp_max(3) * (endpoint - X_1).square()).mean()
    actual = compute_weighted_loss(create_exact_fields(path, name), {"name": "min_snr", "gamma": 3})
    torch.testing.assert_close(actual, expected)


def test_custom_weight_multiplies_each_squared_error():
    fields = create_exact_fields(create_path("linear"), "velocity")
    errors = fields.drift(TIMES, X_0.lerp(X_1, TIMES[:, None])) - (X_1 - X_0)
    expected = (TIMES**2 * errors.square().mean(1)).mean()
    torch.testing.assert_close(compute_weighted_loss(fields, torch.square), expected)


def test_custom_weight_of_the_wrong_shape_is_rejected():
    fields = create_exact_fields(create_path("linear"), "velocity")
    with pytest.raises(bm.InputError, match=r"of t's shape \(9,\), not \(9, 1\)"):
        compute_weighted_loss(fields, lambda t: t[:, None])


@pytest.mark.parametrize(
    "roles, prediction", [("two_way", "noise"), ("flow_score", "endpoint"), ("flow", "noise")]
)
def test_prediction_that_does_not_determine_the_drift_is_rejected(roles, prediction):
    with pytest.raises(bm.UnsupportedError, match="Use icfm"):
        Fields(nn.Identity(), roles, 1.0, prediction=prediction)
