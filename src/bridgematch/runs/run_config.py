"""Convert a training run's config to its data source and `FitConfig`, and to the stored config."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from bridgematch.conf_files import compose_option
from bridgematch.config import (
    FitSettings,
    compose_fit_config,
    resolve_seed,
    restore_method_settings,
)
from bridgematch.data.sources.images import ImageSource
from bridgematch.data.sources.registry import build_data_source
from bridgematch.data.sources.series import SeriesSource
from bridgematch.errors import InputError
from bridgematch.methods.pipeline.image_defaults import (
    METHOD_SELECTION_KEYS,
    ImageDefault,
    select_framing,
    select_image_default,
)
from bridgematch.methods.pipeline.latent_cache import LatentCache, get_default_cache_directory
from bridgematch.methods.settings import MethodSettings
from bridgematch.runs.config_file import RUN_FORMAT
from bridgematch.runs.job import CommandSettings, Job
from bridgematch.runs.tracking import LoggerSettings
from bridgematch.runtime.randomness import fork_global_rng
from bridgematch.schema import (
    Config,
    Count,
    ExpandedPath,
    NonNegative,
    NonNegativeInt,
    OneOrMany,
    Settings,
)


class TrainSettings(CommandSettings):
    """The keys of `train` that are not keywords of `fit`."""

    resume: ExpandedPath | None
    checkpoint_seconds: NonNegative
    cache: Literal["auto"] | ExpandedPath | None
    devices: Count
    nodes: Count
    objective: OneOrMany[str]
    sample_grids: NonNegativeInt
    plot_training_data: bool


class _StoredChoices(Settings):
    chosen: list[Config] = Field(default_factory=list)


class RunConfig:
    """A validated training config, with the user's custom parts instantiated.

    Args:
        job: The job, which instantiates the custom parts.
        config: The config of `train`. For a stored run, this is `merge_stored_config`'s result.
        custom_codec: The object that `own_codec` names, if any.
        is_stored: Whether `config` comes from a run directory, so that its method is final.

    Attributes:
        source: The data source.
        fit_config: The settings of the fit.
        validation: The value of `validation`.
        logger: The settings of the built-in loggers.
        resolved_settings: For each segment, the values that a stored run chose for null settings.
        image_default: The default method and codec for the images, if the user chose neither.
    """

    def __init__(
        self, job: Job, config: Config, custom_codec: Any = None, is_stored: bool = False
    ) -> None:
        config = config | {"seed": resolve_seed(config["seed"])}
        with fork_global_rng(config["seed"], "own parts"):  # The text is part of the derived seed.
            objects = job.instantiate_targets(config)
        self.source = build_data_source(objects["data"])
        self.resolved_settings = _StoredChoices.from_known_keys(config).chosen
        self.validation, settings = objects["validation"], TrainSettings.from_known_keys(config)
        for name in settings.objective:
            if "val/" in name and self.validation is None:
                raise InputError(f"objective={name} needs validation. Give validation=0.1.")

        keywords = {key: objects[key] for key in FitSettings.model_fields if key in objects}
        keywords["trainer"] = _get_process_arguments(settings) | (objects["trainer"] or {})
        is_built_in_logger = isinstance(objects["logger"], dict) and "name" in objects["logger"]
        logger = keywords.pop("logger") if is_built_in_logger else {"name": "csv"}
        self.logger = LoggerSettings.from_values(logger, "logger.")

        self.image_default: ImageDefault | None = None
        if is_stored:
            method: Config | MethodSettings | None = restore_method_settings(objects["method"])
        else:
            method, overrides, codec = self._select_method(job, objects)
            codec_entry = {"codec": codec} if codec else {}
            keywords, config = keywords | overrides | codec_entry, config | codec_entry
        if self.source.kind == "latents" and not objects["start_from"]:  # Keep their geometry.
            keywords["standardise"] = keywords["standardise"] or False
        has_images = self.source.kind in ("images", "drawn")
        if custom_codec is not None and has_images:
            keywords["codec"] = custom_codec
        cache_directory = (
            get_default_cache_directory() if settings.cache == "auto" else settings.cache
        )
        cache = LatentCache(cache_directory, progress=objects["progress"])
        paired = getattr(self.source, "paired", False)
        self.fit_config = compose_fit_config(method, keywords, paired, has_images, cache)

        if isinstance(self.source, ImageSource):
            self.source = select_framing(self.source, self.fit_config)
            config["data"] = config["data"] | {"framing": self.source.framing}
        if not is_stored:  # A custom part is stored as its `_target_` node.
            config["method"] = {
                key: config["method"].get(key, value) if value == "custom" else value
                for key, value in self.fit_config.method.to_record().items()
            }
        self._config = config

    def build_stored_config(self) -> Config:
        """Return the config for the run directory: plain values, with absolute paths."""
        config = dict(self._config)
        config.setdefault("format", RUN_FORMAT)
        config["data"] = config["data"] | self.source.get_absolute_paths()
        config["start_from"] = _make_absolute(config["start_from"])
        if isinstance(config["validation"], list):
            config["validation"] = list(map(_make_absolute, config["validation"]))
        return config

    def _select_method(self, job: Job, objects: Config) -> tuple[Config | None, Config, Config]:
        """Return the method's defaults, the user's overrides of them, and any implied codec."""
        method, codec = objects["method"], dict[str, Any]()
        overrides = {k: v for k, v in method.items() if f"method.{k}" in job.explicit_keys}
        if isinstance(self.source, SeriesSource) and "method" not in job.explicit_keys:
            return compose_option("method", "series", overrides), overrides, codec
        if isinstance(self.source, ImageSource) and not _has_method_selection_keys(job):
            self.image_default = select_image_default(self.source, overrides)
        if default := self.image_default:
            codec = compose_option("codec", default.codec)
            if default.method != method["name"]:
                method = compose_option("method", default.method, default.settings | overrides)
        if "codec" in objects["preset"] and "codec" not in job.explicit_keys:
            codec = {"name": objects["preset"]["codec"]}
        inherits_method = objects["start_from"] and "method" not in job.explicit_keys
        return None if inherits_method else method, overrides, codec


def _has_method_selection_keys(job: Job) -> bool:
    """Return whether the user chose a method, a codec or another key of the image defaults."""
    keys = (key for key in job.explicit_keys if not key.startswith("method."))
    return "method.name" in job.explicit_keys or any(
        k.partition(".")[0] in METHOD_SELECTION_KEYS for k in keys
    )


def _make_absolute(value: Any) -> Any:
    is_path = value and isinstance(value, str)
    return str(Path(value).expanduser().absolute()) if is_path else value


def _get_process_arguments(settings: TrainSettings) -> Config:
    """Return the `Trainer` arguments of a distributed run. torchrun's values take precedence."""
    device_count, node_count = settings.devices, settings.nodes
    if "TORCHELASTIC_RUN_ID" in os.environ:
        device_count = int(os.environ["LOCAL_WORLD_SIZE"])
        node_count = int(os.environ["WORLD_SIZE"]) // device_count
    is_distributed = device_count * node_count > 1
    return {"devices": device_count, "num_nodes": node_count} if is_distributed else {}
