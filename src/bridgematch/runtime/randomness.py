"""Random draws from explicit generators, which leave the caller's global generator unchanged."""

import hashlib
import secrets
from collections.abc import Iterator, Sized
from contextlib import contextmanager

import torch
from torch import Generator, Tensor

CPU = torch.device("cpu")


def derive_seed(*key: object) -> int:
    """Return a 56-bit seed that depends only on `key`, such as (seed, purpose, rank, step)."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def create_generator(
    seed: int | None, *purpose: object, device: torch.device | str = "cpu"
) -> Generator:
    """Create a generator whose stream is independent of those for other purposes.

    Args:
        seed: the root seed. With None, every call gives a different stream.
        *purpose: values that identify the stream.
        device: the generator's device.

    Returns:
        The seeded generator.
    """
    root_seed = secrets.randbits(56) if seed is None else int(seed)
    return Generator(device).manual_seed(derive_seed(root_seed, *purpose))


def reseed_global_generator(*key: object, device: torch.device) -> Generator:
    """Seed from `key` and return the global generator of `device`, which dropout draws from."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index].manual_seed(derive_seed(*key))
    return torch.default_generator.manual_seed(derive_seed(*key))


@contextmanager
def fork_global_rng(*key: object, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators of the CPU and `device` from `key`, and restore them on exit."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        for seeded_device in {CPU, device}:
            reseed_global_generator(*key, device=seeded_device)
        yield


def sample_normal_like(x: Tensor, generator: Generator | None) -> Tensor:
    """Return contiguous standard normal noise with the shape, type and device of `x`."""
    return x.new_empty(x.shape).normal_(generator=generator)


def sample_indices(x: Tensor, count: int, generator: Generator | None) -> Tensor:
    """Return `count` indices into the first axis of `x`, drawn with replacement."""
    return torch.randint(len(x), (count,), generator=generator, device=x.device)


def sample_balanced_indices(x: Sized, count: int, generator: Generator | None) -> Tensor:
    """Draw indices in random order, repeating none until all have been drawn.

    Args:
        x: the samples to index. The indices are on its device if it is a tensor.
        count: the number of indices, which may exceed `len(x)`.
        generator: the source of the permutations.

    Returns:
        The indices, (count,).
    """
    device = x.device if isinstance(x, Tensor) else "cpu"
    pass_count = max(1, -(-count // len(x)))
    if pass_count > 1 and isinstance(x, Tensor) and not x.is_cpu:
        # One batched sort, where each `randperm` would launch several kernels.
        shape = pass_count, len(x)
        keys = torch.rand(shape, generator=generator, dtype=torch.float64, device=device)
        return keys.argsort(dim=1, stable=True).flatten()[:count]
    passes = [torch.randperm(len(x), generator=generator, device=device) for _ in range(pass_count)]
    return torch.cat(passes)[:count]


def subsample(x: Tensor, max_count: int, generator: Generator | None) -> Tensor:
    """Return at most `max_count` samples of `x`, in random order and without replacement."""
    return x[sample_balanced_indices(x, min(max_count, len(x)), generator)]
