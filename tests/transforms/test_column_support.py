"""A table's outputs take only the values that its columns can take."""

import numpy as np
import pandas as pd
import pytest
import torch
from table_samples import SMALL_MIXTURE, SMALL_NETWORK, assert_marginals_match, create_patients

import bridgematch as bm
from bridgematch.io.migrations import migrate_run_config
from bridgematch.transforms.column_types import ColumnType

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")


@pytest.fixture(scope="module")
def bridge():
    return bm.fit(create_patients(0), create_patients(1), backward=False, check=False)


@pytest.fixture(scope="module")
def counts():
    """A source of counts, and a bridge for which column "b" is declared real."""
    rng = np.random.default_rng(0)
    source, target = (
        pd.DataFrame(rng.poisson(rate, (300, 2)), columns=["a", "b"]) for rate in (2, 5)
    )
    return (
        source,
        target,
        bm.fit(source, target, kinds={"b": "real"}, **SMALL_MIXTURE),
    )


def test_every_column_matches_target_marginal(bridge):
    assert_marginals_match(bridge.transport(create_patients(0), seed=0), create_patients(1))


@pytest.mark.parametrize("t", [0.4, 1])
def test_outputs_lie_in_support(bridge, t):
    output = bridge.transport(create_patients(0, 5000), t, seed=0)
    assert output.marker.min() > 0 and output.fraction.between(0, 1).all()
    assert output.visits.min() == 0 and (output.visits % 1 == 0).all()
    assert set(output.grade) == {1, 2, 3, 4, 5} and set(output.male) == set(output.cured) == {0, 1}
    assert output.cost.min() == 0 and (output.cost == 0).mean() == pytest.approx(0.3, abs=0.06)


def test_binary_value_and_cluster_seldom_change(bridge):
    source = create_patients(0, 5000)
    output = bridge.transport(source, seed=0)
    assert (output.male != source.male).mean() < 0.08
    assert (output.cluster * source.cluster < 0).mean() < 0.08


def test_initial_state_is_input_even_outside_support(bridge):
    x = create_patients(0, 50) - 0.25
    pd.testing.assert_frame_equal(bridge.transport(x, t=0), x, check_exact=True)


def test_loaded_model_repeats_seeded_transport(bridge, tmp_path):
    bridge.save(tmp_path)
    x = create_patients(0, 100)
    pd.testing.assert_frame_equal(
        bm.load(tmp_path).transport(x, seed=1), bridge.transport(x, seed=1)
    )


def test_settings_record_column_types(bridge):
    kinds = [bridge.settings["kinds"][name] for name in ("marker", "visits", "grade", "male")]
    assert kinds == ["positive", "count", "whole from 1 to 5", "flag"]
    assert bridge.settings["standardise"] == "quantiles"


@pytest.mark.parametrize(
    "settings",
    [
        SMALL_MIXTURE | {"eps": 0.5},
        SMALL_MIXTURE | {"standardise": False},
        SMALL_MIXTURE | {"pca": 2},
        {"method": "neural_ot", "steps": 5, "check": False},
    ],
)
def test_without_quantiles_only_outputs_are_quantised(settings):
    source, target = (create_patients(endpoint, 300)[["visits", "male"]] for endpoint in (0, 1))
    bridge = bm.fit(source, target, **settings)
    continuous = bm.fit(source, target, kinds="real", **settings).transport(source, seed=0).male
    assert bridge.settings["standardise"] is False and continuous.min() < 0
    np.testing.assert_array_equal(
        bridge.transport(source, seed=0).male, continuous.round().clip(0, 1)
    )


@pytest.mark.parametrize("row_count", [30, 300, 3000])
def test_normal_columns_are_unconstrained(row_count):
    columns = torch.randn(50, 2, row_count, generator=torch.Generator().manual_seed(0))
    assert sum(ColumnType.infer(list(snapshots)) != ColumnType() for snapshots in columns) <= 1


