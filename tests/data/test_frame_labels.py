"""Data frames are read and written by their column labels."""

import anndata
import numpy as np
import pandas as pd
import pytest

import bridgematch as bm

QUICK = {"check": False, "backward": False, "steps": 60, "components": 1}


def test_generate_returns_named_frame_with_training_types(tmp_path):
    rng = np.random.default_rng(0)
    target = pd.DataFrame({"visits": rng.poisson(3, 1000), "size": rng.normal(size=1000)})
    target["site"] = rng.choice(["north", "south"], 1000, p=[0.3, 0.7])
    bm.fit("noise", target, features=list(target), **QUICK).save(tmp_path)
    output = bm.load(tmp_path).generate(3000, seed=0)
    assert output.dtypes.equals(target.dtypes)
    assert (output.site == "north").mean() == pytest.approx(0.3, abs=0.05)


def test_integer_labels_are_matched_by_label():
    source = pd.DataFrame(np.random.default_rng(0).normal([0, 10, 100], 1, (300, 3)))
    bridge = bm.fit(source, source + 1, **QUICK)
    expected = bridge.transport(source, seed=0)[[2, 0, 1]]
    pd.testing.assert_frame_equal(bridge.transport(source[[2, 0, 1]], seed=0), expected)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_feature_is_rejected():
    genes = pd.DataFrame(index=[*(f"g{i}" for i in range(1999)), "g1500"])
    cells = anndata.AnnData(np.ones((5, 2000)), var=genes)
    with pytest.raises(bm.InputError, match="g1500"):
        bm.fit(cells, cells)
