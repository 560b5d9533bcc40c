"""The part of a Lightning module that supplies its batches, from its own data or from a loader."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Generator

from bridgematch.data.samplers import Pairing, PairSampler
from bridgematch.errors import InputError
from bridgematch.maths.pairs import Pairs
from bridgematch.runtime.randomness import create_generator
from bridgematch.training.loader import FusedBatches, StepLoader, create_validation_loader
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.stored import StoredModule


class BatchingModule(StoredModule):
    """Draws the batches of each phase of a `MatchingModule`, whose arguments it takes.

    Attributes:
        directions: the directions that the current phase trains.
        samplers: the source of the current phase's batches, by direction.
        teachers: for each direction that trains on generated pairs, the direction that generated
            them.
        phase_count: the number of phases, each of `optimisation.steps` steps.
        max_fused_steps: an upper limit on the optimiser steps in one `training_step`.
    """

    max_fused_steps: ClassVar[float] = math.inf

    def __init__(
        self,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        seed: int = 0,
        pairing: Pairing | None = None,
        validation: Pairs | None = None,
    ) -> None:
        super().__init__()
        self.sampler = PairSampler(data, pairing) if isinstance(data, Pairs) else data
        self.optimisation, self.seed = optimisation, seed
        self.automatic_optimization = optimisation.steps_per_execution == 1
        self.pairing, self.validation = pairing, validation
        self.phase_count, self.refresh_interval = 1, optimisation.steps
        self.directions: tuple[bool, ...] = (False,)
        self.samplers = {False: self.sampler} if self.sampler else {}
        self.teachers: dict[bool, bool] = {}

    # Configuration by other classes

    def set_steps_per_execution(self, count: int) -> None:
        """Take up to `count` optimiser steps in each `training_step`."""
        self.optimisation = replace(self.optimisation, steps_per_execution=count)
        self.automatic_optimization = count == 1

    def set_validation_data(self, pairs: Pairs | None) -> None:
        """Compute `val/loss` on the held-out samples `pairs`, or skip validation if None."""
        self.validation = pairs

    def set_phases(self, phase_count: int, refresh_interval: int | None = None) -> None:
        """Train for `phase_count` phases, whose pairs change every `refresh_interval` steps."""
        self.phase_count = phase_count
        self.refresh_interval = refresh_interval or self.optimisation.steps

    def set_directions(self, directions: Sequence[bool]) -> None:
        """Train `directions` on the current batches."""
        self.directions = tuple(directions)

    def set_teachers(self, teachers: Mapping[bool, bool]) -> None:
        """Record, for each direction that trains on generated pairs, which one generated them."""
        self.teachers = dict(teachers)

    def train_on(self, pairs: dict[bool, Pairs]) -> None:
        """From the next step on, train each direction in `pairs` on its own pairs."""
        self.directions = tuple(pairs)
        self.samplers = {
            reverse: self.sampler
            if self.sampler and direction_pairs is self.data
            else PairSampler(direction_pairs, self.pairing)
            for reverse, direction_pairs in pairs.items()
        }

    def release_training_pairs(self) -> None:
        """Free the memory of the current pairs. Call `train_on` before the next step."""
        self.samplers = {}

    # Batches

    @property
    def data(self) -> Pairs:
        """The training samples. For a stream, they are those of the current buffer."""
        if self.sampler is None:
            raise InputError(
                "The module was created with data=None. Pass data=Pairs(...) to its constructor, "
                "or pass a loader to Trainer.fit."
            )
        return self.sampler.pairs

    @property
    def total_steps(self) -> int:
        """The number of optimiser steps in all phases together."""
        return self.optimisation.steps * self.phase_count

    @property
    def batch_rows(self) -> int:
        """The number of pairs that are drawn for each batch."""
        return self.optimisation.batch_size

    def create_generator(self, *purpose: object) -> Generator:
        """Return a generator on the module's device, seeded by the seed, `purpose` and the rank."""
        return create_generator(self.seed, *purpose, self.global_rank, device=self.device)

    def get_active_samplers(self) -> list[PairSampler]:
        """Return the samplers that `draw` reads."""
        return list(self.samplers.values())

    def draw(self, position: int) -> Pairs | dict[bool, Pairs]:
        """Return batch number `position`, or one per direction if two train on different pairs."""
        batches = {
            reverse: sampler.draw_pairs(self.batch_rows, position, self.create_generator)
            for reverse, sampler in self.samplers.items()
        }
        return batches if len(batches) > 1 else batches.popitem()[1]

    def adopt(self, batch: Pairs, generator: Generator) -> Pairs:
        """Return a training batch for a `batch` from the caller's loader, coupled by `pairing`."""
        return self._apply_pairing(batch, generator)

    def train_dataloader(self) -> StepLoader:
        self.sample_shape = self.data.x_0.shape[1:]
        batch_count = self.total_steps * self.trainer.accumulate_grad_batches
        return StepLoader(self._iterate_batches, batch_count)

    def val_dataloader(self) -> Iterable[Any]:
        """Return the same batches at every call, so that their losses can be compared."""
        if self.validation is None:
            return iter(())  # Lightning would warn about an empty list.
        pairs = self.validation.to(self.device)
        return create_validation_loader(pairs, self.pairing, self.batch_rows, self.create_generator)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, FusedBatches):
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if _is_prepared_batch(batch):
            return batch
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise InputError(
                f"The loader yielded a {type(batch).__name__} that is not a pair of batches. "
                "It must yield (x_0, x_1)."
            )
        if self.template:
            raise InputError(
                "This module comes from bm.fit and expects normalised samples, which a loader does "
                "not yield. Continue training with bm.fit(start_from=module.bridge())."
            )
        dtype = next(self.parameters()).dtype
        pairs = Pairs(batch[0].to(dtype), batch[1].to(dtype), len(batch[0]) == len(batch[1]))
        self.sample_shape = pairs.x_0.shape[1:]
        if not self.trainer.training:
            return self._apply_pairing(pairs, self.create_generator("held out"))
        position = self.trainer.fit_loop.total_batch_idx + 1
        if self.teachers:  # This phase trains on generated pairs, and ignores the loader's.
            return self.draw(position)
        return self.adopt(pairs, self.create_generator("loader", position))

    def _apply_pairing(self, batch: Pairs, generator: Generator) -> Pairs:
        if self.pairing is None:
            return batch
        source_indices, target_indices = self.pairing.coupling(batch.x_0, batch.x_1, generator)
        return Pairs(batch.x_0[source_indices], batch.x_1[target_indices])

    def _iterate_batches(self) -> Iterator[Any]:
        while (step := self.global_step) < self.total_steps:
            if self.automatic_optimization:
                count = self.trainer.accumulate_grad_batches
                yield from map(self.draw, range(step * count, (step + 1) * count))
            else:
                yield FusedBatches(
                    map(self.draw, range(step, step + self._count_fused_steps(step)))
                )

    def _count_fused_steps(self, step: int) -> int:
        """Return how many steps can follow `step` before a callback or the trainer has to act."""
        step_in_phase = step % self.optimisation.steps
        limits = [
            self.optimisation.steps_per_execution,
            self.max_fused_steps,
            self.optimisation.steps - step_in_phase,
            self.refresh_interval - step_in_phase % self.refresh_interval,
            *(s.count_available_batches(self.batch_rows, step) for s in self.get_active_samplers()),
        ]
        if self.trainer.max_steps > 0:
            limits.append(self.trainer.max_steps - step)
        return int(min(limits))


def _is_prepared_batch(batch: Any) -> bool:
    """Return whether `batch` needs no conversion, unlike the `(x_0, x_1)` of a caller's loader."""
    if isinstance(batch, Mapping):
        return batch.keys() == {False, True}
    return type(batch).__module__.startswith("bridgematch.")
