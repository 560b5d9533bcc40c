"""The drift guard, perturbations and marginal projections, on learned models."""

import numpy as np
import pytest
from helpers import (
    compute_paired_covariance,
    compute_relative_energy_distance,
    compute_schrodinger_covariance,
    sample_gaussians,
)
from small_fits import allow_unconverged_fits

import bridgematch as bm

SOURCE, TARGET = sample_gaussians(1, 1, 10_000, dim=2)
SMALL = {"steps": 60, "pairs": 5000, "solver_steps": 6, "width": 8, "depth": 1, "batch_size": 1024}
SMALL |= {"precondition": False, "lr": 0.03, "check": False}


def fit_dsbm(**settings):
    return bm.fit(SOURCE, TARGET, "dsbm_imf", **SMALL | settings)


def list_mean_errors(bridge):
    return [abs(row["marginal1/mean"]) for row in bridge.history if "marginal1/mean" in row]


@pytest.fixture(scope="module")
def shifted_fit():
    with pytest.warns(bm.FitWarning) as caught:
        return fit_dsbm(perturbation="shift", iterations=4), caught


def test_growing_error_is_reported_at_the_second_iteration(shifted_fit):
    message = str(shifted_fit[1][0].message)
    assert "at iteration 2" in message and "is growing" in message


def test_degraded_iterate_is_reverted(shifted_fit):
    assert list_mean_errors(shifted_fit[0])[-1] > 1
    assert (
        compute_relative_energy_distance(shifted_fit[0].transport(SOURCE, seed=0), TARGET) < 0.003
    )


@allow_unconverged_fits
def test_degraded_iterate_is_returned_without_the_guard():
    bridge = fit_dsbm(perturbation="shift", iterations=4, guard=False)
    assert bridge.transport(SOURCE, seed=0).mean() < -0.8


def test_late_error_reverts_to_the_latest_accepted_iterate():
    with pytest.warns(bm.FitWarning) as caught:
        bridge = fit_dsbm(eps=0.5, perturbation={"name": "shift", "iterations": [4]}, iterations=4)
    assert any("iteration 3 of 4" in str(warning.message) for warning in caught)
    output = bridge.transport(SOURCE, seed=0)
    assert abs(output.mean()) < 0.05
    # The exact covariance is 0.78, and that of the first iterate is 0.70.
    assert compute_paired_covariance(SOURCE, output) == pytest.approx(
        compute_schrodinger_covariance(1, 1, 0.5), abs=0.03
    )


@pytest.mark.parametrize("settings", [{"anchor": "bures", "generation": "ode"}, {"anchor": "ot"}])
def test_projection_bounds_the_error_and_the_guard_still_warns(settings):
    with pytest.warns(bm.FitWarning, match="not shrinking"):
        bridge = fit_dsbm(perturbation="shift", iterations=3, **settings)
    np.testing.assert_allclose(list_mean_errors(bridge), 0.3, atol=0.06)


@allow_unconverged_fits
@pytest.mark.parametrize("method", ["reflow", "dsb", "alpha_dsbm", "light_sbb_m"])
def test_perturbation_is_in_data_units_and_feeds_back(method):
    settings = SMALL | {"steps": 100, "pairs": 2000}
    if method == "alpha_dsbm":
        settings |= {"refresh": 25, "batch_size": 256}
    if method == "light_sbb_m":
        settings = {
            "steps": 200,
            "components": 2,
            "batch_size": 256,
            "check": False,
            "backward": False,
        }
    shift = {"name": "shift", "forward": 20.0, "backward": None}
    settings |= {"iterations": 2, "guard": False}
    clean, shifted = (
        bm.fit(10 * SOURCE, 10 * TARGET, method, perturbation=perturbation, **settings)
        for perturbation in (None, shift)
    )
    assert list_mean_errors(shifted)[0] == pytest.approx(20, abs=1)
    means = [bridge.transport(10 * SOURCE, seed=0).mean() for bridge in (clean, shifted)]
    assert abs(means[0]) < 0.6 and abs(means[1]) > 1


def test_small_samples_raise_no_warning():
    bridge = bm.fit(SOURCE[:60], TARGET[:150], "dsbm_imf", iterations=4, **SMALL | {"pairs": 2000})
    assert not any("alarm" in key for row in bridge.history for key in row)


def test_advice_names_only_settings_of_the_method():
    shift = {"name": "shift", "forward": 3.0, "backward": None, "iterations": [2]}
    settings = {"iterations": 2, "components": 2, "steps": 20, "check": False}
    with pytest.warns(bm.FitWarning) as caught:
        bm.fit(SOURCE, TARGET, "light_sbb_m", perturbation=shift, **settings)
    (advice,) = [str(warning.message) for warning in caught if "degraded" in str(warning.message)]
    assert advice.endswith("Try more steps.")
