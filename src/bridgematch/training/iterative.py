"""Iterative matching: train, regenerate the pairs with the trained model, and train again.

One callback serves Reflow, DSB, DSBM, α-DSBM, staged Light SBB and the exact-map studies. At the
end of a phase, each direction that was trained goes through

    generate → perturb → measure → project onto the true marginal → mix in independent pairs,

and the next phase trains on the result. The phase is a function of the global step, so a run can
resume at any step. A checkpoint stores the weights that generated the pairs, and not the pairs.
"""

from dataclasses import dataclass, replace
from typing import Any, TypedDict, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Generator, Tensor

from bridgematch.data.samplers import PairSampler
from bridgematch.errors import InputError
from bridgematch.maths.marginal_projection import MarginalProjection
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.perturbations import Perturbation
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.runtime.randomness import sample_balanced_indices
from bridgematch.training.matching import MatchingModule
from bridgematch.training.schedules import Schedule
from bridgematch.transforms.scaling import Scaling

MAX_MEASURED_SAMPLES = 4000
MAX_MEASURED_NUMEL = 2**25  # of each tensor of a `Marginal`, which is in float64
PROJECTION_SAMPLES_PER_PAIR = 4  # real samples that define the target of a marginal projection


@dataclass(frozen=True)
class Marginal:
    """The samples that one direction generated in one iteration, before any correction.

    Attributes:
        iteration: counted from 1.
        reverse: the direction that generated them.
        samples: the terminal samples, (n, ...), in the data's units.
        origins: the initial sample of each, (n, ...), in the data's units.
    """

    iteration: int
    reverse: bool
    samples: Tensor
    origins: Tensor

    @property
    def time_index(self) -> int:
        """0 if the samples approximate the source, and 1 if they approximate the target."""
        return 0 if self.reverse else 1


class _GenerationRecord(TypedDict):
    """What determines one direction's resampled pairs. Checkpoints store these keys."""

    step: int
    weights: dict[str, Tensor]
    feed: list[int]  # the state of the module's sampler


