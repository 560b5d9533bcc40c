"""Runs one case of an experiment: a chain of fits, through the same callback as DSBM."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from bridgematch.api import fit
from bridgematch.config import build_perturbation
from bridgematch.errors import FitWarning, lookup_option
from bridgematch.maths.couplings import ExactCoupling
from bridgematch.maths.exact_maps import fit_gaussian_map, fit_quantile_map
from bridgematch.maths.fields import Fields
from bridgematch.maths.losses import DRIFT
from bridgematch.maths.marginal_projection import MARGINAL_PROJECTIONS
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.paths import LinearPath
from bridgematch.maths.perturbations import whiten
from bridgematch.research.batch import Case
from bridgematch.research.studies.maps import DirectMapModule, ExactMapModule, NetworkReset
from bridgematch.research.studies.metrics import measure_marginal
from bridgematch.runtime.devices import resolve_device
from bridgematch.runtime.randomness import create_generator, fork_global_rng
from bridgematch.training.iterative import IterativeMatching, Marginal
from bridgematch.training.matching import MatchingModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.schedules import SCHEDULES
from bridgematch.training.trainer_factory import DEFAULT_STEPS_PER_EXECUTION, TrainerFactory
from bridgematch.training.velocity import VelocityModule

# Each algorithm and remedy, as settings of iterative matching
ALGORITHMS = {
    "reflow": {"schedule": "two_chains", "resample": True},
    "reflow_forward": {"schedule": "forward", "resample": True},
    "resampling": {"schedule": "imf", "resample": True},
    "no_resampling": {"schedule": "imf", "resample": False},
}
REMEDIES = {
    "none": {"anchor": "none", "mix": 0.0},
    "bures": {"anchor": "bures", "mix": 0.0},
    "ot": {"anchor": "ot", "mix": 0.0},
    "mix": {"anchor": "none", "mix": 0.2},
}
EXACT_MODELS = "gaussian", "quantile"
PLOTTED_SAMPLE_COUNTS = {"densities": 10_000, "clouds": 1000}  # by figure
PAPER_OPTIMISATION = Optimisation(steps=400, lr=0.01, batch_size=256, betas=(0.9, 0.999))
RESAMPLING_POOL_FACTOR = 30  # times `rows`, so that resampling rarely repeats a sample


class MarginalRecorder(Callback):
    """Records the metrics of every generated marginal, and the samples that the figure plots."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.rows: list[dict[str, float]] = []
        self.samples: dict[str, list[Any]] = {}

    def on_marginal(self, module: MatchingModule, marginal: Marginal) -> None:
        """Add the row, and any samples, of `marginal`."""
        x, case, index = marginal.samples.double().cpu(), self.case, marginal.time_index
        metrics = measure_marginal(x, case["mu"] * index, case["model"] != "quantile")
        metrics["covariance"] = float(((x - x.mean(0)) * marginal.origins.cpu()).mean())
        self.rows.append({"iteration": marginal.iteration, "marginal": index, **metrics})
        if count := PLOTTED_SAMPLE_COUNTS.get(case["figure"]):
            self.samples[f"{marginal.iteration}/{index}"] = x[:count, :2].round(decimals=3).tolist()


