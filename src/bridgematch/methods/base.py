"""`Method`, the interface of a family of methods: from settings and data to a Lightning module."""

import math
import time
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback

from bridgematch import methods
from bridgematch.bridges.model import Model
from bridgematch.bridges.segment import Segment
from bridgematch.data.noise import NoiseSource
from bridgematch.data.samplers import Pairing, PairSampler, StreamSampler
from bridgematch.data.streams import PairStream
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.perturbations import Perturbation
from bridgematch.methods import budget
from bridgematch.methods.iteration import create_drift_guard, create_iterative_matching
from bridgematch.methods.settings import MethodSettings
from bridgematch.potentials.optimality import Optimality
from bridgematch.runtime.discovery import find_registered_class
from bridgematch.runtime.randomness import CPU
from bridgematch.schema import Config
from bridgematch.training.matching import MatchingModule
from bridgematch.transforms.scaling import Scaling

MIN_STEPS_FROM_SCRATCH = 50
# The range of ε over the data's variance, outside which float64 cannot represent the logits
MIN_RELATIVE_EPS, MAX_RELATIVE_EPS = 1e-8, 1e8


@dataclass(frozen=True)
class Task:
    """The data and the resources for fitting one segment. Its samples are not yet normalised.

    Attributes:
        pairs: The training latents of both endpoints.
        seed: The root of the segment's random streams.
        validation: The held-out latents of both endpoints.
        stream: An endless source of further samples like `pairs`.
        initial_segment: The segment to fine-tune.
        perturbation: An error to inject into an iterative method.
        device: The device that will train the module.
        time_budget: The seconds of training.
        noise_source: Whether `pairs.x_0` is a sample of N(0, I).
        times: The caller's times of the two endpoints.
    """

    pairs: Pairs
    seed: int
    validation: Pairs | None = None
    stream: PairStream | None = None
    initial_segment: Segment | None = None
    perturbation: Perturbation | None = None
    device: torch.device = CPU
    time_budget: float | None = None
    noise_source: bool = False
    times: tuple[float, float] = (0.0, 1.0)


