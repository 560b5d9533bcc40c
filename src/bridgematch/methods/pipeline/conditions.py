"""Choose and fit the `Conditions` of a fit, and split its samples into groups."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from bridgematch.bridges.bridge import Bridge
from bridgematch.conditioning.base import Conditions
from bridgematch.conditioning.classes import BinnedCovariate, ClassConditions
from bridgematch.conditioning.levels import count_class_columns, find_trainable_levels
from bridgematch.conditioning.network import NetworkConditions
from bridgematch.conditioning.shared import SharedConditions
from bridgematch.data.condition_values import (
    MAX_CLASSES,
    ConditionValues,
    build_control_values,
    is_covariate,
)
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.common_scale import compute_common_scale
from bridgematch.methods.neural.settings import NeuralSettings
from bridgematch.methods.pipeline.class_sharing import can_share_network, has_built_in_network
from bridgematch.methods.settings import MethodSettings
from bridgematch.nn.custom import accepts_condition

MAX_SEPARATE_CLASSES = 8  # that each get their own fit by default
MAX_ONE_HOT_CLASSES = 1024  # With more, the regressed effects need less memory and less data.
DEFAULT_LABEL_DROPOUT = 0.1


def fit_conditions(
    marginals: Marginals,
    latents: Sequence[Tensor],
    settings: MethodSettings,
    one_model: bool | None,
    keeps_classes: bool,
    start: Bridge | None,
    is_table: bool = False,
    allow_network: bool = True,
) -> Conditions | None:
    """Choose how the fit uses its classes and covariates, and fit that model of them.

    Args:
        marginals: the training data.
        latents: each snapshot's encoded samples, (n, ...).
        settings: the method's settings.
        one_model: True for regressed effects, False for a segment per class, or None to choose.
        keeps_classes: whether the method needs a segment per class, as learned growth does.
        start: the bridge to fine-tune, whose type of conditions is kept.
        is_table: whether the columns have unrelated units.
        allow_network: False for a run that began before covariates could reach a network.

    Returns:
        The fitted conditions, or None if the data has none.
    """
    if marginals.snapshots[-1].condition is None:
        return None
    marginals = _mark_noise_as_control(marginals, latents)
    values = [s.condition for s in marginals.snapshots if s.condition is not None]
    previous = start.piecewise_model.conditions if start else None
    if isinstance(previous, BinnedCovariate):
        raise UnsupportedError(
            "start_from has a covariate in groups, as 0.1.0 did. Fit without start_from."
        )
    if isinstance(previous, NetworkConditions):
        return _reuse_network_conditions(previous, marginals, settings)
    if previous:
        one_model = isinstance(previous, SharedConditions)
    allow_network &= not (start or one_model or keeps_classes) and _takes_conditions(settings)
    if allow_network and (fitted := _fit_network_conditions(marginals, settings, one_model)):
        return fitted
    _require_groupable(marginals, values[-1])
    if not (one_model or values[-1].dtype.names or is_covariate(values[-1])):
        classes = ClassConditions.fit(marginals.condition_column, values)
        keeps_classes |= one_model is False or can_share_network(settings)
        if len(classes.group_names) <= (MAX_CLASSES if keeps_classes else MAX_SEPARATE_CLASSES):
            return classes
    if one_model is False:
        raise UnsupportedError(
            f"A bridge for each class needs at most {MAX_CLASSES} classes, and no covariate. "
            "Fit without one_model=false or start_from."
        )
    shared = previous if isinstance(previous, SharedConditions) else None
    if shared:
        _require_same_columns(shared, marginals, len(shared.effects) == len(values))
    is_vector = latents[0].ndim == 2
    scale = compute_common_scale(latents[0], latents[-1], is_table) if is_vector else None
    return SharedConditions.fit(marginals, latents, scale, shared)


def resolve_label_dropout[S: MethodSettings](settings: S, conditions: Conditions | None) -> S:
    """Return `settings` with the dropout probability that `fit_conditions` has chosen."""
    if isinstance(conditions, NetworkConditions):
        return settings.replace_values(label_dropout=conditions.dropout)
    return settings


def split_into_groups(
    conditions: Conditions | None, marginals: Marginals, latents: Sequence[Tensor], split_name: str
) -> list[list[Snapshot]]:
    """Collect the samples that each group is fitted to.

    Args:
        conditions: the fitted conditions, if there are any.
        marginals: the data.
        latents: each snapshot's encoded samples, (n, ...).
        split_name: a prefix for a snapshot's name in an error message, such as "validation's ".

    Returns:
        For each group, its encoded samples of each snapshot, with the conditions' effects removed.
    """
    snapshots = _mark_noise_as_control(marginals, latents).snapshots
    snapshots = [replace(s, samples=z) for s, z in zip(snapshots, latents, strict=True)]
    if conditions is None or isinstance(conditions, NetworkConditions):
        return [snapshots]
    groups: list[list[Snapshot]] = [[] for _ in conditions.group_names]
    for index, snapshot in enumerate(snapshots):
        assert snapshot.condition is not None
        for group, members in enumerate(conditions.find_group_members(snapshot.condition, index)):
            if not len(members):
                is_target = len(snapshots) == 2 and index == 1
                name = "target" if is_target else f"time {marginals.times[index]:g}"
                raise InputError(
                    f"The condition {conditions.group_names[group]!r} has no rows in the "
                    f"{split_name}{name}."
                )
            part, values = snapshot.select_samples(members), snapshot.condition[members.numpy()]
            effect = conditions.compute_effect(values, group, index, part.x)
            groups[group].append(replace(part, samples=effect.remove(part.x)))
    return groups


def _mark_noise_as_control(marginals: Marginals, latents: Sequence[Tensor]) -> Marginals:
    """Replace a noise source's placeholder snapshot by noise that serves every condition."""
    if not marginals.noise_source:
        return marginals
    target = marginals.snapshots[-1].condition
    control = None if target is None else build_control_values(target, len(latents[0]))
    return replace(marginals, snapshots=[Snapshot(latents[0], control), *marginals.snapshots[1:]])


