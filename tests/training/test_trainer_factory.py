"""`TrainerFactory` accepts precision plugins, fuses steps in bf16, and selects each rank's GPU."""

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins import MixedPrecision

import bridgematch as bm
from bridgematch.training.matching import MatchingModule
from bridgematch.training.trainer_factory import TrainerFactory

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
SOURCE, TARGET = bm.sample_toy("normal", 200), bm.sample_toy("moons", 200)
SETTINGS = {"steps": 4, "width": 8, "batch_size": 16, "check": False, "device": "cpu"}


@pytest.fixture
def modules(monkeypatch):
    recorded, on_fit_start = [], MatchingModule.on_fit_start

    def record_module(module):
        recorded.append(module)
        on_fit_start(module)

    monkeypatch.setattr(MatchingModule, "on_fit_start", record_module)
    return recorded


@pytest.mark.parametrize("as_list", [False, True])
def test_precision_plugin_is_used(modules, as_list):
    plugin = MixedPrecision("bf16-mixed", "cpu")
    trainer = {"plugins": [plugin] if as_list else plugin}
    bm.fit(SOURCE, TARGET, "icfm", trainer=trainer, **SETTINGS)
    assert modules[0].trainer.precision_plugin is plugin
    assert modules[0].global_step == 4


def test_bf16_steps_are_fused_by_default(modules):
    bm.fit(SOURCE, TARGET, "icfm", precision="bf16", **SETTINGS)
    assert modules[0].optimisation.steps_per_execution > 1


def test_each_rank_selects_its_own_gpu(monkeypatch):
    monkeypatch.setattr(CUDAAccelerator, "is_available", lambda *_: True)
    monkeypatch.setattr(CUDAAccelerator, "parse_devices", staticmethod(list))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr("lightning.pytorch.utilities.rank_zero_only.rank", 0)  # to be restored
    factory = TrainerFactory(torch.device("cuda", 0), trainer_arguments={"devices": [2, 3]})
    auxiliary_factory = factory.create_auxiliary_factory("codec")
    assert factory.device == auxiliary_factory.device == torch.device("cuda", 3)
