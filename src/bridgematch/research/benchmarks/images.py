"""Image translation: between classes, between emoji styles, and from degraded scenes."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn

from bridgematch.api import train_segments
from bridgematch.bridges.bridge import Bridge
from bridgematch.conf_files import compose_option
from bridgematch.config import compose_fit_config
from bridgematch.data.sources.images import ImageSource
from bridgematch.data.splits import DataSplit
from bridgematch.errors import InputError, lookup_option
from bridgematch.evaluation.metrics.image_networks import load_extractor
from bridgematch.evaluation.metrics.images import compute_image_metrics
from bridgematch.evaluation.plots.images import plot_image_figures
from bridgematch.evaluation.plots.style import save_figure
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.methods.pipeline.image_defaults import select_framing, select_image_default
from bridgematch.methods.pipeline.latent_cache import LatentCache, get_default_cache_directory
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.scenes import write_degraded_scenes
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    measure_seconds,
    select_clock,
)
from bridgematch.runtime.devices import resolve_device
from bridgematch.runtime.randomness import fork_global_rng


def _build_cases(suite: SuiteSettings) -> list[Case]:
    if suite.images is None:
        raise InputError(
            "Give images=DIRECTORY, with the files that docs/reference/images.md describes."
        )
    shared = (suite.shared or {}) | {
        "images": str(suite.images.absolute()),
        "device": suite.device,
    }
    return [
        shared | lookup_option("run", name, suite.runs) | {"run": name, "seed": seed}
        for name in suite.methods or suite.runs
        for seed in suite.seeds
    ]


def _run_case(case: Case, directory: Path) -> Row:
    with TemporaryDirectory() as temporary_directory:
        data, ground_truth = dict(case["data"]), None
        if "degradation" in case:
            archive_path = Path(case["images"], "eurosat.zip")
            files, ground_truth = write_degraded_scenes(
                archive_path, case["degradation"], data["paired"], temporary_directory
            )
            data |= files
        for endpoint in ("source", "target"):
            data[endpoint] = (
                "noise" if data[endpoint] == "noise" else Path(case["images"], data[endpoint])
            )
        source = ImageSource.from_values(compose_option("data", "images", data))
        keywords = {key: case[key] for key in ("seed", "device", "preset", "codec") if key in case}
        cache = LatentCache(get_default_cache_directory() if case.get("cached") else None)

        def fit_bridge() -> tuple[Bridge, DataSplit]:
            method, settings = case.get("method"), keywords | case.get("settings", {})
            if not case.keys() & {"method", "codec"}:
                default = select_image_default(source)
                assert default is not None
                method, settings = (
                    default.method,
                    default.settings | settings | {"codec": default.codec},
                )
            fit_config = compose_fit_config(
                method, settings, source.paired, has_images=True, cache=cache
            )
            dataset = select_framing(source, fit_config).load(case["seed"])
            pipeline = FitPipeline(dataset.train, fit_config)
            return train_segments(pipeline, lambda _: fit_config.trainer_factory), dataset

        device = resolve_device(case["device"])
        (bridge, dataset), seconds = measure_seconds(fit_bridge, select_clock(case["device"]))
    if ground_truth:
        dataset = replace(dataset, test=replace(dataset.test, snapshots=ground_truth, paired=True))

    features = load_extractor(case["extractor"], device) if case.get("extractor") else None
    metrics, y = compute_image_metrics(
        bridge, dataset, case["seed"], features, case["data"].get("aligned", False)
    )
    for name, figure in plot_image_figures(bridge, dataset.test, case["seed"]).items():
        save_figure(figure, directory / f"{case['run']}_{name}.png")
    row = {key: value for key, value in metrics.items() if key not in ("rows", "held_out")}
    row["worse_than_input"] = len(row["worse_than_input"])
    if "target_label" in case["data"]:
        row = _compute_class_metrics(dataset, data["target"], case["data"]["target_label"], y) | row
    return row | {"eps": bridge.settings.get("eps"), "fit_seconds": seconds}


def _compute_class_metrics(dataset: DataSplit, path: str, label: int, y: Tensor) -> Row:
    """Return the fraction of outputs `y` in class `label`, and input–output correlations."""
    classifier = _train_classifier(path, dataset)
    with torch.no_grad():
        row = {
            name: float((classifier(x).argmax(1) == label).float().mean())
            for name, x in (("target_class", y), ("target_class_real", dataset.test.x_1))
        }
    if not dataset.test.noise_source:
        input_values, output_values = _measure_attributes(dataset.test.x_0), _measure_attributes(y)
        row |= {
            f"{k}_correlation": float(np.corrcoef(input_values[k], output_values[k])[0, 1])
            for k in input_values
        }
    return row


def _train_classifier(path: str, dataset: DataSplit) -> nn.Module:
    """Train a small CNN on all ten classes, excluding the held-out images."""
    with np.load(path) as arrays:
        x, labels = (
            torch.tensor(arrays["images"]).permute(0, 3, 1, 2) / 255,
            torch.tensor(arrays["labels"]).long(),
        )
    held_out_names = {
        name for s in dataset.test.snapshots for name in getattr(s.samples, "names", ())
    }
    indices = torch.tensor([i for i in range(len(x)) if f"{i:05}.png" not in held_out_names])
    with fork_global_rng("classifier"):
        layers = [
            nn.Conv2d(1, 32, 5, 2),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, 2),
            nn.ReLU(),
            nn.Flatten(),
        ]
        network = nn.Sequential(
            *layers, nn.Dropout(0.3), nn.Linear(1600, 128), nn.ReLU(), nn.Linear(128, 10)
        )
        optimiser, steps = torch.optim.AdamW(network.parameters()), 2500
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.005, total_steps=steps)
        for batch in indices[torch.randint(len(indices), (steps, 64))]:
            optimiser.zero_grad()
            nn.functional.cross_entropy(
                network(x[batch].roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))), labels[batch]
            ).backward()
            optimiser.step()
            schedule.step()
    return network.eval()


def _measure_attributes(x: Tensor) -> dict[str, Tensor]:
    """Return the brightness, slant and stroke thickness of each image, each of shape (n,)."""
    x = x.mean(1)
    mass = x / x.sum((1, 2), keepdim=True)
    rows, columns = torch.arange(x.shape[1])[:, None], torch.arange(x.shape[2])
    offset_y, offset_x = (v - (mass * v).sum((1, 2), keepdim=True) for v in (rows, columns))
    outline = x.diff(dim=1).abs().sum((1, 2)) + x.diff(dim=2).abs().sum((1, 2))
    return {
        "brightness": x.mean((1, 2)),
        "slant": (mass * offset_y * offset_x).sum((1, 2)) / (mass * offset_y**2).sum((1, 2)),
        "thickness": x.sum((1, 2)) / outline,
    }


IMAGES = Suite(_build_cases, _run_case, ("run",), uses_directory=True)
