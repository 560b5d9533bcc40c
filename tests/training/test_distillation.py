"""Distilled samplers, against closed forms and against the solver that they replace."""

import numpy as np
import pytest
import torch
from helpers import (
    compute_paired_covariance,
    compute_relative_energy_distance,
    compute_schrodinger_covariance,
    sample_gaussians,
)
from torch.nn.modules.module import register_module_forward_hook

import bridgematch as bm
from bridgematch.nn.mlp import MLP

SETTINGS = {"width": 32, "batch_size": 256, "solver_steps": 8}
SOURCE, TARGET = bm.sample_toy("normal", 2000), bm.sample_toy("runner_8gaussians", 2000)


def count_evaluated_samples(function, *arguments, **keywords):
    """Return the total batch size of the MLP evaluations that the call makes."""
    counts = []

    def record_batch_size(module, _, output):
        if isinstance(module, MLP):
            counts.append(len(output))

    with register_module_forward_hook(record_batch_size):
        function(*arguments, **keywords)
    return sum(counts)


@pytest.fixture(scope="module")
def one_call_flow():
    return bm.fit(SOURCE, TARGET, "icfm", steps=400, calls=1, distil_steps=200, **SETTINGS)


@pytest.fixture(scope="module")
def loaded_flow(one_call_flow, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    one_call_flow.save(path)
    return bm.load(path)


def test_model_file_holds_the_distilled_sampler(one_call_flow, loaded_flow):
    np.testing.assert_array_equal(loaded_flow.transport(SOURCE), one_call_flow.transport(SOURCE))


def test_one_call_reaches_a_target_that_one_euler_step_misses(loaded_flow):
    euler_outputs = loaded_flow.transport(SOURCE, solver="euler", solver_steps=1)
    assert (
        compute_relative_energy_distance(loaded_flow.transport(SOURCE), TARGET)
        < 0.01
        < 0.1
        < compute_relative_energy_distance(euler_outputs, TARGET)
    )


def test_one_call_approximates_the_map_of_the_solver(loaded_flow):
    errors = loaded_flow.transport(SOURCE) - loaded_flow.transport(SOURCE, solver_steps=8)
    assert np.abs(errors).mean() < 0.06 * TARGET.std()


@pytest.mark.parametrize(
    "options, expected_nfe",
    [({}, 1), ({"reverse": True}, 16), ({"t": 0.5}, 8), ({"time_grid": "uniform"}, 16)],
)
def test_solver_serves_requests_that_were_not_distilled(loaded_flow, options, expected_nfe):
    assert count_evaluated_samples(loaded_flow.transport, SOURCE[:9], **options) == 9 * expected_nfe


def test_export_uses_the_distilled_sampler(loaded_flow):
    actual = loaded_flow.export().module()(torch.tensor(SOURCE).float())
    np.testing.assert_allclose(actual, loaded_flow.transport(SOURCE), atol=1e-4)


def test_fine_tuning_discards_the_distilled_sampler(loaded_flow):
    bridge = bm.fit(SOURCE, TARGET, start_from=loaded_flow, steps=1, lr=1e-9)
    assert count_evaluated_samples(bridge.transport, SOURCE[:9]) == 9 * 16


@pytest.mark.slow
def test_dsbm_finds_the_gaussian_bridge_on_distilled_pairs():
    source, target = sample_gaussians(1, 1.5, dim=2)
    settings = SETTINGS | {"steps": 150, "iterations": 3, "pairs": 10_000, "distil_steps": 100}
    bridge = bm.fit(source, target, "dsbm_imf", eps=1.5, calls=4, distilled_pairs=True, **settings)
    expected = compute_schrodinger_covariance(1, 1.5, 1.5)  # 0.927; a single iteration gives 0.87
    for inputs, reverse, std in (source, False, 1.5), (target, True, 1):
        outputs = bridge.transport(inputs, reverse=reverse, seed=0)
        assert compute_paired_covariance(inputs, outputs) == pytest.approx(expected, rel=0.035)
        assert outputs.std() == pytest.approx(std, rel=0.035)
        assert count_evaluated_samples(bridge.transport, inputs[:9], reverse=reverse) == 9 * 4


def test_distilled_pairs_take_fewer_evaluations():
    settings = {"steps": 51, "iterations": 2, "batch_size": 16, "pairs": 4000, "guard": False}
    settings |= {"calls": 2, "distil_steps": 5, "solver_steps": 32, "width": 16}
    solver_count, distilled_count = (
        count_evaluated_samples(
            bm.fit, *sample_gaussians(1, 2, 500), "reflow", distilled_pairs=is_distilled, **settings
        )
        for is_distilled in (False, True)
    )
    assert solver_count - distilled_count == pytest.approx(2 * 4000 * (64 - 2), rel=0.05)


@pytest.mark.parametrize("network", ["mlp", "local", "unet"])
def test_distilled_sampler_of_each_network_reproduces_given_pairs(network):
    x = torch.randn(600, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    settings = {
        "width": 8,
        "depth": 1,
        "batch_size": 32,
        "steps": 80,
        "solver_steps": 4,
        "lr": 0.05,
    }
    settings |= {"calls": 2, "distil_steps": 30, "eps": 0.05}
    bridge = bm.fit(x, -x, "sf2m", paired=True, network=network, **settings)
    for options in ({}, {"solver_steps": 4}):
        error = (bridge.transport(x, seed=0, **options) + x).square().mean()
        assert error < 0.3  # An untrained model has an error of 4.


@pytest.mark.parametrize(
    "method, settings, message",
    [
        ("icfm", {"distil_steps": 10}, "calls=4"),
        ("icfm", {"calls": 0}, "calls must be"),
        ("icfm", {"calls": 100}, "use solver_steps"),
        ("dsb", {"calls": 2, "distilled_pairs": True}, "dsbm_ipf.*reflow"),
    ],
)
def test_invalid_distillation_settings_are_rejected(method, settings, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(*sample_gaussians(1, 2, 100), method, **settings)
