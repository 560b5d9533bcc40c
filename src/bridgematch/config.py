"""Compose the settings of a fit, in the same way for Python and for the command line.

In increasing order of precedence, a method's settings come from its file in conf/method, from the
preset, from the `start_from` model, and from the caller.
"""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from pydantic import BeforeValidator, Field, StrictBool
from torch import nn

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.loading import load_bridge
from bridgematch.bridges.traits import Standardise
from bridgematch.conf_files import compose_option, list_options
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.perturbations import PERTURBATIONS, Perturbation
from bridgematch.methods.base import Method
from bridgematch.methods.neural.defaults import PATCH_NETWORKS
from bridgematch.methods.pipeline.fit_config import FitConfig, PreprocessingConfig
from bridgematch.methods.pipeline.heuristics import load_heuristics
from bridgematch.methods.pipeline.image_codecs import (
    AutoencoderSettings,
    CodecChoice,
    PretrainedSettings,
)
from bridgematch.methods.pipeline.latent_cache import LatentCache
from bridgematch.methods.populations import PopulationSettings, PopulationSizes
from bridgematch.methods.settings import MethodSettings
from bridgematch.nn.registry import NETWORKS
from bridgematch.runtime.devices import resolve_device
from bridgematch.runtime.randomness import create_generator
from bridgematch.schema import (
    Config,
    Count,
    ExpandedPath,
    Finite,
    OneOrMany,
    Positive,
    Seed,
    Settings,
)
from bridgematch.singlecell.growth import GrowthSettings
from bridgematch.training.trainer_factory import TrainerFactory
from bridgematch.transforms.column_types import DeclaredKinds

DEFAULT_METHOD = "light_sbb"
PATCH_NETWORK_PRESET = "pixels_fast"
# These settings define the sampling process. Fine-tuning with the same method inherits them.
SAMPLING_KEYS = (
    "path",
    "prediction",
    "generation",
    "sampler",
    "smoothing",
    "solver",
    "solver_steps",
    "fewer_steps",
)
DEVICE_ARGUMENTS = {"accelerator", "devices", "num_nodes", "strategy"}  # These belong to `Trainer`.
# The range [low, high) of a perturbation's size. The default range is [0, inf).
PERTURBATION_RANGES = {"shift": (-math.inf, math.inf), "contamination": (0, 1)}


def _list_enabled_members(value: Any) -> Any:
    """Convert a config group's mapping to a list, without the members that are set to null."""
    return list(filter(None, value.values())) if isinstance(value, Mapping) else value or []


type GroupMembers[T] = Annotated[OneOrMany[T], BeforeValidator(_list_enabled_members)]


class FitSettings(Settings):
    """The keywords of `fit` that belong neither to the data nor to the method."""

    seed: Seed | None = 0
    device: torch.device | str = "auto"
    time_budget: Positive | None = None
    standardise: Standardise | None = None
    kinds: DeclaredKinds = None
    pca: Count | None = None
    unbalanced: StrictBool | Positive = False
    sizes: PopulationSizes = None
    growth_model: Config | None = None
    heuristics: Config | None = None
    one_model: StrictBool | None = None
    codec: Any = None
    preset: str | Config = "none"
    perturbation: Any = None
    start_from: Bridge | ExpandedPath | None = None
    check: bool = True
    check_thresholds: Config | None = None
    progress: bool = False
    logger: GroupMembers[Logger] = Field(default_factory=list)
    callbacks: GroupMembers[Callback] = Field(default_factory=list)
    trainer: Config | None = None
    steps_per_execution: Count | None = None
    ckpt_path: ExpandedPath | None = None

    def create_trainer_factory(self, label: str) -> TrainerFactory:
        """Return the factory for these settings. `label` names its progress bar, if it has one."""
        arguments = dict(self.trainer or {})
        keys = [key for key in ("logger", "callbacks") if arguments.get(key, True) is not True]
        nested = self.from_values({key: arguments.pop(key) for key in keys}, "trainer.")
        return TrainerFactory(
            resolve_device(self.device),
            label if self.progress else None,
            self.logger + nested.logger,
            self.callbacks + nested.callbacks,
            arguments,
            self.steps_per_execution,
            ckpt_path=self.ckpt_path,
            is_device_automatic=self.device == "auto" and DEVICE_ARGUMENTS.isdisjoint(arguments),
        )


