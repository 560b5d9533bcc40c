"""Leave-one-out evaluation, against the closed form for straight paths."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import wasserstein_distance

from bridgematch.maths.distances import compute_wasserstein1


def test_weighted_w1_matches_scipy():
    x, y, weights = np.random.default_rng(0).random((3, 50, 1))
    result = compute_wasserstein1(torch.tensor(x), torch.tensor(y), torch.tensor(weights[:, 0]))
    assert result == pytest.approx(wasserstein_distance(x[:, 0], y[:, 0], weights[:, 0]))


@pytest.mark.usefixtures("brief_reports")
def test_eps_search_selects_low_noise_for_straight_paths(cli):
    day = np.repeat([0, 1, 3, 4], 300)
    pd.DataFrame({"x": np.random.default_rng(0).normal(day, 0.2), "day": day}).to_csv(
        "a.csv", index=False
    )
    data = "data=course", "data.file=a.csv", "data.column=day"
    settings = {"steps": 60, "components": 1, "covariance": "full", "eps": 1, "backward": False}
    method = [f"method.{key}={value}" for key, value in settings.items()]
    cli("train", *data, *method, "unbalanced=1e6", "sizes=[1,2,3,4]", "output=run")
    assert "leave_out" in cli("evaluate", "model=run", "eps_scales=[1,2]", status=1).err

    result = cli("evaluate", "model=run", "leave_out=all", "eps_scales=[1,0.01]", "output=m.json")
    metrics = json.loads(Path("m.json").read_text())
    assert "method.eps=0.01 standardise=false" in result.out
    assert [entry["left_out"] for entry in metrics["times"]] == [1, 3]
    assert max(metrics["w1"], metrics["w1_of_means"], metrics["w1_exact_plan"]) < 0.04
    # With ε = 1, a Brownian bridge adds a variance of 2/3 at the left-out time. W1 between
    # Gaussians of equal mean is √(2/π) times the difference of their standard deviations.
    expected_w1 = np.sqrt(2 / np.pi) * (np.sqrt(0.04 * 5 / 9 + 2 / 3) - 0.2)
    assert metrics["tried"][0]["w1"] == pytest.approx(expected_w1, rel=0.1)
