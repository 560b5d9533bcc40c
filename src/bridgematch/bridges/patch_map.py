"""The fitted model of `patch_map`. Its trajectories are straight: x_t = (1 − t) x + t T(x)."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

from bridgematch.bridges.model import NetworkModel, State
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.errors import UnsupportedError
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.nn.patch_map import PatchMap

NO_DRIFT = "method='patch_map' learns no drift or volatility. Use method='otcfm'."


class PatchModel(NetworkModel[PatchMap]):
    """Applies a `PatchMap` T, which is deterministic and runs forward only."""

    kind, capabilities, elements_per_sample = "patch", ("solver",), 0

    @property
    def has_zoom(self) -> bool:
        """Whether the map rescales icons, in which case it cannot be applied in tiles."""
        return self.network.config["zoom"] not in (None, 1)

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        generator: Generator | None,
    ) -> Tensor:
        if options.reverse:
            raise UnsupportedError(
                "method='patch_map' does not support reverse=True. Fit again with source and "
                "target swapped, or use method='otcfm' with preset='patches'."
            )
        steps = options.solver_steps or 1
        create_time_grid(steps)  # validates `steps`
        if options.sampler not in (None, "ode") or options.solver not in (None, "euler"):
            raise UnsupportedError(
                f"method='patch_map' supports only sampler='ode' and solver='euler', not "
                f"sampler={options.sampler!r} and solver={options.solver!r}. Use method='sf2m'."
            )
        if steps > 1 and not self.network.config["paired"]:
            raise UnsupportedError(
                f"solver_steps={steps} needs a paired fit: an unpaired patch_map takes one step. "
                "Remove solver_steps."
            )
        endpoint = self.network(x, steps)
        return torch.stack([x.lerp(endpoint, t) for t in times])

    def has_exact_mean(self, options: SamplingOptions) -> bool:
        return True

    def drift(self, t: float, x: Tensor, reverse: bool) -> Tensor:
        raise UnsupportedError(NO_DRIFT)

    def volatility(self, t: float, x: Tensor) -> Tensor:
        raise UnsupportedError(NO_DRIFT)

    def get_state(self) -> State:
        return dict(self.network.config), self.network.state_dict()

    @classmethod
    def from_state(
        cls, state: State, shape: tuple[int, ...], network: nn.Module | None
    ) -> "PatchModel":
        config, tensors = state
        if not 0 < config["depth"] <= len(tensors):
            raise ValueError("its network's depth does not match its weights")
        with torch.device("meta"):  # A corrupt size in the header must not allocate memory.
            patch_map = PatchMap(shape[0], **config)
        patch_map.load_state_dict(tensors, assign=True)
        return cls(patch_map)
