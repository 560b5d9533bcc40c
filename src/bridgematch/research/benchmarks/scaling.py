"""How the time and memory of conditioning, sampling, series and images grow with the sample count.

Each feature is one Python call and the equivalent command, on the same synthetic files.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

from bridgematch.api import fit, fit_course
from bridgematch.data.toys import draw_shapes
from bridgematch.errors import FitWarning, lookup_option
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.features import run_command
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    measure_seconds,
    select_clock,
)
from bridgematch.series import fit_series

CLASS_COUNT, PATH_LENGTH, SAMPLES_PER_IMAGE = 3, 21, 10
FIT_STEPS, IMAGE_STEPS = 300, 20  # Short fits leave the work that depends on the sample count.


@dataclass(frozen=True)
class Workload:
    """Synthetic data of `count` samples in `dim` dimensions, with a directory for its files."""

    count: int
    dim: int
    seed: int
    device: str
    directory: Path

    @cached_property
    def labels(self) -> np.ndarray:
        """The class of each sample, (count,)."""
        return np.arange(self.count) % CLASS_COUNT

    @cached_property
    def samples(self) -> np.ndarray:
        """One unit Gaussian for each class, (count, dim)."""
        return self._sample_normal(self.dim) + 3 * self.labels[:, None]

    @cached_property
    def paths(self) -> np.ndarray:
        """Random walks, (count, PATH_LENGTH, 1)."""
        return self._sample_normal(PATH_LENGTH, 1).cumsum(1)

    @cached_property
    def maturities(self) -> dict[float, np.ndarray]:
        """The centred marginals (count, 1) of `paths` at three times."""
        marginals = {float(step): self.paths[:, step] for step in (1, 8, PATH_LENGTH - 1)}
        return {time: x - x.mean() for time, x in marginals.items()}

    def write_files(self) -> None:
        """Write every input of the commands, unless an earlier case has."""
        directory = self.directory
        if (directory / "samples.npy").exists():
            return
        for shape_name in ("discs", "crosses"):
            (directory / shape_name).mkdir(parents=True, exist_ok=True)
            for index, image in enumerate(draw_shapes(shape_name, self.count // SAMPLES_PER_IMAGE)):
                Image.fromarray(image).save(directory / shape_name / f"{index}.png")
        frame = pd.DataFrame(self.samples).add_prefix("x").assign(label=self.labels)
        frame.to_csv(directory / "labelled.csv", index=False)
        arrays = {f"maturity{index}": x for index, x in enumerate(self.maturities.values())}
        arrays |= {"paths": self.paths, "noise": self._sample_normal(self.dim)}
        arrays |= {"mask": np.arange(self.dim) == 0, "samples": self.samples}
        for name, array in arrays.items():
            np.save(directory / f"{name}.npy", array)

    def _sample_normal(self, *shape: int) -> np.ndarray:
        return np.random.default_rng(self.seed).normal(size=(self.count, *shape))


class Feature(NamedTuple):
    """A feature's Python call and its command, in which {0} is the workload's directory.

    Attributes:
        call: takes the workload and the fitted model.
        command: the arguments of `bridgematch`, without `output`.
        model: the feature in `FEATURES` whose call fits the model, if one is needed.
    """

    call: Callable[[Workload, Any], Any]
    command: str
    model: str | None = None


def _fit_flow(method: str, workload: Workload, **settings: Any) -> Any:
    settings |= {"steps": FIT_STEPS, "device": workload.device}
    return fit("noise", workload.samples, method, **settings)


def _fit_images(workload: Workload, _: None) -> Any:
    source, target = workload.directory / "discs", workload.directory / "crosses"
    return fit(source, target, "asbm", extractor=None, steps=IMAGE_STEPS, device=workload.device)


def _inpaint_samples(workload: Workload, bridge: Any) -> Any:
    mask = np.load(workload.directory / "mask.npy")
    return bridge.generate(workload.count, observed=workload.samples, mask=mask)


def _estimate_log_prob(workload: Workload, bridge: Any) -> Any:
    def compute_source_log_prob(z: torch.Tensor) -> torch.Tensor:
        return torch.distributions.Normal(0, 1).log_prob(torch.as_tensor(z)).sum(1)

    return bridge.log_prob(workload.samples, compute_source_log_prob, estimator="hutchinson")


def _translate_images(workload: Workload, bridge: Any) -> Any:
    images = draw_shapes("discs", workload.count // SAMPLES_PER_IMAGE)
    return bridge.transport(torch.tensor(images)[:, None] / 255)


TRAIN_FLOW = f"train data=files data.source=noise method.steps={FIT_STEPS} data.target={{0}}/"
GENERATE = "transport input=noise samples={1} "
FEATURES = {
    "fit_icfm": Feature(lambda w, _: _fit_flow("icfm", w), TRAIN_FLOW + "samples.npy method=icfm"),
    "fit_conditional": Feature(
        lambda w, _: _fit_flow("icfm", w, condition=(None, w.labels)),
        TRAIN_FLOW + "labelled.csv method=icfm data.condition=label",
    ),
    "fit_meanflow": Feature(
        lambda w, _: _fit_flow("meanflow", w), TRAIN_FLOW + "samples.npy method=meanflow"
    ),
    "fit_series": Feature(
        lambda w, _: fit_series(w.paths, steps=FIT_STEPS, device=w.device),
        f"train data=series data.file={{0}}/paths.npy method.steps={FIT_STEPS}",
    ),
    "fit_martingale": Feature(
        lambda w, _: fit_course(w.maturities, beta=0, device=w.device),
        "train data=course data.files=[{0}/maturity0.npy,{0}/maturity1.npy,{0}/maturity2.npy] "
        "data.times=[1,8,20] method.beta=0",
    ),
    "fit_asbm": Feature(
        _fit_images,
        "train data=images data.source={0}/discs data.target={0}/crosses method=asbm "
        f"method.extractor=null method.steps={IMAGE_STEPS}",
    ),
    "meanflow": Feature(lambda w, m: m.generate(w.count), GENERATE, "fit_meanflow"),
    "time_grid": Feature(
        lambda w, m: m.generate(w.count, time_grid="uniform", solver_steps=4),
        GENERATE + "time_grid=uniform solver_steps=4",
        "fit_icfm",
    ),
    "dopri5": Feature(
        lambda w, m: m.generate(w.count, solver="dopri5", atol=1e-5, rtol=1e-5),
        GENERATE + "solver=dopri5 atol=1e-5 rtol=1e-5",
        "fit_icfm",
    ),
    "guidance": Feature(
        lambda w, m: m.generate(w.count, condition=1, guidance=2.0),
        GENERATE + "condition=1 guidance=2",
        "fit_conditional",
    ),
    "inpainting": Feature(
        _inpaint_samples, GENERATE + "observed={0}/samples.npy mask={0}/mask.npy", "fit_icfm"
    ),
    "likelihood": Feature(
        _estimate_log_prob,
        "evaluate source={0}/noise.npy target={0}/samples.npy bits_per_dim=true "
        "estimator=hutchinson",
        "fit_icfm",
    ),
    "series": Feature(
        lambda w, m: m.generate(w.count, length=PATH_LENGTH),
        GENERATE + f"length={PATH_LENGTH}",
        "fit_series",
    ),
    "asbm": Feature(_translate_images, "transport input={0}/discs", "fit_asbm"),
}
OUTPUT_NAMES = {"train": "run", "evaluate": "metrics.json", "transport": "output.npy"}


def _build_cases(suite: SuiteSettings) -> list[Case]:
    names = suite.methods or list(FEATURES)
    for name in names:
        lookup_option("feature", name, FEATURES)
    cases = build_case_grid(suite, method=names)
    return [case | {"rows": count, "dim": dim} for case in cases for count, dim in suite.sizes]


def _run_case(case: Case, directory: Path) -> Row:
    feature, count = FEATURES[case["method"]], case["rows"]
    directory = directory.absolute() / "inputs" / f"{count}x{case['dim']}-{case['seed']}"
    workload = Workload(count, case["dim"], case["seed"], case["device"], directory)
    workload.write_files()
    arguments = feature.command.format(directory, count).split()
    output_name = "images" if case["method"] == "asbm" else OUTPUT_NAMES[arguments[0]]
    arguments += [f"output={output_name}", f"device={workload.device}"]
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        model = feature.model and FEATURES[feature.model].call(workload, None)
        clock = select_clock(workload.device)
        seconds = measure_seconds(lambda: feature.call(workload, model), clock)[1]
    if model:
        model.save(model_path := directory / f"{case['method']}.safetensors")
        arguments.append(f"model={model_path}")
    command = run_command(*arguments)
    return {"python_seconds": seconds} | {f"command_{key}": x for key, x in command.items()}


SCALING = Suite(_build_cases, _run_case, ("method", "rows"), uses_directory=True)
