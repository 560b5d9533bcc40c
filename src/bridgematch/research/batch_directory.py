"""The output directory of a study or a benchmark, which a later batch may resume or extend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bridgematch.io.atomic import remove_partial_files, write_bytes_atomically
from bridgematch.research.batch import CASE_DIRECTORY, Case, hash_case
from bridgematch.runs.config_file import CONFIG_NAME, write_config
from bridgematch.runs.job import CommandSettings, Job
from bridgematch.runs.outputs import (
    RESULTS_CSV_NAME,
    RESULTS_TABLE_NAME,
    check_overwrite,
    lock_directory,
)
from bridgematch.runs.tracking import LoggerSettings, WandbTracker, open_tracker
from bridgematch.schema import Count


class BatchSettings(CommandSettings):
    """The keys that `study` and `benchmark` share."""

    workers: Count | None
    logger: LoggerSettings


@contextmanager
def open_batch_directory(
    job: Job, label: str, cases: Sequence[Case], output_names: Sequence[str]
) -> Iterator[tuple[Path, WandbTracker | None]]:
    """Lock the output directory, write the config, and start the logger.

    An earlier batch in the directory is resumed or extended if `cases` include all of its cases.
    Otherwise, replacing its files requires `overwrite=true`.

    Args:
        job: A job of `study` or `benchmark`.
        label: The label in the name of a new directory.
        cases: All cases of the batch.
        output_names: The files that the batch will write, in addition to results.csv.

    Yields:
        The directory, and the W&B logger if there is one.
    """
    settings = BatchSettings.from_known_keys(job.config)
    directory = job.get_output_directory(settings.output, label)
    with lock_directory(directory):
        all_names = {*output_names, RESULTS_CSV_NAME, CONFIG_NAME}
        _register_batch(directory, set(map(hash_case, cases)), all_names, settings.overwrite)
        write_config(directory / CONFIG_NAME, job.config)
        with open_tracker(settings.logger, job.config, directory) as tracker:
            yield directory, tracker


def _register_batch(
    directory: Path, case_hashes: set[str], output_names: set[str], overwrite: bool
) -> None:
    """Check and update the two manifests, which list the directory's cases and output files."""
    manifests = [directory / CASE_DIRECTORY / name for name in ("plan.txt", "outputs.txt")]
    earlier_hashes, earlier_names = (
        set(path.read_text().splitlines() if path.exists() else ()) for path in manifests
    )
    if earlier_hashes and case_hashes >= earlier_hashes:
        # The manifests of earlier releases listed only the figures.
        replaceable = {*earlier_names, RESULTS_CSV_NAME, RESULTS_TABLE_NAME, CONFIG_NAME}
        protected = [directory / name for name in sorted(output_names - replaceable)]
    else:
        protected = [*(directory / name for name in sorted(output_names)), *manifests]
    check_overwrite(protected, overwrite)
    if earlier_hashes:
        remove_partial_files(directory / CASE_DIRECTORY)
    if overwrite:
        cached_names = {f"{CASE_DIRECTORY}/{name}.json" for name in earlier_hashes | case_hashes}
        for path in (directory / name for name in cached_names | output_names | earlier_names):
            if path.is_file() and path.resolve().is_relative_to(directory.resolve()):
                path.unlink()
    contents = case_hashes, output_names if overwrite else output_names | earlier_names
    for path, names in zip(manifests, contents, strict=True):
        write_bytes_atomically(path, "\n".join(sorted(names)).encode())