class PerturbationSettings(Settings):
    """The keys of conf/perturbation. A list has one value for each entry of `iterations`."""

    iterations: OneOrMany[Count] | None
    forward: Finite | list[Finite] | None
    backward: Finite | list[Finite] | None
    forward_centre: Finite | list[Finite] | None = None
    backward_centre: Finite | list[Finite] | None = None


def compose_fit_config(
    method: str | Mapping[str, Any] | MethodSettings | None,
    keywords: Mapping[str, Any],
    paired: bool = False,
    has_images: bool = False,
    cache: LatentCache | None = None,
) -> FitConfig:
    """Validate the keywords of `fit`, and combine them with the defaults.

    Args:
        method: A name in conf/method, a mapping of defaults, or final settings. None selects the
            method of `start_from`, or else the default method.
        keywords: The fields of `FitSettings`, and overrides of the method's settings.
        paired: Whether the source and target samples are given in pairs.
        has_images: Whether the data consists of images.
        cache: Where fitted codecs and encoded images are cached. By default, nothing is cached.

    Returns:
        Everything that defines the fit, except its data.
    """
    settings = FitSettings.from_known_keys(keywords)
    overrides = {k: v for k, v in keywords.items() if k not in FitSettings.model_fields}
    preset = _select_preset(settings.preset, overrides.get("network"))
    network = getattr(method, "network", overrides.get("network"))
    initial_bridge = _load_initial_bridge(settings, network)
    if not isinstance(method, MethodSettings):
        method = (
            method or (initial_bridge and initial_bridge.settings.get("name")) or DEFAULT_METHOD
        )
        max_steps = (settings.trainer or {}).get("max_steps")
        method = compose_method_settings(
            method, overrides, preset, paired, initial_bridge, max_steps
        )
        family = Method.get_family_class(method.family)
        has_step_count = "steps" in overrides or max_steps
        if settings.time_budget and family.supports_time_budget and not has_step_count:
            method = method.replace_values(steps=None)
    trainer_factory = settings.create_trainer_factory(method.name)
    _check_time_budget(settings, trainer_factory.process_count)
    kinds = settings.kinds
    if initial_bridge and kinds is None:
        kinds = settings.replace_values(kinds=initial_bridge.settings.get("given_kinds")).kinds
    standardise = _resolve_standardise(settings, method, initial_bridge)
    codec = preset.get("codec", "auto") if settings.codec is None else settings.codec
    codec = _resolve_codec(codec, needs_codec=has_images and not _operates_on_pixels(method))
    growth_model = GrowthSettings.from_values(settings.growth_model or {}, "growth_model.")
    return FitConfig(
        method,
        resolve_seed(settings.seed),
        trainer_factory,
        PreprocessingConfig(codec, standardise, settings.pca, cache or LatentCache(), kinds),
        build_perturbation(settings.perturbation),
        initial_bridge,
        PopulationSettings(settings.unbalanced, settings.sizes, growth_model),
        settings.one_model,
        settings.check,
        settings.time_budget,
        load_heuristics(settings.heuristics),
        check_thresholds=settings.check_thresholds or {},
    )


def compose_method_settings(
    method: str | Mapping[str, Any],
    overrides: Config,
    preset: Config | None = None,
    paired: bool = False,
    initial_bridge: Bridge | None = None,
    max_steps: int | None = None,
) -> MethodSettings:
    """Merge a method's settings in their order of precedence, and validate them.

    Args:
        method: A name in conf/method, or a mapping of defaults.
        overrides: The settings that the caller gave.
        preset: The content of a file in conf/preset.
        paired: Whether the source and target samples are given in pairs.
        initial_bridge: The `start_from` model.
        max_steps: The trainer's `max_steps`, which sets `steps` unless the method is iterative.

    Returns:
        The settings, as an instance of the family's settings class.
    """
    if isinstance(method, Mapping):
        values = dict(method)
    else:
        compose_option("method", method, overrides)  # This rejects the keys of other methods.
        values = compose_option("method", method)
    name, family = values.get("name"), Method.get_family_class(values.get("family"))
    if any(overrides.get(k, values[k]) != values[k] for k in {"name", "family"} & values.keys()):
        raise InputError("`name` and `family` follow from the method. Choose one with method=NAME.")
    if paired:
        unpaired_keys, values = set(values), family.for_pairs(values, overrides)
        if unused := sorted(overrides.keys() & (unpaired_keys - values.keys())):
            warnings.warn(f"With paired=True, {name} ignores {', '.join(unused)}.", stacklevel=2)
            overrides = {key: value for key, value in overrides.items() if key not in unused}
    values |= _get_preset_values(preset or {}, values)
    if isinstance(max_steps, int) and max_steps > 0 and "schedule" not in values:
        overrides = overrides | {"steps": max_steps}
    if initial_bridge:
        values |= _get_inherited_values(initial_bridge.settings, family, values, overrides)
    values |= overrides
    has_finite_beta = values.get("beta", math.inf) != math.inf and name in list_options("method")
    if has_finite_beta and compose_option("method", name).get("beta") == math.inf:
        bass_name = str(name).replace("sb", "sbb")
        raise UnsupportedError(f"{name} has beta = inf. For a finite beta, use {bass_name}.")
    if values.get("optimiser") and overrides.keys() & {"lr", "weight_decay"}:
        raise InputError(
            "lr and weight_decay apply only to the default optimiser. Pass them to your optimiser."
        )
    return family.Settings.from_values(values)


