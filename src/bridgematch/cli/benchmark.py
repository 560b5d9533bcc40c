"""`bridgematch benchmark`: run a benchmark suite."""

from bridgematch.research.benchmark import run_suite
from bridgematch.runs.job import Job


def run(job: Job) -> None:
    """Run the command."""
    run_suite(job)
