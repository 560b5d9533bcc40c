"""A Parquet file's other columns keep their values and types through a transport's output."""

import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from table_files import SAMPLE_VALUES

import bridgematch as bm
from bridgematch.data.layout import Layout
from bridgematch.data.table_output import write_samples
from bridgematch.io.tables.files import read_samples

pytestmark = pytest.mark.filterwarnings("error::bridgematch.RowWarning")
LAYOUT = Layout((1,), ("x",))
LARGE_INTEGER = 2**53 + 1  # A float64 cannot hold it.
DAY = datetime.date(2026, 3, 4)
TABLE = pa.table(
    {
        "x": [0.5, 1.5, 2.25],
        "sample_id": [LARGE_INTEGER, None, 7],
        "small": pa.array([1, None, 3], pa.uint8()),
        "price": pa.array([Decimal("1.50"), None, Decimal("2.25")], pa.decimal128(10, 2)),
        "ok": [True, None, False],
        "ratio": pa.array([0.5, None, 1], pa.float32()),
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "day": [DAY, None, DAY],
        "at": pa.array([1, None, 3], pa.timestamp("ms", "Europe/Paris")),
        "parts": [[LARGE_INTEGER, None], None, []],
    }
)


def convert_table(directory, suffix):
    parquet.write_table(TABLE, directory / "input.parquet")
    path = directory / f"output{suffix}"
    write_samples(path, read_samples(directory / "input.parquet"), LAYOUT)
    return path


def test_parquet_output_has_the_input_values_and_types(tmp_path):
    path = convert_table(tmp_path, ".parquet")
    result = parquet.read_table(path)
    assert result.to_pydict() == TABLE.to_pydict()
    assert result.drop("kind").schema.types == TABLE.drop("kind").schema.types
    assert pd.read_parquet(path).sample_id[0] == LARGE_INTEGER


def test_h5ad_output_keeps_a_large_nullable_integer(tmp_path):
    assert read_samples(convert_table(tmp_path, ".h5ad")).obs.sample_id.iloc[0] == LARGE_INTEGER


def test_csv_output_keeps_integers_and_decimals(tmp_path):
    assert f"0.5,{LARGE_INTEGER},1,1.50,True" in convert_table(tmp_path, ".csv").read_text()


def test_stored_index_and_decimal_features_are_kept(tmp_path):
    pd.DataFrame({"x": [Decimal("0.10"), Decimal("2.50")]}, [17, 4]).to_parquet(
        tmp_path / "table.parquet"
    )
    frame = read_samples(tmp_path / "table.parquet")
    assert Layout.infer([("table", frame)]).read_features(frame).tolist() == [[0.1], [2.5]]
    write_samples(tmp_path / "table.csv", frame, LAYOUT)
    assert (tmp_path / "table.csv").read_text() == ",x\n17,0.10\n4,2.50\n"


def test_summary_row_is_dropped_with_a_warning(tmp_path):
    frame = pd.DataFrame(SAMPLE_VALUES, columns=["x", "y"]).rename(index="s{}".format)
    pd.concat([frame, frame.agg(["sum"])]).to_parquet(tmp_path / "table.parquet")
    with pytest.warns(bm.RowWarning, match=r"row 61 \('sum'\)"):
        pd.testing.assert_frame_equal(read_samples(tmp_path / "table.parquet"), frame)
