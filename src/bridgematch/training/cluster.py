"""Select the Lightning cluster environment that starts a fit's processes and assigns ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.plugins import ClusterEnvironment
from lightning.pytorch.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.utilities import rank_zero_only

from bridgematch.errors import InputError


def select_cluster_environment(is_distributed: bool) -> ClusterEnvironment | None:
    """Choose who starts the processes of a fit.

    Args:
        is_distributed: Whether the fit has several processes.

    Returns:
        The environment, or None to let Lightning detect it. Lightning starts the processes itself
        in a SLURM job of one task, and a single process ignores any surrounding job.
    """
    task_count = _count_slurm_tasks() if is_distributed else 1
    if task_count is None:
        return None
    return LightningEnvironment() if task_count == 1 else SLURMEnvironment(auto_requeue=False)


def check_slurm_tasks(process_count: int) -> None:
    """Raise `InputError` unless SLURM started either one task or `process_count` tasks."""
    if process_count > 1 and (task_count := _count_slurm_tasks()) not in (None, 1, process_count):
        raise InputError(
            f"SLURM started {task_count} tasks, but devices × nodes is {process_count}. Request "
            "one task for each device, or on a single node one task in total."
        )


def get_global_rank() -> int:
    """Return this process's rank, which Lightning reads from the environment on import."""
    return getattr(rank_zero_only, "rank", 0)


@contextmanager
def run_as_rank_zero() -> Iterator[None]:
    """Make Lightning's loggers write in a single process that has inherited a non-zero RANK."""
    environment, original_rank = LightningEnvironment(), get_global_rank()
    environment.set_global_rank(0)
    try:
        yield
    finally:
        environment.set_global_rank(original_rank)


def _count_slurm_tasks() -> int | None:
    is_slurm = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    return int(os.environ["SLURM_NTASKS"]) if is_slurm else None
