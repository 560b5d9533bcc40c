"""The tuned values in conf/heuristics can be overridden."""

import pytest
from helpers import sample_gaussians

import bridgematch as bm

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
SETTINGS = {"method": "light_sb", "components": 1, "steps": 2, "backward": False, "check": False}


@pytest.mark.parametrize(("heuristics", "expected"), [(None, 1), ({"eps_variance_fraction": 1}, 4)])
def test_default_eps_is_fraction_of_variance(heuristics, expected):
    bridge = bm.fit(*sample_gaussians(2, 2, 200), heuristics=heuristics, **SETTINGS)
    assert bridge.settings["eps"] == pytest.approx(expected)


def test_unknown_key_is_reported():
    with pytest.raises(bm.InputError, match=r"heuristics\.quantile_eps"):
        bm.fit(*sample_gaussians(2, 2, 200), heuristics={"quantile_ep": 1}, **SETTINGS)
