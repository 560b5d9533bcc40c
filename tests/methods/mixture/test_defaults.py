"""The default settings of the mixture family, on typical and on degenerate data."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import compute_relative_energy_distance

import bridgematch as bm
from bridgematch.maths.distances import compute_grid_tv
from bridgematch.research.benchmarks.truth import KnownPair

FORWARD_ONLY = {"backward": False, "check": False}


def compute_toy_tv(bridge, target_name):
    outputs = bridge.transport(bm.sample_toy("normal", 200_000, 2), seed=0)
    return compute_grid_tv(*map(torch.tensor, (outputs, bm.sample_toy(target_name, 200_000, 3))))


@pytest.mark.slow
def test_moons_have_small_grid_tv():
    source, target = bm.sample_toy("normal", 100_000), bm.sample_toy("moons", 100_000, 1)
    assert compute_toy_tv(bm.fit(source, target, eps=1.0, **FORWARD_ONLY), "moons") < 0.045


def test_denoising_lowers_grid_tv_of_small_sample():
    source, target = bm.sample_toy("normal", 3000), bm.sample_toy("8gaussians", 3000, 1)
    settings = {"components": 24, "steps": 100, **FORWARD_ONLY}
    denoised, raw = (
        compute_toy_tv(bm.fit(source, target, "light_sb", **settings | override), "8gaussians")
        for override in ({}, {"denoising": 0})
    )
    assert denoised < 0.9 * raw


@pytest.mark.parametrize(
    "method, settings",
    [("light_sbb", {}), ("light_sb", {}), ("light_sbb_m", {"iterations": 2})],
)
def test_source_can_be_one_point(method, settings):
    target = bm.sample_toy("8gaussians", 5000)
    bridge = bm.fit([[1.0, 2.0]], target, method, steps=60, **settings)
    assert (
        compute_relative_energy_distance(
            bridge.transport(np.tile([1.0, 2.0], (4000, 1)), seed=0), target
        )
        < 0.003
    )


def test_distant_target_loses_no_precision():
    source, target = bm.sample_toy("normal", 5000), bm.sample_toy("moons", 5000)
    bridge = bm.fit(source, target + 1e7, steps=60, **FORWARD_ONLY)
    assert compute_relative_energy_distance(bridge.transport(source, seed=0) - 1e7, target) < 0.002


@pytest.mark.parametrize("method", ["light_sbb", "light_sb"])
def test_small_table_with_very_different_column_scales(method):
    rng, scales = np.random.default_rng(0), np.logspace(-2, 3, 13)
    source, target = rng.normal(5, 1, (60, 13)) * scales, rng.normal(7, 2, (60, 13)) * scales
    source[:, 4] = target[:, 4] = 0.1
    outputs = bm.fit(source, target, method).transport(np.tile(source, (30, 1)), seed=0)
    is_varying = np.arange(13) != 4
    np.testing.assert_allclose(outputs.std(0)[is_varying], target.std(0)[is_varying], rtol=0.2)
    assert (abs(outputs.mean(0) - target.mean(0)) < 0.2 * target.std(0))[is_varying].all()
    np.testing.assert_allclose(outputs[:, 4], 0.1, atol=1e-3)


def test_discrete_target_keeps_its_values_and_frequencies():
    rng = np.random.default_rng(0)
    target = rng.choice([0.0, 10.0], (2000, 1), p=[0.3, 0.7])
    bridge = bm.fit(rng.normal(size=(2000, 1)), target, "light_sb", **FORWARD_ONLY)
    outputs = bridge.transport(rng.normal(size=(4000, 1)), seed=0)
    assert (abs(outputs - 10) < 0.3).mean() == pytest.approx(0.7, abs=0.04)
    assert (abs(outputs) < 0.3).mean() == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize(
    "name, expected",
    [("mixture", "diagonal"), ("turned_mixture", "shared"), ("gaussian", "principal")],
)
def test_search_selects_covariance_type_of_known_bridge(name, expected):
    pair = KnownPair.from_case({"pair": name, "dim": 32, "seed": 0, "eps": 0.3, "beta": math.inf})
    source, target = pair.sample_source(20_000), pair.transport(pair.sample_source(20_000))
    bridge = bm.fit(source, target, "light_sb", eps=0.3, steps=150, **FORWARD_ONLY)
    assert bridge.settings["covariance"] == expected
    assert pair.estimate_error(lambda x: bridge.transport(x, seed=0), target, 30)["excess"] < 0.4


def test_single_source_sample_gets_axes_of_target():
    rng = np.random.default_rng(0)
    target = rng.normal(size=(5000, 3)) @ rng.normal(size=(3, 30)) + rng.normal(0, 0.2, (5000, 30))
    bridge = bm.fit(np.zeros((1, 30)), target, "light_sb", **FORWARD_ONLY)
    assert (
        compute_relative_energy_distance(bridge.transport(np.zeros((2000, 30)), seed=0), target)
        < 0.002
    )


def test_frozen_matrices_reach_unequal_clusters_in_both_directions():
    rng = np.random.default_rng(0)

    def sample_clusters(probabilities):
        centres = 3 * rng.normal(size=(len(probabilities), 12))
        labels = rng.choice(len(probabilities), 3000, p=probabilities)
        return centres[labels] + rng.normal(size=(3000, 12))

    source, target = sample_clusters([0.7, 0.3]), sample_clusters([0.1, 0.4, 0.5])
    bridge = bm.fit(source, target, covariance="full", components=16, check=False)
    assert bridge.settings["steps"] == 10
    assert compute_relative_energy_distance(bridge.transport(source, seed=0), target) < 0.001
    assert (
        compute_relative_energy_distance(bridge.transport(target, reverse=True, seed=0), source)
        < 0.001
    )


def test_one_component_gets_few_steps():
    source, target = np.random.default_rng(0).normal(size=(2, 3000, 2))
    settings = bm.fit(source, 2 * target, **FORWARD_ONLY).settings
    assert (settings["components"], settings["steps"]) == (1, 60)


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
@pytest.mark.parametrize("has_common_axes", [True, False])
def test_few_clusters_get_full_matrices_only_if_their_axes_differ(has_common_axes):
    pair = KnownPair.from_case({"pair": "mixture", "dim": 16, "seed": 31, "eps": 0.1, "beta": 10.0})
    if not has_common_axes:
        axes = torch.linalg.qr(pair.sample_source(5 * 16).view(5, 16, 16)).Q
        pair = replace(pair, potential=replace(pair.potential, axes=axes))
    source, target = pair.sample_source(50_000), pair.transport(pair.sample_source(50_000))
    bridge = bm.fit(source, target, "light_sb", eps=0.1, steps=1, **FORWARD_ONLY)
    assert (bridge.settings["covariance"] == "full") != has_common_axes
