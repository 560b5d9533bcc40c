"""A constraint that every training row satisfies holds in every output."""

import numpy as np
import pandas as pd
import pytest
import torch

import bridgematch as bm
from bridgematch.transforms.relations import Relations
from bridgematch.transforms.rounding import find_decimal_step

SHORT_FIT = {"method": "light_sb", "check": False, "backward": False, "steps": 60}
SPREADS = {"A": 1.0, "B": 3.0, "C": 6.0}


def create_plans(probabilities, seed, **options):
    rng = np.random.default_rng(seed)
    plans = rng.choice(len(probabilities), 1500, p=probabilities)
    dummies = pd.get_dummies(plans, prefix="plan", dtype=int, **options)
    return dummies.assign(spend=rng.gamma(3, 10 + 4 * seed, 1500))


def create_bonds(probabilities, seed):
    rng = np.random.default_rng(seed)
    rating = pd.Series(rng.choice(list(SPREADS), 1500, p=probabilities))
    spread = rating.map(SPREADS) + rng.uniform(-0.5, 0.5, 1500)
    return pd.DataFrame({"rating": rating, "spread": spread, "term": rng.normal(10, 2, 1500)})


def create_intervals(seed):
    rng = np.random.default_rng(seed)
    start = rng.normal(10 * seed, 30, 1000)
    return np.c_[start.round(), (start.round() + rng.exponential(2, 1000)).round(2)]


BONDS = create_bonds([0.6, 0.3, 0.1], 0), create_bonds([0.2, 0.3, 0.5], 1)


@pytest.mark.parametrize("settings", [{}, {"standardise": False, "method": "light_sbb"}])
def test_one_hot_group_has_one_1_at_target_frequencies(settings, tmp_path):
    source, target = create_plans([0.5, 0.3, 0.2], 0), create_plans([0.2, 0.3, 0.5], 1)
    bm.fit(source, target, **SHORT_FIT | settings).save(tmp_path)
    halfway, end = bm.load(tmp_path).trajectory(source, [0.5, 1], seed=0)[..., :3]
    assert (halfway.sum(1) == 1).all() and (end.sum(1) == 1).all()
    np.testing.assert_allclose(end.mean(0), target.iloc[:, :3].mean(), atol=0.05)


def test_many_one_hot_groups_each_have_one_1():
    source, target = (
        pd.concat(
            [create_plans([0.5, 0.3, 0.2], side + i).add_suffix(f"_{i}") for i in (0, 2, 4)], axis=1
        )
        for side in (0, 1)
    )
    output = bm.fit(source, target, **SHORT_FIT).transport(source, seed=0)
    assert (output.to_numpy().reshape(-1, 3, 4)[..., :3].sum(2) == 1).all()


def test_dummies_without_first_level_have_at_most_one_1():
    source, target = (create_plans([0.3, 0.3, 0.4], seed, drop_first=True) for seed in (0, 1))
    output = bm.fit(source, target, components=1, **SHORT_FIT).transport(source, seed=0)
    assert set(output.plan_1 + output.plan_2) == {0, 1}


def test_interleaved_groups_are_separated():
    first, second = (create_plans([0.5, 0.3, 0.2], seed).values[:, :3] for seed in (0, 1))
    x = torch.tensor(np.stack([first, second], 2).reshape(-1, 6))
    assert sorted(Relations.fit(x, torch.ones(6, dtype=torch.bool)).one_hot) == [
        [0, 2, 4],
        [1, 3, 5],
    ]


@pytest.mark.parametrize("convert", [np.asarray, lambda x: pd.DataFrame(x).add_prefix("c")])
def test_ordering_and_decimal_places_hold(convert):
    source, target = create_intervals(0), create_intervals(1)
    bridge = bm.fit(convert(source), convert(target), components=1, **SHORT_FIT)
    start, end = bridge.trajectory(convert(source), [0.5, 1], seed=0).reshape(-1, 2).T
    assert (start <= end).all() and (start == end).mean() < 0.15
    assert (start == start.round()).all() and (end == end.round(2)).all()


def test_strict_chain_holds_in_exported_map():
    rng = np.random.default_rng(0)
    source, target = (
        (rng.integers(0, 200, (500, 1)) + rng.integers(1, 4, (500, 3)).cumsum(1)).astype(float)
        for _ in range(2)
    )
    program = bm.fit(source, target, components=1, **SHORT_FIT).export().module()
    assert (program(torch.tensor(source).float()).diff(dim=1) >= 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("decimals", "expected"), [(-2, 100), (0, 1), (2, 0.01), (15, 0)])
def test_decimal_step_is_detected(dtype, decimals, expected):
    x = np.random.default_rng(0).normal(0, 1000, 200).round(decimals).astype(dtype)
    assert find_decimal_step(torch.tensor(x)) == expected


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_categorical_feature_is_transported(dtype, tmp_path):
    source, target = (frame.astype({"rating": dtype}) for frame in BONDS)
    bm.fit(source, target, features=list(source), **SHORT_FIT).save(tmp_path)
    output = bm.load(tmp_path).transport(source, seed=0)
    assert output.dtypes.equals(source.dtypes)
    assert (output.rating == "C").mean() == pytest.approx((target.rating == "C").mean(), abs=0.04)
    assert ((output.spread - output.rating.astype(str).map(SPREADS)).abs() < 0.75).mean() > 0.98


@pytest.mark.usefixtures("brief_reports")
def test_categorical_feature_passes_through_files(cli):
    for name, frame in zip("ab", BONDS, strict=True):
        frame.to_csv(f"{name}.csv", index=False)
    data = ["data=files", "data.source=a.csv", "data.target=b.csv", "data.features=[spread,rating]"]
    cli(
        "train",
        *data,
        "method=light_sb",
        "method.steps=60",
        "method.backward=false",
        "check=false",
        "output=run",
    )
    cli("transport", "model=run", "input=a.csv", "output=out.csv", "seed=0")
    assert (pd.read_csv("out.csv").rating == "C").mean() == pytest.approx(0.5, abs=0.06)


def test_unknown_category_is_reported():
    bridge = bm.fit(*BONDS, features=["rating", "term"], components=1, **SHORT_FIT)
    with pytest.raises(bm.InputError, match="row 1, column 'rating': Unknown category 'D'"):
        bridge.transport(BONDS[0].assign(rating="D"))


def test_category_of_one_row_is_rejected():
    source = BONDS[0].copy()
    source.loc[3, "rating"] = "unique"
    with pytest.raises(bm.InputError, match="'unique' has 1 row"):
        bm.fit(source, BONDS[1], features=["rating", "term"])


@pytest.mark.filterwarnings("ignore:.*well-separated clusters")
def test_only_dependent_copied_column_is_reported():
    source, target = (frame.assign(desk=["x", "y"] * 750) for frame in BONDS)
    with pytest.warns(bm.FitWarning, match="'rating' is copied.*spread.*`features`") as caught:
        bm.fit(source, target, "light_sb", backward=False, steps=60)
    assert not any("desk" in str(warning.message) for warning in caught)
