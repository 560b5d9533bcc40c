"""Each option of `Bridge.transport` is a key of `transport` and of `evaluate`."""

import json
import math
import re
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import bridgematch as bm
from bridgematch.cli.main import main
from bridgematch.conf_files import compose_command

pytestmark = [
    pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning"),
    pytest.mark.usefixtures("brief_reports"),
]
INPUTS = np.random.default_rng(0).normal(size=(5, 2))
TARGET_STD = 2


def add_constant_drift(x_t, t, strength):
    return torch.full_like(x_t, strength)


def take_euler_step(drift, x, t, dt, noise):
    return x + dt * drift(x, t) + noise


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A flow from N(0, I) to N(0, 4 I) in two dimensions."""
    with chdir(directory := tmp_path_factory.mktemp("run")), pytest.MonkeyPatch.context() as patch:
        patch.setattr("bridgematch.runs.train.plot_run", lambda *_: {})
        np.save("y.npy", TARGET_STD * np.random.default_rng(1).normal(size=(6000, 2)))
        data = ["data=files", "data.source=noise", "data.target=y.npy"]
        main(["train", *data, "method=icfm", "method.steps=150", "method.width=32", "output=."])
    return directory


@pytest.fixture(scope="module")
def course_run(tmp_path_factory):
    """A bridge through N(10 t, 1) at t = 0, 1 and 2."""
    with chdir(directory := tmp_path_factory.mktemp("run")), pytest.MonkeyPatch.context() as patch:
        patch.setattr("bridgematch.runs.train.plot_run", lambda *_: {})
        for t in range(3):
            np.save(f"{t}.npy", np.random.default_rng(t).normal(10 * t, 1, (500, 1)))
        data = ["data=course", "data.files=[0.npy,1.npy,2.npy]", "data.times=[0,1,2]"]
        main(
            [
                "train",
                *data,
                "method=light_sb",
                "method.components=1",
                "method.steps=30",
                "output=.",
            ]
        )
    return directory


def evaluate_run(cli, directory, *overrides):
    cli("evaluate", f"model={directory}", "w2_rows=200", "output=metrics.json", *overrides)
    return json.loads(Path("metrics.json").read_text())


@pytest.mark.parametrize("command", ["transport", "evaluate"])
def test_each_documented_option_is_a_key(command):
    options = re.findall(r"^\s+(\w+) \(.*?\):", bm.Bridge.trajectory.__doc__, re.MULTILINE)
    assert "time_grid" in options and set(options) <= compose_command(command).keys()


@pytest.mark.parametrize(
    "overrides, options",
    [
        ("time_grid=uniform solver_steps=3", {"time_grid": "uniform", "solver_steps": 3}),
        ("time_grid=[0,0.9,1]", {"time_grid": [0, 0.9, 1]}),
        ("solver=dopri5 atol=0.1 rtol=0.1", {"solver": "dopri5", "atol": 0.1, "rtol": 0.1}),
        ("solver={_target_:MODULE.take_euler_step}", {"solver": "euler"}),
        (
            "guidance_fn={_target_:MODULE.add_constant_drift,strength:2}",
            {"guidance_fn": lambda x_t, t: add_constant_drift(x_t, t, 2)},
        ),
        ("observed=[3,0] mask=[true,false]", {"observed": [3, 0], "mask": [True, False]}),
        ("observed=x.npy mask=[0,1]", {"observed": INPUTS, "mask": [False, True]}),
    ],
)
def test_transport_key_equals_its_option(cli, monkeypatch, run, overrides, options):
    monkeypatch.setitem(sys.modules, "MODULE", sys.modules[__name__])
    np.save("x.npy", INPUTS)
    arguments = [f"model={run}", "input=noise", "samples=5", "output=y.npy", "seed=0"]
    cli("transport", *arguments, *overrides.split())
    expected = bm.load(run).generate(5, seed=0, **options)
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-6)


def test_transport_starts_at_any_time(cli, run):
    np.save("x.npy", INPUTS)
    cli("transport", f"model={run}", "input=x.npy", "output=y.npy", "start=0.5", "t=0.75")
    np.testing.assert_allclose(np.load("y.npy"), bm.load(run).transport(INPUTS, 0.75, start=0.5))


def test_transport_inpaints_each_image_in_batches(cli):
    images = torch.rand(20, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    pixels = (255 * images.permute(0, 2, 3, 1)).byte().numpy()
    for directory, count in (("train", 20), ("observed", 3)):
        Path(directory).mkdir()
        for index in range(count):
            Image.fromarray(pixels[index]).save(f"{directory}/{index}.png")
    Image.fromarray(np.tile(np.uint8([255] * 4 + [0] * 4), (8, 1))).save("mask.png")
    settings = {"steps": 2, "width": 8, "batch_size": 4, "codec": "none", "check": False}
    bm.fit("noise", "train", "icfm", **settings).save("model.safetensors")
    overrides = [
        "observed=observed",
        "mask=mask.png",
        "batch_size=2",
        "solver_steps=2",
    ]
    cli("transport", "model=model.safetensors", "input=noise", "output=out", *overrides)
    outputs = np.stack([Image.open(path) for path in sorted(Path("out").iterdir())])
    np.testing.assert_array_equal(outputs[:, :, :4], pixels[:3, :, :4])
    assert (outputs[:, :, 4:] != pixels[:3, :, 4:]).mean() > 0.9


def test_evaluate_applies_the_solver_options(cli, run):
    # One Euler step of a flow with independent pairs maps every sample to the target's mean.
    metrics = evaluate_run(cli, run, "solver=euler", "solver_steps=1")
    assert metrics["w2"] == pytest.approx(TARGET_STD * math.sqrt(2), rel=0.15)


@pytest.mark.parametrize("estimator", ["exact", "hutchinson"])
def test_bits_per_dim_matches_the_gaussian_entropy(cli, run, estimator):
    metrics = evaluate_run(cli, run, "bits_per_dim=true", f"estimator={estimator}")
    entropy = math.log2(2 * math.pi * math.e * TARGET_STD**2) / 2
    assert metrics["bits_per_dim"] == pytest.approx(entropy, abs=0.1)


def test_nfe_curve_improves_with_more_evaluations(cli, run):
    overrides = "nfe_curve=[1,8]", "solver=euler", "nfe_figure=curve.png"
    curve = pd.DataFrame(evaluate_run(cli, run, *overrides)["nfe_curve"])
    assert curve.nfe.tolist() == [1, 8] and curve.energy_distance[1] < curve.energy_distance[0] / 10
    assert Path("curve.png").exists()


@pytest.mark.parametrize(
    "overrides, start, end",
    [("reverse=true", 1, 0), ("start=0 t=2", 0, 2), ("t=1", 0, 1), ("reverse=true t=1", 2, 1)],
)
def test_evaluate_selects_the_direction_and_the_times(cli, course_run, overrides, start, end):
    metrics = evaluate_run(cli, course_run, *overrides.split())
    assert (metrics["start"], metrics["end"]) == (start, end) and metrics["w2"] < 1
    assert metrics["transport_cost"] == pytest.approx((10 * (end - start)) ** 2 / 2, rel=0.15)


def test_evaluate_applies_a_condition_to_files_without_its_column(cli):
    x = np.random.default_rng(0).normal(size=(400, 1))
    labels = np.repeat(["down", "up"], 200)
    y = x + np.where(labels == "up", 5, -5)[:, None]
    settings = {"components": 1, "steps": 30, "check": False}
    bm.fit(x, y, "light_sb", condition=(labels, labels), **settings).save("model.safetensors")
    np.save("x.npy", x), np.save("y.npy", x + 5)
    files = "source=x.npy", "target=y.npy", "overwrite=true"
    assert evaluate_run(cli, "model.safetensors", *files, "condition=up")["w2"] < 0.5
    assert evaluate_run(cli, "model.safetensors", *files, "condition=down")["w2"] > 9


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("t=0.5", "no samples to evaluate on"),
        ("estimator=exact", "bits_per_dim=true"),
        ("leave_out=all mean=true", "does not support mean"),
        ("condition=a", "source=FILE"),
        ("nfe_curve=true", "Use icfm"),
        ("guidance_fn={strength:1}", "_target_"),
    ],
)
def test_evaluate_rejects_an_inapplicable_key(cli, course_run, overrides, message):
    assert message in cli("evaluate", f"model={course_run}", *overrides.split(), status=1).err
