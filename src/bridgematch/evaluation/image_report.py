"""Format image metrics as text."""

from collections.abc import Mapping
from typing import Any

from bridgematch.evaluation.metrics.image_features import CANDIDATE_COUNT

LABELS = {
    "nfe": "NFE, network evaluations per image",
    "change_ratio": "mean squared change, relative to a random target image's",
    "novelty": "distance to the nearest training image, relative to a real image's",
    "sharpness": "edge strength, relative to real images'",
    "reconstruction_error": "mean squared reconstruction error of the codec",
    "squared_error": "mean squared error to the ground truth",
    "psnr": "PSNR to the ground truth, in dB",
    "ssim": "SSIM to the ground truth",
    "energy_distance": "energy distance between whole images",
    "patch_distance": "distance between the textures of patches",
    "fid": "FID",
    "kid": "KID",
    "precision": "precision on Inception features",
    "recall": "recall on Inception features",
    "lpips": "LPIPS to the input",
    "finds_input": f"accuracy of retrieving the input, among {CANDIDATE_COUNT} images",
    "finds_partner": f"accuracy of retrieving the ground truth, among {CANDIDATE_COUNT} images",
}
EXTRACTOR_LABELS = {"frechet": "Fréchet distance", "kernel": "kernel distance"}
EXTRACTOR_LABELS |= {"precision": "precision", "recall": "recall"}
BASELINE_SUFFIXES = ("floor", "reconstruction", "untranslated")


def format_image_metrics(scores: Mapping[str, Any]) -> str:
    """Return one line for each metric in `scores`, and for each that was skipped."""
    labels = dict(LABELS)
    names = (key.removeprefix("kernel_") for key in scores if key.startswith("kernel_"))
    if name := min(names, key=len, default=None):
        title = "DINOv2" if name == "dinov2" else name
        labels |= {f"{k}_{name}": f"{v} on {title} features" for k, v in EXTRACTOR_LABELS.items()}
    lines = [f"On {scores['rows']:,} {'held-out' if scores['held_out'] else 'training'} images:"]
    for key in filter(scores.__contains__, labels):
        baselines = [
            f"{v} {scores[f'{key}_{v}']:.3g}" for v in BASELINE_SUFFIXES if f"{key}_{v}" in scores
        ]
        lines.append(
            f"  {scores[key]:<10.3g}{labels[key]}"
            + (f" ({'; '.join(baselines)})" if baselines else "")
        )
    lines += [f"Skipped {keys}: {reason}" for keys, reason in scores.get("skipped", {}).items()]
    if worse := scores.get("worse_than_input"):
        lines.append(
            "The outputs are FURTHER from the target than the inputs were, by "
            f"{' and by '.join(labels[key].partition(',')[0] for key in worse)}. Use method=asbm "
            "to change the images' content, or method=patch_map to change their style, with "
            "method.zoom=match for icons of another size."
        )
    return "\n".join(lines)
