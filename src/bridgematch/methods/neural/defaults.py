"""The rules that fill in a neural method's null settings from the data.

Their constants are in conf/tuning/neural.yaml. Each rule fills only settings that are still null,
so the more specific rules run first.
"""

import math
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from bridgematch.bridges.neural import NeuralModel
from bridgematch.conf_files import compose_option
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.solvers import (
    DEFAULT_SOLVER,
    DEFAULT_SOLVER_STEPS,
    MULTISTEP_SOLVER,
    ONE_STEP_ODE_SOLVER,
)
from bridgematch.methods.base import Task
from bridgematch.methods.budget import ComputeScale
from bridgematch.methods.neural.settings import NeuralSettings
from bridgematch.nn.registry import NETWORKS
from bridgematch.nn.unet import PretrainedUNet, is_pretrained

PATCH_NETWORKS = "patch_unet", "dit"
WIDTH_MULTIPLE = 32
MAX_COVARIANCE_SAMPLES = 20_000


@cache
def get_tuning(section: str) -> Any:
    """Return one section of conf/tuning/neural.yaml, with its keys as attributes."""
    return SimpleNamespace(**compose_option("tuning", "neural")[section])


def fill_defaults(
    settings: NeuralSettings, pairs: Pairs, task: Task, eps: float, budget: ComputeScale
) -> NeuralSettings:
    """Choose a value for every null setting.

    Args:
        settings: the settings as given.
        pairs: the training samples, in the data's units.
        task: the transport to learn.
        eps: the reference variance, as a fraction of the data's variance.
        budget: the available compute, which sizes the image networks.

    Returns:
        The settings, with no null left that the fit needs.
    """
    tuning = get_tuning("general")
    max_pair_count = min(max(tuning.max_pair_numel // pairs.x_0[0].numel(), 2), tuning.pairs)
    if settings.network in PATCH_NETWORKS:
        settings = _fill_patch_network_defaults(settings, budget, max_pair_count)
    if settings.schedule == "ipf":
        sizes = select_ipf_sizes(eps, settings.iterations)
        settings = settings.fill_nulls(**sizes | {"pairs": min(sizes["pairs"], max_pair_count)})
    settings = _fill_network_defaults(settings, pairs, task)
    settings = _fill_optimiser_defaults(settings, pairs, task)
    settings = _fill_coupling_defaults(settings, pairs)
    return _fill_sampler_defaults(settings).fill_nulls(pairs=max_pair_count, time_sampler="uniform")


def select_image_width(network: str, budget: ComputeScale) -> int:
    """Return the width of the built-in image `network` that suits the compute `budget`."""
    return budget.scale_width(128, 32) if network == "dit" else budget.scale_width(32, 8)


def select_ipf_sizes(eps: float, iterations: int | None) -> dict[str, int]:
    """Size a fit by iterative proportional fitting.

    Args:
        eps: the reference variance, as a fraction of the data's variance.
        iterations: the requested number of iterations, or None to choose it from `eps`.

    Returns:
        The settings "iterations", "steps" and "pairs".
    """
    tuning, fraction = get_tuning("ipf"), 1.0
    if iterations is None:
        iterations = round(tuning.iterations_times_eps / eps)
        iterations = min(max(iterations, tuning.min_iterations), tuning.max_iterations)
        fraction = tuning.min_iterations / iterations  # Each iteration has less to learn.
    return {
        "iterations": iterations,
        "steps": max(tuning.min_steps, round(tuning.steps * fraction)),
        "pairs": max(tuning.min_pairs, round(get_tuning("general").pairs * fraction)),
    }


def estimate_covariances(pairs: Pairs) -> Tensor:
    """Return the covariances (2, d, d) of both sides, from evenly spaced samples."""
    subsets = (x[:: -(-len(x) // MAX_COVARIANCE_SAMPLES)].flatten(1) for x in pairs)
    return torch.stack([torch.cov(x.T).view(x.shape[1], -1) for x in subsets])


def select_subspace_dim(pairs: Pairs) -> int:
    """Choose the subspace of a `SubspaceMLP`, if the data is a low-rank signal plus noise.

    The median eigenvalue of the pooled covariance estimates the noise's variance. The
    Marchenko–Pastur law then bounds the eigenvalues that noise alone would give.

    Args:
        pairs: the training samples.

    Returns:
        The dimension, or 0 if the signal's rank is high or it explains little of the variance.
    """
    tuning, dim = get_tuning("subspace"), pairs.x_0[0].numel()
    sample_count = min(len(pairs.x_0), len(pairs.x_1), MAX_COVARIANCE_SAMPLES)
    if dim > tuning.max_dim or sample_count < tuning.min_samples_per_dim * dim:
        return 0
    eigenvalues = torch.linalg.eigvalsh(estimate_covariances(pairs).double().mean(0))
    noise_variance = eigenvalues.median().maximum(1e-6 * eigenvalues.max())
    noise_edge = noise_variance * (1 + math.sqrt(dim / sample_count)) ** 2
    signal = eigenvalues[eigenvalues > tuning.noise_ratio * noise_edge]
    if (
        len(signal) > tuning.max_rank
        or signal.sum() < tuning.min_signal_fraction * eigenvalues.sum()
    ):
        return 0
    return WIDTH_MULTIPLE * math.ceil(len(signal) / WIDTH_MULTIPLE)


def _fill_patch_network_defaults(
    settings: NeuralSettings, budget: ComputeScale, max_pair_count: int
) -> NeuralSettings:
    tuning = get_tuning("patch_network")
    batch_size = settings.batch_size or budget.scale_batch_size(tuning.batch_size)
    block = settings.block or tuning.block
    return settings.fill_nulls(
        width=select_image_width(cast(str, settings.network), budget),
        precondition=not settings.optimiser and "muon",
        steps=budget.scale_steps(tuning.phase_steps if settings.schedule else tuning.steps),
        batch_size=batch_size,
        block=block,
        blocks=-(-budget.scale_steps(tuning.blocks) * tuning.block // block),
        pairs=min(tuning.batches_of_pairs * batch_size, max_pair_count),
        weight_decay=0.0,
    )


def _fill_network_defaults(settings: NeuralSettings, pairs: Pairs, task: Task) -> NeuralSettings:
    """Choose `subspace_dim` and `width`. A fine-tuned network has both already."""
    if settings.network not in NETWORKS or task.initial_segment:
        return settings.fill_nulls(subspace_dim=0)
    tuning, min_high_dim = get_tuning("general"), get_tuning("high_dim").min_dim
    if settings.network != "mlp":
        return settings.fill_nulls(subspace_dim=0, width=tuning.convolution_width)
    dim = pairs.x_0[0].numel()
    if settings.subspace_dim is None:
        is_eligible = settings.is_independent_linear_flow and not pairs.paired
        subspace_dim = select_subspace_dim(pairs) if is_eligible and dim >= min_high_dim else 0
        settings = settings.fill_nulls(subspace_dim=subspace_dim)
    if settings.subspace_dim:
        return settings.fill_nulls(width=get_tuning("subspace").width)
    min_width = tuning.min_width if pairs.condition is None else tuning.min_conditional_width
    multiples = max(math.sqrt(min(dim, min_high_dim - 1)) / 2, math.sqrt(dim) / 3)
    width = min(max(min_width, WIDTH_MULTIPLE * math.ceil(multiples)), tuning.max_width)
    return settings.fill_nulls(width=width)


def _fill_optimiser_defaults(settings: NeuralSettings, pairs: Pairs, task: Task) -> NeuralSettings:
    """Choose `precondition`, `steps`, `batch_size`, `lr` and `weight_decay`."""
    tuning, high_dim, dim = get_tuning("general"), get_tuning("high_dim"), pairs.x_0[0].numel()
    is_low_dim, is_high_dim = dim <= get_tuning("low_dim").max_dim, dim >= high_dim.min_dim
    is_default_mlp = settings.network == "mlp" and not (settings.optimiser or settings.scheduler)
    gains_from_soap = not is_high_dim if settings.schedule else is_low_dim or settings.subspace_dim
    settings = settings.fill_nulls(precondition=bool(is_default_mlp and gains_from_soap))
    # With fewer samples per dimension, the weights are regularised more strongly.
    weight_decay = 0.0 if task.stream else dim**2 / max(len(pairs.x_0), len(pairs.x_1))
    if settings.precondition and is_low_dim:
        settings = _fill_low_dim_defaults(settings)
    if is_default_mlp and is_high_dim and not settings.schedule:
        sizes = get_tuning("subspace") if settings.subspace_dim else high_dim
        settings = settings.fill_nulls(
            steps=sizes.steps,
            batch_size=sizes.batch_size,
            weight_decay=min(high_dim.max_weight_decay, weight_decay),
        )
    steps = tuning.phase_steps if settings.schedule else tuning.steps
    max_decay = tuning.max_iterative_weight_decay if settings.schedule else tuning.max_weight_decay
    is_fine_tuned_unet = _is_pretrained_unet(settings, task)
    return settings.fill_nulls(
        steps=steps // _get_step_divisor(settings),
        batch_size=_select_batch_size(settings, pairs.x_0.shape[1:], is_fine_tuned_unet),
        lr=tuning.pretrained_lr if is_fine_tuned_unet else _select_lr(settings, is_low_dim),
        weight_decay=min(max_decay, weight_decay),
    )


def _fill_low_dim_defaults(settings: NeuralSettings) -> NeuralSettings:
    """Use large batches, unless the caller has asked for a shorter fit or smaller batches."""
    tuning = get_tuning("low_dim")
    steps = tuning.phase_steps if settings.schedule else tuning.steps
    is_short = (settings.steps or steps) < steps
    if is_short or (settings.batch_size or tuning.batch_size) < tuning.batch_size:
        return settings
    return settings.fill_nulls(steps=steps, batch_size=tuning.batch_size)


def _get_step_divisor(settings: NeuralSettings) -> int:
    return get_tuning("general").preconditioned_step_divisor if settings.precondition else 1


def _is_pretrained_unet(settings: NeuralSettings, task: Task) -> bool:
    network: Any = settings.network
    if task.initial_segment:
        network = cast(NeuralModel, task.initial_segment.model).network.networks[0]
    return isinstance(network, PretrainedUNet) or is_pretrained(network)


def _select_batch_size(
    settings: NeuralSettings, shape: torch.Size, is_pretrained_unet: bool
) -> int:
    tuning = get_tuning("general")
    is_unet = is_pretrained_unet or settings.network == "unet"
    batch_size: int = tuning.unet_batch_size if is_unet else tuning.batch_size
    if len(shape) == 3 and settings.network != "mlp":  # Memory is proportional to the pixels.
        return min(batch_size, 2 * max(tuning.max_batch_pixels // math.prod(shape[1:]) // 2, 1))
    return batch_size


def _select_lr(settings: NeuralSettings, is_low_dim: bool) -> float:
    tuning = get_tuning("general")
    lr: float = get_tuning("low_dim").lr if settings.precondition and is_low_dim else tuning.lr
    if settings.network == "mlp" and settings.width:
        lr *= min(1, tuning.max_lr_times_width / tuning.lr / settings.width)
    return lr


def _fill_coupling_defaults(settings: NeuralSettings, pairs: Pairs) -> NeuralSettings:
    tuning, low_dim = get_tuning("general"), get_tuning("low_dim")
    has_small_blocks = pairs.x_0[0].numel() <= low_dim.max_dim and settings.coupling_name == "exact"
    block = settings.block or (low_dim.exact_block if has_small_blocks else tuning.block)
    return settings.fill_nulls(block=block, blocks=tuning.coupled_pairs // min(block, tuning.block))


def _fill_sampler_defaults(settings: NeuralSettings) -> NeuralSettings:
    if settings.calls:
        min_steps = get_tuning("general").min_distil_steps // _get_step_divisor(settings)
        settings = settings.fill_nulls(distil_steps=max((settings.steps or 0) // 4, min_steps))
    has_fixed_steps = settings.solver or settings.solver_steps or settings.compile
    settings = settings.fill_nulls(
        fewer_steps=not has_fixed_steps and settings.objective.roles != "paired"
    )
    ode_solver = MULTISTEP_SOLVER if settings.fewer_steps else ONE_STEP_ODE_SOLVER
    solver = DEFAULT_SOLVER if settings.samples_sde else ode_solver
    return settings.fill_nulls(solver=solver, solver_steps=DEFAULT_SOLVER_STEPS)
