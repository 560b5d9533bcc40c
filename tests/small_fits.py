"""Short fits between two Gaussians, and a callback that records their steps."""

import pytest
import torch
from helpers import sample_gaussians
from lightning.pytorch import Callback, Trainer
from torch import nn

import bridgematch as bm

SOURCE, TARGET = sample_gaussians(1, 2, 4000, 2)
X_0, X_1 = torch.tensor(SOURCE).float(), torch.tensor(TARGET).float()
SMALL_SETTINGS = {
    "icfm": {"steps": 60, "width": 16, "depth": 1, "batch_size": 128, "solver_steps": 4},
    "light_sbb": {"steps": 60, "components": 2, "batch_size": 256, "backward": False},
    "dsbm_imf": {"steps": 15, "width": 16, "depth": 1, "iterations": 2, "pairs": 500}
    | {"solver_steps": 4, "guard": False},
}

# Lightning's advice on loader workers depends on the machine.
fail_on_lightning_warnings = pytest.mark.filterwarnings(
    "error:(?!.*many workers):UserWarning:lightning"
)
allow_unconverged_fits = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")


def fit_small(method="icfm", **settings):
    """Fit for 60 steps in total, without the classifier test."""
    return bm.fit(SOURCE, TARGET, method, **SMALL_SETTINGS[method] | {"check": False} | settings)


def create_trainer(**arguments):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    return Trainer(**{"max_epochs": -1, "accelerator": "cpu"} | quiet | arguments)


class StepRecorder(Callback):
    def __init__(self):
        self.steps, self.batches, self.learning_rates, self.gradient_norms = [], [], [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.steps.append(trainer.global_step)
        self.batches.append(batch)
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_before_zero_grad(self, trainer, module, optimiser):
        if gradients := [p.grad for p in module.parameters() if p.grad is not None]:
            self.gradient_norms.append(float(nn.utils.get_total_norm(gradients)))
