"""Exported programs, run in a process that cannot import this package."""

import subprocess
import sys

import pytest
import torch
from helpers import Affine, sample_gaussians

import bridgematch as bm

NOISE, HELD_OUT = sample_gaussians(1, 1, 3000, 2)
INPUTS = torch.tensor(100 + HELD_OUT).float()
SCRIPT = """
import sys, torch
sys.modules["bridgematch"] = None
x = torch.load("inputs.pt")
names = "flow", "drift", "mixture"
flow, drift, mixture = (torch.export.load(f"{name}.pt2").module() for name in names)
torch.manual_seed(0)
outputs = {"flow": flow(x), "single": flow(x[:1]), "mixture": mixture(x)}
torch.save(outputs | {"drift": drift(x, torch.full((len(x),), 0.3))}, "outputs.pt")
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bridges():
    source, target = 100 + NOISE, bm.sample_toy("8gaussians", 3000)
    small = {"steps": 60, "batch_size": 256, "check": False}
    return {
        "flow": bm.fit(source, target, "icfm", width=16, solver_steps=2, pca=2, **small),
        "drift": bm.fit(source, 2 * HELD_OUT, "icfm", network=Affine(), **small),
        "mixture": bm.fit(source, target, components=8, backward=False, **small),
    }


@pytest.fixture(scope="module")
def outputs(bridges, tmp_path_factory):
    directory = tmp_path_factory.mktemp("programs")
    for name, bridge in bridges.items():
        program = bridge.export("drift" if name == "drift" else "map")
        torch.export.save(program, directory / f"{name}.pt2")
    torch.save(INPUTS, directory / "inputs.pt")
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=directory, check=True)
    return torch.load(directory / "outputs.pt")


def test_exported_flow_equals_transport(bridges, outputs):
    torch.testing.assert_close(
        outputs["flow"], bridges["flow"].transport(INPUTS), atol=1e-3, rtol=0
    )


def test_exported_flow_accepts_one_sample(outputs):
    torch.testing.assert_close(outputs["single"], outputs["flow"][:1], atol=1e-3, rtol=0)


def test_exported_drift_equals_drift(bridges, outputs):
    expected = bridges["drift"].drift(INPUTS, 0.3)
    torch.testing.assert_close(outputs["drift"], expected, atol=1e-3, rtol=0)


def test_exported_mixture_has_the_same_joint_covariance(bridges, outputs):
    samples = outputs["mixture"], bridges["mixture"].transport(INPUTS, seed=0)
    actual, expected = (torch.cat([INPUTS - 100, y], 1).T.cov() for y in samples)
    torch.testing.assert_close(actual, expected, atol=0.5, rtol=0)
