"""The command reports each usage error in one line."""

import sys
from pathlib import Path

import numpy as np
import pytest

USAGE_ERRORS = {
    "trian": "Did you mean train",
    "train method=dsbm": "dsbm_imf",
    "train method.epz=1": "Did you mean eps",
    "train +method.epz=1": "Did you mean eps",
    "train +sead=1": "Did you mean seed",
    "train eps=1": "method.eps",
    "train method=icfm method.beta=1": "light_sbb",
    "train method.beta=-1": "beta must be",
    "train method.beta=1,2": "Add -m",
    "train method.beta": "key=value",
    "train data=files": "data.source=... is required",
    "train data=files data.source=no,such.csv data.target=b.npy": "no,such.csv: no such file",
    "train data=files data.source=empty.csv data.target=b.npy": "empty.csv: is empty",
    "train data=files data.source=a.csv data.target=wide.npy": "wide.npy: has 3",
    "train data=files data.source=nan.npy data.target=b.npy": "nan.npy: row 1, column 1",
    "train data=files data.source=truncated.npy data.target=b.npy": "truncated.npy: is corrupt",
    "train resume=missing": "not a run directory",
    "transport model=a.csv input=a.csv output=o.csv": "a.csv: is corrupt",
    "train data=files data.source=a.csv data.target=b.xlsx": "b.xlsx",
    "train --seed 3": "seed=VALUE",
    "train data.source=a.csv": "data=files",
    "train method=null": "Unknown method",
    "train ~seed": "cannot be removed",
    "train output=": "is empty",
    "train data.kind=course": "Unknown setting",
    f"train seed={10**400}": "seed must be",
    "train data=shapes codec=autoencoder codec.latents=abc": "latents must be",
    "train own_codec=json:loads": "module:name",
    "train data=course data.files=[a=1.csv,b.npy] data.times=[0,1]": "a=1.csv: no such file",
    "study experiment=shift experiment.perturbations=3": "perturbations must be",
    "study experiment=shift experiment.perturbations=[{name:shift,mu:a}]": "mu must be",
    "evaluate": "model=... is required",
}


@pytest.mark.parametrize("command", USAGE_ERRORS, ids=lambda command: command[:60])
def test_usage_error_is_reported_in_one_line(cli, command):
    samples = np.random.default_rng(0).normal(size=(100, 2))
    np.savetxt("a.csv", samples, delimiter=",", header="u,v", comments="")
    np.save("b.npy", samples)
    np.save("wide.npy", np.ones((5, 3)))
    np.save("nan.npy", np.full((5, 2), np.nan))
    Path("empty.csv").touch()
    Path("truncated.npy").write_bytes(Path("b.npy").read_bytes()[:500])
    (line,) = cli(*command.split(), status=1).err.splitlines()
    assert USAGE_ERRORS[command] in line
    assert not Path("runs").exists()


def test_missing_extra_names_the_install_command(cli, monkeypatch):
    Path("a.h5ad").write_text("any content")
    monkeypatch.setitem(sys.modules, "anndata", None)
    outcome = cli("train", "data=files", "data.source=a.h5ad", "data.target=a.h5ad", status=1)
    assert f"{sys.executable} -m pip install anndata" in outcome.err
