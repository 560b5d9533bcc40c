"""Text in a result table is interpreted neither as a formula nor as Markdown."""

import csv
from pathlib import Path

import pandas as pd
import pytest

from bridgematch.runs.result_tables import format_markdown_table, write_results
from bridgematch.runs.sweep import SweepResults


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def test_csv_escapes_formulas_but_not_numbers(tmp_path):
    results = pd.DataFrame({"=name": ["=1+1", "@a", "007", None], "value": [-1.5, "-x", 2, None]})
    expected = [["'=name", "value"], ["'=1+1", "-1.5"], ["'@a", "'-x"], ["007", "2"], ["", ""]]
    assert read_csv_rows(write_results(tmp_path, results)) == expected


@pytest.mark.parametrize(
    "text, expected",
    [
        ("a|b\nc", r"a\|b c"),
        ("<img src=x>", r"\<img src=x\>"),
        ("![a](b) *c*", r"!\[a\](b) \*c\*"),
        ("_a_ light_sb", r"\_a\_ light_sb"),
    ],
)
def test_markdown_escapes_its_syntax(text, expected):
    assert format_markdown_table([text], [[text]]) == f"| {expected} |\n| --- |\n| {expected} |\n"


def test_sweep_tables_keep_override_text(tmp_path):
    sweep = SweepResults(tmp_path, "0123")
    for index, label in enumerate(["=A1|b", "NA", None]):
        sweep.record_job(index, tmp_path / str(index), {"label": label}, {"w2": 0.5}, None)
    assert [row[1] for row in read_csv_rows(tmp_path / "results.csv")[1:]] == [
        "'=A1|b",
        "NA",
        "null",
    ]
    assert r"| =A1\|b | 1 | 0.5 |" in (tmp_path / "results.md").read_text()


def test_metric_with_the_name_of_an_override_keeps_its_column(tmp_path):
    SweepResults(tmp_path, "0123").record_job(0, Path(tmp_path), {"fid": True}, {"fid": 30.5}, None)
    (row,) = pd.read_csv(tmp_path / "results.csv").to_dict("records")
    assert (row["fid"], row["metrics.fid"]) == (True, 30.5)
