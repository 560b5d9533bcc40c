"""The fitted model of `meanflow`."""

from collections.abc import Callable
from dataclasses import replace

from torch import Generator, Tensor

from bridgematch.bridges.neural import NeuralModel
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.maths.mean_flow import INSTANTANEOUS_SOLVER, MeanFlowFields


class MeanFlowModel(NeuralModel):
    """A `NeuralModel` that samples with the mean velocity, by default in one network call."""

    kind, fields_class = "mean_flow", MeanFlowFields

    @property
    def capabilities(self) -> tuple[str, ...]:  # type: ignore[override]
        """The supported features. The network's first extra input is the interval, not a class."""
        is_conditional = len(getattr(self.network.networks[0], "condition_shapes", ())) > 1
        return tuple(name for name in super().capabilities if is_conditional or name != "guidance")

    def log_prob(
        self,
        x: Tensor,
        source_log_prob: Callable[[Tensor], Tensor],
        options: SamplingOptions,
        generator: Generator | None = None,
    ) -> Tensor:
        """See `Model.log_prob`. This is the density of the instantaneous velocity's flow."""
        options = replace(options, solver=options.solver or INSTANTANEOUS_SOLVER)
        return super().log_prob(x, source_log_prob, options, generator)
