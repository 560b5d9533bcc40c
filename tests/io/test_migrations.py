"""Models and runs that any release stored still open, and give the same results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stored_models import compute_fingerprint

import bridgematch as bm
from bridgematch.bridges.traits import BridgeTraits
from bridgematch.io.model_file import FORMAT_VERSION

STORED = Path(__file__).parents[1] / "stored"


def test_current_format_has_stored_models():
    assert list(STORED.glob(f"v{FORMAT_VERSION}/*.safetensors"))


@pytest.mark.parametrize(
    "path",
    sorted(STORED.glob("*/*.safetensors")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_stored_model_reproduces_its_outputs(path):
    fingerprint = compute_fingerprint(bm.load(path, device="cpu"))
    np.testing.assert_allclose(fingerprint, np.load(path.with_suffix(".npy")), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v1/flow", BridgeTraits()),
        ("v1/local", BridgeTraits(is_convolutional=True)),
        ("v2/martingale", BridgeTraits(is_martingale=True)),
        ("v2/table", BridgeTraits(standardise="quantiles")),
    ],
)
def test_traits_are_derived_from_older_settings(name, expected):
    assert bm.load(STORED / f"{name}.safetensors").traits == expected


@pytest.mark.usefixtures("brief_reports")
@pytest.mark.parametrize("directory", sorted(STORED.glob("v*")), ids=lambda path: path.name)
def test_stored_checkpoint_resumes(cli, directory):
    shutil.copytree(directory, ".", dirs_exist_ok=True)
    earlier_losses = pd.read_csv("run/metrics.csv").loss.dropna().tolist()
    cli("train", "resume=run", "device=cpu")
    log = pd.read_csv("run/metrics.csv")
    assert log.loss.dropna().tolist()[: len(earlier_losses)] == earlier_losses
    assert log.step.max() == 240


@pytest.mark.usefixtures("brief_reports")
@pytest.mark.parametrize("name", ["mixture", "lattice", "unbalanced", "table"])
def test_stopped_potential_run_of_format_2_resumes(cli, name):
    shutil.copytree(STORED / "v2/stopped_runs", ".", dirs_exist_ok=True)
    cli("train", f"resume={name}", "device=cpu")
    metrics = json.loads(Path(name, "metrics.json").read_text())
    assert metrics["marginal_error"] < metrics["marginal_floor"] + 0.2
