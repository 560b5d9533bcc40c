"""Runs under faults: corrupt or edited files, full disks, signals and concurrent processes."""

import errno
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from processes import Python
from run_helpers import TINY_RUN, call_before_each_step, interrupt_run

import bridgematch as bm
from bridgematch.data.snapshots import Snapshot
from bridgematch.data.splits import split_snapshot
from bridgematch.training.checkpoint_file import SafeCheckpointIO
from bridgematch.training.matching import MatchingModule

pytestmark = pytest.mark.usefixtures("brief_reports")
RUN = [*TINY_RUN, "output=run"]
INTERRUPTIBLE_RUN = [*RUN, "method.steps=60"]
STUDY = ["study", "experiment.iterations=2", "experiment.rows=200", "output=run"]
CHECKPOINT, CONFIG = Path("run/checkpoints/leg0.ckpt"), Path("run/config.yaml")
CUSTOM_CODECS = """
class First:
    def encode(self, x): return x.flatten(1)[:, 100:108]
    def decode(self, z): return z.mean(1).view(-1, 1, 1, 1).expand(-1, 1, 16, 16)
class Second(First):
    def encode(self, x): return x.flatten(1)[:, 148:156]
"""


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def interrupt(cli, monkeypatch):
    """A function that starts `train` with some overrides, and sends SIGINT during a step."""

    def run(*overrides, step=10):
        return interrupt_run(cli, monkeypatch, overrides, signal.SIGINT, lambda _: step)

    return run


@pytest.fixture
def stopped_run(interrupt):
    interrupt(*INTERRUPTIBLE_RUN)


def shrink_optimiser_moments(checkpoint):
    for state in checkpoint["optimizer_states"][0]["state"].values():
        state["mean" if "mean" in state else "exp_avg"] = torch.zeros(1)


@pytest.mark.parametrize(
    ("precondition", "corrupt"),
    [
        (True, shrink_optimiser_moments),
        (False, shrink_optimiser_moments),
        (True, lambda checkpoint: checkpoint.pop("callbacks")),
        (True, lambda checkpoint: checkpoint.pop("history")),
        (True, lambda checkpoint: checkpoint["state_dict"].popitem()),
    ],
    ids=["soap_moments", "adam_moments", "callbacks", "history", "weights"],
)
def test_checkpoint_with_invalid_entry_is_rejected(cli, interrupt, precondition, corrupt):
    interrupt(*INTERRUPTIBLE_RUN, f"method.precondition={precondition}")
    checkpoint = torch.load(CHECKPOINT)
    corrupt(checkpoint)
    torch.save(checkpoint, CHECKPOINT)
    assert "leg0.ckpt: is corrupt" in cli("train", "resume=run", status=1).err


def test_checkpoint_with_flipped_bit_is_rejected_without_changing_run(cli, stopped_run):
    content = bytearray(CHECKPOINT.read_bytes())
    weights = torch.load(CHECKPOINT)["state_dict"]["fields.networks.0.out.weight"]
    content[content.index(weights.numpy().tobytes())] ^= 1
    CHECKPOINT.write_bytes(content)
    initial_files = read_files("run")
    assert "is corrupt" in cli("train", "resume=run", status=1).err
    assert read_files("run") == initial_files


def test_out_of_memory_on_resume_is_not_reported_as_corruption(cli, stopped_run, monkeypatch):
    def raise_out_of_memory(module):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(MatchingModule, "on_fit_start", raise_out_of_memory)
    assert "Out of memory" in cli("train", "resume=run", status=1).err


def test_checkpoint_of_newer_release_is_rejected(cli, stopped_run):
    torch.save(torch.load(CHECKPOINT) | {"bridgematch_version": 99}, CHECKPOINT)
    assert "Upgrade" in cli("train", "resume=run", status=1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a: &a [1]\nb: [*a, *a]", "corrupt"),
        ("when: 2020-13-45", "corrupt"),
        ("seed: x", "seed must be"),
        ("data: {kind: files}", "is required"),
        ("own_codec: this:s", "own_codec="),
        ("devices: 500", "devices="),
    ],
)
def test_edited_config_is_rejected(cli, stopped_run, line, message):
    CONFIG.write_text(CONFIG.read_text() + line)
    assert message in cli("train", "resume=run", status=1).err
    assert "this" not in sys.modules


