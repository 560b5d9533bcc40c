"""A bridge's metrics on held-out samples.

Each distance `name` is reported beside `name_floor`, its sampling-noise baseline: the same distance
between the held-out target and other real samples.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.snapshots import Snapshot
from bridgematch.data.splits import DataSplit
from bridgematch.errors import InputError
from bridgematch.evaluation.metrics import sample_quality
from bridgematch.evaluation.sampling import (
    get_column_name,
    is_weighted,
    sample_outputs,
    select_initial_samples,
)
from bridgematch.limits import MAX_PLAN_SAMPLE_COUNT
from bridgematch.maths import distances
from bridgematch.runtime.randomness import create_generator

Metrics = dict[str, Any]

MAX_PAIRWISE_SAMPLE_COUNT = 5000  # for the energy distance and the metrics of each column
MAX_GRID_BIN_COUNT, SAMPLES_PER_GRID_BIN = 64, 10
DISTANCE_LABELS = {
    "w2": "W2",
    "grid_tv": "grid TV",
    "energy_distance": "energy distance",
    "auc": "classifier's AUC",
    "worst_column_ks": "worst column's KS",
}
METRIC_DESCRIPTIONS = {
    "novelty": "0 for copies of training samples, and about 1 for new ones",
    "kept": "the median rank correlation of a column with its input",
    "cost_share": "of the cost of random pairs",
    "transport_cost": "",
    "squared_error": "",
}


def evaluate_bridge(
    bridge: Bridge,
    dataset: DataSplit,
    seed: int,
    w2_rows: int = 2000,
    sampling_options: Mapping[str, Any] | None = None,
) -> Metrics:
    """Compute the metrics of each interval on the test split.

    Args:
        bridge: the fitted bridge.
        dataset: the data, with its test split and its baseline samples.
        seed: the seed of the selection and of the noise.
        w2_rows: the number of samples on each side of the exact 2-Wasserstein distance.
        sampling_options: options of `Bridge.transport`.

    Returns:
        The last interval's metrics by name. Those of any other intervals are listed in "earlier".
    """
    *earlier, last = (
        _evaluate_interval(bridge, dataset, index, seed, w2_rows, sampling_options or {})
        for index in range(len(dataset.test.times) - 1)
    )
    return last | ({"earlier": earlier} if earlier else {})


def select_test_samples(
    bridge: Bridge, dataset: DataSplit, index: int, seed: int
) -> tuple[Snapshot, Snapshot]:
    """Select the inputs and the target samples on which one interval is evaluated.

    Args:
        bridge: the fitted bridge.
        dataset: the data.
        index: the index of the interval.
        seed: the seed of the selection.

    Returns:
        The inputs and the target samples. Unless they are paired, both are drawn by weight.
    """
    test = dataset.test
    source, target = test.snapshots[index : index + 2]
    if test.paired:
        return source, target
    baseline, span = dataset.baselines[index + 1], test.times[index : index + 2]
    inputs = select_initial_samples(bridge, source, baseline, create_generator(seed, "score"), span)
    if target.weight is not None:
        target = target.draw_samples(len(target), create_generator(seed, "goal"))
    return inputs, target


def _evaluate_interval(
    bridge: Bridge,
    dataset: DataSplit,
    index: int,
    seed: int,
    w2_rows: int,
    sampling_options: Mapping[str, Any],
) -> Metrics:
    w2_rows = min(w2_rows, len(dataset.test.snapshots[index + 1]))
    if w2_rows > MAX_PLAN_SAMPLE_COUNT:
        raise InputError(
            f"w2_rows is limited to {MAX_PLAN_SAMPLE_COUNT:,}, but is {w2_rows:,}. Decrease it, "
            "and use the energy distance for larger samples."
        )
    start, end = dataset.test.times[index : index + 2]
    inputs, target_samples = select_test_samples(bridge, dataset, index, seed)
    options = {**sampling_options, "start": start, "t": end}
    outputs = sample_outputs(bridge, inputs, seed, **options).flatten(1)
    target, baseline = target_samples.x.flatten(1), dataset.baselines[index + 1].x.flatten(1)
    samples = {"": outputs, "_floor": baseline}  # by the suffix of their metrics' names
    metrics: Metrics = {"start": start, "end": end, "rows": len(target)}
    metrics |= {"held_out": dataset.is_held_out, "w2_rows": w2_rows}

    def compute_w2(x: Tensor) -> float:
        return distances.compute_wasserstein2(x[:w2_rows], target[:w2_rows])

    # Exact transport takes about half of the time, on one core and without the GIL.
    with ThreadPoolExecutor(1) as executor:
        futures = {f"w2{suffix}": executor.submit(compute_w2, x) for suffix, x in samples.items()}
        others = _compute_distances(samples, target, dataset.grid_extent)
        others |= _compute_quality_metrics(bridge, dataset, index, samples, target)
        metrics |= {name: future.result() for name, future in futures.items()} | others
    if not bridge.noise_source:
        x, count = inputs.x.flatten(1), MAX_PAIRWISE_SAMPLE_COUNT
        metrics["transport_cost"] = distances.compute_transport_cost(x, outputs)
        metrics["kept"] = sample_quality.compute_rank_correlation(x[:count], outputs[:count])
        metrics["cost_share"] = sample_quality.compute_cost_ratio(x, outputs)
    if dataset.test.paired:
        metrics["squared_error"] = float((outputs - target).square().mean())
    return {name: value for name, value in metrics.items() if value is not None}


def _compute_distances(
    samples: Mapping[str, Tensor], target: Tensor, grid_extent: float | None
) -> Metrics:
    """Return the energy distance of each sample to `target`, and in two dimensions its grid TV."""
    metrics, y = {}, target[:MAX_PAIRWISE_SAMPLE_COUNT]
    target_distance = distances.compute_mean_distance(y)
    for suffix, sample in samples.items():
        x = sample[:MAX_PAIRWISE_SAMPLE_COUNT]
        within_distances = distances.compute_mean_distance(x) + target_distance
        cross_distance = distances.compute_mean_distance(x, y)
        metrics[f"energy_distance{suffix}"] = 2 * cross_distance - within_distances
        if target.shape[1] == 2:
            metrics[f"grid_tv{suffix}"] = _compute_grid_tv(sample, target, grid_extent)
    return metrics


def _compute_grid_tv(sample: Tensor, target: Tensor, extent: float | None) -> float:
    """Return the grid TV over [−extent, extent]², or without `extent` over the target's range."""
    if extent is not None:
        return distances.compute_grid_tv(sample, target, -extent, extent)
    low, high = target.aminmax(dim=0)
    size = (high - low).where(high > low, 1)
    bin_count = min(MAX_GRID_BIN_COUNT, max(2, round((len(target) / SAMPLES_PER_GRID_BIN) ** 0.5)))
    return distances.compute_grid_tv((sample - low) / size, (target - low) / size, 0, 1, bin_count)


