"""A request beyond a documented limit is rejected before its memory is allocated."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bridgematch.cli.main import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The memory cap reads /proc.")
TRAIN_TOY = "train data.rows=1000 data.test_rows=300"
TRAIN_HIGH_DIM = "train data=files data.source={high_dim} data.target={high_dim}"
EXPECTED_ADVICE = {
    "train method=otcfm method.block=20000": "more blocks",
    "evaluate model={model} w2_rows=100000": "energy distance",
    f"{TRAIN_HIGH_DIM} method.covariance=full": "covariance=diagonal",
    f"{TRAIN_HIGH_DIM} method.covariance=principal": "covariance=diagonal",
    f"{TRAIN_TOY} method.components=5000": "sf2m",
    f"{TRAIN_TOY} method.batch_size=1e10": "Lower batch_size",
    f"{TRAIN_TOY} method=icfm method.width=1e6": "width is limited",
    f"{TRAIN_TOY} method=icfm method.solver_steps=1e9": "dopri5",
    f"{TRAIN_TOY} method=otcfm method.blocks=1e9": "fewer blocks",
    f"{TRAIN_TOY} method=dsbm_imf method.pairs=1e10": "Lower pairs",
    f"{TRAIN_HIGH_DIM} method=dsb method.width=8 method.pairs=3000": "dsbm_ipf",
    "train data=gaussians data.rows=1e9": "fewer rows",
    "study experiment=shift experiment.rows=1e10": "Lower experiment.rows",
    "train data=images data.source={image} data.target={image}": "pixels",
    # These are within the limits, but exceed the memory cap.
    "train data=gaussians data.rows=1e7": "Out of memory",
    f"{TRAIN_TOY} method=icfm method.width=8192 method.depth=20": "Out of memory",
}


@pytest.fixture(scope="module")
def input_paths(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    names = {"high_dim": "a.npy", "image": "b.png", "model": "run"}
    paths = {key: directory / name for key, name in names.items()}
    np.save(paths["high_dim"], rng.normal(size=(20, 100_000)))
    Image.new("1", (13_000, 13_000)).save(paths["image"])
    data = ["data.rows=500", "data.test_rows=16000"]
    method = ["method.steps=60", "method.components=1", "method.backward=false", "check=false"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("bridgematch.runs.train.plot_run", lambda *_: {})
        main(["train", *data, *method, f"output={paths['model']}"])
    for command in "train", "study", "evaluate":  # Imports must not count towards the cap.
        import_module(f"bridgematch.cli.{command}")
    return paths


@pytest.fixture
def memory_cap():
    """Allow 1 GiB more address space, so that a check after the allocation fails the test."""
    resource = import_module("resource")
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30, previous_limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, previous_limits)


@pytest.mark.parametrize("command", EXPECTED_ADVICE)
def test_oversized_request_fails_with_one_line_of_advice(cli, input_paths, memory_cap, command):
    arguments = [argument.format(**input_paths) for argument in command.split()]
    messages = cli(*arguments, "device=cpu", status=1).err
    (error_line,) = messages[messages.index("error: ") :].splitlines()
    assert EXPECTED_ADVICE[command] in error_line
    assert not Path("runs").exists()
