"""Seeded image sets with known differences, and functions that write them to files."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.nn.functional import avg_pool2d


def draw_textures(count, seed, side=16, channels=3):
    """Stationary random images, too detailed for a small latent."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(count, channels, side + 1, side + 1, generator=generator)
    tint = 0.08 * torch.randn(count, channels, 1, 1, generator=generator)
    return (0.4 + tint + 0.15 * avg_pool2d(noise, 2, 1)).clamp(0, 1)


def draw_bars(count, seed, vertical, side=16, channels=3):
    """Textures with a bright bar through the centre. Its orientation is the content."""
    x = draw_textures(count, seed, side, channels)
    (x.mT if vertical else x)[:, :, 3 * side // 8 : 5 * side // 8] += 0.3
    return x.clamp(0, 1)


def measure_verticality(x):
    """Return about 1 for images with a vertical bar, and −1 for those with a horizontal one."""
    side = x.shape[-1]
    middle = slice(3 * side // 8, 5 * side // 8)
    return float(x[..., middle].mean() - x[..., middle, :].mean()) / (0.3 * 0.75)


def save_images(directory, images):
    directory = Path(directory)
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return directory


def save_extractor(directory):
    """Write a small timm model with random weights, in the hub's layout."""
    import timm

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = timm.create_model("test_resnet")
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.running_var.uniform_(0.5, 1.5)
                module.running_mean.normal_(std=0.1)
                module.weight.data.uniform_(0.5, 1.5)
    timm.models.save_for_hf(model, directory, safe_serialization=True)
    return model.eval()


def save_pixels(path, pixels, **options):
    import imagecodecs  # The device tests use this module, and do not need these libraries.
    import tifffile

    Path(path).parent.mkdir(exist_ok=True)
    if str(path).endswith(".tif"):
        tifffile.imwrite(path, pixels, **options)
    else:
        imagecodecs.imwrite(path, pixels)
    return Path(path)


def read_pixels(path):
    import imagecodecs
    import tifffile

    return tifffile.imread(path) if str(path).endswith(".tif") else imagecodecs.imread(path)


def draw_scenes(count, height=24, width=24, seed=0):
    noise = np.random.default_rng(seed).normal(size=(count, height, width, 3))
    return (0.5 + gaussian_filter(noise, (0, 1, 1, 0.5)) / 2).clip(0, 1)


def add_haze(x):
    return 0.5 * gaussian_filter(x, (0, 0.7, 0.7, 0)) + [0.3, 0.35, 0.45]


def convert_to_batch(x):
    return torch.tensor(x).float().permute(0, 3, 1, 2)


def save_scenes(directory, images):
    Path(directory).mkdir(exist_ok=True)
    for i, x in enumerate(images):
        Image.fromarray((255 * x).round().astype("uint8")).save(Path(directory, f"{i}.png"))
    return Path(directory)


def read_scene(path):
    return np.array(Image.open(path)) / 255
