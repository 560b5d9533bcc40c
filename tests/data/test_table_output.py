"""Every output format reads back exactly, and text output cannot inject a formula."""

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import bridgematch as bm
from bridgematch.data.layout import Layout
from bridgematch.data.table_output import write_samples
from bridgematch.io.tables.files import SUFFIX_SEPARATORS, read_samples
from bridgematch.io.tables.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::bridgematch.RowWarning")
BINARY_SUFFIXES = [".npy", ".npz", ".parquet", ".h5ad"]
LAYOUT = Layout((2,), ("x", "y"))
FRAME = pd.DataFrame(
    {
        "id": ["007", "008", "010"],
        "x": [1.5, 0.25, 1e-3],
        "y": [-2, 30, 4.125],
        "kind": ["a", "NA", None],
    }
)


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter=SUFFIX_SEPARATORS[path.suffix]))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", *BINARY_SUFFIXES])
def test_features_of_a_data_frame_round_trip(tmp_path, suffix):
    write_samples(path := tmp_path / f"output{suffix}", FRAME, LAYOUT)
    np.testing.assert_array_equal(LAYOUT.read_features(read_samples(path)), FRAME[["x", "y"]])


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".h5ad"])
def test_label_columns_round_trip(tmp_path, suffix):
    write_samples(path := tmp_path / f"output{suffix}", FRAME, LAYOUT)
    labels = read_samples(path).obs if suffix == ".h5ad" else read_samples(path)
    assert labels["id"].tolist() == ["007", "008", "010"]
    assert labels["kind"].iloc[1] == "NA"


@pytest.mark.parametrize("suffix", [".csv", *BINARY_SUFFIXES])
@given(values=arrays(float, (4, 3), elements=st.floats(-1e9, 1e9)))
def test_array_round_trips_exactly(tmp_path_factory, suffix, values):
    path, layout = tmp_path_factory.mktemp("table") / f"a{suffix}", Layout((3,), ("x", "y", "z"))
    write_samples(path, values, layout)
    result = read_samples(path, ReadOptions(keep_summaries=True))
    np.testing.assert_array_equal(layout.read_features(result), values)


@pytest.mark.parametrize("suffix", BINARY_SUFFIXES)
def test_truncated_binary_file_is_reported_by_name(tmp_path, suffix):
    write_samples(path := tmp_path / f"a{suffix}", FRAME, LAYOUT)
    content = path.read_bytes()
    for fraction in np.linspace(0, 0.99, 25):
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(bm.InputError, match=f"a{suffix}: is (corrupt|empty)"):
            read_samples(path)


@given(
    values=arrays(
        st.sampled_from([np.float32, np.float64]),
        st.tuples(st.integers(1, 5), st.just(2)),
        elements={"allow_nan": False, "allow_infinity": False},
    ),
    note=st.text("ab ,;\t\"'=é\r\n", max_size=6).map("w{}".format),
    suffix=st.sampled_from([".csv", ".tsv"]),
)
def test_csv_module_reads_text_output_exactly(tmp_path_factory, values, note, suffix):
    frame = pd.DataFrame(values, columns=["x", 'a "b", c']).assign(note=note, empty=np.nan, n=7)
    frame = frame.set_axis([f"{note}{i}" for i in frame.index])
    write_samples(path := tmp_path_factory.mktemp("table") / f"a{suffix}", frame, Layout((2,)))
    header, *rows = read_csv_rows(path)
    assert header == ["", *frame.columns]
    assert [[row[0], *row[3:]] for row in rows] == [[label, note, "", "7"] for label in frame.index]
    result = np.array([row[1:3] for row in rows], float).astype(values.dtype)
    np.testing.assert_array_equal(result, values)


def test_formulas_are_escaped_but_negative_numbers_are_not(tmp_path):
    notes = ["=1+1", "+a", "-b", "@c", " =1", "-1.5", "-2,5", "a=b"]
    frame = pd.DataFrame({"x": -1.5, "=note": notes, "n": -3}, pd.Index(notes, name="@row"))
    write_samples(tmp_path / "table.csv", frame, Layout((1,), ("x",)))
    header, *rows = read_csv_rows(tmp_path / "table.csv")
    assert header == ["'@row", "x", "'=note", "n"]
    expected_cells = ["'=1+1", "'+a", "'-b", "'@c", "' =1", "-1.5", "-2,5", "a=b"]
    assert rows == [[cell, "-1.5", cell, "-3"] for cell in expected_cells]


@settings(max_examples=60)
@given(
    notes=st.lists(st.text("a1=+-@' \t,\"", min_size=1, max_size=5), min_size=1, max_size=4),
    suffix=st.sampled_from(list(SUFFIX_SEPARATORS)),
)
def test_escaped_text_round_trips(tmp_path_factory, notes, suffix):
    frame = pd.DataFrame({"x": [0.13, -0.13, 0.64, 0.1][: len(notes)], "=note": notes})
    path = tmp_path_factory.mktemp("table") / f"a{suffix}"
    write_samples(path, frame, Layout((1,), ("x",)))
    result = read_samples(path, ReadOptions(["x"], keep_summaries=True))
    assert result.to_dict("list") == frame.to_dict("list")
