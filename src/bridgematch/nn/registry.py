"""The built-in networks by name, and how a model file stores and restores a network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bridgematch.errors import InputError, lookup_option
from bridgematch.limits import MAX_NETWORK_DEPTH
from bridgematch.nn.custom import CustomConditionalNetwork
from bridgematch.nn.dit import DiT
from bridgematch.nn.local import LocalNet
from bridgematch.nn.mlp import MLP
from bridgematch.nn.patch_unet import PatchUNet
from bridgematch.nn.subspace_mlp import SubspaceMLP
from bridgematch.nn.unet import PretrainedUNet, UNet, is_pretrained

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "mlp": MLP,
    "unet": UNet,
    "local": LocalNet,
    "patch_unet": PatchUNet,
    "dit": DiT,
}
_STORED_NETWORKS = NETWORKS | {"pretrained_unet": PretrainedUNet, "subspace_mlp": SubspaceMLP}
_STORED_ARGUMENTS = ("width", "depth", "reach", "layout", "paired", "subspace_dim")
MAX_CONDITION_NUMEL = 2**26  # per sample. No stored weight bounds a custom network's condition.


def get_network_name(network: nn.Module) -> str | None:
    """Return the name under which a built-in network is stored, or None for a user's network."""
    return next((name for name, cls in _STORED_NETWORKS.items() if type(network) is cls), None)


def describe_network(network: Any) -> dict[str, Any]:
    """Return the header entries from which `restore_network` rebuilds the architecture."""
    name = get_network_name(network)
    config: dict[str, Any]
    if isinstance(network, CustomConditionalNetwork):
        config = {"paired": network.paired, "class_indices": network.takes_class_indices}
    elif name is None:
        return {"network": None, "network_config": None}
    else:
        config = dict(network.config)
    match network.condition_shapes:
        case []:
            pass
        case [(size,)]:
            config["code_size"] = size
        case shapes:
            config["condition_shapes"] = [list(shape) for shape in shapes]
    return {"network": name, "network_config": config}


def restore_network(
    state: tuple[dict[str, Any], dict[str, Tensor]],
    shape: tuple[int, ...],
    network: nn.Module | None,
) -> nn.Module:
    """Rebuild a stored network, without its weights.

    Args:
        state: a header with the entries of `describe_network`, and the stored tensors.
        shape: the shape of one sample.
        network: the user's network, if the model was trained with one.

    Returns:
        A network to pass to `load_weights`. A built-in one is on the meta device.
    """
    header, tensors = state
    name, config = header["network"], header["network_config"]
    if network is not None and not is_pretrained(network):  # A diffusers model is stored whole.
        if name is not None or config is None:
            return network
        shapes = _read_condition_shapes(config)
        return CustomConditionalNetwork(network, config["paired"], shapes, config["class_indices"])
    if name is None:
        raise InputError(
            "was trained with your own network. Pass one of the same architecture: "
            "bm.load(path, network=...), or network={_target_:...} on the command line."
        )
    if config["depth"] > min(MAX_NETWORK_DEPTH, len(tensors)):
        raise ValueError(f"its network's depth={config['depth']} exceeds its stored weights")
    arguments = {key: config[key] for key in _STORED_ARGUMENTS if key in config}
    network_class = lookup_option("network", name, _STORED_NETWORKS)
    with torch.device("meta"):  # Sizes in a file allocate nothing until tensors match them.
        return network_class(shape, **arguments, condition_shapes=_read_condition_shapes(config))


def load_weights[M: nn.Module](module: M, tensors: dict[str, Tensor]) -> M:
    """Return `module` in float32, with `tensors` as its weights."""
    try:
        module.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise InputError(f"its weights do not fit the network. {reason[:300]}") from error
    return module.float()  # Buffers that are not stored have the default dtype.


def _read_condition_shapes(config: dict[str, Any]) -> list[torch.Size]:
    stored = [[config["code_size"]]] if config.get("code_size") else config.get("condition_shapes")
    shapes = [torch.Size(shape) for shape in stored or ()]
    if not all(0 < shape.numel() <= MAX_CONDITION_NUMEL for shape in shapes):
        raise ValueError(f"its network's condition shapes {stored} are out of range")
    return shapes