def restore_method_settings(values: Config) -> MethodSettings:
    """Validate the method settings of a stored run, which may lack keys that were added later.

    Args:
        values: The stored settings, with any custom parts instantiated.

    Returns:
        The settings. A missing key gets the default of its field, which reproduces the behaviour
        from before the key existed; or if the field has none, its value in conf/method.
    """
    settings_class = Method.get_family_class(values.get("family")).Settings
    required_keys = {k for k, field in settings_class.model_fields.items() if field.is_required()}
    # The file of a custom method is unavailable, so built-in methods of its family stand in.
    for name in sorted(list_options("method"), key=lambda name: name != values.get("name")):
        if not (missing_keys := required_keys - values.keys()):
            break
        defaults = compose_option("method", name)
        if defaults["family"] == values["family"]:
            values = values | {key: defaults[key] for key in missing_keys & defaults.keys()}
    return settings_class.from_values(values)


def build_perturbation(
    choice: Perturbation | Mapping[str, Any] | str | None,
) -> Perturbation | None:
    """Build the error to inject into an iterative method.

    Args:
        choice: A perturbation; a name in conf/perturbation; a mapping with such a `name` and the
            keys to override; or None.

    Returns:
        The perturbation, or None if there is none.
    """
    if choice is None or isinstance(choice, Perturbation):
        return choice
    values = _compose_named_option("perturbation", choice)
    if (name := values.pop("name")) == "none":
        return None
    values = PerturbationSettings.from_values(values, "perturbation.").model_dump(
        exclude_unset=True
    )
    low, high = PERTURBATION_RANGES.get(name, (0, math.inf))
    for key, value in values.items():
        if isinstance(value, list) and len(value) != len(values["iterations"] or ()):
            raise InputError(f"perturbation.{key} must list one size for each of its `iterations`.")
        sizes = value if isinstance(value, list) else [value or 0]
        if key in ("forward", "backward") and not all(low <= size < high for size in sizes):
            raise InputError(
                f"perturbation.{key} must be at least {low} and below {high}, not {value}."
            )
    return PERTURBATIONS[name](**values)


def resolve_seed(seed: int | None) -> int:
    """Validate `seed`, and replace None by a random seed that the fit can record."""
    seed = FitSettings.from_values({"seed": seed}).seed
    return create_generator(None).initial_seed() % 2**31 if seed is None else seed


def _select_preset(preset: str | Config, network: Any) -> Config:
    values = compose_option("preset", preset) if isinstance(preset, str) else preset
    if values.get("name") == "none" and network in PATCH_NETWORKS:
        return compose_option("preset", PATCH_NETWORK_PRESET) | {"is_implied": True}
    return values


def _load_initial_bridge(settings: FitSettings, network: Any) -> Bridge | None:
    """Return the `start_from` model. Opening its file needs any custom network and codec."""
    if not isinstance(settings.start_from, Path):
        return settings.start_from
    network = network if isinstance(network, nn.Module) else None
    codec = settings.codec if hasattr(settings.codec, "decode") else None
    return load_bridge(settings.start_from, network, codec=codec, device="cpu")


def _check_time_budget(settings: FitSettings, process_count: int) -> None:
    if settings.time_budget and process_count > 1:
        raise UnsupportedError(
            f"time_budget supports one process, but this fit has {process_count}. Give `steps`."
        )
    if settings.time_budget and settings.ckpt_path:
        raise InputError(
            "time_budget would choose new sizes, so ckpt_path could not resume the fit. Give the "
            "original fit's steps, width and batch_size in place of time_budget."
        )


