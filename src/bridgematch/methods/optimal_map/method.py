"""The method `neural_ot`, which learns the optimal map for the squared Euclidean cost."""

import math
from typing import cast

from bridgematch.bridges.optimal_map import OptimalMapModel
from bridgematch.errors import InputError
from bridgematch.limits import check_element_count
from bridgematch.methods.base import Method
from bridgematch.methods.optimal_map.settings import MAX_MATRIX_DIM, OptimalMapSettings
from bridgematch.potentials.brenier import BrenierMap
from bridgematch.runtime.randomness import fork_global_rng
from bridgematch.training.semi_dual import SemiDualModule

STREAM_SAMPLE_COUNT = 100_000  # the sample size that the defaults assume for a stream


class OptimalMapMethod(Method[OptimalMapSettings]):
    """Builds a `SemiDualModule`. conf/method/neural_ot.yaml states the rules for null settings."""

    family, Settings = "map", OptimalMapSettings
    inherited_settings = ("width", "depth")
    keeps_geometry = True
    supports_time_budget = True

    def resolve(self) -> OptimalMapSettings:
        dim = self.rows.x_0[0].numel()
        if dim > MAX_MATRIX_DIM:
            raise InputError(
                f"method={self.settings.name!r} is limited to {MAX_MATRIX_DIM} dimensions, but the "
                f"data has {dim}. Reduce it with pca, or use method='otcfm'."
            )
        sample_count = min(len(self.rows.x_0), len(self.rows.x_1))
        sample_count = STREAM_SAMPLE_COUNT if self.task.stream else sample_count
        settings = self.settings.fill_nulls(
            width=min(max(32 * math.ceil(math.sqrt(dim) / 2), 64), 256),
            steps=min(max(round(10 * math.sqrt(sample_count)), 300), 6000),
            batch_size=256 if sample_count < 20_000 else 512,
            # With fewer samples per dimension, the map stays closer to the Gaussian one.
            weight_decay=15 * (dim / sample_count) ** 0.75,
        )
        assert settings.batch_size and settings.width
        numel = settings.batch_size * (settings.batch_size + dim + settings.width * settings.depth)
        check_element_count("A batch", numel, "Lower batch_size.")
        return settings

    def build(self) -> SemiDualModule:
        settings, seed, sampler = self.settings, self.task.seed, self.sampler()
        if segment := self.task.initial_segment:
            brenier = cast(OptimalMapModel, segment.model).copy_trainable_network()
        else:
            x_0, x_1 = sampler.pairs.x_0.flatten(1), sampler.pairs.x_1.flatten(1)
            with fork_global_rng(seed, "network"):
                brenier = BrenierMap(x_0.shape[1], cast(int, settings.width), settings.depth)
            brenier.fit_gaussian_map(x_0, x_1)
        optimisation = settings.build_optimisation(
            betas=(settings.momentum, settings.second_moment_decay),
            weight_decay=settings.weight_decay,
        )
        return SemiDualModule(
            brenier,
            sampler,
            optimisation,
            settings.conjugate_steps,
            seed,
            average_window=settings.average_window,
        )