class PaperNetwork(nn.Sequential):
    """The paper's network: two hidden layers of 64 ReLUs, on unnormalised coordinates."""

    def __init__(self, dim: int, takes_time: bool) -> None:
        layers = nn.Linear(dim + takes_time, 64), nn.Linear(64, 64), nn.Linear(64, dim)
        super().__init__(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])

    def forward(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        return super().forward(x if t is None else torch.cat([x, t[:, None]], 1))


def run_chain(case: Case) -> dict[str, Any]:
    """Run all iterations of one case.

    Args:
        case: an element of `list_study_cases`.

    Returns:
        "rows", the metrics of each iteration and marginal, and "samples", the plotted samples under
        the key "ITERATION/MARGINAL".
    """
    settings: dict[str, Any] = {
        **lookup_option("algorithm", case["algorithm"], ALGORITHMS),
        **lookup_option("remedy", case["remedy"], REMEDIES),
    }
    recorder = MarginalRecorder(case)
    (_run_dsbm if case["model"] == "dsbm" else _run_map_chain)(case, settings, recorder)
    return {"rows": recorder.rows, "samples": recorder.samples}


def _sample_marginals(case: Case, count: int) -> Pairs:
    """Return samples with exact moments, on which affine maps match the Gaussian closed forms."""
    generator = create_generator(case["seed"], "study")
    x_0, x_1 = torch.randn(2, count, case["dim"], generator=generator, dtype=torch.float64)
    return Pairs(whiten(x_0), whiten(x_1) + case["mu"], paired=False)


def _run_dsbm(case: Case, settings: dict[str, Any], recorder: MarginalRecorder) -> None:
    settings = settings | {"iterations": case["iterations"], "pairs": case["rows"], "guard": False}
    settings |= {"eps": case["eps"]} if case["eps"] else {"generation": "ode"}
    settings |= {key: case[key] for key in ("seed", "device", "perturbation")}
    settings |= {"steps_per_execution": DEFAULT_STEPS_PER_EXECUTION} | (case["method"] or {})
    source, target = _sample_marginals(case, case["rows"])
    # The marginal error is the subject of the study, so it needs no warning.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        fit(source, target, "dsbm_imf", callbacks=[recorder], **settings)


def _run_map_chain(case: Case, settings: dict[str, Any], recorder: MarginalRecorder) -> None:
    with fork_global_rng(case["seed"]):
        module = lookup_option("model", case["model"], MODULE_FACTORIES)(case)
    iterative_matching = IterativeMatching(
        SCHEDULES[settings["schedule"]],
        case["iterations"],
        case["rows"],
        settings["resample"],
        perturbation=build_perturbation(case["perturbation"]),
        anchor=MARGINAL_PROJECTIONS[settings["anchor"]],
        mix=settings["mix"],
    )
    callbacks = [iterative_matching, recorder]
    if case["model"] not in EXACT_MODELS:
        callbacks.append(NetworkReset())
    TrainerFactory(resolve_device(case["device"])).fit_module(module, callbacks)


def _create_gaussian_module(case: Case) -> MatchingModule:
    return ExactMapModule(fit_gaussian_map, _sample_marginals(case, case["rows"]), case["seed"])


def _create_quantile_module(case: Case) -> MatchingModule:
    count, resamples = case["rows"], ALGORITHMS[case["algorithm"]]["resample"]
    data = _sample_marginals(case, count * (RESAMPLING_POOL_FACTOR if resamples else 1))
    return ExactMapModule(lambda x, y: fit_quantile_map(x[:count], y[:count]), data, case["seed"])


def _create_direct_module(case: Case) -> MatchingModule:
    x_0, x_1 = _sample_marginals(case, case["rows"]).map(Tensor.float)
    # On independent pairs, the regression would learn a constant.
    source_indices, target_indices = ExactCoupling()(x_0, x_1)
    data = Pairs(x_0[source_indices], x_1[target_indices])
    forward, backward = (PaperNetwork(case["dim"], takes_time=False) for _ in range(2))
    return DirectMapModule(forward, backward, data, PAPER_OPTIMISATION, case["seed"])


def _create_velocity_module(case: Case) -> MatchingModule:
    data = _sample_marginals(case, case["rows"]).map(Tensor.float)
    network = PaperNetwork(case["dim"], takes_time=True)
    fields = Fields(network, DRIFT.roles, solver="euler", solver_steps=50)
    return VelocityModule(
        fields, LinearPath(), data, PAPER_OPTIMISATION, DRIFT, ema=0.0, seed=case["seed"]
    )


MODULE_FACTORIES = {
    "gaussian": _create_gaussian_module,
    "quantile": _create_quantile_module,
    "direct": _create_direct_module,
    "velocity": _create_velocity_module,
}
