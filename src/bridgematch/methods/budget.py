"""Sizing a fit for a device and a time budget.

The compute ratio r is the budget's floating-point operations, over those of ten minutes on one CPU
core. Sizes follow powers of r. The number of steps then comes from timing the sized network.
"""

import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.functional import conv2d

from bridgematch.errors import InputError
from bridgematch.methods.settings import MethodSettings
from bridgematch.training.matching import MatchingModule
from bridgematch.training.schedules import SCHEDULES
from bridgematch.training.trainer_factory import TrainerFactory

REFERENCE_FLOPS = 3.6e13
DEFAULT_COMPUTE_RATIOS = {"cpu": 1.0, "cuda": 2500.0}  # without a budget: fixed, for repeatability
WIDTH_EXPONENT, BATCH_EXPONENT, STEP_EXPONENT = 0.14, 0.27, 0.25
TRIAL_STEPS = 10**6  # The timer stops a trial long before this.
TRIAL_FRACTION, MAX_TRIAL_SECONDS, MIN_TIMED_BATCHES = 0.01, 10.0, 3
TRAINING_FRACTION = 0.95  # of the budget. The remainder is for loading, and the final checks.
PROBE_SECONDS = 0.2
PAIRING_REPEAT_COUNT = 3  # One block stands for hundreds, so its start-up time must not count.


@dataclass(frozen=True)
class ComputeScale:
    """Scales sizes that were tuned at a compute `ratio` of 1."""

    ratio: float

    def scale_width(self, width: int, multiple: int) -> int:
        """Return a channel count, rounded to a multiple of `multiple`."""
        return multiple * max(2, round(width * self.ratio**WIDTH_EXPONENT / multiple))

    def scale_batch_size(self, batch_size: int) -> int:
        """Return a batch size, rounded to a multiple of 4."""
        return 4 * max(1, round(batch_size * self.ratio**BATCH_EXPONENT / 4))

    def scale_steps(self, steps: int) -> int:
        """Return the step count of a fit that has no `time_budget`."""
        return round(steps * self.ratio**STEP_EXPONENT)


def measure_compute_scale(device: torch.device, time_budget: float) -> ComputeScale:
    """Time a convolution on `device`, and return the scale of `time_budget` seconds of those."""
    is_cuda = device.type == "cuda"
    count, width = (256, 256) if is_cuda else (8 * torch.get_num_threads(), 64)
    x, kernel = (
        torch.ones(shape, device=device, dtype=torch.bfloat16 if is_cuda else torch.float32)
        for shape in ((count, width, 16, 16), (width, width, 3, 3))
    )
    x, timestamps = x.contiguous(memory_format=torch.channels_last), list[float]()
    while len(timestamps) < 4 or timestamps[-1] - timestamps[0] < PROBE_SECONDS:
        conv2d(x, kernel, padding=1)
        timestamps.append(_read_clock(device))
    flops_per_second = 2 * x.numel() * kernel[0].numel() / _compute_median_interval(timestamps)
    return ComputeScale(time_budget * flops_per_second / REFERENCE_FLOPS)


class _TrialFinished(Exception):
    """Ends a trial without the hooks that follow training, such as distillation."""


class _TrialTimer(Callback):
    """Measures the seconds of one pairing, of one step, and of generating one pair."""

    def __init__(self, duration: float, generates_pairs: bool) -> None:
        self.duration, self.generates_pairs = duration, generates_pairs
        self.timestamps: list[float] = []
        self.pairing_seconds = self.pair_seconds = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(MatchingModule, pl_module)
        assert module.sampler
        durations = []
        for _ in range(PAIRING_REPEAT_COUNT):
            module.sampler.advance()
            start = _read_clock(module.device)
            module.draw(0)
            durations.append(_read_clock(module.device) - start)
        self.pairing_seconds = min(durations)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        module = cast(MatchingModule, pl_module)
        self.timestamps.append(_read_clock(module.device))
        steps_per_batch = trainer.global_step / len(self.timestamps)
        elapsed = self.timestamps[-1] - self.timestamps[0]
        if len(self.timestamps) <= MIN_TIMED_BATCHES or elapsed < self.duration:
            return
        self.step_seconds = _compute_median_interval(self.timestamps) / steps_per_batch
        x = module.data.x_0[: 4 * module.optimisation.batch_size]
        for _repeat in range(2 * self.generates_pairs):  # The first call may compile.
            start = _read_clock(module.device)
            module.simulate(x, False, module.create_generator("trial"))
            self.pair_seconds = (_read_clock(module.device) - start) / len(x)
        raise _TrialFinished


def count_affordable_steps(
    trial: MatchingModule, settings: MethodSettings, device: torch.device, deadline: float
) -> int:
    """Train a disposable module briefly, and return the steps per phase that end by `deadline`.

    Args:
        trial: the module of `settings`, except that it pairs one block only.
        settings: resolved, except for `steps`.
        device: where the fit runs.
        deadline: a value of `time.perf_counter`.
    """
    schedule = SCHEDULES[settings.schedule] if settings.schedule else None
    phase_count = len(schedule.cycle) * (settings.iterations or 1) if schedule else 1
    if schedule:
        trial.set_directions(schedule.get_directions(0))
    trial.mark_pretrained()  # Otherwise its first pairs would come from the reference process.
    duration = min(TRIAL_FRACTION * (deadline - time.perf_counter()), MAX_TRIAL_SECONDS)
    timer = _TrialTimer(duration, schedule is not None)
    with suppress(_TrialFinished):
        factory = TrainerFactory(device, steps_per_execution=50 if device.type == "cuda" else 4)
        factory.fit_module(trial, [timer], str(settings.precision))

    generation = timer.pair_seconds * (settings.pairs or 0) * len(trial.directions)
    pairing = timer.pairing_seconds * (getattr(settings, "blocks", None) or 1)
    step_seconds, fixed_seconds = timer.step_seconds, generation * phase_count
    if schedule and settings.refresh:
        step_seconds += generation / settings.refresh
    if not schedule and settings.refresh:
        step_seconds += pairing / settings.refresh
    else:
        fixed_seconds += pairing
    steps = int((deadline - time.perf_counter() - fixed_seconds) / (phase_count * step_seconds))
    if steps < 1:
        raise InputError(
            f"time_budget leaves no time for training, since pairing and pair generation take "
            f"{fixed_seconds:.1f} s and a step {step_seconds:.2g} s. Raise time_budget, or lower "
            "pairs or blocks."
        )
    return steps


def _read_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _compute_median_interval(timestamps: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(timestamps))
