"""Table files for the tests of the readers, and functions that read them."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

import bridgematch as bm
from bridgematch.data.layout import Layout
from bridgematch.io.tables.files import read_samples
from bridgematch.io.tables.options import ReadOptions

UNROUNDED_VALUES = np.random.default_rng(0).normal([5, 30], [1, 4], (60, 2))
SAMPLE_VALUES = UNROUNDED_VALUES.round(3)
SAMPLE_LINES = [f"s{i},{x},{y}" for i, (x, y) in enumerate(SAMPLE_VALUES)]
HEADER_LINE = "sample,x,y"
STATISTICS = {
    "Summe": UNROUNDED_VALUES.sum(0),
    "平均": UNROUNDED_VALUES.mean(0),
    "écart type": UNROUNDED_VALUES.std(0, ddof=1),
    "SEM": UNROUNDED_VALUES.std(0, ddof=1) / 60**0.5,
    "Mediana": np.median(UNROUNDED_VALUES, 0),
    "Min": UNROUNDED_VALUES.min(0),
    "Max": UNROUNDED_VALUES.max(0),
    "n": [60, 60],
}


class ReadResult(NamedTuple):
    frame: pd.DataFrame
    layout: Layout
    features: np.ndarray
    warning_text: str


def format_statistic(name, digits=3, label=None):
    """Return the summary line for one of `STATISTICS`, labelled with its name by default."""
    cells = (f"{value:.{digits}f}" for value in STATISTICS[name])
    return ",".join([name if label is None else label, *cells])


def read_text(directory, text, encoding="utf-8", **options):
    """Write `text` to a CSV file, and read its features as a fit would."""
    (path := directory / "table.csv").write_bytes(text.encode(encoding))
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", bm.RowWarning)
        frame = read_samples(path, ReadOptions(**options))
    layout = Layout.infer([(path.name, frame)], options.get("features"))
    warning_text = " ".join(str(record.message) for record in records)
    return ReadResult(frame, layout, layout.read_features(frame).numpy(), warning_text)


def read_lines(directory, lines, **options):
    """Call `read_text` on a list of lines."""
    return read_text(directory, "\n".join(lines) + "\n", **options)


def read_columns(directory, columns, separator=",", **options):
    """Write `columns` with pandas, and return each feature's values by name. No row may drop."""
    text = pd.DataFrame(columns).to_csv(sep=separator, index=False)
    result = read_text(directory, text, **options)
    assert not result.warning_text
    return dict(zip(result.layout.columns, result.features.T.tolist(), strict=True))
