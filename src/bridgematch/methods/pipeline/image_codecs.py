"""Create a fit's image codec: the built-in autoencoder, a pretrained one, or a custom one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import torch
from torch import Tensor

from bridgematch import __version__
from bridgematch.data.codecs.autoencoder import Autoencoder
from bridgematch.data.codecs.base import Codec, CustomCodec, StoredCodec
from bridgematch.data.codecs.pretrained import PretrainedCodec
from bridgematch.data.snapshots import Snapshot
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.methods.pipeline.latent_cache import LatentCache
from bridgematch.runtime.randomness import (
    create_generator,
    fork_global_rng,
    sample_balanced_indices,
)
from bridgematch.schema import (
    Count,
    NonNegative,
    NonNegativeInt,
    Positive,
    Settings,
    create_max_validator,
)
from bridgematch.training.autoencoder import AutoencoderModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.trainer_factory import TrainerFactory

MAX_TRAINING_NUMEL = 2**28  # of the images that the autoencoder is trained on


class AutoencoderSettings(Settings):
    """conf/codec/autoencoder.yaml. The defaults here are for stored runs that lack a key."""

    name: Literal["autoencoder"]
    latents: Annotated[Count, create_max_validator(2**16)] | None
    width: Annotated[Count, create_max_validator(8192)] | None
    steps: Count | None
    batch_size: Count | None
    lr: Positive
    rate_weight: NonNegative = 3e-4
    distance_weight: NonNegative = 1.0
    finish_steps: NonNegativeInt | None = 0
    finish_batch_size: Count = 8
    finish_lr: Positive = 0.002

    @property
    def training_steps(self) -> int:
        """`steps`, whose default is lower when a refinement network follows."""
        return self.steps or (2000 if self.finish_steps == 0 else 1500)


class PretrainedSettings(Settings):
    """conf/codec/diffusers.yaml."""

    name: Literal["diffusers"]
    model: str
    subfolder: str | None
    precision: Literal["32", "bf16", 32]


type CodecChoice = AutoencoderSettings | PretrainedSettings | Codec | None


def create_image_codec(
    choice: CodecChoice,
    snapshots: Sequence[Snapshot],
    shape: tuple[int, ...],
    cache: LatentCache,
    seed: int,
    trainer_factory: TrainerFactory,
) -> StoredCodec | None:
    """Create the codec that `choice` describes, training it if it is the built-in one.

    Args:
        choice: A built-in codec's settings, a custom codec, or None.
        snapshots: The training images.
        shape: The images' `(channels, height, width)`.
        cache: Holds autoencoders that were trained on the same images and settings.
        seed: The seed of the weights and the batches.
        trainer_factory: Runs the training loop.

    Returns:
        A frozen codec, or None if `choice` is None.
    """
    if not isinstance(choice, AutoencoderSettings | PretrainedSettings):
        return None if choice is None else CustomCodec(shape, choice)
    if len(shape) != 3:
        raise InputError(
            f"codec={choice.name} needs images (channels, height, width), not {shape}."
        )
    for x in (s.samples for s in snapshots if isinstance(s.samples, Tensor)):
        if x.min() < 0 or x.max() > 1:
            raise InputError(
                f"codec={choice.name} needs pixel values in [0, 1], but these range from "
                f"{x.min():g} to {x.max():g}. Rescale them."
            )
    if isinstance(choice, AutoencoderSettings):
        return _train_autoencoder(snapshots, shape, choice, cache, seed, trainer_factory)
    directory = Path(choice.model).expanduser()
    name = str(directory.absolute()) if directory.is_dir() else choice.model
    codec = PretrainedCodec(shape, name, choice.subfolder, str(choice.precision))
    # This reports an incompatible autoencoder before training, and records its signature.
    codec.decode(codec.encode(torch.zeros(1, *shape)))
    return codec


def _train_autoencoder(
    snapshots: Sequence[Snapshot],
    shape: tuple[int, ...],
    settings: AutoencoderSettings,
    cache: LatentCache,
    seed: int,
    trainer_factory: TrainerFactory,
) -> StoredCodec:
    if trainer_factory.process_count > 1:
        raise UnsupportedError(
            f"codec=autoencoder trains on one device, not {trainer_factory.process_count}. "
            "Use devices=1, or codec=diffusers."
        )
    max_count = max(64, MAX_TRAINING_NUMEL // math.prod(shape) // len(snapshots))
    subsets = [
        s.select_samples(
            sample_balanced_indices(s, min(len(s), max_count), create_generator(seed, "codec"))
        )
        for s in snapshots
    ]
    latents = settings.latents or (32 if math.prod(shape) <= 1024 else 128)
    optimisation = Optimisation(
        settings.training_steps, settings.lr, settings.batch_size or 64, 1.0
    )

    def train_codec() -> StoredCodec:
        with fork_global_rng(seed, "codec"):
            codec = Autoencoder(shape, latents, settings.width or 32)
        images = torch.cat([s.x.float() for s in subsets])
        loss_weights = settings.rate_weight, settings.distance_weight
        module = AutoencoderModule(codec, images, optimisation, *loss_weights, seed)
        trainer_factory.create_auxiliary_factory("codec").fit_module(module, [])
        return codec.eval().requires_grad_(False)

    digests = [s.samples.compute_digests() for s in subsets if not isinstance(s.samples, Tensor)]
    refiner_keys = {"finish_steps", "finish_batch_size", "finish_lr"}
    key = settings.model_dump(exclude=refiner_keys) | {"steps": optimisation.steps}
    cache = cache if digests else replace(cache, directory=None)
    return cache.load_or_create_codec((__version__, key, seed, digests), train_codec)
