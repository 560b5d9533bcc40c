"""Leave-one-out evaluation: refit a run without one time, and measure its prediction there."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

from bridgematch.api import train_segments
from bridgematch.bridges.bridge import Bridge
from bridgematch.conf_files import compose_command
from bridgematch.data.snapshots import Marginals
from bridgematch.data.sources.tables import SnapshotSource
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.evaluation.metrics.held_out import Metrics
from bridgematch.evaluation.metrics.leave_one_out import LeaveOneOutTask
from bridgematch.limits import MAX_PLAN_SAMPLE_COUNT
from bridgematch.methods.pipeline.fit_config import FitConfig
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.runs.job import Job
from bridgematch.runs.resuming import merge_stored_config
from bridgematch.runs.run_config import RunConfig
from bridgematch.schema import Config

METRIC_HEADINGS = {
    "w1": "W1 of draws",
    "w1_of_means": "W1 of means",
    "w1_exact_plan": "W1 of exact OT",
    "energy_distance": "energy distance",
    "copy_baseline": "copy baseline",
    "mix_baseline": "mix baseline",
}


def evaluate_left_out_times(
    bridge: Bridge,
    stored_config: Config,
    job: Job,
    leave_out: float | Literal["all"],
    eps_scales: Sequence[float],
    seed: int,
    max_sample_count: int,
) -> tuple[Metrics, str]:
    """Refit a run without each left-out time, for each multiple of its ε.

    Args:
        bridge: The run's model.
        stored_config: The run's configuration.
        job: The `evaluate` command, which gives the device and any custom network.
        leave_out: The time to leave out, or "all" for each intermediate time in turn.
        eps_scales: The multiples of the model's ε to try.
        seed: The seed of the evaluation's draws.
        max_sample_count: The largest number of samples of each snapshot that W1 uses.

    Returns:
        The metrics of the ε with the lowest mean W1, and a report to print.
    """
    eps = bridge.settings.get("eps")
    if not eps and list(eps_scales) != [1]:
        raise UnsupportedError(
            f"method={bridge.settings['name']} has no eps for eps_scales={list(eps_scales)} to "
            "scale. Use method=light_sbb."
        )
    if 2 * max_sample_count > MAX_PLAN_SAMPLE_COUNT:
        raise InputError(
            f"With leave_out, w2_rows is limited to {MAX_PLAN_SAMPLE_COUNT // 2:,}, "
            f"but is {max_sample_count:,}."
        )
    run_config = _load_run_config(stored_config, job)
    marginals, times = _load_marginals(run_config, bridge, leave_out)
    tasks = {time: LeaveOneOutTask(marginals, time, seed, max_sample_count) for time in times}
    baselines = {time: task.compute_baselines() for time, task in tasks.items()}
    trials: list[Metrics] = []
    for eps_scale in eps_scales:
        results = []
        for time, task in tasks.items():
            model = bridge
            if time in bridge.times or eps_scale != 1:
                model = _refit_without(time, marginals, run_config.fit_config, bridge, eps_scale)
            results.append({"left_out": time} | baselines[time] | task.compute_metrics(model))
        means = {key: fmean(result[key] for result in results) for key in METRIC_HEADINGS}
        trial_eps = eps and eps * eps_scale
        trials.append({"left_out": leave_out, "eps": trial_eps, **means, "times": results})
    best = min(trials, key=lambda trial: trial["w1"])
    if len(trials) == 1:
        return best, _format_metrics(best)
    summaries = [{key: trial[key] for key in ("eps", "w1")} for trial in trials]
    report = f"{_format_eps_search(bridge, best, summaries)}\n{_format_metrics(best)}"
    return best | {"tried": summaries}, report


def _load_run_config(stored_config: Config, job: Job) -> RunConfig:
    """Return the run's configuration, on the device of `job` and without `start_from`."""
    defaults = compose_command("train") | {"device": job.config["device"]}
    config = merge_stored_config(defaults, stored_config)
    # A custom network comes from the caller's command line, never from the stored run.
    job = replace(job, config={"method": job.config})
    return RunConfig(job, config | {"start_from": None}, is_stored=True)


