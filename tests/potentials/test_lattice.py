"""Lattice potentials at β > 0, against closed forms and the reference grid solver."""

import numpy as np
import pytest
import torch
from helpers import (
    compute_paired_covariance,
    compute_relative_energy_distance,
    sample_gaussians,
    simulate_sde,
)
from lattice_cases import BIMODAL_QUANTILES, NORMAL_QUANTILES, fit_bimodal, fit_moons, sample_normal
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from mock_device import DEVICE, Generator, MockDevice
from scipy.stats import ks_2samp, special_ortho_group

import bridgematch as bm
from bridgematch.errors import UnsupportedError
from bridgematch.maths.distances import compute_grid_tv, compute_ks_distances
from bridgematch.potentials.lattice.factorisation import Factorisation
from bridgematch.potentials.line_bridge import LineBridge
from bridgematch.research.benchmarks.toys_2d import compute_path_costs
from bridgematch.runtime import randomness
from bridgematch.training.lattice import LatticeModule

TARGET_SAMPLERS = {
    "bimodal": lambda n, rng: rng.choice([-2, 2], n) + 0.3 * rng.normal(size=n),
    "three_intervals": lambda n, rng: (
        rng.choice([-3, 0, 4], n, p=[0.2, 0.5, 0.3]) - 1.1 + rng.random(n)
    ),
    "exponential": lambda n, rng: 1.5 * (rng.exponential(size=n) - 1),
    "lognormal": lambda n, rng: 2 * (rng.lognormal(0, 0.6, n) - np.exp(0.18)),
}


@pytest.mark.parametrize("name, beta", [("three_intervals", 3.0), ("lognormal", 0.3)])
def test_coupling_and_cost_match_grid_solver(name, beta):
    rng = np.random.default_rng(0)
    source, new_source = rng.normal(size=(2, 50_000, 1))
    target, new_target = (TARGET_SAMPLERS[name](50_000, rng)[:, None] for _ in range(2))
    bridge = bm.fit(source, target, eps=1.0, beta=beta, check=False)
    reference = LineBridge.solve(source[:, 0], target[:, 0], 1.0, beta, 2e-3)

    x = new_source[:10_000]
    errors = bridge.transport(x, mean=True) - reference.compute_mean(x)
    assert np.sqrt(np.mean(errors**2)) < 0.01 * target.std()
    outputs = bridge.transport(new_source, seed=0)
    assert compute_ks_distances(torch.tensor(outputs), torch.tensor(new_target)) < 0.012
    for key in ("cost", "lower_bound"):
        assert bridge.optimality[key] == pytest.approx(reference.cost, rel=0.02)


@pytest.fixture(scope="module")
def moons_pairs():
    x = bm.sample_toy("normal", 30_000, 2)
    return x, fit_moons().transport(x, seed=0)


def test_moons_are_sharp(moons_pairs):
    outputs, target = moons_pairs[1], bm.sample_toy("moons", 30_000, 3)
    assert (
        compute_grid_tv(torch.tensor(outputs), torch.tensor(target)) < 0.12
    )  # A mixture has 0.31.


def test_reverse_process_has_the_forward_coupling(moons_pairs):
    target = bm.sample_toy("moons", 3000, 3)
    origins = fit_moons().transport(target, reverse=True, seed=0)
    assert (
        compute_relative_energy_distance(np.hstack([origins, target]), np.hstack(moons_pairs))
        < 0.004
    )


def test_saved_model_is_identical(tmp_path):
    bridge, x = fit_moons(), sample_normal(9, 2)
    bridge.save(tmp_path / "model.safetensors")
    loaded = bm.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.transport(x, seed=0), bridge.transport(x, seed=0))
    assert loaded.optimality == bridge.optimality


def test_export_error_names_the_mixture():
    with pytest.raises(UnsupportedError, match="potential=mixture"):
        fit_bimodal().export()