def test_stored_config_cannot_select_path_resolver_or_target(cli, stopped_run):
    config = yaml.safe_load(CONFIG.read_text()) | {"output": "other", "cache": "${oc.env:HOME}"}
    config["hydra"] = {"launcher": {"_target_": "os.mkdir", "path": "other"}}
    CONFIG.write_text(yaml.safe_dump(config))
    cli("train", "resume=run")
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_symbolic_link_in_run_directory_is_rejected(cli, stopped_run):
    Path("run/checkpoints").rename("outside")
    Path("run/checkpoints").symlink_to("../outside")
    assert "link" in cli("train", "resume=run", status=1).err


def test_resumed_run_uses_recorded_values_of_null_settings(cli, stopped_run):
    config = yaml.safe_load(CONFIG.read_text())
    recorded_lr = config["chosen"][0]["lr"] = config["chosen"][0]["lr"] / 2  # an earlier default
    CONFIG.write_text(yaml.safe_dump(config))
    cli("train", "resume=run")
    assert bm.load("run").settings["lr"] == recorded_lr


def test_resuming_needs_same_custom_codec(cli, interrupt):
    Path("two_codecs.py").write_text(CUSTOM_CODECS)
    overrides = ["data=shapes", "data.rows=200", "method.steps=60", "method.components=2"]
    outcome = interrupt(*overrides, "own_codec=two_codecs:First", "output=run")
    assert re.search("train resume=run .*own_codec=two_codecs:First", outcome.err)
    outcome = cli("train", "resume=run", "own_codec=two_codecs:Second", status=1)
    assert "encoded differently" in outcome.err
    assert "Fitted" in cli("train", "resume=run", "own_codec=two_codecs:First").out


@pytest.mark.parametrize(
    ("signal_number", "exception"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)],
)
def test_signal_during_fit_raises_and_restores_handler(monkeypatch, signal_number, exception):
    call_before_each_step(monkeypatch, lambda _: os.kill(os.getpid(), signal_number))
    # A background job inherits a handler that ignores SIGINT.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(exception) as raised:
        bm.fit(bm.sample_toy("normal", 300), bm.sample_toy("moons", 300), "icfm", width=8)
    assert getattr(raised.value, "code", 143) == 143
    assert signal.signal(signal.SIGINT, inherited_handler) is signal.default_int_handler


def test_requeue_checkpoint_of_another_slurm_job_is_ignored(cli, monkeypatch):
    Path("hpc_ckpt_1.ckpt").write_text("another job's checkpoint")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    assert "Fitted" in cli("train", *RUN).out


@pytest.mark.parametrize(
    "command",
    [
        ["train", *RUN],
        ["transport", "model=run", "input=run/x.npy", "output=run/x.npy"],
        ["evaluate", "model=run", "output=run/metrics.json"],
    ],
    ids=lambda command: command[0],
)
def test_full_disk_preserves_existing_files(cli, monkeypatch, command):
    cli("train", *RUN)
    np.save("run/x.npy", np.zeros((5, 2)))
    initial_files = read_files("run")

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    (line,) = cli(*command, "overwrite=true", status=1).err.splitlines()
    assert line.startswith("error: run/") and "No space left" in line and ".partial" not in line
    assert read_files("run") == initial_files


def test_unwritable_cache_only_warns(cli):
    Path("file").touch()
    overrides = ["data=shapes", "data.rows=100", "codec=autoencoder", "codec.steps=2"]
    overrides += ["method=light_sb", "method.steps=5", "method.components=1", "check=false"]
    outcome = cli("train", *overrides, "cache=file/cache")
    assert "Cannot write the cache" in outcome.err and "Fitted" in outcome.out


