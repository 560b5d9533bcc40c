"""Save checkpoints from which a run resumes exactly, and verify that one belongs to its run."""

import math
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from bridgematch.errors import BridgeError, InputError, add_error_context
from bridgematch.training.checkpoint_file import build_corrupt_checkpoint_error, read_checkpoint
from bridgematch.training.signals import SignalMonitor

# Stored checkpoints depend on these two sizes.
FINGERPRINT_SAMPLE_COUNT, FINGERPRINT_FEATURE_COUNT = 256, 64
FINGERPRINT_TOLERANCE = 0.05
SYNCHRONISATION_INTERVAL = 10  # In steps. Agreeing on a save synchronises each rank's device.


class TimeLimitError(BridgeError):
    """`trainer.max_time` stopped training, and a checkpoint was saved."""

    exit_status = 124  # The status that timeout(1) uses.


class TrainingInterruptedError(BridgeError):
    """A signal stopped training, and a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@dataclass(frozen=True)
class RunIdentity:
    """What must be unchanged for a checkpoint to resume.

    Attributes:
        settings: The run's settings and the hash of its data, as text.
        encoded_fingerprint: `compute_encoded_fingerprint` of the data after any codec. If it is
            empty, it is not compared.
        process_count: The number of training processes.
    """

    settings: str = ""
    encoded_fingerprint: Sequence[float] = ()
    process_count: int = 1

    def check_matches(self, saved: "RunIdentity") -> None:
        """Raise `InputError` if a checkpoint with the identity `saved` cannot resume this run."""
        if saved.settings != self.settings:
            raise InputError("was saved with other settings or data, so it cannot resume this run.")
        if saved.process_count != self.process_count:
            raise InputError(
                f"was saved by {saved.process_count} process(es), and cannot resume with "
                f"{self.process_count}. Give the same devices= and nodes= again."
            )
        expected, actual = self.encoded_fingerprint, saved.encoded_fingerprint
        if expected and (
            len(actual) != len(expected)
            or any(
                abs(a - b) > FINGERPRINT_TOLERANCE for a, b in zip(actual, expected, strict=True)
            )
        ):
            raise InputError(
                "was saved with the data encoded differently, so it cannot resume. Give the same "
                "own_codec, cache and device again."
            )


def compute_encoded_fingerprint(x: Tensor) -> list[float]:
    """Summarise encoded data by linear projections, which tolerate another device's rounding.

    Args:
        x: Samples of about unit scale, of shape (n, ...).

    Returns:
        For each of up to 64 features, a weighted sum over the first samples.
    """
    samples = x[:FINGERPRINT_SAMPLE_COUNT].flatten(1).double()
    weights = torch.arange(len(samples), device=x.device).double().cos() / math.sqrt(len(samples))
    stride = samples.shape[1] // FINGERPRINT_FEATURE_COUNT + 1
    return (weights @ samples[:, ::stride]).tolist()


class CheckpointSaver(Checkpoint):
    """Saves periodically, at the end of training, at the time limit, and after a signal.

    It saves only before an optimiser step, when validation and the other callbacks have processed
    the previous one. SIGINT, SIGTERM and the time limit then stop training with an exception.

    Args:
        path: The checkpoint file, which each save replaces.
        interval_seconds: The time between periodic saves.
        identity: The run that the checkpoint belongs to.

    Attributes:
        has_started: Whether training has started, which means that any restoring has succeeded.
    """

    def __init__(self, path: Path, interval_seconds: float, identity: RunIdentity) -> None:
        self.path, self.interval_seconds, self.identity = path, interval_seconds, identity
        self.has_started = self._has_finished = False
        self._time_limit_seconds = math.inf
        self._signals = SignalMonitor()

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint. It is part of the file format."""
        return "Resumable"

    def state_dict(self) -> dict[str, Any]:
        return {
            "identity": self.identity.settings,
            "sketch": self.identity.encoded_fingerprint,
            "processes": self.identity.process_count,
            "finished": self._has_finished,
        }

    def set_time_limit(self, seconds: float) -> None:
        """Stop with a `TimeLimitError` after `seconds` of training."""
        self._time_limit_seconds = seconds

    def prepare_resume(self) -> None:
        """Verify that the file at `path` belongs to this run, and read whether it had finished."""
        checkpoint = read_checkpoint(self.path)
        try:
            # Early versions stored fewer keys.
            state = self.state_dict() | checkpoint["callbacks"][self.state_key]
            self._has_finished = bool(state["finished"])
            saved = RunIdentity(state["identity"], state["sketch"], state["processes"])
            with add_error_context(self.path):
                self.identity.check_matches(saved)
        except (KeyError, TypeError) as error:
            raise build_corrupt_checkpoint_error(self.path) from error

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.has_started, self._first_step = True, trainer.global_step
        self._last_save_time = time.monotonic()
        self._deadline = self._last_save_time + self._time_limit_seconds
        trainer.should_stop |= self._has_finished  # Early stopping may have ended it.
        self._signals.install_handlers()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        step_interval = SYNCHRONISATION_INTERVAL if trainer.world_size > 1 else 1
        if batch_idx % (step_interval * trainer.accumulate_grad_batches) == 0:
            is_due = time.monotonic() - self._last_save_time >= self.interval_seconds
            self._save_if_needed(trainer, is_due)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_finished = True
        self._save_if_needed(trainer, is_due=True)
        self._signals.restore_handlers()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._signals.restore_handlers()

    def _save_if_needed(self, trainer: Trainer, is_due: bool) -> None:
        def is_true_on_any_rank(condition: object) -> bool:  # All ranks take part in a save.
            return trainer.strategy.reduce_boolean_decision(bool(condition), all=False)

        has_progressed = trainer.global_step > self._first_step and not self._has_finished
        is_expired = has_progressed and time.monotonic() >= self._deadline
        if not is_true_on_any_rank(is_due or is_expired or self._signals.has_pending_signal):
            return
        for logger in trainer.loggers:
            logger.save()
        trainer.save_checkpoint(self.path, weights_only=False)
        self._last_save_time = time.monotonic()
        is_interrupted = is_true_on_any_rank(self._signals.stop_signal)
        is_expired = is_true_on_any_rank(is_expired)
        self._signals.forward_requeue()
        if is_interrupted:
            number = self._signals.stop_signal or signal.SIGTERM
            raise TrainingInterruptedError(f"Stopped at step {trainer.global_step}.", number)
        if is_expired:
            raise TimeLimitError(
                f"The run is incomplete: trainer.max_time ({self._time_limit_seconds:g} s) stopped "
                f"it at step {trainer.global_step}, and a checkpoint was saved."
            )
