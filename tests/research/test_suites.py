"""The suites on known bridges, cells, tables and conditions, at tiny sizes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bridgematch.research.benchmark import SUITES
from bridgematch.research.benchmarks.truth import KnownPair

SINGLE_CASE = ["seeds=[0]", "workers=1", "output=out"]
TRUTH_SUITE = ["suite=truth", "suite.targets=[gaussian,mixture]", "suite.dims=[3]", "output=out"]
TRUTH_SUITE += ["suite.noise_levels=[1]", "suite.beta=50", "suite.rows=5000", "suite.starts=3"]
FORWARD_ONLY = "suite.shared={backward:false,check:false,steps:60}"


def read_results():
    return pd.read_csv("out/results.csv")


@pytest.mark.slow
def test_truth_suite_recovers_known_bridges(cli):
    cli("benchmark", *TRUTH_SUITE, FORWARD_ONLY, "workers=1")
    results = read_results()
    assert len(results) == 4 and (results.cbw_uvp < 2).all()
    assert (results.cbw_uvp_floor < results.cbw_uvp)[results.method == "light_sb"].all()


def test_cells_suite_beats_its_baselines(cli):
    for day in (2, 3, 4, 7):
        np.save(f"day{day}.npy", np.random.default_rng(day).normal(day, 1, (500, 8)))
    cli("benchmark", "suite=cells", "cells=.", FORWARD_ONLY, "methods=[light_sb]", *SINGLE_CASE)
    results = read_results()
    assert (results.held_out_day < results.mix_baseline / 3).all()
    assert (results.mix_baseline < results.copy_baseline).all()


def test_real_suite_beats_the_quantile_map_on_a_table(cli):
    outcome = cli("benchmark", "suite=real", "suite.tasks=[counts,cells_2_to_4]", *SINGLE_CASE)
    (row,) = read_results().itertuples()
    assert "needs cells=" in outcome.err
    assert row.auc < 0.57 < row.quantile_map and row.negative == row.warned == 0 < row.flipped < 0.1


def test_known_pair_measures_a_known_error():
    pair = KnownPair.from_case(
        {"pair": "turned_mixture", "dim": 8, "seed": 0, "eps": 1.0, "beta": 10.0}
    )
    target = pair.transport(pair.sample_source(5000))
    errors = pair.estimate_error(lambda x: pair.transport(x) + 0.1, target, 25)
    assert errors["excess"] == pytest.approx(8 / float(target.var(0).sum()), rel=0.05)


def test_speed_suite_reports_each_feature_at_each_size(cli, monkeypatch):
    monkeypatch.setitem(SUITES, "speed", replace(SUITES["speed"], isolated=False))
    overrides = "suite.sizes=[[200,3],[400,3]]", "methods=[read_csv]", *SINGLE_CASE
    assert "| feature | 200 × 3 | 400 × 3 |" in cli("benchmark", "suite=speed", *overrides).out
    assert read_results().method.tolist() == ["read_csv", "read_csv"]


def test_scaling_suite_times_a_call_and_its_command(cli, monkeypatch):
    commands = []

    def record_command(*arguments):
        commands.append(arguments)
        return {"seconds": 1.0}

    monkeypatch.setattr("bridgematch.research.benchmarks.scaling.run_command", record_command)
    monkeypatch.setattr("bridgematch.research.benchmarks.scaling.FIT_STEPS", 5)
    cli("benchmark", "suite=scaling", "suite.sizes=[[120,3]]", "methods=[guidance]", *SINGLE_CASE)
    (row,) = read_results().itertuples()
    assert (row.method, row.rows, row.command_seconds) == ("guidance", 120, 1.0)
    cli(*commands[0])
    assert np.load("output.npy").shape == (120, 3)


def test_conditions_suite_beats_the_mean_effect(cli):
    overrides = "suite=conditions", "suite.tasks=[unseen drugs]", "methods=light_sb"
    cli("benchmark", *overrides, *SINGLE_CASE)
    (row,) = read_results().itertuples()
    assert row.error < 0.6 * row.mean_effect_error


def test_left_out_suite_beats_a_copy(cli):
    times = np.repeat([0, 1, 2], 200)
    x = np.random.default_rng(0).normal(times, 0.3)
    pd.DataFrame({"samples": times, "x1": x}).to_csv("emt.csv", index=False)
    runs = "+suite.runs={quick:{method:light_sb,eps_share:0.02,steps:60,backward:false}}"
    overrides = "suite=left_out", "suite.tasks=[EMT]", "courses=.", runs, "methods=light_sb"
    cli("benchmark", *overrides, *SINGLE_CASE)
    (row,) = read_results().itertuples()
    assert max(row.w1, row.w1_exact_plan) < 0.1 < row.copy_baseline
