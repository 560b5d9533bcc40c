"""The time and memory of each feature, through Python and the command line, at several sizes."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bridgematch.api import fit
from bridgematch.bridges.loading import load_bridge
from bridgematch.data.layout import Layout
from bridgematch.data.table_output import write_samples
from bridgematch.io.tables.files import read_samples
from bridgematch.maths import distances
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.suite import Row, measure_seconds, run_timed_fit
from bridgematch.runtime.randomness import create_generator

STATUS_PATH = "/proc/self/status"
TIMES = np.linspace(0, 1, 10)
FILE_OVERRIDES = "data=files data.source={0}/source.csv data.target={0}/target.csv"
TRANSPORT_COMMAND = "transport model={0}/light_sbb.safetensors input={0}/source"
COMMANDS = {
    "cli_help": "--help",
    "cli_train": f"train {FILE_OVERRIDES}",
    "cli_transport_npy": f"{TRANSPORT_COMMAND}.npy output=output.npy t=0.5",
    "cli_transport_csv": f"{TRANSPORT_COMMAND}.csv output=output.csv",
    "cli_evaluate": "evaluate model={0}/light_sbb.safetensors source={0}/source.csv "
    "target={0}/target.csv",
}
REQUIRED_MODELS = {"transport_icfm": "icfm"} | dict.fromkeys(
    (
        "transport_light_sbb",
        "trajectory",
        "save_and_load",
        "cli_transport_npy",
        "cli_transport_csv",
        "cli_evaluate",
    ),
    "light_sbb",
)


def sample_latent_clusters(rows: int, dim: int, seed: int) -> Tensor:
    """Sample (rows, dim) points from eight noisy clusters on a curved 24-dimensional manifold."""
    generator = create_generator(seed, "latents")
    centres = 1.5 * torch.randn(8, 24, generator=generator)
    mixing = torch.randn(24, dim, generator=generator) / 5
    latents = centres[torch.randint(8, (rows,), generator=generator)] + torch.randn(
        rows, 24, generator=generator
    )
    return (latents @ mixing).tanh_().add_(torch.randn(rows, dim, generator=generator), alpha=0.2)


def read_peak_memory_gb(status: str | None = None) -> float | None:
    """Return the peak resident memory in a Linux process `status`; by default this process's.

    `getrusage` is not used, because it would include the parent's memory.
    """
    status = status or (Path(STATUS_PATH).read_text() if Path(STATUS_PATH).exists() else "")
    match = re.search(r"VmHWM:\s*(\d+) kB", status)
    return int(match[1]) * 1024 / 1e9 if match else None


def run_python(code: str, *arguments: str) -> Row:
    """Run `code` in a new single-threaded process, and return its seconds and peak memory."""
    code += f"\nimport os\nif os.path.exists({STATUS_PATH!r}): print(open({STATUS_PATH!r}).read())"
    with tempfile.TemporaryDirectory() as directory:
        command, env = (
            [sys.executable, "-c", code, *arguments],
            os.environ | {"OMP_NUM_THREADS": "1"},
        )
        process, seconds = measure_seconds(
            lambda: subprocess.run(command, cwd=directory, env=env, check=True, capture_output=True)
        )
    return {"seconds": seconds, "peak_gb": read_peak_memory_gb(process.stdout.decode())}


def run_command(*arguments: str) -> Row:
    """Like `run_python`, for the `bridgematch` command with `arguments`."""
    return run_python("from bridgematch.cli.main import run_program; run_program()", *arguments)


def get_inputs_directory(case: Case, directory: Path) -> Path:
    """Return the directory of the input files for the size and the seed of `case`."""
    return directory.absolute() / "inputs" / f"{case['rows']}x{case['dim']}-{case['seed']}"


def write_inputs(case: Case, directory: Path) -> None:
    """Write the source and target as `.npy` and CSV files, and any model that `case` loads."""
    inputs_directory = get_inputs_directory(case, directory)
    samples = [
        sample_latent_clusters(case["rows"], case["dim"], case["seed"] + i).numpy() for i in (0, 1)
    ]
    layout = Layout((case["dim"],), tuple(f"x{i}" for i in range(case["dim"])))
    for name, x in zip(("source", "target"), samples, strict=True):
        for suffix in (".npy", ".csv"):
            if not (path := inputs_directory / f"{name}{suffix}").exists():
                write_samples(path, x, layout)
    method = REQUIRED_MODELS.get(case["method"])
    if method and not (path := inputs_directory / f"{method}.safetensors").exists():
        settings: dict[str, Any] = {"steps": 1000} if method == "icfm" else {}
        fit(samples[0], samples[1], method, **settings).save(path)


def _load_arrays(inputs_directory: Path) -> list[np.ndarray]:
    return [np.load(inputs_directory / f"{endpoint}.npy") for endpoint in ("source", "target")]


def _time_function(function: Callable[[], Any]) -> Row:
    return {"seconds": measure_seconds(function)[1]}


def _time_fit(method: str, case: Case, inputs_directory: Path) -> Row:
    source, target = _load_arrays(inputs_directory)
    return {"seconds": run_timed_fit(source, target, case, method=method)[1]}


def _time_transport(method: str, case: Case, inputs_directory: Path) -> Row:
    bridge, x = (
        load_bridge(inputs_directory / f"{method}.safetensors", device=case["device"]),
        _load_arrays(inputs_directory)[0],
    )
    return _time_function(lambda: bridge.transport(x))


def _time_trajectory(case: Case, inputs_directory: Path) -> Row:
    bridge, x = (
        load_bridge(inputs_directory / "light_sbb.safetensors", device=case["device"]),
        _load_arrays(inputs_directory)[0],
    )
    return _time_function(lambda: bridge.trajectory(x, TIMES))


def _time_metrics(case: Case, inputs_directory: Path) -> Row:
    x, y = map(torch.from_numpy, _load_arrays(inputs_directory))
    return _time_function(
        lambda: (
            distances.compute_wasserstein2(x[:2000], y[:2000]),
            distances.compute_energy_distance(x[:5000], y[:5000]),
            distances.compute_sliced_wasserstein2(x, y),
        )
    )


def _time_csv_writing(case: Case, inputs_directory: Path) -> Row:
    frame = pd.DataFrame(_load_arrays(inputs_directory)[0].astype(float)).add_prefix("x")
    with tempfile.TemporaryDirectory() as directory:
        return _time_function(
            lambda: write_samples(Path(directory, "a.csv"), frame, Layout((case["dim"],)))
        )


def _time_save_and_load(case: Case, inputs_directory: Path) -> Row:
    bridge = load_bridge(inputs_directory / "light_sbb.safetensors")
    with tempfile.TemporaryDirectory() as directory:
        return {
            "seconds": measure_seconds(lambda: bridge.save(directory))[1]
            + measure_seconds(lambda: load_bridge(directory))[1]
        }


def _time_command(line: str, case: Case, inputs_directory: Path) -> Row:
    return run_command(
        *(argument.format(inputs_directory) for argument in line.split()),
        f"device={case['device']}",
    )


FEATURES: dict[str, Callable[[Case, Path], Row]] = {
    "import_load": lambda case, inputs_directory: run_python("from bridgematch import load"),
    "import_fit": lambda case, inputs_directory: run_python("from bridgematch import fit"),
    "read_csv": lambda case, inputs_directory: _time_function(
        lambda: read_samples(inputs_directory / "source.csv")
    ),
    **{f"fit_{method}": partial(_time_fit, method) for method in ("light_sbb", "light_sb", "icfm")},
    **{f"transport_{method}": partial(_time_transport, method) for method in ("light_sbb", "icfm")},
    "trajectory": _time_trajectory,
    "metrics": _time_metrics,
    "write_csv": _time_csv_writing,
    "save_and_load": _time_save_and_load,
    **{name: partial(_time_command, line) for name, line in COMMANDS.items()},
}
SIZE_INDEPENDENT_FEATURES = ("import_load", "import_fit", "cli_help")
