"""The `benchmark` command and the 2-D suites, at tiny sizes. No test asserts a duration."""

import json
import math
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import sample_gaussians

import bridgematch as bm
from bridgematch.research.benchmarks import toys_2d

SINGLE_CASE = ["seeds=[0]", "workers=1", "output=out"]
TOY_SUITE = ["suite.tasks=[runner_normal_moons]", "suite.w2_rows=200", *SINGLE_CASE]
QUICK_FITS = "suite.shared={steps:5,components:2,check:false}"


def read_results():
    return pd.read_csv("out/results.csv")


def test_2d_suite_reports_measured_and_published_results(cli):
    output = cli("benchmark", *TOY_SUITE, "methods=[light_sb]").out
    (row,) = read_results().itertuples()
    assert (row.task, row.method, row.seed) == ("runner_normal_moons", "light_sb", 0)
    assert row.grid_tv < row.grid_tv_floor + 0.04 and Path("out/2d.png").exists()
    assert Path("out/results.md").read_text() in output
    assert "| DSB | runner | 0.411 ± 0.084 |" in output
    assert json.loads(Path("out/environment.json").read_text())["torch"] == torch.__version__


def test_extended_suite_repeats_neither_a_case_nor_a_baseline(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(toys_2d, "compute_wasserstein2", lambda *_: calls.append(0) or len(calls))
    cli("benchmark", *TOY_SUITE, QUICK_FITS, "methods=[light_sb]")
    cli("benchmark", *TOY_SUITE, QUICK_FITS, "methods=[light_sb,light_sbb]")
    results = read_results()
    assert len(calls) == 3 and results.w2.tolist() == [1, 3] and results.w2_floor.tolist() == [2, 2]
    assert "already exists" in cli("benchmark", "suite=shapes", "output=out", status=1).err


def test_beta_suite_has_a_row_for_each_beta(cli):
    cli("benchmark", "suite=beta", *TOY_SUITE, QUICK_FITS, "suite.betas=[100,inf]")
    results = read_results()
    assert results.beta.tolist() == [100, math.inf] and results.grid_tv_floor.nunique() == 1
    assert results.volatility_cost.notna().tolist() == [True, False]


def test_path_costs_sum_to_the_exact_cost():
    source, target = sample_gaussians(1, 2)
    bridge = bm.fit(source, target, eps=1.0, beta=2.0, components=1, backward=False, check=False)
    costs = toys_2d.compute_path_costs(bridge, torch.tensor(source), 0)
    assert math.fsum(costs.values()) == pytest.approx(0.1687, rel=0.06)
