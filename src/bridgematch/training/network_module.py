"""The base class of modules that train networks and sample with an average of their weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from bridgematch.data.samplers import Pairing, PairSampler
from bridgematch.maths.pairs import Pairs
from bridgematch.training.execution import EAGER, CudaGraph, Execution
from bridgematch.training.matching import LossValue, MatchingModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.optimisers import StaticAdamW, StaticOptimiser
from bridgematch.training.weight_average import MovingAverage
from bridgematch.transforms.augmentation import flip_randomly

GRAPH_DEVICE_TYPE = "cuda"


class NetworkModule(MatchingModule):
    """A module that averages its weights, and whose step can be compiled or run as CUDA graphs.

    A subclass implements `compute_loss`, `get_averaged_networks` and `compute_average_fraction`.
    The positional arguments are those of `MatchingModule`.

    Args:
        execution: whether the step is compiled, and whether it is replayed as CUDA graphs.
        flip: whether each training pair is mirrored horizontally with probability 1/2.
    """

    def __init__(
        self,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        seed: int = 0,
        pairing: Pairing | None = None,
        validation: Pairs | None = None,
        *,
        execution: Execution = EAGER,
        flip: bool = False,
    ) -> None:
        super().__init__(data, optimisation, seed, pairing, validation)
        self.execution, self.flip = execution, flip
        self._averages: dict[bool, MovingAverage] = {}
        self._compiled_loss: Callable[..., LossValue] | None = None
        self._graph: CudaGraph | None = None
        self._static_batch: Any = None  # the tensors that `_graph` reads

    def get_averaged_networks(self, reverse: bool) -> tuple[nn.Module, nn.Module]:
        """Return the moving average and the trained network of the direction `reverse`."""
        raise NotImplementedError

    def compute_average_fraction(self, step: int) -> float:
        """Return the fraction by which the average moves toward the weights after `step`."""
        raise NotImplementedError

    def loss(self, batch: Any, reverse: bool, generator: Generator) -> LossValue:
        if self.flip:
            batch = _flip_images(batch, generator)
        compute_loss = self._compiled_loss or self.compute_loss
        return compute_loss(*self.draw_loss_inputs(batch, reverse, generator))

    def get_default_optimiser(self) -> Callable[..., Optimizer]:
        is_static = self._select_execution().is_static
        return StaticAdamW if is_static else super().get_default_optimiser()

    def train_on(self, pairs: dict[bool, Pairs]) -> None:
        super().train_on(pairs)
        if self._compiled_loss:  # A recorded graph refers to the previous phase's networks.
            self._reset_step()

    def on_train_start(self) -> None:
        super().on_train_start()
        self._compiled_loss = self.execution.compile_function(self.compute_loss)
        self._reset_step()

    def teardown(self, stage: str) -> None:
        """Release the memory of the graphs, and leave the module picklable."""
        self._compiled_loss, self._graph, self._static_batch = None, None, None
        self._averages = {}
        self.zero_grad()

    def compute_gradients(self, batch: Any, generator: Generator) -> dict[str, Tensor]:
        if self._graph is None:
            return super().compute_gradients(batch, generator)
        if self._static_batch is None:
            self._static_batch = tree_map_only(Tensor, Tensor.clone, batch)
        torch._foreach_copy_(tree_leaves(self._static_batch), tree_leaves(batch))
        compute_gradients, parameters = super().compute_gradients, self._trained_parameters

        def run_backward() -> tuple[dict[str, Tensor], list[Tensor | None]]:
            # A graph draws from the device's global generator, which the caller has just reseeded.
            losses = compute_gradients(self._static_batch, generator)
            return losses, [parameter.grad for parameter in parameters]

        losses, gradients = self._graph.run(run_backward)
        # Validation sets the gradients to None, which a replay would not undo.
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return {name: loss.clone() for name, loss in losses.items()}

    def after_step(self, step: int) -> None:
        for reverse in self.directions:  # The average of an idle network does not change.
            self._averages[reverse].update(self.compute_average_fraction(step))

    def _select_execution(self) -> Execution:
        """Return `execution`, without CUDA graphs if this fit cannot be recorded."""
        can_record = (
            self.device.type == GRAPH_DEVICE_TYPE
            and not self.automatic_optimization
            and self.trainer.world_size == 1
            and self.trainer.precision != "16-mixed"
            and not self.optimisation.optimiser
        )
        return Execution(self.execution.compile, self.execution.cuda_graphs and can_record)

    def _reset_step(self) -> None:
        """Discard the recorded graphs, and prepare the step for the current directions."""
        execution, optimiser = self._select_execution(), self.trainer.optimizers[0]
        self._graph, self._static_batch = CudaGraph() if execution.cuda_graphs else None, None
        self._trained_parameters = [p for group in optimiser.param_groups for p in group["params"]]
        self._averages = {
            reverse: MovingAverage(*self.get_averaged_networks(reverse), execution)
            for reverse in self.directions
        }
        if isinstance(optimiser, StaticOptimiser):
            optimiser.set_execution(execution)


def _flip_images(batch: Any, generator: Generator) -> Any:
    """Mirror a random half of the samples, in every image tensor of `batch` alike."""
    tensors, structure = tree_flatten(batch)
    flipped = iter(flip_randomly([x for x in tensors if x.ndim == 4], generator))
    return tree_unflatten([next(flipped) if x.ndim == 4 else x for x in tensors], structure)
