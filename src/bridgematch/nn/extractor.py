"""A frozen, pretrained image network from the model hub, which gives a discriminator its inputs."""

import logging
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.errors import InputError, require_extra
from bridgematch.nn.layers import PointwiseConv, keep_channels_last

STAGE_INDICES = (1, 2, 3)  # of timm's feature maps: strides 4, 8 and 16
WITHOUT_EXTRACTOR = "To train without it, set extractor=None: method=asbm method.extractor=null."


class FeatureExtractor(nn.Module):
    """Maps normalised RGB or greyscale images to feature maps at three resolutions.

    Args:
        name: a timm model on the Hugging Face hub, or a directory with its `config.json` and
            `model.safetensors`.
        size: the (height, width) that images are resized to.
        shift, scale: (channels,) and a number, such that shift + scale × image lies in [0, 1].
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: tuple[int, int], shift: Tensor, scale: float) -> None:
        super().__init__()
        network = _load_pretrained(name)
        mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
        self.register_buffer("mean", ((mean - shift) / scale).float().view(-1, 1, 1))
        self.register_buffer("std", (std / scale).float().view(-1, 1, 1))
        self.size, self.network = size, _fuse_layers(network.eval().float())
        self.requires_grad_(False).train()  # No layer that is left depends on the mode.
        keep_channels_last(self)

    def forward(self, images: Tensor) -> list[Tensor]:
        x = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if x.shape[2:] != self.size:
            x = functional.interpolate(x, self.size, mode="bilinear")
        return list(self.network(x))


def _load_pretrained(name: str) -> Any:
    try:
        timm, hub = require_extra("timm", "images"), require_extra("huggingface_hub", "images")
    except InputError as error:
        raise InputError(f"extractor={name}: {error} {WITHOUT_EXTRACTOR}") from error
    logger = logging.getLogger("timm")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)  # It warns of the classifier's weights, which go unused.
        directory = name if Path(name).is_dir() else _find_or_download(hub, name)
        return timm.create_model(
            f"local-dir:{directory}", True, features_only=True, out_indices=STAGE_INDICES
        )
    except Exception as error:  # The hub's client raises its HTTP library's own exception types.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise InputError(
            f"Cannot load extractor={name} as a timm model: {reason} {WITHOUT_EXTRACTOR}"
        ) from error
    finally:
        logger.setLevel(level)


def _find_or_download(hub: Any, name: str) -> Path:
    """A cached copy is used as it is, so that a resumed run gets the weights it began with."""
    for file_name in ("config.json", "model.safetensors"):
        cached = hub.try_to_load_from_cache(name, file_name)
        path = cached if isinstance(cached, str) else hub.hf_hub_download(name, file_name)
    return Path(path).parent


@torch.no_grad()
def _fuse_layers(network: nn.Module) -> nn.Module:
    """Fold each batch norm into the convolution before it, which halves the time on a CPU."""
    fused = deepcopy(network)
    for parent in list(fused.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, _as_matmul(nn.utils.fuse_conv_bn_eval(conv, norm)))
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
    probe = torch.linspace(0, 999, 3 * 64 * 64, dtype=torch.float32).sin().view(1, 3, 64, 64)
    # Layers that are declared in sequence need not be called in sequence.
    is_equal = torch.allclose(fused(probe)[-1], network(probe)[-1], rtol=1e-2, atol=1e-2)
    return require_extra("timm", "images").layers.freeze_batch_norm_2d(
        fused if is_equal else network
    )


def _as_matmul(conv: Any) -> nn.Module:
    if (conv.kernel_size, conv.stride, conv.groups) != ((1, 1), (1, 1), 1):
        return conv
    layer = PointwiseConv(conv.in_channels, conv.out_channels, device="meta")
    layer.load_state_dict({"weight": conv.weight.flatten(1), "bias": conv.bias}, assign=True)
    return layer
