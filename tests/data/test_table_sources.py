"""Table files go through `train`, `transport` and `evaluate` with their options."""

import json
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from table_files import HEADER_LINE, SAMPLE_LINES, format_statistic

import bridgematch as bm
from bridgematch.data.condition_values import split_condition_values
from bridgematch.data.sources.registry import build_data_source

pytestmark = pytest.mark.usefixtures("brief_reports")
QUICK_FIT = ["method.steps=60", "method.components=1", "method.backward=false", "check=false"]
TRAIN_ON_TABLE = ["train", "data=files", "data.source=t.csv", "data.target=t.csv", *QUICK_FIT]


def test_split_table_keeps_the_text_of_other_columns(cli):
    points = bm.sample_toy("moons", 99)
    lines = [f"{x:.3f};{y:.3f};1.50;{group}" for group in "ab" for x, y in points]
    Path("all.csv").write_text("\n".join(["x;y;dose;group", *lines]))
    data = ["data=table", "data.file=all.csv", "data.column=Group", "data.source=a"]
    result = cli("train", *data, "data.target=b", "data.features=[y,x]", *QUICK_FIT, "output=run")
    assert "Features (2): y, x" in result.out
    cli("transport", "model=run", "input=all.csv", "output=out.csv")
    output_lines = Path("out.csv").read_text().splitlines()[1:]
    assert [line.split(",")[2:] for line in output_lines] == [s.split(";")[2:] for s in lines]
    assert "Choose from a, b" in cli("train", *data, "data.target=c", status=1).err


@pytest.mark.parametrize(("has_header", "features"), [(True, "[x,price]"), (False, "[1]")])
def test_features_resolves_ambiguous_columns_in_every_command(cli, has_header, features):
    x = np.random.default_rng(0).normal(size=240).round(2)
    frame = pd.DataFrame({"No.": np.arange(240) + 1, "x": x})
    if has_header:
        frame["price"] = [f"{value + 9:.2f} EUR" for value in x[::-1]]
    frame.to_csv("t.csv", index=False, header=has_header)
    assert "data.features=" in cli(*TRAIN_ON_TABLE, status=1).err
    cli(*TRAIN_ON_TABLE, f"data.features={features}", "output=run")
    cli("transport", "model=run", "input=t.csv", "output=out.csv", "seed=0")
    output = pd.read_csv("out.csv", header=0 if has_header else None)
    assert output.iloc[:, 0].tolist() == frame["No."].tolist()
    assert output.iloc[:, -1].mean() == pytest.approx(9 * has_header + x.mean(), abs=0.2)
    assert "held-out" in cli("evaluate", "model=run", "source=t.csv", "target=t.csv").out


@pytest.mark.parametrize("keep_summaries", [None, True])
def test_every_command_applies_keep_summaries(cli, keep_summaries):
    lines = [HEADER_LINE, *SAMPLE_LINES, format_statistic("平均")]
    Path("t.csv").write_text("\n".join(lines), encoding="utf-8")
    option = f"keep_summaries={json.dumps(keep_summaries)}"
    results = [
        cli(*TRAIN_ON_TABLE, f"data.{option}", "output=run"),
        cli("transport", "model=run", "input=t.csv", "output=out.csv", option),
        cli("evaluate", "model=run", "source=t.csv", "target=t.csv", option),
    ]
    assert ["dropped line 62" in result.err for result in results] == [not keep_summaries] * 3
    assert len(pd.read_csv("out.csv")) == (61 if keep_summaries else 60)


@pytest.mark.parametrize("keep_wild_rows", [False, True])
def test_train_reports_the_outliers_that_it_drops(cli, keep_wild_rows):
    values = np.random.default_rng(0).normal(size=(2000, 2)) * [2e4, 2e-3]
    frame = pd.DataFrame(values, columns=["large", "small"])
    frame.loc[[99, 700], "small"] = -999, -99
    frame.to_csv("t.csv", index=False)
    messages = cli(*TRAIN_ON_TABLE, f"data.keep_wild_rows={keep_wild_rows}").err
    expected = "row 100, and 1 more like it. Its value -999 in column 'small'"
    assert (expected in messages, "Dropped" in messages) == (not keep_wild_rows,) * 2


@pytest.mark.parametrize("key", [None, "scaled", "X_pca"])
def test_h5ad_time_course_changes_only_the_selected_matrix(cli, key):
    rng = np.random.default_rng(0)
    day = rng.choice([2, 3, 7], 750)
    x = (rng.normal(size=(750, 4)) + day[:, None]).astype("float32")
    obs = pd.DataFrame({"day": pd.Categorical(day), "donor": "d1"}, [f"c{i}" for i in range(750)])
    matrices = {"layers": {"scaled": 2 * x}, "obsm": {"X_pca": x[:, :3]}}
    anndata.AnnData(sparse.csr_matrix(x), obs, **matrices).write_h5ad("cells.h5ad")
    data = ["data=course", "data.file=cells.h5ad", "data.column=day", f"data.key={key or 'null'}"]
    assert "From time 3 to 7" in cli("train", *data, *QUICK_FIT, "output=run").out

    cli("transport", "model=run", "input=cells.h5ad", "output=out.h5ad", "seed=0")
    output = anndata.read_h5ad("out.h5ad")
    pd.testing.assert_frame_equal(output.obs, anndata.read_h5ad("cells.h5ad").obs)
    means = {
        None: output.X.mean(),
        "scaled": output.layers["scaled"].mean() / 2,
        "X_pca": output.obsm["X_pca"].mean(),
    }
    expected = {name: 7 if name == key else day.mean() for name in means}
    assert means == pytest.approx(expected, abs=0.1)

    cli("evaluate", "model=run", "leave_out=3", "w2_rows=100", "output=metrics.json")
    metrics = json.loads(Path("metrics.json").read_text())
    assert 5 * metrics["energy_distance"] < metrics["mix_baseline"] < metrics["copy_baseline"]


def test_noise_source_generates_each_class_of_a_file(cli):
    rng = np.random.default_rng(0)
    label = rng.choice(["low", "high"], 1000)
    x = rng.normal(np.where(label == "low", -3, 3), 0.5)
    pd.DataFrame({"x": x, "label": label}).to_csv("t.csv", index=False)
    data = ["data=files", "data.source=noise", "data.target=t.csv", "data.condition=label"]
    cli("train", *data, *QUICK_FIT, "output=run")
    for name, expected_mean in ("low", -3), ("high", 3):
        samples = bm.load("run").generate(500, condition=name, seed=0)
        assert samples.x.mean() == pytest.approx(expected_mean, abs=0.15)


def test_covariates_are_read_from_array_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, covariates = np.random.default_rng(0).normal(size=(2, 50, 3))
    np.save("x.npy", x)
    np.save("covariates.npy", covariates)
    config = {"kind": "files", "source": "x.npy", "target": "x.npy", "covariates": "covariates.npy"}
    source = build_data_source(config)
    marginals = source.load_marginals(seed=0)
    control, target = (split_condition_values(s.condition)[1] for s in marginals.snapshots)
    assert np.isnan(control).all()
    np.testing.assert_array_equal(target, covariates)
    assert source.get_absolute_paths()["covariates"] == [str(tmp_path / "covariates.npy")]
