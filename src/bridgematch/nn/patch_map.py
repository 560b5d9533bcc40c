"""A fully convolutional image-to-image map: each output pixel depends only on nearby inputs.

    y_0 = K ∗ x + b,    dy = v(y, t) dt,    integrated by Euler steps from t = 0 to 1

The filter K is the best linear map between source and target patches, which has a closed form. It
removes most of a blur or a colour shift, and the network v learns the nonlinear remainder.
"""

import math
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import leaky_relu

from bridgematch.errors import InputError
from bridgematch.maths.distances import compute_sliced_wasserstein2
from bridgematch.maths.gaussian import compute_bridge_matrix, compute_moments
from bridgematch.nn.icon_zoom import MAX_ZOOM, MIN_ZOOM, estimate_background, zoom_icons
from bridgematch.nn.inputs import TIME_FEATURE_COUNT, compute_time_features
from bridgematch.nn.patches import (
    LEAKY_RELU_SLOPE,
    MatrixConv,
    pad_border,
    sample_patches,
    trim_border,
)
from bridgematch.runtime.stored_keys import KeyedModule

MAX_FILTER_SIDE = 9
MAX_FILTER_DIM = 32 * MAX_FILTER_SIDE**2  # bounds the order of the patch covariance matrices
MAX_FILTER_SAMPLE_NUMEL = 2**23  # of the patches that the filter is fitted to
MAX_RESIDUAL_FRACTION = 0.5  # of the patch distance that an unpaired filter may leave
# Ridge terms, as fractions of the mean variance. Unpaired fits treat fainter detail as noise.
PAIRED_RIDGE, UNPAIRED_RIDGE = 1e-5, 1e-2


