"""Score distilled samplers against their 32-step solvers: python scripts/few_calls.py IMAGES [task]

IMAGES is a directory with eurosat.zip, emoji_twemoji_64.npz and emoji_openmoji_64.npz.
"""

import io
import sys
import time
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

import bridgematch as bm
from bridgematch.evaluation.metrics.image_networks import load_extractor
from bridgematch.maths.distances import compute_grid_tv, compute_kernel_distance

PATCHES = {"preset": "patches", "blocks": 24}
LOCAL = {"network": "local", "batch_size": 4, "steps": 2000, "lr": 0.005, "weight_decay": 0}
TASKS = {
    "toy_ode": ("toys", "icfm", {"calls": 4}),
    "toy_sde": ("toys", "sf2m", {"calls": 4, "blocks": 16}),
    "haze": ("haze", "otcfm", PATCHES | {"calls": 1}),
    "haze_paired": ("haze", "sf2m", LOCAL | {"paired": True, "calls": 1, "distil_steps": 300}),
    "emoji_ode": ("emoji", "otcfm", PATCHES | {"calls": 4}),
    "emoji_sde": ("emoji", "sf2m", PATCHES | {"calls": 4, "eps": 0.01, "coupling": "exact"}),
}


def convert_pixels(pixels: np.ndarray) -> Tensor:
    return torch.tensor(pixels).permute(0, 3, 1, 2).float().round().contiguous() / 255


def load_split(data: str, directory: Path, paired: bool) -> tuple[Tensor, ...]:
    """Return the training source and target, followed by the test source and target."""
    rng = np.random.default_rng(0)
    if data == "toys":
        specifications = [
            (name, rows) for rows in (10_000, 20_000) for name in ("moons", "8gaussians")
        ]
        return tuple(
            torch.tensor(bm.sample_toy(*specification, seed))
            for seed, specification in enumerate(specifications)
        )
    if data == "emoji":
        files = (directory / f"emoji_{name}_64.npz" for name in ("twemoji", "openmoji"))
        x, y = (np.load(file)["images"] for file in files)
        x, y = map(convert_pixels, np.stack([x, y])[:, rng.permutation(len(x))])
        return x[:-400], y[:-400], x[-400:-200], y[-200:]
    with zipfile.ZipFile(directory / "eurosat.zip") as archive:
        names = rng.permutation(sorted(n for n in archive.namelist() if n.endswith(".jpg")))
        y = np.stack([Image.open(io.BytesIO(archive.read(n))) for n in names]).astype("f4")
    haze = 255 * (0.4 * np.array([0.75, 0.78, 0.85]) + rng.normal(0, 0.005, y.shape))
    x, y = (
        convert_pixels((0.6 * gaussian_filter(y, (0, 1, 1, 0)) + haze).clip(0, 255)),
        convert_pixels(y),
    )
    return x[:1400], y[:1400] if paired else y[1400:2800], x[-200:], y[-200:]


@cache
def load_dinov2():
    return load_extractor("facebook/dinov2-small", torch.device("cpu"))


def format_metrics(data: str, outputs: Tensor, expected: Tensor) -> str:
    if data == "toys":
        return f"grid TV {compute_grid_tv(outputs, expected):.3f}"
    features = map(load_dinov2(), (outputs, expected))
    text = f"kernel distance {compute_kernel_distance(*features):.2f}"
    psnr = -10 * (outputs.clamp(0, 1) - expected).square().mean().log10()
    return f"{text}, {psnr:.2f} dB" if data == "haze" else text


def main(directory: str, *tasks: str) -> None:
    for task in tasks or TASKS:
        data, method, settings = TASKS[task]
        *training, x, expected = load_split(data, Path(directory), settings.get("paired", False))
        bridge, calls = bm.fit(*training, method, **settings), settings["calls"]
        samplers = {"32 steps": {"solver_steps": 32}, f"calls={calls}": {}}
        samplers[f"{calls} Euler steps"] = {"solver": "euler", "solver_steps": calls}
        for sampler_name, options in samplers.items():
            start_time = time.process_time()
            outputs = bridge.transport(x, seed=0, **options)
            seconds = time.process_time() - start_time
            metrics = format_metrics(data, outputs, expected)
            print(f"{task}, {sampler_name}: {metrics}, in {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