def _operates_on_pixels(method: MethodSettings) -> bool:
    """Return whether the method takes images directly, without a codec's latent vectors."""
    is_image_network = getattr(method, "network", "mlp") in NETWORKS.keys() - {"mlp"}
    return is_image_network or method.family == "adversarial" or bool(getattr(method, "patch", 0))


def _resolve_standardise(
    settings: FitSettings, method: MethodSettings, initial_bridge: Bridge | None
) -> Standardise | None:
    """Return the value of `standardise`, or None if it is to be chosen from the data."""
    requested = settings.standardise
    if initial_bridge and (requested is True or settings.pca) and not initial_bridge.codecs:
        raise InputError("start_from was fitted without standardise or pca. Leave them out.")
    if method.is_martingale and requested == "quantiles":
        raise InputError(
            "beta=0 requests a martingale, which the nonlinear standardise=quantiles would not "
            "preserve. Use standardise=false."
        )
    if initial_bridge:
        inherited: Standardise = initial_bridge.settings.get("standardise", bool(requested))
        if requested not in (None, inherited):
            raise InputError(
                f"start_from has standardise={inherited}, which fine-tuning cannot change."
            )
        return inherited
    keeps_units = (
        method.eps is not None
        or settings.pca
        or method.is_martingale
        or Method.get_family_class(method.family).keeps_geometry
    )
    return False if keeps_units and requested is None else requested


def _get_preset_values(preset: Config, defaults: Config) -> Config:
    """Return those of the preset's method settings that the method's `defaults` have."""
    if preset.get("family", defaults["family"]) != defaults["family"]:
        if preset.get("is_implied"):
            return {}
        example = "dsbm_imf" if preset["family"] == "neural" else "light_sbb"
        raise UnsupportedError(
            f"preset={preset['name']} is for methods such as {example}, not {defaults['name']}."
        )
    values = preset.get("method", {}) | (
        preset.get("iterative", {}) if "schedule" in defaults else {}
    )
    return {k: v for k, v in values.items() if k in defaults and defaults[k] != math.inf}


def _get_inherited_values(
    initial: Mapping[str, Any], family: type[Method[Any]], defaults: Config, overrides: Config
) -> Config:
    """Return the settings that fine-tuning takes from `initial`, the settings of `start_from`."""

    def is_recorded(key: str) -> bool:  # A model file holds "custom" in place of a user's object.
        return bool(initial.get(key, "custom") != "custom")

    if initial.get("family") != family.family:
        raise InputError(
            f"start_from was fitted by {initial.get('name')}. Use a method of the same family."
        )
    for key in overrides.keys() & set(family.inherited_settings):
        if overrides[key] not in (None, initial.get(key)) and is_recorded(key):
            raise InputError(
                f"start_from has {key}={initial[key]}, which fine-tuning cannot change."
            )
    keys = list(family.inherited_settings)
    if "eps" in defaults and overrides.get("generation") != "ode":
        keys.append("eps")
    if initial.get("name") == defaults["name"]:
        if initial.get("loss") == "endpoint" != defaults["loss"]:
            raise InputError("start_from was fitted to paired data. Give paired=True again.")
        keys += [key for key in SAMPLING_KEYS if key in defaults and is_recorded(key)]
        if initial.get("fewer_steps"):  # Its solver_steps is the calibrated count, not the maximum.
            keys.remove("solver_steps")
    # An older model lacks the settings that were added later, and those keep their defaults.
    return {key: initial[key] for key in keys if key in initial}


def _resolve_codec(choice: Any, needs_codec: bool) -> CodecChoice:
    if not isinstance(choice, str | Mapping):
        if not all(callable(getattr(choice, name, None)) for name in ("encode", "decode")):
            raise InputError(
                f"codec must have the methods encode and decode, but is a {type(choice).__name__}."
            )
        return choice
    if choice in ("auto", {"name": "auto"}):
        choice = "autoencoder" if needs_codec else "none"
    values = _compose_named_option("codec", choice)
    if values["name"] == "diffusers":
        return PretrainedSettings.from_values(values, "codec.")
    return None if values["name"] == "none" else AutoencoderSettings.from_values(values, "codec.")


def _compose_named_option(group: str, choice: Mapping[str, Any] | str) -> Config:
    overrides = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
    return compose_option(group, overrides.get("name"), overrides)
