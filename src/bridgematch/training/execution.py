"""How the device work of a training step is launched: eagerly, compiled, or as CUDA graphs.

A step has three parts: the loss with its backward pass, the optimiser's update, and the weight
average. Each has static shapes and reads nothing back from the device. Values that change between
steps, such as the learning rate, are copied into a tensor on the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

type Scalar = float | Tensor

WARMUP_CALLS = 2  # Compilation and cuDNN's algorithm search must finish before a capture.


@dataclass(frozen=True)
class Execution:
    """The launch options of a training step.

    Args:
        compile: pass each part of the step through `torch.compile`.
        cuda_graphs: record each part once as a CUDA graph, and replay it.
    """

    compile: bool = False
    cuda_graphs: bool = False

    @property
    def is_static(self) -> bool:
        """Whether a Python number inside the step would be frozen at its first value."""
        return self.compile or self.cuda_graphs

    def compile_function[F: Callable[..., Any]](self, function: F) -> F:
        """Return `function`, compiled for static shapes if `compile` is set."""
        return torch.compile(function, dynamic=False) if self.compile else function  # type: ignore[return-value]


EAGER = Execution()


class CudaGraph:
    """Runs one function repeatedly: eagerly for `WARMUP_CALLS`, then by replaying a recording."""

    def __init__(self) -> None:
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._call_count = 0
        self._result: Any = None

    def run[T](self, function: Callable[[], T]) -> T:
        """Return the result of `function`, which must use the same tensors at every call."""
        self._call_count += 1
        if self._call_count <= WARMUP_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = function()
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._call_count == WARMUP_CALLS + 1:
            # Thread-local, since a prefetch thread may allocate pinned memory during the capture.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._result = function()
        self._graph.replay()
        return self._result


class StaticUpdate:
    """An in-place update `function(tensors, scalars)`, launched as an `Execution` specifies."""

    def __init__(self, function: Callable[[Any, Sequence[Scalar]], None], execution: Execution):
        self._function, self._is_static = execution.compile_function(function), execution.is_static
        self._graph = CudaGraph() if execution.cuda_graphs else None
        self._scalars: Tensor | None = None

    @torch.no_grad()
    def __call__(self, tensors: Any, scalars: Sequence[float], device: torch.device) -> None:
        """Apply the update.

        Args:
            tensors: what the function updates. CUDA graphs need the same objects at every call.
            scalars: the values that change between calls, such as the learning rate.
            device: the device of `tensors`.
        """
        if not self._is_static:
            self._function(tensors, scalars)
            return
        values = torch.tensor(scalars, dtype=torch.float32, device="cpu")
        if self._scalars is None:
            self._scalars = torch.empty_like(values, device=device)
        buffer = self._scalars.copy_(values, non_blocking=True)
        if self._graph:
            self._graph.run(lambda: self._function(tensors, buffer.unbind()))
        else:
            self._function(tensors, buffer.unbind())
