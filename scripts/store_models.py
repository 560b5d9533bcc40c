"""Write a small model of each kind, and a stopped run, for later releases to open.

Run it for each new format version or kind of model: python scripts/store_models.py tests/stored/vN
Existing files are never rewritten.
"""

import os
import signal
import sys
import warnings
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import bridgematch as bm
from bridgematch.cli.main import main
from bridgematch.data.toys import draw_shapes
from bridgematch.training.iterative import IterativeMatching

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from stored_models import compute_fingerprint


def fit_bridges() -> dict[str, bm.Bridge]:
    a, b = bm.sample_toy("normal", 200), bm.sample_toy("moons", 200)
    dose, kind = np.linspace(0, 1, 200), np.arange(200) % 2
    discs, crosses = (
        torch.tensor(draw_shapes(k, 100, 8))[:, None] / 255 for k in ("discs", "crosses")
    )
    table = pd.DataFrame(
        {"n": (3 * a[:, 0] ** 2).round(), "y": np.exp(a[:, 1]), "kind": kind, "site": "a"}
    )
    wide = np.random.default_rng(0).normal(size=(2, 200, 7)) ** [[[1]], [[3]]]
    small = {"width": 8, "depth": 2, "steps": 100}
    tiny = {"width": 8, "depth": 2, "steps": 20}
    mixture_settings = {"components": 2, "backward": False}
    codec = {"name": "autoencoder", "width": 2, "latents": 3, "steps": 100}
    return {
        "full": bm.fit(a, b, components=3),
        "wide_and_backward": bm.fit(*wide, components=2, covariance="full"),
        "lattice": bm.fit(a, b, beta=1.0, potential="lattice"),
        "martingale": bm.fit(a[:, :1], 3 * np.cbrt(a[:, 1:]), beta=0),
        "growing": bm.fit(a, b, components=2, unbalanced=True),
        "principal": bm.fit(a, b, "light_sb", covariance="principal", standardise=True, pca=2),
        "course_of_classes": bm.fit_course({0: a, 1: b, 3: a}, condition=[kind] * 3),
        "covariate": bm.fit(a, b, condition=(dose, dose)),
        "classes_and_doses": bm.fit(
            a,
            b + (dose * kind)[:, None],
            condition=(None, kind),
            covariates=(None, dose),
            **mixture_settings,
        ),
        "table_in_one_network": bm.fit(
            table, table.assign(y=table.y + kind), "icfm", condition="kind", **small
        ),
        "flow": bm.fit(a, b, "icfm", **small),
        "flow_and_score": bm.fit(a, b, "sf2m", blocks=1, **small),
        "two_way": bm.fit(a, b, "dsbm_imf", iterations=1, pairs=100, **small),
        "paired": bm.fit(a, b, "sf2m", paired=True, **small),
        "optimal_map": bm.fit(a, b, "neural_ot", **small),
        "table": bm.fit(
            table, table.assign(y=np.exp(b[:, 1])), condition=["kind", "site"], components=2
        ),
        "autoencoder": bm.fit(discs, crosses, codec=codec),
        "finished_autoencoder": bm.fit(discs, crosses, codec=codec | {"finish_steps": 20}),
        "patch_map": bm.fit(discs, crosses, "patch_map", patch=8, width=4, depth=1, steps=60),
        "zooming": bm.fit(discs, crosses, "patch_map", zoom=0.75, patch=8, width=4, steps=60),
        "distilled": bm.fit(a, b, "icfm", calls=2, distil_steps=20, **small),
        "local": bm.fit(discs, crosses, "icfm", network="local", patch=4, **small),
        "adversarial": bm.fit(discs, crosses, "asbm", calls=2, extractor=None, **tiny),
        "patch_unet": bm.fit(discs, crosses, "icfm", network="patch_unet", **tiny),
        "dit": bm.fit(discs, crosses, "icfm", network="dit", **tiny),
        "unet": bm.fit(
            discs, crosses, "icfm", network="unet", width=8, depth=1, steps=20, batch_size=8
        ),
    }


def write_stopped_run() -> None:
    np.save("rows.npy", bm.sample_toy("moons", 200))
    regenerate = IterativeMatching._generate_pairs

    def interrupt_and_regenerate(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        return regenerate(*arguments)

    IterativeMatching._generate_pairs = interrupt_and_regenerate
    data = ["data=files", "data.source=rows.npy", "data.target=rows.npy", "data.holdout=0"]
    method = ["method.width=8", "method.steps=60", "method.iterations=2", "method.pairs=100"]
    with suppress(SystemExit):
        main(["train", "method=dsbm_imf", *data, *method, "device=cpu", "output=run"])
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    Path("run/.bridgematch.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", bm.FitWarning)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    with chdir(sys.argv[1]):
        for name, bridge in fit_bridges().items():
            if not Path(f"{name}.safetensors").exists():
                bridge.save(f"{name}.safetensors")
                np.save(f"{name}.npy", compute_fingerprint(bridge))
        if not Path("run").exists():
            write_stopped_run()
