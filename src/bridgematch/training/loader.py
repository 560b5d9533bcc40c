"""The data loaders of a module that holds its own data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Generator

from bridgematch.data.samplers import Pairing, PairSampler
from bridgematch.maths.pairs import Pairs

VALIDATION_SAMPLE_COUNT = 4096
MAX_VALIDATION_BATCHES = 16


class FusedBatches(list[Any]):
    """The batches of several consecutive optimiser steps, already on the module's device."""


@dataclass
class StepLoader:
    """A loader whose batches depend only on the optimiser step, so it has no state to save.

    Attributes:
        iterate_batches: returns the batches from the current step to the end of the fit.
        batch_count: the number of batches in the whole fit. Without a length, Lightning would
            prefetch a batch from the pairs of the previous phase.
    """

    iterate_batches: Callable[[], Iterator[Any]]
    batch_count: int

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Any]:
        return self.iterate_batches()

    def state_dict(self) -> dict[str, Any]:
        """Return an empty state. Lightning resumes mid-epoch only if a loader has this method."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do nothing, since the position follows from the trainer's step."""


class ValidationLoader(list[Pairs]):
    """A list of batches. Lightning would treat a plain list as a list of loaders."""


def create_validation_loader(
    pairs: Pairs,
    pairing: Pairing | None,
    batch_size: int,
    create_generator: Callable[..., Generator],
) -> ValidationLoader:
    """Draw a fixed set of validation batches.

    Args:
        pairs: the held-out samples, on the module's device.
        pairing: the training pairing. Only one block is solved, and it is never refreshed.
        batch_size: the number of pairs in each batch.
        create_generator: returns a seeded generator for a given purpose.

    Returns:
        Batches that hold about `VALIDATION_SAMPLE_COUNT` pairs in total.
    """
    sampler = PairSampler(pairs, pairing and Pairing(pairing.coupling, pairing.block))
    batch_count = min(-(-VALIDATION_SAMPLE_COUNT // batch_size), MAX_VALIDATION_BATCHES)
    return ValidationLoader(
        sampler.draw_pairs(batch_size, index, create_generator) for index in range(batch_count)
    )
