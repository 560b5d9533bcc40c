"""The `Method` of the neural family, which assembles a `VelocityModule` from its settings."""

import math
from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from bridgematch.bridges.neural import NeuralModel
from bridgematch.data.images.patches import sample_style_patches
from bridgematch.data.samplers import Pairing
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.limits import MAX_PLAN_SAMPLE_COUNT, check_element_count
from bridgematch.maths.couplings import create_coupling
from bridgematch.maths.fields import Fields
from bridgematch.maths.gaussian import is_standard_normal
from bridgematch.maths.loss_whitening import fit_loss_whitening
from bridgematch.maths.losses import REVERSAL
from bridgematch.maths.mean_flow import MEAN_FLOW, MeanFlowFields
from bridgematch.maths.normalisation import Normalisation
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.paths import (
    STOCHASTIC_PATHS,
    Path,
    create_path,
    get_coupling_eps,
    get_path_name,
)
from bridgematch.methods.base import Method
from bridgematch.methods.neural.custom_network import find_equivariant_axes, pool_means
from bridgematch.methods.neural.defaults import fill_defaults, get_tuning
from bridgematch.methods.neural.networks import (
    compute_input_bound,
    create_network,
    get_custom_network,
)
from bridgematch.methods.neural.path_normalisation import (
    normalise_cost,
    normalise_path,
    validate_path,
)
from bridgematch.methods.neural.settings import NeuralSettings
from bridgematch.nn.registry import get_network_name
from bridgematch.runtime.randomness import create_generator
from bridgematch.schema import Config
from bridgematch.training.distillation import Distillation
from bridgematch.training.execution import Execution
from bridgematch.training.velocity import VelocityModule
from bridgematch.transforms.scaling import Scaling

NFE_SAMPLE_COUNT = 16  # solved once, to count an adaptive solver's evaluations
POOL_ELEMENTS_PER_PAIR = 64  # bounds the memory of a pool's indices, with all entropic draws
# The settings for finding or generating pairs, which do not apply when the pairs are given
COUPLING_KEYS = frozenset(
    {"block", "blocks", "refresh", "cost", "schedule", "iterations", "pairs", "resample", "anchor"}
    | {"mix", "last_lr_share", "guard", "guard_tolerance", "generation", "distilled_pairs"}
)


