"""The base class of every Lightning module: it takes optimiser steps on batches of pairs."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Generator, Tensor
from torch.optim import AdamW, Optimizer

from bridgematch.data.samplers import Pairing, PairSampler
from bridgematch.errors import InputError, NumericalError
from bridgematch.io.migrations import migrate_module_checkpoint
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.time_samplers import create_time_sampler, sample_times
from bridgematch.runtime.randomness import (
    fork_global_rng,
    reseed_global_generator,
    sample_normal_like,
)
from bridgematch.training.batching import BatchingModule
from bridgematch.training.history import TOTAL_LOSS, HistoryRow, TrainingLog, write_rows
from bridgematch.training.loader import FusedBatches
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.stored import StoredClass
from bridgematch.training.trainer_checks import validate_trainer

type LossValue = Tensor | Mapping[str, Tensor]  # a scalar, or named scalar terms to be summed

DEFAULT_LOG_INTERVAL = 50  # in steps, for a trainer without `log_every_n_steps`
# A custom optimiser or scheduler is not stored.
OPTIMISATION_KEYS = (
    *("steps", "lr", "batch_size", "clip", "weight_decay", "betas", "last_lr_share"),
    *("steps_per_execution", None, None, "warmup_fraction"),
)


class MatchingModule(BatchingModule):
    """A Lightning module that minimises a loss on batches of pairs for `total_steps` steps.

    It trains on `data`, or on a loader that yields `(x_0, x_1)`. A subclass implements `model`, and
    either `compute_loss` or `loss`. Every random draw is seeded by (seed, purpose, rank, step), so
    a resumed run reproduces an uninterrupted one, and each rank draws different noise.

    A direction is given as `reverse`: False is from source to target, and True is the opposite.

    Args:
        data: samples of both distributions, or a sampler of them. None requires a loader.
        optimisation: the number of steps, the batch size and the optimiser.
        seed: the seed of all random draws.
        pairing: how unpaired samples are coupled. By default `data` is paired independently, and
            the batches of a loader keep their pairs.
        validation: held-out samples, on which `val/loss` is computed.

    Attributes:
        trains_on_generated_pairs: whether iterative matching feeds this module its own outputs,
            rather than the data again.
    """

    trains_on_generated_pairs = True
    stored_classes: ClassVar[tuple[StoredClass, ...]] = (
        StoredClass("Optimisation", Optimisation, OPTIMISATION_KEYS),
    )

    def __init__(
        self,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        seed: int = 0,
        pairing: Pairing | None = None,
        validation: Pairs | None = None,
    ) -> None:
        super().__init__(data, optimisation, seed, pairing, validation)
        self.time_sampler = create_time_sampler("uniform")
        self.is_pretrained = False
        self._log = TrainingLog()

    # What a subclass implements

    def loss(self, batch: Any, reverse: bool, generator: Generator) -> LossValue:
        """Return the training loss of one direction on one batch.

        Args:
            batch: what `draw` returned, by default `Pairs` of shape (n, ...).
            reverse: the direction to train.
            generator: the source of every random draw of this step.

        Returns:
            A scalar, or a mapping of named scalars. The sum of a mapping is minimised, and each
            term is logged as `loss/NAME`.
        """
        return self.compute_loss(*self.draw_loss_inputs(batch, reverse, generator))

    def draw_loss_inputs(self, batch: Any, reverse: bool, generator: Generator) -> tuple[Any, ...]:
        """Draw every random number of the loss. The arguments are those of `loss`.

        Returns:
            The arguments of `compute_loss`. By default they are the batch, stratified times of
            shape (n,), standard normal noise of the shape of `batch.x_0`, and `reverse`.
        """
        noise = sample_normal_like(batch.x_0, generator)
        return batch, sample_times(self.time_sampler, noise, generator), noise, reverse

    def compute_loss(self, *args: Any, **kwargs: Any) -> LossValue:
        """Return the loss of `(batch, t, noise, reverse)`, or of what `draw_loss_inputs` returns.

        An implementation has static shapes, draws no random numbers and reads no tensor on the
        host, so that it can be compiled and recorded as a CUDA graph.
        """
        raise NotImplementedError

    def held_out_loss(self, batch: Pairs, reverse: bool, generator: Generator) -> LossValue:
        """Return the loss of a validation batch. The arguments and result are those of `loss`."""
        return self.loss(batch, reverse, generator)

    def simulate(self, x: Tensor, reverse: bool, generator: Generator) -> Pairs:
        """Transport samples with the current model.

        Args:
            x: the initial samples, (n, ...).
            reverse: the direction.
            generator: the source of the sampler's noise.

        Returns:
            `x`, paired with its terminal samples.
        """
        raise NotImplementedError

    def simulate_rows(
        self, pairs: Pairs, rows: Tensor, reverse: bool, generator: Generator
    ) -> Pairs:
        """Call `simulate` on the samples of `pairs.origin(reverse)` at the indices `rows`, (n,)."""
        return self.simulate(pairs.origin(reverse)[rows], reverse, generator)

    def after_step(self, step: int) -> None:
        """Run after the optimiser has taken step number `step`, counted from 0."""

    def on_phase_end(self) -> None:
        """Run after the last step of each phase of iterative matching."""

    def direction_state(self, reverse: bool) -> dict[str, Tensor]:
        """Return the tensors, not copies, that determine `simulate` in direction `reverse`."""
        return self.state_dict()

    def get_parameter_groups(self) -> list[Any]:
        """Return the trained parameters, or groups of them, as torch's optimisers take them."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def get_default_optimiser(self) -> Callable[..., Optimizer]:
        """Return the optimiser's constructor, which takes AdamW's arguments."""
        # Under mixed precision, Lightning cannot clip the gradients of a fused optimiser.
        is_clipped = self.optimisation.clip or self.trainer.gradient_clip_val
        return partial(AdamW, fused=not (is_clipped and "mixed" in self.trainer.precision))

    # Configuration by other classes

    def set_log_prefix(self, prefix: str) -> None:
        """Put `prefix` before the name of every metric that is logged later."""
        self._log.set_prefix(prefix)

    def set_direction_state(self, reverse: bool, state: Mapping[str, Tensor]) -> None:
        """Copy `state` into the tensors of `direction_state(reverse)`."""
        for name, tensor in self.direction_state(reverse).items():
            tensor.copy_(state[name])

    def mark_pretrained(self) -> None:
        """Record that the weights were trained before this fit, so they can generate pairs."""
        self.is_pretrained = True

    # Optimiser steps

    def configure_optimizers(self) -> Any:
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(
                "Every parameter has requires_grad=False, so there is nothing to train. "
                "Unfreeze at least one."
            )
        groups = self.get_parameter_groups()
        return self.optimisation.build(groups, self.phase_count, self.get_default_optimiser())

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        if max_norm := self.trainer.gradient_clip_val or self.optimisation.clip:
            self.clip_gradients(optimizer, max_norm, gradient_clip_algorithm)

    def on_fit_start(self) -> None:
        validate_trainer(self.trainer, self.total_steps, bool(self.validation and self.sampler))
        # The data is not a buffer, since DDP would broadcast it and checkpoints would store it.
        if self.sampler is not None:
            self.sampler.prepare(self.device, self.global_rank)

    def on_train_start(self) -> None:
        write_rows(self.history, self.loggers)
        # An optimiser hook runs before the callbacks, so they see an up-to-date weight average.
        self.trainer.optimizers[0].register_step_post_hook(self._on_optimiser_step)
        self._stop_if_finished()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        with fork_global_rng(device=self.device):
            if self.automatic_optimization:
                generator = self._reseed_step(batch_idx % self.trainer.accumulate_grad_batches)
                losses = self._sum_losses(batch, generator)
                self._log.add_losses(losses)
            else:
                for step_batch in batch if isinstance(batch, FusedBatches) else [batch]:
                    losses = self.compute_gradients(step_batch, self._reseed_step(0))
                    self._log.add_losses(losses)
                    self._step_optimiser()
        if not self.trainer.barebones:
            # A progress bar reads the value, which synchronises with the device.
            has_bar = self.trainer.progress_bar_callback is not None
            self.log(TOTAL_LOSS, losses[TOTAL_LOSS], prog_bar=has_bar, logger=False, batch_size=1)
        return losses[TOTAL_LOSS]

    def compute_gradients(self, batch: Any, generator: Generator) -> dict[str, Tensor]:
        """Replace the gradients by those of `batch`, and return its detached losses by name."""
        optimiser = self.trainer.optimizers[0]
        for group in optimiser.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        losses = self._sum_losses(batch, generator)
        with torch.autocast(self.device.type, enabled=False):
            self.manual_backward(losses[TOTAL_LOSS])
            if not self._has_gradient_scaler():
                self.configure_gradient_clipping(optimiser)
        return {name: loss.detach() for name, loss in losses.items()}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # Lightning calls this hook once it has unscaled the gradients of 16-mixed precision.
        if not self.automatic_optimization and self._has_gradient_scaler():
            self.configure_gradient_clipping(optimizer)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._stop_if_finished()

    def _reseed_step(self, accumulation_index: int) -> Generator:
        key = self.seed, self.global_rank, self.global_step, accumulation_index
        return reseed_global_generator(*key, device=self.device)

    def _sum_losses(self, batch: Any, generator: Generator) -> dict[str, Tensor]:
        batches = batch if isinstance(batch, Mapping) else dict.fromkeys(self.directions, batch)
        return _sum_by_name(self.loss(batches[reverse], reverse, generator) for reverse in batches)

    def _has_gradient_scaler(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def _step_optimiser(self) -> None:
        # Lightning's autocast spans the whole `training_step`, but the update needs float32.
        with torch.autocast(self.device.type, enabled=False):
            cast(Any, self.optimizers()).step()
        if scheduler := cast(Any, self.lr_schedulers()):
            scheduler.step()

    def _on_optimiser_step(self, *_: object) -> None:
        step = self.global_step
        self.after_step(step)
        completed_steps = step % self.optimisation.steps + 1
        log_interval = cast(Any, self.trainer).log_every_n_steps or DEFAULT_LOG_INTERVAL
        if completed_steps == self.optimisation.steps or completed_steps % log_interval == 0:
            message = f"Training diverged by step {step + 1}"
            means = {k: self.checked_mean(v, message) for k, v in self._log.pop_losses().items()}
            self.record(step=step + 1, **means)

    def _stop_if_finished(self) -> None:
        self.trainer.should_stop |= self.global_step >= self.total_steps

    # Metrics

    @property
    def history(self) -> list[HistoryRow]:
        """The logged rows. Each maps "step" and some metric names to their values."""
        return self._log.rows

    @property
    def log_prefix(self) -> str:
        """The text before each metric name."""
        return self._log.prefix

    def record(self, **values: float) -> None:
        """Log the metrics in `values`, at the current optimiser step unless they include `step`."""
        self._log.append_row(values.pop("step", self.global_step), values, self.loggers)

    def checked_mean(self, losses: list[Tensor], complaint: str) -> float:
        """Average losses over steps and ranks. This is training's only host synchronisation.

        Args:
            losses: one scalar for each step.
            complaint: the start of the error message.

        Returns:
            The mean.

        Raises:
            NumericalError: if the mean is not finite.
        """
        stacked = torch.stack([loss.to(self.device) for loss in losses])
        if not math.isfinite(mean := float(self.trainer.strategy.reduce(stacked.mean()))):
            raise NumericalError(f"{complaint}: the loss is {mean}. Lower lr, or raise eps.")
        return mean

    def validation_step(self, batch: Pairs, batch_idx: int) -> Tensor:
        generator = self.create_generator("held out", batch_idx)
        losses = _sum_by_name(self.held_out_loss(batch, r, generator) for r in self.directions)
        for name, loss in losses.items():
            self.log(
                f"val/{name}",
                loss,
                prog_bar=name == TOTAL_LOSS,
                logger=self.trainer.state.fn != "fit",  # In a fit, `record` logs it by step.
                sync_dist=True,
                batch_size=len(batch.x_0),
            )
        return losses[TOTAL_LOSS]

    def on_validation_end(self) -> None:
        metrics = {k: float(v) for k, v in self.trainer.callback_metrics.items() if "val/" in k}
        if metrics and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.record(**metrics)

    # Checkpoints

    def arguments(self) -> dict[str, Any]:
        return {"data": None, "optimisation": self.optimisation, "seed": self.seed}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # Every rank resumes from the file of rank 0, so pending losses are averaged over ranks.
        checkpoint |= self._log.get_state(self.trainer.strategy.reduce)
        checkpoint["phases"] = self.phase_count
        checkpoint["fused_steps"] = not self.automatic_optimization
        checkpoint["sampler"] = self.sampler.get_state() if self.sampler else []

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        lr_fraction = self.optimisation.share(checkpoint["global_step"], self.phase_count)
        migrate_module_checkpoint(checkpoint, self.phase_count, self.optimisation.lr * lr_fraction)
        self._log.load_state(checkpoint)
        if not self.has_trainer:
            self.phase_count = int(checkpoint["phases"])
        elif checkpoint["global_step"] and "loops" in checkpoint:
            # Lightning counts manual and automatic steps separately, so the mode cannot change.
            self.automatic_optimization = not checkpoint["fused_steps"]
        if self.sampler and checkpoint["sampler"]:
            self.sampler.load_state(checkpoint["sampler"])


def _sum_by_name(values: Iterable[LossValue]) -> dict[str, Tensor]:
    """Return the sum of all losses as "loss", and the sum of each named term as "loss/NAME"."""
    sums: dict[str, Tensor] = {}

    def add_term(name: str, term: Tensor) -> None:
        sums[name] = sums[name] + term if name in sums else term

    for value in values:
        if isinstance(value, Mapping):
            for name, term in value.items():
                add_term(TOTAL_LOSS, term)
                add_term(f"{TOTAL_LOSS}/{name}", term)
        else:
            add_term(TOTAL_LOSS, value)
    return sums
