"""The network that maps the encoded past of a time series to the distribution of its next step."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from bridgematch.maths.step_distribution import StepDistribution
from bridgematch.nn.sequence_encoder import SequenceEncoder

MAX_LOG_SCALE, MAX_LOG_STD = 7.0, 3.0  # Tied values would otherwise have an infinite likelihood.
MIN_DEGREES_OF_FREEDOM, INITIAL_EXCESS_DEGREES = 4.0, 25.0
MIN_EIGENVALUE = 1e-4  # of the correlation matrix, which duplicate channels make singular
BOUND_RESOLUTION = 0.25  # The bounds are rounded, so that they reveal no training value.


class StepNetwork(nn.Module):
    """An MLP that all tokens share, with one layer that mixes them.

    Sharing lets many short series, such as the assets of a portfolio, pool their evidence. Each
    feature is clamped to its training range, so the drift and the volatility are bounded, and a
    generated path cannot diverge.

    Args:
        channel_count: The number d of channels.
        factor_count: The number of principal components whose variance depends on the past.
        length: The training length.
        lags: The number of latest values among the features.
        width: The width of the hidden layers.
        components: The number K of mixture components.

    Attributes:
        arguments: The constructor's arguments, as a model file stores them.
    """

    feature_mean: Tensor
    feature_std: Tensor
    feature_bounds: Tensor
    initial_whitening: Tensor

    def __init__(
        self,
        channel_count: int,
        factor_count: int,
        length: int,
        lags: int,
        width: int,
        components: int,
    ) -> None:
        super().__init__()
        self.arguments = channel_count, factor_count, length, lags, width, components
        self.channel_count, self.components = channel_count, components
        self.encoder = SequenceEncoder(channel_count, factor_count, length, lags)
        token_count, feature_count = self.encoder.token_count, self.encoder.feature_count
        self.register_buffer("feature_mean", torch.zeros(feature_count))
        self.register_buffer("feature_std", torch.ones(feature_count))
        self.register_buffer("feature_bounds", torch.zeros(2, token_count, feature_count))
        self.register_buffer("initial_whitening", torch.eye(channel_count))

        self.input_layer = nn.Linear(feature_count, width)
        self.embeddings = nn.Parameter(torch.zeros(token_count, width))
        self.token_mixing = nn.Parameter(torch.zeros(token_count, token_count))
        self.hidden_layer = nn.Linear(2 * width, width)
        self.output_layer = nn.Linear(width, 2 + 2 * components, bias=False)
        self.weight_layer = nn.Linear(width, components)
        self.linear_layer = nn.Linear(feature_count, 2, bias=False)
        self.autoregression = nn.Parameter(torch.zeros(channel_count, lags))
        self.output_bias = nn.Parameter(torch.zeros(token_count, 2))
        self.component_bias = nn.Parameter(torch.zeros(2 * components))
        self.whitening_change = nn.Parameter(torch.zeros(channel_count, channel_count))
        self.log_excess_degrees = nn.Parameter(torch.zeros(channel_count))
        for layer in (self.output_layer, self.weight_layer, self.linear_layer):
            nn.init.zeros_(layer.weight)
        with torch.no_grad():  # Components must differ at the start, or they never would.
            means, log_stds = self.component_bias.chunk(2)
            means.normal_(0, 0.1)
            log_stds.copy_(torch.linspace(-0.5, 0.7, components))
            self.weight_layer.bias.copy_(-3 * torch.linspace(0, 1, components).square())

    def fit_correlation(self, residuals: Tensor) -> None:
        """Initialise the whitening and the encoder's factors from `residuals`, (n, d)."""
        covariance = torch.atleast_2d(residuals.double().T.cov())
        eigenvalues, axes = torch.linalg.eigh(
            covariance / covariance.diag().outer(covariance.diag()).sqrt()
        )
        self.initial_whitening.copy_(axes * eigenvalues.clamp_min(MIN_EIGENVALUE).rsqrt() @ axes.T)
        self.encoder.factors.copy_(axes.flip(1)[:, : self.encoder.factors.shape[1]])

    def fit_normalisation(self, features: Tensor) -> None:
        """Record the moments and the range of the training `features`, (n, tokens, features)."""
        std, mean = torch.std_mean(features[:: 1 + len(features) // 2**14].flatten(0, 1), 0)
        self.feature_mean.copy_(mean)
        self.feature_std.copy_(std.where(std > 1e-6, 1))
        bounds = (torch.stack([features.amin(0), features.amax(0)]) - mean) / self.feature_std
        low, high = bounds / BOUND_RESOLUTION
        self.feature_bounds.copy_(torch.stack([low.floor(), high.ceil()]) * BOUND_RESOLUTION)

    def compute_hidden(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalised `features` (n, tokens, features), and the last hidden layer."""
        x = ((features - self.feature_mean) / self.feature_std).clamp(*self.feature_bounds)
        hidden = silu(self.input_layer(x) + self.embeddings)
        context = (1 + 4 * self.token_mixing) / len(self.token_mixing) @ hidden
        return x, hidden + silu(self.hidden_layer(torch.cat([hidden, context], 2)))

    def forward(self, features: Tensor) -> StepDistribution:
        """Return the distribution of the steps that follow `features`, (n, tokens, features)."""
        x, hidden = self.compute_hidden(features)
        d = self.channel_count
        outputs = self.output_layer(hidden) / hidden.shape[2] ** 0.5
        affine = outputs[..., :2] + self.linear_layer(x) / x.shape[2] ** 0.5 + self.output_bias
        log_scales = _clamp_smoothly(affine[..., 1], MAX_LOG_SCALE)
        means, log_stds = (outputs[:, :d, 2:] + self.component_bias).chunk(2, 2)
        change = self.initial_whitening @ self.whitening_change / d
        return StepDistribution(
            affine[:, :d, 0] + (x[:, :d, : self.encoder.lags] * self.autoregression).sum(2),
            log_scales[:, :d],
            self.initial_whitening + change,
            self.encoder.factors,
            log_scales[:, d:],
            self.weight_layer(hidden.mean(1) / hidden.shape[2] ** 0.5).log_softmax(1),
            means,
            _clamp_smoothly(log_stds, MAX_LOG_STD),
            MIN_DEGREES_OF_FREEDOM + INITIAL_EXCESS_DEGREES * (2 * self.log_excess_degrees).exp(),
        )


def _clamp_smoothly(x: Tensor, bound: float) -> Tensor:
    return bound * (x / bound).tanh()