@pytest.mark.slow
def test_only_one_of_two_concurrent_runs_gets_output_directory(cli):
    processes = [Python("-m", "bridgematch", "train", *RUN, f"seed={seed}") for seed in (0, 1)]
    statuses = [process.wait() for process in processes]
    assert sorted(statuses) == [0, 1] and processes[statuses.index(1)].err.startswith("error: run")
    assert bm.load("run").settings["seed"] == statuses.index(0)


def test_run_keeps_partial_files_of_nested_run(cli):
    partial_file = Path("run/child/checkpoints/.partial-bridgematch-1.ckpt")
    partial_file.parent.mkdir(parents=True)
    partial_file.touch()
    cli("train", *RUN)
    assert partial_file.exists()


def test_study_is_not_replaced_without_overwrite(cli):
    cli(*STUDY, "experiment=shift")
    initial_files = read_files("run")
    assert "already exists" in cli(*STUDY, "experiment=shift", "experiment.mu=2", status=1).err
    assert "already exists" in cli("train", *RUN, status=1).err
    assert read_files("run") == initial_files


def test_overwriting_study_removes_only_its_own_results(cli):
    Path("run").mkdir()
    Path("run/user.png").touch()
    cli(*STUDY, "experiment=shift")
    earlier_cases = set(Path("run/cases").glob("*.json"))
    cli(*STUDY, "experiment=noise", "overwrite=true")
    assert sorted(path.name for path in Path("run").glob("*.png")) == ["noise.png", "user.png"]
    assert not any(path.exists() for path in earlier_cases)
    assert set(pd.read_csv("run/results.csv").experiment) == {"noise"}


def test_evaluate_detects_change_to_held_out_rows(cli):
    x = bm.sample_toy("moons", 300)
    np.save("a.npy", x)
    data = ["data=files", "data.source=a.npy", "data.target=a.npy"]
    cli("train", *data, "method=icfm", "method.steps=2", "output=run")
    x[split_snapshot(Snapshot(torch.arange(300)), 0.1, 0)[1].x] += 50
    np.save("a.npy", x)
    assert "has changed" in cli("evaluate", "model=run", status=1).err


def test_overwriting_preserves_file_permissions(cli):
    np.save("x.npy", np.zeros((5, 2)))
    commands = ["train", *RUN], ["transport", "model=run", "input=x.npy", "output=run/y.csv"]
    for command in commands:
        cli(*command)
    paths = [path for path in Path("run").iterdir() if not path.name.startswith(".")]
    for path in paths:
        path.chmod(0o600)
    for command in commands:
        cli(*command, "overwrite=true")
    assert [path.name for path in paths if path.stat().st_mode & 0o777 != 0o600] == []


def test_finished_run_holds_no_training_sample(cli, interrupt):
    overrides = [
        "method=reflow",
        "method.pairs=200",
        "method.iterations=2",
        "method.resample=false",
    ]
    interrupt(*[x for x in INTERRUPTIBLE_RUN if x != "method=icfm"], *overrides, step=70)
    sample = torch.load(CHECKPOINT)["callbacks"]["IterativeMatching"]["pairs"][0][False]["x_0"][0]
    assert any(sample.numpy().tobytes() in content for content in read_files("run").values())
    cli("train", "resume=run")
    assert not any(sample.numpy().tobytes() in content for content in read_files("run").values())


def test_log_is_flushed_before_each_checkpoint(cli, monkeypatch):
    logged_steps, save_checkpoint = {}, SafeCheckpointIO.save_checkpoint

    def record_logged_step(self, checkpoint, *arguments, **keywords):
        if step := checkpoint["global_step"]:
            logged_steps[step] = pd.read_csv("run/metrics.csv").step.max()
        save_checkpoint(self, checkpoint, *arguments, **keywords)

    monkeypatch.setattr(SafeCheckpointIO, "save_checkpoint", record_logged_step)
    cli("train", *RUN, "method.steps=150", "checkpoint_seconds=0")
    assert logged_steps == {50: 50, 100: 100, 150: 150}
