"""The fitted neural model: trained `Fields`, which a solver integrates."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor, nn

from bridgematch.bridges.model import NetworkModel, State
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.fields import Fields
from bridgematch.maths.guidance import bind_condition, encode_class, get_condition_shape
from bridgematch.maths.inpainting import inpaint
from bridgematch.maths.likelihood import compute_log_density
from bridgematch.maths.normalisation import Normalisation
from bridgematch.maths.parts import describe_part
from bridgematch.maths.paths import PATHS, BrownianBridgePath, LinearPath, create_path
from bridgematch.maths.solvers import is_adaptive
from bridgematch.maths.time_grids import validate_step_count
from bridgematch.nn.registry import describe_network, load_weights, restore_network
from bridgematch.runtime.randomness import create_generator

# The options that the distilled sampler can honour. Any other selects the solver.
DISTILLED_OPTIONS = frozenset({"reverse", "mean", "guidance", "condition"})
LIKELIHOOD_OPTIONS = frozenset({"estimator", "probe_count"})
SAMPLING_ONLY_OPTIONS = frozenset({"reverse", "mean", "start_time", "guidance_fn", "observed"})


class NeuralModel(NetworkModel[Fields]):
    """A `Model` whose drift is a network's.

    Attributes:
        label: the class that a class-conditional network is bound to, if any.
        condition: the encoded condition (1, ...) that the network is bound to, if any.
    """

    kind, elements_per_sample = "neural", 64
    fields_class: ClassVar[type[Fields]] = Fields

    label: int | None = None
    condition: Tensor | None = None

    @property
    def capabilities(self) -> tuple[str, ...]:  # type: ignore[override]
        """The names of the features that this model supports."""
        names = ("solver", "start_time", "guidance_fn", "inpainting", "per_sample_time")
        is_conditional = get_condition_shape(self.network.networks[0]) is not None
        return (*names, "guidance") if is_conditional else names

    @property
    def fields(self) -> Fields:
        """The networks, bound to this model's class or condition."""
        return bind_condition(self.network, self._get_condition(None))

    @property
    def constant_variance(self) -> float:
        """The noise's variance per unit time, ε."""
        return self.network.eps

    @property
    def nfe(self) -> int | None:
        """Network evaluations for each sample by default; None for an adaptive solver."""
        sampler = self.network.distilled_sampler
        return sampler.calls if sampler else self.network.nfe

    def measure_nfe(self, x: Tensor, options: SamplingOptions | None = None) -> int:
        """Count the network evaluations of one solve over the whole time interval.

        Args:
            x: normalised initial states, (n, ...).
            options: the sampling options; by default, the model's.

        Returns:
            The number of evaluations for each sample.
        """
        options, calls = options or SamplingOptions(), list[None]()
        distilled_networks = getattr(self.network.distilled_sampler, "networks", ())
        with ExitStack() as hooks, torch.no_grad():
            for network in (*self.network.networks, *distilled_networks):
                hooks.enter_context(network.register_forward_hook(lambda *_: calls.append(None)))
            generator = create_generator(0, device=self.device)
            self.sample(x.to(self.device), [float(not options.reverse)], options, generator)
        return len(calls)

    def bind_label(self, label: int) -> Self:
        """Return a model that shares these weights, and is bound to the class index `label`."""
        shape = get_condition_shape(self.network.networks[0]) or (0,)
        if not 0 <= label < shape[0]:
            raise ValueError(f"label={label} is not one of the network's {shape[0]} classes")
        model = copy(self)
        model.label = label
        return model

    def with_condition(self, condition: Tensor) -> Self:
        """Return a model that shares these weights, and is bound to `condition` (1, ...)."""
        model = copy(self)
        model.condition = condition
        return model

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        generator: Generator | None,
    ) -> Tensor:
        """See `Model.sample`. The distilled sampler is used wherever it applies."""
        for name in sorted(options.requested & LIKELIHOOD_OPTIONS):
            raise InputError(f"{name} is an option of log_prob, and has no effect on sampling.")
        if not self._has_offset:
            return self._sample_centred(x, times, options, generator)
        if (guidance_fn := options.guidance_fn) is not None:
            options = replace(
                options, guidance_fn=lambda z, t: guidance_fn(z + self._compute_offset(t, z), t)
            )
        if options.start_time is not None:
            x = x - self._compute_offset(options.start_time, x)
        states = self._sample_centred(x, times, options, generator)
        return torch.stack(
            [z + self._compute_offset(t, z) for t, z in zip(times, states, strict=True)]
        )

    def _sample_centred(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        generator: Generator | None,
    ) -> Tensor:
        """Sample in the coordinates that the networks were trained in."""
        condition, scale = self._get_condition(options.condition), options.guidance_scale
        sampler = self.network.distilled_sampler
        is_default = scale == 1 and options.requested <= DISTILLED_OPTIONS
        if sampler and is_default and sampler.supports_times(times, options.reverse):
            return bind_condition(sampler, condition).sample(x, times, options.reverse, generator)
        if scale != 1 and options.solver_steps is None and options.time_grid is None:
            # The step count was calibrated without guidance.
            options = replace(options, solver_steps=self.network.solver_steps)
        fields = bind_condition(self.network, condition, scale)
        if options.observed is None:
            return fields.solve(x, times, options.reverse, generator, options)
        if options.reverse or options.start_time:
            raise UnsupportedError("Inpainting starts from the source. Omit reverse and start.")
        return inpaint(fields, x, times, generator, options)

    def has_exact_mean(self, options: SamplingOptions) -> bool:
        """See `Model.has_exact_mean`. An ODE's only sample is its mean."""
        return (options.sampler or self.network.sampler) == "ode" and options.observed is None

    def drift(
        self, t: float | Tensor, x: Tensor, reverse: bool, condition: Tensor | None = None
    ) -> Tensor:
        """See `Model.drift`. `t` is one time, or one for each sample, (n,)."""
        fields = bind_condition(self.network, self._get_condition(condition))
        if isinstance(t, Tensor):
            t = t.to(x)
        if not self._has_offset:
            return fields.drift(t, x, reverse)
        assert fields.normalisation and fields.path
        drift = fields.drift(t, x - self._compute_offset(t, x), reverse)
        offset_velocity = fields.normalisation.compute_offset_velocity(fields.path, t, x)
        return drift - offset_velocity if reverse else drift + offset_velocity

    def volatility(self, t: float, x: Tensor) -> Tensor:
        """See `Model.volatility`. It is the constant √ε I."""
        identity = torch.eye(x[0].numel(), dtype=x.dtype, device=x.device)
        return math.sqrt(self.network.eps) * identity.expand(len(x), -1, -1)

    def log_prob(
        self,
        x: Tensor,
        source_log_prob: Callable[[Tensor], Tensor],
        options: SamplingOptions,
        generator: Generator | None = None,
    ) -> Tensor:
        """See `Model.log_prob`. This integrates the probability-flow ODE."""
        self.check_options(options)
        for name in sorted(options.requested & SAMPLING_ONLY_OPTIONS):
            raise InputError(f"log_prob does not take the option {name}. Omit it.")
        condition = self._get_condition(options.condition)
        fields = bind_condition(self.network, condition, options.guidance_scale)
        options = fields.resolve_options(replace(options, sampler="ode"))
        return compute_log_density(
            lambda z, t: fields.velocity(t, z), x, source_log_prob, options, generator
        )

    def sample_traceable(self, x: Tensor) -> Tensor:
        """See `Model.sample_traceable`."""
        if is_adaptive(self.network.solver) and not self.network.distilled_sampler:
            raise UnsupportedError(
                f"solver={self.network.solver!r} is adaptive, so it cannot be exported. "
                "Fit with solver='heun', or export the drift."
            )
        return super().sample_traceable(x)

    def copy_trainable_network(self) -> Fields:
        """Return a copy of the networks to train further, without what was derived from them."""
        fields = super().copy_trainable_network()
        fields.set_distilled_sampler(None)
        fields.set_calibrated_steps(None)
        return fields

    def _get_condition(self, condition: Tensor | None) -> Tensor | None:
        """Return `condition`, or else the one that this model is bound to."""
        if condition is not None:
            return condition
        if self.label is not None:
            return encode_class(self.label, self.network.networks[0], self.device)
        return None if self.condition is None else self.condition.to(self.device)

    @property
    def _has_offset(self) -> bool:
        path = self.network.path
        return bool(self.network.normalisation and path and not path.has_linear_mean)

    def _compute_offset(self, t: float | Tensor, x: Tensor) -> Tensor:
        assert self.network.normalisation and self.network.path
        return self.network.normalisation.compute_offset(self.network.path, t, x)

    def get_state(self) -> State:
        """See `Model.get_state`. Optional entries are stored only where they are in use."""
        fields, tensors = self.network, self.network.state_dict()
        config: dict[str, Any] = {
            "roles": fields.roles,
            "eps": fields.eps,
            "sampler": fields.sampler,
            "solver": fields.solver,
            "solver_steps": fields.solver_steps,
            **describe_network(fields.networks[0]),
        }
        if self.label is not None:
            config["label"] = self.label
        if self.condition is not None:
            tensors["condition"] = self.condition
        if fields.calibrated_steps:
            config["enough_steps"] = fields.calibrated_steps
        if fields.distilled_sampler:
            config["calls"] = fields.distilled_sampler.calls
        if fields.path and type(fields.path) not in (LinearPath, BrownianBridgePath):
            config["path"] = describe_part(fields.path, PATHS)
        if fields.prediction.name != "velocity":
            config["prediction"] = fields.prediction.name
        if fields.normalisation and (self._has_offset or fields.has_noise_source):
            config["has_noise_source"] = fields.has_noise_source
            config["normalisation_scale"] = fields.normalisation.scale
            tensors["normalisation_means"] = fields.normalisation.means
        return config, tensors

    @classmethod
    def from_state(cls, state: State, shape: tuple[int, ...], network: nn.Module | None) -> Self:
        """See `Model.from_state`."""
        config, tensors = state[0], dict(state[1])
        condition, means = tensors.pop("condition", None), tensors.pop("normalisation_means", None)
        for key in ("solver_steps", *config.keys() & {"enough_steps", "calls"}):
            validate_step_count(config[key], key)
        if not 0 <= config["eps"] < math.inf:
            raise ValueError(f"eps={config['eps']} is out of range")
        normalisation = None
        if means is not None:
            normalisation = Normalisation(means, float(config["normalisation_scale"]))
        fields = cls.fields_class(
            restore_network((config, tensors), shape, network),
            config["roles"],
            config["eps"],
            config["sampler"],
            config["solver"],
            config["solver_steps"],
            path=create_path(config["path"]) if "path" in config else None,
            prediction=config.get("prediction", "velocity"),
            normalisation=normalisation,
            has_noise_source=bool(config.get("has_noise_source")),
        )
        fields.set_calibrated_steps(config.get("enough_steps"))
        if "calls" in config:
            fields.set_distilled_sampler(fields.undistilled(config["calls"]))
        model = cls(load_weights(fields, tensors))
        if condition is not None:
            model = model.with_condition(condition.float())
        return model if config.get("label") is None else model.bind_label(config["label"])
