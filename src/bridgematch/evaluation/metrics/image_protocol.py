"""Score images with every metric whose network is available, and record the protocol."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import torch

from bridgematch import __version__
from bridgematch.bridges.bridge import Bridge
from bridgematch.data.splits import DataSplit
from bridgematch.errors import InputError
from bridgematch.evaluation.metrics.held_out import Metrics
from bridgematch.evaluation.metrics.image_features import NEIGHBOUR_COUNT, get_kid_protocol
from bridgematch.evaluation.metrics.image_networks import (
    ImageNetwork,
    load_extractor,
    load_inception,
    load_lpips,
)
from bridgematch.evaluation.metrics.images import compute_image_metrics, get_batch_size


def evaluate_images(
    bridge: Bridge,
    dataset: DataSplit,
    *,
    seed: int,
    aligned: bool,
    device: torch.device,
    extractor: str | None,
    fid: bool,
    lpips: bool,
    download_weights: bool,
    sampling_options: Mapping[str, Any] | None = None,
) -> Metrics:
    """Score a bridge on the test images of `dataset`.

    Args:
        bridge: A bridge between images.
        dataset: The images.
        seed: The seed of the sampler and of every subset.
        aligned: Whether the test sets hold ground-truth pairs at the same indices.
        device: Where the pretrained networks run.
        extractor: A transformers vision model, or None for no metrics on its features.
        fid: Whether to compute FID, KID, precision and recall on Inception features.
        lpips: Whether to compute LPIPS to the input.
        download_weights: Whether the Inception and LPIPS weights may be downloaded.
        sampling_options: Options of `Bridge.transport`.

    Returns:
        The metrics of `score_images`; `skipped`, the reason for each that is unavailable; and
        `protocol`.
    """
    channels, *image_size = bridge.layout.shape
    skipped: dict[str, str] = {}

    def load_network(
        keys: str, load: Callable[[], ImageNetwork], required: bool = False
    ) -> ImageNetwork | None:
        if channels not in (1, 3):
            skipped[keys] = f"the network takes 1 or 3 bands, and these images have {channels}."
            return None
        try:
            return load()
        except InputError as error:
            if required:
                raise
            skipped[keys] = str(error)
            return None

    features = inception = perceptual = None
    if extractor:
        features = load_network(extractor, lambda: load_extractor(extractor, device), required=True)
    if features and not find_spec("torch_fidelity"):
        keys = f"precision_{features.name}, recall_{features.name}"
        skipped[keys] = "torch-fidelity, of the images extra, is not installed."
    if fid:
        keys = "fid, kid, precision, recall"
        inception = load_network(keys, lambda: load_inception(device, download_weights))
    if lpips and not bridge.noise_source:
        perceptual = load_network("lpips", lambda: load_lpips(device, download_weights))

    scores, _ = compute_image_metrics(
        bridge,
        dataset,
        seed,
        features,
        aligned,
        inception=inception,
        lpips=perceptual,
        sampling_options=sampling_options,
    )
    counts = len(dataset.test.snapshots[0]), len(dataset.test.snapshots[-1])
    networks = {"extractor": features, "inception": inception, "lpips": perceptual}
    run_split = "held-out" if dataset.is_held_out else "training"
    protocol = {
        "version": __version__,
        "seed": seed,
        "split": run_split if dataset.is_training_data else "given",
        "output_count": counts[0],
        "target_count": counts[1],
        "pixel_sample_count": min(max(counts), get_batch_size(dataset.test)),
        "floor": "training images" if dataset.baselines else "halves of the target",
        "image_size": image_size,
        "channels": channels,
        "framing": bridge.layout.framing,
        "neighbour_count": NEIGHBOUR_COUNT,
        **(get_kid_protocol(*counts) if inception else {}),
        **{key: network and network.protocol for key, network in networks.items()},
    }
    return scores | {"extractor": extractor, "skipped": skipped, "protocol": protocol}
