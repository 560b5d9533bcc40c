"""Measure each GPU target: python scripts/gpu_check.py [JOB ...] --images DIRECTORY

tests      the tests that run on the device
unet       images per second of a 35.7M-parameter U-Net, beside an eager training loop
mlp        steps per second of a small MLP, with and without CUDA graphs
auto       whole fits with device="auto", beside the CPU
translate  wild → cat in five minutes, from DIRECTORY/{train,val}/{wild,cat}
"""

import argparse
import subprocess
import sys
import time
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DModel
from lightning.pytorch import Callback

import bridgematch as bm
from bridgematch.maths.couplings import ExactCoupling
from bridgematch.research.benchmarks.features import sample_latent_clusters

ROOT = Path(__file__).parents[1]


def read_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(Callback):
    """Measures steps per second, ignoring the first quarter, which includes any compilation."""

    def __init__(self) -> None:
        self.records: list[tuple[int, float]] = []

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        self.records.append((trainer.global_step, read_clock()))

    @property
    def steps_per_second(self) -> float:
        (first_step, start), (last_step, end) = (
            self.records[len(self.records) // 4],
            self.records[-1],
        )
        return (last_step - first_step) / (end - start)


def measure_fit_rate(*arguments: Any, **settings: Any) -> float:
    timer = StepTimer()
    bm.fit(*arguments, callbacks=timer, steps_per_execution=50, check=False, **settings)
    return timer.steps_per_second


def create_unet(width: int) -> UNet2DModel:
    """At a width of 128, this has the size of the U-Net in TorchCFM's CIFAR-10 example."""
    return UNet2DModel(
        block_out_channels=(width, 2 * width, 2 * width, 2 * width),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=width // 2,
        norm_num_groups=width // 4,
    )


def measure_eager_rate(unet: UNet2DModel, images: torch.Tensor, size: int, steps: int) -> float:
    """Time that example's protocol: float32, exact OT at each step, and the average in a loop."""
    average, optimiser = deepcopy(unet), torch.optim.Adam(unet.parameters(), 2e-4)
    timestamps = []
    for _ in range(steps + 1):
        x_0, x_1 = images[:, torch.randint(images.shape[1], (size,))].to(unet.device)
        source_indices, target_indices = ExactCoupling()(x_0, x_1)
        x_0, x_1, t = x_0[source_indices], x_1[target_indices], torch.rand(size, device=unet.device)
        velocity = unet(x_0.lerp(x_1, t.view(-1, 1, 1, 1)), t).sample
        optimiser.zero_grad()
        (velocity - (x_1 - x_0)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimiser.step()
        for old, new in zip(average.state_dict().values(), unet.state_dict().values(), strict=True):
            old.copy_(0.9999 * old + 0.0001 * new)
        timestamps.append(time.perf_counter())
    return (steps - steps // 4) / (timestamps[-1] - timestamps[steps // 4])


def run_tests(options: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--device={options.device}"]
    # The other tests' modules may import libraries that the device tests do not need.
    command += ["--continue-on-collection-errors", "--maxprocesses=12"]
    print("tests: exit status", subprocess.run(command, cwd=ROOT).returncode)


def compare_unet(options: argparse.Namespace) -> None:
    width, size, steps = (8, 2, 4) if options.small else (128, 128, 60)
    unet, images = create_unet(width), torch.rand(2, 8 * size, 3, 32, 32)
    settings = {"precision": "bf16", "compile": not options.small, "cuda_graphs": True, "clip": 1.0}
    settings |= {"batch_size": size, "steps": 51 + steps, "blocks": 2, "solver_steps": 1}
    tuned = measure_fit_rate(*images, "otcfm", network=unet, device=options.device, **settings)
    eager = measure_eager_rate(unet.to(options.device), images, size, steps)
    print(f"unet: {size * tuned:.0f} images/s, eager {size * eager:.0f}: {tuned / eager:.1f}×")


def compare_mlp(options: argparse.Namespace) -> None:
    toys = [bm.sample_toy(name, 10_000) for name in ("moons", "8gaussians")]
    settings = {"steps": 100 if options.small else 1000, "device": options.device}
    for optimiser, precondition in (("SOAP", True), ("AdamW", False)):
        eager, replayed = (
            measure_fit_rate(*toys, "icfm", precondition=precondition, cuda_graphs=on, **settings)
            for on in (False, True)
        )
        print(
            f"mlp, {optimiser}: {replayed:.0f} steps/s, eager {eager:.0f}: {replayed / eager:.1f}×"
        )


def compare_devices(options: argparse.Namespace) -> None:
    count, steps = (200, 2) if options.small else (10_000, 200)
    toys = [bm.sample_toy(name, count) for name in ("moons", "8gaussians")]
    wide = [sample_latent_clusters(count, 512, seed) for seed in (0, 1)]
    for method, data in (("light_sbb", toys), ("icfm", toys), ("sf2m", toys), ("icfm", wide)):
        seconds = []
        for device in ("cpu", "auto"):
            start = read_clock()
            bm.fit(*data, method, device=device, steps=steps, check=False)
            seconds.append(f"{device} {read_clock() - start:.1f} s")
        print(f"auto, {method} in {data[0].shape[1]} dimensions:", ", ".join(seconds))


def translate_images(options: argparse.Namespace) -> None:
    if options.images is None:
        print("translate: skipped, since --images is not given.")
        return
    command, images = [sys.executable, "-m", "bridgematch"], options.images
    shared = [f"device={options.device}", "overwrite=true"]
    training = [f"data.source={images}/train/wild", f"data.target={images}/train/cat"]
    training += ["data.size=32", f"time_budget={10 if options.small else 300}"]
    training += ["method=asbm", "method.backward=false", "method.cuda_graphs=true"]
    training += [] if options.small else ["method.precision=bf16"]
    subprocess.run(
        [*command, "train", "data=images", *training, f"output={options.output}", *shared],
        check=True,
    )
    validation = f"source={images}/val/wild", f"target={images}/val/cat"
    subprocess.run(
        [*command, "evaluate", f"model={options.output}", *validation, *shared], check=True
    )


JOBS = {
    "tests": run_tests,
    "unet": compare_unet,
    "mlp": compare_mlp,
    "auto": compare_devices,
    "translate": translate_images,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="by default, all")
    parser.add_argument("--images", type=Path, help="the AFHQ directory")
    parser.add_argument(
        "--output", default="runs/gpu_check", help="the translation's run directory"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a dry run")
    options = parser.parse_args()
    warnings.simplefilter("ignore", bm.FitWarning)
    for job in options.jobs or JOBS:
        JOBS[job](options)


if __name__ == "__main__":
    main()
