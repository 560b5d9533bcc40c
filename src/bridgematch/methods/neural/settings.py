"""The settings of the neural family, and the rules for combining its parts."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import field_validator, model_validator
from torch import nn

from bridgematch.errors import InputError, UnsupportedError, lookup_option
from bridgematch.limits import MAX_NETWORK_DEPTH, MAX_SOLVER_STEPS
from bridgematch.maths.loss_weights import create_loss_weight
from bridgematch.maths.losses import FLOW, REVERSAL, Loss
from bridgematch.maths.mean_flow import MEAN_FLOW
from bridgematch.maths.paths import STOCHASTIC_PATHS, create_path, get_path_name
from bridgematch.maths.solvers import ODE_SOLVERS, SDE_SOLVERS
from bridgematch.maths.step_calibration import StepCalibration
from bridgematch.maths.time_samplers import create_time_sampler
from bridgematch.methods.settings import MethodSettings
from bridgematch.nn.registry import NETWORKS
from bridgematch.schema import (
    Config,
    Count,
    FractionBelowOne,
    NonNegative,
    NonNegativeInt,
    Positive,
    create_max_validator,
)
from bridgematch.training.velocity import NAMED_LOSSES

MAX_WIDTH, MAX_DISTILLED_CALLS = 8192, 16

SolverSteps = Annotated[
    Count, create_max_validator(MAX_SOLVER_STEPS, "For an ODE, solver='dopri5' is adaptive.")
]
DistilledCalls = Annotated[
    Count, create_max_validator(MAX_DISTILLED_CALLS, "For more calls, use solver_steps.")
]


class NeuralSettings(MethodSettings):
    """The keys of conf/method/base/neural.yaml and of the methods built on it.

    Those files describe each key. A default here applies to a method, or to a stored run, that
    lacks the key.
    """

    lr: Positive | None  # type: ignore[assignment]
    # A part is a name, a mapping of a name and parameters, or an object.
    path: Any
    coupling: Any
    loss: Any
    time_sampler: Any = "uniform"
    loss_weight: Any = "uniform"
    loss_whitening: FractionBelowOne = 0.0
    antithetic: bool = True
    prediction: Literal["velocity", "endpoint", "noise"] = "velocity"
    cost: Callable[..., Any] | None = None
    smoothing: NonNegative = 0.0
    block: Count | None = 1024
    blocks: Count | None = 1
    # The network
    network: nn.Module | str
    patch: Count | None
    width: Annotated[Count, create_max_validator(MAX_WIDTH)] | None
    depth: Annotated[Count, create_max_validator(MAX_NETWORK_DEPTH)]
    subspace_dim: NonNegativeInt | None = 0
    one_network: bool = False
    label_dropout: FractionBelowOne | None = 0.1
    # Training
    precondition: bool | Literal["muon"] | None = False
    weight_decay: NonNegative | None
    clip: Positive | None
    ema: FractionBelowOne
    compile: bool
    cuda_graphs: bool = False
    flip: bool = False
    # Sampling
    sampler: Literal["sde", "ode"] = "sde"
    generation: Literal["sde", "ode"] = "sde"
    solver: str | None
    solver_steps: SolverSteps | None
    fewer_steps: bool | None = False
    step_calibration: StepCalibration = StepCalibration()
    calls: DistilledCalls | None = None
    distil_steps: Count | None = None
    distilled_pairs: bool = False

    @property
    def objective(self) -> Loss:
        """The `Loss` that `loss` specifies."""
        is_custom = isinstance(self.loss, Loss)
        return self.loss if is_custom else lookup_option("loss", self.loss, NAMED_LOSSES)

    @property
    def path_name(self) -> str | None:
        """The name of the built-in path, or None if `path` is an object."""
        return get_path_name(self.path)

    @property
    def coupling_name(self) -> Any:
        """The name of the built-in coupling, or the custom coupling itself."""
        return self.coupling.get("name") if isinstance(self.coupling, Mapping) else self.coupling

    @property
    def path_eps(self) -> float | None:
        """The ε that `path` itself specifies, as an attribute or a parameter, if any."""
        if isinstance(self.path, Mapping):
            return self.path.get("eps")
        return getattr(self.path, "eps", None)

    @property
    def needs_eps(self) -> bool:
        """Whether a null `eps` has to be chosen from the data."""
        return self.has_key("eps") and self.generation == "sde" and self.path_eps is None

    @property
    def has_stochastic_path(self) -> bool:
        """Whether the conditional path is the bridge of a diffusion."""
        is_stochastic = self.path_name in STOCHASTIC_PATHS or bool(self.path_eps)
        return is_stochastic and self.generation == "sde"

    @property
    def samples_sde(self) -> bool:
        """Whether the default sampler integrates an SDE."""
        return self.has_stochastic_path and self.objective.roles != "flow" and self.sampler == "sde"

    @property
    def is_independent_linear_flow(self) -> bool:
        """Whether the network regresses x_1 − x_0 along straight lines, with no coupling step."""
        is_linear_flow = self.path_name == "linear" and self.objective == FLOW
        is_independent = self.coupling_name == "independent" and not self.schedule
        return is_linear_flow and is_independent and self.prediction == "velocity"

    @property
    def can_share_network(self) -> bool:
        """Whether one network can take the condition. Patches, `anchor` and `mix` would lose it."""
        return self.one_network and not (self.patch or self.anchor != "none" or self.mix)

    @property
    def accepts_weights(self) -> bool:
        """Whether every use of the training samples can follow their sampling weights."""
        return not (self.schedule or self.patch or self.calls)

    def to_record(self) -> Config:
        """Return the settings as plain values, with `step_calibration` as a mapping."""
        record = super().to_record()
        if "step_calibration" in record:
            record["step_calibration"] = asdict(self.step_calibration)
        return record

    @field_validator("network")
    @classmethod
    def _resolve_network_directory(cls, network: nn.Module | str) -> nn.Module | str:
        """Make a pretrained network's directory absolute, so that a run resumes from anywhere."""
        if isinstance(network, str) and network not in (*NETWORKS, "custom", ""):
            directory = Path(network).expanduser()
            return str(directory.absolute()) if directory.is_dir() else network
        return network

    @model_validator(mode="after")
    def _check_path_and_coupling(self) -> Self:
        create_path(self.path)
        create_loss_weight(self.loss_weight)
        create_time_sampler(self.time_sampler or "uniform")
        if self.generation == "ode" and self.eps is not None:
            raise InputError(f"generation='ode' has no noise, so remove eps={self.eps:g}.")
        needs_noise = self.path_name in STOCHASTIC_PATHS or self.coupling_name == "entropic"
        if needs_noise and not self.has_key("eps"):
            raise UnsupportedError(
                f"method={self.name!r} has no noise, which a stochastic path or an entropic "
                "coupling needs. Use sbcfm or sf2m."
            )
        if not self.has_key("block") and self.coupling_name != "independent":
            raise UnsupportedError(
                f"method={self.name!r} has no coupling to choose. Use otcfm or sf2m."
            )
        return self

    @model_validator(mode="after")
    def _check_loss_and_schedule(self) -> Self:
        loss, schedule = self.objective, self.schedule or "forward"
        needs_noise = loss == REVERSAL or loss.roles in ("flow_score", "paired")
        if needs_noise and not self.has_stochastic_path:
            raise InputError(
                f"loss={self.loss!r:.40} needs path=brownian or path=ornstein_uhlenbeck, not "
                f"path={self.path!r:.40}. For a deterministic path, use icfm or otcfm."
            )
        if (schedule != "forward") != (loss.roles == "two_way"):
            raise UnsupportedError(
                f"loss={self.loss!r:.40} does not match schedule={self.schedule!r}. The losses "
                "drift and reversal, and only those, train two directions. Start from dsbm_imf."
            )
        if loss == REVERSAL and (schedule != "ipf" or self.mix):
            raise UnsupportedError(
                "loss=reversal needs schedule=ipf and mix=0. Use dsbm_ipf, which has no such limit."
            )
        if loss == REVERSAL and self.time_sampler not in (None, "uniform"):
            raise UnsupportedError(
                "loss=reversal trains at the times of its solver's grid, so it takes no "
                "time_sampler. Use dsbm_ipf."
            )
        if schedule == "ipf" and not self.has_stochastic_path:
            raise InputError(
                "schedule=ipf starts from the reference process, so it needs path=brownian or "
                "path=ornstein_uhlenbeck."
            )
        if loss == MEAN_FLOW:
            self._check_mean_flow()
        return self

    def _check_mean_flow(self) -> None:
        uses_noise = self.smoothing or self.has_stochastic_path
        conflicts = {
            "a path with noise": uses_noise or self.path_name == "gaussian_source",
            f"prediction={self.prediction!r}": self.prediction != "velocity",
            "calls": self.calls,
            "fewer_steps": self.fewer_steps,
        }
        for option, is_set in conflicts.items():
            if is_set:
                raise UnsupportedError(f"loss=mean_flow does not support {option}. Use icfm.")

    @model_validator(mode="after")
    def _check_network_and_sampler(self) -> Self:
        if self.patch and self.network in NETWORKS.keys() - {"local"}:
            raise InputError(
                f"patch={self.patch} needs a network that works at any size, which "
                f"network={self.network!r} does not. Use network=local."
            )
        if self.subspace_dim and not (self.network == "mlp" and self.is_independent_linear_flow):
            raise UnsupportedError(
                f"subspace_dim={self.subspace_dim} needs network=mlp and a velocity on the linear "
                "path between independent pairs. Use icfm, or subspace_dim=0."
            )
        if (self.distil_steps or self.distilled_pairs) and not self.calls:
            raise InputError(
                "distil_steps and distilled_pairs have no effect without calls. Add calls=4."
            )
        if self.distilled_pairs and (self.objective == REVERSAL or not self.schedule):
            raise UnsupportedError(
                f"method={self.name!r} generates no pairs of endpoints, so distilled_pairs has no "
                "effect. Use dsbm_ipf or reflow."
            )
        if self.solver is not None:
            lookup_option("solver", self.solver, SDE_SOLVERS if self.samples_sde else ODE_SOLVERS)
        if self.fewer_steps and (self.solver == "euler" or self.objective.roles == "paired"):
            raise UnsupportedError(
                "fewer_steps=True needs a solver of second order. Give solver_steps instead."
            )
        return self
