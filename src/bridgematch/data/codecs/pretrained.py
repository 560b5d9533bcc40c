"""A pretrained diffusers autoencoder as a codec. The model file stores only its name."""

import math
import warnings
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bridgematch.data.codecs.base import StoredCodec
from bridgematch.errors import InputError, lookup_option, require_extra

SUPPORTED_CLASSES = (
    "AutoencoderKL",
    "AutoencoderTiny",
    "AutoencoderDC",
    "AsymmetricAutoencoderKL",
    "VQModel",
)
# The config keys that list an encoder's levels. Each level but the last halves the image.
LEVEL_KEYS = ("encoder_block_out_channels", "down_block_out_channels", "block_out_channels")


class PretrainedCodec(StoredCodec):
    """Encodes images in [0, 1] to a grid of latents, using the posterior's mode.

    Args:
        shape: The images' `(channels, height, width)`.
        model: A model hub name or a directory.
        subfolder: The autoencoder's directory within a pipeline's repository.
        precision: "32" or "bf16".
        signature: The sum of the weights' absolute values, which detects a changed checkpoint.
    """

    kind = "diffusers"
    elements_per_chunk = 2**17

    def __init__(
        self,
        shape: tuple[int, ...],
        model: str,
        subfolder: str | None = None,
        precision: str = "32",
        signature: float | None = None,
    ) -> None:
        super().__init__(
            shape, model=model, subfolder=subfolder, precision=precision, signature=signature
        )

    @cached_property
    def network(self) -> Any:
        """The diffusers module. It loads on first use, and only from safetensors."""
        diffusers = require_extra("diffusers", "images")
        name, subfolder = self.config["model"], self.config["subfolder"]
        try:
            with warnings.catch_warnings():
                # diffusers passes huggingface_hub an argument that it has deprecated.
                warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")
                config = diffusers.AutoencoderKL.load_config(name, subfolder=subfolder)
                class_name = lookup_option(
                    "autoencoder class",
                    config.get("_class_name"),
                    {c: c for c in SUPPORTED_CLASSES},
                )
                network = getattr(diffusers, class_name).from_pretrained(
                    name, subfolder=subfolder, use_safetensors=True, low_cpu_mem_usage=False
                )
        except OSError as error:
            raise InputError(
                f"Cannot load the autoencoder {name}: {str(error).splitlines()[0]}"
            ) from error
        signature = sum(float(p.detach().double().abs().sum()) for p in network.parameters())
        if abs((self.config["signature"] or signature) / signature - 1) > 1e-9:
            raise InputError(
                f"codec.model={name} has other weights than this model was fitted with. "
                "Restore that version of the autoencoder, or fit again."
            )
        self.config["signature"] = signature
        return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    def _call_network(self, method_name: str, x: Tensor) -> Any:
        with torch.autocast(x.device.type, torch.bfloat16, self.config["precision"] == "bf16"):
            return getattr(self.network.to(x.device), method_name)(x, return_dict=False)[0]

    def _encode(self, x: Tensor) -> Tensor:
        config, name = self.network.config, self.config["model"]
        if self.shape[0] not in (1, config["in_channels"]):
            raise InputError(
                f"codec.model={name} takes {config['in_channels']} channel(s), but the images have "
                f"{self.shape[0]}. Set data.channels, or use codec=autoencoder."
            )
        stride = 2 ** (len(next(config[key] for key in LEVEL_KEYS if key in config)) - 1)
        if any(side % stride for side in self.shape[1:]):
            size = stride * math.ceil(max(self.shape[1:]) / stride)
            raise InputError(
                f"codec.model={name} needs sides that are multiples of {stride}, not "
                f"{self.shape[1:]}. Try data.size={size}."
            )
        posterior = self._call_network(
            "encode", (2 * x - 1).expand(-1, config["in_channels"], -1, -1)
        )
        z: Tensor = posterior if isinstance(posterior, Tensor) else posterior.mode()
        return z.contiguous()

    def _decode(self, z: Tensor) -> Tensor:
        x: Tensor = (self._call_network("decode", z).float() / 2 + 0.5).clamp(0, 1)
        if x.shape[2:] != self.shape[1:]:
            raise InputError(
                f"codec.model={self.config['model']} decodes images of {self.shape[1:]} to "
                f"{tuple(x.shape[2:])}. Use an autoencoder that keeps their size."
            )
        return x.mean(1, keepdim=True) if self.shape[0] == 1 else x
