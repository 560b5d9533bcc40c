"""`use_full_precision` disables reduced precision only within its block."""

import pytest
import torch

from bridgematch.runtime.precision import use_full_precision
from bridgematch.runtime.randomness import create_generator


@pytest.fixture(params=["high", "highest"])
def matmul_precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield request.param
    torch.set_float32_matmul_precision("highest")


def test_products_ignore_autocast_and_tf32(matmul_precision, device):
    x = torch.randn(256, 256, generator=create_generator(0)).to(device)
    with torch.autocast(device), use_full_precision(x.device):
        assert torch.backends.cuda.matmul.fp32_precision != "tf32"
        assert ((x @ x) - x.double() @ x.double()).abs().max() < 2e-4  # TF32 gives 2e-2.


def test_setting_of_the_caller_is_restored(matmul_precision, device):
    with use_full_precision(torch.device(device)):
        pass
    assert torch.get_float32_matmul_precision() == matmul_precision
    assert torch.backends.cuda.matmul.allow_tf32 == (matmul_precision == "high")
