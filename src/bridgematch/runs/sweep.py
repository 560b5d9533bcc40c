"""The result tables of a Hydra sweep.

A launcher may run the jobs in other processes or on other machines. Each job therefore writes a
record to the sweep's directory, and rebuilds the tables from all records so far. The launching
process rebuilds them once more at the end, and removes the records.
"""

import json
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bridgematch.io.atomic import write_bytes_atomically
from bridgematch.runs.outputs import RESULTS_CSV_NAME, RESULTS_TABLE_NAME
from bridgematch.schema import Config

if TYPE_CHECKING:  # pandas is imported only by commands that sweep.
    import pandas as pd

RECORD_DIRECTORY_NAME = ".bridgematch.jobs"


@dataclass(frozen=True)
class SweepResults:
    """Writes results.csv, with a row for each job, and results.md, with means over seeds.

    Attributes:
        directory: The directory of the tables.
        launch_id: The identifier that separates this sweep's records from an earlier one's.
    """

    directory: Path
    launch_id: str

    def record_job(
        self,
        index: int,
        job_directory: Path,
        overrides: Config,
        metrics: Config | None,
        logger: Any,
    ) -> None:
        """Add a job to the tables.

        Args:
            index: Hydra's number of the job.
            job_directory: The job's output directory.
            overrides: The values of the job's command-line overrides, by key.
            metrics: The job's metrics, or None if it failed. Lists and mappings are left out.
            logger: The job's `logger` config, if it has one.
        """
        record = {
            "job": index,
            "directory": os.path.relpath(job_directory, self.directory),
            "status": "failed" if metrics is None else "completed",
            "overrides": {key: _format_override(value) for key, value in overrides.items()},
            "metrics": {
                k: v for k, v in (metrics or {}).items() if isinstance(v, int | float | str)
            },
            "logger": logger,
        }
        path = self.directory / RECORD_DIRECTORY_NAME / f"{self.launch_id}-{index}.json"
        write_bytes_atomically(path, json.dumps(record).encode())
        self._write_tables(self._read_records())

    def finish_sweep(self) -> None:
        """Write the final tables, and log them to W&B if the jobs logged there."""
        if not (records := self._read_records()):
            return
        self._write_tables(records)
        for path in self._list_record_files():
            path.unlink()
        with suppress(OSError):  # It may hold the records of a sweep that was killed.
            (self.directory / RECORD_DIRECTORY_NAME).rmdir()
        loggers = (record["logger"] for record in records if isinstance(record["logger"], dict))
        if logger := next((config for config in loggers if config.get("name") == "wandb"), None):
            self._log_table(records, logger)
        print(
            f"The results of {len(records)} job(s) are in {self.directory / RESULTS_CSV_NAME}, "
            f"and their means over seeds are in {RESULTS_TABLE_NAME}."
        )

    def _list_record_files(self) -> list[Path]:
        return list((self.directory / RECORD_DIRECTORY_NAME).glob(f"{self.launch_id}-*.json"))

    def _read_records(self) -> list[Config]:
        records = (json.loads(path.read_bytes()) for path in self._list_record_files())
        return sorted(records, key=lambda record: record["job"])

    def _write_tables(self, records: list[Config]) -> None:
        from bridgematch.runs.result_tables import write_results

        write_results(self.directory, _build_job_table(records))
        write_bytes_atomically(self.directory / RESULTS_TABLE_NAME, _format_means(records).encode())

    def _log_table(self, records: list[Config], logger: Config) -> None:
        from bridgematch.runs.tracking import LoggerSettings, open_tracker, strip_directories

        settings = LoggerSettings.from_known_keys(logger)
        with open_tracker(settings, {}, self.directory, job_type="sweep") as tracker:
            if tracker:
                tracker.log_result_table(_build_job_table(strip_directories(records)))


def _format_override(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else json.dumps(value, ensure_ascii=False)


def _tabulate_records(records: list[Config]) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """Return the overrides and the metrics, each with a row for each job and distinct columns."""
    import pandas as pd

    overrides, metrics = (
        pd.DataFrame([record[key] for record in records], dtype=object)
        for key in ("overrides", "metrics")
    )
    # A metric may have an override's name: "method" repeats its value, but "fid" does not.
    for key in metrics.columns.intersection([*overrides, "job", "status", "directory"]):
        if key in overrides and metrics[key].dropna().map(type).eq(str).all():
            del metrics[key]
        else:
            metrics = metrics.rename(columns={key: f"metrics.{key}"})
    return overrides, metrics


def _build_job_table(records: list[Config]) -> "pd.DataFrame":
    """Return the columns: job, each override, status, each metric, and directory."""
    import pandas as pd

    jobs, (overrides, metrics) = pd.DataFrame(records), _tabulate_records(records)
    return pd.concat([jobs["job"], overrides, jobs["status"], metrics, jobs["directory"]], axis=1)


def _format_means(records: list[Config]) -> str:
    """Return a Markdown table with a row for each combination of the swept keys, except seed."""
    from bridgematch.runs.result_tables import format_means_table

    overrides, metrics = _tabulate_records(records)
    keys = [key for key in overrides if key != "seed" and overrides[key].nunique(dropna=False) > 1]
    table = overrides[keys].fillna("").astype(str)
    combinations = list(map(tuple, table.to_numpy()))
    statuses = [record["status"] for record in records]
    job_counts = Counter(zip(combinations, statuses, strict=True))
    for status in sorted(set(statuses)):
        table[status] = [job_counts[combination, status] for combination in combinations]
    metrics = metrics.infer_objects().select_dtypes("number")
    # Constant columns, such as the sample counts, go last.
    columns = sorted(metrics, key=lambda name: metrics[name].nunique() == 1)
    return format_means_table(table.join(metrics[columns]), keys)
