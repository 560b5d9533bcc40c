"""A user's network: a validated copy to train, and the symmetries that normalisation must keep."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bridgematch.errors import InputError
from bridgematch.maths.pairs import Pairs
from bridgematch.nn.custom import CustomConditionalNetwork
from bridgematch.runtime.module_copy import copy_module
from bridgematch.runtime.randomness import fork_global_rng
from bridgematch.transforms.scaling import Scaling

WEIGHT_PERTURBATION = 0.05  # A zero-initialised output layer would have every symmetry.
ROUNDING_TOLERANCE = 1e-4


def copy_network(network: nn.Module) -> nn.Module:
    """Return a float32 copy of `network` on the CPU."""
    return copy_module(network).cpu().float()


def prepare_custom_network(network: nn.Module, pairs: Pairs, paired: bool) -> nn.Module:
    """Return a validated float32 copy of a user's network, to train.

    If `pairs` has a condition, the copy is wrapped so that it can be called without one. Classes
    are passed as one-hot vectors, or as indices if the network accepts only those.

    Args:
        network: the user's network, which is not modified.
        pairs: the training samples.
        paired: whether the network also takes a paired SDE's start point.

    Returns:
        The network to train.
    """
    x = pairs.x_0[[0, -1]].float().cpu()
    if pairs.condition is None or isinstance(network, CustomConditionalNetwork):
        return validate_network(copy_network(network), x, paired)
    shapes, condition = [pairs.condition.shape[1:]], pairs.condition[[0, -1]].cpu()

    def wrap_network(takes_class_indices: bool) -> nn.Module:
        wrapper = CustomConditionalNetwork(
            copy_network(network), paired, shapes, takes_class_indices
        )
        return validate_network(wrapper, x, paired, condition)

    try:
        return wrap_network(takes_class_indices=False)
    except InputError as error:
        if not _is_one_hot(pairs.condition):
            raise
        class_count = condition.shape[1]
        condition = condition * torch.tensor([[1.0], [0.0]]).to(x)  # Probe the null class too.
        try:
            return wrap_network(takes_class_indices=True)
        except InputError as index_error:
            raise InputError(
                f"{error} Classes are passed as one-hot vectors (n, {class_count}), or else as "
                f"indices (n,) from 0 to {class_count}, of which the last means no class: use "
                f"nn.Linear({class_count}, ...) or nn.Embedding({class_count + 1}, ...)."
            ) from index_error


def validate_network(
    network: nn.Module, x: Tensor, paired: bool, condition: Tensor | None = None
) -> nn.Module:
    """Check that a network accepts the training call, and initialise its lazy layers.

    Args:
        network: the network to check.
        x: two float32 samples, (2, ...).
        paired: whether the network also takes the start point.
        condition: the conditions of `x`, if it has any.

    Returns:
        `network`, in training mode except for layers that were frozen in eval mode.
    """
    argument, inputs = ", start" * paired, f"float32 x of shape {tuple(x.shape)}"
    if condition is not None:
        argument = ", (start, condition)" if paired else ", condition"
        inputs += f", condition of shape {tuple(condition.shape)}"
    call = f"network(x, t{argument})"
    modes = {module: module.training for module in network.modules()}
    try:
        with torch.no_grad(), fork_global_rng("probe"):
            output_shape = tuple(_evaluate_network(network.eval(), x, paired, condition).shape)
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise InputError(f"{call} failed on {inputs} and t of shape (2,): {error}") from error
    if output_shape != x.shape:
        raise InputError(f"{call} must return x's shape, {tuple(x.shape)}, not {output_shape}.")
    for module, training in modes.items():
        module.training = training or not any(modes.values())
    return network


@torch.no_grad()
def find_equivariant_axes(network: nn.Module, pairs: Pairs, paired: bool) -> list[int]:
    """Find the axes along which a network's architecture commutes with a cyclic shift.

    Those are the point axis of a set network, and the spatial axes of a circular convolution.

    Args:
        network: the network, which is not modified.
        pairs: the training samples.
        paired: whether the network also takes the start point.

    Returns:
        Indices into the shape of one sample, of axes longer than 1.
    """
    shape = pairs.x_0.shape[1:]
    with fork_global_rng("symmetry probe"):
        x = torch.randn(2, *shape, dtype=torch.float32)
        probe = prepare_custom_network(network, pairs, paired).eval()
        for parameter in probe.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=WEIGHT_PERTURBATION)
        output = _evaluate_network(probe, x, paired)
        errors = [
            (_evaluate_network(probe, x.roll(1, axis), paired) - output.roll(1, axis)).norm()
            for axis in range(1, x.ndim)
        ]
    tolerance = ROUNDING_TOLERANCE * output.norm()
    return [axis for axis, error in enumerate(errors) if shape[axis] > 1 and error <= tolerance]


def pool_means(scaling: Scaling, axes: list[int]) -> Scaling:
    """Return `scaling` with means that are constant along `axes`, and the scale about those."""
    means = torch.stack([scaling.source_mean, scaling.target_mean])
    pooled = means.mean([axis + 1 for axis in axes], keepdim=True).expand_as(means)
    scale = (scaling.scale**2 + float((means - pooled).square().mean())) ** 0.5
    return replace(
        scaling, source_mean=pooled[0].clone(), target_mean=pooled[1].clone(), scale=scale
    )


def _is_one_hot(condition: Tensor) -> bool:
    is_binary = condition.ndim == 2 and ((condition == 0) | (condition == 1)).all()
    return bool(is_binary and (condition.sum(1) == 1).all())


def _evaluate_network(
    network: nn.Module, x: Tensor, paired: bool, condition: Tensor | None = None
) -> Tensor:
    parts = [x] * paired + ([] if condition is None else [condition])
    arguments = [tuple(parts)] if len(parts) > 1 else parts
    output: Tensor = network(x, x.new_full((len(x),), 0.5), *arguments)
    return output