def _takes_conditions(settings: MethodSettings) -> bool:
    if not (isinstance(settings, NeuralSettings) and settings.can_share_network):
        return False
    if has_built_in_network(settings):
        return True
    has_extra_input = settings.objective.roles == "paired" or settings.loss == "mean_flow"
    network = settings.network
    return isinstance(network, nn.Module) and accepts_condition(network, has_extra_input)


def _fit_network_conditions(
    marginals: Marginals,
    settings: MethodSettings,
    one_model: bool | None,
) -> NetworkConditions | None:
    """Return None where a segment per class, or regressed effects, suit the data better."""
    values = [s.condition for s in marginals.snapshots if s.condition is not None]
    target, is_built_in = values[-1], has_built_in_network(settings)
    is_generative = marginals.noise_source or marginals.stream is not None
    # Data sets for generative models have many integer classes, where a table would have a dose.
    has_indices = target.dtype.kind in "iu" and (is_generative or len(marginals.layout.shape) > 1)
    is_quantity = not has_indices and is_covariate(target)
    column_count = 0 if is_quantity else count_class_columns(marginals.condition_column, target)
    levels = find_trainable_levels(values, column_count, marginals.stream)
    class_count = sum(map(len, levels))
    has_covariates = is_quantity or bool(target.dtype.names)
    if class_count > MAX_ONE_HOT_CLASSES and not marginals.stream:
        return None
    if is_built_in and not is_generative:
        # A segment per class normalises each class's columns separately, which suits tables.
        has_few_classes = np.prod([len(classes) for classes in levels]) <= MAX_CLASSES
        if one_model is False or (has_few_classes and not (has_covariates or is_covariate(target))):
            return None
    conditions = NetworkConditions.fit(marginals, levels, standardise=is_built_in)
    dropout = getattr(settings, "label_dropout", None)
    if dropout is None:
        dropout = DEFAULT_LABEL_DROPOUT if conditions.reserves_zero(target) else 0.0
    return replace(conditions, dropout=dropout)


def _reuse_network_conditions(
    conditions: NetworkConditions, marginals: Marginals, settings: MethodSettings
) -> NetworkConditions:
    _require_same_columns(conditions, marginals)
    target = marginals.snapshots[-1].condition
    assert target is not None
    conditions.encode(target)  # This rejects a class that the network has no input for.
    dropout = getattr(settings, "label_dropout", None)
    return conditions if dropout is None else replace(conditions, dropout=dropout)


def _require_same_columns(
    conditions: Conditions, marginals: Marginals, has_same_times: bool = True
) -> None:
    if not has_same_times or list(conditions.covariate_dims) != list(marginals.covariate_dims):
        raise InputError(
            "start_from was fitted with other times or conditions than these. Give the same ones."
        )


def _require_groupable(marginals: Marginals, values: ConditionValues) -> None:
    """Streams and array covariates can only be given to a network."""
    is_array = values.dtype.names and values["covariates"].ndim > 2
    if is_array or marginals.stream:
        subject = "Covariates that are images or sequences" if is_array else "A stream's conditions"
        raise UnsupportedError(
            f"{subject} need a network that takes them. Use a neural method such as icfm, with a "
            "built-in network or one with forward(x, t, condition), and leave out one_model, "
            "one_network=false, start_from, unbalanced, patch, anchor and mix."
        )
