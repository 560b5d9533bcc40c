"""Choosing a device, and the chunk size that suits it."""

import torch

from bridgematch.errors import InputError

# A chunk of this many elements stays in a CPU's cache, or saturates a GPU.
CPU_CHUNK_ELEMENT_COUNT, CUDA_CHUNK_ELEMENT_COUNT = 2**18, 2**23


def resolve_device(device: str | torch.device = "auto") -> torch.device:
    """Validate a device name. Apple's MPS is not supported, because it lacks float64.

    Args:
        device: "cpu", "cuda", "cuda:N", or "auto" for CUDA if it is available.

    Returns:
        The device, with an index if it is a CUDA device.
    """
    name = str(device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = name.partition(":")
    if device_type not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if device_type == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={name}, but torch sees {torch.cuda.device_count()} CUDA devices. "
            "Use device=auto, or an available index."
        )
    # Querying the current device would initialise CUDA, after which no process could be forked.
    current_index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", int(index or current_index))


def compute_chunk_size(elements_per_sample: int, device: torch.device) -> int:
    """Compute how many samples to process at once.

    Args:
        elements_per_sample: The tensor elements that processing one sample holds in memory.
        device: The device that processes the chunks.

    Returns:
        The number of samples in a chunk, at least 1.
    """
    element_count = CUDA_CHUNK_ELEMENT_COUNT if device.type == "cuda" else CPU_CHUNK_ELEMENT_COUNT
    return max(1, element_count // elements_per_sample)
