"""Exporting a bridge as a `torch.export` program, which needs only torch to run."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.neural import NeuralModel
from bridgematch.data.codecs.transform import compose_data_transform
from bridgematch.errors import UnsupportedError, lookup_option
from bridgematch.transforms.base import ComposedTransform

EXAMPLE_BATCH_SIZE = 3  # The tracer would specialise a batch size of 0 or 1.


class _BridgeModule(nn.Module):
    """A CPU copy of a bridge's only segment and of its transforms."""

    def __init__(self, bridge: BridgeComponents) -> None:
        super().__init__()
        model = deepcopy(bridge.first_segment.model).to(torch.device("cpu"))
        codecs = [deepcopy(codec).cpu() for codec in bridge.codecs]
        self.segment = replace(bridge.first_segment, model=model)
        data_transform = compose_data_transform(codecs, bridge.column_support)
        self.transform = ComposedTransform([data_transform, self.segment.transform])
        # Registering the modules makes their weights parameters of the program.
        members = [*vars(model).values(), *codecs]
        self.weights = nn.ModuleList(member for member in members if isinstance(member, nn.Module))


class _MapModule(_BridgeModule):
    def forward(self, x: Tensor) -> Tensor:
        z = self.transform.forward(x, 0.0).to(self.segment.model.dtype)
        return self.transform.inverse(self.segment.model.sample_traceable(z), 1.0).to(x.dtype)


class _DriftModule(_BridgeModule):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.segment.compute_chunk_drift(x, t, reverse=False).to(x.dtype)


def export_program(bridge: BridgeComponents, what: str) -> ExportedProgram:
    """Trace a bridge's map or drift, for any batch size.

    Args:
        bridge: A bridge with one segment, whose source is data.
        what: "map" or "drift".

    Returns:
        The exported program.
    """
    module_class = lookup_option("export type", what, {"map": _MapModule, "drift": _DriftModule})
    model, is_drift = bridge.piecewise_model, what == "drift"
    is_composite = model.conditions or len(model.times) > 2 or bridge.noise_source
    if is_composite or (is_drift and bridge.codecs):
        raise UnsupportedError(
            f"export({what!r}) does not support conditions, a time course"
            f"{', a codec' if is_drift else ''} or a noise source. Call bridge.part() to select "
            "one condition and interval, without codecs, and export that."
        )
    if is_drift and not isinstance(bridge.first_segment.model, NeuralModel):
        raise UnsupportedError("export('drift') needs a neural method, such as icfm or sf2m.")
    x, t = torch.zeros(EXAMPLE_BATCH_SIZE, *bridge.layout.shape), torch.zeros(EXAMPLE_BATCH_SIZE)
    example = (x, t) if is_drift else (x,)
    with torch.no_grad():
        return torch.export.export(
            module_class(bridge).eval(), example, dynamic_shapes=[{0: Dim.DYNAMIC}] * len(example)
        )
