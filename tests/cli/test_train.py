"""`train`, `transport` and `evaluate`, from files to files."""

import io
import json
import shutil
from contextlib import chdir, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import compute_relative_energy_distance
from run_helpers import SMALL_RUN, TINY_RUN

import bridgematch as bm
from bridgematch.cli.main import main
from bridgematch.runs.outputs import lock_directory

FILE_RUN = ["data=files", "data.source=a.csv", "data.target=b.npy", "method.steps=60"]
RUN = Path("runs/a,b=[é] ${x}")  # Hydra's grammar uses each of these special characters.
FEATURES = ["u", "$v^"]


def read_table(path):
    return pd.read_csv(path, dtype={"id": str})


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    """A directory with two data files, a run on them, and the output that the run printed."""
    with chdir(directory := tmp_path_factory.mktemp("trained")):
        source = pd.DataFrame(bm.sample_toy("normal", 800), columns=FEATURES)
        source.insert(0, "id", [f"{i:04}" for i in range(800)])
        source.to_csv("a.csv", index=False)
        np.save("b.npy", bm.sample_toy("moons", 700))
        with redirect_stdout(io.StringIO()) as output:
            main(["train", *FILE_RUN, f"output={RUN}"])
        Path("output.txt").write_text(output.getvalue())
    return directory


@pytest.fixture
def trained(cli, trained_directory):
    shutil.copytree(trained_directory, ".", dirs_exist_ok=True)


def test_train_prints_the_features_and_the_held_out_count(trained):
    output = Path("output.txt").read_text()
    assert "Features (2): u, $v^" in output and "70 held-out" in output


def test_train_writes_a_figure_and_a_log(trained):
    assert (RUN / "bridge.png").read_bytes().startswith(b"\x89PNG")
    assert pd.read_csv(RUN / "metrics.csv").step.tolist() == [50, 60]


def test_train_equals_fit(cli, trained):
    cli("train", *FILE_RUN, "data.holdout=0", "output=run", "seed=3")
    source = read_table("a.csv")
    expected = bm.fit(source, np.load("b.npy"), steps=60, seed=3).transport(source, seed=0)
    pd.testing.assert_frame_equal(bm.load("run").transport(source, seed=0), expected)


def test_transport_command_equals_the_method(cli, trained):
    cli("transport", f"model={RUN}", "input=a.csv", "output=y.csv", "seed=0")
    output = read_table("y.csv")
    pd.testing.assert_frame_equal(output, bm.load(RUN).transport(read_table("a.csv"), seed=0))
    assert compute_relative_energy_distance(output[FEATURES], np.load("b.npy")) < 0.005


def test_transport_sweep_numbers_its_output_files(cli, trained):
    cli("transport", "-m", f"model={RUN}", "input=a.csv", "output=a,b.csv", "seed=3,4")
    for index, seed in enumerate([3, 4]):
        expected = bm.load(RUN).transport(read_table("a.csv"), seed=seed)
        pd.testing.assert_frame_equal(read_table(f"a,b_{index}.csv"), expected)


def test_transport_does_not_overwrite_its_input(cli, trained):
    outcome = cli("transport", f"model={RUN}", "input=a.csv", "output=a.csv", status=1)
    assert "already exists" in outcome.err


def test_evaluate_reproduces_the_metrics_of_the_run(cli, trained):
    cli("evaluate", f"model={RUN}/model.safetensors", "output=metrics.json")
    metrics, expected = (json.loads((path / "metrics.json").read_text()) for path in (Path(), RUN))
    assert metrics.items() <= expected.items() and 0 < metrics["w2"] < 2 * metrics["w2_floor"]


def test_evaluate_uses_half_of_each_given_file(cli, trained):
    assert "350 held-out" in cli("evaluate", f"model={RUN}", "source=a.csv", "target=b.npy").out


def test_evaluate_rejects_changed_data(cli, trained):
    np.save("b.npy", np.load(path := Path("b.npy")) + 1)
    config = RUN / "config.yaml"
    original_path = next(word for word in config.read_text().split() if word.endswith("/b.npy"))
    config.write_text(config.read_text().replace(original_path, str(path.absolute())))
    assert "has changed" in cli("evaluate", f"model={RUN}", status=1).err


@pytest.mark.parametrize(
    "overrides, message",
    [([], "overwrite=true"), (["overwrite=true", "method.eps=-1"], "eps must")],
)
def test_rejected_run_keeps_the_existing_model(cli, trained, overrides, message):
    expected = (RUN / "model.safetensors").read_bytes()
    assert message in cli("train", *FILE_RUN, f"output={RUN}", *overrides, status=1).err
    assert (RUN / "model.safetensors").read_bytes() == expected


def test_train_does_not_replace_a_user_config_file(cli):
    Path("config.yaml").write_text("user's")
    assert "config.yaml already exists" in cli("train", *TINY_RUN, "output=.", status=1).err


def test_locked_directory_is_rejected(cli):
    with lock_directory(Path("run")):
        assert "another run" in cli("train", *TINY_RUN, "output=run", status=1).err


@pytest.mark.parametrize("dim", [1, 5])
def test_figure_is_drawn_in_any_dimension(cli, dim):
    cli("train", "data=gaussians", f"data.dim={dim}", *SMALL_RUN, "method.beta=inf")
    (figure,) = Path("runs").glob("*/bridge.png")
    assert figure.stat().st_size > 20_000


def test_diverged_run_saves_no_model(cli):
    outcome = cli("train", *SMALL_RUN, "method=icfm", "method.lr=1e9", "output=run", status=1)
    assert "diverged" in outcome.err
    assert not Path("run/model.safetensors").exists()


@pytest.mark.parametrize("name", ["[x]", "file:z", r"o\${x}", "it's"])
def test_output_name_is_used_literally(cli, brief_reports, name):
    cli("train", *TINY_RUN, f"output={name}")
    assert [path.name for path in Path().iterdir()] == [name]
    assert Path(name, "metrics.csv").exists()


def test_progress_false_hides_the_progress_bar(cli, brief_reports):
    assert "step/s" in cli("train", *TINY_RUN).err
    assert "step/s" not in cli("train", *TINY_RUN, "progress=false").err
