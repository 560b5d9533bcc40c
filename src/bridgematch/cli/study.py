"""`bridgematch study`: run an error-accumulation experiment."""

from bridgematch.research.study import run_study
from bridgematch.runs.job import Job


def run(job: Job) -> None:
    """Run the command."""
    run_study(job)
