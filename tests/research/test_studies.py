"""The error-accumulation experiments, against values computed independently."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

from bridgematch.conf_files import compose_option
from bridgematch.maths.exact_maps import fit_gaussian_map
from bridgematch.maths.gaussian import compute_moments
from bridgematch.maths.perturbations import whiten
from bridgematch.research.studies.chains import run_chain
from bridgematch.research.studies.metrics import measure_marginal
from bridgematch.research.studies.theory import predict_moments
from bridgematch.research.study import Experiment, list_study_cases


def run_chains(name, seed=0, **changes):
    for case in list_study_cases(
        Experiment.from_values(compose_option("experiment", name, changes)), seed
    ):
        yield case, pd.DataFrame(run_chain(case)["rows"]).set_index(["iteration", "marginal"])


@pytest.mark.parametrize("name, dim", [("shift", 1), ("shift", 3), ("scale", 1), ("noise", 3)])
def test_exact_maps_follow_the_closed_forms(name, dim):
    for case, rows in run_chains(name, dims=[dim], rows=200):
        for (iteration, time_index), row in rows.iterrows():
            mean, variance = predict_moments(case, iteration).get_marginal(time_index)
            assert row["mean"] == pytest.approx(mean, abs=1e-6)
            assert row["variance"] == pytest.approx(variance, abs=1e-6)


@pytest.mark.parametrize(
    "name, sizes, column, without_resampling, with_resampling",
    [
        ("shift", (-0.3, 0.3), "mean", (-7, 12), (-18.7, 24)),
        ("scale", (1.1, 1.1), "variance", (45.25926, 45.25926), (1.1, 1)),
        ("scale", (1.2, 1.1), "variance", (1469.77157, 45.25926), (35.72195, 0.03079)),
        ("noise", (0.1, 0.1), "variance", (5, 5), (1.05127, 1.05123)),
        ("noise", (0.2, 0.05), "variance", (9, 3), (2.10202, 0.52573)),
    ],
)
def test_reference_values_at_iteration_40(name, sizes, column, without_resampling, with_resampling):
    perturbation = {"name": name, "forward": sizes[0], "backward": sizes[1]}
    for case, rows in run_chains(name, perturbations=[perturbation], rows=200):
        expected = with_resampling if case["algorithm"] == "resampling" else without_resampling
        assert (rows[column][40, 1], rows[column][40, 0]) == pytest.approx(expected, abs=1e-5)


def test_forward_reflow_generates_only_the_target():
    ((_, rows),) = run_chains("shift", algorithms=["reflow_forward"], iterations=4, rows=200)
    assert rows["mean"].to_dict() == pytest.approx({(k, 1): 5 - 0.3 * k for k in range(1, 5)})


@pytest.mark.parametrize(
    "name, algorithm, target, source, tolerance",
    [  # mean, standard deviation and W2 at the last iteration
        ("contaminated_once", "resampling", (4.63, 1.43, 0.65), (0.21, 0.85, 0.30), 0.08),
        ("contaminated_often", "resampling", (3.667, 1.999), (0.572, 0.693), 0.15),
        ("contaminated_both_ways", "resampling", (2.66, 1.38, 2.45), (1.91, 1.12, 1.95), 0.2),
        (
            "contaminated_both_ways",
            "no_resampling",
            (3.04, 4.242, 3.844),
            (1.048, 1.572, 1.201),
            0.04,
        ),
        ("contaminated_once_no_resampling", "no_resampling", (4.5, 1.803, 1.08), (0, 1, 0), 0.03),
        (
            "contaminated_often_no_resampling",
            "no_resampling",
            (3.28, 2.577, 2.388),
            (0, 1, 0),
            0.03,
        ),
    ],
)
def test_contamination_matches_its_reference_rows(name, algorithm, target, source, tolerance):
    runs = [rows for seed in range(5) for _, rows in run_chains(name, seed, algorithms=[algorithm])]
    last = (sum(runs) / len(runs)).loc[runs[0].index[-1][0], ["mean", "std", "w2"]]
    np.testing.assert_allclose(last.loc[1].iloc[: len(target)], target, atol=tolerance)
    np.testing.assert_allclose(last.loc[0].iloc[: len(source)], source, atol=tolerance)


@pytest.mark.slow
def test_learned_maps_drift_and_only_direct_maps_distort():
    (_, velocity), (_, direct) = run_chains("learned_shift", models=["velocity", "direct"])
    assert velocity["mean"][10, 1] - 5 == pytest.approx(-5.7, abs=0.5)
    assert velocity.least_std[10, 1] > 0.85 and velocity["skew"][10, 1] < 0.3
    assert direct["mean"][10, 1] - 5 < -4
    assert direct.least_std[10, 1] < 0.7 and direct["skew"][10, 1] > 0.5


def test_projection_bounds_the_error_better_than_mixing():
    changes = {"perturbations": [{"name": "shift"}], "iterations": 20, "rows": 4000}
    errors = {case["remedy"]: rows.w2[20, 1] for case, rows in run_chains("remedies", **changes)}
    assert errors.pop("none") > 3  # Clamped maps cannot leave the samples' range.
    assert errors == pytest.approx({"bures": 0.3, "ot": 0.3, "mix": 1.21}, rel=0.2)


def test_gaussian_map_matches_a_full_covariance_and_is_a_gradient():
    x, y, a, b = torch.randn(
        4, 50, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    x, y = x @ a[:3], y @ b[:3] + 1
    transport = fit_gaussian_map(x, y)
    assert all(map(torch.allclose, compute_moments(transport(x)), compute_moments(y)))
    jacobian = torch.autograd.functional.jacobian(transport, x[0])
    assert torch.allclose(jacobian, jacobian.T) and torch.linalg.eigvalsh(jacobian).min() > 0


@pytest.mark.parametrize("gaussian, tolerance", [(True, 1e-6), (False, 0.02)])
@pytest.mark.parametrize("std", [0.6, 1.0, 1.7])
def test_distances_agree_with_quadrature(std, gaussian, tolerance):
    z = whiten(
        torch.randn(50_000, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    )
    metrics, q, p = measure_marginal(5.8 + std * z, 5, gaussian), stats.norm(0.8, std), stats.norm()
    x = np.linspace(-15, 15, 300_001)
    assert metrics["tv"] == pytest.approx(
        integrate.trapezoid(abs(q.pdf(x) - p.pdf(x)), x) / 2, abs=tolerance
    )
    assert metrics["kl"] == pytest.approx(
        q.expect(lambda x: q.logpdf(x) - p.logpdf(x)), abs=tolerance
    )
    assert metrics["w2"] == pytest.approx(np.hypot(0.8, std - 1), abs=tolerance)


@pytest.mark.parametrize("name", ["shift", "contaminated_once", "remedies"])
def test_command_writes_a_figure_and_a_table(cli, tmp_path, name):
    cli("study", f"experiment={name}", "experiment.iterations=3", "experiment.rows=500", "output=s")
    results = pd.read_csv("s/results.csv")
    assert {"algorithm", "iteration", "marginal", "mean", "std", "w2", "kl", "tv"} <= set(results)
    assert sorted(set(results.iteration)) == [1, 2, 3] and results.w2.notna().all()
    assert (tmp_path / "s" / f"{name}.png").stat().st_size > 20_000