def _compute_quality_metrics(
    bridge: Bridge, dataset: DataSplit, index: int, samples: Mapping[str, Tensor], target: Tensor
) -> Metrics:
    """Return the classifier's AUC, the worst column's KS distance and the novelty."""
    outputs, target = samples[""][:MAX_PAIRWISE_SAMPLE_COUNT], target[:MAX_PAIRWISE_SAMPLE_COUNT]
    # The classifier could memorise the output of a repeated input, so repeats are left out.
    distinct_count = len(outputs)
    if not bridge.noise_source:
        distinct_count = min(distinct_count, len(dataset.test.snapshots[index]))
    metrics: Metrics = {}
    for suffix, sample in samples.items():
        if not is_weighted(bridge, dataset.test):
            auc = sample_quality.compute_classifier_auc(sample[:distinct_count], target)
            metrics[f"auc{suffix}"] = auc
        ks_distances = distances.compute_ks_distances(sample[: len(outputs)], target)
        metrics[f"worst_column_ks{suffix}"] = float(ks_distances.max())
        if not suffix:
            metrics["worst_column"] = get_column_name(bridge, int(ks_distances.argmax()))
    if dataset.is_held_out and dataset.is_training_data:
        training = dataset.train.snapshots[index + 1].x.flatten(1)
        metrics["novelty"] = sample_quality.compute_novelty(outputs, target, training)
    return metrics


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Format metrics for the terminal.

    Args:
        metrics: the result of `evaluate_bridge`.

    Returns:
        One line for each metric, under a heading for each interval.
    """
    lines = [format_metrics(earlier) for earlier in metrics.get("earlier", ())]
    split = "held-out" if metrics["held_out"] else "training"
    span = metrics["start"], metrics["end"]
    opening = "On" if span == (0, 1) else f"From time {span[0]:g} to {span[1]:g}, on"
    lines.append(f"{opening} {metrics['rows']:,} {split} rows ({metrics['w2_rows']:,} for W2):")
    for name, label in DISTANCE_LABELS.items():
        if name in metrics:
            column = f", in {metrics['worst_column']}" if name == "worst_column_ks" else ""
            baseline = metrics[f"{name}_floor"]
            lines.append(f"  {label:<19}{metrics[name]:<10.3g} baseline {baseline:.3g}{column}")
    for name, description in METRIC_DESCRIPTIONS.items():
        if name in metrics:
            value = f"{metrics[name]:<10.{3 if description else 4}g}"
            lines.append(f"  {name.replace('_', ' '):<19}{value} {description}".rstrip())
    return "\n".join(lines)


def format_nfe_curve(curve: list[Metrics]) -> str:
    """Return the result of `compute_nfe_curve` as a table for the terminal."""
    lines = ["  steps    NFE  energy distance  sliced W2"]
    lines += [
        f"  {point['solver_steps']:>5}{point['nfe']:>7g}  {point['energy_distance']:<17.3g}"
        f"{point['sliced_w2']:.3g}"
        for point in curve
    ]
    return "\n".join(lines)