@pytest.mark.parametrize("fit_bridge, dim", [(fit_bimodal, 1), (fit_moons, 2)])
def test_sde_has_the_coupling_of_the_exact_sampler(fit_bridge, dim):
    bridge, x = fit_bridge(), sample_normal(2000, dim)
    outputs, _ = simulate_sde(bridge, x, 60 // dim, 1.0, 1.0)
    assert (
        compute_relative_energy_distance(
            np.hstack([x, outputs]), np.hstack([x, bridge.transport(x, seed=0)])
        )
        < 0.002
    )


@pytest.mark.parametrize("fit_bridge, dim", [(fit_bimodal, 1), (fit_moons, 2)])
@pytest.mark.slow
def test_paths_have_the_reported_cost(fit_bridge, dim):
    costs = compute_path_costs(fit_bridge(), torch.tensor(sample_normal(500, dim)), 0)
    assert sum(costs.values()) == pytest.approx(fit_bridge().optimality["cost"], rel=0.1)


def test_drifts_satisfy_nelsons_relation():
    """They sum to (σ² p)′/p, so for any f, E[f (α + α_reverse)] = −E[f′ σ²]."""
    bridge = fit_bimodal()
    x = bridge.transport(sample_normal(20_000), t=0.5, seed=0)
    total = bridge.drift(x, 0.5) + bridge.drift(x, 0.5, reverse=True)
    variance = bridge.volatility(x, 0.5)[:, 0] ** 2
    for f, derivative in (x, 1), (np.sin(2 * x), 2 * np.cos(2 * x)):
        assert (f * total).mean() == pytest.approx(-(derivative * variance).mean(), abs=0.06)


def test_bass_map_is_inverted_at_every_time():
    bridge, x, times = fit_moons(), sample_normal(200, 2), [0.0, 0.4, 0.9, 1.0]
    x_path = bridge.trajectory(x, times, seed=1)
    y_path = bridge.trajectory(x, times, seed=1, underlying=True)
    for t, x_t, y_t in zip(times, x_path, y_path, strict=True):
        assert np.quantile(abs(y_t + bridge.drift(x_t, t) - x_t), 0.98) < 1e-3
        assert np.linalg.eigvalsh(bridge.volatility(x_t, t)).min() > 0


def test_restart_at_an_inner_time_preserves_the_coupling():
    bridge, x = fit_bimodal(), NORMAL_QUANTILES[:, None]
    outputs = bridge.transport(bridge.transport(x, t=0.6, seed=0), start=0.6, seed=1)
    assert compute_paired_covariance(x[:, 0], outputs[:, 0]) == pytest.approx(1.194, abs=0.03)
    assert ks_2samp(outputs[:, 0], BIMODAL_QUANTILES).statistic < 0.012


def test_conditional_density_has_unit_mass_and_the_exact_mean():
    y, spacing = np.linspace(-4, 4, 4001, retstep=True)
    mass = np.exp(fit_bimodal().log_prob(y[:, None], given=[[1.0]])) * spacing
    assert mass.sum() == pytest.approx(1, abs=0.01)
    assert mass @ y == pytest.approx(1.33, abs=0.02)
    assert fit_bimodal().transport([[1.0]], mean=True) == pytest.approx(1.33, abs=0.01)


def test_input_far_outside_the_data_ends_near_the_target():
    assert abs(fit_bimodal().transport([[-40.0], [40.0]], seed=0)).max() < 12


def test_gaussians_get_a_mixture_with_the_exact_cost():
    bridge = bm.fit(
        *sample_gaussians(2, 0.5), eps=0.5, beta=5.0, steps=50, backward=False, check=False
    )
    assert bridge.settings["potential"] == "mixture"
    for key in ("cost", "lower_bound"):
        assert bridge.optimality[key] == pytest.approx(1.398, rel=0.03)


def test_optimality_detects_the_blur_of_a_mixture():
    source, target = NORMAL_QUANTILES[:, None], BIMODAL_QUANTILES[:, None]
    settings = {"components": 2, "steps": 50, "backward": False, "check": False}
    mixture = bm.fit(source, target, eps=1.0, beta=1.0, **settings).optimality
    assert mixture["lower_bound"] < 0.434 - 2 * mixture["standard_error"]
    assert mixture["marginal_error"] > 2 * mixture["marginal_floor"]
    assert fit_bimodal().optimality["marginal_error"] < fit_bimodal().optimality["marginal_floor"]


def test_rotated_product_is_solved_along_its_own_axes():
    rng, rotation = np.random.default_rng(0), special_ortho_group.rvs(4, random_state=0)
    source = sample_normal(8000, 4)
    target = np.stack([sampler(8000, rng) for sampler in TARGET_SAMPLERS.values()], 1)
    bridge = bm.fit(source @ rotation, target @ rotation, eps=1.0, beta=1.0, steps=20, check=False)
    outputs = bridge.transport(source @ rotation, seed=0) @ rotation.T
    assert ks_2samp(outputs, target).statistic.max() < 0.03
    assert compute_paired_covariance(source[:, 0], outputs[:, 0]) == pytest.approx(1.194, abs=0.04)


@pytest.mark.parametrize("name, sizes", [("parity", [3]), ("moons_and_exponential", [1, 2])])
def test_dependent_columns_share_a_block(name, sizes):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], (3000, 2))
    target = {
        "parity": np.c_[signs, signs.prod(1)]
        + 0.2 * sample_normal(3000, 3),  # pairwise independent
        "moons_and_exponential": np.c_[bm.sample_toy("moons", 3000), rng.exponential(size=3000)],
    }[name]
    x_0, x_1 = (torch.tensor(x - x.mean(0)) for x in (sample_normal(3000, 3, 1), target))
    factorisation = Factorisation.fit(x_0, x_1, [3000, 3000], randomness.create_generator(0))
    assert sorted(factorisation.sizes) == sizes


