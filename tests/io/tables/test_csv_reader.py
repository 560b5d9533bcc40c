"""Each dialect of a text table gives the same numbers, or an error that names the cause."""

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_files import (
    HEADER_LINE,
    SAMPLE_LINES,
    SAMPLE_VALUES,
    format_statistic,
    read_lines,
    read_text,
)

import bridgematch as bm
from bridgematch.data.layout import Layout
from bridgematch.io.tables.files import read_samples
from bridgematch.io.tables.options import ReadOptions

CSV_TEXT = "id,x,y,kind\n007,1.5,-2,a\n008,0.25,30,NA\n010,1e-3,4.125,\n"
EXPECTED_VALUES = [[1.5, -2], [0.25, 30], [0.001, 4.125]]
LAYOUT = Layout((2,), ("x", "y"))


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT.replace(",", ";"),
        CSV_TEXT.replace(",", "\t"),
        CSV_TEXT.replace(",", "|"),
        CSV_TEXT.replace(",", ";").replace(".", ","),
        CSV_TEXT.replace("1.5", '"1,5"').replace("0.25", '"0,25"').replace("4.125", '"4,125"'),
        "\ufeff" + CSV_TEXT,
        CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", "\r"),
        "\n" + CSV_TEXT.replace("\n", "\n\n") + ",,,\n",
        "Export of 3 rows\n\n" + CSV_TEXT,
        '"Results, 2024",,,\n,,,\n' + CSV_TEXT,
        CSV_TEXT.replace("x,y", " X , Y"),
        CSV_TEXT.replace(",", ", "),
        CSV_TEXT.replace("\n", ",\n"),
        CSV_TEXT.removeprefix("id,"),
        CSV_TEXT.replace("\n", ",\n").replace("kind,", "kind"),
        "# made by a simulator, v2, today, here\n" + CSV_TEXT,
        CSV_TEXT.replace("4.125,", "4.125,average"),
    ],
)
def test_dialects_give_equal_values(tmp_path, text):
    result = read_text(tmp_path, text)
    assert result.features.tolist() == EXPECTED_VALUES
    assert LAYOUT.read_features(result.frame).tolist() == EXPECTED_VALUES
    assert result.frame.iloc[:, 0].tolist() == ["007", "008", "010"]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n0.25,30\n1e-3,4.125",
        "0,1\n1.5,-2\n0.25,30\n1e-3,4.125",
        ",0,1\n0,1.5,-2\n1,0.25,30\n2,1e-3,4.125",
        "# x y\n 1.5   -2\n0.25 30\n1e-3 4.125\n",
    ],
)
def test_default_output_of_numpy_and_pandas_is_read(tmp_path, text):
    assert read_text(tmp_path, text).features.tolist() == EXPECTED_VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV_TEXT.replace("30", "oops"), "row 2, column 'y' is 'oops'"),
        (CSV_TEXT.replace("30", ""), "row 2, column 'y' is missing"),
        (CSV_TEXT.replace("30", "n/a"), "row 2, column 'y' is 'n/a'"),
        ("x,y\n" + "1.5,2.5\n" * 500 + "1.5,?\n", "row 501, column 'y' is '.'"),
        ("x,y\n" + "1.5,2.5\n" * 500 + "1,5,2.5\n", "line 502 has 3 fields"),
        ("x,y\n1.5,5%\n2.5,7%\n", "'y' looks like numbers with a unit"),
        ("x,y\n1.5,2\n1,5,2\n3.5,1\n", "line 3 has 3 fields"),
        ("x\ty\n1,234\t2\n5,678\t3\n", "decimals or thousands"),
        ("x\n1,5\n2,25\n", "one column with decimal commas"),
        ("2019,2020\n0.5,0.1\n0.7,0.2\n", "header or data"),
        ("x,x\n1.5,2\n2.5,3\n", "distinct columns"),
        ("x,y\n", "no rows"),
        ("gene,1,2\na,5,7\nb,3,9\n", "header or data"),
        ("name,0.5,1.0\na,5.1,3.2\nb,3.3,0.9\n", "header or data"),
        ("x\nNA\n1.5\n2.5\n", "row 1, column 'x' is 'NA'"),
        ('x\n0.5\n""\n1.5\n', "row 2, column 'x' is missing"),
        ("nan,nan\n1.5,2\n2.5,1\n", "row 1"),
        ("x,y\n1.5,ND\n2.5,ND\n3.5,0.2\n", "row 1, column 'y' is 'ND'"),
    ],
    ids=lambda text: text[-30:],
)
def test_invalid_or_ambiguous_file_raises_with_the_cause(tmp_path, text, message):
    with pytest.raises(bm.InputError, match=message):
        read_text(tmp_path, text)


def test_decimal_option_resolves_an_ambiguous_mark(tmp_path):
    result = read_text(tmp_path, "x\ty\n1,234\t2\n", decimal="comma")
    assert result.features.tolist() == [[1.234, 2]]


@pytest.mark.parametrize(("header", "row_count"), [(True, 2), (False, 3)])
def test_header_option_resolves_a_numeric_first_row(tmp_path, header, row_count):
    result = read_text(tmp_path, "2019,2020\n0.5,0.1\n0.7,0.2\n", header=header)
    assert len(result.features) == row_count


