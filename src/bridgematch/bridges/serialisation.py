"""Converting a bridge to the header and tensors of a model file, and back.

Every key here is part of the file format, which docs/reference/model-format.md describes.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.model import Model, State
from bridgematch.bridges.neural import NeuralModel
from bridgematch.bridges.piecewise import PiecewiseModel
from bridgematch.bridges.segment import Segment
from bridgematch.bridges.segment_conditions import bind_class_label
from bridgematch.bridges.traits import BridgeTraits
from bridgematch.conditioning.serialisation import load_conditions
from bridgematch.data.codecs.base import Codec
from bridgematch.data.codecs.registry import get_codec_state, restore_codec
from bridgematch.data.layout import Layout
from bridgematch.io.migrations import migrate_model_state
from bridgematch.potentials.optimality import Optimality
from bridgematch.runtime.state_dicts import add_prefix, extract_prefixed
from bridgematch.singlecell.growth import GrowthModel
from bridgematch.transforms.column_support import ColumnSupport
from bridgematch.transforms.quantile import QuantileTransform
from bridgematch.transforms.relations import Relations
from bridgematch.transforms.scaling import Scaling

# The header of a segment that uses the first group's network, with its own label and quantiles
SHARED_SEGMENT_HEADER = {"kind": "shared"}


def get_bridge_state(bridge: BridgeComponents) -> State:
    """Return the JSON header and the tensors from which `restore_bridge` rebuilds `bridge`."""
    piecewise_header, tensors = _get_piecewise_state(bridge.piecewise_model)
    codec_states = [get_codec_state(codec) for codec in bridge.codecs]
    header = {
        "settings": bridge.settings,
        "traits": bridge.traits.get_header(),
        "time_column": bridge.time_column,
        "noise_source": bridge.noise_source,
        "layout": bridge.layout.get_header(),
        "route": piecewise_header,
        "codecs": [codec_header for codec_header, _ in codec_states],
    }
    for index, (_, codec_tensors) in enumerate(codec_states):
        tensors |= add_prefix(f"codec.{index}.", codec_tensors)
    if bridge.column_support:
        header["relations"] = bridge.column_support.relations.get_header()
        tensors |= add_prefix("possible.", bridge.column_support.tensors)
    for group, growth_models in enumerate(bridge.growth_models):
        for interval, growth_model in enumerate(growth_models):
            tensors |= add_prefix(f"growth.{group}.{interval}.", growth_model.get_tensors())
    if bridge.input_ranges is not None:
        tensors["input_ranges"] = bridge.input_ranges
    return json.loads(json.dumps(header)), tensors  # The round trip leaves only plain values.


def restore_bridge[B: BridgeComponents](
    bridge_class: type[B], state: State, network: nn.Module | None, codec: Codec | None
) -> B:
    """Rebuild a bridge that any release stored.

    Args:
        bridge_class: The class to instantiate.
        state: The result of `get_bridge_state`.
        network: The caller's architecture, if the bridge was fitted with a custom network.
        codec: The caller's codec, if the bridge was fitted with a custom codec.

    Returns:
        The bridge, on the CPU.

    Raises:
        ValueError: If the parts of `state` contradict each other.
    """
    header, tensors = migrate_model_state(*state)
    layout = Layout.from_header(header["layout"])
    piecewise_model = _restore_piecewise_model(header["route"], tensors, network)
    codecs = [
        restore_codec(codec_header, extract_prefixed(f"codec.{index}.", tensors), codec)
        for index, codec_header in enumerate(header["codecs"])
    ]
    shape = codecs[0].shape if codecs else piecewise_model.segments[0][0].shape
    if shape != layout.shape or not isinstance(header["settings"], dict):
        raise ValueError("its layout or settings do not match its weights")
    column_support = None
    if support_tensors := extract_prefixed("possible.", tensors):
        relations = Relations.from_header(header.get("relations", {}), shape[0])
        column_support = ColumnSupport.from_tensors(support_tensors, shape, relations)
    ranges = tensors.get("input_ranges")
    if ranges is not None and ranges.shape != (len(piecewise_model.times), 2, *shape):
        raise ValueError("its input ranges do not match its columns")
    return bridge_class(
        piecewise_model,
        layout,
        header["settings"],
        codecs=codecs,
        time_column=header["time_column"],
        noise_source=header["noise_source"],
        column_support=column_support,
        growth_models=_restore_growth_models(tensors, piecewise_model),
        input_ranges=ranges,
        traits=BridgeTraits.from_header(header["traits"]),
    )


def _get_piecewise_state(model: PiecewiseModel) -> State:
    segment_headers: list[list[object]] = [[] for _ in model.segments]
    tensors: dict[str, Tensor] = {}
    for group, interval in np.ndindex(len(model.segments), len(model.times) - 1):
        segment, prefix = model.segments[group][interval], f"leg.{group}.{interval}."
        if group and isinstance(segment.model, NeuralModel) and segment.model.label is not None:
            segment_headers[group].append(SHARED_SEGMENT_HEADER)
        else:
            segment_header, segment_tensors = _get_segment_state(segment)
            segment_headers[group].append(segment_header)
            tensors |= add_prefix(prefix, segment_tensors)
        if segment.quantiles:
            tensors |= add_prefix(f"{prefix}quantiles.", segment.quantiles.tensors)
    conditions_header = None
    if model.conditions is not None:
        conditions_header, conditions_tensors = model.conditions.get_state()
        tensors |= add_prefix("conditions.", conditions_tensors)
    header = {"legs": segment_headers, "times": list(model.times), "conditions": conditions_header}
    return header, tensors


def _restore_piecewise_model(
    header: Mapping[str, Any], tensors: Mapping[str, Tensor], network: nn.Module | None
) -> PiecewiseModel:
    segments: list[list[Segment]] = []
    for group, segment_headers in enumerate(header["legs"]):
        segments.append([])
        for interval, segment_header in enumerate(segment_headers):
            segment_tensors = extract_prefixed(f"leg.{group}.{interval}.", tensors)
            if segment_header == SHARED_SEGMENT_HEADER:
                segment = bind_class_label(segments[0][interval], group)
            else:
                segment = _restore_segment(segment_header, segment_tensors, network)
            quantiles = None
            if quantile_tensors := extract_prefixed("quantiles.", segment_tensors):
                quantiles = QuantileTransform.from_tensors(quantile_tensors, segment.shape)
            segments[group].append(replace(segment, quantiles=quantiles))
    conditions = load_conditions(header["conditions"], extract_prefixed("conditions.", tensors))
    if conditions and not isinstance(conditions.column, str | list | None):
        raise ValueError("its condition columns have no names")
    durations = np.diff(header["times"])
    if not (len(durations) and (durations > 0).all() and np.isfinite(durations).all()):
        raise ValueError("its times do not increase")
    group_count = len(conditions.group_names) if conditions else 1
    if list(map(len, segments)) != [len(durations)] * group_count:
        raise ValueError("its segments do not match its times and conditions")
    return PiecewiseModel(segments, header["times"], conditions)


def _get_segment_state(segment: Segment) -> State:
    """Return the state of `segment`, without its quantile transform."""
    model_header, model_tensors = segment.model.get_state()
    header = {"kind": segment.model.kind, "model": model_header, "scale": segment.scaling.scale}
    if segment.optimality:
        header["optimality"] = segment.optimality._asdict()
    scaling_tensors = add_prefix("scaling.", segment.scaling.tensors)
    return header, add_prefix("model.", model_tensors) | scaling_tensors


def _restore_segment(
    header: Mapping[str, Any], tensors: Mapping[str, Tensor], network: nn.Module | None
) -> Segment:
    scaling = Scaling.from_tensors(extract_prefixed("scaling.", tensors), header["scale"])
    model_class = Model.get_kind_class(header["kind"])
    model_state = header["model"], extract_prefixed("model.", tensors)
    model = model_class.from_state(model_state, tuple(scaling.source_mean.shape), network)
    metrics = {name: float(value) for name, value in header.get("optimality", {}).items()}
    return Segment(model, scaling, optimality=Optimality(**metrics) if metrics else None)


def _restore_growth_models(
    tensors: Mapping[str, Tensor], model: PiecewiseModel
) -> list[list[GrowthModel]]:
    if not extract_prefixed("growth.", tensors):
        return []
    dim = model.segments[0][0].scaling.source_mean.numel()
    return [
        [
            GrowthModel.from_tensors(extract_prefixed(f"growth.{group}.{interval}.", tensors), dim)
            for interval in range(len(segments))
        ]
        for group, segments in enumerate(model.segments)
    ]
