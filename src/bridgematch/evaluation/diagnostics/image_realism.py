"""Warn when a classifier still separates translated images from the target's."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.errors import FitWarning
from bridgematch.evaluation.sampling import sample_outputs
from bridgematch.maths.two_sample import (
    DIFFERENT_CONTENT_AUC,
    MIN_SAMPLE_COUNT,
    compute_classifier_auc,
    compute_content_auc,
)
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.runtime.randomness import create_generator
from bridgematch.training.adversarial import AdversarialModule

SAMPLE_COUNT = 200
SEPARABLE_FEATURES_AUC = 0.9
THUMBNAIL_AUC_MARGIN = 0.1  # Above the routing threshold, "different" becomes "easily separated".


def check_image_realism(bridge: Bridge, pipeline: FitPipeline) -> None:
    """Run classifier two-sample tests on training images of an unpaired fit, and warn on a failure.

    One test is on thumbnails. If the fit had a pretrained extractor, a second is on its features.
    """
    marginals, seed = pipeline.marginals, pipeline.fit_config.seed
    source, target = marginals.snapshots[0], marginals.snapshots[-1]
    count = min(SAMPLE_COUNT, len(source), len(target))
    is_translation = not (marginals.paired or marginals.noise_source or pipeline.conditions)
    is_image = marginals.layout.is_image or bridge.settings["family"] in ("patch", "adversarial")
    is_image |= len(marginals.layout.shape) == 3 and bridge.settings.get("network", "mlp") != "mlp"
    if not (is_image and is_translation and count >= MIN_SAMPLE_COUNT):
        return
    real = target.draw_samples(count, create_generator(seed, "realism", 1)).x
    inputs = source.draw_samples(count, create_generator(seed, "realism", 0))
    generated = sample_outputs(bridge, inputs, seed, check_range=False).clamp(*real.aminmax())

    tests: dict[str, tuple[Callable[[Tensor, Tensor], float], float]] = {
        "thumbnails": (compute_content_auc, DIFFERENT_CONTENT_AUC + THUMBNAIL_AUC_MARGIN)
    }
    module = pipeline.methods[0].module
    if isinstance(module, AdversarialModule) and module.discriminator.extractor:
        compute_feature_auc = partial(_compute_feature_auc, bridge, pipeline)
        tests["pretrained features"] = compute_feature_auc, SEPARABLE_FEATURES_AUC
    for name, (compute_auc, max_auc) in tests.items():
        if (auc := compute_auc(generated, real)) > max_auc:
            is_adversarial = bridge.settings["family"] == "adversarial"
            advice = "Raise time_budget or steps." if is_adversarial else "Try method=asbm."
            warnings.warn(
                f"The outputs are easy to distinguish from the target: a classifier on {name} has "
                f"an AUC of {auc:.2f}, above the threshold {max_auc:g}. {advice}",
                FitWarning,
                stacklevel=2,
            )
            return


@torch.no_grad()
def _compute_feature_auc(
    bridge: Bridge, pipeline: FitPipeline, generated: Tensor, real: Tensor
) -> float:
    method = pipeline.methods[0]
    assert isinstance(method.module, AdversarialModule) and method.module.discriminator.extractor
    extractor, features = method.module.discriminator.extractor, []
    for images in (generated, real):
        x = method.scaling.normalise(bridge.encode(images), 1.0, torch.float32)
        chunks = x.to(method.module.device).split(16)
        features.append(torch.cat([extractor(chunk)[-1].mean((2, 3)) for chunk in chunks]))
    return compute_classifier_auc(*features)
