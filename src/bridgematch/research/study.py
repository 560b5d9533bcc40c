"""Runs error-accumulation experiments, and writes their figures and tables."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import pandas as pd

from bridgematch.conf_files import compose_option
from bridgematch.errors import InputError, lookup_option
from bridgematch.evaluation.plots.style import FOREGROUND_COLOUR, save_figure
from bridgematch.limits import check_element_count
from bridgematch.research.batch import Case, run_cases
from bridgematch.research.batch_directory import BatchSettings, open_batch_directory
from bridgematch.research.studies.chains import EXACT_MODELS, RESAMPLING_POOL_FACTOR, run_chain
from bridgematch.research.studies.plots import FIGURES, CaseResult, format_perturbation
from bridgematch.runs.job import Job
from bridgematch.runs.outputs import RESULTS_CSV_NAME
from bridgematch.runs.result_tables import write_results
from bridgematch.runs.tracking import WandbTracker
from bridgematch.schema import (
    Config,
    Count,
    Finite,
    NonNegative,
    OneOrMany,
    SampleCount,
    Seed,
    Settings,
)

CASE_KEYS = "model", "algorithm", "remedy", "dim", "eps"  # With the perturbation, they name a case.
CURVE_METRICS = "mean", "variance", "w2", "kl", "tv"


class Experiment(Settings):
    """The keys of a file in conf/experiment. Every combination of the lists is run."""

    name: str
    title: str
    models: OneOrMany[str]
    algorithms: OneOrMany[str]
    remedies: OneOrMany[str]
    dims: OneOrMany[Count]
    noise_levels: OneOrMany[NonNegative] | None = None
    perturbations: OneOrMany[Config]
    mu: Finite
    iterations: Count
    rows: SampleCount
    figure: str
    method: Config | None = None


class StudySettings(BatchSettings):
    """The keys of conf/study.yaml."""

    seed: Seed
    experiment: Config


def run_study(job: Job) -> None:
    """Run the experiment that `job` selects, or each one that it lists, and print a summary."""
    settings = StudySettings.from_known_keys(job.config)
    names = settings.experiment.get("experiments")
    configs = [compose_option("experiment", n) for n in names] if names else [settings.experiment]
    experiments = [Experiment.from_values(config, "experiment.") for config in configs]
    case_groups = [list_study_cases(e, settings.seed, settings.device) for e in experiments]
    cases = [case for group in case_groups for case in group]
    subdirectories = [Path(experiment.name if names else "") for experiment in experiments]
    output_names = [
        str(subdirectory / name)
        for subdirectory, experiment in zip(subdirectories, experiments, strict=True)
        for name in (RESULTS_CSV_NAME, f"{experiment.name}.png")
    ]
    # Exact maps take less time than starting a worker process.
    is_exact = all(case["model"] in EXACT_MODELS for case in cases)
    worker_count = settings.workers or (1 if is_exact else None)
    batch = open_batch_directory(job, settings.experiment["name"], cases, output_names)
    with batch as (directory, tracker):
        results = iter(run_cases(run_chain, cases, directory, worker_count))
        tables, figure_paths = [], []
        for experiment, group, subdirectory in zip(
            experiments, case_groups, subdirectories, strict=True
        ):
            case_results = [(case, next(results)) for case in group]
            tables.append(_build_table(case_results).assign(experiment=experiment.name))
            write_results(directory / subdirectory, tables[-1])
            figure_paths.append(_write_figure(experiment, case_results, directory / subdirectory))
        table = pd.concat(tables)
        table_path = write_results(directory, table)
        if tracker:
            _log_curves(tracker, table)
            tracker.log_results({}, figure_paths, [table_path], "study")
    print(_format_last_iteration(table))
    print(f"The figures and {table_path.name} are in {directory}")


def list_study_cases(experiment: Experiment, seed: int, device: str = "cpu") -> list[Case]:
    """Expand an experiment into its cases.

    Args:
        experiment: the lists to combine.
        seed: the seed of every case.
        device: the device that the cases run on.

    Returns:
        One argument of `run_chain` for each combination.
    """
    lookup_option("figure", experiment.figure, FIGURES)
    pool_numel = RESAMPLING_POOL_FACTOR * experiment.rows * max(experiment.dims, default=0)
    check_element_count("The experiment's samples", 4 * pool_numel, "Lower experiment.rows.")
    if "dsbm" in experiment.models and experiment.noise_levels is None:
        raise InputError(
            "The model dsbm needs experiment.noise_levels. Start from experiment=anchored_dsbm."
        )
    shared = experiment.model_dump(include={"iterations", "rows", "figure", "method"})
    shared |= {"seed": seed, "device": device}
    noise_levels: Sequence[float | None] = experiment.noise_levels or [None]
    lists = experiment.models, experiment.algorithms, experiment.remedies, experiment.dims
    cases = []
    for entry in experiment.perturbations:
        mu = experiment.replace_values(mu=entry.get("mu", experiment.mu)).mu  # This validates it.
        perturbation = {key: value for key, value in entry.items() if key != "mu"}
        for values in product(*lists, noise_levels):
            case = dict(zip(CASE_KEYS, values, strict=True))
            cases.append(case | shared | {"mu": mu, "perturbation": perturbation})
    if not cases:
        raise InputError(
            f"One of the lists of experiment={experiment.name} is empty, so there is nothing to "
            "run. Give each list at least one value."
        )
    return cases


def _build_table(case_results: list[CaseResult]) -> pd.DataFrame:
    rows = []
    for case, result in case_results:
        keys = {key: case[key] for key in CASE_KEYS}
        keys["perturbation"] = format_perturbation(case["perturbation"])
        rows += [keys | row for row in result["rows"]]
    return pd.DataFrame(rows)


def _write_figure(experiment: Experiment, case_results: list[CaseResult], directory: Path) -> Path:
    figure = FIGURES[experiment.figure](case_results)
    figure.suptitle(experiment.title, color=FOREGROUND_COLOUR, parse_math=False)
    return save_figure(figure, directory / f"{experiment.name}.png")


def _list_varying_keys(table: pd.DataFrame) -> list[str]:
    return [key for key in ("experiment", "perturbation", *CASE_KEYS) if table[key].nunique() > 1]


def _format_last_iteration(table: pd.DataFrame) -> str:
    last = table[table.iteration == table.groupby("experiment").iteration.transform("max")]
    columns = [*_list_varying_keys(last), "iteration", "marginal", "mean", "std", "w2"]
    return str(last[columns].round(3).to_string(index=False))


def _log_curves(tracker: WandbTracker, table: pd.DataFrame) -> None:
    """Log each metric of each case and marginal as a curve over the iterations."""
    names = table[[*_list_varying_keys(table), "marginal"]].astype(str).agg("/".join, axis=1)
    for iteration, rows in table.assign(curve=names).groupby("iteration"):
        metrics = {
            f"{row.curve}/{key}": getattr(row, key)
            for row in rows.itertuples()
            for key in CURVE_METRICS
        }
        tracker.log_metrics(metrics, int(iteration))
