"""The Lightning module of every neural method, which composes a path, a coupling and a loss.

For pairs (x_0, x_1) from the coupling, times t from the time sampler and z ~ N(0, I), it minimises

    E w(t) |network(x_t, t) − target|²,    x_t = path(x_0, x_1, t, z),

where the loss defines the target and w is the loss weight.
"""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from bridgematch.bridges.mean_flow import MeanFlowModel
from bridgematch.bridges.neural import NeuralModel
from bridgematch.data.samplers import Pairing, PairSampler
from bridgematch.errors import lookup_option
from bridgematch.maths import couplings, paths
from bridgematch.maths.distilled_sampler import DistilledSampler
from bridgematch.maths.fields import Fields
from bridgematch.maths.guidance import bind_condition, drop_condition
from bridgematch.maths.loss_weights import LOSS_WEIGHTS, compute_loss_weights, create_loss_weight
from bridgematch.maths.losses import FLOW, LOSSES, REVERSAL, Loss, sample_reversed_step
from bridgematch.maths.mean_flow import MEAN_FLOW, MeanFlowFields
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.parts import describe_part
from bridgematch.maths.reference_process import ReferenceProcess
from bridgematch.maths.step_calibration import StepCalibration, calibrate_solver_steps
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.maths.time_samplers import TIME_SAMPLERS, create_time_sampler, sample_times
from bridgematch.runtime.devices import compute_chunk_size
from bridgematch.runtime.randomness import create_generator, sample_normal_like
from bridgematch.training.distillation import Distillation, DistillationTrainer
from bridgematch.training.execution import EAGER, Execution
from bridgematch.training.matching import LossValue
from bridgematch.training.network_module import NetworkModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.optimisers import Muon
from bridgematch.training.soap import Soap
from bridgematch.training.stored import StoredClass

NAMED_LOSSES = LOSSES | {"mean_flow": MEAN_FLOW}
MAX_PRECONDITIONER_DIMS = 128, 1024  # of a layer's outputs, and of its inputs, which matter more
DISTILLED_SAMPLER_PREFIX = "average.jumps."  # in the module's `state_dict`


