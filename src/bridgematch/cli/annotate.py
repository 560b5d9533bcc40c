"""`bridgematch annotate`: add velocity, growth and fates to an .h5ad file."""

from typing import Any

from bridgematch.cli.model_command import ModelCommandSettings
from bridgematch.data.table_output import write_samples
from bridgematch.errors import InputError
from bridgematch.io.tables.files import get_table_suffix, read_samples
from bridgematch.runs.job import Job
from bridgematch.runs.outputs import check_overwrite
from bridgematch.schema import ExpandedPath, Finite, Seed

FORWARDED_KEYS = {"labels", "seed", "start", "condition", "covariates"}  # To `Bridge.annotate`


class AnnotateSettings(ModelCommandSettings):
    """The keys of conf/annotate.yaml."""

    input: ExpandedPath
    output: ExpandedPath
    labels: str | None
    ends: ExpandedPath | None
    seed: Seed | None
    start: Finite | None
    condition: Any
    covariates: Any


def run(job: Job) -> None:
    """Annotate the cells of `input` with the model that `job` names, and write them to `output`."""
    settings = AnnotateSettings.from_known_keys(job.config)
    for key, path in ("input", settings.input), ("output", settings.output):
        if get_table_suffix(path) != ".h5ad":
            raise InputError(f"{key}={path}: annotate reads and writes only .h5ad files.")
    check_overwrite([settings.output], settings.overwrite)
    bridge = settings.load_bridge(job, None)
    ends = read_samples(settings.ends) if settings.ends else None
    options = settings.model_dump(include=FORWARDED_KEYS)
    cells = bridge.annotate(read_samples(settings.input), ends=ends, **options)
    write_samples(settings.output, cells, bridge.layout)
    print(f"Wrote {len(cells):,} cells to {settings.output}")