def test_weights_set_the_mass_of_each_mode():
    source, target = NORMAL_QUANTILES[::10, None], BIMODAL_QUANTILES[::10, None]
    weights = None, np.where(target[:, 0] > 0, 3.0, 1.0)
    bridge = bm.fit(source, target, eps=1.0, beta=1.0, weights=weights, check=False)
    outputs = bridge.transport(NORMAL_QUANTILES[:, None], seed=0)
    assert (outputs > 0).mean() == pytest.approx(0.75, abs=0.01)


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("dim, beta", [(1, 1.0), (2, 1.0), (1, 0.0)])
def test_checkpoint_resumes_exactly_on_another_device(dim, beta, tmp_path, monkeypatch):
    x, y = sample_normal(300, dim), bm.sample_toy("moons", 300)[:, :dim]
    y = y if beta else 5 * (y - y.mean())
    settings = {"beta": beta, "potential": "lattice", "steps": 4, "device": "cpu", "check": False}
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    uninterrupted = bm.fit(x, y, callbacks=saver, **settings)
    module = LatticeModule.load_from_checkpoint(tmp_path / "step=2.ckpt")
    assert module.bridge().volatility(x, 0.5).any()

    def compute_outputs(bridge):
        outputs = [bridge.transport(x, seed=0, reverse=reverse) for reverse in (False, True)]
        return np.stack([*outputs, bridge.drift(x, 0.5, reverse=True)])

    expected = compute_outputs(uninterrupted)
    monkeypatch.setattr(randomness, "Generator", Generator)
    with MockDevice():
        trainer = {"strategy": SingleDeviceStrategy(DEVICE)}
        resumed = bm.fit(x, y, ckpt_path=tmp_path / "step=2.ckpt", trainer=trainer, **settings)
        resumed.piecewise_model = resumed.piecewise_model.to(DEVICE)
        np.testing.assert_array_equal(compute_outputs(resumed), expected)


def test_start_from_keeps_beta_and_needs_a_full_solve():
    x, y = NORMAL_QUANTILES[::20, None], BIMODAL_QUANTILES[::40, None]
    with pytest.warns(bm.FitWarning, match="too few for the fit to converge"):
        assert bm.fit(x, y, start_from=fit_bimodal(), steps=3).settings["beta"] == 1


def test_start_from_rejects_a_mixture():
    x, y = NORMAL_QUANTILES[::20, None], BIMODAL_QUANTILES[::40, None]
    with pytest.raises(UnsupportedError, match="cannot be combined with potential=mixture"):
        bm.fit(x, y, start_from=fit_bimodal(), potential="mixture")


def test_stream_is_rejected():
    samples = NORMAL_QUANTILES[::20, None], BIMODAL_QUANTILES[::40, None]
    streams = (torch.utils.data.TensorDataset(torch.tensor(x)) for x in samples)
    with pytest.raises(UnsupportedError, match="in place of a stream"):
        bm.fit(*streams, start_from=fit_bimodal(), buffer=100)
