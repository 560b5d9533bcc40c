"""With the quantile transform, units do not matter, and every result is in the data's units."""

import numpy as np
import pandas as pd
import pytest
import torch
from table_samples import (
    SMALL_MIXTURE,
    SMALL_NETWORK,
    assert_marginals_match,
    create_lognormal_table,
    create_patients,
)
from torch.utils.data import TensorDataset

import bridgematch as bm

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
SOURCE, TARGET = create_lognormal_table(0), create_lognormal_table(1)


@pytest.fixture(scope="module")
def flow():
    return bm.fit(SOURCE, TARGET, "otcfm", solver_steps=8, **SMALL_NETWORK)


@pytest.fixture(scope="module")
def noisy_mixture():
    return bm.fit(SOURCE, TARGET, standardise="quantiles", eps=2.0, **SMALL_MIXTURE)


def test_inputs_beyond_training_range_are_extrapolated_linearly():
    bridge = bm.fit(create_patients(0), create_patients(1), **SMALL_MIXTURE)
    for height in (120, 230):
        output = bridge.transport(create_patients(0, 200).assign(height=height), seed=0)
        # The Gaussian bridge with ε = 0.15 has a regression slope of 0.93.
        assert output.height.mean() == pytest.approx(175 + 0.93 * (height - 170), abs=4)


def test_unit_of_column_changes_only_that_column():
    source, target = create_patients(0, 500), create_patients(1, 500)
    units = pd.Series(1.0, source.columns)
    units[["height", "visits", "fraction", "male"]], units["grade"] = 1000, 0.001
    expected = bm.fit(source, target, **SMALL_MIXTURE).transport(source, seed=0)
    output = bm.fit(source * units, target * units, **SMALL_MIXTURE).transport(
        source * units, seed=0
    )
    for name in source:  # A rescaled column is rounded and clipped in its new unit.
        agreement = np.isclose(output[name] / units[name], expected[name]).mean()
        assert agreement >= (1 if units[name] == 1 else 0.99)


@pytest.mark.parametrize(("std_ratio", "expected"), [(20, False), (200, "quantiles")])
def test_array_is_table_only_if_column_scales_differ(std_ratio, expected):
    source, target = np.random.default_rng(0).normal(size=(2, 300, 2)) * [1, std_ratio]
    assert bm.fit(source, target, **SMALL_MIXTURE).settings["standardise"] == expected


def test_each_class_and_time_has_its_own_quantiles():
    def create_snapshot(day):
        table = create_lognormal_table(day, 1000)
        return pd.concat([table.round().assign(kind="x"), (100 * table).round().assign(kind="y")])

    snapshots = {day: create_snapshot(day) for day in (0, 1, 3)}
    bridge = bm.fit_course(snapshots, condition="kind", **SMALL_MIXTURE)
    for day in (1, 3):
        output, target = bridge.transport(snapshots[0], day, seed=0), snapshots[day]
        for kind in "xy":
            assert_marginals_match(output[output.kind == kind], target[target.kind == kind], 0.06)


def test_fine_tuning_refits_quantiles():
    initial = bm.fit(SOURCE, TARGET, validation=0.1, **SMALL_MIXTURE)
    target = -create_lognormal_table(2)
    tuned = bm.fit(SOURCE, target, start_from=initial, steps=60, backward=False, check=False)
    assert_marginals_match(tuned.transport(SOURCE, seed=0), target)


def test_stream_with_different_column_scales_is_table():
    source, target = (torch.tensor(table.values * [1, 1000]) for table in (SOURCE, TARGET))
    bridge = bm.fit(TensorDataset(source), TensorDataset(target), buffer=1000, **SMALL_MIXTURE)
    output = bridge.transport(source, seed=0)
    assert_marginals_match(pd.DataFrame(output.numpy()), pd.DataFrame(target.numpy()), 0.07)


@pytest.mark.parametrize("reverse", [False, True])
def test_drift_of_flow_is_path_velocity(flow, reverse):
    x = (TARGET if reverse else SOURCE).values[:200]
    earlier, x_t, later = flow.trajectory(x, [0.45, 0.5, 0.55], reverse=reverse)
    velocity = (-1 if reverse else 1) * (later - earlier) / 0.1
    assert np.abs(flow.drift(x_t, 0.5, reverse=reverse) - velocity).mean() < 0.02


def test_drift_and_volatility_are_moments_of_short_increment(noisy_mixture):
    x_t, later = noisy_mixture.trajectory(np.ones((400_000, 2)), [0.5, 0.52], seed=0)
    x_t, increments = x_t[:20_000], later - x_t
    # Without the Itô term, the drift would be 0.5 too small.
    drift = noisy_mixture.drift(x_t, 0.5).mean(0)
    np.testing.assert_allclose(drift, increments.mean(0) / 0.02, atol=0.12)
    variance = (noisy_mixture.volatility(x_t, 0.5) ** 2).sum(2).mean(0)
    np.testing.assert_allclose(variance, increments.var(0) / 0.02, rtol=0.1)


def test_transition_density_integrates_to_1(noisy_mixture):
    axis = np.geomspace(0.05, 60, 150)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    density = np.exp(noisy_mixture.log_prob(grid, given=[[1.0, 1.5]])).reshape(150, 150)
    assert np.trapezoid(np.trapezoid(density, axis), axis) == pytest.approx(1, abs=0.02)


def test_log_prob_is_target_density(flow):
    y = torch.tensor(create_lognormal_table(1, 300).values)
    source, target = (torch.distributions.LogNormal(mean, 0.5) for mean in (0.0, 1.0))
    log_density = flow.log_prob(y, lambda x: source.log_prob(x.clamp(min=1e-9)).sum(1))
    assert (log_density - target.log_prob(y).sum(1)).abs().median() < 0.2


def test_gradient_passes_through_continuous_columns(flow):
    x = torch.tensor(SOURCE.values[:100], requires_grad=True)
    flow.transport(x).sum().backward()
    difference = flow.transport(x.detach() + 1e-3) - flow.transport(x.detach())
    assert float(x.grad.sum()) == pytest.approx(float(difference.sum()) / 1e-3, rel=0.02)


def test_exported_map_matches_transport(flow):
    x = torch.tensor(SOURCE.values[:50]).float()
    torch.testing.assert_close(flow.export().module()(x), flow.transport(x), atol=1e-3, rtol=1e-3)


def test_exported_drift_matches_drift(flow):
    x = torch.tensor(SOURCE.values[:50]).float()
    drift = flow.export("drift").module()(x, torch.full((50,), 0.3))
    torch.testing.assert_close(drift, flow.drift(x, 0.3), atol=1e-3, rtol=1e-3)