class Method[S: MethodSettings](ABC):
    """The base of a family of methods.

    Construction checks the settings against the data, chooses a value for each null setting, and
    builds the Lightning module. A subclass sets `family` and `Settings`, and implements `resolve`
    and `build`. Any module under `bridgematch.methods` that defines one is found automatically.

    Args:
        settings: The method's settings, which may contain nulls.
        task: The data of one segment.

    Attributes:
        family: The name by which a method's YAML file selects the subclass.
        Settings: The class of the family's settings.
        inherited_settings: The keys that `start_from` decides.
        keeps_geometry: Whether `standardise` defaults to False even for a table.
        supports_time_budget: Whether every step takes the same time, as `time_budget` requires.
        dtype: The type of the normalised samples.
        settings: The resolved settings, without nulls.
        rows: The training samples, before normalisation.
        scaling: The normalisation, which `inside` applies.
        module: The module for a `Trainer` to fit.
        callbacks: The callbacks that the `Trainer` needs.
        min_steps: The number of steps below which the fit is reported as cut short.
        optimality: The duality diagnostics, which a mixture has after `finish`.
    """

    family: ClassVar[str]
    Settings: ClassVar[type[MethodSettings]]
    families: ClassVar[dict[str, type["Method[Any]"]]] = {}
    inherited_settings: ClassVar[tuple[str, ...]] = ()
    keeps_geometry: ClassVar[bool] = False
    supports_time_budget: ClassVar[bool] = False
    dtype = torch.float32
    optimality: Optimality | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Method.families.setdefault(cls.family, cls)

    @staticmethod
    def get_family_class(family: object) -> type["Method[Any]"]:
        """Return the subclass whose name is `family`, from any module of this package."""
        return find_registered_class("family", family, Method.families, methods)

    def __init__(self, settings: S, task: Task) -> None:
        self.settings, self.task = settings, task
        self.min_steps = 0 if task.initial_segment else MIN_STEPS_FROM_SCRATCH
        pairs = self.prepared(task.pairs)
        self.scaling = self.fit_scaling(pairs)
        _check_eps(settings.eps, self.scaling.scale**2)
        self.rows, guard = create_drift_guard(pairs, settings, task.seed)
        self.compute_scale = budget.ComputeScale(budget.DEFAULT_COMPUTE_RATIOS[task.device.type])
        if task.time_budget:
            self._apply_time_budget(task.time_budget)
        self.settings = self.resolve()
        self.module = self.build()
        self.module.set_validation_data(
            task.validation and self.prepare_and_normalise(task.validation)
        )
        self.callbacks: list[Callback] = []
        iterative_matching = create_iterative_matching(
            self.settings, self.scaling, task.perturbation, self.generates_initial_pairs
        )
        if iterative_matching:
            iterative_matching.attach(self.module)
            self.callbacks = [iterative_matching, guard] if guard else [iterative_matching]

    @abstractmethod
    def resolve(self) -> S:
        """Return `settings` with each null chosen from `rows`. This may also rotate `scaling`."""

    @abstractmethod
    def build(self) -> MatchingModule:
        """Return a new module that trains on `sampler()`."""

    def finish(self) -> None:  # noqa: B027
        """Fit whatever remains after the module has trained. By default, nothing does."""

    @classmethod
    def for_pairs(cls, defaults: Config, changes: Config) -> Config:
        """Adapt a method's defaults to `paired=True`. By default, that is not supported.

        Args:
            defaults: The keys of the method's YAML file.
            changes: The keys that the caller set.

        Returns:
            The defaults for paired data, without the keys that have no effect on it.
        """
        raise UnsupportedError(
            f"{defaults['name']} chooses its own pairs. With paired=True, use icfm or sf2m."
        )

    def prepared(self, pairs: Pairs) -> Pairs:
        """Return the samples to train on, such as patches of `pairs`. By default, `pairs`."""
        return pairs

    def fit_scaling(self, rows: Pairs, per_channel: bool = False) -> Scaling:
        """Fit the normalisation. Fine-tuning keeps the earlier scale and rotation.

        Args:
            rows: The training samples.
            per_channel: Whether the means of images are constant within each channel.

        Returns:
            The normalisation.
        """
        scaling = Scaling.fit(rows.x_0, rows.x_1, per_channel)
        if (initial := self.task.initial_segment) is None:
            return scaling
        return replace(scaling, scale=initial.scaling.scale, rotation=initial.scaling.rotation)

    @property
    def eps(self) -> float:
        """The reference variance ε in normalised coordinates, or 0 if the method has none."""
        return (self.settings.eps or 0.0) / self.scaling.scale**2

    @property
    def generates_initial_pairs(self) -> bool:
        """Whether iterative matching generates its first pairs, instead of drawing them."""
        return self.task.initial_segment is not None

    def inside(self, pairs: Pairs) -> Pairs:
        """Return `pairs` in normalised coordinates, as `dtype`."""
        x_0 = self.scaling.normalise(pairs.x_0, 0.0, self.dtype)
        return pairs.with_samples(x_0, self.scaling.normalise(pairs.x_1, 1.0, self.dtype))

    def prepare_and_normalise(self, pairs: Pairs) -> Pairs:
        """Apply `prepared` and then `inside` to further samples, such as a stream's."""
        return self.inside(self.prepared(pairs))

    def sampler(self, pairing: Pairing | None = None) -> PairSampler:
        """Create the source of training batches, in normalised coordinates.

        Args:
            pairing: How unpaired samples are coupled. By default, independently.

        Returns:
            A sampler of `rows`, or of the task's stream.
        """
        pairs, noise = self.inside(self.rows), None
        if self.task.noise_source and not pairs.paired:
            noise = NoiseSource.from_samples(
                self.rows.x_0,
                lambda x: self.scaling.normalise(x, 0.0, self.dtype),
                self.scaling.scale,
                self.task.seed,
            )
        if stream := self.task.stream:
            return StreamSampler(pairs, stream.map(self.prepare_and_normalise), pairing, noise)
        return PairSampler(pairs, pairing, noise)

    def leg(self) -> Segment:
        """Return the segment that the module has learned so far."""
        model = self.module.model()
        assert isinstance(model, Model)
        scaling = self.scaling.broadcast_to(self.task.pairs.x_0.shape[1:])
        return Segment(model, scaling, optimality=self.optimality)

    def _apply_time_budget(self, seconds: float) -> None:
        """Choose `compute_scale` and `steps`. A resumed run has its recorded steps already."""
        settings, device = self.settings, self.task.device
        if not self.supports_time_budget:
            message = f"time_budget has no effect on {settings.name}, which stops on convergence."
            warnings.warn(message, stacklevel=2)
            return
        deadline = time.perf_counter() + budget.TRAINING_FRACTION * seconds
        self.compute_scale = budget.measure_compute_scale(device, seconds)
        if settings.steps is not None:
            return
        self.settings = settings.replace_values(steps=budget.TRIAL_STEPS)
        resolved = self.settings = self.resolve()
        if resolved.has_key("blocks"):  # The trial times one block, and extrapolates.
            self.settings = resolved.replace_values(blocks=1)
        steps = budget.count_affordable_steps(self.build(), resolved, device, deadline)
        self.settings = settings.replace_values(steps=steps)


def _check_eps(eps: float | None, variance: float) -> None:
    """Raise `InputError` unless float64 can represent a fit with `eps` to data of `variance`."""
    if not 0 < variance < math.inf:
        raise InputError("The data's variance is outside the range of float64. Rescale it.")
    if eps and not MIN_RELATIVE_EPS <= eps / variance <= MAX_RELATIVE_EPS:
        raise InputError(
            f"eps={eps:g} is out of proportion to the data, whose variance is {variance:.3g}. "
            "eps is in the data's units squared; leave it out for a default."
        )
