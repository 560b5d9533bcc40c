"""The stages of a fit before and after training.

    snapshots → latents → conditions → segment pairs → ε → quantiles → methods → (training) → bridge

A segment is the transport of one condition group over one time interval. Every list of segments is
ordered by group and then by interval.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.piecewise import PiecewiseModel
from bridgematch.bridges.segment import Segment
from bridgematch.bridges.segment_conditions import bind_class_label
from bridgematch.bridges.traits import BridgeTraits
from bridgematch.conditioning.base import Conditions
from bridgematch.conditioning.shared import SharedConditions
from bridgematch.conditioning.training_pairs import attach_conditions
from bridgematch.data.images.stream import attach_image_stream
from bridgematch.data.snapshots import Marginals
from bridgematch.data.streams import PairStream
from bridgematch.errors import UnsupportedError
from bridgematch.io.migrations import migrate_resumed_method
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.base import Method, Task
from bridgematch.methods.pipeline.class_sharing import (
    count_shared_classes,
    pool_classes,
)
from bridgematch.methods.pipeline.conditions import fit_conditions, resolve_label_dropout
from bridgematch.methods.pipeline.default_eps import compute_default_eps
from bridgematch.methods.pipeline.fine_tuning import check_initial_layout, get_initial_segments
from bridgematch.methods.pipeline.fit_config import FitConfig
from bridgematch.methods.pipeline.preprocessing import fit_preprocessor
from bridgematch.methods.pipeline.segment_pairs import (
    SegmentEndpoints,
    build_segment_pairs,
    fit_growth_models,
    split_into_segments,
)
from bridgematch.methods.settings import MethodSettings
from bridgematch.runtime.randomness import derive_seed
from bridgematch.schema import Config
from bridgematch.transforms.quantile import QuantileTransform

# A run that began before format 3 lacks this key, and resumes with the rules that it began with.
KEEPS_CLUSTERS_KEY = "keeps_clusters"


class FitPipeline:
    """Runs every stage before training, and assembles the bridge afterwards.

    Construction validates the data against the settings, and trains any image codec.

    Args:
        marginals: The training snapshots.
        fit_config: The configuration of the fit.
        validation: Held-out snapshots.
        resolved_settings: The attribute of that name from the run that is being resumed.

    Attributes:
        preprocessor: The codecs and the column support.
        conditions: The fitted conditions, if the data has any.
        growth_models: The learned growth of each segment, or none.
        training_pairs: The latents of each segment, before its quantile transform.
        validation_pairs: The held-out latents of each method, if there are any.
        methods: One method for each segment, or for each interval if classes share a network.
        resolved_settings: The values that each method chose for its null settings.
    """

    def __init__(
        self,
        marginals: Marginals,
        fit_config: FitConfig,
        validation: Marginals | None = None,
        resolved_settings: Sequence[Config] = (),
    ) -> None:
        self._is_current_format = all(KEEPS_CLUSTERS_KEY in values for values in resolved_settings)
        if not self._is_current_format:
            overrides = migrate_resumed_method(fit_config.method.to_record())
            fit_config = replace(fit_config, method=fit_config.method.replace_values(**overrides))
        self.fit_config = fit_config
        self.marginals = marginals = _prepare_marginals(marginals, fit_config)
        self.preprocessor, latents = fit_preprocessor(marginals, fit_config)
        self.conditions = self._fit_conditions(latents)
        self._shared_class_count = count_shared_classes(
            fit_config.method, self.conditions, fit_config.initial_bridge
        )

        segments = split_into_segments(marginals, latents, self.conditions, "")
        self.growth_models = fit_growth_models(
            segments, marginals.times, fit_config, self.preprocessor.uses_quantiles
        )
        self.training_pairs = self._build_pairs(segments)
        held_out_pairs = self._build_validation_pairs(validation) if validation else []
        self.validation_pairs = self._pool_classes(held_out_pairs)

        self._eps = fit_config.method.eps or compute_default_eps(
            marginals, self.training_pairs, self.preprocessor, self._is_current_format
        )
        self._quantiles = self._fit_quantile_transforms()
        tasks = self._create_tasks(self._select_task_pairs(segments), held_out_pairs)
        self.methods, self.resolved_settings = self._create_methods(tasks, resolved_settings)
        self._configure_modules()

    def build_bridge(self) -> Bridge:
        """Return the bridge of what the methods have learned so far, on the fit's device."""
        segments = [method.leg() for method in self.methods]
        if self._shared_class_count:
            labels = range(self._shared_class_count)
            segments = [bind_class_label(s, label) for label in labels for s in segments]
        segments = [
            replace(segment, quantiles=quantiles)
            for segment, quantiles in zip(segments, self._quantiles, strict=True)
        ]
        times, settings = list(self.marginals.times), self.methods[0].settings
        model = PiecewiseModel(list(batched(segments, len(times) - 1)), times, self.conditions)
        settings = settings.replace_values(eps=self._eps) if self._eps else settings
        bridge = replace(
            self._create_bridge(model, settings),
            time_column=self.marginals.time_column,
            history=[row for method in self.methods for row in method.module.history],
            growth_models=list(batched(self.growth_models, len(times) - 1)),
        )
        return bridge.to(self.fit_config.trainer_factory.device)

    def _fit_conditions(self, latents: Sequence[Tensor]) -> Conditions | None:
        config = self.fit_config
        is_martingale = config.method.is_martingale
        # Growth is learned for each group as a whole, so classes must remain separate groups.
        keeps_classes = bool(config.population.unbalanced) or is_martingale
        conditions = fit_conditions(
            self.marginals,
            latents,
            config.method,
            config.one_model,
            keeps_classes,
            config.initial_bridge,
            is_table=self.preprocessor.uses_quantiles,
            allow_network=self._is_current_format,
        )
        if is_martingale and isinstance(conditions, SharedConditions):
            raise UnsupportedError(
                "beta=0 requests a martingale, which one model for all conditions cannot preserve. "
                "Give one column of classes, so that each has its own bridge, or set beta above 0."
            )
        return conditions

    def _build_validation_pairs(self, validation: Marginals) -> list[Pairs]:
        """Return the held-out latents of each segment."""
        latents = self.preprocessor.encode_marginals(validation)
        segments = split_into_segments(validation, latents, self.conditions, "validation's ")
        return self._build_pairs(segments)

    def _build_pairs(
        self, segments: Sequence[SegmentEndpoints], keep_weights: bool = False
    ) -> list[Pairs]:
        paired, seed = self.marginals.paired, self.fit_config.seed
        return build_segment_pairs(
            segments, self.growth_models, self.conditions, paired, seed, keep_weights
        )

    def _select_task_pairs(self, segments: Sequence[SegmentEndpoints]) -> list[Pairs]:
        """Return the training latents, weighted instead of repeated if the method allows it."""
        is_weighted = bool(self.growth_models) or any(
            segment.source_weight is not None or segment.target.weight is not None
            for segment in segments
        )
        accepts_weights = self.fit_config.method.accepts_weights and not self._shared_class_count
        if is_weighted and accepts_weights and self._is_current_format:
            return self._build_pairs(segments, keep_weights=True)
        return self.training_pairs

    def _fit_quantile_transforms(self) -> list[QuantileTransform | None]:
        """Return each segment's transform: a table's normal scores, or a marginal calibration."""
        preprocessor, segment_pairs = self.preprocessor, self.training_pairs
        is_single_segment = len(segment_pairs) == 1 and not (self.conditions or self.growth_models)
        if is_single_segment and not preprocessor.uses_quantiles:
            return [preprocessor.fit_calibration(segment_pairs[0])]
        # Each class has its own quantiles, since pooled ones would close the gaps between classes.
        return [preprocessor.fit_quantiles(x, self._is_current_format) for x in segment_pairs]

    def _pool_classes(self, segment_pairs: list[Pairs]) -> list[Pairs]:
        """Merge the classes of each interval, if they share a network."""
        return pool_classes(segment_pairs, self._shared_class_count, self.fit_config.seed)

    def _prepare_method_pairs(self, segment_pairs: Sequence[Pairs]) -> list[Pairs]:
        """Apply each segment's quantile transform, and return the samples of each method."""
        transformed = [
            quantiles.transform_pairs(pairs) if quantiles else pairs
            for pairs, quantiles in zip(segment_pairs, self._quantiles, strict=False)
        ]
        return self._pool_classes(transformed)

    def _create_tasks(
        self, segment_pairs: Sequence[Pairs], held_out_pairs: Sequence[Pairs]
    ) -> list[Task]:
        """Return the data and the resources of each method."""
        config, marginals = self.fit_config, self.marginals
        training_pairs = self._prepare_method_pairs(segment_pairs)
        validation_pairs = self._prepare_method_pairs(held_out_pairs)
        initial_segments: list[Segment] = []
        if config.initial_bridge:
            initial_segments = get_initial_segments(
                config.initial_bridge, marginals.times, self.conditions
            )
        tasks = []
        for index, pairs in enumerate(training_pairs):
            group, interval = divmod(index, len(marginals.times) - 1)
            task = Task(
                pairs,
                seed=derive_seed(config.seed, group, interval) if index else config.seed,
                validation=validation_pairs[index] if validation_pairs else None,
                stream=self._create_stream(index),
                initial_segment=initial_segments[index] if initial_segments else None,
                perturbation=config.perturbation,
                device=config.trainer_factory.device,
                time_budget=config.time_budget and config.time_budget / len(training_pairs),
                noise_source=marginals.noise_source,
                times=(marginals.times[interval], marginals.times[interval + 1]),
            )
            tasks.append(task)
        return tasks

    def _create_stream(self, index: int) -> PairStream | None:
        """Return the stream of segment `index`, preprocessed like its samples in memory."""
        if self.marginals.stream is None:
            return None
        stream = attach_conditions(self.marginals.stream, self.conditions, self.fit_config.seed)
        stream = stream.map(self.preprocessor.encode_pairs)
        quantiles = self._quantiles[index]
        return stream.map(quantiles.transform_pairs) if quantiles else stream

    def _create_methods(
        self, tasks: Sequence[Task], resumed_settings: Sequence[Config]
    ) -> tuple[list[Method[Any]], list[Config]]:
        """Return the method of each task, and the values that it chose for its null settings."""
        times, methods, resolved_settings = self.marginals.times, [], []
        for index, task in enumerate(tasks):
            settings = resolve_label_dropout(self.fit_config.method, self.conditions)
            interval = index % (len(times) - 1)
            if self._eps:  # All segments share one reference process, so ε scales with duration.
                duration = times[interval + 1] - times[interval]
                settings = settings.replace_values(eps=self._eps * duration)
            null_keys = [key for key, value in settings.to_record().items() if value is None]
            resumed = resumed_settings[index] if index < len(resumed_settings) else {}
            settings = settings.replace_values(**{k: resumed[k] for k in null_keys if k in resumed})
            method = Method.get_family_class(settings.family)(settings, task)
            values = {key: getattr(method.settings, key) for key in null_keys}
            values[KEEPS_CLUSTERS_KEY] = self._is_current_format or None
            methods.append(method)
            resolved_settings.append({k: value for k, value in values.items() if value is not None})
        return methods, resolved_settings

    def _configure_modules(self) -> None:
        """Give each module the bridge that presents its model in the data's units, and a prefix."""
        quantiles = self._quantiles
        if self._shared_class_count and self.preprocessor.uses_quantiles:
            pooled_pairs = self._pool_classes(self.training_pairs)
            fit_quantiles = self.preprocessor.fit_quantiles
            quantiles = [fit_quantiles(pairs, self._is_current_format) for pairs in pooled_pairs]
        for index, method in enumerate(self.methods):
            model = PiecewiseModel([[replace(method.leg(), quantiles=quantiles[index])]])
            method.module.set_template(self._create_bridge(model, method.settings))
            method.module.set_log_prefix(f"leg{index}/" if len(self.methods) > 1 else "")

    def _create_bridge(self, model: PiecewiseModel, settings: MethodSettings) -> Bridge:
        """Combine `model` with the shared preprocessing, and with the record of the fit."""
        marginals, preprocessor = self.marginals, self.preprocessor
        record = settings.to_record() | {"seed": self.fit_config.seed}
        if marginals.paired and marginals.layout.is_image:
            record["paired"] = True
        record |= preprocessor.get_record()
        if self.growth_models:
            record["unbalanced"] = [growth.penalty_weight for growth in self.growth_models]
        input_ranges = preprocessor.input_ranges
        if input_ranges is not None:  # A noise source has no range, and repeats the target's.
            input_ranges = input_ranges.expand(len(marginals.times), -1, -1)
        traits = BridgeTraits(
            preprocessor.standardise,
            settings.is_martingale,
            settings.is_convolutional,
            settings.has_custom_network,
        )
        return Bridge(
            model,
            marginals.layout,
            record,
            codecs=preprocessor.codecs,
            noise_source=marginals.noise_source,
            column_support=preprocessor.column_support,
            input_ranges=input_ranges,
            traits=traits,
        )


def _prepare_marginals(marginals: Marginals, fit_config: FitConfig) -> Marginals:
    """Check `marginals` against the settings, and stream image files that no codec encodes."""
    initial_bridge = fit_config.initial_bridge
    has_codec = bool(initial_bridge.codecs if initial_bridge else fit_config.preprocessing.codec)
    marginals = attach_image_stream(marginals, has_codec, fit_config.seed)
    if initial_bridge:
        check_initial_layout(initial_bridge, marginals.layout)
    fit_config.population.validate(marginals)
    return marginals
