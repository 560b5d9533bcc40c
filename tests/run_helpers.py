"""Helpers for the tests that run, interrupt and compare training runs."""

import os
from pathlib import Path

import pandas as pd
import torch
from lightning.pytorch.callbacks import LambdaCallback

from bridgematch.io.model_file import read_model
from bridgematch.training.trainer_factory import TrainerFactory

# Overrides for the cheapest complete run, for a run with two logged losses, and for two iterations.
TINY_RUN = ["data.rows=200", "data.test_rows=40", "check=false", "method=icfm", "method.steps=6"]
TINY_RUN += ["method.width=8", "method.batch_size=16"]
SMALL_RUN = ["data.rows=600", "data.test_rows=50", "check=false", "method.steps=60"]
SMALL_RUN += ["method.batch_size=64"]
TWO_ITERATIONS = ["method.iterations=2", "method.pairs=300", "method.solver_steps=4"]


def assert_same_run(expected_directory, actual_directory):
    """Assert that two runs have bit-identical weights and equal logs."""
    directories = Path(expected_directory), Path(actual_directory)
    expected, actual = (read_model(path / "model.safetensors")[1] for path in directories)
    assert all(torch.equal(expected[name], actual[name]) for name in expected)
    logs = [pd.read_csv(path / "metrics.csv") for path in directories]
    pd.testing.assert_frame_equal(*logs, check_like=True)


def call_before_each_step(monkeypatch, function):
    """Call `function(module)` before each optimiser step, including the fused ones."""
    run_trainer = TrainerFactory._run_trainer

    def register_hook(trainer, module):
        def hook(*_):
            function(module)

        trainer.optimizers[0].register_step_pre_hook(hook)

    def run_with_hook(factory, trainer, module):
        trainer.callbacks.append(LambdaCallback(on_train_start=register_hook))
        run_trainer(factory, trainer, module)

    monkeypatch.setattr(TrainerFactory, "_run_trainer", run_with_hook)


def interrupt_run(cli, monkeypatch, arguments, signal_number, get_step):
    """Run `train`, and send this process a signal during the step `get_step(module)`."""

    def send_signal(module):
        if module.global_step == get_step(module):
            os.kill(os.getpid(), signal_number)

    with monkeypatch.context() as patch:
        call_before_each_step(patch, send_signal)
        return cli("train", *arguments, status=128 + signal_number)
