"""diffusers' `UNet2DModel` as a `network(x, t, condition)`, for images of any size."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.errors import InputError, require_extra
from bridgematch.limits import MAX_NETWORK_DEPTH
from bridgematch.nn.inputs import BuiltInNetwork, Condition, Shapes
from bridgematch.nn.layers import initialise_to_zero, keep_channels_last, require_image_shape

# Elements in one layer's output, when sampling. The peak is about ten layers: 3 GB in float32.
MAX_ACTIVATION_COUNT = 2**26


class _DiffusersUNet(BuiltInNetwork):
    """Pads the input to the U-Net's stride, and adds vector conditions to its time embedding."""

    def __init__(
        self,
        shape: tuple[int, ...],
        config: dict[str, Any],
        paired: bool,
        condition_shapes: Shapes,
        unet_config: dict[str, Any],
    ) -> None:
        super().__init__(shape, config, paired, condition_shapes)
        unet_class = require_extra("diffusers", "images").UNet2DModel
        # As in diffusers' `from_config`, keys that this version does not know are ignored.
        known_keys = unet_config.keys() & inspect.signature(unet_class.__init__).parameters.keys()
        arguments = {key: unet_config[key] for key in known_keys}
        self.unet = unet_class(**arguments | {"in_channels": self.channel_count})
        if self.vector_size:
            embedding_size = self.unet.time_embedding.linear_2.out_features
            embedding = nn.Linear(self.vector_size, embedding_size, bias=False)
            self.unet.class_embedding = initialise_to_zero(embedding)
        keep_channels_last(self)
        widths = unet_config["block_out_channels"]
        self.width, self.stride = widths[0], 2 ** (len(widths) - 1)

    def compute_timesteps(self, t: Tensor) -> Tensor:
        """Scale t (n,) to the hundreds, which the U-Net's time embedding is designed for."""
        return 100 * t

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile only the inner U-Net, since the chunking around it depends on the grad mode."""
        self.unet.compile(*args, **kwargs)

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        """Return a tensor like x (n, channels, height, width), for times t (n,)."""
        images, vectors = self.split_inputs(x, condition)
        height, width = x.shape[2:]
        padding = 0, -width % self.stride, 0, -height % self.stride
        h = functional.pad(torch.cat(images, 1), padding)
        inputs = [h.contiguous(memory_format=torch.channels_last), self.compute_timesteps(t)]
        if vectors:
            inputs.append(torch.cat(vectors, 1))
        chunks: list[Sequence[Tensor]] = [inputs]
        if not (torch.is_grad_enabled() or torch.compiler.is_exporting()):
            chunk_size = max(1, MAX_ACTIVATION_COUNT // (self.width * height * width))
            chunks = list(zip(*(tensor.split(chunk_size) for tensor in inputs), strict=True))
        outputs = [self.unet(*chunk, return_dict=False)[0] for chunk in chunks]
        return torch.cat([output[..., :height, :width] for output in outputs]).contiguous()


class UNet(_DiffusersUNet):
    """`network=unet`. Its output starts at zero.

    Args:
        shape: (channels, height, width) of a sample.
        width: channels at the finest resolution, a multiple of 8. Lower resolutions have up to 4
            times as many.
        depth: the number of resolutions.
        paired: whether the first condition is a paired SDE's start point.
        condition_shapes: the per-sample shape of each further condition.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int = 32,
        depth: int = 3,
        paired: bool = False,
        condition_shapes: Shapes = (),
    ) -> None:
        require_image_shape(shape, "unet")
        if width % 8:
            raise InputError(f"network=unet needs a width that 8 divides, not width={width}.")
        unet_config = {
            "out_channels": shape[0],
            "block_out_channels": [width * min(2**level, 4) for level in range(depth)],
            "down_block_types": ["DownBlock2D"] * depth,
            "up_block_types": ["UpBlock2D"] * depth,
            "layers_per_block": 1 if width < 64 else 2,
            "norm_num_groups": 8 if width >= 32 else 4,
            "attention_head_dim": width,
        }
        config = {"width": width, "depth": depth}
        super().__init__(shape, config, paired, condition_shapes, unet_config)
        initialise_to_zero(self.unet.conv_out)


