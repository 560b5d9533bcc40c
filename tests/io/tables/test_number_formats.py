"""Decimal marks, thousands separators and units are parsed exactly, or reported."""

import numpy as np
import pandas as pd
import pytest
from table_files import read_columns

import bridgematch as bm
from bridgematch.data.layout import Layout

rng = np.random.default_rng(0)
FRACTIONS = rng.normal(size=240).round(2)
AMOUNTS = np.r_[888, rng.uniform(1000, 3e6, 239)].round(2)
MARK_NAMES = {".": "point", ",": "comma"}


def format_amounts(thousands_separator, decimal_mark, digits=2):
    table = str.maketrans({",": thousands_separator, ".": decimal_mark})
    return [f"{amount:,.{digits}f}".translate(table) for amount in AMOUNTS]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\u00a0,", "\u202f,", "'.", "’."])
@pytest.mark.parametrize("digits", [0, 2])
def test_thousands_separator_is_inferred_for_each_column(tmp_path, separator, marks, digits):
    columns = {"x": FRACTIONS, "v": format_amounts(*marks, digits)}
    expected = {"x": FRACTIONS.tolist(), "v": AMOUNTS.round(digits).tolist()}
    assert read_columns(tmp_path, columns, separator) == expected


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(("mark", "other_mark"), [".,", ",."])
class TestAmbiguousMark:
    AS_THOUSANDS = (38874, 1489, 888, 25317)

    @pytest.fixture
    def cells(self, mark, other_mark):
        return [f"38{mark}874", f"1{mark}489", "888", f"25{mark}317"]

    def test_raises_by_default(self, tmp_path, cells, separator):
        with pytest.raises(bm.InputError, match=r"column 'v'.* decimal=point or decimal=comma"):
            read_columns(tmp_path, {"v": cells, "w": [7, 3, 9, 4]}, separator)

    def test_decimal_option_resolves_it(self, tmp_path, cells, separator, mark, other_mark):
        as_decimals, as_thousands = (
            read_columns(tmp_path, {"v": cells, "w": 1}, separator, decimal=MARK_NAMES[option])["v"]
            for option in (mark, other_mark)
        )
        assert as_decimals[0] == 38.874
        assert tuple(as_thousands) == self.AS_THOUSANDS

    def test_another_column_resolves_it(self, tmp_path, cells, separator, other_mark):
        result = read_columns(tmp_path, {"v": cells, "w": f"0{other_mark}5"}, separator)
        assert tuple(result["v"]) == self.AS_THOUSANDS


def test_decimal_comma_in_the_last_row_is_parsed(tmp_path):
    result = read_columns(tmp_path, {"v": ["12"] * 239 + ["1,5"], "x": FRACTIONS}, ";")
    assert result["v"][-1] == 1.5


def test_leading_zero_in_the_last_row_makes_a_label_column(tmp_path):
    assert list(read_columns(tmp_path, {"code": ["12"] * 239 + ["007"], "x": FRACTIONS})) == ["x"]


def test_ambiguous_mark_in_the_last_row_raises(tmp_path):
    with pytest.raises(bm.InputError, match="'1,456' could separate decimals or thousands"):
        read_columns(tmp_path, {"v": [*FRACTIONS[1:], "1,456"], "x": FRACTIONS}, "\t")


@pytest.mark.parametrize(
    "template",
    ["{} EUR", "EUR {}", "${}", "{} €", "R$ {}", "{}%", "{}kg", "{} m/s2", "kr. {}", "{} °C"],
)
def test_column_with_a_unit_is_read_only_if_features_names_it(tmp_path, template):
    columns = {"x": FRACTIONS, "v": [template.format(cell) for cell in format_amounts(",", ".")]}
    with pytest.raises(bm.InputError, match=r"'v' looks like numbers with a unit.*features=\[x\]"):
        read_columns(tmp_path, columns)
    assert read_columns(tmp_path, columns, features=["x", "v"])["v"] == AMOUNTS.tolist()
    features = Layout((1,), ("v",)).read_features(pd.DataFrame(columns))
    assert features[:, 0].tolist() == AMOUNTS.tolist()


def test_second_unit_in_a_column_raises(tmp_path):
    with pytest.raises(bm.InputError, match="row 3, column 'v' is '800 g'"):
        read_columns(tmp_path, {"v": ["1.5 kg", "2.5 kg", "800 g"], "w": 1}, features=["v"])


def test_seventeen_digits_are_exact_unless_legacy_rounding_is_requested(tmp_path):
    cells = ["0.12573022109339330", "-0.0001321048632913019", "6.4042265044328211e-09"]
    assert read_columns(tmp_path, {"x": cells})["x"] == list(map(float, cells))
    from_pandas_3_0 = [0.1257302210933933, -0.0001321048632913, 6.40422650443282e-09]
    assert read_columns(tmp_path, {"x": cells}, exact=False)["x"] == from_pandas_3_0
