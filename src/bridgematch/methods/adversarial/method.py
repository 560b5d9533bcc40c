"""Creates the generators, the discriminator and the Lightning module of `asbm`."""

from copy import deepcopy
from dataclasses import replace
from typing import cast

from torch import nn

from bridgematch.bridges.adversarial import AdversarialModel
from bridgematch.conf_files import compose_option
from bridgematch.errors import InputError, UnsupportedError, lookup_option
from bridgematch.limits import check_element_count
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.adversarial.settings import AdversarialSettings
from bridgematch.methods.base import Method
from bridgematch.methods.neural.custom_network import prepare_custom_network
from bridgematch.methods.neural.defaults import select_image_width
from bridgematch.nn.discriminator import ImageDiscriminator
from bridgematch.nn.endpoint_sampler import EndpointSampler
from bridgematch.nn.extractor import WITHOUT_EXTRACTOR, FeatureExtractor
from bridgematch.nn.registry import NETWORKS
from bridgematch.runtime.randomness import create_generator, fork_global_rng, subsample
from bridgematch.training.adversarial import AdversarialModule
from bridgematch.training.execution import Execution
from bridgematch.transforms.scaling import Scaling

GENERATOR_BETAS = 0.5, 0.99
STATISTICS_SAMPLE_COUNT = 64  # for the mean and variance of each discriminator feature


class AdversarialMethod(Method[AdversarialSettings]):
    """Fits a few-step generator between two image distributions that differ in content."""

    family, Settings = "adversarial", AdversarialSettings
    inherited_settings = ("network", "width", "depth", "calls", "backward")
    keeps_geometry = supports_time_budget = True

    @property
    def generates_initial_pairs(self) -> bool:
        return self.settings.calls > 1

    def fit_scaling(self, rows: Pairs, per_channel: bool = False) -> Scaling:
        """Fit a per-channel scaling with equal means, so that G = 0 is the identity map."""
        if len(shape := tuple(rows.x_0.shape[1:])) != 3:
            raise UnsupportedError(
                f"method='asbm' needs images (channels, height, width), not samples of shape "
                f"{shape}. Use method='dsbm_imf' or method='neural_ot'."
            )
        if initial_segment := self.task.initial_segment:
            return initial_segment.scaling
        scaling = super().fit_scaling(rows, per_channel=True)
        return replace(scaling, source_mean=scaling.target_mean)

    def resolve(self) -> AdversarialSettings:
        """Fill the null settings from conf/tuning/images.yaml, scaled to the compute budget."""
        settings, budget, shape = self.settings, self.compute_scale, self.rows.x_0.shape[1:]
        defaults = compose_option("tuning", "images")["asbm"]
        if isinstance(settings.network, str):
            settings = settings.fill_nulls(width=select_image_width(settings.network, budget))
        # Twice the image's side, capped by the budget, and at least the default.
        min_extractor_size = defaults["extractor_size"]
        extractor_size = min(2 * max(shape[1:]), budget.scale_width(min_extractor_size, 16))
        settings = settings.replace_values(
            schedule="two_chains" if settings.backward else "forward", nfe=settings.calls
        ).fill_nulls(
            eps=defaults["eps_variance_fraction"] * self.scaling.scale**2,
            steps=budget.scale_steps(defaults["steps"]),
            batch_size=budget.scale_batch_size(defaults["batch_size"]),
            discriminator_width=budget.scale_width(defaults["discriminator_width"], 8),
            extractor_size=max(min_extractor_size, extractor_size),
        )
        assert settings.steps and settings.batch_size
        sample_numel = shape.numel() * (settings.width or 1)
        check_element_count("A batch", settings.batch_size * sample_numel, "Lower batch_size.")
        image_count = min(len(self.rows.x_0), len(self.rows.x_1))
        epoch_count = settings.steps * settings.batch_size / image_count
        return settings.fill_nulls(
            pairs=defaults["batches_of_pairs"] * settings.batch_size,
            refresh=defaults["refresh"] if settings.calls > 1 else None,
            augment=epoch_count > defaults["max_epochs_without_augmentation"],
        )

    def build(self) -> AdversarialModule:
        """Create the generators, the discriminator, and the module that trains them."""
        settings, seed, sampler = self.settings, self.task.seed, self.sampler()
        assert settings.discriminator_width
        real_samples = [
            subsample(
                sampler.pairs.get_destination(reverse),
                STATISTICS_SAMPLE_COUNT,
                create_generator(seed),
            )
            for reverse in self._get_directions()
        ]
        with fork_global_rng(seed, "network"):
            generators = self._create_generators(sampler.pairs)
            discriminator = ImageDiscriminator(
                [x.cpu() for x in real_samples],
                self._create_extractor(),
                max(2, settings.discriminator_width),
            )
        module = AdversarialModule(
            generators,
            discriminator,
            sampler,
            settings.build_optimisation(betas=GENERATOR_BETAS),
            settings.cost,
            settings.discriminator_lr,
            bool(settings.augment),
            seed,
            average_window=settings.average_window,
            execution=Execution(settings.compile, settings.cuda_graphs),
            flip=settings.flip,
        )
        return module.float()

    def _get_directions(self) -> tuple[bool, ...]:
        """Return the value of `reverse` for each generator."""
        return (False, True) if self.settings.backward else (False,)

    def _create_generators(self, pairs: Pairs) -> EndpointSampler:
        settings = self.settings
        if initial_segment := self.task.initial_segment:
            networks = list(
                cast(AdversarialModel, initial_segment.model).copy_trainable_network().networks
            )
            return EndpointSampler(networks, settings.calls, self.eps)
        if isinstance(settings.network, nn.Module):
            network = prepare_custom_network(settings.network, pairs, paired=True)
        else:
            create = lookup_option("network", settings.network, NETWORKS)
            network = create(
                tuple(pairs.x_0.shape[1:]), settings.width, settings.depth, paired=True
            )
        networks = [deepcopy(network) for _ in self._get_directions()]
        return EndpointSampler(networks, settings.calls, self.eps)

    def _create_extractor(self) -> FeatureExtractor | None:
        settings, (channel_count, *sides) = self.settings, self.rows.x_0.shape[1:]
        if settings.extractor is None:
            return None
        if channel_count not in (1, 3):
            raise InputError(
                f"extractor={settings.extractor} takes greyscale or RGB images, and these have "
                f"{channel_count} channels. {WITHOUT_EXTRACTOR}"
            )
        assert settings.extractor_size
        height, width = (round(settings.extractor_size * side / max(sides)) for side in sides)
        # Map the data's range to [0, 1], so that the extractor does not depend on its units.
        black, white = (float(extreme) for extreme in self.rows.x_1.aminmax())
        black, span = min(black, 0.0), max(white, 1.0) - min(black, 0.0)
        shift = (self.scaling.target_mean[:, 0, 0].cpu() - black) / span
        return FeatureExtractor(
            settings.extractor, (height, width), shift, self.scaling.scale / span
        )