class VelocityModule(NetworkModule):
    """Regresses the networks of `fields` on points of a conditional path.

    The fitted model is the moving average of the weights, `average`. Parameters with
    `requires_grad=False` are not trained.

    Args:
        fields: the networks, with their parameterisation and default solver.
        path: the conditional path between the two samples of a pair.
        data: samples of both distributions, or a sampler of them. None requires a loader.
        optimisation: the number of steps, the batch size and the optimiser.
        loss: a `Loss`, or the name of a built-in one.
        pairing: how unpaired samples are coupled; by default, independently.
        ema: the decay of the weight average at each step.
        seed: the seed of all random draws.
        validation: held-out samples, on which `val/loss` is computed.
        time_sampler: the distribution of t: a name, a mapping or a quantile function.
        loss_weight: the weight w(t): a name, a mapping or a function.
        loss_whitening: for images, a matrix from `fit_loss_whitening`.
        antithetic: whether a stochastic path uses each pair twice, with the noise z and −z.
        label_dropout: the probability that a sample trains without its condition.
        precondition: the default optimiser: AdamW if False, SOAP if True, or "muon".
        step_calibration: if given, the model uses the fewest solver steps that meet it.
        distillation: if given, a few-step sampler is distilled when training ends.
        execution: whether the step is compiled, and whether it is replayed as CUDA graphs.
        flip: whether each training pair is mirrored horizontally with probability 1/2.
    """

    loss_whitening: Tensor | None
    stored_classes = (
        *NetworkModule.stored_classes,
        StoredClass("Pairing", Pairing, ("coupling", "block", "blocks", "refresh")),
        StoredClass("IndependentCoupling", couplings.IndependentCoupling),
        StoredClass("ExactCoupling", couplings.ExactCoupling, ("cost",)),
        StoredClass("EntropicCoupling", couplings.EntropicCoupling, ("eps", "draws", "cost")),
        StoredClass("LinearPath", paths.LinearPath, ("smoothing",)),
        StoredClass("GaussianSourcePath", paths.GaussianSourcePath, ("smoothing", "std")),
        StoredClass("CosinePath", paths.CosinePath),
        StoredClass("VpPath", paths.VariancePreservingPath, ("beta_min", "beta_max")),
        StoredClass("BrownianBridgePath", paths.BrownianBridgePath, ("eps",)),
        StoredClass("OuBridgePath", paths.OrnsteinUhlenbeckBridgePath, ("eps", "theta")),
    )

    def __init__(
        self,
        fields: Fields,
        path: paths.Path,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        loss: Loss | str = FLOW,
        pairing: Pairing | None = None,
        ema: float = 0.99,
        seed: int = 0,
        validation: Pairs | None = None,
        *,
        time_sampler: Any = "uniform",
        loss_weight: Any = "uniform",
        loss_whitening: Tensor | None = None,
        antithetic: bool = True,
        label_dropout: float = 0.1,
        precondition: bool | Literal["muon"] = False,
        step_calibration: StepCalibration | None = None,
        distillation: Distillation | None = None,
        execution: Execution = EAGER,
        flip: bool = False,
    ) -> None:
        super().__init__(
            data, optimisation, seed, pairing, validation, execution=execution, flip=flip
        )
        self.fields, self.directions = fields, fields.directions
        self.average = deepcopy(fields).eval().requires_grad_(False)
        self.objective = (
            lookup_option("loss", loss, NAMED_LOSSES) if isinstance(loss, str) else loss
        )
        self.path, self.ema, self.label_dropout = path, ema, label_dropout
        self.time_sampler = create_time_sampler(time_sampler)
        self.loss_weight = create_loss_weight(loss_weight)
        self.register_buffer("loss_whitening", loss_whitening, persistent=False)
        self.is_antithetic = antithetic and bool(path.eps)
        self.precondition, self.step_calibration = precondition, step_calibration
        self.distillation = distillation
        if execution.compile:
            self.compile_networks()

    def compile_networks(self) -> None:
        """Pass the training step, and the averaged networks, through `torch.compile`."""
        self.execution = replace(self.execution, compile=True)
        for network in self.average.networks:
            network.compile()

    # The loss

    @property
    def batch_rows(self) -> int:
        """The number of distinct pairs in a batch."""
        return max(1, self.optimisation.batch_size // (2 if self.is_antithetic else 1))

    def draw_loss_inputs(
        self, batch: Pairs, reverse: bool, generator: Generator
    ) -> tuple[Any, ...]:
        if batch.condition is not None:
            condition = drop_condition(batch.condition, self.label_dropout, generator)
            batch = replace(batch, condition=condition)
        return self._draw_inputs_for(self.fields, batch, reverse, generator)

    def held_out_loss(self, batch: Pairs, reverse: bool, generator: Generator) -> LossValue:
        """Return the averaged weights' loss, on newly generated pairs if training uses those."""
        if (teacher := self.teachers.get(reverse)) is not None:
            pairs = self._simulate_with_solver(batch, teacher, generator)
            batch = PairSampler(pairs).draw_pairs(len(batch.x_0), 0, lambda *_: generator)
        return self.compute_loss(*self._draw_inputs_for(self.average, batch, reverse, generator))

    def compute_loss(
        self,
        batch: Pairs,
        t: Tensor,
        noise: Tensor,
        reverse: bool = False,
        fields: Fields | None = None,
        teacher: Fields | ReferenceProcess | None = None,
    ) -> LossValue:
        """Compute the regression loss of one direction.

        Args:
            batch: pairs (n, ...), or for DSB, states of simulated paths.
            t: the time of each, (n,).
            noise: standard normal draws, (n, ...).
            reverse: the direction.
            fields: the networks to evaluate, bound to the batch's condition. The default is the
                trained networks.
            teacher: for DSB, the process whose opposite direction simulated the states.

        Returns:
            A scalar, or named scalar terms.
        """
        fields, x_0, x_1 = fields or self.fields, batch.x_0, batch.x_1
        if self.is_antithetic:
            x_0, x_1, t = (torch.cat([values, values]) for values in (x_0, x_1, t))
            noise = torch.cat([noise, -noise])
        if teacher is not None:
            drift = partial(teacher.drift, t, reverse=not reverse)
            sample = sample_reversed_step(drift, fields.eps, x_0, t, noise)
        else:
            sample = self.path.sample(x_0, x_1, t.view(-1, *[1] * (noise.ndim - 1)), noise)
        if (weight := compute_loss_weights(self.loss_weight, t, fields, reverse)) is not None:
            sample = replace(sample, weight=weight)
        if self.loss_whitening is not None:
            sample = replace(sample, whitening=self.loss_whitening)
        return self.objective.value(fields, sample, reverse)

    def _draw_inputs_for(
        self, fields: Fields, batch: Pairs, reverse: bool, generator: Generator
    ) -> tuple[Any, ...]:
        """Return the arguments of `compute_loss`. Binding a condition cannot be compiled."""
        noise, condition = sample_normal_like(batch.x_0, generator), batch.condition
        if condition is not None and self.is_antithetic:
            condition = torch.cat([condition, condition])
        if batch.t is None:
            t, teacher = sample_times(self.time_sampler, noise, generator), None
        else:
            t, teacher = batch.t, bind_condition(self._get_generating_process(), condition)
        return batch, t, noise, reverse, bind_condition(fields, condition), teacher

    # The optimiser and the weight average

    def get_default_optimiser(self) -> Callable[..., Optimizer]:
        if self.precondition == "muon":
            return Muon
        if self.precondition:
            return partial(Soap, max_dims=MAX_PRECONDITIONER_DIMS)
        return super().get_default_optimiser()

    def get_averaged_networks(self, reverse: bool) -> tuple[nn.Module, nn.Module]:
        return self.average.get_trained_module(reverse), self.fields.get_trained_module(reverse)

    def compute_average_fraction(self, step: int) -> float:
        # The average restarts with a short memory, so that no phase is biased by the previous one.
        return max(1 - self.ema, 9 / (10 + step % self.optimisation.steps))

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.average.set_distilled_sampler(None)
        self.average.set_calibrated_steps(None)
        self.average.train()  # Lightning warns of submodules in eval mode when training starts.

    def on_train_start(self) -> None:
        super().on_train_start()
        self.average.eval()

    def on_train_end(self) -> None:
        if self.distillation:
            self._distil_sampler(self.distillation)
        if self.step_calibration:
            generator = create_generator(self.seed, "solver steps", device=self.device)
            steps = max(self._calibrate_steps(reverse, generator) for reverse in (False, True))
            self.average.set_calibrated_steps(steps)

    def _calibrate_steps(self, reverse: bool, generator: Generator) -> int:
        calibration = self.step_calibration
        return calibrate_solver_steps(self.average, self.data, reverse, generator, calibration)

    def _distil_sampler(self, distillation: Distillation) -> None:
        distiller = DistillationTrainer(self, distillation.calls)
        for reverse in self.fields.directions:
            generator = self.create_generator("distil", reverse)
            losses = distiller.fit_direction(reverse, distillation.steps, generator)
            name = f"distilled/{'backward' if reverse else 'forward'}_loss"
            self.record(**{name: self.checked_mean(losses, "Distillation diverged")})
        self.average.set_distilled_sampler(distiller.sampler.eval().requires_grad_(False))

    # Generating pairs

    def direction_state(self, reverse: bool) -> dict[str, Tensor]:
        return self.average.networks[reverse * (self.fields.roles == "two_way")].state_dict()

    def simulate(
        self, x: Tensor, reverse: bool, generator: Generator, condition: Tensor | None = None
    ) -> Pairs:
        """See `MatchingModule.simulate`. `condition` holds each sample's condition, (n, ...)."""
        return self._simulate_pairs(Pairs(x, x, condition=condition), reverse, generator)

    def simulate_rows(
        self, pairs: Pairs, rows: Tensor, reverse: bool, generator: Generator
    ) -> Pairs:
        x, condition = pairs.origin(reverse)[rows], pairs.get_condition(rows)
        simulated = self.simulate(x, reverse, generator, condition)
        return replace(simulated, labels=None if pairs.labels is None else pairs.labels[rows])

    @torch.no_grad()
    def carried(
        self,
        dynamics: Fields | DistilledSampler | ReferenceProcess,
        x: Tensor,
        condition: Tensor | None,
        *arguments: Any,
    ) -> Tensor:
        """Call `dynamics.sample` on chunks of samples, in the trainer's precision.

        Args:
            dynamics: the process to sample.
            x: the initial states, (n, ...).
            condition: their conditions, (n, ...), or None.
            *arguments: the remaining arguments of `sample`: times, reverse and generator.

        Returns:
            The states at those times, (len(times), n, ...).
        """
        numel = NeuralModel.elements_per_sample + x[0].numel()
        chunk_size, count = compute_chunk_size(numel, x.device), len(x)
        if self.execution.compile and x.ndim > 2:  # Padding avoids compiling a second batch size.
            chunk_size = self.optimisation.batch_size
            count = -(-count // chunk_size) * chunk_size
        was_training, states = self.average.training, []
        self.average.eval()
        with self.trainer.precision_plugin.forward_context():
            for indices in (torch.arange(count, device=x.device) % len(x)).split(chunk_size):
                bound = bind_condition(dynamics, None if condition is None else condition[indices])
                states.append(bound.sample(x[indices], *arguments))
        self.average.train(was_training)
        return torch.cat(states, 1)[:, : len(x)]

    def _get_generating_process(self) -> Fields | ReferenceProcess:
        """Return the averaged networks, or the reference process until they have been trained."""
        if self.is_pretrained or self.global_step >= self.optimisation.steps:
            return self.average
        return self.average.create_reference_process()

    def _simulate_pairs(self, initial: Pairs, reverse: bool, generator: Generator) -> Pairs:
        """Replace the destinations of `initial` by samples generated from its origins."""
        steps = self.distillation and self.distillation.steps_for_pairs
        if not (self.distillation and steps) or self._get_generating_process() is not self.average:
            return self._simulate_with_solver(initial, reverse, generator)
        distiller = DistillationTrainer(self, self.distillation.calls)
        distiller.fit_direction(reverse, steps, generator, initial)
        x, arguments = initial.origin(reverse), ([float(not reverse)], reverse, generator)
        (terminal,) = self.carried(distiller.sampler.eval(), x, initial.condition, *arguments)
        return initial.with_destination(reverse, terminal)

    def _simulate_with_solver(self, initial: Pairs, reverse: bool, generator: Generator) -> Pairs:
        dynamics, keeps_path = self._get_generating_process(), self.objective == REVERSAL
        grid = create_time_grid(self.average.solver_steps, reverse=reverse)
        if self.step_calibration and isinstance(dynamics, Fields) and not keeps_path:
            dynamics = copy(dynamics)
            dynamics.set_calibrated_steps(self._calibrate_steps(reverse, generator))
        x, times = initial.origin(reverse), grid if keeps_path else grid[-1:]
        states = self.carried(dynamics, x, initial.condition, times, reverse, generator)
        path = (states.flip(0) if reverse else states) if keeps_path else None
        return replace(initial.with_destination(reverse, states[-1]), path=path)

    # Checkpoints

    def model(self) -> NeuralModel:
        fields = deepcopy(self.average)
        for copied, trained in zip(fields.parameters(), self.fields.parameters(), strict=False):
            copied.requires_grad_(trained.requires_grad)
        return (MeanFlowModel if isinstance(fields, MeanFlowFields) else NeuralModel)(fields)

    def arguments(self) -> dict[str, Any]:
        names = (name for name, loss in NAMED_LOSSES.items() if loss == self.objective)
        return super().arguments() | {
            "path": self.path,
            "loss": next(names, self.objective),
            "pairing": self.pairing,
            "ema": self.ema,
            "time_sampler": describe_part(self.time_sampler, TIME_SAMPLERS) or self.time_sampler,
            "loss_weight": describe_part(self.loss_weight, LOSS_WEIGHTS) or self.loss_weight,
            "loss_whitening": self.loss_whitening,
            "antithetic": self.is_antithetic,
            "label_dropout": self.label_dropout,
            "precondition": self.precondition,
        }

    @classmethod
    def rebuilt(cls, model: NeuralModel) -> dict[str, Any]:
        return {"fields": model.copy_trainable_network()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Create the distilled sampler first, since `ddp_fork` sends it to a module without it."""
        weights = {
            k: x for k, x in state_dict.items() if not k.startswith(DISTILLED_SAMPLER_PREFIX)
        }
        if self.distillation and len(weights) < len(state_dict):
            self.average.set_distilled_sampler(self.average.undistilled(self.distillation.calls))
            weights = dict(state_dict)
        return super().load_state_dict(weights, *args, **kwargs)
