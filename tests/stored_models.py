"""The deterministic outputs by which a stored model is compared with the release that wrote it."""

import math

import numpy as np
import torch

from bridgematch.conditioning.classes import BinnedCovariate

COVARIATE = 0.3


def compute_fingerprint(bridge):
    """Return a flat array that depends on every part of the model file, without random draws."""
    shape = bridge.layout.shape
    x = torch.linspace(0, 1, 3 * math.prod(shape)).view(3, *shape)
    z, conditions = bridge.encode(x), bridge.piecewise_model.conditions
    outputs = [bridge.decode(z)]
    covariate = COVARIATE if conditions and conditions.covariate_dims else None
    classes = [None] if conditions is None else conditions.classes or [COVARIATE]
    for condition in conditions.levels[0][:2] if covariate else classes:
        parts = [bridge.part(condition, start, covariate) for start in bridge.times[:-1]]
        outputs += _evaluate_parts(bridge, parts, x, z)
    if bridge.settings["family"] != "adversarial":
        if bridge.settings.get("backward"):
            outputs.append(parts[0].drift(z, 0.5, reverse=True))
        if bridge.settings.get("calls"):
            outputs += [bridge.transport(x), bridge.transport(x, t=0.3)]
    if bridge.growth_models:
        outputs.append(bridge.growth(x))
    if bridge.column_support:
        outputs.append(bridge.column_support.quantise(3 * x - 1))
    if isinstance(conditions, BinnedCovariate):
        outputs.append(conditions.compute_trend(np.array([COVARIATE]), 0, 0.5))
    return torch.cat([output.flatten().float() for output in outputs]).numpy()


def _evaluate_parts(bridge, parts, x, z):
    """Return the drift of each part, or a substitute for a model that has no drift at a point."""
    model = parts[0].first_segment.model
    if bridge.settings["family"] == "adversarial":
        t = torch.full((3,), 0.5)
        return [model.network.predict_endpoint(z, t, -z, reverse) for reverse in (False, True)]
    if bridge.settings.get("loss") == "endpoint":
        return [model.network.endpoint(0.5, z, -z, reverse) for reverse in (False, True)]
    if bridge.settings["family"] == "patch":
        return [bridge.transport(x)]
    return [part.drift(z, t) for part in parts for t in (0.1, 0.9)]