class PretrainedUNet(_DiffusersUNet):
    """Any unconditional `UNet2DModel`.

    Args:
        shape: (channels, height, width) of a sample.
        layout: the model's diffusers config.
        depth: the number of residual blocks in its encoder.
        paired: whether the first condition is a paired SDE's start point.
        condition_shapes: the per-sample shape of each further condition.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        layout: dict[str, Any],
        depth: int,
        paired: bool = False,
        condition_shapes: Shapes = (),
    ) -> None:
        if len(shape) != 3 or {layout["in_channels"], layout["out_channels"]} != {shape[0]}:
            raise InputError(
                f"This U-Net takes images of {layout['in_channels']} channel(s) and returns "
                f"{layout['out_channels']}, but the samples have the shape {shape}."
            )
        if not _count_encoder_blocks(layout) == depth <= MAX_NETWORK_DEPTH:
            raise InputError(
                f"A U-Net is limited to {MAX_NETWORK_DEPTH} encoder blocks, and this one has "
                f"{_count_encoder_blocks(layout)}. Give a smaller network."
            )
        config = {"layout": layout, "depth": depth}
        super().__init__(shape, config, paired, condition_shapes, layout)

    def compute_timesteps(self, t: Tensor) -> Tensor:
        """Reverse the time axis, since a diffusion model reaches its data at the lowest step."""
        return 999 - 998 * t

    @classmethod
    def from_pretrained(
        cls, model: Any, shape: tuple[int, ...], paired: bool, condition_shapes: Shapes = ()
    ) -> "PretrainedUNet":
        """Copy the weights of a diffusers model. The inputs for conditions start with no effect.

        Args:
            model: a `UNet2DModel`, or the directory or hub name of one or of its pipeline.
            shape: (channels, height, width) of a sample.
            paired: whether the first condition is a paired SDE's start point.
            condition_shapes: the per-sample shape of each further condition.

        Returns:
            A new network, in which the parameters that `model` has frozen are frozen too.
        """
        unet = _load_unet(model) if isinstance(model, str) else model
        _require_unet_class(type(unet).__name__)
        if unet.class_embedding is not None:
            raise InputError("This U-Net has classes of its own. Give one that takes no label.")
        layout = {key: value for key, value in unet.config.items() if not key.startswith("_")}
        depth = _count_encoder_blocks(layout)
        network = cls(shape, json.loads(json.dumps(layout)), depth, paired, condition_shapes)
        weights = unet.state_dict()
        padding = 0, 0, 0, 0, 0, network.channel_count - shape[0]
        weights["conv_in.weight"] = functional.pad(weights["conv_in.weight"], padding)
        network.unet.load_state_dict(network.unet.state_dict() | weights)
        for name, parameter in unet.named_parameters():
            network.unet.get_parameter(name).requires_grad_(parameter.requires_grad)
        return network


def is_pretrained(network: object) -> bool:
    """Return whether `network` is a diffusers model, a directory path or a hub name."""
    if isinstance(network, str):
        return "/" in network
    return type(network).__module__.startswith("diffusers.")


def _count_encoder_blocks(config: dict[str, Any]) -> int:
    return len(config["block_out_channels"]) * max(1, int(config["layers_per_block"]))


def _require_unet_class(class_name: object) -> None:
    if class_name != "UNet2DModel":
        raise InputError(
            f"network is a {class_name}, and only a UNet2DModel can be given directly. Wrap it in "
            "a module that is called as network(x, t)."
        )


def _load_unet(name: str) -> Any:
    """Load safetensors only. A pipeline keeps its U-Net in the subdirectory `unet`."""
    unet_class = require_extra("diffusers", "images").UNet2DModel
    try:
        try:
            config = unet_class.load_config(name, subfolder=(subdirectory := None))
        except OSError:
            config = unet_class.load_config(name, subfolder=(subdirectory := "unet"))
        _require_unet_class(config.get("_class_name"))
        return unet_class.from_pretrained(
            name, subfolder=subdirectory, use_safetensors=True, low_cpu_mem_usage=False
        )
    except OSError as error:
        raise InputError(f"Cannot load the U-Net {name}: {str(error).splitlines()[0]}") from error
