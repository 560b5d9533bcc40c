"""`bridgematch train`: fit a bridge, and write its run directory."""

from bridgematch.cli.instantiation import import_codec
from bridgematch.runs.job import Job, JobResult
from bridgematch.runs.resuming import resume_if_requeued
from bridgematch.runs.train import run_training


def run(job: Job) -> JobResult:
    """Run the command, and return the run's metrics and objective."""
    return run_training(resume_if_requeued(job), import_codec(job.config["own_codec"]))
