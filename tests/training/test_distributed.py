"""Distributed training on two gloo ranks over loopback, and cluster environments."""

import json
import re
import signal
import socket
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from processes import Python
from run_helpers import SMALL_RUN, TWO_ITERATIONS, assert_same_run, interrupt_run

pytestmark = pytest.mark.usefixtures("brief_reports")
TRAIN = ["train", "method=dsbm_imf", "device=cpu", *SMALL_RUN, *TWO_ITERATIONS, "method.width=8"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# Each rank saves its final weights and pairs. If STOP is set, only rank 1 gets a signal mid-phase.
INSTRUMENTED_MAIN = """
import os, signal, torch
from bridgematch.cli.main import main
from bridgematch.training.velocity import VelocityModule as Module

def save_state(self):
    state = {"weights": self.state_dict(), "pairs": self.samplers[True].pairs.x_1}
    torch.save(state, f"rank{self.global_rank}.pt")

def send_signal(self, *args):
    if os.environ.get("STOP") and self.global_rank == 1 and 130 < self.global_step < 160:
        os.kill(os.getpid(), signal.SIGTERM)

Module.on_train_end, Module.on_after_backward = save_state, send_signal
main()
"""


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def build_slurm_environments(count):
    """Return the environment that srun gives each task of a job on one node."""
    job = {"NTASKS": count, "NTASKS_PER_NODE": count, "NODEID": 0, "NODELIST": "127.0.0.1"}
    tasks = [job | {"JOB_NAME": "job", "PROCID": i, "LOCALID": i} for i in range(count)]
    port = {"MASTER_PORT": find_free_port()}
    return [{f"SLURM_{key}": str(value) for key, value in task.items()} | port for task in tasks]


def run_processes(environments, *arguments, status=0):
    """Run one process for each environment, wait for all of them, and return the first."""
    first, *others = (Python(*arguments, **LOOPBACK | environment) for environment in environments)
    assert first.wait() == status, first.err
    for other in others:
        other.wait()
    return first


@pytest.mark.slow
def test_distributed_run_resumes_exactly_under_another_launcher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("main.py").write_text(INSTRUMENTED_MAIN)
    run_processes(
        build_slurm_environments(1), "main.py", *TRAIN, "devices=2", "output=expected"
    )  # Starts rank 1.
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert all(torch.equal(value, second["weights"][k]) for k, value in first["weights"].items())
    assert not torch.allclose(first["pairs"], second["pairs"], atol=0.1)
    assert json.loads(Path("expected/metrics.json").read_text())["global_batch_size"] == 128

    tasks = [task | {"STOP": "1"} for task in build_slurm_environments(2)]
    assert (
        "resume=resumed"
        in run_processes(tasks, "main.py", *TRAIN, "devices=2", "output=resumed", status=143).err
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += ["--start-method=fork", "--run-path"]
    arguments = ["main.py", "train", "resume=resumed", "device=cpu", "devices=2"]
    run_processes([{}], *torchrun, f"--master-port={find_free_port()}", *arguments)
    assert_same_run("expected", "resumed")


def test_slurm_task_count_must_match_the_devices(cli, monkeypatch):
    for key, value in build_slurm_environments(3)[0].items():
        monkeypatch.setenv(key, value)
    assert "SLURM started 3 tasks" in cli(*TRAIN, "devices=2", status=1).err


@pytest.mark.parametrize("sweep, directory", [([], "run"), (["-m"], "run/0")])
def test_requeued_job_resumes_in_its_directory(cli, monkeypatch, sweep, directory):
    arguments = [*sweep, "method=icfm", "method.width=8", *SMALL_RUN, "seed=null", "output=run"]
    interrupt_run(cli, monkeypatch, arguments, signal.SIGTERM, lambda m: 10)
    expected = pd.read_csv(f"{directory}/metrics.csv").loss[0]
    assert "already exists" in cli("train", *arguments, status=1).err
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Fitted" in cli("train", *arguments).out
    assert pd.read_csv(f"{directory}/metrics.csv").loss[0] == expected


def test_single_process_logs_despite_an_inherited_rank(cli, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setattr(rank_zero_only, "rank", 3)  # Lightning reads it on import.
    cli("train", "method=icfm", *SMALL_RUN, "output=run")
    assert pd.read_csv("run/metrics.csv").step.tolist() == [50, 60] and rank_zero_only.rank == 3


FIT_SCRIPT = """
import sys, numpy as np, bridgematch as bm
if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(2, 2000, 1))
    trainer = {"devices": 2, "strategy": sys.argv[1], "gradient_clip_val": 1.0, "max_epochs": 2}
    settings = {"steps": 60, "iterations": 1, "pairs": 500, "width": 16, "solver_steps": 8}
    settings |= {"device": "cpu", "validation": 0.1, "calls": 4, "distil_steps": 40}
    bridge = bm.fit(x[0], 2 * x[1], "dsbm_imf", trainer=trainer, **settings)
    assert bridge.piecewise_model.segments[0][0].model.network.distilled_sampler
    print("std", bridge.transport(x[0], seed=0).std())
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy, process_count", [("auto", 2), ("ddp_fork", 1)])
def test_fit_trains_on_several_devices(tmp_path, monkeypatch, strategy, process_count):
    monkeypatch.chdir(tmp_path)
    Path("fit.py").write_text(FIT_SCRIPT)
    output = run_processes([{}], "fit.py", strategy).out
    deviations = [float(std) for std in re.findall(r"std (\d\.\d{5})", output)]
    assert deviations == deviations[:1] * process_count and deviations[0] == pytest.approx(
        2, rel=0.1
    )
