"""`bridgematch transport`: apply a fitted bridge to a file of samples or a directory of images."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.cli.instantiation import import_codec
from bridgematch.cli.model_command import ModelCommandSettings
from bridgematch.cli.sampling import build_sampling_options, count_per_sample_entries
from bridgematch.cli.series import write_generated_paths
from bridgematch.data.containers import Data
from bridgematch.data.images.intensity import interpolate_intensity_range
from bridgematch.data.layout import read_named_features
from bridgematch.data.table_output import write_samples
from bridgematch.errors import InputError
from bridgematch.io.tables.files import TABLE_SUFFIXES, get_table_suffix, read_samples
from bridgematch.runs.job import Job
from bridgematch.runs.outputs import check_overwrite
from bridgematch.runtime.randomness import derive_seed
from bridgematch.schema import Config, Count, ExpandedPath, OneOrMany, Seed


class TransportSettings(ModelCommandSettings):
    """The keys of conf/transport.yaml."""

    input: Literal["noise"] | ExpandedPath
    output: ExpandedPath
    seed: Seed | None
    samples: Count
    shape: OneOrMany[Count] | None
    batch_size: Count
    label: str | None
    attribute: str


def run(job: Job) -> None:
    """Run the command."""
    settings = TransportSettings.from_known_keys(job.config)
    if series_model := settings.load_series_model(job):
        write_generated_paths(series_model, job)
        return
    if job.config["length"] is not None:
        raise InputError("length applies only to a time-series model. For a bridge, give shape.")
    codec = import_codec(job.config["own_codec"])
    bridge = settings.load_bridge(job, codec)
    options = build_sampling_options(job, bridge.layout)
    if settings.shape and settings.input != "noise":
        raise InputError(
            "shape applies only to input=noise. Other outputs have their input's shape."
        )
    options |= {"shape": tuple(settings.shape)} if settings.shape else {}
    if settings.input == "noise" and "samples" not in job.explicit_keys:
        lengths = count_per_sample_entries(options, bridge.layout)
        settings = settings.replace_values(samples=max(lengths.values(), default=settings.samples))
    has_latent_samples = codec is not None and not bridge.codecs
    if bridge.layout.is_image:
        sample_count = _write_images(bridge, settings, options, decode=lambda x: x)
    elif has_latent_samples and settings.output.suffix.lower() not in TABLE_SUFFIXES:
        sample_count = _write_images(bridge, settings, options, codec.decode)
    else:
        sample_count = _write_table(bridge, settings, options)
    print(f"Wrote {sample_count:,} samples to {settings.output}")


def _sample_outputs(
    bridge: Bridge, settings: TransportSettings, inputs: Data, options: Config, as_tensor: bool
) -> Data:
    """Transport `inputs`; or with input=noise, generate as many samples as `inputs` has."""
    if settings.input == "noise":
        generate = bridge.generate_tensor if as_tensor else bridge.generate
        return generate(len(inputs), **options)
    # An image file has known units, so unusual brightness does not indicate a unit mismatch.
    return bridge.transport(inputs, **{"check_range": not bridge.layout.is_image} | options)


def _read_table(bridge: Bridge, settings: TransportSettings) -> Data:
    if settings.input == "noise":
        return torch.empty(settings.samples, 0)
    read_options = replace(settings.get_read_options(), features=bridge.layout.feature_names)
    table = read_samples(settings.input, read_options)
    read_named_features(bridge.layout, [(str(settings.input), table)])  # Errors name the file.
    return table


def _write_table(bridge: Bridge, settings: TransportSettings, options: Config) -> int:
    """Write the outputs to one file, and return their number."""
    get_table_suffix(settings.output)  # An unsupported format fails before any computation.
    check_overwrite([settings.output], settings.overwrite)
    if settings.samples > 1 and settings.input != "noise":
        raise InputError(
            f"samples={settings.samples} applies only to images and to input=noise. For a table, "
            "sweep over seeds with -m seed=0,1,2."
        )
    inputs, options = _read_table(bridge, settings), options | {"seed": settings.seed}
    outputs = _sample_outputs(bridge, settings, inputs, options, as_tensor=False)
    outputs = outputs.numpy() if isinstance(outputs, Tensor) else outputs
    write_samples(settings.output, outputs, bridge.layout, bridge.time_column)
    return len(outputs)


def _write_images(
    bridge: Bridge, settings: TransportSettings, options: Config, decode: Callable[[Tensor], Tensor]
) -> int:
    """Write each output to an image file, after applying `decode`, and return their number."""
    from bridgematch.data.images.listing import open_images  # These need the `images` extra.
    from bridgematch.data.images.writer import select_output_paths, write_image

    layout, reverse, images = bridge.layout, options.get("reverse", False), None
    batches: Iterator[Tensor]
    if layout.is_image and settings.input != "noise":
        images = open_images(settings.input, settings.label, settings.attribute, settings.output)
        images = images.adapt_to_layout(layout, reverse)
        names, batches = images.names, images.iterate_batches(settings.batch_size)
    else:
        table = _read_table(bridge, settings)
        inputs = table if isinstance(table, Tensor) else layout.read_features(table)
        names = [f"{index:05}.png" for index in range(len(inputs))]
        batches = iter(inputs.split(settings.batch_size))
    position = bridge.piecewise_model.compute_position(options["t"]) if "t" in options else None
    intensity_range = interpolate_intensity_range(layout.depths, position, reverse)
    channel_count = layout.shape[0] if layout.is_image else 3
    draw_count = 1 if settings.input == "noise" else settings.samples
    paths = [
        _list_draw_paths(path, draw_count)
        for path in select_output_paths(settings.output, names, intensity_range, channel_count)
    ]
    check_overwrite([path for draw_paths in paths for path in draw_paths], settings.overwrite)
    headers, offset = images.read_headers() if images else [], 0
    lengths = count_per_sample_entries(options, layout)
    for batch_index, batch in enumerate(batches):
        batch_range = slice(offset, offset + len(batch))
        batch_options = _slice_options(options, lengths, len(names), batch_range)
        for draw in range(draw_count):
            seed = None if settings.seed is None else derive_seed(settings.seed, batch_index, draw)
            draw_options = batch_options | {"seed": seed}
            with torch.no_grad():
                outputs = decode(
                    _sample_outputs(bridge, settings, batch.float(), draw_options, True)
                )
            for index, image in enumerate(outputs, offset):
                header = headers[index] if images and not images.converts_bands else None
                opacity = (
                    images.read_opacity(images.items[index], headers[index]) if images else None
                )
                write_image(paths[index][draw], image, intensity_range, header, opacity)
            del outputs, image  # Free a large image before the next one is read.
        offset += len(batch)
    return len(paths) * draw_count


def _slice_options(
    options: Config, lengths: Mapping[str, int], input_count: int, batch_range: slice
) -> Config:
    """Select one batch's part of the per-sample arrays in `options`, which have `lengths`."""
    for key, length in lengths.items():
        if length != input_count:
            raise InputError(
                f"{key} has {length:,} entries, but there are {input_count:,} inputs. Give one "
                "entry, or one for each input."
            )
    return options | {key: options[key][batch_range] for key in lengths}


def _list_draw_paths(path: Path, draw_count: int) -> list[Path]:
    """Return one path for each draw from the same input. Several draws are numbered from 1."""
    if draw_count == 1:
        return [path]
    return [path.with_stem(f"{path.stem}_{number}") for number in range(1, draw_count + 1)]
