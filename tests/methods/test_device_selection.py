"""`device="auto"` on a machine that has a GPU."""

import pytest
import torch

from bridgematch.config import compose_fit_config
from bridgematch.data.layout import Layout
from bridgematch.methods.pipeline.device_selection import select_device


@pytest.mark.parametrize(
    ("method", "settings", "shape", "expected"),
    [
        ("light_sbb", {}, (2,), "cpu"),
        ("icfm", {}, (50,), "cpu"),
        ("icfm", {"device": "cuda"}, (2,), "cuda"),
        ("icfm", {"width": 1024}, (2,), "cuda"),
        ("icfm", {"cuda_graphs": True}, (2,), "cuda"),
        ("icfm", {}, (512,), "cuda"),
        ("asbm", {}, (1, 8, 8), "cuda"),
    ],
)
def test_only_small_fits_stay_on_cpu(monkeypatch, method, settings, shape, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    fit_config = select_device(compose_fit_config(method, settings), Layout(shape))
    assert fit_config.trainer_factory.device.type == expected
