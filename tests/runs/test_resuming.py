"""An interrupted run that is resumed ends exactly as an uninterrupted one does."""

import signal
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import Python
from run_helpers import SMALL_RUN, TINY_RUN, TWO_ITERATIONS, assert_same_run, interrupt_run
from torch.utils.data import TensorDataset

import bridgematch as bm

pytestmark = pytest.mark.usefixtures("brief_reports")
SMALL_NETWORK = ["method.width=8"]
METHOD_OVERRIDES = {
    "light_sbb": ["method.components=4"],
    "light_sbb_m": ["method.components=4", "method.iterations=3"],
    "otcfm": [*SMALL_NETWORK, "method.blocks=2", "method.block=100", "method.refresh=40"],
    "neural_ot": SMALL_NETWORK,
    "reflow": [
        *(*SMALL_NETWORK, *TWO_ITERATIONS),
        *("method.calls=2", "method.distil_steps=5", "method.distilled_pairs=true"),
    ],
    "dsb": [*SMALL_NETWORK, *TWO_ITERATIONS],
    "dsbm_imf": [
        *(*SMALL_NETWORK, *TWO_ITERATIONS[:2]),
        *("method.resample=false", "perturbation=contamination", "method.anchor=ot"),
    ],
    "alpha_dsbm": [*SMALL_NETWORK, *TWO_ITERATIONS, "method.refresh=15"],
}
TINY_ITERATIVE_RUN = [*TINY_RUN[:3], *TINY_RUN[4:], *TWO_ITERATIONS[:2]]


class FileCreatingPickle:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("method", METHOD_OVERRIDES)
def test_run_resumes_exactly_after_signals(cli, monkeypatch, method):
    arguments = [f"method={method}", *SMALL_RUN, *METHOD_OVERRIDES[method]]
    if method != "otcfm":
        arguments += ["method.steps=24", "steps_per_execution=7"]
    cli("train", *arguments, "output=expected")
    outcome = interrupt_run(
        cli, monkeypatch, [*arguments, "output=run"], signal.SIGINT, lambda _: 10
    )
    assert "resume=run" in outcome.err
    interrupt_run(cli, monkeypatch, ["resume=run"], signal.SIGTERM, lambda m: m.total_steps - 8)
    assert not Path("run/model.safetensors").exists()
    cli("train", "resume=run")
    assert_same_run("expected", "run")


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning", "ignore:The dirpath")
@pytest.mark.parametrize("method, step, copy_count", [("dsbm_imf", 7, 4), ("alpha_dsbm", 4, 5)])
def test_checkpoint_of_streamed_images_omits_the_pairs(tmp_path, method, step, copy_count):
    """It holds the weights, Adam's moments, the average, and any weights that made the pairs."""
    images = torch.rand(2, 40, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    settings = {"steps": 3, "iterations": 2, "pairs": 1000, "solver_steps": 1, "batch_size": 4}
    settings |= {"width": 128, "buffer": 20, "guard": False}

    def fit_weights(name, **options):
        saver = ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=step, save_top_k=-1)
        datasets = map(TensorDataset, images)
        return bm.fit(*datasets, method, callbacks=saver, **settings, **options).state()[1]

    expected, path = fit_weights("expected"), tmp_path / "expected" / f"step={step}.ckpt"
    weight_bytes = sum(
        x.nbytes for x in expected.values()
    )  # Each direction's pairs are twice this.
    assert path.stat().st_size < (copy_count + 0.7) * weight_bytes
    torch.testing.assert_close(fit_weights("resumed", ckpt_path=path), expected, rtol=0, atol=0)


def test_ckpt_path_continues_from_a_model_checkpoint(cli):
    saver = (
        "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,every_n_train_steps:4,filename:a}"
    )
    cli("train", *TINY_RUN, f"callbacks.saver={saver}", "output=expected")
    cli("train", *TINY_RUN, "ckpt_path=expected/checkpoints/a.ckpt", "output=run")
    assert_same_run("expected", "run")


@pytest.mark.slow
def test_run_resumes_exactly_after_sigkill(cli):
    arguments = ["method=dsbm_imf", *TINY_ITERATIVE_RUN, "method.steps=30", "checkpoint_seconds=0"]
    arguments += ["steps_per_execution=4"]
    cli("train", *arguments, "output=expected")
    run = Python("-m", "bridgematch", "train", *arguments, "output=run")
    while run.process.is_alive() and not Path("run/checkpoints/leg0.ckpt").exists():
        time.sleep(0.01)
    time.sleep(0.2)
    run.process.kill()
    run.wait()
    cli("train", "resume=run")
    assert_same_run("expected", "run")


def test_run_that_failed_after_its_last_step_resumes(cli, monkeypatch):
    arguments = ["method=reflow", *TINY_ITERATIVE_RUN]
    cli("train", *arguments, "output=expected")
    with monkeypatch.context() as patch:
        patch.setattr(bm.Bridge, "save", lambda *_: sys.exit(9))
        cli("train", *arguments, "output=run", status=9)
    cli("train", "resume=run")
    assert_same_run("expected", "run")


@pytest.fixture
def stopped_run(cli, monkeypatch):
    """Stop a run on t.csv in the directory "run", and return its arguments."""
    table = pd.DataFrame(bm.sample_toy("moons", 100), columns=["x", "y"]).assign(g=["a", "b"] * 50)
    table.to_csv("t.csv")
    arguments = ["data=table", "data.file=t.csv", "data.column=g", "data.source=a", "data.target=b"]
    arguments += [*TINY_RUN[2:], "method.lr=0.25", "output=run"]
    interrupt_run(cli, monkeypatch, arguments, signal.SIGINT, lambda _: 1)
    return arguments


def get_resume_error(cli, *overrides):
    return cli("train", "resume=run", *overrides, status=1).err


def test_repeating_a_stopped_run_suggests_resuming(cli, stopped_run):
    assert "resume=run" in cli("train", *stopped_run, status=1).err


def test_resume_rejects_changed_and_unknown_overrides(cli, stopped_run):
    assert "method.lr=0.25, and cannot resume with 5" in get_resume_error(cli, "method.lr=5")
    assert "Did you mean steps" in get_resume_error(cli, "method.stepz=5")


def test_resume_rejects_an_edited_config(cli, stopped_run):
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace("lr: 0.25", "lr: 0.5"))
    assert "other settings" in get_resume_error(cli)


def test_resume_executes_nothing_in_the_config(cli, stopped_run):
    Path("run/config.yaml").write_text("!!python/object/apply:os.mkdir [unpickled]")
    assert "corrupt" in get_resume_error(cli) and not Path("unpickled").exists()


def test_resume_executes_nothing_in_the_checkpoint(cli, stopped_run):
    torch.save({"state_dict": FileCreatingPickle()}, "run/checkpoints/leg0.ckpt")
    assert "not a bridgematch checkpoint" in get_resume_error(cli)
    assert not Path("unpickled").exists()


def test_resume_rejects_changed_data(cli, stopped_run):
    pd.read_csv("t.csv", index_col=0).assign(x=np.linspace(0, 1, 100) ** 2).to_csv("t.csv")
    assert "data has changed" in get_resume_error(cli)


def test_resume_accepts_the_new_path_of_moved_data(cli, stopped_run):
    Path("t.csv").rename("moved.csv")
    assert "no such file" in get_resume_error(cli)
    assert "Fitted" in cli("train", "resume=run", "data.file=moved.csv").out
