"""`data=series` in `train`, and a time-series model in `transport` and `evaluate`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bridgematch as bm

TRAIN = (
    *("train", "data=series", "data.file=prices.csv", "method=series", "method.window=16"),
    *("method.steps=40", "method.width=8", "method.batch_size=64", "progress=false"),
)

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")


@pytest.fixture(autouse=True)
def write_prices(cli, monkeypatch):
    monkeypatch.setattr("bridgematch.evaluation.metrics.series.MIN_GENERATED_VALUE_COUNT", 2**12)
    steps = np.random.default_rng(0).normal(0, 0.01, (400, 2))
    dates = pd.bdate_range("2020-01-01", periods=400, name="date")
    pd.DataFrame(100 * np.exp(steps.cumsum(0)), dates, ["a", "b"]).to_csv("prices.csv")


def test_run_is_reported_evaluated_and_continued(cli):
    output = cli(*TRAIN, "output=run").out
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert "abs_autocorrelation_1" in output and Path("run/series.png").exists()

    cli("evaluate", "model=run", "output=metrics.json")
    evaluated = json.loads(Path("metrics.json").read_text())
    assert evaluated == {key: metrics[key] for key in evaluated} and "leverage_real" in evaluated

    cli("transport", "model=run", "input=prices.csv", "output=out.csv", "samples=3", "length=5")
    paths, last = pd.read_csv("out.csv"), pd.read_csv("prices.csv").iloc[-1]
    assert list(paths.columns) == ["path", "step", "a", "b"] and len(paths) == 15
    np.testing.assert_allclose(paths["a"], last["a"], rtol=0.2)
    rejected = cli(
        "transport", "model=run", "input=noise", "output=x.npy", "reverse=true", status=1
    )
    assert "reverse does not apply" in rejected.err


def test_series_is_the_default_method_and_a_stopped_run_resumes_exactly(cli):
    arguments = "train", "data=series", "data.file=prices.csv", "method.steps=6", "progress=false"
    cli(*arguments, "output=whole", "steps_per_execution=1")
    time_limit = "trainer.max_time=00:00:00:00"
    cli(*arguments, "output=stopped", "steps_per_execution=1", time_limit, status=124)
    assert not Path("stopped/model.safetensors").exists()
    cli("train", "resume=stopped")
    whole, resumed = (bm.load(name).generate(2, length=4, seed=0) for name in ("whole", "stopped"))
    pd.testing.assert_frame_equal(resumed, whole)
