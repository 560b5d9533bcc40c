"""The weight average, against its recurrence."""

import pytest
import torch
from torch import nn

from bridgematch.training.execution import Execution
from bridgematch.training.weight_average import MovingAverage


@pytest.mark.parametrize("is_compiled", [False, True])
def test_average_interpolates_weights_and_copies_counters(is_compiled, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    average, trained = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    nn.init.constant_(trained.weight, 5.0)
    trained.num_batches_tracked.fill_(7)
    moving_average = MovingAverage(average, trained, Execution(compile=is_compiled))
    for fraction in (0.25, 0.5):
        moving_average.update(fraction)
    assert average.weight.tolist() == [3.5, 3.5] and average.num_batches_tracked == 7
