"""A run that a time limit or a requeue ended resumes, and ends as an uninterrupted one does."""

import os
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from run_helpers import TINY_RUN, assert_same_run, call_before_each_step, interrupt_run

import bridgematch as bm
from bridgematch.training import signals

pytestmark = pytest.mark.usefixtures("brief_reports")
EXPIRED = "trainer.max_time=00:00:00:00"
needs_sigusr2 = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGUSR2.")


def read_checkpoint_step(directory):
    return torch.load(Path(directory, "checkpoints/leg0.ckpt"))["global_step"]


@pytest.mark.parametrize("options", [[], ["validation=0.2", "trainer.max_epochs=2"]])
def test_max_time_leaves_an_incomplete_run_that_resumes(cli, options):
    cli("train", *TINY_RUN, *options, "output=expected")
    stopped = cli("train", *TINY_RUN, *options, EXPIRED, "output=run", status=124)
    assert "incomplete" in stopped.err and "resume=run" in stopped.err
    assert not Path("run/metrics.json").exists()
    cli("train", "resume=run", *options, EXPIRED, status=124)
    assert read_checkpoint_step("run") == 2  # Each invocation has its own limit.
    cli("train", "resume=run", *options)
    assert_same_run("expected", "run")


def test_timer_callback_leaves_an_incomplete_run(cli):
    timer = "callbacks.timer={_target_:lightning.pytorch.callbacks.Timer,duration:{seconds:0}}"
    assert "incomplete" in cli("train", *TINY_RUN, timer, "output=run", status=124).err


def test_invalid_max_time_is_named(cli):
    assert "DD:HH:MM:SS, not 60" in cli("train", *TINY_RUN, "trainer.max_time=60", status=1).err


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning", "ignore:Checkpoint directory")
def test_fit_resumes_with_a_new_time_limit(tmp_path):
    def fit_weights(**options):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        x = bm.sample_toy("moons", 100)
        settings = {"steps": 4, "width": 8, "check": False, "trainer": {"max_time": {"hours": 1}}}
        return bm.fit(x, x, "icfm", callbacks=saver, **settings, **options).state()[1]

    expected = fit_weights()
    checkpoint = torch.load(path := tmp_path / "step=2.ckpt")
    checkpoint["callbacks"]["Timer"]["time_elapsed"]["train"] = 3600
    torch.save(checkpoint, path)
    torch.testing.assert_close(fit_weights(ckpt_path=path), expected, rtol=0, atol=0)


@pytest.fixture
def requeue_handler():
    """Exit on SIGUSR2, as submitit does once it has requeued the job."""
    previous = signal.signal(signal.SIGUSR2, lambda number, _: sys.exit(128 + number))
    yield
    signal.signal(signal.SIGUSR2, previous)


@needs_sigusr2
def test_requeued_sweep_job_resumes_from_its_last_step(cli, monkeypatch, requeue_handler):
    cli("train", *TINY_RUN, "output=expected")
    arguments = ["-m", *TINY_RUN, "steps_per_execution=1", "output=sweep"]
    with monkeypatch.context() as patch:  # A requeued job keeps its launch ID.
        patch.setattr("bridgematch.cli.launch.secrets", SimpleNamespace(token_hex=lambda _: "0123"))
        interrupt_run(cli, monkeypatch, arguments, signal.SIGUSR2, lambda module: 2)
        assert read_checkpoint_step("sweep/0") == 3
        assert "Fitted" in cli("train", *arguments).out
        assert "already finished" in cli("train", *arguments).out
    assert "already exists" in cli("train", *arguments, status=1).err
    assert_same_run("expected", "sweep/0")


@needs_sigusr2
def test_long_step_does_not_delay_the_requeue(cli, monkeypatch, requeue_handler):
    def block_after_signal(*_):
        os.kill(os.getpid(), signal.SIGUSR2)
        threading.Event().wait(30)
        pytest.fail("The requeue handler was not called.")

    monkeypatch.setattr(signals, "MAX_REQUEUE_DELAY_SECONDS", 0.01)
    call_before_each_step(monkeypatch, block_after_signal)
    cli("train", *TINY_RUN, status=128 + signal.SIGUSR2)
