"""Distillation: regression of a `DistilledSampler` on trajectories of the fitted model's solver.

The teacher and the student receive the same Brownian increments, so the distilled sampler of an
SDE keeps its noise, and with it the coupling. The loss is the distance between their next states,
and not its square: where trajectories diverge, their mean would lie between the modes.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from lightning.pytorch import Trainer
from torch import Generator, Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from bridgematch.data.samplers import PairSampler
from bridgematch.maths.fields import Fields
from bridgematch.maths.guidance import bind_condition
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.reference_process import ReferenceProcess
from bridgematch.maths.solvers import DEFAULT_SOLVER, is_adaptive
from bridgematch.runtime.randomness import (
    create_generator,
    fork_global_rng,
    sample_balanced_indices,
    sample_indices,
)
from bridgematch.training.execution import Execution
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.progress import track_steps

# A trajectory costs far more than an optimiser step on it, so each transition is used repeatedly.
STEPS_PER_TRAJECTORY_BATCH, USES_PER_TRANSITION = 64, 8
SQUARED_DISTANCE_OFFSET = 1e-4  # keeps the loss differentiable at zero distance


@dataclass(frozen=True)
class Distillation:
    """The settings of distillation.

    Attributes:
        calls: the distilled sampler's number of network evaluations for each sample.
        steps: the optimiser steps for each direction, after training.
        steps_for_pairs: if set, iterative matching also distils a sampler in this many steps
            whenever it generates pairs.
    """

    calls: int
    steps: int
    steps_for_pairs: int | None = None


class TeacherModule(Protocol):
    """The members of `VelocityModule` that distillation uses."""

    fields: Fields
    average: Fields
    optimisation: Optimisation
    execution: Execution

    @property
    def trainer(self) -> Trainer: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def sampler(self) -> PairSampler | None: ...

    @property
    def data(self) -> Pairs: ...

    def get_default_optimiser(self) -> Callable[..., Optimizer]: ...

    def carried(self, dynamics: Any, x: Tensor, condition: Any, /, *arguments: Any) -> Tensor: ...


class _Trajectories(NamedTuple):
    states: Tensor  # (calls + 1, n, ...), the teacher's states on the student's time grid
    increments: Tensor  # (calls, n, ...), the Brownian increments between them
    condition: Tensor | None  # (n, ...)


class DistillationTrainer:
    """Fits `sampler`, which starts from the module's averaged weights, to those same weights.

    Args:
        module: the trained module. Parameters that are frozen in it stay frozen.
        calls: the sampler's number of network evaluations for each sample.
    """

    def __init__(self, module: TeacherModule, calls: int) -> None:
        module.fields.zero_grad()
        self.module, self.sampler = module, module.fields.undistilled(calls)
        for network, teacher in zip(self.sampler.networks, module.average.networks, strict=False):
            network.load_state_dict(teacher.state_dict())
            if module.execution.compile:
                network.compile()

    def fit_direction(
        self, reverse: bool, steps: int, generator: Generator, pairs: Pairs | None = None
    ) -> list[Tensor]:
        """Train the network of one direction.

        Args:
            reverse: the direction.
            steps: the number of optimiser steps.
            generator: the source of all random draws.
            pairs: the samples that trajectories start from; by default, the training data.

        Returns:
            The losses of the last steps, as scalars on the device.
        """
        module, trainer, losses = self.module, self.module.trainer, list[Tensor]()
        parameters = [p for p in self.sampler.networks[reverse].parameters() if p.requires_grad]
        optimisation = replace(module.optimisation, steps=steps)
        decay = partial(LambdaLR, lr_lambda=partial(optimisation.share, phases=1))
        (optimiser,), (schedule,) = replace(optimisation, scheduler=decay).build(
            parameters, 1, module.get_default_optimiser()
        )
        buffers = self._iterate_training_data() if pairs is None else itertools.repeat(pairs)
        trajectory_batches = self._simulate_teacher(buffers, reverse, generator)
        times = parameters[0].new_tensor(self.sampler.get_time_grid(reverse))
        uses_bfloat16 = "bf16" in trainer.precision
        with fork_global_rng(generator.initial_seed(), device=module.device):
            for step in track_steps(range(steps), "distilling", trainer):
                if step % STEPS_PER_TRAJECTORY_BATCH == 0:
                    trajectories = next(trajectory_batches)
                with torch.autocast(module.device.type, torch.bfloat16, uses_bfloat16):
                    loss = self._compute_loss(trajectories, times, reverse, generator)
                loss.backward()
                if trainer.world_size > 1:
                    for gradient in (p.grad for p in parameters if p.grad is not None):
                        torch.distributed.all_reduce(gradient.div_(trainer.world_size))
                if max_norm := trainer.gradient_clip_val or optimisation.clip:
                    torch.nn.utils.clip_grad_norm_(parameters, max_norm)
                optimiser.step()
                optimiser.zero_grad()
                schedule["scheduler"].step()
                losses = [*losses[1 - STEPS_PER_TRAJECTORY_BATCH :], loss.detach()]
        return losses

    def _compute_loss(
        self, trajectories: _Trajectories, times: Tensor, reverse: bool, generator: Generator
    ) -> Tensor:
        """Return the mean distance to the teacher, over a batch of random transitions."""
        states, increments, condition = trajectories
        batch_size = self.module.optimisation.batch_size
        interval = sample_indices(increments, batch_size, generator)
        index = sample_indices(increments[0], batch_size, generator)
        sampler = bind_condition(self.sampler, None if condition is None else condition[index])
        predicted = sampler.advance_states(
            states[interval, index],
            increments[interval, index],
            states[0, index],
            times[interval],
            times[interval + 1],
            reverse,
        )
        squared_errors = (predicted - states[interval + 1, index]).square().flatten(1).mean(1)
        return (squared_errors + SQUARED_DISTANCE_OFFSET).sqrt().mean()

    def _simulate_teacher(
        self, buffers: Iterator[Pairs], reverse: bool, generator: Generator
    ) -> Iterator[_Trajectories]:
        """Yield batches of the teacher's trajectories, from the samples of each buffer in turn."""
        module, sampler, teacher = self.module, self.sampler, self.module.average
        batch_count = -(-STEPS_PER_TRAJECTORY_BATCH // (USES_PER_TRANSITION * sampler.calls))
        count, times = batch_count * module.optimisation.batch_size, sampler.get_time_grid(reverse)
        brownian_motion = ReferenceProcess(sampler.eps, teacher.solver_steps)
        # An adaptive SDE solver draws noise that a fixed-step solve cannot reproduce.
        solver = DEFAULT_SOLVER if sampler.eps and is_adaptive(teacher.solver) else None
        batch_numbers = itertools.count()
        for pairs in buffers:
            x = pairs.origin(reverse)
            order = sample_balanced_indices(x, count * max(1, len(x) // count), generator)
            for indices in order.split(count):
                # With the same seed, the solve without a drift reveals the teacher's noise.
                key = generator.initial_seed(), next(batch_numbers)
                first, second = (create_generator(*key, device=x.device) for _ in range(2))
                x_0, condition = x[indices], pairs.get_condition(indices)
                states = module.carried(
                    teacher, x_0, condition, times, reverse, first, None, solver
                )
                noise = module.carried(brownian_motion, 0 * x_0, None, times, reverse, second)
                yield _Trajectories(states, noise.diff(dim=0), condition)

    def _iterate_training_data(self) -> Iterator[Pairs]:
        """Yield the module's samples; for a stream, each buffer in turn."""
        while True:
            yield self.module.data
            assert self.module.sampler
            self.module.sampler.advance()
