"""A bridge that is sampled in a few calls of a generator G, which draws the endpoint.

At each time t_k = k / calls,

    y = x_k + G(x_k, t_k, z),    z ~ N(0, I),

and x_k+1 is drawn from the Brownian bridge of variance ε per unit time from x_k to y.
"""

from collections.abc import Iterable, Sequence

from torch import Generator, Tensor, nn

from bridgematch.maths.paths import step_brownian_bridge
from bridgematch.maths.solvers import integrate
from bridgematch.runtime.randomness import sample_normal_like


class EndpointSampler(nn.Module):
    """Holds the forward generator and, if there is one, the backward generator.

    Args:
        networks: modules that are called as `network(x, t, z)`, with t (n,), and z like x.
        calls: network evaluations per sample.
        eps: the Brownian bridge's variance per unit time.
    """

    def __init__(self, networks: Iterable[nn.Module], calls: int, eps: float) -> None:
        super().__init__()
        self.networks, self.calls, self.eps = nn.ModuleList(networks), calls, eps

    def predict_endpoint(self, x: Tensor, t: Tensor, noise: Tensor, reverse: bool) -> Tensor:
        """Return an endpoint for each state x (n, ...) at its time t (n,)."""
        return x + self.networks[reverse](x, t, noise).to(x.dtype)

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        reverse: bool = False,
        generator: Generator | None = None,
    ) -> Tensor:
        """Return the states (len(times), n, ...) at `times`, which are in integration order."""
        call_times = [k / self.calls for k in range(self.calls + 1)]
        grid = sorted({*call_times, *times}, reverse=reverse)
        endpoint = x

        def step(state: Tensor, t: float, dt: float, _: Tensor) -> Tensor:
            nonlocal endpoint  # Output times between two calls share one endpoint.
            if t in call_times:
                noise, batch_t = sample_normal_like(state, generator), state.new_full((len(x),), t)
                endpoint = self.predict_endpoint(state, batch_t, noise, reverse)
            remaining_time = t if reverse else 1 - t
            return step_brownian_bridge(
                state, endpoint, abs(dt), remaining_time, self.eps, generator
            )

        return integrate(step, x, grid[: grid.index(times[-1]) + 1], times)
