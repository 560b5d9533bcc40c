"""Every tensor is on the right device, and a step does not synchronise, on a mock GPU."""

import numpy as np
import pytest
import torch
from helpers import IMAGE_METHODS
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from mock_device import DEVICE, Generator, MockDevice

import bridgematch as bm
from bridgematch.conf_files import compose_option, list_options
from bridgematch.runtime import randomness

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
SOURCE, TARGET = (torch.tensor(bm.sample_toy(name, 60)) for name in ("normal", "moons"))
STEP_COUNT = 4
SMALL = {"steps": STEP_COUNT, "iterations": 2, "pairs": 40, "blocks": 1, "solver_steps": 2}
SMALL |= {"batch_size": 16, "components": 2, "calls": 2, "distil_steps": 2, "conjugate_steps": 2}
SMALL |= {"anchor": "ot"}
MAX_MIXTURE_SYNCHRONISATIONS = 35  # in one step. The other families have none.


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(randomness, "Generator", Generator)
    with MockDevice() as mode:
        yield mode


@pytest.mark.parametrize(
    "operation",
    [
        lambda on_host, on_device: on_host + on_device,
        lambda on_host, on_device: on_host[on_device.long()],
        lambda on_host, on_device: on_device.double().numpy(),
        lambda on_host, on_device: on_device.normal_(generator=Generator()),
    ],
)
def test_mock_rejects_what_cuda_rejects(mock, operation):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        operation(torch.ones(3), torch.ones(3, device=DEVICE))


def test_mock_propagates_devices_like_cuda(mock):
    x = torch.ones(3, device=DEVICE)
    assert (x * torch.ones(3).sum()).device == x[[0]].device == DEVICE != x.cpu().device


def test_mock_counts_synchronisations(mock):
    on_host, x = torch.ones(3), torch.ones(3, device=DEVICE)
    mock.synchronisation_count = 0
    _ = float(x.sum()), x[x > 0], x.new_tensor([1]), on_host.to(x), x.exp()
    assert mock.synchronisation_count == 4


def compute_outputs(bridge, x):
    outputs = bridge.trajectory(x, [0.3, 1], seed=0), bridge.transport(x, seed=0)
    outputs += bridge.drift(x, 0.5), bridge.volatility(x, 0.5)
    assert {output.device for output in outputs} == {x.device}
    return [output.cpu() for output in outputs]


@pytest.mark.parametrize(
    "method", sorted(list_options("method").keys() - IMAGE_METHODS - {"series"})
)
def test_method_runs_on_device_without_synchronising(method, mock):
    defaults, counts = compose_option("method", method), []
    settings = {key: SMALL[key] for key in defaults.keys() & SMALL}
    if method == "meanflow":  # It samples in one call, so it cannot be distilled.
        del settings["calls"], settings["distil_steps"]
    settings |= {"perturbation": "noise"} if "iterations" in settings else {}
    settings["callbacks"] = LambdaCallback(
        on_train_batch_start=lambda *_: counts.append(mock.synchronisation_count)
    )
    trainer = {"strategy": SingleDeviceStrategy(DEVICE)}
    bridge = bm.fit(SOURCE, TARGET, method, device="cpu", trainer=trainer, **settings)
    # The first step of each phase couples samples, and the last one logs.
    synchronisations = np.diff(np.reshape(counts, (-1, STEP_COUNT)))[:, 1:]
    assert synchronisations.max() <= MAX_MIXTURE_SYNCHRONISATIONS * (
        defaults["family"] == "mixture"
    )

    expected = compute_outputs(bridge, SOURCE)
    bridge.piecewise_model = bridge.piecewise_model.to(DEVICE)
    for x in (SOURCE, SOURCE.to(DEVICE)):
        torch.testing.assert_close(compute_outputs(bridge, x), expected, atol=1e-4, rtol=1e-4)


def test_sampling_options_follow_the_model_device(mock):
    settings = {"steps": 2, "width": 8, "standardise": "quantiles", "check": False}
    bridge = bm.fit("noise", TARGET, "icfm", device="cpu", **settings)
    bridge.piecewise_model = bridge.piecewise_model.to(DEVICE)
    assert bridge.generate(60, observed=TARGET, mask=[True, False], solver_steps=2).is_cpu
    for x in (SOURCE, SOURCE.to(DEVICE)):
        outputs = (
            bridge.transport(x, start=0.5, guidance_fn=lambda x_t, t, x=x: x - x_t),
            bridge.drift(x, torch.linspace(0, 1, len(x))),
            bridge.log_prob(x, estimator="hutchinson", solver_steps=2),
        )
        assert {output.device for output in outputs} == {x.device}


def test_growth_drift_and_plan_return_to_input_device(mock):
    settings = {"steps": 4, "components": 2, "covariates": (None, np.arange(60) % 3)}
    bridge = bm.fit(SOURCE, TARGET, "light_sb", device="cpu", unbalanced=True, **settings)
    x, y = SOURCE.to(DEVICE), TARGET.to(DEVICE)
    growth, drift = bridge.growth(x, covariates=1.5), bridge.drift(x, 0.5, covariates=1.5)
    plan = bridge.plan(x, y, covariates=1.5, draws=2)
    assert growth.device == drift.device == plan.device == DEVICE
    torch.testing.assert_close(growth.cpu(), bridge.growth(SOURCE, covariates=1.5))
