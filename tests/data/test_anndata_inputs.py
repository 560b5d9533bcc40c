"""AnnData inputs (backed, sparse, or with data frames in obsm), and the types of time columns."""

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import bridgematch as bm
from bridgematch.data.layout import Layout
from bridgematch.data.table_output import write_samples
from bridgematch.io.tables.files import read_samples

pytestmark = pytest.mark.usefixtures("brief_reports")
QUICK = {"steps": 60, "components": 1, "backward": False}
NOISE = np.random.default_rng(0).normal(size=(600, 2))
NAMES = [f"c{i}" for i in range(600)]


def build_anndata(**parts):
    return anndata.AnnData(**{"obs": pd.DataFrame(index=NAMES)} | parts)


def test_frames_in_obsm_are_matched_by_name():
    source = pd.DataFrame(NOISE, NAMES, ["a", "b"])
    target = (source + np.array([5, -5]))[["b", "a"]]
    bridge = bm.fit(
        build_anndata(obsm={"e": source}), build_anndata(obsm={"e": target}), key="e", steps=60
    )
    output = bridge.transport(build_anndata(obsm={"e": source[["b", "a"]]}), seed=0).obsm["e"]
    assert list(output) == ["b", "a"] and output.mean().tolist() == pytest.approx([-5, 5], abs=0.2)


@pytest.mark.parametrize("matrix", [np.asarray, sparse.csr_matrix])
def test_backed_file_is_transported_like_one_in_memory(tmp_path, matrix):
    build_anndata(X=matrix(NOISE)).write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    bridge = bm.fit(backed, NOISE + 5, **QUICK)
    for data, rows in ((backed, NOISE), (backed[:50], NOISE[:50])):
        np.testing.assert_allclose(bridge.transport(data, seed=0).X, bridge.transport(rows, seed=0))


def test_reserved_and_nullable_columns_are_written(tmp_path):
    donors = pd.array(["a", None] * 300, "string")
    data = build_anndata(X=NOISE, obs=pd.DataFrame({"_index": NAMES, "donor": donors}, NAMES))
    data.var["_index"] = ["g1", "g2"]
    data.raw = data.copy()
    write_samples(tmp_path / "a.h5ad", data, Layout((2,)))
    loaded = read_samples(tmp_path / "a.h5ad")
    assert loaded.obs["_index_"].tolist() == NAMES and "_index" in data.obs
    assert loaded.obs.donor.tolist() == donors.tolist()
    assert loaded.raw.var["_index_"].tolist() == ["g1", "g2"]


def test_csv_output_of_an_embedding_is_a_valid_input(cli):
    day = np.repeat([1, 2, 4], 200)
    obs = pd.DataFrame({"day": day, "depth": np.arange(600), "score": NOISE[:, 0]}, NAMES)
    data = build_anndata(obs=obs, obsm={"X_pca": NOISE + 3 * day[:, None]})
    data.write_h5ad("all.h5ad")
    data[:200].copy().write_h5ad("first.h5ad")
    arguments = ["data=course", "data.file=all.h5ad", "data.column=day", "data.key=X_pca"]
    cli(
        "train",
        *arguments,
        *(f"method.{key}={value}" for key, value in QUICK.items()),
        "output=run",
    )
    cli("transport", "model=run", "input=first.h5ad", "t=2", "output=second.csv", "seed=0")
    cli("transport", "model=run", "input=second.csv", "output=last.csv", "seed=0")
    for name, time in (("second.csv", 2), ("last.csv", 4)):
        output = pd.read_csv(name, index_col=0)
        assert output[["X_pca_1", "X_pca_2"]].mean().tolist() == pytest.approx(
            [3 * time] * 2, abs=0.4
        )
        assert set(output.day) == {time} and output.depth.tolist() == list(range(200))
    assert "held-out" in cli("evaluate", "model=run", "source=second.csv", "target=last.csv").out


def test_float32_times_match_the_observed_times():
    day = np.repeat(np.float32([0.1, 0.2, 0.3]), 200)
    frame = pd.DataFrame({"x": NOISE[:, 0] + 50 * day, "day": day})
    bridge = bm.fit_course(frame, "day", **QUICK)
    expected = bridge.transport(frame[:200], t=0.3, seed=0)
    assert expected.x.mean() == pytest.approx(15, abs=0.3)
    for last in (frame.day.max(), float(day[-1]), torch.tensor(0.3)):
        pd.testing.assert_frame_equal(bridge.transport(frame[:200], t=last, seed=0), expected)
    assert bridge.transport(frame[:200], start=day[0], seed=0).equals(expected)


@pytest.mark.parametrize("labels", [["9_5", "12_5"], ["E9.5", "E12.5"]])
def test_text_label_is_not_parsed_as_a_time(labels):
    frame = pd.DataFrame({"x": NOISE[:, 0], "stage": labels * 300})
    with pytest.raises(bm.InputError, match=f"'stage' must hold numbers.* not '{labels[0]}'"):
        bm.fit_course(frame, "stage")
