"""Load validation or test samples in the layout of existing marginals."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from bridgematch.data.condition_columns import has_covariate, read_conditions
from bridgematch.data.condition_values import build_control_values, list_column_names
from bridgematch.data.containers import Data, NamedData
from bridgematch.data.images.image_set import ImageSet, pair_by_name
from bridgematch.data.images.listing import open_images
from bridgematch.data.layout import read_named_features
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.streams import DatasetStream, StreamBuffer, is_stream, zip_datasets
from bridgematch.errors import add_error_context
from bridgematch.io.tables.files import read_samples
from bridgematch.io.tables.options import ReadOptions


def load_matching_marginals(
    reference: Marginals, samples: NamedData, options: ReadOptions | None = None
) -> Marginals:
    """Read new samples with the features, conditions and weights of `reference`.

    Args:
        reference: The marginals whose layout and column roles apply. It may have no snapshots.
        samples: For each time, a name and a container, a torch data set, or the path of a table
            file or of images. With a noise source, the first entry is ignored.
        options: How to read table files.

    Returns:
        `reference` with the new snapshots, and without a stream.
    """
    layout = reference.layout
    if reference.paired and any(is_stream(data) for _, data in samples):
        return replace(reference, snapshots=_read_paired_streams(reference, samples), stream=None)
    snapshots: list[Snapshot] = []
    containers: dict[int, tuple[str, Data]] = {}  # By index in `snapshots`
    for time_index, (name, data) in list(enumerate(samples))[reference.first_observed_index :]:
        if is_stream(data):
            buffer = _read_first_buffer(reference, name, data, 1, may_be_control=time_index == 0)
            (x,) = read_named_features(layout, [(name, buffer.x_1)])
            snapshots.append(Snapshot(x, buffer.target_conditions))
            continue
        if isinstance(data, str | PathLike):
            name, path = str(data), Path(data).expanduser()
            if layout.is_image:
                snapshots.append(Snapshot(open_images(path).adapt_to_layout(layout, time_index)))
                continue
            read_options = replace(options or ReadOptions(), features=layout.feature_names)
            data = read_samples(path, read_options)
        containers[len(snapshots)] = name, data
        snapshots.append(_read_container(reference, time_index, name, data))
    if reference.condition_column or reference.covariate_columns:
        snapshots = _attach_conditions(reference, snapshots, containers)
    source, target = snapshots[0].samples, snapshots[-1].samples
    if reference.paired and isinstance(source, ImageSet) and isinstance(target, ImageSet):
        snapshots = list(map(Snapshot, pair_by_name(source, target)))
    return replace(reference, snapshots=snapshots * (1 + reference.noise_source), stream=None)


def _read_container(reference: Marginals, time_index: int, name: str, data: Data) -> Snapshot:
    """Return the features of `data`, with the weight and growth columns that `reference` has."""
    (x,) = read_named_features(reference.layout, [(name, data)])
    snapshots = reference.snapshots
    columns = snapshots[time_index].weight_columns if snapshots else (None, None)
    with add_error_context(name):
        return Snapshot(x.detach().cpu()).attach_weights(data, *columns)


def _attach_conditions(
    reference: Marginals, snapshots: list[Snapshot], containers: dict[int, tuple[str, Data]]
) -> list[Snapshot]:
    """Read the conditions of the snapshots that came from `containers`, and mark a control."""
    settings = reference.condition_column, reference.covariate_columns
    conditions = [snapshot.condition for snapshot in snapshots]
    names = [*list_column_names(settings[0]), *list_column_names(settings[1])]
    if len(snapshots) > 1 and 0 in containers:
        has_conditions = any(has_covariate(containers[0][1], name) for name in names)
        containers = containers if has_conditions else {i: containers[i] for i in containers if i}
    if containers:
        counts = [len(snapshots[index]) for index in containers]
        control_index = 0 if 0 in containers else -1
        values, _ = read_conditions([*containers.values()], counts, *settings, control_index)
        for index, condition in zip(containers, values, strict=True):
            conditions[index] = condition
    if conditions[0] is None and conditions[-1] is not None:
        conditions[0] = build_control_values(conditions[-1], len(snapshots[0]))
    return [replace(s, condition=c) for s, c in zip(snapshots, conditions, strict=True)]


def _read_paired_streams(reference: Marginals, samples: NamedData) -> list[Snapshot]:
    """Return the first buffer of one data set of pairs, or of two aligned data sets."""
    names, (source, target) = zip(*samples, strict=True)
    pairs = source if source is target else zip_datasets(source, target)
    buffer = _read_first_buffer(reference, names[0], pairs, 2, may_be_control=False)
    named_buffers = list(zip(names, (buffer.x_0, buffer.x_1), strict=True))
    features = read_named_features(reference.layout, named_buffers)
    return [Snapshot(x, buffer.target_conditions) for x in features]


def _read_first_buffer(
    reference: Marginals, name: str, data: Data, samples_per_item: int, may_be_control: bool
) -> StreamBuffer:
    """Return the first buffer of a data set, with the condition entries that `reference` names."""
    plain_stream = DatasetStream(name, data, 0, key=reference.layout.key, ends=samples_per_item)
    stream = replace(
        plain_stream,
        class_names=list_column_names(reference.condition_column),
        covariate_names=reference.covariate_columns or (),
    )
    is_conditional = stream.class_names or stream.covariate_names
    if is_conditional and may_be_control and not stream.peek_conditions():
        stream = plain_stream
    return StreamBuffer.from_chunks([stream.open(None)[1]], samples_per_item)
