"""A condition column constrains the transport of a table."""

import numpy as np
import pandas as pd
import pytest
import torch

import bridgematch as bm

SETTINGS = {
    "light_sbb": {"components": 2, "steps": 100, "backward": False},
    "otcfm": {"steps": 200, "blocks": 4, "block": 200, "width": 32, "batch_size": 256},
}


def sample_classes(seed, mean_of_a):
    """Return two classes with opposite means, so that the pooled distribution is symmetric."""
    rng = np.random.default_rng(seed)
    label = rng.choice(["a", "b"], 1500)
    x = np.where(label == "a", mean_of_a, -mean_of_a) + rng.normal(0, 0.5, 1500)
    return pd.DataFrame({"x": x, "y": rng.normal(size=1500), "kind": label})


SOURCE, TARGET = sample_classes(0, -3), sample_classes(1, 3)


def compute_class_accuracy(bridge):
    output = bridge.transport(SOURCE, seed=0)
    return ((output.x > 0) == (output.kind == "a")).mean()


@pytest.fixture(scope="module", params=SETTINGS)
def conditional_bridge(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    bm.fit(SOURCE, TARGET, request.param, condition="kind", **SETTINGS[request.param]).save(path)
    return bm.load(path)


@pytest.mark.parametrize("method", SETTINGS)
def test_unconditional_fit_warns_that_classes_miss_their_target(method):
    with pytest.warns(bm.FitWarning, match="'kind' is copied"):
        bridge = bm.fit(SOURCE, TARGET, method, **SETTINGS[method])
    assert compute_class_accuracy(bridge) < 0.1


def test_each_class_reaches_its_own_target(conditional_bridge):
    assert compute_class_accuracy(conditional_bridge) > 0.99


def test_array_input_takes_the_condition_as_an_argument(conditional_bridge):
    assert conditional_bridge.transport(np.array([[-3.0, 0]]), condition="a")[0, 0] > 1


@pytest.mark.parametrize(
    ("data", "message"),
    [(SOURCE.assign(kind="c"), "Unknown class 'c'"), (SOURCE[["x", "y"]], "conditional")],
)
def test_unknown_or_missing_class_is_rejected(conditional_bridge, data, message):
    with pytest.raises(bm.InputError, match=message):
        conditional_bridge.transport(data)


def test_class_that_the_target_lacks_is_rejected():
    with pytest.raises(bm.InputError, match=r"'b' has no \w+ in the target"):
        bm.fit(SOURCE, TARGET[TARGET.kind == "a"], condition="kind")


@pytest.mark.usefixtures("brief_reports")
def test_commands_apply_a_numeric_class_column(cli):
    for name, frame in ("source", SOURCE), ("target", TARGET):
        frame.replace({"a": 1, "b": 2}).to_csv(f"{name}.csv", index=False)
    data = ["data=files", "data.source=source.csv", "data.target=target.csv", "data.condition=kind"]
    method = ["method.steps=60", "method.components=1", "method.backward=false"]
    report = cli("train", *data, *method, "output=run").out
    assert "Features (2): x, y" in report
    assert "Classes (2): 1, 2" in report
    cli("transport", "model=run", "input=source.csv", "output=out.csv", "seed=0")
    means = pd.read_csv("out.csv").groupby("kind").x.mean()
    assert means.tolist() == pytest.approx([3, -3], abs=0.2)
    report = cli("evaluate", "model=run", "source=source.csv", "target=target.csv").out
    assert "750 held-out" in report


def test_output_follows_a_continuous_condition(tmp_path):
    rng = np.random.default_rng(0)
    (dose_0, dose_1), noise = rng.uniform(0, 6, (2, 5000)), rng.normal(0, 0.1, (2, 5000))
    source, target = dose_0 + noise[0], 2 * np.cos(dose_1) + noise[1]
    bm.fit(source, target, condition=(dose_0, dose_1), steps=60).save(tmp_path / "model")
    output = bm.load(tmp_path / "model").transport(torch.tensor(source), condition=dose_0, seed=0)
    assert (output.numpy() - 2 * np.cos(dose_0)).std() == pytest.approx(0.1, abs=0.02)
