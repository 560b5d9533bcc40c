"""Hashes that detect whether a run's data has changed since the run began."""

import hashlib

from torch import Tensor

from bridgematch.data.condition_values import split_condition_values
from bridgematch.data.snapshots import Marginals
from bridgematch.data.sources.base import DataSource
from bridgematch.data.sources.tables import TableSource
from bridgematch.data.splits import DataSplit
from bridgematch.errors import InputError
from bridgematch.io.model_file import compute_checksum
from bridgematch.schema import Config


def compute_fingerprints(split: DataSplit, includes_names: bool = True) -> Config:
    """Hash the training data and the held-out data.

    Args:
        split: The run's data.
        includes_names: Whether the hashes cover the column names.

    Returns:
        The two entries for the run's config.
    """
    return {
        "data_fingerprint": _hash_marginals(split.train, includes_names),
        "held_out_fingerprint": _hash_marginals(split.test, includes_names),
    }


def reload_data_split(source: DataSource, run_config: Config) -> DataSplit:
    """Load the data of a stored run, and raise `InputError` if it has changed.

    Args:
        source: The run's data source.
        run_config: The run's stored config, which has its seed and fingerprints.

    Returns:
        The same split that the run began with.
    """
    candidates, name_choices = [source], [True]
    if isinstance(source, TableSource) and run_config["format"] == 1:
        # pandas before 3.1 rounded decimal text, and the columns of an obsm entry had no names.
        candidates.append(source.replace_values(exact=False))
        name_choices.append(False)
    if isinstance(source, TableSource) and source.keep_summaries is False:
        # Earlier releases kept a row labelled like "Total" if its values matched no statistic.
        candidates.append(source.replace_values(keep_summaries=True))
    for candidate in candidates:
        split = candidate.load(run_config["seed"])
        for includes_names in name_choices:
            fingerprints = compute_fingerprints(split, includes_names)
            if all(run_config.get(key, value) == value for key, value in fingerprints.items()):
                return split
    raise InputError("The data has changed since this run began.")


def _hash_marginals(marginals: Marginals, includes_names: bool) -> str:
    """Stored runs hold these hashes, so the hashed bytes, including all text, must not change."""
    layout = marginals.layout
    header = (
        f"(Layout(shape={layout.shape!r}, columns={layout.columns if includes_names else None!r}, "
        f"key={layout.key!r}, images={layout.is_image!r}), {list(marginals.times)!r})"
    )
    digest = hashlib.sha256(header.encode())
    for snapshot in marginals.snapshots:
        if isinstance(snapshot.samples, Tensor):
            digest.update(compute_checksum("", {"x": snapshot.samples}).encode())
        else:
            digest.update(b"".join(snapshot.samples.compute_digests()))
        if snapshot.condition is not None:
            labels, covariates = split_condition_values(snapshot.condition)
            digest.update(repr(labels.tolist()).encode() + covariates.tobytes())
        for values in (snapshot.weight, snapshot.growth):
            if values is not None:
                digest.update(compute_checksum("", {"by row": values}).encode())
    return digest.hexdigest()
