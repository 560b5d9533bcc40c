"""Paths, time samplers, predictions, loss weights and costs, from `fit` to the model file."""

import numpy as np
import pytest
import torch
from helpers import Affine, sample_gaussians
from scipy import stats
from small_fits import allow_unconverged_fits

import bridgematch as bm

pytestmark = allow_unconverged_fits

SOURCE, TARGET = sample_gaussians(1, 2, 5000)
SMALL = {"steps": 120, "width": 16, "depth": 1, "batch_size": 1024, "check": False}
SMALL |= {"precondition": False, "lr": 0.05, "solver_steps": 12}
VP_BETA = np.exp(-0.5 * (0.1 + 0.5 * 19.9 * 0.5) * 0.5)
# The weights of x_0 and x_1 at t = 1/2
MIDPOINT_WEIGHTS = {
    "linear": (0.5, 0.5),
    "cosine": (0.5**0.5, 0.5**0.5),
    "variance_preserving": (np.sqrt(1 - VP_BETA**2), VP_BETA),
}


@pytest.mark.parametrize(
    "parts",
    [
        {"path": "cosine"},
        {"path": "variance_preserving"},
        {"path": "linear", "prediction": "endpoint", "loss_weight": "velocity"},
        {"path": "linear", "prediction": "endpoint", "loss_weight": "min_snr"},
        {"path": "cosine", "prediction": "noise", "time_sampler": "arcsine"},
        {"path": "linear", "time_sampler": {"name": "logit_normal", "mean": 0.0, "std": 1.5}},
    ],
    ids=lambda parts: "-".join(map(str, parts.values())),
)
def test_saved_model_has_the_gaussian_marginals_of_its_path(parts, tmp_path):
    settings = SMALL | ({"steps": 300, "precondition": True} if "loss_weight" in parts else {})
    bm.fit(SOURCE + 1, TARGET + 3, "icfm", **settings, **parts).save(tmp_path / "model")
    bridge = bm.load(tmp_path / "model")
    middle, output = bridge.trajectory(SOURCE + 1, [0.5, 1])
    alpha, beta = MIDPOINT_WEIGHTS[parts["path"]]
    expected = alpha + 3 * beta, np.hypot(alpha, 2 * beta)
    assert (middle.mean(), middle.std()) == pytest.approx(expected, rel=0.05)
    assert np.abs(output - (2 * SOURCE + 3)).mean() < 0.12
    assert {key: bridge.settings[key] for key in parts} == parts


@pytest.mark.parametrize(
    "time_sampler, distribution",
    [("arcsine", stats.arcsine()), (torch.square, stats.beta(0.5, 1))],
)
def test_network_trains_at_the_sampled_times(time_sampler, distribution):
    times = []
    network = Affine()
    network.register_forward_pre_hook(lambda _, inputs: times.append(inputs[1]))
    bm.fit(
        SOURCE, TARGET, "icfm", network=network, time_sampler=time_sampler, **SMALL | {"steps": 1}
    )
    (batch_times,) = [t for t in times if len(t) == SMALL["batch_size"]]
    assert stats.kstest(batch_times, distribution.cdf).statistic < 0.04


def test_loss_weight_multiplies_the_loss():
    settings = SMALL | {"steps": 1}
    unweighted, weighted = (
        bm.fit(SOURCE, TARGET, "icfm", loss_weight=weight, **settings).history[0]["loss"]
        for weight in ("uniform", lambda t: torch.full_like(t, 3.0))
    )
    assert weighted == pytest.approx(3 * unweighted)


def test_cost_selects_the_map_and_sees_the_data_units():
    source, target = sample_gaussians(10, 10, 2000, dim=2)
    rotation = np.array([[0.0, 1.0], [-1.0, 0.0]])
    target_means = []

    def compute_cost(x_0, x_1):
        target_means.append(float(x_1.mean()))
        return torch.cdist(x_0 @ torch.tensor(rotation).to(x_0), x_1).square()

    settings = SMALL | {"cost": compute_cost, "blocks": 8, "block": 256, "steps": 200}
    output = bm.fit(source, target + 50, "otcfm", **settings).transport(source)
    assert np.abs(output - 50 - source @ rotation).mean() < 1.5
    assert np.mean(target_means) == pytest.approx(50, abs=1)


def test_command_line_selects_parts(cli, brief_reports):
    parts = ["method.path={name:ornstein_uhlenbeck,theta:2.0}", "method.prediction=endpoint"]
    parts += ["method.time_sampler=logit_normal", "method.loss_weight=velocity"]
    sizes = ["method.steps=2", "method.iterations=1", "method.pairs=50", "method.width=4"]
    data = ["data.rows=200", "data.test_rows=50", "check=false", "output=run"]
    cli("train", "method=dsbm_imf", *parts, *sizes, *data)
    bridge = bm.load("run")
    assert bridge.settings["path"] == {"name": "ornstein_uhlenbeck", "theta": 2.0}
    assert bridge.settings["time_sampler"] == "logit_normal"
    fields = bridge.first_segment.model.network
    assert (fields.path.theta, fields.prediction.name) == (2.0, "endpoint")


def test_fine_tuning_inherits_the_path_and_the_prediction():
    settings = {"steps": 1, "check": False}
    first = bm.fit(SOURCE, TARGET, "icfm", path="cosine", prediction="noise", **settings)
    tuned = bm.fit(SOURCE, TARGET, start_from=first, **settings)
    assert (tuned.settings["path"], tuned.settings["prediction"]) == ("cosine", "noise")


@pytest.mark.parametrize(
    "method, settings, message",
    [
        ("icfm", {"path": "cosin"}, "cosine"),
        ("icfm", {"path": {"name": "cosine", "theta": 1}}, "theta"),
        ("icfm", {"path": "ornstein_uhlenbeck"}, "has no noise"),
        ("icfm", {"path": "cosine", "smoothing": 0.1}, "smoothing=0.1"),
        ("icfm", {"time_sampler": 3}, "time_sampler"),
        ("icfm", {"prediction": "score"}, "prediction"),
        ("otcfm", {"cost": lambda x, y: x, "blocks": 1}, "cost of every pair"),
        ("sf2m", {"path": "cosine"}, "needs path=brownian"),
        ("dsb", {"time_sampler": "arcsine"}, "no time_sampler"),
    ],
)
def test_invalid_part_raises(method, settings, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(SOURCE, TARGET, method, steps=1, **settings)
