"""The first stage of a fit: the column support and the codecs, which map snapshots to latents."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bridgematch.bridges.traits import Standardise
from bridgematch.data.codecs.base import StoredCodec
from bridgematch.data.codecs.linear import LinearCodec
from bridgematch.data.codecs.transform import compose_data_transform
from bridgematch.data.layout import Layout
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.errors import InputError
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.pipeline.column_inference import infer_constraints, is_table
from bridgematch.methods.pipeline.fit_config import FitConfig
from bridgematch.methods.pipeline.image_codecs import create_image_codec
from bridgematch.runtime.randomness import create_generator
from bridgematch.schema import Config
from bridgematch.transforms.column_support import ColumnSupport
from bridgematch.transforms.column_types import ColumnType
from bridgematch.transforms.input_range import fit_input_ranges
from bridgematch.transforms.marginal_calibration import fit_marginal_calibration
from bridgematch.transforms.quantile import QuantileTransform
from bridgematch.transforms.quantile_fit import QuantileFitOptions, fit_quantile_transform

MAX_NOISE_ELEMENT_COUNT = 2**26


@dataclass(frozen=True)
class Preprocessor:
    """The fitted steps that all segments share.

    Attributes:
        fit_config: The configuration of the fit.
        codecs: The codecs, in the order of encoding.
        standardise: The column normalisation that was chosen.
        column_types: Each column's type by its name. It is empty for unconstrained data.
        column_support: The constraints on the outputs, if there are any.
        input_ranges: The training range (snapshots, 2, d) of a table.
        noise: The fixed latent sample that represents a noise source.
    """

    fit_config: FitConfig
    codecs: Sequence[StoredCodec]
    standardise: Standardise
    column_types: dict[str, ColumnType]
    column_support: ColumnSupport | None
    input_ranges: Tensor | None
    noise: Tensor | None = None

    @property
    def uses_quantiles(self) -> bool:
        """Whether each segment has a quantile transform."""
        return self.standardise == "quantiles"

    @property
    def kinds(self) -> dict[str, str]:
        """The description of each constrained column's type, by the column's name."""
        types = self.column_types
        return {name: str(column) for name, column in types.items() if column != ColumnType()}

    @property
    def relations(self) -> list[str]:
        """The description of each relation between columns."""
        support = self.column_support
        return support.relations.describe(list(self.column_types)) if support else []

    def get_record(self) -> Config:
        """Return this stage's entries in `Bridge.settings`."""
        optional = {"given_kinds": self.fit_config.preprocessing.kinds, "relations": self.relations}
        record = {"standardise": self.standardise, "kinds": self.kinds}
        return record | {key: value for key, value in optional.items() if value}

    def encode_marginals(self, marginals: Marginals) -> list[Tensor]:
        """Return the latents (n, ...) of each snapshot, starting with any noise."""
        snapshots = marginals.snapshots[marginals.first_observed_index :]
        latents = [self._encode_snapshot(snapshot) for snapshot in snapshots]
        return latents if self.noise is None else [self.noise, *latents]

    def encode_pairs(self, pairs: Pairs) -> Pairs:
        """Return the latents of one buffer of a stream."""
        z_1 = self._encode_snapshot(Snapshot(pairs.x_1))
        if self.noise is None:
            return pairs.with_samples(self._encode_snapshot(Snapshot(pairs.x_0)), z_1)
        if pairs.condition is None:
            return pairs.with_samples(self.noise, z_1)
        # A condition belongs to the same index on both sides, so their lengths must be equal.
        return pairs.with_samples(self.noise[torch.arange(len(z_1)) % len(self.noise)], z_1)

    def fit_quantiles(self, pairs: Pairs, keeps_clusters: bool) -> QuantileTransform | None:
        """Fit the quantile transform of one segment.

        Args:
            pairs: The segment's latents (n, d).
            keeps_clusters: Whether the transform preserves gaps between clusters, and joint tails.

        Returns:
            The transform, or None unless `standardise` is "quantiles".
        """
        if not self.uses_quantiles:
            return None
        heuristics, dim = self.fit_config.heuristics, pairs.x_0.shape[1]
        components = getattr(self.fit_config.method, "components", None)
        is_high_dim = dim > heuristics.max_low_dim
        low_dim_distance = math.sqrt(heuristics.min_cluster_separation * heuristics.quantile_eps)
        options = QuantileFitOptions(
            (components or heuristics.max_cluster_count) if keeps_clusters else 0,
            heuristics.max_column_weight,
            heuristics.high_dim_cluster_distance if is_high_dim else low_dim_distance,
            separates_one_sided_gaps=is_high_dim,
        )
        column_types = list(self.column_types.values()) or [ColumnType()] * dim
        quantiles = fit_quantile_transform(pairs, column_types, options)
        return quantiles if self.noise is None else quantiles.with_identity_source()

    def fit_calibration(self, pairs: Pairs) -> QuantileTransform | None:
        """Fit the correction of a mixture's column marginals, if `calibrate_marginals` allows it.

        Args:
            pairs: The latents (n, d) of the only segment.

        Returns:
            The transform, or None if it does not apply or is not needed.
        """
        config = self.fit_config
        mode = getattr(config.method, "calibrate_marginals", False)
        # A given `eps`, `pca` or `standardise` requests exactly that transport cost.
        is_automatic = mode is None and config.preprocessing.standardise is None
        is_supported = pairs.x_0.ndim == 2 and not (
            self.codecs or config.initial_bridge or config.method.is_martingale
        )
        if not (is_supported and (mode or is_automatic)):
            return None
        transform = fit_marginal_calibration(pairs, force=bool(mode))
        if transform is None or self.noise is None:
            return transform
        return transform.with_identity_source()

    def _encode_snapshot(self, snapshot: Snapshot) -> Tensor:
        codecs = self.codecs
        if codecs and not isinstance(snapshot.samples, Tensor):  # Image files have a disk cache.
            latents = self.fit_config.preprocessing.cache.encode(codecs[0], snapshot.samples)
            return compose_data_transform(codecs[1:]).forward(latents, 0.0)
        # Every snapshot gets the same dequantisation noise, which preserves given pairs.
        generator = create_generator(self.fit_config.seed, "spread rows")
        transform = compose_data_transform(codecs, self.column_support, generator)
        return transform.forward(snapshot.x, 0.0)


