"""EuroSAT's satellite scenes, degraded in known ways, so that a restoration can be scored."""

import io
from collections.abc import Callable
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from bridgematch.data.images.intensity import UINT8_RANGE, Pixels
from bridgematch.data.snapshots import Snapshot
from bridgematch.errors import InputError, lookup_option

TRAINING_COUNT, TEST_COUNT = 1400, 200

# A function of scenes (n, height, width, 3) in [0, 1], and the standard deviation of added noise
DEGRADATIONS: dict[str, tuple[Callable[[Pixels], Pixels], float]] = {
    "haze": (lambda x: 0.6 * _blur_images(x, 1) + 0.4 * np.array([0.75, 0.78, 0.85]), 0.005),
    "dark": (lambda x: 0.4 * x**2, 0.005),
    "noise": (lambda x: x, 0.08),
    "blur": (lambda x: _blur_images(x, 1.5), 0.002),
}


def write_degraded_scenes(
    archive_path: Path, degradation: str, paired: bool, directory: str
) -> tuple[dict[str, Path], list[Snapshot]]:
    """Write a training set of degraded and clear scenes.

    Args:
        archive_path: A zip file of JPEG scenes.
        degradation: A key of `DEGRADATIONS`.
        paired: Whether the target holds the source's originals, or other scenes.
        directory: Where to write the `.npz` files.

    Returns:
        The paths of "source" and "target"; and snapshots of test scenes, degraded and clear.
    """
    with ZipFile(archive_path) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
        scenes = np.stack([np.array(Image.open(io.BytesIO(archive.read(name)))) for name in names])
    if len(scenes) < 2 * TRAINING_COUNT + TEST_COUNT:
        raise InputError(f"{archive_path}: needs {2 * TRAINING_COUNT + TEST_COUNT:,} JPEG scenes.")
    rng = np.random.default_rng(0)
    clear = scenes[rng.permutation(len(scenes))]
    degrade, noise_std = lookup_option("degradation", degradation, DEGRADATIONS)
    degraded = UINT8_RANGE.restore(degrade(clear / 255) + rng.normal(0, noise_std, clear.shape))
    files = {endpoint: Path(directory, f"{endpoint}.npz") for endpoint in ("source", "target")}
    np.savez(files["source"], images=degraded[:TRAINING_COUNT])
    np.savez(files["target"], images=clear[0 if paired else TRAINING_COUNT :][:TRAINING_COUNT])
    test_images = (
        torch.tensor(x[-TEST_COUNT:]).permute(0, 3, 1, 2) / 255 for x in (degraded, clear)
    )
    return files, [Snapshot(x) for x in test_images]


def _blur_images(x: Pixels, sigma: float) -> Pixels:
    blurred: Pixels = gaussian_filter(x, (0, sigma, sigma, 0))
    return blurred