class NeuralMethod(Method[NeuralSettings]):
    """Builds the path, the coupling, the networks and the module of every neural method."""

    family, Settings = "neural", NeuralSettings
    inherited_settings = ("network", "width", "depth", "patch")
    supports_time_budget = True

    @classmethod
    def for_pairs(cls, defaults: Config, changes: Config) -> Config:
        """Return the defaults of one fit to given pairs: of a flow, or of an SDE's endpoints."""
        requested = defaults | changes
        path_name, loss = get_path_name(requested["path"]), requested["loss"]
        if path_name == "gaussian_source":
            return super().for_pairs(defaults, changes)
        values = {key: value for key, value in defaults.items() if key not in COUPLING_KEYS}
        values |= {"coupling": "independent"}
        if "schedule" in requested:  # These defaults were for one of several phases.
            values |= dict.fromkeys(["steps", "precondition"])
        is_deterministic = "ode" in (requested.get("generation"), requested.get("sampler"))
        if path_name in STOCHASTIC_PATHS and loss != "flow" and not is_deterministic:
            return values | {"loss": "endpoint"}
        if path_name is None or not isinstance(loss, str) or loss == "mean_flow":
            return values
        values.pop("eps", None)
        is_stochastic = get_path_name(defaults["path"]) in STOCHASTIC_PATHS
        return values | {"path": "linear" if is_stochastic else defaults["path"], "loss": "flow"}

    def prepared(self, pairs: Pairs) -> Pairs:
        """Return `pairs`, or random square patches of its images if `patch` is set."""
        if (side := self.settings.patch) is None:
            return pairs
        if pairs.paired:
            raise UnsupportedError(
                f"patch={side} does not support paired=True. Remove patch, and keep network=local."
            )
        generator = create_generator(self.task.seed, "patches")
        return Pairs(*sample_style_patches(pairs.x_0, pairs.x_1, side, generator), paired=False)

    def fit_scaling(self, rows: Pairs, per_channel: bool = False) -> Scaling:
        """Fit means that are constant along each axis on which the network is equivariant."""
        settings, sample_ndim = self.settings, rows.x_0.ndim - 1
        network, axes = self._find_custom_network(rows), []
        if network is not None and sample_ndim > 1:
            axes = find_equivariant_axes(network, rows, settings.objective.roles == "paired")
        # A convolution shares its weights across pixels. Its channel axis has no symmetry.
        is_image = sample_ndim == 3 and settings.network != "mlp" and 0 not in axes
        scaling = super().fit_scaling(rows, is_image or bool(settings.patch))
        if not axes:
            return scaling
        pooled = pool_means(scaling, axes)
        return replace(pooled, scale=scaling.scale) if self.task.initial_segment else pooled

    def resolve(self) -> NeuralSettings:
        settings = self.settings
        if path_eps := settings.path_eps:
            if not math.isclose(settings.eps or path_eps, path_eps):
                raise InputError(
                    f"eps={settings.eps:.17g} differs from path.eps={path_eps:g}. Both are in the "
                    "data's units squared. Remove eps, or make them equal."
                )
            settings = settings.replace_values(eps=path_eps)
        eps = (settings.eps or 0.0) / self.scaling.scale**2
        settings = fill_defaults(settings, self.rows, self.task, eps, self.compute_scale)
        _check_memory(settings, self.rows.x_0[0].numel())
        return settings

    def build(self) -> VelocityModule:
        settings, path = self.settings, self._create_path()
        pairing = self._create_pairing(path)
        sampler = self.sampler(pairing)
        optimisation = settings.build_optimisation(
            clip=settings.clip, weight_decay=settings.weight_decay
        )
        label_dropout = settings.label_dropout
        module = VelocityModule(
            self._create_fields(path, sampler.pairs),
            path,
            sampler,
            optimisation,
            settings.objective,
            pairing,
            settings.ema,
            self.task.seed,
            time_sampler=settings.time_sampler,
            loss_weight=settings.loss_weight,
            loss_whitening=self._fit_loss_whitening(),
            antithetic=settings.antithetic,
            label_dropout=0.1 if label_dropout is None else label_dropout,
            precondition=settings.precondition or False,
            step_calibration=settings.step_calibration if settings.fewer_steps else None,
            distillation=_create_distillation(settings, optimisation.steps),
            execution=Execution(settings.compile, settings.cuda_graphs),
            flip=settings.flip,
        )
        if self.task.initial_segment:
            module.mark_pretrained()
        return module

    def finish(self) -> None:
        """Record the solver steps and network evaluations that the fitted sampler uses."""
        model = cast(NeuralModel, self.module.model())
        nfe = model.nfe or model.measure_nfe(self.module.data.x_0[:NFE_SAMPLE_COUNT])
        steps = model.network.default_steps
        self.settings = self.settings.replace_values(solver_steps=steps, nfe=nfe)

    def _fit_loss_whitening(self) -> Tensor | None:
        if not (exponent := self.settings.loss_whitening):
            return None
        if len(shape := tuple(self.rows.x_0.shape[1:])) != 3:
            raise InputError(
                f"loss_whitening={exponent:g} needs images (channels, height, width), not samples "
                f"of shape {shape}. Use loss_whitening=0."
            )
        return fit_loss_whitening((self.rows.x_0, self.rows.x_1), exponent)

    def _get_initial_model(self) -> NeuralModel | None:
        segment = self.task.initial_segment
        return cast(NeuralModel, segment.model) if segment else None

    def _find_custom_network(self, pairs: Pairs) -> nn.Module | None:
        """Return the caller's network, from the settings or from `start_from`, if there is one."""
        if isinstance(self.settings.network, nn.Module) or not (model := self._get_initial_model()):
            return get_custom_network(self.settings, pairs)
        network = model.network.networks[0]
        return None if get_network_name(network) else network

    def _create_path(self) -> Path:
        """Return the conditional path, in normalised coordinates."""
        settings = self.settings
        if settings.path_name == "gaussian_source" and not is_standard_normal(
            self.rows.x_0.flatten(1)
        ):
            raise UnsupportedError(
                f"method={settings.name!r} with path='gaussian_source' needs a standard normal "
                "source, and this one is not. Use icfm."
            )
        is_noise_removed = settings.generation == "ode" and settings.path_name in STOCHASTIC_PATHS
        specification = "linear" if is_noise_removed else settings.path
        path = create_path(specification, settings.eps or 0.0, settings.smoothing)
        if settings.smoothing and not hasattr(path, "smoothing") and settings.path_name:
            raise InputError(
                f"smoothing={settings.smoothing:g} has no effect with path={settings.path_name!r}. "
                "Remove it, or use path='linear'."
            )
        return normalise_path(path, self.scaling)

    def _create_pairing(self, path: Path) -> Pairing | None:
        settings = self.settings
        refresh = None if settings.schedule else settings.refresh  # A schedule refreshes its own.
        specification = settings.coupling
        if isinstance(specification, dict) and specification.keys() & {"eps", "cost"}:
            raise InputError("Give eps and cost as settings, and not as parameters of coupling.")
        coupling = create_coupling(
            specification,
            get_coupling_eps(path) or self.eps,
            1 if refresh == 1 else get_tuning("general").entropic_draws,
            settings.cost and normalise_cost(settings.cost, self.scaling),
        )
        if settings.coupling_name == "independent":
            return None
        assert settings.block and settings.blocks
        block = min(settings.block, max(len(self.rows.x_0), len(self.rows.x_1)))
        if block > MAX_PLAN_SAMPLE_COUNT:
            raise InputError(
                f"block is limited to {MAX_PLAN_SAMPLE_COUNT:,}, but is {block:,}. Use more "
                "blocks of fewer samples."
            )
        block_count = settings.blocks
        if self.task.stream:  # One pass over a stream's buffer is enough.
            block_count = min(block_count, -(-len(self.rows.x_1) // block))
        return Pairing(coupling, block, block_count, refresh)

    def _create_fields(self, path: Path, pairs: Pairs) -> Fields:
        """Return the initial networks. `path` and `pairs` are in normalised coordinates."""
        settings, scaling, loss = self.settings, self.scaling, self.settings.objective
        fields_class = MeanFlowFields if loss == MEAN_FLOW else Fields
        model = self._get_initial_model()
        initial = model.copy_trainable_network() if model else None
        if initial and (initial.roles, type(initial)) != (loss.roles, fields_class):
            raise InputError(
                f"The networks of start_from ({initial.roles}) have another parameterisation than "
                f"those of method={settings.name!r}. Use the method that it was fitted with."
            )
        states = [pairs.x_0, pairs.x_1]
        if settings.path_name not in ("linear", "gaussian_source", "brownian"):
            states.append(validate_path(path, loss, pairs))  # It may leave the endpoints' range.
        input_bound = compute_input_bound(states, self.eps)
        initial_network = initial.networks[0] if initial else None
        network = create_network(settings, pairs, self.task.seed, input_bound, initial_network)
        assert settings.solver and settings.solver_steps
        fields = fields_class(
            network.float(),
            loss.roles,
            path.eps,
            settings.sampler,
            settings.solver,
            settings.solver_steps,
            path=path,
            prediction=settings.prediction,
            normalisation=Normalisation.from_means(
                scaling.source_mean, scaling.target_mean, scaling.scale
            ),
            has_noise_source=self._has_independent_noise_source(pairs),
        )
        if initial:
            if initial.prediction.name != fields.prediction.name:
                raise InputError(
                    f"start_from was fitted with prediction={initial.prediction.name!r}, not "
                    f"{settings.prediction!r}. Give the same prediction."
                )
            fields.load_state_dict(initial.state_dict())
        return fields

    def _has_independent_noise_source(self, pairs: Pairs) -> bool:
        """Return whether x_0 is N(0, I) and independent of x_1, so the velocity gives the score."""
        settings = self.settings
        is_noise = self.task.noise_source or settings.path_name == "gaussian_source"
        is_independent = settings.coupling_name == "independent" and not settings.schedule
        return is_noise and is_independent and not pairs.paired


def _create_distillation(settings: NeuralSettings, steps: int) -> Distillation | None:
    if not (settings.calls and settings.distil_steps):
        return None
    steps_for_pairs = (
        min(settings.distil_steps, -(-steps // 3)) if settings.distilled_pairs else None
    )
    return Distillation(settings.calls, settings.distil_steps, steps_for_pairs)


def _check_memory(settings: NeuralSettings, dim: int) -> None:
    """Raise `InputError` if a batch, or the coupled or generated pairs, would be too large."""
    assert settings.block and settings.blocks and settings.solver_steps and settings.pairs
    sample_numel = dim + (settings.width or 0) * settings.depth
    batch_size = settings.build_optimisation().batch_size
    check_element_count("A batch", batch_size * sample_numel, "Lower batch_size.")
    pair_count = settings.blocks * min(settings.block, MAX_PLAN_SAMPLE_COUNT)
    advice = "Use fewer blocks, with refresh."
    check_element_count("The pool of pairs", POOL_ELEMENTS_PER_PAIR * pair_count, advice)
    if settings.schedule:
        check_element_count("The generated pairs", settings.pairs * dim, "Lower pairs.")
    if settings.objective == REVERSAL:
        advice = "Use dsbm_ipf, which keeps only their endpoints."
        check_element_count("dsb's paths", settings.pairs * dim * settings.solver_steps, advice)
