"""Metrics of whether outputs resemble real samples, and whether they depend on their inputs.

A model that copies training samples, or that ignores its input, also passes a classifier two-sample
test. So the novelty, the rank correlation and the cost ratio are reported beside its AUC.
SciPy and scikit-learn are imported late, since they are slow to import.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

MIN_CLASSIFIER_SAMPLE_COUNT, MAX_CLASSIFIER_SAMPLE_COUNT = 60, 2000
MAX_CLASSIFIER_COLUMN_COUNT = 100
FOLD_COUNT = 3
NOVELTY_SAMPLE_COUNT = 500
MAX_KD_TREE_DIM = 8  # In more dimensions, a brute-force search is faster.


def compute_classifier_auc(
    x: Tensor, y: Tensor, tree_count: int = 60, min_sample_count: int = MIN_CLASSIFIER_SAMPLE_COUNT
) -> float | None:
    """Run a classifier two-sample test with gradient-boosted trees.

    Args:
        x: samples, (n, d).
        y: samples, (m, d).
        tree_count: the number of boosting iterations.
        min_sample_count: the smallest size of either sample.

    Returns:
        The cross-validated AUC, which is 0.5 for equal distributions; None for too few samples.
    """
    if min(len(x), len(y)) < min_sample_count:
        return None
    return float(np.mean(list(iterate_fold_aucs(x, y, tree_count))))


def iterate_fold_aucs(
    x: Tensor, y: Tensor, tree_count: int, bin_count: int = 255
) -> Iterator[float]:
    """Train and test the classifier of `compute_classifier_auc` on one fold at a time.

    Args:
        x: samples, (n, d).
        y: samples, (m, d).
        tree_count: the number of boosting iterations.
        bin_count: the number of histogram bins for each column.

    Yields:
        The held-out AUC of each of the `FOLD_COUNT` folds.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import StratifiedKFold

    count = min(len(x), len(y), MAX_CLASSIFIER_SAMPLE_COUNT)
    stride = -(-x.shape[1] // MAX_CLASSIFIER_COLUMN_COUNT)
    features = torch.cat([x[:count, ::stride], y[:count, ::stride]]).double().cpu().numpy()
    labels = np.repeat([0, 1], count)
    classifier = HistGradientBoostingClassifier(
        max_iter=tree_count, max_bins=bin_count, random_state=0
    )
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    for train, test in folds.split(features, labels):
        logits = classifier.fit(features[train], labels[train]).decision_function(features[test])
        yield float(roc_auc_score(labels[test], logits))


def compute_rank_correlation(inputs: Tensor, outputs: Tensor) -> float | None:
    """Compute the median over columns of Spearman's correlation between inputs and outputs.

    Args:
        inputs: samples, (n, d).
        outputs: the output of each, (n, d).

    Returns:
        The median over the columns that vary on both sides; None if there is none.
    """
    from scipy.stats import rankdata

    ranks = (rankdata(x.detach().double().cpu().numpy(), axis=0) for x in (inputs, outputs))
    a, b = (torch.from_numpy(rank - (len(rank) + 1) / 2) for rank in ranks)
    correlations = (a * b).sum(0) / (a.norm(dim=0) * b.norm(dim=0))
    return None if correlations.isnan().all() else float(correlations.nanquantile(0.5))


def compute_cost_ratio(inputs: Tensor, outputs: Tensor) -> float | None:
    """Compute E|output − input|², relative to its value under random pairing.

    Args:
        inputs: samples, (n, d).
        outputs: the output of each, (n, d).

    Returns:
        The ratio, which is 1 if outputs ignore their inputs; None if all samples are equal.
    """
    x, y = inputs.double(), outputs.double()
    variances = x.var(0, correction=0) + y.var(0, correction=0)
    random_cost = float(((y.mean(0) - x.mean(0)).square() + variances).sum())
    return float((y - x).square().sum(1).mean()) / random_cost if random_cost else None


def compute_novelty(outputs: Tensor, held_out: Tensor, training: Tensor) -> float | None:
    """Compute the outputs' median distance to the nearest training sample, relative to real data's.

    Args:
        outputs: generated samples, (n, d).
        held_out: real samples that were not trained on, (m, d).
        training: the target's training samples, (k, d).

    Returns:
        0 for copies of training samples, and about 1 for new ones; None if the held-out samples
        are themselves copies.
    """
    centre, queries = training[0].double(), [x[:NOVELTY_SAMPLE_COUNT] for x in (outputs, held_out)]
    references, points = ((x - centre).cpu().numpy() for x in (training, torch.cat(queries)))
    distances = torch.from_numpy(_compute_nearest_distances(points, references))
    output_distance, held_out_distance = (
        float(part.median()) for part in distances.split([len(x) for x in queries])
    )
    if not held_out_distance > 1e-6 * float(held_out.std(0).max()):
        return None
    return output_distance / held_out_distance


def _compute_nearest_distances(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    if points.shape[1] <= MAX_KD_TREE_DIM:
        from scipy.spatial import KDTree

        return KDTree(references, balanced_tree=False, compact_nodes=False).query(points)[0]
    from sklearn.metrics import pairwise_distances_argmin_min

    return pairwise_distances_argmin_min(points, references)[1]