class PatchMap(KeyedModule):
    """The filter K and the residual convolutional network v.

    Args:
        channels: The images' channel count.
        width: The hidden layers' channel count.
        depth: The number of hidden layers.
        paired: Whether the map is fitted to paired images.
        zoom: If given, even as 1, the images are icons and pass through `zoom_icons` first.
    """

    stored_keys = {"input_layer": "first", "output_layer": "last", "time_embedding": "clock"}
    bounds: Tensor  # (2, channels, 1, 1): the minimum and the maximum of the output
    background: Tensor | None

    def __init__(
        self, channels: int, width: int, depth: int, paired: bool, zoom: float | None = None
    ) -> None:
        super().__init__()
        if zoom is not None and not MIN_ZOOM <= zoom <= MAX_ZOOM:
            raise InputError(f"zoom must be from {MIN_ZOOM:g} to {MAX_ZOOM:g}, not {zoom!r}.")
        self.config: dict[str, Any] = {"width": width, "depth": depth}
        self.config |= {"paired": paired, "zoom": zoom}
        self.register_buffer("background", None if zoom is None else torch.zeros(channels))
        self.receptive_radius = depth + 2  # of v, in pixels
        odd_side = min(MAX_FILTER_SIDE, (math.isqrt(MAX_FILTER_DIM // channels) - 1) | 1)
        self.filter = MatrixConv(channels, channels, odd_side).requires_grad_(False)
        self.input_layer = MatrixConv(channels, width, 3)
        self.output_layer = MatrixConv(width, channels, 3)
        self.hidden = nn.ModuleList(MatrixConv(width, width, 3) for _ in range(depth))
        self.time_embedding = nn.Linear(TIME_FEATURE_COUNT, width, bias=False)
        for parameter in (*self.output_layer.parameters(), self.time_embedding.weight):
            nn.init.zeros_(parameter)
        limits = torch.tensor([-1, 1]) * torch.finfo(torch.float32).max
        self.register_buffer("bounds", limits.view(2, 1, 1, 1).repeat(1, channels, 1, 1))

    @property
    def margin(self) -> int:
        """The pixels that the filter and one evaluation of v remove from each side."""
        return self.receptive_radius + self.filter.kernel_size // 2

    def forward(self, x: Tensor, steps: int = 1) -> Tensor:
        """Map images `(n, channels, height, width)` of any size, in `steps` Euler steps."""
        y = self.apply_filter(pad_border(self.apply_zoom(x), self.margin))
        for step in range(steps):
            y = pad_border(y, self.receptive_radius) if step else y
            velocity = self.compute_velocity(y, y.new_full((1,), step / steps))
            y = trim_border(y, self.receptive_radius) + velocity / steps
        return y.clamp(*self.bounds).contiguous()

    def apply_zoom(self, x: Tensor) -> Tensor:
        """Rescale icons, or return `x` if the map has no zoom."""
        zoom, background = self.config["zoom"], self.background
        return x if zoom is None or background is None else zoom_icons(x, zoom, background.to(x))

    def apply_filter(self, x: Tensor) -> Tensor:
        """Return K ∗ x + b, without padding."""
        with torch.autocast(x.device.type, enabled=False):  # Deblurring amplifies rounding errors.
            y: Tensor = self.filter(x)
        return y

    def compute_velocity(self, y: Tensor, t: Tensor) -> Tensor:
        """Return v(y, t) for `t` `(n,)`, at all but the outer `receptive_radius` pixels of `y`."""
        h = self.input_layer(y) + self.time_embedding(compute_time_features(t))[..., None, None]
        for layer in self.hidden:
            h = trim_border(h, 1) + layer(leaky_relu(h, LEAKY_RELU_SLOPE))
        velocity: Tensor = self.output_layer(leaky_relu(h, LEAKY_RELU_SLOPE))
        return velocity.to(y.dtype)

    @torch.no_grad()
    def set_bounds(self, minimum: Tensor, maximum: Tensor) -> None:
        """Clamp all outputs between `minimum` and `maximum`, each `(channels,)`."""
        self.bounds = torch.stack([minimum, maximum])[..., None, None]

    @torch.no_grad()
    def fit_filter(self, x_0: Tensor, x_1: Tensor, generator: Generator) -> None:
        """Set K and b by least squares if paired, and otherwise by Gaussian optimal transport.

        An unpaired filter that leaves most of the distance between the patch distributions would
        only add ringing, so the identity replaces it.

        Args:
            x_0: Source images `(n, channels, height, width)`.
            x_1: Target images `(m, channels, height, width)`.
            generator: The source of the patch positions.
        """
        paired, (channels, dim) = self.config["paired"], self.filter.weight.shape
        if self.background is not None:
            self.background.copy_(estimate_background(x_0))
            x_0 = self.apply_zoom(x_0)
        count = min(MAX_FILTER_SAMPLE_NUMEL // dim, x_0[:, 0].numel())
        source, target = (
            patches.permute(0, 2, 3, 1).flatten(1).double()
            for images in ([[x_0, x_1]] if paired else [[x_0], [x_1]])
            for patches in sample_patches(images, count, 1, self.filter.kernel_size // 2, generator)
        )
        (mean_0, cov_0), (mean_1, cov_1) = compute_moments(source), compute_moments(target)
        identity = torch.eye(dim, dtype=source.dtype, device=source.device)
        ridge = PAIRED_RIDGE if paired else UNPAIRED_RIDGE
        cov_0, cov_1 = (c + (ridge * c.trace() / dim + 1e-9) * identity for c in (cov_0, cov_1))
        if paired:
            matrix = torch.linalg.solve(cov_0, (source - mean_0).T @ target / count).T
        else:
            matrix = compute_bridge_matrix(cov_0, cov_1, 0.0)
        bias = mean_1 - matrix @ mean_0
        if not paired:
            initial, residual = (
                compute_sliced_wasserstein2(patches, target)
                for patches in (source, source @ matrix.T + bias)
            )
            if not residual < MAX_RESIDUAL_FRACTION * initial:
                matrix, bias = identity, 0 * bias
        centre_pixel = slice((dim - channels) // 2, (dim + channels) // 2)
        self.filter.weight.copy_(matrix[centre_pixel])
        self.filter.bias.copy_(bias[centre_pixel])
