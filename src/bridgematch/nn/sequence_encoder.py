"""A causal encoder of time series: a bank of exponential moving averages, and the latest values.

For each decay λ = 1 − 1/τ, with τ = 2, 4, 8, ..., and each f in (u, |u|, u², min(u, 0)²),

    S_t = λ S_(t−1) + f(u_t),     average_t = S_t / (1 + λ + ... + λ^t).

Sums of such averages include the GARCH, HAR and path-dependent volatility models. Each token u is a
channel, or a principal component of the volatility-scaled channels, whose averages track their
correlation. The state has a fixed size, so a step costs the same at any length. No weight is
trained, so the features of a data set are computed once.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

BLOCK_LENGTH = 64  # The steps of one block are filtered by one matrix product.
PRIOR_MOMENTS = (0.0, math.sqrt(2 / math.pi), 1.0, 0.5)  # of N(0, 1); they count as one step
MIN_VARIANCE = 1e-6


class EncoderState(NamedTuple):
    """All that the encoder retains of n series.

    Attributes:
        sums: The sums S of each token, (n, tokens, 4, timescales).
        recent: The latest values of each token, (n, tokens, lags).
        step_count: The number of steps encoded so far.
    """

    sums: Tensor
    recent: Tensor
    step_count: int

    def expand(self, count: int) -> "EncoderState":
        """Return the state of `count` series. A state of one series is repeated."""
        sums, recent = (x.expand(count, *x.shape[1:]) for x in (self.sums, self.recent))
        return EncoderState(sums, recent, self.step_count)


class SequenceEncoder(nn.Module):
    """Summarises the past of each token in a feature vector.

    Args:
        channel_count: The number d of channels.
        factor_count: The number of principal components, which are the last tokens.
        length: The training length. It bounds the timescales and the position feature.
        lags: The number of latest values among the features, which come first.

    Attributes:
        factors: The principal axes of the channels' correlation matrix, (d, factor_count).
    """

    factors: Tensor
    decays: Tensor

    def __init__(self, channel_count: int, factor_count: int, length: int, lags: int) -> None:
        super().__init__()
        self.length, self.lags = length, lags
        exponents = torch.arange(1, max(length.bit_length(), 2))
        self.register_buffer("decays", 1 - 0.5**exponents, persistent=False)
        self.register_buffer("factors", torch.eye(channel_count, factor_count))
        self.token_count = channel_count + factor_count
        self.feature_count = lags + len(PRIOR_MOMENTS) * len(exponents) + 4

    def forward(
        self, residuals: Tensor, levels: Tensor, state: EncoderState | None = None
    ) -> tuple[Tensor, EncoderState]:
        """Encode further steps. The features at index t depend only on the inputs up to t.

        Args:
            residuals: The standardised residuals, (n, length, d).
            levels: The standardised levels, (n, length, d).
            state: The state after the earlier steps, or None at the start of the series.

        Returns:
            The features (n, length, tokens, features), and the state after the last step.
        """
        state, blocks = state or self._create_state(len(residuals)), []
        for block in zip(*(x.split(BLOCK_LENGTH, 1) for x in (residuals, levels)), strict=True):
            features, state = self._encode_block(block[0].mT, block[1].mT, state)
            blocks.append(features.transpose(1, 2))
        return torch.cat(blocks, 1), state

    def _create_state(self, count: int) -> EncoderState:
        sums = self.decays.new_tensor(PRIOR_MOMENTS)[:, None] / self.decays
        recent = sums.new_zeros(1, self.token_count, self.lags)
        return EncoderState(sums.expand(1, self.token_count, -1, -1), recent, 0).expand(count)

    def _encode_block(
        self, residuals: Tensor, levels: Tensor, state: EncoderState
    ) -> tuple[Tensor, EncoderState]:
        """Map inputs (n, d, length) to features (n, tokens, length, features)."""
        channel_count, length = residuals.shape[1:]
        counts = state.step_count + 1 + torch.arange(length, device=residuals.device)[:, None]
        weights = (1 - self.decays**counts) / (1 - self.decays)
        sums = self._accumulate(residuals, state.sums[:, :channel_count])
        scaled = residuals * ((sums[:, :, 2] / weights).mean(-1) + MIN_VARIANCE).rsqrt()
        components = (scaled.mT @ self.factors).mT
        sums = torch.cat([sums, self._accumulate(components, state.sums[:, channel_count:])], 1)
        values = torch.cat([state.recent, torch.cat([residuals, components], 1)], 2)

        mean, magnitude, variance, downside = (sums / weights).unbind(2)
        variance = variance + MIN_VARIANCE
        positions = counts.clamp_max(self.length) / self.length
        clock = torch.cat([positions, positions.log(), counts == 1], 1)
        features = [
            values.unfold(2, self.lags, 1)[:, :, 1:],
            mean * (weights / variance).sqrt(),
            (magnitude + MIN_VARIANCE).log(),
            variance.log(),
            downside / variance,
            torch.cat([levels, torch.zeros_like(components)], 1)[..., None],
            clock.expand(*mean.shape[:2], -1, -1),
        ]
        state = EncoderState(sums[..., -1, :], values[..., -self.lags :], state.step_count + length)
        return torch.cat(features, 3), state

    def _accumulate(self, u: Tensor, initial_sums: Tensor) -> Tensor:
        """Return the sums S (n, tokens, 4, length, timescales) of `u` (n, tokens, length)."""
        steps = torch.arange(u.shape[-1], device=u.device)
        ages = (steps - steps[:, None])[..., None]
        kernel = self.decays ** ages.clamp_min(0) * (ages >= 0)
        moments = torch.stack([u, u.abs(), u.square(), u.clamp_max(0).square()], 2)
        sums = torch.tensordot(moments, kernel, 1)
        return sums.addcmul_(initial_sums[..., None, :], self.decays ** (steps[:, None] + 1))
