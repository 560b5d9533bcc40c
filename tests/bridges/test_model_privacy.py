"""No stored tensor holds a training sample, or a value that belongs to fewer than 5 rows."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import IMAGE_METHODS
from synthetic_images import draw_textures

import bridgematch as bm
from bridgematch.bridges.mixture import MixtureModel
from bridgematch.conf_files import compose_option, list_options
from bridgematch.io.model_file import read_model

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
ROW_COUNT = 200
RNG = np.random.default_rng(0)
SOURCE, TARGET = RNG.standard_t(3, (2, ROW_COUNT, 2)) + 0.3
WIDE_SOURCE, WIDE_TARGET = RNG.standard_t(3, (2, ROW_COUNT, 8))
LABELS, DOSES = np.arange(ROW_COUNT) % 2, RNG.uniform(1, 9, ROW_COUNT)
WEIGHTS = RNG.lognormal(0, 0.7, ROW_COUNT)
TINY = {"width": 8, "depth": 1, "steps": 4, "pairs": 64, "iterations": 1, "batch_size": 32}
TINY |= {"solver_steps": 2, "blocks": 1, "block": 32}


def create_table(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "salary": rng.lognormal(10, 0.2, ROW_COUNT).round(-2),
        "uniform": rng.uniform(3, 7, ROW_COUNT),
        "fraction": rng.beta(2, 2, ROW_COUNT),
        "cost": rng.lognormal(5, 1, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.5),
        "skewed": rng.lognormal(0, 2, ROW_COUNT),
    }
    return pd.DataFrame(columns)


TABLES = create_table(1), create_table(2)
MIXTURE_CASES = {
    "many_components": (SOURCE, TARGET, {"components": 60, "eps": 0.02, "steps": 100}),
    "few_source_rows": (SOURCE[:12], TARGET, {"components": 20, "eps": 0.02}),
    "diagonal": (WIDE_SOURCE, WIDE_TARGET, {"covariance": "diagonal", "components": 30}),
    "shared": (WIDE_SOURCE, WIDE_TARGET, {"covariance": "shared", "components": 30}),
    "principal": (WIDE_SOURCE, WIDE_TARGET, {"covariance": "principal", "components": 30}),
    "pca": (WIDE_SOURCE, WIDE_TARGET, {"pca": 3, "standardise": True, "components": 30}),
    "noise": ("noise", TARGET, {"components": 30}),
    "plane_lattice": (SOURCE, TARGET, {"beta": 1, "potential": "lattice", "steps": 1}),
    "line_lattice": (SOURCE[:, :1], TARGET[:, :1], {"beta": 1, "potential": "lattice"}),
    "martingale": (SOURCE[:, :1], 3 * TARGET[:, :1] - 0.6, {"beta": 0}),
    "weighted_lattice": (
        SOURCE,
        TARGET,
        {"beta": 1, "potential": "lattice", "steps": 1, "weights": (WEIGHTS, WEIGHTS)},
    ),
    "unbalanced": (SOURCE, TARGET, {"unbalanced": True}),
    "weighted_growth": (SOURCE, TARGET, {"unbalanced": True, "weights": (WEIGHTS, WEIGHTS)}),
    "known_growth": (SOURCE, TARGET, {"growth": (np.log(WEIGHTS), None), "components": 30}),
    "classes": (SOURCE, TARGET, {"condition": (LABELS, LABELS), "components": 20}),
    "one_model": (SOURCE, TARGET, {"condition": (LABELS, LABELS), "one_model": True}),
    "covariate": (SOURCE, TARGET, {"covariates": (DOSES, DOSES)}),
    "table": (*TABLES, {}),
    "weighted_table": (*TABLES, {"weights": (WEIGHTS, WEIGHTS)}),
    "unstandardised_table": (*TABLES, {"standardise": False}),
    "paired": (SOURCE, TARGET, {"method": "sf2m", "paired": True, "width": 8, "depth": 1}),
}


def list_coordinates(bridge, samples):
    """Return the training rows in every coordinate system that the model stores points in."""
    systems = []
    for time, x in samples.items():
        systems += [x, x := bridge.encode(x)]
        for segment in bridge.piecewise_model.iterate_segments():
            systems.append(z := segment.transform.forward(x, time))
            if isinstance(model := segment.model, MixtureModel) and model.reverse_process:
                y = model.potential.invert_bass_map(time, z)
                systems.append(model.reverse_process.scaling.forward(y, 1 - time))
        systems += [(x - growth.mean) / growth.scale for growth, *_ in bridge.growth_models]
    return systems


def find_rare_values(samples):
    columns = (column.unique(return_counts=True) for column in torch.cat(samples).T)
    return torch.cat([values[counts < 5] for values, counts in columns])


def find_leaks(bridge, source, target, path, covariates=()):
    """Return the names of the stored tensors and header numbers that match training data."""
    bridge.save(path)
    header, tensors = read_model(path)
    numbers = []
    json.loads(json.dumps(header), parse_float=lambda text: numbers.append(float(text)))
    tensors["header"] = torch.tensor(numbers, dtype=torch.float64)
    samples = {
        time: torch.tensor(np.asarray(x, float))
        for time, x in enumerate((source, target))
        if not isinstance(x, str)
    }
    rare_values = torch.cat([find_rare_values(list(samples.values())), torch.tensor(covariates)])
    # Half of a positive column's minimum, used as its lower bound, would reveal that minimum.
    fractional_values = rare_values[rare_values != rare_values.round()]
    rare_values, leaks = torch.cat([rare_values, fractional_values / 2]), []
    systems = list_coordinates(bridge, samples)
    for name, tensor in tensors.items():
        values = tensor.double().clamp(-1e100, 1e100)
        leaks += [name] * bool(torch.isclose(values.view(-1, 1), rare_values, 1e-10, 0).any())
        for rows in systems:
            width = rows.shape[1]
            if tensor.numel() and (width == 1 or tensor.shape[-1:] == (width,)):
                distances = (values.view(-1, 1, width) - rows).abs().amax(2)
                leaks += [name] * bool(distances.min() < (1e-4 if width > 1 else 2e-6))
    return sorted(set(leaks))


@pytest.mark.parametrize("case", MIXTURE_CASES)
def test_no_option_stores_training_data(case, tmp_path):
    source, target, settings = MIXTURE_CASES[case]
    bridge = bm.fit(source, target, check=False, **{"steps": 5} | settings)
    assert find_leaks(bridge, source, target, tmp_path / "model", DOSES) == []


@pytest.mark.parametrize("method", sorted(set(list_options("method")) - IMAGE_METHODS - {"series"}))
def test_no_method_stores_training_data(method, tmp_path):
    defaults = compose_option("method", method)
    settings = {key: value for key, value in TINY.items() if key in defaults}
    source = "noise" if method == "fm" else TABLES[0]
    bridge = bm.fit(source, TABLES[1], method, check=False, **settings)
    assert find_leaks(bridge, source, TABLES[1], tmp_path / "model") == []


@pytest.mark.parametrize("method, settings", [("asbm", {"extractor": None}), ("patch_map", {})])
def test_no_image_method_stores_training_images(method, settings, tmp_path):
    source, target = (draw_textures(8, seed, side=8).double() for seed in (0, 1))
    bridge = bm.fit(source, target, method, steps=2, width=8, depth=1, check=False, **settings)
    bridge.save(tmp_path / "model")
    scaling = bridge.first_segment.scaling
    images = torch.cat([source, target, scaling.forward(source, 0.0), scaling.forward(target, 1.0)])
    stored = torch.cat([x.flatten().double() for x in read_model(tmp_path / "model")[1].values()])
    assert torch.cdist(stored.unfold(0, 8, 1), images.flatten(0, 2)).min() > 1e-3  # rows of pixels
