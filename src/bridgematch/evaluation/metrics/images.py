"""Metrics of image translation on held-out images, in pixels and on pretrained features."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.images.pixels import compute_edge_energy
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.splits import MAX_EVALUATION_ELEMENT_COUNT, DataSplit, limit_image_count
from bridgematch.evaluation.metrics import image_features
from bridgematch.evaluation.metrics.held_out import Metrics
from bridgematch.evaluation.metrics.image_networks import ImageNetwork
from bridgematch.evaluation.metrics.paired_images import PairedErrors, translate_whole_images
from bridgematch.evaluation.sampling import sample_outputs, select_initial_samples
from bridgematch.maths import distances as metrics
from bridgematch.maths.couplings import compute_squared_distances
from bridgematch.nn.patches import sample_patches
from bridgematch.runtime.randomness import create_generator, derive_seed, sample_balanced_indices

MAX_BATCH_SIZE = 2000  # Distances in pixels are quadratic in it, and use only the first batch.
MAX_NOVELTY_IMAGE_COUNT = 2000
PATCH_COUNT, PATCH_SIDE = 20_000, 5
# The energy distance's sampling error is about this × the mean distance / the image count.
ENERGY_ERROR_FACTOR = 4
MIN_SPLIT_SIZE = 4  # Each half needs two images for an unbiased distance.


def compute_image_metrics(
    bridge: Bridge,
    dataset: DataSplit,
    seed: int,
    features: ImageNetwork | None = None,
    aligned: bool = False,
    *,
    inception: ImageNetwork | None = None,
    lpips: ImageNetwork | None = None,
    sampling_options: Mapping[str, Any] | None = None,
) -> tuple[Metrics, Tensor]:
    """Translate the test images a batch at a time, and compare them with the target's.

    Args:
        bridge: A bridge between images.
        dataset: Its test images are scored. Without `floors`, the sampling-noise baseline is the
            distance between two halves of the test target.
        seed: The seed of the sampler and of every subset.
        features: The extractor for the Fréchet and kernel distances, precision and recall.
        aligned: Whether the test sets hold ground-truth pairs at the same indices.
        inception: The extractor for FID and KID.
        lpips: The network for LPIPS to the input.
        sampling_options: Options of `Bridge.transport`.

    Returns:
        The metrics, and the first batch of outputs.
    """
    test, batch_size = dataset.test, get_batch_size(dataset.test)
    source, target = test.snapshots[0], test.snapshots[-1]
    options = {**(sampling_options or {}), "check_range": False}
    if source.condition is not None and not test.paired and not aligned:
        # The inputs need the target's mix of classes, which a noise source or a control lacks.
        source = select_initial_samples(bridge, source, target, create_generator(seed, "classes"))
    has_inputs = not bridge.noise_source
    aligned = (aligned or test.paired) and len(source) == len(target) and has_inputs
    extractors = [network for network in (features, inception) if network]
    extracted: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    scores: Metrics = {"rows": len(source), "held_out": dataset.is_held_out}
    scores |= {"nfe": nfe} if (nfe := bridge.settings.get("nfe")) else {}
    paired_errors, distances = PairedErrors(), []
    uses_whole_images = test.layout.framing == "crops" and not isinstance(source.samples, Tensor)
    uses_whole_images &= not isinstance(target.samples, Tensor)

    snapshots = [source, target, *dataset.baselines[-1:]]
    for index, parts in enumerate(
        zip_longest(*(_split_snapshot(s, batch_size) for s in snapshots))
    ):
        roles = zip(("input", "target", "floor"), parts, strict=False)
        batch = {role: part.x for role, part in roles if part is not None}
        if "input" in batch:
            batch_seed = derive_seed(seed, index) if index else seed
            batch["output"] = sample_outputs(bridge, parts[0], batch_seed, **options).clamp(0, 1)
            if not has_inputs:
                del batch["input"]
        if bridge.codecs and "target" in batch and (extractors or not index):
            batch["reconstruction"] = bridge.decode(bridge.encode(batch["target"])).clamp(0, 1)
        if not index:
            first_outputs, energy_error = batch["output"], _estimate_energy_error(batch["target"])
            scores |= _compute_pixel_metrics(batch, dataset, seed)
        if aligned and not uses_whole_images:
            paired_errors.update([(batch["input"], batch["output"], batch["target"])])
        if lpips and "input" in batch:
            distances.append(lpips(batch["output"], batch["input"]))
        for network in extractors:
            for role, images in batch.items():
                extracted[network.name, role].append(network(images))
    if aligned and uses_whole_images:
        max_numel = MAX_EVALUATION_ELEMENT_COUNT if dataset.is_training_data else math.inf
        paired_errors.update(translate_whole_images(bridge, test, seed, max_numel, options))
    scores |= paired_errors.compute() if aligned else {}
    scores |= {"lpips": float(torch.cat(distances).mean())} if distances else {}
    for network in extractors:
        sets = {role: torch.cat(x) for (name, role), x in extracted.items() if name == network.name}
        is_inception = network is inception
        scores |= _compute_inception_metrics(sets, seed) if is_inception else {}
        scores |= {} if is_inception else _compute_feature_metrics(sets, network.name, aligned)
    keys = ["patch_distance", *([f"kernel_{features.name}"] if features else [])]
    scores["worse_than_input"] = _find_regressions(scores, keys, energy_error, test.paired)
    return scores, first_outputs


def get_batch_size(images: Marginals) -> int:
    """Return how many of these images `score_images` holds in memory at once."""
    return limit_image_count(MAX_BATCH_SIZE, images)


def compute_patch_distance(x: Tensor, y: Tensor) -> float:
    """Return the sliced W2 between mean-centred patches, which detects blur, noise and outlines.

    Args:
        x: Images `(n, channels, height, width)`.
        y: Images `(m, channels, height, width)`.
    """
    count = 3 * PATCH_COUNT // max(3, x.shape[1])  # Memory must not grow with the bands.
    count = min(count, max(x[:, 0].numel(), y[:, 0].numel()))  # More would only repeat patches.
    patch_sets = (sample_patches([z], count, PATCH_SIDE, 0, create_generator(0))[0] for z in (x, y))
    a, b = ((p - p.mean((2, 3), True)).flatten(1) for p in patch_sets)
    return metrics.compute_sliced_wasserstein2(a, b)


def _split_snapshot(snapshot: Snapshot, batch_size: int) -> Iterator[Snapshot]:
    return map(snapshot.select_samples, torch.arange(len(snapshot)).split(batch_size))


def _list_comparisons(sets: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Return a sample and its reference for each suffix of a distance's key.

    Reconstructions are of the target, so they are compared with its other half.
    """
    target = sets["target"]
    comparisons = {"": (sets["output"], target)}
    if "input" in sets:
        comparisons["_untranslated"] = sets["input"], target
    if len(target) >= MIN_SPLIT_SIZE:
        for role, suffix in ("target", "_floor"), ("reconstruction", "_reconstruction"):
            comparisons |= {suffix: (sets[role][::2], target[1::2])} if role in sets else {}
    return comparisons | ({"_floor": (sets["floor"], target)} if "floor" in sets else {})


