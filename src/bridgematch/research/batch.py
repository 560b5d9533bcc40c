"""Run independent cases in parallel, and cache each result, so that a stopped batch can resume."""

import hashlib
import json
import os
import platform
import threading
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import torch
from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

from bridgematch import __version__
from bridgematch.io.atomic import write_bytes_atomically
from bridgematch.schema import Config

Case = dict[str, Any]  # The JSON values that define one measurement.
CASE_DIRECTORY = "cases"
RECORDED_LIBRARIES = ("lightning", "numpy", "pot", "torchsde", "torchdiffeq")
PARENT_POLL_SECONDS = 0.2


def run_cases(
    run_case: Callable[[Case], Any],
    cases: Sequence[Case],
    output_directory: Path,
    workers: int | None = None,
    isolated: bool = False,
) -> list[Any]:
    """Run each case whose result is not cached yet, on one thread.

    Args:
        run_case: A picklable function that returns a case's result as JSON values.
        cases: The cases.
        output_directory: The batch's directory, which holds the cache.
        workers: The number of parallel processes. The default is one for each core.
        isolated: Whether each case gets a new process, for example to measure its peak memory.

    Returns:
        The results, in the order of `cases`.
    """
    paths = [output_directory / CASE_DIRECTORY / f"{hash_case(case)}.json" for case in cases]
    pending = [(case, path) for case, path in zip(cases, paths, strict=True) if not path.exists()]
    task = joblib.delayed(_run_in_new_process if isolated else _run_and_cache)
    pool = joblib.Parallel(
        max(1, min(workers or joblib.cpu_count(), len(pending))),
        "threading" if isolated else "loky",
        return_as="generator_unordered",
        initializer=_exit_with_parent,
        initargs=(os.getpid(),),
    )
    completions = pool(task(run_case, case, path) for case, path in pending)
    list(tqdm(completions, total=len(cases), initial=len(cases) - len(pending), unit="case"))
    return [json.loads(path.read_bytes()) for path in paths]


def describe_environment() -> Config:
    """Return the library versions and the hardware, for environment.json."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu_names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "python": platform.python_version(),
        "bridgematch": __version__,
        **{name: version(name) for name in RECORDED_LIBRARIES},
        "torch": str(torch.__version__),  # The package's metadata may lack the build suffix.
        "cpu": cpu_names[0] if cpu_names else platform.machine(),
        "cpu_features": torch.backends.cpu.get_cpu_capability(),
        "cores": joblib.cpu_count(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def hash_case(case: Case) -> str:
    """Return the name under which this release caches the result of `case`."""
    return hashlib.sha256(json.dumps([__version__, case], sort_keys=True).encode()).hexdigest()[:16]


def _run_and_cache(run_case: Callable[[Case], Any], case: Case, path: Path) -> None:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        write_bytes_atomically(path, json.dumps(run_case(case)).encode())
    finally:
        torch.set_num_threads(thread_count)


def _run_in_new_process(run_case: Callable[[Case], Any], case: Case, path: Path) -> None:
    with ProcessPoolExecutor(1, initializer=_exit_with_parent, initargs=(os.getpid(),)) as executor:
        executor.submit(_run_and_cache, run_case, case, path).result()


def _exit_with_parent(parent_id: int) -> None:
    """End this worker if its parent is killed, even during the worker's start-up."""

    def poll_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
