"""`fit` and `fit_course`: read the data, compose the settings, train each segment, and check it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.conf_files import compose_option
from bridgematch.config import FitSettings, compose_fit_config, resolve_seed
from bridgematch.data.containers import Data
from bridgematch.data.outliers import apply_outlier_policy
from bridgematch.data.snapshot_loading import (
    ColumnSelection,
    ConditionSpec,
    build_marginals,
    split_table_by_time,
)
from bridgematch.data.snapshots import Marginals
from bridgematch.data.sources.images import ImageSource
from bridgematch.data.sources.objects import ObjectSource
from bridgematch.data.splits import split_validation
from bridgematch.data.weights import PerSampleValues
from bridgematch.errors import InputError
from bridgematch.evaluation.diagnostics.convergence import check_convergence
from bridgematch.evaluation.diagnostics.cross_cluster import check_cross_cluster_transport
from bridgematch.evaluation.diagnostics.image_realism import check_image_realism
from bridgematch.evaluation.diagnostics.sample_quality import check_sample_quality
from bridgematch.evaluation.diagnostics.thresholds import CheckThresholds, load_check_thresholds
from bridgematch.methods.pipeline.device_selection import select_device
from bridgematch.methods.pipeline.fit_config import FitConfig
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.methods.pipeline.image_defaults import (
    METHOD_SELECTION_KEYS,
    is_image_tensor,
    select_framing,
    select_image_default,
)
from bridgematch.methods.pipeline.refinement import fit_refiner
from bridgematch.training.trainer_factory import TrainerFactory

type MethodChoice = str | Mapping[str, Any] | None
type ValidationChoice = float | Sequence[Data] | None

IMAGE_DIRECTORY_KEYWORDS = "paired", "size", "crop", "framing", "channels"


def fit(
    source: Data,
    target: Data = None,
    method: MethodChoice = None,
    *,
    validation: ValidationChoice = None,
    **settings: Any,
) -> Bridge:
    """Fit a process that transports the distribution of `source` to that of `target`.

    The samples need not be paired, or equal in number. A fit writes no file, prints nothing, and
    leaves global seeds, threads and logging unchanged. With the same `seed`, thread count and
    device, a CPU fit is reproducible bit for bit.

    Args:
        source: Samples (n, ...) as an array, a tensor, a data frame or an AnnData; a torch data set
            or data loader, which is streamed; a directory of images; or "noise" for N(0, I).
        target: Samples (m, ...) in any of those forms but "noise". It is left out only if `source`
            is one data set of pairs, with `paired=True`.
        method: The name of a file in conf/method, such as "light_sbb", "icfm" or "dsbm_imf". The
            default is "light_sbb", or the method of `start_from`. For image directories, and for
            tensors of images in [0, 1], the default is chosen from the images.
        validation: The fraction of the samples to hold out, or held-out samples (x_0, x_1). The fit
            then logs `val/loss`, `val/energy_distance` and a figure about 20 times.
        **settings: Any key of the method's file, such as `eps`, `beta`, `steps`, `network` or
            `path`, and the keywords below. `eps` is a variance per unit time in the data's units,
            unless `standardise` or `pca` is given too.

    Keyword Args:
        paired (bool): Whether sample i of the source corresponds to sample i of the target.
        features (Sequence[str]): The columns to transport. By default, every measurement.
        key (str): The layer or `obsm` entry of an AnnData, or the entry of a data set's items.
        condition (Any): The classes to condition on: the names of columns or of a data set's
            entries, or one array (n,) for each side. With None for the source, it is the control of
            every class, or is noise.
        covariates (Any): Continuous conditions, such as a dose, an embedding or an image, given
            like `condition`. The bridge also accepts values that it was not fitted on.
        one_model (bool): True shares one model among the classes, and False gives each its own. By
            default, a mixture shares one model among more than 8 classes.
        weights (Any): The sample weights: a column's name, or an array or None for each side.
        growth (Any): Each source sample's known log-growth per unit time, given like `weights`.
        unbalanced (bool | float): Whether to learn the growth. A number sets its penalty weight τ.
        sizes (Any): The population sizes for a learned growth: "rows", or one for each time.
        keep_wild_rows (bool): True trains on an outlier that would dominate the fit, and False
            drops it. By default, such an outlier is an error.
        buffer (int): The number of a data set's samples that are held in memory at once.
        workers (int): The number of processes that read each data set.
        size (int): For image directories, the side that images are resized to. `crop`, `framing`
            and `channels` are likewise the keys of `data=images`.
        standardise (bool | str): "quantiles" compares samples by their ranks, and is the default
            for a table. True scales each column to unit variance, and False keeps the data's units.
        kinds (str | Mapping): Overrides the inferred column types with "real", "positive", "count",
            "flag" or bounds (low, high), by column. "real" alone disables rounding and clipping.
        pca (int): The number of principal components to fit the bridge on.
        codec (Any): "autoencoder" or "diffusers" for images in [0, 1], or an object with `encode`
            and `decode` methods. The bridge is fitted in its latent space.
        preset (str): The name of a file in conf/preset, which changes the method's defaults.
        heuristics (Mapping): Overrides of the tuned values in conf/heuristics/default.yaml.
        start_from (Bridge | PathLike): A bridge or a model file to fine-tune.
        perturbation (str | Mapping): An error to inject into an iterative method, to study it.
        time_budget (float): The seconds of training, from which the network's size and `steps` are
            chosen for the device.
        seed (int | None): The seed, 0 by default. None picks one, which `settings` records.
        device (str): "cpu", "cuda" or "cuda:N". The default, "auto", uses CUDA if it is available
            and the fit is large enough to benefit.
        check (bool): False skips the classifier two-sample test and the test for transport between
            clusters, which can take longer than a small fit.
        check_thresholds (Mapping): Overrides of the thresholds in conf/diagnostics/default.yaml.
        progress (bool): Whether to show a progress bar.
        trainer (Mapping): Arguments of Lightning's `Trainer`, such as {"devices": 2}.
        logger (Any): A Lightning logger, or a list of them.
        callbacks (Any): A Lightning callback, or a list of them.
        ckpt_path (PathLike): A `ModelCheckpoint` file of this same fit, from which to resume.
        steps_per_execution (int): The optimiser steps in each `training_step`. It is 50 by default,
            or 1 if a callback or a trainer setting could observe the difference.

    Returns:
        The fitted bridge. Its `settings` hold every value that was used.

    Raises:
        InputError: If the data or a setting is invalid. This is raised before any training.
        UnsupportedError: If the method cannot do what was asked. The message names one that can.
        NumericalError: If training diverges.

    Warns:
        FitWarning: If the transported source is far from the target, or the fit was cut short.
    """
    settings["seed"] = resolve_seed(settings.get("seed", 0))
    read_data = _read_image_directories if _is_directory(target) else _read_objects
    with _enable_gradients():
        return _fit_marginals(*read_data(source, target, method, settings), validation)


def fit_course(
    data: Mapping[float, Data] | Data,
    time: str | None = None,
    method: MethodChoice = None,
    *,
    features: Sequence[str] | None = None,
    key: str | None = None,
    condition: ConditionSpec = None,
    covariates: ConditionSpec = None,
    weights: PerSampleValues = None,
    growth: PerSampleValues = None,
    paired: bool = False,
    keep_wild_rows: bool | None = None,
    validation: ValidationChoice = None,
    **settings: Any,
) -> Bridge:
    """Fit one process through snapshots of a population at two or more times.

    Each interval between consecutive snapshots gets its own bridge. They share one reference
    process, so `eps` is a variance per unit of the caller's time. The result's methods take those
    same times.

    Args:
        data: A mapping from each time to its samples, or one data frame or AnnData of all times.
        time: The column that holds each row's time, if `data` is one table.
        method: As for `fit`.
        features: The columns to transport. By default, every measurement.
        key: The layer or `obsm` entry of an AnnData.
        condition: The classes: the names of columns, or one array for each snapshot.
        covariates: Continuous conditions, given like `condition`.
        weights: The sample weights: a column's name, or an array or None for each snapshot.
        growth: Each sample's known log-growth per unit time, given like `weights`.
        paired: Whether sample i is the same subject at every time.
        keep_wild_rows: True trains on an outlier that would dominate the fit, and False drops it.
            By default, such an outlier is an error.
        validation: The fraction of the samples to hold out, or held-out samples for each time.
        **settings: The method's keys, and the other keywords of `fit`, such as `unbalanced`.

    Returns:
        The fitted bridge, whose `times` are the observed times.
    """
    selection = ColumnSelection(features, key, condition, weights, growth, covariates)
    if time is None and not isinstance(data, Mapping):
        raise InputError("Give a mapping from time to sample, or name the `time` column.")
    with _enable_gradients():
        if time is None:
            named_samples = [(f"time {t}", samples) for t, samples in data.items()]
            marginals = build_marginals(named_samples, list(data), selection)
        else:
            marginals = split_table_by_time("data", data, time, None, selection)
        marginals = apply_outlier_policy(replace(marginals, paired=paired), keep_wild_rows)
        return _fit_marginals(marginals, compose_fit_config(method, settings, paired), validation)


def train_segments(
    pipeline: FitPipeline, get_trainer_factory: Callable[[int], TrainerFactory]
) -> Bridge:
    """Train every method of a pipeline in turn, and run the diagnostics.

    Args:
        pipeline: The pipeline, with untrained methods.
        get_trainer_factory: Returns the trainer factory of the method with a given index.

    Returns:
        The fitted bridge.
    """
    shared_factory, method_count = pipeline.fit_config.trainer_factory, len(pipeline.methods)
    if shared_factory.ckpt_path and method_count > 1:
        raise InputError(
            f"ckpt_path holds one segment, but this fit has {method_count}. "
            "Resume it with `bridgematch train resume=RUN`."
        )
    initial_states = [deepcopy(callback.state_dict()) for callback in shared_factory.callbacks]
    thresholds = load_check_thresholds(pipeline.fit_config.check_thresholds)
    has_converged = True
    for index in range(method_count):
        factory = get_trainer_factory(index)
        if method_count > 1:
            label = (
                factory.progress_label and f"{factory.progress_label} {index + 1}/{method_count}"
            )
            factory = replace(factory, progress_label=label)
            # A callback must not compare one segment's metrics with those of an earlier segment.
            for callback, state in zip(shared_factory.callbacks, initial_states, strict=True):
                callback.load_state_dict(deepcopy(state))
        has_converged &= _train_segment(pipeline, index, factory, thresholds)
    bridge = fit_refiner(pipeline.build_bridge(), pipeline)
    if has_converged and pipeline.fit_config.check:
        check_sample_quality(bridge, pipeline.marginals, pipeline.fit_config.seed, thresholds)
        _check_clusters(pipeline)
        check_image_realism(bridge, pipeline)
    return bridge


def _train_segment(
    pipeline: FitPipeline, index: int, factory: TrainerFactory, thresholds: CheckThresholds
) -> bool:
    """Train method `index`. Return whether this is rank 0, and the convergence check passed."""
    method = pipeline.methods[index]
    callbacks = list(method.callbacks)
    if pipeline.validation_pairs:
        from bridgematch.evaluation.validation import Validation  # It imports Matplotlib.

        callbacks.append(Validation(pipeline.validation_pairs[index]))
    factory.fit_module(method.module, callbacks, str(method.settings.precision))
    is_rank_zero = method.module.global_rank == 0
    has_converged = is_rank_zero and check_convergence(method, factory.device, thresholds)
    method.finish()
    return has_converged


def _check_clusters(pipeline: FitPipeline) -> None:
    """Warn of transport between clusters, unless a learned growth or a martingale needs it."""
    if pipeline.growth_models or pipeline.fit_config.method.is_martingale:
        return
    support, uses_quantiles = (
        pipeline.preprocessor.column_support,
        pipeline.preprocessor.uses_quantiles,
    )
    categorical_indices = support.relations.grouped_columns if support and uses_quantiles else ()
    check_cross_cluster_transport(
        pipeline.marginals, pipeline.training_pairs, uses_quantiles, categorical_indices
    )


def _fit_marginals(
    marginals: Marginals, fit_config: FitConfig, validation: ValidationChoice
) -> Bridge:
    fit_config = select_device(fit_config, marginals.layout)
    training, held_out = split_validation(marginals, validation, fit_config.seed)
    pipeline = FitPipeline(training, fit_config, held_out)
    return train_segments(pipeline, lambda _: fit_config.trainer_factory)


def _read_objects(
    source: Data, target: Data, method: MethodChoice, settings: Mapping[str, Any]
) -> tuple[Marginals, FitConfig]:
    """Return the snapshots and the configuration of a fit to Python objects."""
    data_settings, settings = _split_settings(settings, ObjectSource.KEYWORDS)
    data = ObjectSource.from_values({"source": source, "target": target, **data_settings})
    marginals = data.load_marginals(settings["seed"])
    if data_settings.keys() <= {"paired"} and is_image_tensor(source) and is_image_tensor(target):
        method, settings = _select_image_method(
            (source, target), method, settings, marginals.paired
        )
    return marginals, compose_fit_config(method, settings, marginals.paired)


def _read_image_directories(
    source: Data, target: Data, method: MethodChoice, settings: Mapping[str, Any]
) -> tuple[Marginals, FitConfig]:
    """Return the snapshots and the configuration of a fit to image directories."""
    data_settings, settings = _split_settings(settings, IMAGE_DIRECTORY_KEYWORDS)
    data_settings |= {"source": source, "target": target}
    images = ImageSource.from_values(compose_option("data", "images", data_settings))
    method, settings = _select_image_method(images, method, settings, images.paired)
    fit_config = compose_fit_config(method, settings, images.paired, has_images=True)
    return select_framing(images, fit_config).load_marginals(fit_config.seed), fit_config


def _split_settings(
    settings: Mapping[str, Any], keys: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `settings` whose key is in `keys`, and the others."""
    selected = {key: value for key, value in settings.items() if key in keys}
    return selected, {key: value for key, value in settings.items() if key not in keys}


def _select_image_method(
    images: ImageSource | Sequence[Tensor],
    method: MethodChoice,
    settings: Mapping[str, Any],
    paired: bool,
) -> tuple[MethodChoice, Mapping[str, Any]]:
    """Return the default method for `images` and its settings, unless the caller chose a method."""
    if method is not None or any(settings.get(key) is not None for key in METHOD_SELECTION_KEYS):
        return method, settings
    method_keys = settings.keys() - FitSettings.model_fields.keys()
    if (default := select_image_default(images, method_keys, paired)) is None:
        return None, settings
    return default.method, {**default.settings, **settings, "codec": default.codec}


def _is_directory(data: object) -> bool:
    return isinstance(data, str | PathLike) and Path(data).expanduser().is_dir()


@contextmanager
def _enable_gradients() -> Iterator[None]:
    """Allow training inside the caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
