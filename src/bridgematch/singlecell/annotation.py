"""Add velocity, growth and fates to an AnnData, under the keys that scVelo and CellRank read."""

import numpy as np
import pandas as pd
from torch import Tensor

from bridgematch.data.containers import Data, get_column_values
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError, add_error_context
from bridgematch.io import anndata_matrices
from bridgematch.io.anndata_matrices import AnnData
from bridgematch.singlecell.descendants import compute_fates, compute_growth_rates, compute_velocity
from bridgematch.singlecell.dynamics import ObservedSamples, PopulationDynamics
from bridgematch.singlecell.embedding import project_velocity

FATES_KEY = "lineages_fwd"
TERMINAL_STATES_KEY = "term_states_fwd"


def annotate_cells(
    dynamics: PopulationDynamics,
    cells: AnnData,
    samples: ObservedSamples,
    labels: str | None,
    ends: Data,
    seed: int | None,
) -> AnnData:
    """Annotate a copy of an AnnData.

    Args:
        dynamics: A fitted bridge.
        cells: The n cells, which are not modified.
        samples: Their features, times and conditions.
        labels: The column whose values at the last time are the fates. None adds no fates.
        ends: The labelled cells of the last time. None takes them from `cells`.
        seed: The seed of the draws that estimate the fates.

    Returns:
        The annotated copy.
    """
    cells = cells.to_memory(copy=True)
    _add_velocity(cells, dynamics.layout, samples.x, compute_velocity(dynamics, samples))
    if dynamics.has_growth:
        cells.obs["growth_rate"] = compute_growth_rates(dynamics, samples).numpy()
    if labels is not None:
        _add_fates(cells, dynamics, samples, labels, ends, seed)
    return cells


def _add_velocity(cells: AnnData, layout: Layout, x: Tensor, velocity: Tensor) -> None:
    """Store `velocity` (n, d) beside the features `x`, and its projection beside each embedding."""
    for key, embedding in anndata_matrices.get_plot_embeddings(cells).items():
        if key != layout.key:
            cells.obsm[_get_velocity_key(key)] = project_velocity(x, velocity, embedding).numpy()
    if anndata_matrices.get_variable_names(cells, layout.key) is None:
        frame = anndata_matrices.get_obsm_dataframe(cells, layout.key)
        values = velocity.numpy() if frame is None else layout.write_features(velocity, frame)
        cells.obsm[_get_velocity_key(str(layout.key))] = values
        return
    indices = anndata_matrices.find_variable_indices(cells, layout.key, layout.columns)
    layer, is_feature = np.zeros(cells.shape, velocity.numpy().dtype), np.zeros(cells.n_vars, bool)
    layer[:, indices], is_feature[indices] = velocity.numpy(), True
    cells.layers["velocity"], cells.var["velocity_genes"] = layer, is_feature


def _get_velocity_key(obsm_key: str) -> str:
    """Return scVelo's key for the velocity in an embedding: "velocity_umap" for "X_umap"."""
    return f"velocity_{obsm_key.removeprefix('X_')}"


def _add_fates(
    cells: AnnData,
    dynamics: PopulationDynamics,
    samples: ObservedSamples,
    labels: str,
    ends: Data,
    seed: int | None,
) -> None:
    """Store the fate probabilities, each cell's most probable fate and the terminal states."""
    last_time = dynamics.times[-1]
    is_last = (samples.time_indices == len(dynamics.times) - 1).numpy()
    if ends is None and not is_last.any():
        raise InputError(f"No cell is at the last time, {last_time:g}. Pass those cells as `ends`.")
    with add_error_context("The last time"):
        terminal_labels = get_column_values(cells[is_last] if ends is None else ends, labels)
        y = samples.x[is_last] if ends is None else dynamics.layout.read_features(ends)
    terminal_labels = terminal_labels.astype(str)
    fates = compute_fates(dynamics, samples, y, terminal_labels, last_time, seed, None)
    predicted_fates = pd.Categorical.from_codes(fates.to_numpy().argmax(1), fates.columns)
    terminal_states = predicted_fates.copy()
    terminal_states[~is_last] = np.nan
    if ends is None:
        terminal_states[is_last] = terminal_labels
    cells.obsm[FATES_KEY] = fates.to_numpy(copy=True)
    cells.obs[TERMINAL_STATES_KEY], cells.obs["fate"] = terminal_states, predicted_fates
    # Existing colours belong to the terminal states that have just been replaced.
    cells.uns.pop(f"{TERMINAL_STATES_KEY}_colors", None)
