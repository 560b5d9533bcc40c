"""The pretrained networks that image metrics use: feature extractors, and LPIPS."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from bridgematch.errors import InputError, require_extra
from bridgematch.io.model_file import compute_checksum

BATCH_SIZE = 32
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DINOV2_PATCH_SIZE, DINOV2_MIN_SIZE, DINOV2_MAX_SIZE = 14, 70, 224
ALEXNET_MIN_SIZE = 32  # Its pooling layers reject smaller images.


@dataclass(frozen=True)
class ImageNetwork:
    """A frozen network on greyscale or RGB images `(n, channels, height, width)` in [0, 1].

    Attributes:
        name: The architecture, which is the suffix of its metrics' keys, as in `kernel_dinov2`.
        forward: Maps one or two RGB batches to one result per image.
        protocol: What a reader needs to reproduce the results: weights, layer and input size.
    """

    name: str
    forward: Callable[..., Tensor]
    protocol: dict[str, Any]

    @torch.no_grad()
    def __call__(self, *images: Tensor) -> Tensor:
        """Return the results for all the images, on the CPU."""
        batches = zip(*(x.expand(-1, 3, -1, -1).split(BATCH_SIZE) for x in images), strict=True)
        return torch.cat([self.forward(*batch).float().cpu() for batch in batches])


def load_extractor(name: str, device: torch.device) -> ImageNetwork:
    """Load a transformers vision model as a feature extractor.

    Args:
        name: A model hub name or a directory.
        device: Where the model runs.

    Returns:
        The pooled output; or the class token, if the checkpoint has no weights for the pooler.

    Raises:
        InputError: If any weight that the features depend on would be random.
    """
    transformers = require_extra("transformers", "images")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Missing weights are checked below.
    try:
        model, report = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        missing_keys = sorted(key for key in report["missing_keys"] if "pooler." not in key)
        if missing_keys:
            raise ValueError(f"its checkpoint lacks {missing_keys[0]}")
        if model.main_input_name != "pixel_values":
            raise ValueError(f"{type(model).__name__} is not an image encoder")
        is_dinov2 = model.config.model_type.startswith("dinov2")
        processor = None if is_dinov2 else transformers.AutoImageProcessor.from_pretrained(name)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(
            f"Cannot load extractor={name}: {str(error).strip().splitlines()[0].rstrip('.')}. "
            "Give a transformers vision model, or skip its metrics with extractor=null."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    weights = {key: value for key, value in model.state_dict().items() if "pooler." not in key}
    protocol: dict[str, Any] = {"weights": name, "checksum": compute_checksum("", weights)[:16]}
    model = model.to(device, torch.float32).eval()

    def extract_features(x: Tensor) -> Tensor:
        if processor is None:
            x = _preprocess_for_dinov2(x.to(device))
        else:
            x = processor(list(_quantise_images(x)), return_tensors="pt")["pixel_values"]
        output = model(x.to(device))
        pooled = None if report["missing_keys"] else output.get("pooler_output")
        protocol["layer"] = "class token" if pooled is None or is_dinov2 else "pooled output"
        protocol["input_size"] = list(x.shape[2:])
        features: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled
        return features.flatten(1)

    return ImageNetwork(
        "dinov2" if is_dinov2 else model.config.model_type, extract_features, protocol
    )


def load_inception(device: torch.device, download: bool) -> ImageNetwork:
    """Load the Inception v3 of FID and KID, as torch-fidelity ports it from TensorFlow.

    Args:
        device: Where the network runs.
        download: Whether weights that torch's hub cache lacks may be downloaded.

    Returns:
        The 2,048 pooled features of images that are rounded to 8 bits.
    """
    fidelity = require_extra("torch_fidelity", "images", "torch-fidelity")
    url = fidelity.feature_extractor_inceptionv3.URL_INCEPTION_V3
    network = _load_hub_network(
        lambda: fidelity.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"]), url, download
    ).to(device)
    protocol = {"weights": url, "layer": "pool3", "input_size": [network.INPUT_IMAGE_SIZE] * 2}
    return ImageNetwork("inception", lambda x: network(_quantise_images(x).to(device))[0], protocol)


def load_lpips(device: torch.device, download: bool) -> ImageNetwork:
    """Load torchmetrics' LPIPS, on AlexNet.

    Args:
        device: Where the network runs.
        download: Whether weights that torch's hub cache lacks may be downloaded.

    Returns:
        A network that takes two batches, and gives the distance within each pair of images.
    """
    url = require_extra("torchvision", "images").models.AlexNet_Weights.DEFAULT.url
    from torchmetrics.functional.image import lpips

    # The public class cannot read the linear weights that torchmetrics 1.9 ships: their format is
    # one that torch 2.16 loads only with weights_only=False.
    network = _load_hub_network(lambda: lpips._LPIPS(pretrained=False, net="alex"), url, download)
    linear_weights = Path(lpips.__file__).with_name("lpips_models") / "alex.pth"
    state = torch.load(linear_weights, map_location="cpu", weights_only=False)
    network.load_state_dict(network.state_dict() | state)
    network.to(device)
    protocol: dict[str, Any] = {"weights": url, "network": "alex"}

    def compute_distances(*images: Tensor) -> Tensor:
        size = protocol["input_size"] = [max(n, ALEXNET_MIN_SIZE) for n in images[0].shape[2:]]
        resized = (interpolate(x.to(device), size, mode="bilinear") for x in images)
        distances: Tensor = network(*resized, normalize=True)
        return distances.reshape(-1)

    return ImageNetwork("lpips", compute_distances, protocol)


def _load_hub_network(build: Callable[[], Any], url: str, download: bool) -> Any:
    """Call `build`, which reads the weights at `url` through torch's hub cache."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not (download or path.is_file()):
        raise InputError(f"{path} is missing. Add download_weights=true, or copy {url} there.")
    try:
        return build()
    except Exception as error:  # Network errors, and whatever torch.load raises on a corrupt file
        raise InputError(f"Cannot load {path} ({error!r}). Copy {url} there.") from error


def _preprocess_for_dinov2(x: Tensor) -> Tensor:
    """Resize to whole patches near the images' own size, which is far cheaper than 224 pixels."""
    sizes = (DINOV2_PATCH_SIZE * round(side / DINOV2_PATCH_SIZE) for side in x.shape[2:])
    size = [min(DINOV2_MAX_SIZE, max(DINOV2_MIN_SIZE, side)) for side in sizes]
    x = interpolate(x, size, mode="bicubic", antialias=True).clamp(0, 1)
    mean, std = x.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return (x - mean) / std


def _quantise_images(x: Tensor) -> Tensor:
    return x.clamp(0, 1).mul(255).round().byte()
