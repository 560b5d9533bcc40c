"""Run a command as a Hydra application, which provides composition, sweeps and launchers."""

import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from bridgematch.cli.hydra_errors import translate_hydra_error
from bridgematch.cli.hydra_job import create_job, get_sweep_directory, parse_job_overrides
from bridgematch.cli.overrides import build_hydra_arguments, select_sweep_directory
from bridgematch.conf_files import CONF
from bridgematch.runs.job import Job, JobResult
from bridgematch.runs.sweep import SweepResults


def launch_command(command: str, overrides: Sequence[str]) -> None:
    """Run each job of a command, and collect the results of a sweep.

    Args:
        command: The name of both a module in `bridgematch.cli` and a config file in conf/.
        overrides: The remaining command-line arguments.
    """
    sweep_directory = select_sweep_directory(command, overrides)
    arguments = build_hydra_arguments(command, overrides, sweep_directory)
    original_argv, errors = list(sys.argv), list[Exception]()
    launch_id = secrets.token_hex(8)  # A launcher pickles it with `run_task`, so requeues keep it.

    def run_task(config: DictConfig) -> Any:
        nonlocal sweep_directory
        sys.argv = original_argv  # Lightning starts the other ranks with the same arguments.
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            sweep_directory = get_sweep_directory()  # A config file may have requested the sweep.
            return _run_sweep_job(command, config, SweepResults(sweep_directory, launch_id))
        try:
            _run_job(command, create_job(command, config, launch_id))
        except Exception as error:  # It is raised below, without Hydra's report of the overrides.
            errors.append(error)

    try:
        with _prepare_hydra(command, arguments, overrides):
            hydra.main(str(CONF), command)(run_task)()
            if errors:
                raise errors[0]
    finally:
        if sweep_directory:
            SweepResults(sweep_directory, launch_id).finish_sweep()


def _run_job(command: str, job: Job) -> JobResult:
    return import_module(f"bridgematch.cli.{command}").run(job) or JobResult()


def _run_sweep_job(command: str, config: DictConfig, results: SweepResults) -> Any:
    """Run one job, record it even if it fails, and return its objective to the sweeper."""
    context, overrides = HydraConfig.get(), parse_job_overrides()
    index, directory, logger = context.job.num, Path(context.runtime.output_dir), None
    try:
        job = create_job(command, config, results.launch_id)
        logger = job.config.get("logger")
        result = _run_job(command, job)
    except Exception:
        results.record_job(index, directory, overrides, None, logger)
        raise
    if result.is_main_process:
        results.record_job(index, directory, overrides, result.metrics, logger)
    return result.objective


@contextmanager
def _prepare_hydra(command: str, arguments: list[str], overrides: Sequence[str]) -> Iterator[None]:
    """Give `hydra.main` its arguments, and make it raise its errors in place of printing them."""
    original_argv, was_set = sys.argv, "HYDRA_FULL_ERROR" in os.environ
    sys.argv = [f"bridgematch {command}", *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise translate_hydra_error(error, command, overrides) from error
    finally:
        sys.argv = original_argv
        if not was_set:
            del os.environ["HYDRA_FULL_ERROR"]
