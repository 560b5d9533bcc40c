"""W&B runs, read back from their offline files."""

import json
import os
import shutil
import socket
import struct
from pathlib import Path

import numpy as np
import pytest
import wandb
from processes import Python
from run_helpers import SMALL_RUN, TINY_RUN
from wandb.proto.wandb_internal_pb2 import Record

from bridgematch.cli.main import main
from bridgematch.runs.tracking import LoggerSettings, open_tracker

BLOCK_BYTES, HEADER_BYTES = 32768, 7


def read_records(path):
    """Parse a header followed by LevelDB frames, of which the types 1 and 4 end a record."""
    content, position, pending = path.read_bytes(), HEADER_BYTES, b""
    while position + HEADER_BYTES <= len(content):
        if BLOCK_BYTES - position % BLOCK_BYTES < HEADER_BYTES:
            position += BLOCK_BYTES - position % BLOCK_BYTES
            continue
        _, length, frame_type = struct.unpack_from("<IHB", content, position)
        pending += content[position + HEADER_BYTES : position + HEADER_BYTES + length]
        position += HEADER_BYTES + length
        if frame_type in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The directory of a sweep of two jobs that logged to W&B."""
    directory = tmp_path_factory.mktemp("sweep")
    arguments = [*SMALL_RUN, "method.components=4", "logger=wandb", "method.beta=10,100"]
    main(["train", "-m", *arguments, f"cache={directory}", f"output={directory}"])
    return directory


def read_run_records(directory):
    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    return list(read_records(path))


@pytest.mark.parametrize("job, beta", [("0", 10), ("1", 100)])
def test_each_job_of_a_sweep_is_a_complete_run(sweep, job, beta):
    records = read_run_records(sweep / job)
    config = {i.key: json.loads(i.value_json) for r in records for i in r.run.config.update}
    assert config["method"]["beta"] == beta
    keys = [i.key or i.nested_key[0] for r in records for i in r.history.item]
    assert keys.count("loss") == 2 and "bridge" in keys
    assert "w2" in {i.key for r in records for i in r.summary.update}
    assert "model.safetensors" in {file.path for r in records for file in r.files.files}


def test_runs_of_a_sweep_share_a_group(sweep):
    runs = [
        r.run for name in ("0", "1", "") for r in read_run_records(sweep / name) if r.run.run_id
    ]
    (group,) = {run.run_group for run in runs}
    assert group.startswith(sweep.name) and len({run.run_id for run in runs}) == 3


def test_sweep_logs_its_table_without_absolute_paths(sweep):
    (path,) = sweep.glob("wandb/offline-run-*/files/media/table/*.json")
    table = json.loads(path.read_text())
    assert [row[table["columns"].index("method.beta")] for row in table["data"]] == [10, 100]
    assert str(sweep) not in path.read_text()


def test_without_a_login_the_mode_is_offline_and_nothing_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for key in [key for key in os.environ if key.startswith("WANDB")]:
        monkeypatch.delenv(key)
    Path("mode.py").write_text(
        "from bridgematch.runs import tracking; print(tracking.select_wandb_mode(tracking.Path()))"
    )
    home = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
    process = Python("mode.py", WANDB_ERROR_REPORTING="false", **home)
    assert process.wait() == 0 and process.out == "offline\n"
    assert len(process.err.splitlines()) == 1 and "offline" in process.err


def test_wandb_failure_does_not_stop_the_run(cli, monkeypatch):
    def raise_error(*args, **kwargs):
        raise RuntimeError("no service")

    monkeypatch.setattr("wandb.sdk.wandb_run.Run.log", raise_error)
    assert cli("train", *TINY_RUN, "logger=wandb", "output=run").err.count("W&B failed") == 1
    assert Path("run/model.safetensors").exists() and Path("run/metrics.json").exists()


def test_only_documented_information_is_recorded(cli, tmp_path):
    np.save("a.npy", np.random.default_rng(0).normal(size=(300, 2)))
    arguments = ["data=files", "data.source=a.npy", "data.target=a.npy", *TINY_RUN[2:]]
    cli("train", *arguments, "logger=wandb", "validation=0.2", "trainer.max_epochs=2", "output=run")
    (path,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    records = list(read_records(path))
    record_types = {record.WhichOneof("record_type") for record in records}
    assert record_types <= {
        "header",
        "run",
        "telemetry",
        "metric",
        "history",
        "summary",
        "files",
        "exit",
        "request",
        "config",
    }
    uploads = {Path(file.path).suffix for record in records for file in record.files.files}
    assert uploads == {".png", ".safetensors"}
    recorded_text = "".join(map(str, records))
    assert "val/samples" in recorded_text
    assert str(tmp_path) not in recorded_text and socket.gethostname() not in {
        r.run.host for r in records
    }
    assert not any(r.run.git.commit or r.run.git.remote_url for r in records)


def test_moved_offline_directory_holds_every_upload(tmp_path):
    (model := tmp_path / "model.safetensors").write_bytes(b"weights")
    with open_tracker(LoggerSettings(name="wandb"), {}, tmp_path) as tracker:
        tracker.log_results({}, [], [model], "model")
    model.unlink()
    (directory,) = tmp_path.glob("wandb/offline-run-*")
    moved = Path(shutil.move(directory, tmp_path / "moved"))
    logged = list(read_records(next(moved.glob("*.wandb"))))
    assert not any(record.HasField("artifact") for record in logged)
    assert {file.path for record in logged for file in record.files.files} == {model.name}
    assert (moved / "files" / model.name).read_bytes() == b"weights"


def test_online_artifact_is_staged_in_the_run_directory(tmp_path, monkeypatch):
    (model := tmp_path / "model.safetensors").write_bytes(b"weights")
    with open_tracker(LoggerSettings(name="wandb"), {}, tmp_path) as tracker:
        with monkeypatch.context() as patch:
            patch.setattr(wandb.Run, "offline", False)  # The service itself stays offline.
            patch.setattr(wandb.Run, "log_artifact", lambda _, a: artifacts.append(a))
            artifacts = []
            tracker.log_results({}, [], [model], "model")
        (entry,) = artifacts[0].manifest.entries.values()
        assert Path(entry.local_path) == Path(tracker.experiment.dir, model.name)


def test_finish_has_a_timeout(tmp_path):
    with open_tracker(LoggerSettings(name="wandb", finish_timeout=7), {}, tmp_path) as tracker:
        settings = tracker.experiment.settings
    assert (settings.finish_timeout, settings.finish_timeout_raises) == (7, True)
