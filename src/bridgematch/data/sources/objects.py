"""Data that is given as objects: the arguments of `fit`, and what `_target_` builds."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from bridgematch.data.condition_arrays import convert_to_array
from bridgematch.data.condition_columns import has_covariate, read_conditions
from bridgematch.data.condition_values import build_control_values
from bridgematch.data.containers import NamedData
from bridgematch.data.layout import Layout, read_named_features
from bridgematch.data.outliers import apply_outlier_policy
from bridgematch.data.snapshot_loading import ColumnSelection, build_marginals
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.sources.base import HoldoutSource
from bridgematch.data.streams import (
    DatasetStream,
    PairStream,
    StreamBuffer,
    is_stream,
    zip_datasets,
)
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.schema import NonNegativeInt, SampleCount


class ObjectSource(HoldoutSource):
    """Arrays, tables, data sets or loaders. `source` may also be "noise"."""

    KEYWORDS: ClassVar = (
        "paired",
        "keep_wild_rows",
        "features",
        "key",
        "condition",
        "covariates",
        "weights",
        "growth",
        "buffer",
        "workers",
    )

    source: Any
    target: Any = None
    features: Any = None
    key: str | None = None
    condition: Any = None
    covariates: Any = None
    weights: Any = None
    growth: Any = None
    buffer: SampleCount | None = None
    workers: NonNegativeInt = 0

    def read_marginals(self, seed: int) -> Marginals:
        """Return the samples; or for a stream, its first buffers and the stream itself."""
        is_noise = isinstance(self.source, str) and self.source == "noise"
        if is_noise and self.paired:
            raise InputError("A noise source has no pairs. Leave out paired=True.")
        if self.target is None and not (self.paired and is_stream(self.source)):
            raise InputError("Give a target; or with paired=True, one data set of pairs.")
        samples = [("source", self.source), ("target", self.target)]
        samples = samples[(1 if is_noise else 0) : (1 if self.target is None else 2)]
        if any(is_stream(data) for _, data in samples):
            return self._open_streams(samples, seed, is_noise)
        condition, covariates = (
            (None, values) if is_noise and hasattr(values, "shape") else values
            for values in (self.condition, self.covariates)
        )
        selection = ColumnSelection(
            self.features, self.key, condition, self.weights, self.growth, covariates
        )
        marginals = build_marginals([samples[0], samples[-1]], (0.0, 1.0), selection)
        return replace(marginals, noise_source=is_noise)

    def _open_streams(self, samples: NamedData, seed: int, is_noise: bool) -> Marginals:
        if self.weights is not None or self.growth is not None:
            raise UnsupportedError(
                "A stream has no weights or growth. Give a DataLoader with a WeightedRandomSampler."
            )
        class_names = _get_entry_names("condition", self.condition)
        covariate_names = _get_entry_names("covariates", self.covariates)
        in_memory = [(name, data) for name, data in samples if not is_stream(data)]
        layout = None
        if in_memory:
            layout = Layout.infer(in_memory, self.features, self.key, class_names + covariate_names)
        streams = []
        for name, data in samples:
            stream = DatasetStream(
                name, data, seed, self.workers, self.key, 1, class_names, covariate_names
            )
            if layout and not is_stream(data):
                stream = replace(stream, data=read_named_features(layout, [(name, data)])[0])
            streams.append(stream)
        if self.paired:
            data = streams[0].data
            if len(streams) == 2:
                data = zip_datasets(data, streams[1].data)
            name = " and ".join(stream.name for stream in streams)
            streams = [replace(streams[0], name=name, data=data, ends=2)]
        covariate_dims: list[int] = []
        if class_names or covariate_names:
            for index, (stream, (_, data)) in enumerate(zip(streams, samples, strict=False)):
                is_source = index < len(streams) - 1
                streams[index], covariate_dims = self._locate_conditions(stream, data, is_source)
        opened, chunks = zip(*(stream.open(self.buffer) for stream in streams), strict=True)
        first = StreamBuffer.from_chunks(chunks, streams[0].ends)
        sides = [("source", first.x_0), ("target", first.x_1)]
        layout = layout or Layout.infer(sides, self.features)
        template = Marginals(
            layout,
            [],
            condition_column=class_names[0] if len(class_names) == 1 else class_names or None,
            noise_source=is_noise,
            covariate_columns=covariate_names or None,
            covariate_dims=covariate_dims,
        )
        validate = partial(_validate_buffer, template, self.keep_wild_rows)
        snapshots = _build_snapshots(template, first, ("source", "target"))
        return replace(template, snapshots=snapshots, stream=PairStream(opened, validate=validate))

    def _locate_conditions(
        self, stream: DatasetStream, data: Any, is_source: bool
    ) -> tuple[DatasetStream, list[int]]:
        """Return `stream` set up to yield its conditions, and the size of each covariate."""
        control = replace(stream, class_names=(), covariate_names=()), list[int]()
        all_names = [*stream.class_names, *stream.covariate_names]
        is_per_side = [_is_per_side(values) for values in (self.condition, self.covariates)]
        if is_source and any(is_per_side):
            return control
        if is_stream(stream.data):
            entries = stream.peek_conditions()
            if is_source and not entries:
                return control
            sizes = [
                convert_to_array(entries.get(name, ())).size for name in stream.covariate_names
            ]
            return stream, sizes
        if is_source and not any(has_covariate(data, name) for name in all_names):
            return control
        names = stream.class_names or None, stream.covariate_names or None
        (values,), dims = read_conditions([(stream.name, data)], [len(stream.data)], *names)
        return replace(stream, conditions=values), dims


def _is_per_side(values: Any) -> bool:
    return isinstance(values, list | tuple) and len(values) == 2 and values[0] is None


def _get_entry_names(setting: str, values: Any) -> list[str]:
    """Return the names in `values`, which may be (None, names) to make the source a control."""
    values = values[1] if _is_per_side(values) else values
    names = [values] if isinstance(values, str) else () if values is None else values
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(
            f"With a stream, {setting} must name entries of its items, such as {setting}='label'. "
            "In an item (x, label), any name refers to the entry after the sample."
        )
    return list(names)


def _build_snapshots(
    template: Marginals, buffer: StreamBuffer, names: tuple[str, str]
) -> list[Snapshot]:
    x_0, x_1 = read_named_features(
        template.layout, [(names[0], buffer.x_0), (names[1], buffer.x_1)]
    )
    source, target = buffer.source_conditions, buffer.target_conditions
    if target is not None and (source is None or template.noise_source):
        source = build_control_values(target, len(x_0))
    return [Snapshot(x_0, source), Snapshot(x_1, target)]


def _validate_buffer(
    template: Marginals, keep_wild_rows: bool | None, buffer: StreamBuffer
) -> StreamBuffer:
    snapshots = _build_snapshots(template, buffer, ("The source's stream", "The target's stream"))
    marginals = replace(template, snapshots=snapshots, paired=buffer.paired)
    source, target = apply_outlier_policy(marginals, keep_wild_rows).snapshots
    return StreamBuffer(source.x, target.x, buffer.paired, source.condition, target.condition)
