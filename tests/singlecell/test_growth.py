"""Learned growth, plans and fates, against POT and a population with known dynamics."""

import numpy as np
import ot
import pandas as pd
import pytest

import bridgematch as bm

GROWTH_PER_DAY = 1.5
RESTING_COUNT = 200


def sample_population(day, seed):
    """Return 200 resting cells, then cells that move by 1 a day and grow from 200."""
    rng = np.random.default_rng([seed, day])
    moving_count = round(200 * GROWTH_PER_DAY**day)
    x = np.r_[rng.normal(0, 0.1, (RESTING_COUNT, 2)), rng.normal([3, day], 0.1, (moving_count, 2))]
    state = ["resting"] * RESTING_COUNT + ["moving"] * moving_count
    return pd.DataFrame({"u": x[:, 0], "v": x[:, 1], "day": day, "state": state})


CELLS = pd.concat([sample_population(day, 0) for day in (0, 1, 3)], ignore_index=True)
LAST_INTERVAL, LAST_CELLS = CELLS[CELLS.day > 0], CELLS[CELLS.day == 3]
UNSEEN_CELLS = sample_population(0, seed=1)


def compute_cross_cluster_fraction(bridge, day):
    resting_cells = sample_population(day, seed=1)[:RESTING_COUNT]
    return (bridge.transport(resting_cells, seed=0).u > 1).mean()


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    bm.fit_course(CELLS, "day", "light_sb", unbalanced=True, sizes="rows").save(path)
    return bm.load(path)


class TestAgainstPot:
    rng = np.random.default_rng(0)
    SOURCE, TARGET = rng.normal(size=(600, 2)), rng.normal([1, 0], [1.3, 0.8], (600, 2))

    @pytest.fixture(scope="class")
    @classmethod
    def bridge(cls):
        return bm.fit(cls.SOURCE, cls.TARGET, "light_sb", eps=0.3, unbalanced=2.0, backward=False)

    @pytest.fixture(scope="class")
    @classmethod
    def expected_plan(cls):
        uniform, cost = np.full(600, 1 / 600), ot.dist(cls.SOURCE, cls.TARGET) / 2
        return ot.unbalanced.sinkhorn_unbalanced(uniform, uniform, cost, 0.3, (2.0, np.inf))

    def test_growth_is_the_source_marginal(self, bridge, expected_plan):
        errors = np.abs(bridge.growth(self.SOURCE) / (600 * expected_plan.sum(1)) - 1)
        assert np.quantile(errors, 0.99) < 0.03
        # The outermost samples depend on single target samples, which the model must not store.
        assert errors.max() < 0.12

    def test_plan_has_the_same_transition_probabilities(self, bridge, expected_plan):
        plan = bridge.plan(self.SOURCE, self.TARGET, seed=0)
        np.testing.assert_allclose(plan.sum(1), 1)
        difference = plan - expected_plan / expected_plan.sum(1, keepdims=True)
        assert np.abs(difference @ self.TARGET).mean() < 0.06
        assert np.abs(difference).sum(1).mean() / 2 < 0.3


def test_balanced_fit_warns_on_cross_cluster_transport():
    with (
        pytest.warns(bm.FitWarning, match="'state' is copied"),
        pytest.warns(bm.FitWarning, match="between well-separated clusters"),
    ):
        bm.fit_course(LAST_INTERVAL, "day", "light_sb", backward=False)


def test_known_growth_prevents_cross_cluster_transport():
    cells = LAST_INTERVAL.assign(rate=np.log(GROWTH_PER_DAY) * (LAST_INTERVAL.state == "moving"))
    bridge = bm.fit_course(cells, "day", "light_sb", growth="rate", backward=False)
    assert bridge.layout.columns == ("u", "v")
    assert compute_cross_cluster_fraction(bridge, day=1) <= 0.02


def test_learned_growth_prevents_cross_cluster_transport(bridge):
    assert compute_cross_cluster_fraction(bridge, day=0) <= 0.02


@pytest.mark.parametrize(("t", "days"), [(1, 1), (2, 2), (None, 3)])
def test_learned_growth_generalises_to_unseen_cells(bridge, t, days):
    growth = pd.Series(bridge.growth(UNSEEN_CELLS, t, seed=0)).groupby(UNSEEN_CELLS.state).mean()
    expected = {"resting": 1, "moving": GROWTH_PER_DAY**days}
    assert growth.to_dict() == pytest.approx(expected, rel=0.04)


def test_fates_are_probabilities_of_the_true_state(bridge):
    cells = UNSEEN_CELLS[::4]
    fates = bridge.fates(cells, LAST_CELLS, "state", seed=0, draws=32)
    np.testing.assert_allclose(fates.sum(axis=1), 1)
    pd.testing.assert_series_equal(fates.idxmax(axis=1), cells.state, check_names=False)


def test_ancestors_have_the_true_state(bridge):
    cells, ancestors = LAST_CELLS[::10], UNSEEN_CELLS[::4]
    probabilities = bridge.fates(cells, ancestors, ancestors.state, seed=0, draws=32)
    assert (probabilities.idxmax(axis=1) == cells.state).mean() > 0.97


def test_drift_is_the_true_velocity_at_every_time(bridge):
    velocities = bridge.drift(CELLS).groupby([CELLS.state, CELLS.day])[["u", "v"]].mean()
    np.testing.assert_allclose(velocities.loc["moving"], [[0, 1]] * 3, atol=0.1)
    np.testing.assert_allclose(velocities.loc["resting"], 0, atol=0.1)


def test_plan_rejects_targets_of_several_times(bridge):
    with pytest.raises(bm.InputError, match="several times"):
        bridge.plan(UNSEEN_CELLS, CELLS)


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
def test_volatility_error_names_the_standardisation_of_a_growing_table():
    source, target = (sample_population(day, 0).drop(columns="day") for day in (0, 1))
    settings = {"steps": 1, "backward": False, "check": False}
    bridge = bm.fit(source, target, "light_sb", unbalanced=True, **settings)
    with pytest.raises(bm.UnsupportedError, match="standardise=true"):
        bridge.volatility(source, 0.5)


@pytest.mark.usefixtures("brief_reports")
def test_train_learns_growth_from_weighted_rows(cli):
    LAST_INTERVAL.assign(w=1.5 + LAST_INTERVAL.v % 0.01).to_csv("a.csv", index=False)
    data = "data=course", "data.file=a.csv", "data.column=day", "data.weights=w"
    method = "method=light_sb", "method.backward=false"
    result = cli("train", *data, *method, "unbalanced=true", "sizes=rows", "output=run")
    assert "Features (2)" in result.out
    resting, moving = np.split(bm.load("run").growth(sample_population(1, 1)), [RESTING_COUNT])
    assert (resting.mean(), moving.mean()) == pytest.approx((1, GROWTH_PER_DAY**2), rel=0.08)
