"""Class columns: several at once, and numbers that files spell in different ways."""

import numpy as np
import pandas as pd
import pytest

import bridgematch as bm

pytestmark = pytest.mark.usefixtures("brief_reports")
QUICK = {"steps": 60, "components": 1, "backward": False}
QUICK_ARGUMENTS = [f"method.{key}={value}" for key, value in QUICK.items()]
NOISE = np.random.default_rng(0).normal(size=(600, 2))
SHIFTS = {("f", 0.5): 4, ("f", 2.0): -4, ("m", 0.5): -8, ("m", 2.0): 8}
SOURCE = pd.DataFrame([*SHIFTS] * 150, columns=["sex", "dose"]).assign(x=NOISE[:, 0])
TARGET = SOURCE.assign(x=NOISE[:, 1] + [*SHIFTS.values()] * 150)


def test_classes_combine_two_columns(tmp_path):
    bm.fit(SOURCE, TARGET, condition=["sex", "dose"], **QUICK).save(tmp_path / "m.safetensors")
    bridge = bm.load(tmp_path / "m.safetensors")
    output = bridge.transport(SOURCE, seed=0)
    assert output.groupby(["sex", "dose"]).x.mean().to_dict() == pytest.approx(SHIFTS, abs=0.4)
    one_class = bridge.transport(SOURCE[["x"]], condition=["m", 2], seed=0)
    assert one_class.x.mean() == pytest.approx(8, abs=0.4)
    with pytest.raises(bm.InputError, match="a column 'sex' and 'dose'"):
        bridge.transport(SOURCE[["x", "sex"]])


@pytest.mark.parametrize("condition, requested", [("[sex,dose]", "[f,0.5]"), ("dose", "0.5")])
def test_conditions_in_a_file_with_decimal_commas(cli, condition, requested):
    rows = SOURCE.sex == "f" if condition == "dose" else slice(None)
    for name, frame in (("a.csv", SOURCE), ("b.csv", TARGET)):
        frame[rows].to_csv(name, sep=";", decimal=",", float_format="%.2f", index=False)
    arguments = [
        "data=files",
        "data.source=a.csv",
        "data.target=b.csv",
        f"data.condition={condition}",
    ]
    assert "Features (1): x" in cli("train", *arguments, *QUICK_ARGUMENTS, "output=run").out
    cli("transport", "model=run", "input=a.csv", "output=by_column.csv", "seed=0")
    means = pd.read_csv("by_column.csv").groupby(["sex", "dose"]).x.mean()
    assert means["f"].to_dict() == pytest.approx({"0,50": 4, "2,00": -4}, abs=0.4)
    cli(
        "transport",
        "model=run",
        "input=a.csv",
        "output=one.csv",
        f"condition={requested}",
        "seed=0",
    )
    assert pd.read_csv("one.csv").x.mean() == pytest.approx(4, abs=0.4)
    assert "held-out" in cli("evaluate", "model=run").out
    assert "held-out" in cli("evaluate", "model=run", "source=a.csv", "target=b.csv").out


@pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
@pytest.mark.parametrize("one_model", [False, True])
@pytest.mark.parametrize("condition", ["cluster", ["cluster", "site"]])
def test_labels_with_equal_numeric_value_stay_distinct(condition, one_model):
    rng, cluster = np.random.default_rng(0), np.repeat(["3,1", "3,10"], 200)
    source, target = (
        pd.DataFrame(
            {"x": rng.normal(shift * (cluster == "3,10")), "cluster": cluster, "site": "a"}
        )
        for shift in (0, 5)
    )
    bridge = bm.fit(source, target, "light_sb", condition=condition, one_model=one_model, steps=60)
    for name, mean in ("3,1", 0), ("3,10", 5):
        output = bridge.transport(source[source.cluster == name], seed=0)
        assert output.x.mean() == pytest.approx(mean, abs=0.3)
