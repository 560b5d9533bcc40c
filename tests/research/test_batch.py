"""A batch's worker processes, and its cache of completed cases."""

import os
import subprocess
import sys
import time

import pytest

from bridgematch.research.batch import run_cases

SCRIPT = """
import pathlib, time
from bridgematch.research.batch import run_cases

def run_case(case):
    time.sleep(600 * case["index"])
    return "cached"

run_cases(run_case, [{"index": index} for index in range(3)], pathlib.Path(), workers=2)
"""


@pytest.mark.slow
def test_killed_batch_leaves_no_workers_and_resumes(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=tmp_path, **pipes) as process:
        while process.poll() is None and not list(tmp_path.glob("cases/[!.]*.json")):
            time.sleep(0.02)
        process.kill()
        process.communicate(timeout=60)  # The pipe closes only when every worker has exited.
    cases = [{"index": index} for index in range(3)]
    assert run_cases(lambda _: "new", cases, tmp_path, workers=1) == ["cached", "new", "new"]


def test_isolated_case_runs_in_another_process(tmp_path):
    (process_id,) = run_cases(lambda _: os.getpid(), [{}], tmp_path, workers=1, isolated=True)
    assert process_id != os.getpid()
