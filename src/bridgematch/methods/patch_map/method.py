"""Creates the Lightning module of `patch_map`, for paired or unpaired images."""

from dataclasses import replace
from typing import cast

from bridgematch.bridges.patch_map import PatchModel
from bridgematch.conf_files import compose_option
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.limits import check_element_count
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.base import Method
from bridgematch.methods.patch_map.settings import PatchSettings
from bridgematch.nn.icon_zoom import estimate_zoom
from bridgematch.nn.patch_map import MAX_FILTER_DIM, PatchMap
from bridgematch.runtime.randomness import create_generator, fork_global_rng
from bridgematch.schema import Config
from bridgematch.training.patch_map import ADVERSARIAL_BETAS, PAIRED_BETAS, PatchModule
from bridgematch.transforms.scaling import Scaling

UNPAIRED_KEYS = ("cost", "edge_weight", "zoom")


class PatchMethod(Method[PatchSettings]):
    """Fits a fully convolutional map, which changes the style of images of any size."""

    family, Settings = "patch", PatchSettings
    inherited_settings = ("width", "depth", "zoom")
    keeps_geometry = supports_time_budget = True

    @classmethod
    def for_pairs(cls, defaults: Config, changes: Config) -> Config:
        shared = {key: value for key, value in defaults.items() if key not in UNPAIRED_KEYS}
        return shared | compose_option("tuning", "images")["paired_patch_map"]

    def fit_scaling(self, rows: Pairs, per_channel: bool = False) -> Scaling:
        """Fit a per-channel scaling with equal means, which preserves the identity map."""
        shape = rows.x_0.shape[1:]
        if len(shape) != 3 or shape[0] > MAX_FILTER_DIM:
            raise UnsupportedError(
                f"method='patch_map' needs images (channels, height, width) of up to "
                f"{MAX_FILTER_DIM} channels, not samples of shape {tuple(shape)}. "
                "Use method='neural_ot'."
            )
        if initial_segment := self.task.initial_segment:
            return initial_segment.scaling
        scaling = super().fit_scaling(rows, per_channel=True)
        return replace(scaling, source_mean=scaling.target_mean)

    def resolve(self) -> PatchSettings:
        """Check the batch's memory, and replace `zoom=match` by the estimated factor."""
        settings = self.settings.replace_values(nfe=1)
        side = min(settings.patch, max(self.rows.x_0.shape[2:])) + 2 * settings.depth
        sample_numel = self.rows.x_0[0].numel() + side**2 * settings.width * settings.depth
        batch_numel = settings.build_optimisation().batch_size * sample_numel
        check_element_count("A batch", batch_numel, "Lower batch_size.")
        if settings.zoom not in (None, "match"):
            return settings
        # A stream may hold crops, in which an object's size relative to the image is undefined.
        skips_estimate = self.task.stream or self.task.initial_segment
        zoom = 1.0 if skips_estimate else estimate_zoom(self.rows.x_0, self.rows.x_1)
        if settings.zoom is None:  # Stored runs may record null, which only detects icons.
            return settings.replace_values(zoom=1.0 if zoom < 1 else False)
        if zoom == 1:
            raise InputError(
                "zoom=match needs whole icons of two sizes on plain backgrounds, and these images "
                "are not. Remove zoom, or set it to a number."
            )
        return settings.replace_values(zoom=zoom)

    def build(self) -> PatchModule:
        """Create the map, fit its linear filter, and return the module that trains it."""
        settings, seed, sampler = self.settings, self.task.seed, self.sampler()
        x_0, x_1, paired = sampler.pairs.x_0, sampler.pairs.x_1, self.rows.paired
        if self.task.initial_segment:
            patch_map = cast(PatchModel, self.task.initial_segment.model).copy_trainable_network()
            if patch_map.config["paired"] != paired:
                raise InputError(
                    f"start_from was fitted with paired={not paired}, but this fit has "
                    f"paired={paired}. Use the same value."
                )
        else:
            with fork_global_rng(seed, "network"):
                zoom = cast(float, settings.zoom) or None
                patch_map = PatchMap(x_0.shape[1], settings.width, settings.depth, paired, zoom)
            patch_map.fit_filter(x_0, x_1, create_generator(seed, "filter"))
        if not paired:  # Only clamping can reproduce an exactly white background.
            patch_map.set_bounds(x_1.amin((0, 2, 3)), x_1.amax((0, 2, 3)))
        return PatchModule(
            patch_map,
            sampler,
            settings.build_optimisation(betas=PAIRED_BETAS if paired else ADVERSARIAL_BETAS),
            settings.patch,
            settings.cost,
            seed,
            edge_weight=settings.edge_weight,
            average_window=settings.average_window,
        )
