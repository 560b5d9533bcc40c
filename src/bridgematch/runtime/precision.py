"""Matrix products in the full precision of their type, whatever the caller has enabled."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast on `device`, and TF32: three digits are too few for residuals and logits."""
    matmul = torch.backends.cuda.matmul
    uses_tf32 = matmul.fp32_precision == "tf32"
    try:
        if uses_tf32:
            matmul.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if uses_tf32:
            matmul.fp32_precision = "tf32"
