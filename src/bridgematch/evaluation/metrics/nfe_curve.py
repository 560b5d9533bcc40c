"""Sample quality as a function of the number of network evaluations (NFE) for each sample."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.neural import NeuralModel
from bridgematch.data.splits import DataSplit
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.evaluation.metrics.held_out import Metrics, select_test_samples
from bridgematch.evaluation.sampling import sample_outputs
from bridgematch.maths.distances import compute_energy_distance, compute_sliced_wasserstein2
from bridgematch.maths.solvers import is_adaptive
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices

DEFAULT_STEP_COUNTS = (1, 2, 4, 8, 16, 32)
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT, MAX_NUMEL = 32, 5000, 2**19


def compute_nfe_curve(
    bridge: Bridge,
    dataset: DataSplit,
    seed: int,
    step_counts: Sequence[int] = DEFAULT_STEP_COUNTS,
    sampling_options: Mapping[str, Any] | None = None,
) -> list[Metrics]:
    """Evaluate the last interval at several step counts, with the same inputs and the same seed.

    Args:
        bridge: a neural model.
        dataset: the data, with its test split.
        seed: the seed of the selection and of the noise.
        step_counts: the values of `solver_steps`.
        sampling_options: other options of `Bridge.transport`, such as `solver` and `time_grid`.
            The default solver is the model's, or Euler's if that is adaptive.

    Returns:
        For each step count, its "solver_steps", its measured "nfe", and the "energy_distance" and
        "sliced_w2" of the outputs to the held-out target, each with its "_floor" baseline.
    """
    models = [segment.model for group in bridge.piecewise_model.segments for segment in group]
    neural_models = [model for model in models if isinstance(model, NeuralModel)]
    if len(neural_models) < len(models):
        raise UnsupportedError(
            f"An NFE curve needs a solver, and a {models[0].kind} model has none. Use icfm or sf2m."
        )
    options = dict(sampling_options or {})
    if is_adaptive(options.get("solver")):
        raise InputError(
            f"An NFE curve varies solver_steps, which solver={options['solver']!r} ignores. "
            "Use a fixed-step solver, such as 'euler'."
        )
    if is_adaptive(neural_models[0].network.solver):
        options.setdefault("solver", "euler")
    index = len(dataset.test.times) - 2
    options["start"], options["t"] = dataset.test.times[index:]
    inputs, target_samples = select_test_samples(bridge, dataset, index, seed)
    max_count = min(MAX_SAMPLE_COUNT, max(MIN_SAMPLE_COUNT, MAX_NUMEL // inputs.x[0].numel()))
    generator = create_generator(seed, "nfe curve")
    inputs, target_samples, baseline_samples = (
        s.select_samples(sample_balanced_indices(s, min(len(s), max_count), generator))
        for s in (inputs, target_samples, dataset.baselines[index + 1])
    )
    target, baseline = target_samples.x.flatten(1), baseline_samples.x.flatten(1)
    distances = {
        "energy_distance": compute_energy_distance,
        "sliced_w2": compute_sliced_wasserstein2,
    }
    baselines = {f"{name}_floor": compute(baseline, target) for name, compute in distances.items()}
    curve = []
    for steps in step_counts:
        with _record_batch_sizes(neural_models) as batch_sizes:
            outputs = sample_outputs(bridge, inputs, seed, **options | {"solver_steps": steps})
        point = {"solver_steps": steps, "nfe": sum(batch_sizes) / len(inputs)}
        point |= {name: compute(outputs.flatten(1), target) for name, compute in distances.items()}
        curve.append(point | baselines)
    return curve


@contextmanager
def _record_batch_sizes(models: Sequence[NeuralModel]) -> Iterator[list[int]]:
    """Yield a list that receives the batch size of each evaluation of the models' networks."""
    batch_sizes: list[int] = []
    with ExitStack() as hooks:
        for network in {network for model in models for network in model.network.networks}:
            hooks.enter_context(
                network.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output)))
            )
        yield batch_sizes
