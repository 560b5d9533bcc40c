"""Every transform satisfies the `Transform` interface, checked against autograd."""

import pytest
import torch

from bridgematch.bridges.segment_conditions import EffectTransform
from bridgematch.conditioning.base import AffineEffect
from bridgematch.data.codecs.linear import LinearCodec
from bridgematch.data.codecs.transform import compose_data_transform
from bridgematch.runtime.randomness import create_generator
from bridgematch.transforms.base import ComposedTransform
from bridgematch.transforms.quantile import KNOT_SCORES, QuantileTransform
from bridgematch.transforms.scaling import Scaling

SOURCE, TARGET = torch.randn(2, 200, 3, generator=create_generator(0), dtype=torch.float64)
TARGET = 2 + TARGET * torch.tensor([1, 2, 3]) + SOURCE[:, :1]
X, TIME = TARGET[:5], 0.3
SCALING = Scaling.fit(SOURCE, TARGET).fit_rotation(SOURCE, TARGET, 1.0)
CURVES = torch.stack([2 * KNOT_SCORES, 3 * (KNOT_SCORES / 2).sinh()])[..., None].expand(-1, -1, 3)
QUANTILES = QuantileTransform(CURVES, torch.tensor([1, 2, 2.5], dtype=torch.float64))
CODEC = compose_data_transform([LinearCodec.fit([SOURCE, TARGET], True, None)])
TRANSFORMS = {
    "scaling": SCALING,
    "quantiles": QUANTILES,
    "standardise": CODEC,
    "full_rank_pca": compose_data_transform([LinearCodec.fit([SOURCE, TARGET], True, 3)]),
    "effects": EffectTransform(AffineEffect(2.0, 1.0), AffineEffect(torch.tensor([1, 3, 4]), -1.0)),
    "composed": ComposedTransform([CODEC, QUANTILES, SCALING]),
    "identity": ComposedTransform([]),
}


@pytest.fixture(params=TRANSFORMS)
def transform(request):
    return TRANSFORMS[request.param]


def compute_jacobians(transform):
    """Return ∂z/∂x (n, d, d) at `X`."""
    jacobian = torch.autograd.functional.jacobian(lambda x: transform.forward(x, TIME).sum(0), X)
    return jacobian.transpose(0, 1)


def test_inverse_undoes_forward(transform):
    torch.testing.assert_close(transform.inverse(transform.forward(X, TIME), TIME), X)


def test_log_determinant_matches_autograd(transform):
    result = transform.log_abs_det_jacobian(transform.forward(X, TIME), TIME)
    torch.testing.assert_close(result, compute_jacobians(transform).slogdet()[1], atol=0.01, rtol=0)


def test_forward_vector_matches_autograd(transform):
    result = transform.forward_vector(SOURCE[:5], transform.forward(X, TIME), TIME)
    expected = (compute_jacobians(transform) @ SOURCE[:5, :, None])[..., 0]
    torch.testing.assert_close(result, expected, atol=0.01, rtol=0)


def test_is_elementwise_means_diagonal_jacobian(transform):
    assert transform.is_elementwise == (not compute_jacobians(transform).triu(1).any())


def test_per_sample_times_match_float_times():
    transform, times = TRANSFORMS["composed"], torch.linspace(0, 1, len(X))
    expected = torch.cat(
        [transform.forward(x[None], float(t)) for x, t in zip(X, times, strict=True)]
    )
    torch.testing.assert_close(transform.forward(X, times), expected)