def _compute_pixel_metrics(batch: Mapping[str, Tensor], dataset: DataSplit, seed: int) -> Metrics:
    y, expected = batch["output"], batch["target"]
    scores: Metrics = {
        "sharpness": float(compute_edge_energy(y))
        / (float(compute_edge_energy(expected)) or math.nan)
    }
    if dataset.baselines and dataset.is_training_data:
        training_target = dataset.train.snapshots[-1]
        count = min(len(training_target), limit_image_count(MAX_NOVELTY_IMAGE_COUNT, dataset.train))
        training_images = training_target.select_samples(
            sample_balanced_indices(training_target, count, create_generator(seed))
        ).x.flatten(1)
        output_distance, real_distance = (
            float(compute_squared_distances(x.flatten(1), training_images).amin(1).sqrt().median())
            for x in (y, expected)
        )
        scores["novelty"] = output_distance / (real_distance or math.nan)
    if "reconstruction" in batch:
        scores["reconstruction_error"] = float(mse_loss(batch["reconstruction"], expected))
    for suffix, (a, b) in _list_comparisons(batch).items():
        if suffix != "_reconstruction":
            scores[f"energy_distance{suffix}"] = metrics.compute_energy_distance(
                a.flatten(1), b.flatten(1)
            )
            scores[f"patch_distance{suffix}"] = compute_patch_distance(a, b)
    if (x := batch.get("input")) is not None:
        random_change = compute_squared_distances(x.flatten(1), expected.flatten(1)).mean()
        scores["change_ratio"] = float((y - x).square().flatten(1).sum(1).mean() / random_change)
    return scores


def _compute_feature_metrics(sets: Mapping[str, Tensor], name: str, aligned: bool) -> Metrics:
    scores: Metrics = {}
    if "input" in sets:
        scores["finds_input"] = image_features.compute_retrieval_accuracy(
            sets["output"], sets["input"]
        )
    for suffix, pair in _list_comparisons(sets).items():
        scores[f"frechet_{name}{suffix}"] = metrics.compute_frechet_distance(*pair)
        scores[f"kernel_{name}{suffix}"] = image_features.compute_kernel_distance(*pair)
        if aligned and suffix in ("", "_untranslated"):
            scores[f"finds_partner{suffix}"] = image_features.compute_retrieval_accuracy(*pair)
        if find_spec("torch_fidelity"):
            keys = f"precision_{name}{suffix}", f"recall_{name}{suffix}"
            scores |= zip(keys, image_features.compute_precision_recall(*pair), strict=True)
    return scores


def _compute_inception_metrics(sets: Mapping[str, Tensor], seed: int) -> Metrics:
    scores: Metrics = {}
    for suffix, pair in _list_comparisons(sets).items():
        if min(map(len, pair)) < 2:  # A covariance needs two samples.
            continue
        values = (
            image_features.compute_fid(*pair),
            *image_features.compute_kid(*pair, seed),
            *image_features.compute_precision_recall(*pair),
        )
        keys = (key + suffix for key in ("fid", "kid", "kid_std", "precision", "recall"))
        scores |= zip(keys, values, strict=True)
    return scores


def _estimate_energy_error(target: Tensor) -> float:
    return ENERGY_ERROR_FACTOR * metrics.compute_mean_distance(target.flatten(1)) / len(target)


def _find_regressions(
    scores: Metrics, distance_keys: Sequence[str], energy_error: float, paired: bool
) -> list[str]:
    """Return the metrics by which the outputs are further from the target than the inputs were.

    A difference within sampling error does not count. Nor does the energy distance where the
    patch distance has halved: it penalises a correctly drawn outline.
    """

    def get_increase(key: str) -> float:
        return float(scores.get(key, 0) - scores.get(f"{key}_untranslated", math.inf))

    is_worse = {"psnr": paired and "psnr" in scores and get_increase("psnr") < 0}
    for key in distance_keys:
        is_worse[key] = get_increase(key) > abs(scores.get(f"{key}_floor", 0))
    has_halved_patch_distance = -get_increase("patch_distance") > scores["patch_distance"]
    is_worse["energy_distance"] = (
        get_increase("energy_distance") > energy_error and not has_halved_patch_distance
    )
    return [key for key, worse in is_worse.items() if worse]
