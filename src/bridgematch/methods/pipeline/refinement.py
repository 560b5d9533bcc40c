"""Train the built-in autoencoder's refinement network, which is the last stage of its fit.

A decoder averages over the details that a latent omits, so its images are blurred. The blur is
greatest between the training latents, where a bridge's outputs lie. A `PatchMap` is therefore
trained from the fitted bridge's decoded outputs to real target images.
"""

from bridgematch.bridges.bridge import Bridge
from bridgematch.conditioning.matched_samples import sample_with_matching_conditions
from bridgematch.data.codecs.autoencoder import Autoencoder, centre_pixels
from bridgematch.data.splits import limit_image_count
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.methods.pipeline.image_codecs import AutoencoderSettings
from bridgematch.runtime.randomness import (
    create_generator,
    fork_global_rng,
    sample_balanced_indices,
)
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.patch_map import ADVERSARIAL_BETAS, PatchModule

MAX_IMAGE_COUNT = 2000  # bounds the memory and the time of generating the training inputs


def fit_refiner(bridge: Bridge, pipeline: FitPipeline) -> Bridge:
    """Train and attach the refinement network, if this fit trained the built-in autoencoder.

    Args:
        bridge: The fitted bridge, whose codec is changed in place.
        pipeline: The fit's data and settings.

    Returns:
        `bridge`.
    """
    settings, seed = pipeline.fit_config.preprocessing.codec, pipeline.fit_config.seed
    codec = bridge.codecs[0] if bridge.codecs and not pipeline.fit_config.initial_bridge else None
    if not (isinstance(settings, AutoencoderSettings) and isinstance(codec, Autoencoder)):
        return bridge
    steps = settings.training_steps // 2 if settings.finish_steps is None else settings.finish_steps
    if not steps:
        return bridge
    count, generator = (
        limit_image_count(MAX_IMAGE_COUNT, pipeline.marginals),
        create_generator(seed, "finish"),
    )
    all_sources = pipeline.marginals.snapshots[0]
    source, target = (
        snapshot.select_samples(
            sample_balanced_indices(snapshot, min(count, len(snapshot)), generator)
        )
        for snapshot in (all_sources, pipeline.marginals.snapshots[-1])
    )
    if pipeline.conditions:  # A shared control has no conditions, so it takes the target's.
        source = sample_with_matching_conditions(
            pipeline.conditions, all_sources, target, lambda s: s.weight, generator
        )
    if bridge.noise_source:
        outputs = bridge.generate(len(target), seed=seed)
    else:
        outputs = bridge.transport(
            source.x, seed=seed, condition=source.condition, check_range=False
        )
    x_0, x_1 = (centre_pixels(x.float().clamp(0, 1)) for x in (outputs, target.x))
    pairs = Pairs(x_0, x_1, paired=False)
    with fork_global_rng(seed, "finish"):
        refiner = codec.create_refiner()
    refiner.fit_filter(pairs.x_0, pairs.x_1, generator)
    optimisation = Optimisation(
        steps, settings.finish_lr, settings.finish_batch_size, betas=ADVERSARIAL_BETAS
    )
    module = PatchModule(refiner, pairs, optimisation, seed=seed)
    pipeline.fit_config.trainer_factory.create_auxiliary_factory("finish").fit_module(module, [])
    codec.attach_refiner(module.average.to(codec.anchor.device))
    return bridge
