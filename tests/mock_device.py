"""A second device with CUDA's rules, for machines without a GPU.

Its tensors are CPU tensors whose storage is marked, and they report `DEVICE`. As on a GPU, they do
not mix with host tensors, need their own generator, and do not convert to NumPy. Every operation
that would synchronise the host with a GPU is counted.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
HOST_READS = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"),
    *("nonzero", "unique", "masked_select", "bincount"),  # These read the size of their result.
    *("linalg_cholesky", "linalg_inv", "linalg_solve", "linalg_eigh", "linalg_svd"),  # a status
}
CROSS_DEVICE_FUNCTIONS = {"copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
HOST_DATA_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor"}


class Generator(torch.Generator):
    """A generator that records whether it belongs to the mock device."""

    def __init__(self, device="cpu"):
        self.is_on_device = torch.device(device) == DEVICE


def is_on_device(x):
    return isinstance(x, Tensor) and getattr(x.untyped_storage(), "is_on_device", False)


def mark_on_device(result):
    for x in tree_leaves(result):
        if isinstance(x, Tensor):
            x.untyped_storage().is_on_device = True
    return result


class MockDevice(TorchFunctionMode):
    """While this mode is active, `DEVICE` behaves like a GPU."""

    synchronisation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name in ("__get__", "__set__"):
            return self._access_attribute(function, *args)
        if name in ("to", "cpu"):
            return self._transfer_tensor(function, *args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name == "__setitem__" and not any(isinstance(i, Tensor) for i in tree_leaves(args[1])):
            name = "copy_"
        uses_device = any(map(is_on_device, tensors))
        is_result_on_device = kwargs["device"] == DEVICE if kwargs.get("device") else uses_device
        if uses_device and name in ("numpy", "__array__"):
            raise TypeError("Cannot convert a tensor on the device to NumPy.")
        if uses_device and any(x.ndim and not is_on_device(x) for x in tensors):
            is_indexing = name == "__getitem__" or (
                name == "__setitem__" and is_on_device(args[-1])
            )
            if name not in CROSS_DEVICE_FUNCTIONS and not (is_indexing and is_on_device(args[0])):
                raise RuntimeError(f"{name}: expected all tensors to be on the same device.")
            self.synchronisation_count += 1
        generator = kwargs.get("generator")
        if getattr(generator, "is_on_device", is_result_on_device) != is_result_on_device:
            raise RuntimeError(f"{name}: the generator is on another device.")
        is_masking = name == "__getitem__" and any(x.dtype == torch.bool for x in tensors[1:])
        is_upload = name in HOST_DATA_CONSTRUCTORS and not is_on_device(args[-1])
        is_read = uses_device and (name in HOST_READS or is_masking)
        self.synchronisation_count += is_read or (is_upload and is_result_on_device)
        try:
            result = function(*args, **kwargs)
        except IndexError as error:
            if uses_device and len(tensors) > 1:
                raise SystemError("A device-side assert, which ends the CUDA context.") from error
            raise
        return mark_on_device(result) if is_result_on_device and name != "copy_" else result

    def _access_attribute(self, function, x, *value):
        name, result = getattr(function.__self__, "__name__", ""), function(x, *value)
        if not is_on_device(x):
            return result
        return {"device": DEVICE, "is_cpu": False}.get(name, mark_on_device(result))

    def _transfer_tensor(self, function, x, *args, **kwargs):
        targets = [a for a in (*args, kwargs.get("device")) if isinstance(a, Tensor | torch.device)]
        is_result_on_device = is_on_device(x) and function.__name__ == "to" and "cpu" not in args
        if targets:
            is_result_on_device = is_on_device(targets[0]) or (
                isinstance(targets[0], torch.device) and str(targets[0]) == str(DEVICE)
            )
        host_args = [torch.device("cpu") if isinstance(a, torch.device) else a for a in args]
        host_kwargs = kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        result = function(x, *host_args, **host_kwargs)
        if is_result_on_device != is_on_device(x):
            self.synchronisation_count += 1
            result = result.clone()
        return mark_on_device(result) if is_result_on_device else result
