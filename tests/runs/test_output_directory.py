"""A command replaces only files that its run wrote, or that `overwrite=true` covers."""

import signal
import sys
from pathlib import Path

import pytest
from run_helpers import TINY_RUN, assert_same_run, interrupt_run

import bridgematch as bm
from bridgematch.runs.config_file import read_config
from bridgematch.runs.outputs import LOCK_NAME

pytestmark = pytest.mark.usefixtures("brief_reports")
TRAIN = [*TINY_RUN, "steps_per_execution=2", "output=run"]
STUDY = ["study", "experiment=shift", "experiment.iterations=1", "experiment.rows=50", "output=run"]


def write_user_files(*names):
    paths = [Path("run", name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user's")
    return paths


def read_files():
    paths = (path for path in Path("run").rglob("*") if path.name != LOCK_NAME)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_unrelated_files_survive_training_and_overwriting(cli):
    paths = write_user_files(
        "previous_model.safetensors",
        ".partial-x",
        ".partial-0123abcd.csv",
        "checkpoints/.partial-x",
        "checkpoints/leg0_copy.ckpt",
        "samples/step_by_step.png",
        "hparams.yaml",
    )
    cli("train", *TRAIN)
    cli("train", *TRAIN, "overwrite=true", "seed=1")
    assert [path.read_text() for path in paths] == ["user's"] * len(paths)
    assert bm.load("run").settings["seed"] == 1
    assert len(list(Path("run").glob("*.safetensors"))) == 2


@pytest.mark.parametrize(
    "name", ["bridge.png", "samples/step_000001.png", "validation/val_samples_000001.png"]
)
def test_user_file_with_an_output_name_stops_the_run(cli, name):
    (path,) = write_user_files(name)
    assert f"{path} already exists" in cli("train", *TRAIN, status=1).err
    assert path.read_text() == "user's"


def test_finished_run_with_a_renamed_model_is_untouched(cli):
    cli("train", *TRAIN)
    Path("run/model.safetensors").rename("run/best.safetensors")
    expected = read_files()
    assert "overwrite=true" in cli("train", *TRAIN, status=1).err
    assert "already finished" in cli("train", "resume=run").out
    assert read_files() == expected


def test_resume_does_not_replace_a_model_that_it_did_not_write(cli, monkeypatch):
    interrupt_run(cli, monkeypatch, TRAIN, signal.SIGTERM, lambda module: 1)
    (path,) = write_user_files("model.safetensors")
    assert "already exists" in cli("train", "resume=run", status=1).err
    assert path.read_text() == "user's"


def test_failed_run_is_repeated_without_its_lock_file(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bridgematch.runs.train.train_segments", lambda *_: sys.exit(9))
        cli("train", *TRAIN, status=9)
    Path("run", LOCK_NAME).unlink()  # as filelock does on Windows
    (partial,) = write_user_files("checkpoints/.partial-bridgematch-0123abcd.ckpt")
    assert "Fitted" in cli("train", *TRAIN).out
    assert not partial.exists()


@pytest.mark.parametrize("function_name", ["train_segments", "write_report"])
@pytest.mark.parametrize("resume", [True, False])
def test_killed_in_place_fine_tuning_completes(cli, monkeypatch, function_name, resume):
    cli("train", *TRAIN)
    cli("train", *TINY_RUN, "start_from=run", "output=expected")
    arguments = [*TRAIN, "start_from=run", "overwrite=true"]
    with monkeypatch.context() as patch:
        patch.setattr(f"bridgematch.runs.train.{function_name}", lambda *_: sys.exit(9))
        cli("train", *arguments, status=9)
    assert Path("run/previous_model.safetensors").exists()
    cli("train", *(["resume=run"] if resume else arguments))
    assert_same_run("expected", "run")
    assert not Path("run/previous_model.safetensors").exists()


def test_resume_deletes_the_checkpoint_of_a_run_killed_after_its_results(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bridgematch.runs.run_directory.finish_run", lambda *_: sys.exit(9))
        cli("train", *TRAIN, status=9)
    assert "already finished" in cli("train", "resume=run").out
    assert not Path("run/checkpoints").exists()


def test_repeated_sweep_keeps_the_earlier_record(cli):
    cli("train", "-m", *TRAIN)
    expected = read_files()
    assert "run/0/model.safetensors already" in cli("train", "-m", *TRAIN, "seed=1", status=1).err
    assert expected.items() <= read_files().items()


@pytest.mark.parametrize("name", ["shift.png", "config.yaml", "cases/plan.txt"])
def test_study_does_not_replace_a_user_file(cli, name):
    paths = write_user_files(name, "cases/notes.json")
    assert f"{paths[0]} already exists" in cli(*STUDY, status=1).err
    assert paths[0].read_text() == "user's"


def test_overwriting_study_keeps_unrelated_files(cli):
    paths = write_user_files("cases/notes.json", "cases/.partial-x", "results.md")
    cli(*STUDY, "overwrite=true")
    assert [path.read_text() for path in paths] == ["user's"] * len(paths)


def test_config_records_the_solver_steps_that_the_model_uses(cli):
    cli("train", *TRAIN)
    (chosen,) = read_config(Path("run"))["chosen"]
    assert chosen["solver_steps"] == bm.load("run").settings["solver_steps"]
