"""Rejects `Trainer` arguments that cannot work with a `MatchingModule`."""

from lightning.pytorch import Trainer

from bridgematch.errors import InputError

UNSUPPORTED_PRECISIONS = "64-true", "16-true", "bf16-true"


def validate_trainer(trainer: Trainer, total_steps: int, has_validation_data: bool) -> None:
    """Raise `InputError` if an argument of `trainer` conflicts with the fit.

    Args:
        trainer: the trainer that is about to fit the module.
        total_steps: the number of optimiser steps in the whole fit.
        has_validation_data: whether the module supplies both its training and validation batches.
    """
    if trainer.precision in UNSUPPORTED_PRECISIONS:
        raise InputError(
            f"precision={trainer.precision!r} is not supported, because the data stays in float32. "
            "Use '32-true', 'bf16-mixed' or '16-mixed'."
        )
    interval = trainer.val_check_interval
    batch_count = total_steps * trainer.accumulate_grad_batches
    if has_validation_data and isinstance(interval, int) and interval > batch_count:
        raise InputError(
            f"val_check_interval={interval:,} exceeds the {batch_count:,} batches of the fit, so "
            "validation would never run. Lower val_check_interval, or raise steps."
        )
    if (trainer.min_steps or 0) > total_steps:
        raise InputError(
            f"min_steps={trainer.min_steps:,} exceeds the {total_steps:,} steps of the fit. "
            "Lower min_steps, or raise steps."
        )