class IterativeMatching(Callback):
    """Runs several iterations of a schedule within one `Trainer.fit`.

    After each phase, it calls `on_marginal(module, marginal)` on every callback that has it.

    Args:
        schedule: the directions that each phase trains, and whose pairs they train on.
        iterations: the number of passes through the schedule.
        pairs: the number of pairs that each rank generates at a time.
        resample: generate from real samples, rather than from the endpoints of the current pairs.
        refresh: the number of steps after which generated pairs are replaced within a phase.
        perturbation: an artificial error, for studies of error accumulation.
        anchor: projects generated endpoints onto the true marginal before they are trained on.
        mix: the fraction of generated pairs that independent pairs of real samples replace.
        scaling: maps the data's units to the module's coordinates. Perturbations and marginals are
            in the data's units.
        warm: generate the first pairs with the module, which has already been trained.

    Attributes:
        generated: the current pairs, by the direction that generated them.
    """

    def __init__(
        self,
        schedule: Schedule,
        iterations: int,
        pairs: int = 10_000,
        resample: bool = True,
        refresh: int | None = None,
        perturbation: Perturbation | None = None,
        anchor: MarginalProjection | None = None,
        mix: float = 0.0,
        scaling: Scaling | None = None,
        warm: bool = False,
    ) -> None:
        self.schedule, self.iterations, self.pair_count = schedule, iterations, pairs
        self.resample, self.refresh, self.anchor, self.mix = resample, refresh, anchor, mix
        self.perturbation, self.scaling, self.warm = perturbation, scaling, warm
        self.generated: dict[bool, Pairs] = {}
        self._records: dict[bool, _GenerationRecord] = {}
        self._step = 0

    def attach(self, module: MatchingModule) -> None:
        """Set the number of phases of `module`. `Trainer.fit` also calls this."""
        if module.sampler is None:
            raise InputError(
                "IterativeMatching generates pairs from real samples, but the module has "
                "data=None. Pass data=Pairs(...) to its constructor."
            )
        self.module = module
        module.set_phases(self.iterations * len(self.schedule.cycle), self.refresh)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.attach(cast(MatchingModule, pl_module))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        if self._step == 0 and (self.warm or self.schedule.from_reference):
            for reverse in self.schedule.get_directions(0):
                teacher = self.schedule.get_teacher_direction(reverse)
                self.generated[teacher] = self._generate_and_record(teacher)
        for reverse in self._records.keys() - self.generated.keys():
            self.generated[reverse] = self._regenerate_from_record(reverse)
        self._install_training_pairs()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._step:  # Gradients are still being accumulated.
            return
        self._step, module = trainer.global_step, self.module
        phase, step_in_phase = divmod(self._step - 1, module.optimisation.steps)
        is_phase_end = step_in_phase + 1 == module.optimisation.steps
        if is_phase_end:
            module.on_phase_end()
        if is_phase_end or (self.generated and (step_in_phase + 1) % module.refresh_interval == 0):
            self._replace_generated_pairs(phase, measure=is_phase_end)
            self._install_training_pairs()

    def state_dict(self) -> dict[str, Any]:
        """Return the generation records, and every rank's pairs that those cannot reproduce."""
        sampler_state, trainer = self._sampler.get_state(), self.module.trainer
        records = {
            reverse: record
            for reverse, record in self._records.items()
            if self.resample and record["feed"] == sampler_state
        }
        local_pairs = {
            reverse: _serialise_pairs(pairs)
            for reverse, pairs in self.generated.items()
            if reverse not in records
        }
        pairs_by_rank = [local_pairs] * trainer.world_size
        if local_pairs and trainer.world_size > 1:  # Lightning saves only the state of rank 0.
            destination = pairs_by_rank if trainer.is_global_zero else None
            torch.distributed.gather_object(local_pairs, destination)
        return {"pairs": pairs_by_rank, "makings": records}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = self.module.trainer
        if len(state_dict["pairs"]) != trainer.world_size:
            raise InputError(
                f"This run was started with {len(state_dict['pairs'])} process(es), and cannot "
                f"be resumed with {trainer.world_size}. Use the same devices and nodes."
            )
        self._records = state_dict.get("makings", {})
        self.generated = {
            reverse: _deserialise_pairs(state).to(trainer.strategy.root_device)
            for reverse, state in state_dict["pairs"][trainer.global_rank].items()
        }

    @property
    def _sampler(self) -> PairSampler:
        return cast(PairSampler, self.module.sampler)

    def _replace_generated_pairs(self, phase: int, measure: bool) -> None:
        """Generate new pairs with each direction that `phase` trains."""
        self._sampler.advance()
        directions, data = self.schedule.get_directions(phase), self.module.data
        if self.resample and self._step < self.module.total_steps:  # Free the memory first.
            self.module.release_training_pairs()
            for reverse in {*directions, *map(self.schedule.get_teacher_direction, directions)}:
                self.generated.pop(reverse, None)
        new_pairs = {reverse: self._generate_and_record(reverse, measure) for reverse in directions}
        self.generated = {r: p for r, p in (self.generated | new_pairs).items() if p is not data}
        self._records = {r: self._records[r] for r in self.generated.keys() & self._records}

    def _generate_and_record(self, reverse: bool, measure: bool = False) -> Pairs:
        state = self.module.direction_state(reverse)
        self._records[reverse] = _GenerationRecord(
            step=self._step,
            weights={name: x.to("cpu", copy=True) for name, x in state.items()},
            feed=self._sampler.get_state(),
        )
        return self._generate_pairs(reverse, self._step, measure)

    def _regenerate_from_record(self, reverse: bool) -> Pairs:
        """Reproduce the pairs of a resumed run, with the weights that first generated them."""
        record = self._records[reverse]
        current = {name: x.clone() for name, x in self.module.direction_state(reverse).items()}
        self.module.set_direction_state(reverse, record["weights"])
        pairs = self._generate_pairs(reverse, record["step"], measure=False)
        self.module.set_direction_state(reverse, current)
        return pairs

    def _install_training_pairs(self) -> None:
        """Give the module the pairs for its next step."""
        if self._step >= self.module.total_steps:
            return
        phase = self._step // self.module.optimisation.steps
        directions = self.schedule.get_directions(phase)
        teachers = {reverse: self.schedule.get_teacher_direction(reverse) for reverse in directions}
        self.module.train_on({r: self._perturb_targets(r, phase) for r in directions})
        self.module.set_teachers({r: t for r, t in teachers.items() if t in self.generated})

    def _get_training_pairs(self, reverse: bool) -> Pairs:
        """Return the pairs of this direction's teacher, or the data if it has generated none."""
        return self.generated.get(self.schedule.get_teacher_direction(reverse), self.module.data)

    def _generate_pairs(self, reverse: bool, step: int, measure: bool) -> Pairs:
        module = self.module
        if step == 0:
            generator = module.create_generator("reference", reverse)
            return self._simulate_pairs(reverse, self.pair_count, generator)
        iteration = self.schedule.get_iteration((step - 1) // module.optimisation.steps)
        generator = module.create_generator("pairs", step, reverse)
        count = self.pair_count
        if not module.trains_on_generated_pairs:  # They are generated only to be measured.
            count = min(count, MAX_MEASURED_SAMPLES)
        pairs = self._simulate_pairs(reverse, count, generator)
        pairs = self._perturb_outputs(pairs, reverse, iteration, generator)
        if measure:
            self._report_marginal(pairs, reverse, iteration)
        if not module.trains_on_generated_pairs:
            pairs = self._perturb_outputs(module.data, reverse, iteration, generator)
        return self._mix_independent_pairs(
            self._project_pairs(pairs, reverse, generator), generator
        )

    def _simulate_pairs(self, reverse: bool, count: int, generator: Generator) -> Pairs:
        pairs = self.module.data if self.resample else self._get_training_pairs(reverse)
        indices = pairs.sample_indices(reverse, count, generator)
        return self.module.simulate_rows(pairs, indices, reverse, generator)

    def _report_marginal(self, pairs: Pairs, reverse: bool, iteration: int) -> None:
        """Log the moments of the generated samples, and pass the samples to the callbacks."""
        count = max(2, MAX_MEASURED_NUMEL // pairs.x_0[0].numel())
        samples = self._denormalise(pairs.get_destination(reverse)[:count], reverse)
        origins = self._denormalise(pairs.origin(reverse)[:count], not reverse)
        marginal = Marginal(iteration, reverse, samples, origins)
        moments = {"mean": samples.mean(), "variance": samples.var(0).mean()}
        metrics = {f"marginal{marginal.time_index}/{k}": float(v) for k, v in moments.items()}
        self.module.record(iteration=iteration, **metrics)
        for callback in cast(Any, self.module.trainer).callbacks:
            if hasattr(callback, "on_marginal"):
                callback.on_marginal(self.module, marginal)

    def _perturb_outputs(
        self, pairs: Pairs, reverse: bool, iteration: int, generator: Generator
    ) -> Pairs:
        size = self.perturbation.get_size(reverse, iteration) if self.perturbation else None
        if self.perturbation is None or size is None:
            return pairs
        x = self._denormalise(pairs.get_destination(reverse), reverse)
        x = self.perturbation.perturb_output(x, size, generator)
        return _replace_terminal_samples(pairs, reverse, self._normalise(x, reverse))

    def _perturb_targets(self, reverse: bool, phase: int) -> Pairs:
        """Return this direction's training pairs, with any contamination of their targets."""
        pairs, iteration = self._get_training_pairs(reverse), self.schedule.get_iteration(phase)
        if self.perturbation is None or self.perturbation.get_size(reverse, iteration) is None:
            return pairs
        targets = self.perturbation.perturb_target(
            self._denormalise(pairs.origin(reverse), not reverse),
            self._denormalise(pairs.get_destination(reverse), reverse),
            reverse,
            iteration,
            self.module.create_generator("contaminate", phase, reverse),
        )
        return pairs.with_destination(reverse, self._normalise(targets, reverse))

    def _project_pairs(self, pairs: Pairs, reverse: bool, generator: Generator) -> Pairs:
        """Move the terminal samples onto the true marginal, if there is an `anchor`."""
        if self.anchor is None or pairs is self.module.data:
            return pairs
        real = self.module.data.get_destination(reverse)
        count = min(len(real), PROJECTION_SAMPLES_PER_PAIR * self.pair_count)
        real = real[sample_balanced_indices(real, count, generator)]
        projected = self.anchor(pairs.get_destination(reverse), real, generator)
        return _replace_terminal_samples(pairs, reverse, projected)

    def _mix_independent_pairs(self, pairs: Pairs, generator: Generator) -> Pairs:
        count, data = round(self.mix * len(pairs.x_0)), self.module.data
        if not (pairs.paired and count):
            return pairs
        x_0, x_1 = (
            torch.cat([real[sample_balanced_indices(real, count, generator)], generated[count:]])
            for real, generated in ((data.x_0, pairs.x_0), (data.x_1, pairs.x_1))
        )
        return replace(pairs, x_0=x_0, x_1=x_1)

    def _denormalise(self, z: Tensor, reverse: bool) -> Tensor:
        """Convert terminal samples of the direction `reverse` to the data's units."""
        if self.scaling is None:
            return z
        return self.scaling.inverse(z.view(-1, *self.scaling.source_mean.shape), float(not reverse))

    def _normalise(self, x: Tensor, reverse: bool) -> Tensor:
        """Convert terminal samples of the direction `reverse` to the module's coordinates."""
        if self.scaling is None:
            return x
        data = self.module.data.x_0
        return self.scaling.normalise(x, float(not reverse), data.dtype).view(-1, *data.shape[1:])


def _serialise_pairs(pairs: Pairs) -> dict[str, Any]:
    pairs = pairs.to(torch.device("cpu"))
    return {
        "x_0": pairs.x_0,
        "x_1": pairs.x_1,
        "paired": pairs.paired,
        "path": pairs.path,
        "labels": pairs.labels,
        "condition": pairs.condition,
    }


def _deserialise_pairs(state: dict[str, Any]) -> Pairs:
    labels, condition = state.get("labels"), state.get("condition")
    return Pairs(state["x_0"], state["x_1"], state["paired"], state["path"], labels, condition)


def _replace_terminal_samples(pairs: Pairs, reverse: bool, x: Tensor) -> Pairs:
    """Return `pairs` ending at `x`. Stored paths get a correction that is linear in time."""
    if pairs.path is not None:
        t = x.new_tensor(create_time_grid(len(pairs.path) - 1)).view(-1, *[1] * x.ndim)
        correction = (1 - t if reverse else t) * (x - pairs.get_destination(reverse))
        pairs = replace(pairs, path=pairs.path + correction)
    return pairs.with_destination(reverse, x)
