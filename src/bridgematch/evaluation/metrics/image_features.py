"""Metrics between the features `(n, d)` of generated images and those `(m, d)` of real ones."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bridgematch.errors import require_extra
from bridgematch.maths import distances as metrics

KID_SUBSET_COUNT, KID_SUBSET_SIZE = 100, 1000
NEIGHBOUR_COUNT = 3  # k of precision and recall
MAX_KERNEL_BLOCK_SIZE = 5000
CANDIDATE_COUNT = 100


def compute_fid(generated: Tensor, real: Tensor) -> float:
    """Return torch-fidelity's Fréchet distance, which on Inception features is the FID."""
    library = require_extra("torch_fidelity.metric_fid", "images", "torch-fidelity")
    statistics = (library.fid_features_to_statistics(x.double()) for x in (generated, real))
    return float(library.fid_statistics_to_metric(*statistics, False)[library.KEY_METRIC_FID])


def compute_kid(generated: Tensor, real: Tensor, seed: int) -> tuple[float, float]:
    """Return the mean and the standard deviation of torch-fidelity's KID over random subsets."""
    library = require_extra("torch_fidelity.metric_kid", "images", "torch-fidelity")
    result = library.kid_features_to_metric(
        generated.double(),
        real.double(),
        **get_kid_protocol(len(generated), len(real)),
        rng_seed=seed % 2**32,
        verbose=False,
    )
    return result[library.KEY_METRIC_KID_MEAN], result[library.KEY_METRIC_KID_STD]


def get_kid_protocol(*sample_counts: int) -> dict[str, int]:
    """Return the number and size of KID's subsets. One suffices if it holds every sample."""
    size = min(KID_SUBSET_SIZE, *sample_counts)
    count = 1 if size == max(sample_counts) else KID_SUBSET_COUNT
    return {"kid_subsets": count, "kid_subset_size": size}


def compute_precision_recall(generated: Tensor, real: Tensor) -> tuple[float, float]:
    """Return torch-fidelity's k-nearest-neighbour precision and recall (Kynkäänniemi et al. 2019).

    Precision is the fraction of generated samples in the real ones' support, and recall the
    converse. Both are NaN unless each set has more than `NEIGHBOUR_COUNT` samples.
    """
    library = require_extra("torch_fidelity.metric_prc", "images", "torch-fidelity")
    if min(len(generated), len(real)) <= NEIGHBOUR_COUNT:
        return math.nan, math.nan
    options = {"prc_neighborhood": NEIGHBOUR_COUNT, "prc_batch_size": 2000, "save_cpu_ram": True}
    result = library.prc_features_to_metric(generated, real, **options, verbose=False)
    return result[library.KEY_METRIC_PRECISION], result[library.KEY_METRIC_RECALL]


def compute_kernel_distance(generated: Tensor, real: Tensor) -> float:
    """Return the unbiased MMD² of KID's kernel; of large sets, its mean over disjoint blocks."""
    counts = len(generated), len(real)
    block_count = max(1, min(math.ceil(max(counts) / MAX_KERNEL_BLOCK_SIZE), min(counts) // 2))
    blocks = zip(generated.tensor_split(block_count), real.tensor_split(block_count), strict=True)
    return sum(metrics.compute_kernel_distance(*block) for block in blocks) / block_count


def compute_retrieval_accuracy(queries: Tensor, keys: Tensor) -> float:
    """Return the fraction of queries whose nearest candidate key, by cosine, is their own."""
    queries, keys = normalize(queries), normalize(keys)
    offsets = range(min(CANDIDATE_COUNT, len(keys)))
    similarity = torch.stack([(queries * keys.roll(-offset, 0)).sum(1) for offset in offsets])
    return float((similarity.argmax(0) == 0).float().mean())