def test_kinds_override_inferred_types():
    source, target = create_patients(0, 300), create_patients(1, 300)
    kinds = {"visits": "real", "height": (target.height.min() - 30, target.height.max())}
    output = bm.fit(source, target, kinds=kinds, **SMALL_MIXTURE).transport(
        source.assign(height=300.0)
    )
    assert (output.visits % 1 != 0).any() and (output.height == target.height.max()).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kinds": {"marker": "count"}}, "column 'marker' as count, but it contains"),
        ({"kinds": {"visit": "count"}}, "visits"),
        ({"kinds": {"visits": "integer"}}, "'count'.*integer"),
        ({"standardise": "quantiles", "pca": 2}, "use standardise=true"),
    ],
)
def test_invalid_column_setting_is_reported(settings, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(create_patients(0, 50), create_patients(1, 50), **settings)


@pytest.mark.usefixtures("brief_reports")
def test_train_takes_kinds_and_prints_column_types(cli):
    for endpoint in (0, 1):
        table = create_patients(endpoint, 100)[["marker", "visits", "male"]]
        table.to_csv(f"{endpoint}.csv", index=False)
    arguments = ["data=files", "data.source=0.csv", "data.target=1.csv", "method.steps=5"]
    arguments += ["method=icfm", "check=false"]
    stdout = cli("train", *arguments, "output=run", "kinds={male:real,marker:[0,1e4]}").out
    assert "standardise=quantiles" in stdout
    assert "marker is real from 0 to 1e+04, visits is count" in stdout


def test_run_of_format_1_resumes_without_column_types():
    assert migrate_run_config({"format": 1, "data": {"kind": "files"}})["kinds"] == "real"


def test_generated_rows_match_discrete_marginals():
    target = create_patients(1)[["marker", "visits", "male"]]
    assert_marginals_match(bm.fit("noise", target, **SMALL_MIXTURE).generate(4000, seed=0), target)


def test_paired_counts_map_to_their_partners_in_both_directions():
    source = create_patients(1, 1000)[["visits", "male"]]
    target = source.assign(visits=2 * source.visits + 3)
    bridge = bm.fit(source, target, "icfm", paired=True, **SMALL_NETWORK)
    assert (bridge.transport(source, seed=0) == target).values.mean() > 0.9
    assert (bridge.transport(target, seed=0, reverse=True) == source).values.mean() > 0.9


def test_exported_map_dequantises_and_quantises(tmp_path):
    source, target = (create_patients(endpoint)[["visits", "cured"]] for endpoint in (0, 1))
    program = bm.fit(source, target, **SMALL_MIXTURE).export()
    torch.export.save(program, tmp_path / "map.pt2")
    module = torch.export.load(tmp_path / "map.pt2").module()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        output = module(torch.tensor(source.values).float())
    assert_marginals_match(pd.DataFrame(output.numpy(), columns=target.columns), target, 0.08)


def test_integer_column_stays_integer_except_for_mean(counts):
    source, _, bridge = counts
    assert bridge.transport(source).dtypes.tolist() == [np.int64, float]
    assert bridge.transport(source, mean=True).a.dtype == float


def test_part_keeps_column_support(counts):
    source, _, bridge = counts
    output = bridge.part().transport(source.to_numpy(float), seed=0)
    np.testing.assert_array_equal(output, bridge.transport(source, seed=0))


def test_fine_tuning_keeps_declared_kinds(counts, tmp_path):
    source, target, bridge = counts
    bridge.save(tmp_path)
    tuned = bm.fit(source, target, start_from=tmp_path, steps=60, backward=False, check=False)
    assert (tuned.transport(source, seed=0) % 1 == 0).all().tolist() == [True, False]


def test_conditional_mean_is_average_of_quantised_samples():
    rng, tables = np.random.default_rng(0), []
    for shift in (0, 0.8):
        z = rng.normal(size=3000)
        flag = 1.0 * (z + rng.normal(size=3000) > shift)
        tables.append(pd.DataFrame({"size": 50 * np.exp(z + shift), "flag": flag}))
    bridge, x = bm.fit(*tables, "light_sb", backward=False, check=False), tables[0][:20]
    expected = bridge.transport(x.loc[x.index.repeat(2000)], seed=0).groupby(level=0).mean()
    mean = bridge.transport(x, mean=True, seed=0)
    np.testing.assert_allclose(mean["size"], expected["size"], rtol=0.12)
    assert np.abs(mean.flag - expected.flag).mean() < 0.04
    assert not mean.flag.isin([0, 1]).all()
