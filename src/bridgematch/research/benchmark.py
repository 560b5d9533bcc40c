"""Run a benchmark suite, and write its results, its table and its figure."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from bridgematch.conf_files import compose_option, list_options
from bridgematch.errors import InputError, lookup_option
from bridgematch.evaluation.plots.style import save_figure
from bridgematch.evaluation.report import FIGURE_NAMES
from bridgematch.io.atomic import write_bytes_atomically
from bridgematch.research.batch import Case, describe_environment, run_cases
from bridgematch.research.batch_directory import BatchSettings, open_batch_directory
from bridgematch.research.benchmarks import (
    cells,
    conditions,
    coupling,
    guard,
    images,
    left_out,
    maps,
    populations,
    real,
    scaling,
    speed,
    toys_2d,
    truth,
)
from bridgematch.research.benchmarks.suite import Row, Suite, SuiteSettings
from bridgematch.runs.job import Job
from bridgematch.runs.outputs import RESULTS_TABLE_NAME, write_json
from bridgematch.runs.result_tables import format_means_table, write_results
from bridgematch.runtime.randomness import fork_global_rng
from bridgematch.schema import Config, ExpandedPath, OneOrMany, Seed

ENVIRONMENT_NAME = "environment.json"
SUITES = {
    "2d": toys_2d.TABLE,
    "beta": toys_2d.BETA,
    "coupling": coupling.COUPLING,
    "shapes": toys_2d.SHAPES,
    "cells": cells.CELLS,
    "populations": populations.POPULATIONS,
    "left_out": left_out.LEFT_OUT,
    "conditions": conditions.CONDITIONS,
    "real": real.REAL,
    "truth": truth.TRUTH,
    "maps": maps.MAPS,
    "guard": guard.GUARD,
    "images": images.IMAGES,
    "emoji": images.IMAGES,
    "haze": images.IMAGES,
    "speed": speed.SPEED,
    "scaling": scaling.SCALING,
}


class BenchmarkSettings(BatchSettings):
    """The keys of `benchmark`. One that is not null replaces the suite's key of the same name."""

    methods: OneOrMany[str] | None
    seeds: OneOrMany[Seed] | None
    cells: ExpandedPath | None
    courses: ExpandedPath | None
    images: ExpandedPath | None
    maps: ExpandedPath | None


def run_suite(job: Job) -> None:
    """Run the cases of a `benchmark` job that are not cached, and report on all of its cases."""
    settings = BenchmarkSettings.from_known_keys(job.config)
    overrides = settings.model_dump(include=set(SuiteSettings.model_fields), exclude_none=True)
    suite_settings = SuiteSettings.from_values(job.config["suite"] | overrides, "suite.")
    name, suite = suite_settings.name, lookup_option("suite", suite_settings.name, SUITES)
    custom_methods = _compose_custom_methods(suite_settings.methods or (), job.config_directories)
    if not (
        cases := suite.build_cases(suite_settings.replace_values(custom_methods=custom_methods))
    ):
        raise InputError(f"suite={name} has no case for these methods and tasks.")
    output_names = [RESULTS_TABLE_NAME, ENVIRONMENT_NAME, f"{name}.png"]
    output_names += [f"{run}_{figure}" for run in suite_settings.runs for figure in FIGURE_NAMES]
    with open_batch_directory(job, name, cases, output_names) as (directory, tracker):
        environment = describe_environment()
        write_json(directory / ENVIRONMENT_NAME, environment)
        if suite.prepare_inputs:
            suite.prepare_inputs(cases, directory)
        run_case = partial(_run_case, suite, job, directory)
        rows = run_cases(run_case, cases, directory, settings.workers, suite.isolated)
        results = pd.DataFrame(
            {key: case[key] for key in (*suite.group_keys, "seed")} | row
            for case, row in zip(cases, rows, strict=True)
        )
        if suite.combine_results:
            results = suite.combine_results(results)
        if suite.format_report:
            table = suite.format_report(results, suite_settings)
        else:
            table = format_means_table(results, suite.group_keys)
        write_bytes_atomically(table_path := directory / RESULTS_TABLE_NAME, table.encode())
        files = [write_results(directory, results), table_path, directory / ENVIRONMENT_NAME]
        figures = []
        if suite.plot_results:
            figures.append(save_figure(suite.plot_results(results), directory / f"{name}.png"))
        if tracker:
            tracker.log_result_table(results)
            tracker.log_results(environment, figures, files, "benchmark")
    print(f"{table}\nThe results are in {directory}")


def _compose_custom_methods(names: Sequence[str], directories: Sequence[Path]) -> dict[str, Config]:
    """Return the config of each of `names` that is a method in the user's config directories."""
    custom_names = list_options("method", directories).keys() - list_options("method").keys()
    return {n: compose_option("method", n, None, directories) for n in names if n in custom_names}


def _run_case(suite: Suite, job: Job, directory: Path, case: Case) -> Row:
    """Run one case in a worker, after instantiating the parts of a custom method."""
    if "method_config" in case:
        config = {"method": case["method_config"]}
        with fork_global_rng(case["seed"], "own parts"):  # `train` derives the same seed.
            objects = replace(job, config=config).instantiate_targets(config)
        case = case | {"method_config": objects["method"]}
    return suite.run_case(case, directory) if suite.uses_directory else suite.run_case(case)
