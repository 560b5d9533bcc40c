"""Creates the initial network of a neural method."""

import math
from typing import cast

from torch import Tensor, nn

from bridgematch.errors import InputError, lookup_option
from bridgematch.maths.mean_flow import INTERVAL_SHAPE, MEAN_FLOW
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.neural.custom_network import prepare_custom_network, validate_network
from bridgematch.methods.neural.defaults import estimate_covariances
from bridgematch.methods.neural.settings import NeuralSettings
from bridgematch.nn.custom import CustomConditionalNetwork
from bridgematch.nn.mlp import MLP
from bridgematch.nn.registry import NETWORKS
from bridgematch.nn.subspace_mlp import SubspaceMLP
from bridgematch.nn.unet import PretrainedUNet, is_pretrained
from bridgematch.runtime.randomness import fork_global_rng
from bridgematch.schema import Config


def get_custom_network(settings: NeuralSettings, pairs: Pairs) -> nn.Module | None:
    """Return the caller's network, or None. For `meanflow`, it is wrapped to take the interval."""
    network = settings.network
    if not isinstance(network, nn.Module) or is_pretrained(network):
        return None
    if settings.objective != MEAN_FLOW:
        return network
    return CustomConditionalNetwork(network, False, _list_condition_shapes(settings, pairs), False)


def compute_input_bound(states: list[Tensor], eps: float) -> float:
    """Return a bound on the network's inputs, from points on the paths and the noise's `eps`."""
    largest = max(abs(float(extreme)) for x in states for extreme in x.aminmax())
    return round(largest + 2 * math.sqrt(eps) + 0.5, 1)


def create_network(
    settings: NeuralSettings,
    pairs: Pairs,
    seed: int,
    input_bound: float,
    initial_network: nn.Module | None,
) -> nn.Module:
    """Create the network that `settings.network` specifies.

    Args:
        settings: the resolved settings.
        pairs: the normalised training samples.
        seed: the seed of the initial weights.
        input_bound: the value at which an MLP clamps its inputs.
        initial_network: the network of `start_from`, or None.

    Returns:
        A network that the caller may modify.
    """
    is_paired = settings.objective.roles == "paired"
    if (custom_network := get_custom_network(settings, pairs)) is not None:
        return prepare_custom_network(custom_network, pairs, is_paired)
    if initial_network is not None:
        if isinstance(initial_network, MLP):
            config = cast(Config, initial_network.config)
            config["reach"] = max(config["reach"], input_bound)
        return initial_network
    shape, width, depth = tuple(pairs.x_0.shape[1:]), cast(int, settings.width), settings.depth
    condition_shapes = _list_condition_shapes(settings, pairs)
    with fork_global_rng(seed, "network"):
        if is_pretrained(settings.network):
            unet = PretrainedUNet.from_pretrained(
                settings.network, shape, is_paired, condition_shapes
            )
            return validate_network(unet.float(), pairs.x_0[[0, -1]].cpu(), is_paired)
        if subspace_dim := settings.subspace_dim:
            if subspace_dim > math.prod(shape) or pairs.paired:
                raise InputError(
                    f"subspace_dim={subspace_dim} needs unpaired samples of at least that "
                    f"dimension, and these have {math.prod(shape)}. Lower it, or set it to 0."
                )
            network = SubspaceMLP(
                shape, width, depth, subspace_dim, condition_shapes=condition_shapes
            )
            return network.fit_gaussians(estimate_covariances(pairs).cpu())
        options = {"reach": input_bound} if settings.network == "mlp" else {}
        return lookup_option("network", settings.network, NETWORKS)(
            shape, width, depth, paired=is_paired, condition_shapes=condition_shapes, **options
        )


def _list_condition_shapes(settings: NeuralSettings, pairs: Pairs) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = [INTERVAL_SHAPE] if settings.objective == MEAN_FLOW else []
    return shapes if pairs.condition is None else [*shapes, tuple(pairs.condition.shape[1:])]
