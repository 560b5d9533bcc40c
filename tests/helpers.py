import numpy as np
import torch

from bridgematch.maths.distances import compute_energy_distance, compute_mean_distance

IMAGE_METHODS = {"patch_map", "asbm"}  # They take no vectors.
QUICK = ["data.rows=1000", "data.test_rows=300", "method.steps=60"]


def sample_gaussians(std0, std1, n=20_000, dim=1, seed=0):
    """Samples whose first two moments are exact, so that closed forms apply to them."""
    rng = np.random.default_rng(seed)

    def sample_whitened():
        x = rng.standard_normal((n, dim))
        x -= x.mean(0)
        return x @ np.linalg.inv(np.linalg.cholesky(x.T @ x / n)).T

    return std0 * sample_whitened(), std1 * sample_whitened()


def compute_paired_covariance(x, y):
    """Between paired rows, averaged over columns."""
    return float(((x - x.mean(0)) * (y - y.mean(0))).mean())


def compute_schrodinger_covariance(std0, std1, eps):
    return (np.sqrt(4 * std0**2 * std1**2 + eps**2) - eps) / 2


def compute_relative_energy_distance(x, y, rows=4000):
    """Return the energy distance over y's mean distance. A shift of 0.1 std gives about 0.005."""
    x, y = (torch.as_tensor(np.asarray(z)[:rows]).flatten(1) for z in (x, y))
    return compute_energy_distance(x, y) / compute_mean_distance(y)


def simulate_sde(bridge, x, steps, eps, beta):
    """Euler-Maruyama with the public drift and volatility. Returns the endpoints and the cost."""
    rng, cost, dt = np.random.default_rng(7), 0.0, 1 / steps
    for i in range(steps):
        t = (i + 0.5) * dt
        alpha, sigma = bridge.drift(x, t), bridge.volatility(x, t)
        excess = sigma - np.sqrt(eps) * np.eye(x.shape[1])
        cost += dt * ((alpha**2).sum(1) + beta * (excess**2).sum((1, 2))).mean() / 2
        x = x + alpha * dt + np.einsum("nij,nj->ni", sigma, rng.normal(0, dt**0.5, x.shape))
    return x, cost


class Affine(torch.nn.Module):
    """A user's network: x times a gain that depends on t, which is exact between Gaussians."""

    def __init__(self, width=16):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.features, self.gain = torch.nn.Linear(1, width), torch.nn.Linear(width, 1)

    def forward(self, x, t):
        return x * self.gain(self.features(4 * t[:, None] - 2).tanh())
