"""Hydra sweeps: a directory for each job, the sweeper's objective, and the result tables."""

import json
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
from hydra.core.utils import run_job
from run_helpers import TINY_RUN

import bridgematch as bm
from bridgematch.cli.main import main

pytestmark = pytest.mark.usefixtures("brief_reports")


def read_markdown_table(path):
    header, _, *rows = (line[2:-2].split(" | ") for line in Path(path).read_text().splitlines())
    return pd.DataFrame(rows, columns=header)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The directory of a sweep over two learning rates and two seeds."""
    with (
        chdir(directory := tmp_path_factory.mktemp("sweep")),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("bridgematch.runs.train.plot_run", lambda *_: {})
        main(["train", "-m", *TINY_RUN, "method.lr=0.1,0.01", "seed=0,1", "output=."])
    return directory


def test_each_job_has_a_run_directory(sweep):
    settings = [bm.load(sweep / str(index)).settings for index in range(4)]
    assert [(s["lr"], s["seed"]) for s in settings] == [(0.1, 0), (0.1, 1), (0.01, 0), (0.01, 1)]


def test_csv_has_the_overrides_and_the_metrics_of_each_job(sweep):
    results = pd.read_csv(sweep / "results.csv")
    assert results["method.lr"].tolist() == [0.1, 0.1, 0.01, 0.01]
    assert results["seed"].tolist() == [0, 1, 0, 1] and set(results["method"]) == {"icfm"}
    for row in results.itertuples():
        assert row.w2 == json.loads((sweep / str(row.directory) / "metrics.json").read_text())["w2"]


def test_markdown_has_the_mean_and_the_deviation_over_seeds(sweep):
    w2 = pd.read_csv(sweep / "results.csv").groupby("method.lr", sort=False)["w2"]
    table = read_markdown_table(sweep / "results.md")
    assert table["method.lr"].tolist() == ["0.1", "0.01"] and set(table["completed"]) == {"2"}
    assert table["w2"].tolist() == [f"{x.mean():.3g} ± {x.std():.2g}" for _, x in w2]


def test_sweep_leaves_no_job_records(sweep):
    names = {path.name for path in sweep.iterdir() if not path.name.isdigit()}
    assert names - {"cache"} == {"multirun.yaml", "results.csv", "results.md"}


def test_evaluate_sweep_has_a_table(cli, sweep):
    cli("evaluate", "-m", f"model={sweep / '0'}", "w2_rows=10,20")
    (path,) = Path("runs").glob("*/results.csv")
    results = pd.read_csv(path)
    assert results["w2_rows"].tolist() == [10, 20] and results["w2"].nunique() == 2


def test_failed_job_has_a_row(cli):
    cli("train", "-m", *TINY_RUN, "method.lr=-1,0.1", "output=sweep", status=1)
    results = pd.read_csv("sweep/results.csv")
    assert results["status"].tolist() == ["failed", "completed"]
    assert results["w2"].isna().tolist() == [True, False]
    assert read_markdown_table("sweep/results.md")["failed"].tolist() == ["1", "0"]


def test_sweep_does_not_replace_a_user_results_file(cli):
    Path("results.md").write_text("user's")
    cli("train", "-m", *TINY_RUN, "output=.")
    assert Path("results.md").read_text() == "user's"
    assert pd.read_csv("multirun_2/results.csv")["directory"].tolist() == [str(Path("../0"))]


def test_job_returns_its_objective_to_the_sweeper(cli, monkeypatch):
    job_returns = []

    def record_job_return(*arguments, **keywords):
        job_returns.append(run_job(*arguments, **keywords))
        return job_returns[-1]

    monkeypatch.setattr("hydra._internal.core_plugins.basic_launcher.run_job", record_job_return)
    cli("train", "-m", *TINY_RUN, "objective=energy_distance,w2", "output=sweep")
    metrics = json.loads(Path("sweep/0/metrics.json").read_text())
    assert [job.return_value for job in job_returns] == [metrics["energy_distance"], metrics["w2"]]


@pytest.mark.slow
def test_sweep_runs_through_submitit(cli):
    cli("train", "-m", *TINY_RUN, "seed=4", "hydra/launcher=submitit_local")
    (directory,) = Path("runs").glob("*sweep*")
    assert bm.load(directory / "0").settings["seed"] == 4
    assert pd.read_csv(directory / "results.csv")["seed"].tolist() == [4]
