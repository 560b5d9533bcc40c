"""Networks that return the exact regression function between two independent Gaussians."""

import torch
from torch import nn


class GaussianPredictor(nn.Module):
    """E[`prediction` | x_t] on a deterministic `path` from N(0, I) to N(0, `covariance`)."""

    def __init__(self, path, covariance, prediction="velocity"):
        super().__init__()
        self.path, self.prediction = path, prediction
        variances, self.axes = torch.linalg.eigh(torch.as_tensor(covariance).double())
        self.variances = nn.Parameter(variances, requires_grad=False)

    def forward(self, x, t):
        time = t.double().clamp(1e-9, 1 - 1e-9)[:, None]
        alpha, beta, alpha_derivative, beta_derivative = self.path.compute_coefficients(time)
        whitened = x.double() @ self.axes / (alpha**2 + beta**2 * self.variances)
        noise, endpoint = alpha * whitened, beta * self.variances * whitened
        velocity = alpha_derivative * noise + beta_derivative * endpoint
        quantities = {"noise": noise, "endpoint": endpoint, "velocity": velocity}
        return (quantities[self.prediction] @ self.axes.T).to(x.dtype)
