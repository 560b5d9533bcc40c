"""Progress bars that count optimiser steps. Lightning's bar would count groups of fused steps."""

from collections.abc import Iterable
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from bridgematch.training.matching import MatchingModule

REFRESH_SECONDS = 0.5


class StepProgressBar(Callback):
    """Shows the optimiser steps and the latest loss of a `MatchingModule`, under `label`."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.bar = tqdm(disable=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar = tqdm(
            desc=self.label,
            total=cast(MatchingModule, pl_module).total_steps,
            initial=trainer.global_step,
            unit="step",
            mininterval=REFRESH_SECONDS,
            disable=not trainer.is_global_zero,
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for entry in cast(MatchingModule, pl_module).history[-1:]:
            losses = {name: value for name, value in entry.items() if "loss" in name}
            self.bar.set_postfix(losses, refresh=False)
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.bar.close()


def track_steps(steps: range, label: str, trainer: Trainer) -> Iterable[int]:
    """Show the progress of a loop that runs outside Lightning's.

    Args:
        steps: The step indices.
        label: The text in front of the bar.
        trainer: The surrounding fit's trainer. The bar is shown only if that has a progress bar.

    Returns:
        An iterable over `steps`.
    """
    callbacks = cast(Any, trainer).callbacks
    has_bar = any(isinstance(callback, StepProgressBar | ProgressBar) for callback in callbacks)
    is_hidden = not (has_bar and trainer.is_global_zero)
    return tqdm(
        steps, label, leave=False, unit="step", mininterval=REFRESH_SECONDS, disable=is_hidden
    )