def _load_marginals(
    run_config: RunConfig, bridge: Bridge, leave_out: float | Literal["all"]
) -> tuple[Marginals, Sequence[float]]:
    """Return all of the run's snapshots, and the times to leave out."""
    if not isinstance(source := run_config.source, SnapshotSource):
        raise UnsupportedError("leave_out needs a time course. Train with data=course.")
    first_time, *intermediate_times, last_time = bridge.times
    times = intermediate_times if leave_out == "all" else [leave_out]
    if not times:
        raise InputError(f"leave_out=all needs three or more times, not {list(bridge.times)}.")
    if not first_time < times[0] < last_time:
        raise InputError(
            f"leave_out must lie strictly between {first_time:g} and {last_time:g}, "
            f"but is {times[0]:g}."
        )
    if source.file and source.times:  # The file may have times that the run did not train on.
        source = source.replace_values(times=sorted({*source.times, *times}))
    marginals = source.load_marginals(run_config.fit_config.seed)
    if times[0] not in marginals.times:
        raise InputError(
            f"There is no snapshot at leave_out={times[0]:g}. Choose from {list(marginals.times)}."
        )
    return marginals, times


def _refit_without(
    time: float, marginals: Marginals, fit_config: FitConfig, bridge: Bridge, eps_scale: float
) -> Bridge:
    """Fit the configuration of `bridge` without the snapshot at `time`, with its ε scaled."""
    times = [t for t in bridge.times if t != time]
    # The two neighbours suffice, unless ε is in the units of a codec that was fitted to all times.
    if not bridge.codecs:
        times = [max(t for t in times if t < time), min(t for t in times if t > time)]
    method, preprocessing = fit_config.method, fit_config.preprocessing
    if eps := bridge.settings.get("eps"):
        method = method.replace_values(eps=eps * eps_scale)
    standardise = bridge.settings.get("standardise") or preprocessing.standardise
    fit_config = replace(
        fit_config,
        method=method,
        preprocessing=replace(preprocessing, standardise=standardise),
        population=fit_config.population.bind_times(bridge.times),
    )
    trainer_factory = fit_config.trainer_factory.create_auxiliary_factory(f"without time {time:g}")
    pipeline = FitPipeline(marginals.select_times(times), fit_config)
    return train_segments(pipeline, lambda _: trainer_factory)


def _format_eps_search(bridge: Bridge, best: Metrics, trials: Sequence[Metrics]) -> str:
    """Return a line for each ε, and the overrides that train with the best."""
    standardise = str(bridge.settings.get("standardise", False)).lower()
    lines = [f"  eps {trial['eps']:<12.4g}mean W1 {trial['w1']:.4g}" for trial in trials]
    overrides = f"method.eps={best['eps']:.4g} standardise={standardise}"
    return "\n".join([*lines, f"For the lowest W1, train with {overrides}"])


def _format_metrics(metrics: Metrics) -> str:
    """Return a table with a row for each left-out time, and their mean if there are several."""
    rows = {f"{result['left_out']:g}": result for result in metrics["times"]}
    if len(rows) > 1:
        rows["mean"] = metrics
    table = [["time", *METRIC_HEADINGS.values()]]
    table += [[name, *(f"{row[key]:.4g}" for key in METRIC_HEADINGS)] for name, row in rows.items()]
    lines = [f"  {name:<8}{''.join(f'{c:<17}' for c in cells)}".rstrip() for name, *cells in table]
    legend = (
        "The last two columns are the energy distances of the earlier snapshot, "
        "and of a mixture of both neighbours."
    )
    return "\n".join(["Each time, predicted from its neighbours:", *lines, legend])