def test_utf16_is_rejected(tmp_path):
    with pytest.raises(bm.InputError, match="not UTF-8"):
        read_text(tmp_path, CSV_TEXT, "utf-16")


@settings(max_examples=60)
@given(
    values=st.lists(st.tuples(*[st.floats(-1e12, 1e12)] * 2), min_size=1, max_size=6),
    note=st.text("ab ,;\"'=é\n", min_size=1, max_size=6).map("w{}w".format),
    dialect=st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ".")]),
)
def test_pandas_output_is_read_exactly(tmp_path_factory, values, note, dialect):
    separator, mark = dialect
    frame = pd.DataFrame(values, columns=["x", "y"]).assign(note=note)
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_text(frame.to_csv(sep=separator, decimal=mark, index=False), encoding="utf-8")
    options = ReadOptions(decimal={".": "point", ",": "comma"}[mark], keep_summaries=True)
    result = read_samples(path, options)
    np.testing.assert_array_equal(LAYOUT.read_features(result), values)
    assert set(result.note) == {note}


@pytest.mark.parametrize(
    ("lines", "expected_warning"),
    [
        (["Plate reader,2026-03-04,run A", "", HEADER_LINE, *SAMPLE_LINES], "line 1 ('Plate"),
        (["Plate reader,2026-03-04,", HEADER_LINE, *SAMPLE_LINES], "line 1 ('Plate reader"),
        (["Operator,Kim,", "Range,20,37", "", HEADER_LINE, *SAMPLE_LINES], "line 2 ('Range"),
        ([",size,size", HEADER_LINE, *SAMPLE_LINES], "line 1 (',size"),
        ([HEADER_LINE, ",cm,kg", *SAMPLE_LINES], "line 2 ('cm,kg')"),
        ([HEADER_LINE, *SAMPLE_LINES, "", "* measured twice,,"], "line 63 ('* measured"),
        ([HEADER_LINE, *SAMPLE_LINES, "Source: lab 2, room 14, May, 2026"], "line 62 ('Source"),
        (
            [HEADER_LINE, *SAMPLE_LINES, "Statistics,,", format_statistic("平均"), "n = 60"],
            "line 62 ('Statistics",
        ),
        (
            [HEADER_LINE, *SAMPLE_LINES[:30], "# a pause", *SAMPLE_LINES[30:]],
            "line 32 ('# a pause')",
        ),
        (
            [HEADER_LINE, *SAMPLE_LINES[:30], "", HEADER_LINE, *SAMPLE_LINES[30:]],
            "line 33 ('sample,x,y'): a repeated header",
        ),
    ],
)
def test_lines_outside_the_table_are_dropped_with_a_warning(tmp_path, lines, expected_warning):
    result = read_lines(tmp_path, lines)
    np.testing.assert_array_equal(result.features, SAMPLE_VALUES)
    assert list(result.frame) == ["sample", "x", "y"]
    assert expected_warning in result.warning_text


@pytest.mark.parametrize(
    ("last_line", "message"), [("s60,,", "row 61, .* missing"), ("x,n/a,", "'n/a'")]
)
def test_last_sample_without_values_is_not_dropped_as_a_note(tmp_path, last_line, message):
    with pytest.raises(bm.InputError, match=message):
        read_lines(tmp_path, [HEADER_LINE, *SAMPLE_LINES, last_line])


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize(
    "notes",
    [
        {220: '"', 280: '"'},
        {0: '"', 1: '"', 2: '"'},
        {5: '"'},
        {299: '"'},
        {3: '"large', 250: 'a 5"'},
        {7: '"big" one', 9: '5" by 7"'},
    ],
)
def test_unbalanced_quote_loses_no_row(tmp_path, separator, notes):
    cells = [notes.get(i, "ok") for i in range(300)]
    lines = [separator.join([f"{i}.5", "2.25", cell]) for i, cell in enumerate(cells)]
    result = read_lines(tmp_path, [separator.join(["x", "y", "note"]), *lines])
    assert result.features[:, 0].tolist() == [i + 0.5 for i in range(300)]
    assert result.frame.note.tolist() == cells
    assert not result.warning_text


def test_quoted_cells_are_read_next_to_literal_quotes(tmp_path):
    lines = ["x,note,y", '1.5,",2', '2.5,"a, ""b""",3', '3.5,"two', 'lines",4', '4.5,",5']
    assert read_lines(tmp_path, lines).frame.note.tolist() == ['"', 'a, "b"', "two\nlines", '"']


def test_table_of_7000_columns_is_read(tmp_path):
    expected = np.random.default_rng(0).normal(size=(5, 7000))
    pd.DataFrame(expected).add_prefix("g").to_csv(tmp_path / "table.csv", index=False)
    np.testing.assert_array_equal(read_samples(tmp_path / "table.csv"), expected)


def test_long_cell_is_read_without_changing_the_global_csv_limit(tmp_path):
    limit = csv.field_size_limit()
    result = read_text(tmp_path, f"x,sequence\n1.5,{'A' * (limit + 1)}\n2.5,C\n")
    assert result.frame.sequence.str.len().tolist() == [limit + 1, 1]
    assert csv.field_size_limit() == limit