def fit_preprocessor(
    marginals: Marginals, fit_config: FitConfig
) -> tuple[Preprocessor, list[Tensor]]:
    """Fit the codecs and the column support, or take the codecs from `start_from`.

    Args:
        marginals: The training snapshots.
        fit_config: The configuration of the fit.

    Returns:
        The preprocessor, and the latents (n, ...) of each snapshot.
    """
    layout, config = marginals.layout, fit_config.preprocessing
    snapshots = marginals.snapshots[marginals.first_observed_index :]
    samples = [snapshot.samples for snapshot in snapshots if isinstance(snapshot.samples, Tensor)]
    codecs = _create_codecs(snapshots, layout, fit_config)
    standardise, has_table_units = _select_standardise(marginals, samples, codecs, fit_config)

    uses_quantiles = standardise == "quantiles"
    column_types, relations = infer_constraints(layout, samples, config.kinds, has_table_units)
    columns, support, input_ranges = list(column_types.values()), None, None
    if relations or any(column != ColumnType() for column in columns):
        support = ColumnSupport.from_column_types(columns, uses_quantiles, relations)
    if columns and (support or layout.columns or uses_quantiles):
        input_ranges = fit_input_ranges(samples)
    preprocessor = Preprocessor(
        fit_config, codecs, standardise, column_types, support, input_ranges
    )

    latents = preprocessor.encode_marginals(marginals)
    if (standardise is True or config.pca) and not fit_config.initial_bridge:
        linear_codec = LinearCodec.fit(latents, bool(standardise), config.pca)
        preprocessor = replace(preprocessor, codecs=[*codecs, linear_codec])
        latents = [linear_codec.encode(z) for z in latents]
    if not marginals.noise_source:
        return preprocessor, latents
    noise = _sample_noise(latents[0], fit_config)
    return replace(preprocessor, noise=noise), [noise, *latents]


def has_nonlinear_codec(codecs: Sequence[StoredCodec]) -> bool:
    """Return whether `codecs` includes an image codec or a custom codec."""
    return any(not isinstance(codec, LinearCodec) for codec in codecs)


def _create_codecs(
    snapshots: Sequence[Snapshot], layout: Layout, fit_config: FitConfig
) -> list[StoredCodec]:
    """Return copies of the codecs of `start_from`, or else a new image codec if one was chosen."""
    config, trainer_factory = fit_config.preprocessing, fit_config.trainer_factory
    if fit_config.initial_bridge:
        codecs = deepcopy(list(fit_config.initial_bridge.codecs))
    else:
        codec = create_image_codec(
            config.codec, snapshots, layout.shape, config.cache, fit_config.seed, trainer_factory
        )
        codecs = [codec] if codec else []
    return [codec.to(trainer_factory.device) for codec in codecs]


def _select_standardise(
    marginals: Marginals,
    samples: Sequence[Tensor],
    codecs: Sequence[StoredCodec],
    fit_config: FitConfig,
) -> tuple[Standardise, bool]:
    """Return the column normalisation, and whether the data is treated as a table."""
    standardise, is_encoded = fit_config.preprocessing.standardise, has_nonlinear_codec(codecs)
    has_table_units = standardise == "quantiles"
    if standardise is None and not is_encoded:
        has_table_units = is_table(marginals.layout, samples, fit_config.heuristics.table_std_ratio)
        # Growth is estimated per cluster, and quantiles would close the gaps between clusters.
        has_growth = fit_config.population.unbalanced or marginals.snapshots[0].growth is not None
        standardise = has_table_units and (True if has_growth else "quantiles")
    if standardise == "quantiles" and (is_encoded or fit_config.preprocessing.pca):
        raise InputError("With pca or a codec, use standardise=true, not quantiles.")
    return standardise or False, has_table_units


def _sample_noise(latents: Tensor, fit_config: FitConfig) -> Tensor:
    """Return standard normal samples like `latents` (n, ...), and at least n of them."""
    max_count = MAX_NOISE_ELEMENT_COUNT // latents[0].numel()
    count = max(len(latents), min(fit_config.heuristics.min_noise_sample_count, max_count))
    generator = create_generator(fit_config.seed, "noise")
    return torch.randn(count, *latents.shape[1:], generator=generator)
