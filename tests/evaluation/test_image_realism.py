"""The warning that outputs are easy to distinguish from the target."""

import pytest
import torch
from scipy.stats import norm
from synthetic_images import draw_bars, draw_textures

import bridgematch as bm
from bridgematch.maths.two_sample import compute_classifier_auc
from bridgematch.runtime.randomness import create_generator

SMALL = {"steps": 50, "width": 8, "depth": 1, "patch": 8}


@pytest.mark.parametrize("distance", [0.0, 1.0, 2.0])
def test_auc_matches_the_gaussian_closed_form(distance):
    x_0, x_1 = torch.randn(2, 600, 4, generator=create_generator(0))
    auc = compute_classifier_auc(x_0, x_1 + distance / 2)
    assert auc == pytest.approx(norm.cdf(distance / 2**0.5), abs=0.05)


def test_unchanged_content_warns(monkeypatch):
    monkeypatch.setattr("bridgematch.api.check_convergence", lambda *_: True)
    with pytest.warns(bm.FitWarning, match="easy to distinguish from the target.*method=asbm"):
        bm.fit(draw_bars(120, 0, False, 32), draw_bars(120, 1, True, 32), "patch_map", **SMALL)


def test_corrected_style_does_not_warn(recwarn):
    bm.fit(0.5 * draw_textures(120, 0) + 0.3, draw_textures(120, 1), "patch_map", **SMALL)
    assert not [warning for warning in recwarn if warning.category is bm.FitWarning]
