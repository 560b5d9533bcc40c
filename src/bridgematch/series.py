"""`fit_series`: encode the past, fit the distribution of a step, and check generated paths."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from bridgematch.api import MethodChoice, train_segments
from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.series import SeriesModel
from bridgematch.bridges.series_process import SeriesProcess
from bridgematch.config import compose_fit_config, compose_method_settings
from bridgematch.data.containers import Data
from bridgematch.data.series import SeriesFormat
from bridgematch.data.sources.objects import ObjectSource
from bridgematch.errors import InputError, UnsupportedError, add_error_context
from bridgematch.evaluation.diagnostics.series import check_series_statistics
from bridgematch.evaluation.metrics.series import (
    SeriesSample,
    compare_statistics,
    sample_comparable_paths,
)
from bridgematch.methods.pipeline.fit_config import FitConfig, PreprocessingConfig
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.methods.series.method import SeriesMethod, SeriesTask
from bridgematch.methods.series.settings import SeriesSettings
from bridgematch.methods.series.training_steps import TrainingSteps
from bridgematch.runtime.randomness import CPU, create_generator, subsample
from bridgematch.training.series import SeriesModule
from bridgematch.training.trainer_factory import TrainerFactory

SERIES_METHOD = "series"
STEP_FAMILIES = ("series", "mixture", "neural")
MAX_INNOVATION_COUNT = 100_000


def fit_series(
    data: Data,
    method: MethodChoice = None,
    *,
    window: int | None = None,
    time: str | None = None,
    path: str | None = None,
    features: Sequence[str] | None = None,
    encoder: Mapping[str, Any] | None = None,
    **settings: Any,
) -> SeriesModel:
    """Fit a generative model of time series, in which each step is a bridge given the past.

    The channels may be returns, prices or other levels. The steps are taken as equally spaced.

    Args:
        data: Paths (n, length, channels), or one long series (length, channels), as an array or a
            tensor; or a data frame with one row for each time.
        method: The model of a step. The default, "series", is a mixture that depends on the past
            and is sampled exactly. A neural method such as "icfm", or "light_sbb", is instead
            fitted to the innovations that remain after the conditional drift and volatility.
        window: The length of the overlapping windows that are cut from long series. It bounds how
            far back the model looks, and is at most 256 by default.
        time: The column that orders a table's rows. By default, its first column of dates.
        path: The column that identifies each row's series, if a table holds several.
        features: The columns to model. By default, every measurement.
        encoder: With another `method`, overrides of conf/method/series.yaml for the encoder.
        **settings: Any key of the method's file, such as `beta` or `steps`; and `seed`, `device`,
            `check`, `time_budget` and the Lightning keywords of `fit`.

    Returns:
        The fitted model.

    Raises:
        InputError: If the data or a setting is invalid.

    Warns:
        FitWarning: If generated paths miss a statistic of the training paths.
    """
    fit_config = compose_fit_config(method or SERIES_METHOD, settings)
    with add_error_context("data"):
        series_format = SeriesFormat.infer(data, time, path, features)
        series = series_format.read_series(data)
    overrides = dict(encoder or {}) | ({} if window is None else {"window": window})
    with torch.inference_mode(False), torch.enable_grad():
        fit = SeriesFit(series.clone(), series_format, fit_config, overrides)
        model = fit.train_model(fit.fit_config.trainer_factory)
    is_checked = fit_config.check and fit.method.module.global_rank == 0
    return fit.check_model(model)[0] if is_checked else model


class SeriesFit:
    """The stages of a time-series fit. Construction validates the data and encodes it.

    Args:
        series: The training series, as float64 (n, length, d).
        series_format: The caller's container.
        fit_config: The configuration, whose method is the model of a step.
        encoder_overrides: Overrides of the settings of `method=series`.

    Attributes:
        transform: The map between the series and their residuals.
        method: The method that trains the network.
    """

    def __init__(
        self,
        series: Tensor,
        series_format: SeriesFormat,
        fit_config: FitConfig,
        encoder_overrides: Mapping[str, Any],
    ) -> None:
        _check_supported(fit_config)
        factory, settings = fit_config.trainer_factory, fit_config.method
        self._has_innovation_bridge = not isinstance(settings, SeriesSettings)
        if self._has_innovation_bridge:
            settings = compose_method_settings(SERIES_METHOD, dict(encoder_overrides))
        else:
            settings = settings.replace_values(**encoder_overrides)
            if factory.is_device_automatic:  # A step of this size is faster on a CPU.
                fit_config = replace(fit_config, trainer_factory=replace(factory, device=CPU))
        self.series, self.series_format, self.fit_config = series, series_format, fit_config
        steps = TrainingSteps.from_series(series, cast(SeriesSettings, settings), fit_config.seed)
        task = SeriesTask(
            steps.training,
            fit_config.seed,
            device=fit_config.trainer_factory.device,
            time_budget=None if self._has_innovation_bridge else fit_config.time_budget,
            steps=steps,
        )
        self._steps, self.transform = steps, steps.transform
        self.method = SeriesMethod(steps.settings, task)

    def train_model(self, factory: TrainerFactory) -> SeriesModel:
        """Train the network, and then any innovation bridge. `factory` trains the last of them."""
        module, settings = cast(SeriesModule, self.method.module), self.method.settings
        if self._has_innovation_bridge:
            factory.create_auxiliary_factory("encoder").fit_module(module, [])
        else:
            factory.fit_module(module, [])
        process = SeriesProcess(
            self.transform, module.best_network.to(CPU), settings.eps, settings.beta
        )
        record, history = settings.to_record() | {"seed": self.fit_config.seed}, module.history
        if self._has_innovation_bridge:
            bridge = self._fit_innovation_bridge(process, factory)
            process = replace(process, innovation_bridge=bridge, beta=math.inf)
            record, history = dict(bridge.settings) | {"encoder": record}, bridge.history
        return SeriesModel(process, self.series_format, record, {}, list(history)).to(
            factory.device
        )

    def check_model(self, model: SeriesModel) -> tuple[SeriesModel, SeriesSample]:
        """Compare generated paths with the training paths, and warn if a statistic differs.

        Returns:
            A copy of `model` that has the statistics, and the paths that were compared.
        """
        sample = sample_comparable_paths(model, self.series, self.fit_config.seed)
        comparisons = compare_statistics(sample)
        check_series_statistics(comparisons, "training")
        statistics = {name: comparison._asdict() for name, comparison in comparisons.items()}
        return replace(model, statistics=statistics), sample

    def _fit_innovation_bridge(self, process: SeriesProcess, factory: TrainerFactory) -> Bridge:
        """Fit a mixture method from the point 0, or a neural method from noise, given the past."""
        steps, config = self._steps.training, self.fit_config
        generator = create_generator(config.seed, "innovations")
        steps = steps.select(
            subsample(torch.arange(len(steps.x_1)), MAX_INNOVATION_COUNT, generator)
        )
        innovations, conditions = process.compute_innovations(
            steps.x_1, cast(Tensor, steps.condition)
        )
        settings = config.method.fill_nulls(eps=1.0) if config.method.needs_eps else config.method
        values: dict[str, Any] = {"source": "noise", "covariates": (None, conditions)}
        if settings.family == "mixture":
            values = {"source": torch.zeros_like(innovations[:100])}
            settings = settings.replace_values(backward=False)
        source = ObjectSource.from_values(values | {"target": innovations, "keep_wild_rows": True})
        preprocessing = PreprocessingConfig(kinds="real")
        config = replace(config, method=settings, preprocessing=preprocessing, check=False)
        pipeline = FitPipeline(source.load_marginals(config.seed), config)
        return train_segments(pipeline, lambda _: factory)


def _check_supported(fit_config: FitConfig) -> None:
    """Reject the keywords of `fit` that have no meaning for a time series."""
    if fit_config.method.family not in STEP_FAMILIES:
        raise UnsupportedError(
            f"method={fit_config.method.name} cannot be the step of a time series. Use series, "
            "light_sbb, or a neural method such as icfm."
        )
    preprocessing = fit_config.preprocessing
    values = {
        "codec": preprocessing.codec,
        "standardise": preprocessing.standardise,
        "pca": preprocessing.pca,
        "kinds": preprocessing.kinds,
        "start_from": fit_config.initial_bridge,
        "unbalanced": fit_config.population.unbalanced,
        "one_model": fit_config.one_model,
        "perturbation": fit_config.perturbation,
    }
    for key in (key for key, value in values.items() if value):
        raise InputError(f"{key} does not apply to a time series. Leave it out.")
