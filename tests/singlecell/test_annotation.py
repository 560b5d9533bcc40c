"""Velocity, growth and fates in an AnnData, in a sparse plan and in plots."""

import shlex
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from test_docs import ROOT, find_code_blocks

import bridgematch as bm
from bridgematch.data.snapshot_loading import ColumnSelection, split_table_by_time
from bridgematch.evaluation.plots.population import plot_population_figures
from bridgematch.singlecell import descendants

QUICK_FIT = {"steps": 60, "components": 4, "covariance": "full"}
DAY, IS_MOVING = np.repeat([0, 2], 300), np.arange(600) % 2 == 0
MEANS = np.c_[5 * IS_MOVING, DAY * IS_MOVING, np.zeros(600)]
LABELS = ["$up^$", "_still"]  # Matplotlib would parse the first, and hide the second.
CELLS = anndata.AnnData(
    MEANS + np.random.default_rng(0).normal(0, 0.1, (600, 3)),
    obs=pd.DataFrame({"day": DAY, "kind": np.where(IS_MOVING, *LABELS)}, map(str, range(600))),
    var=pd.DataFrame(index=["a", "b", "c"]),
)
FIRST_CELLS, LAST_CELLS = CELLS[DAY == 0], CELLS[DAY == 2]


@pytest.fixture(scope="module")
def bridge():
    """A bridge of two of the three genes, in another order than the AnnData's."""
    return bm.fit_course(
        CELLS, "day", "light_sb", features=["b", "a"], standardise=False, **QUICK_FIT
    )


@pytest.fixture(scope="module")
def annotated_cells(bridge):
    return bridge.annotate(FIRST_CELLS, "kind", ends=LAST_CELLS, seed=0)


def test_gene_velocities_are_stored_in_a_layer_of_a_copy(annotated_cells):
    np.testing.assert_allclose(
        annotated_cells.layers["velocity"][::2].mean(0), [0, 1, 0], atol=0.05
    )
    assert annotated_cells.var.velocity_genes.tolist() == [True, True, False]
    assert "velocity" not in FIRST_CELLS.layers


def test_fates_come_from_separately_given_terminal_cells(annotated_cells):
    assert annotated_cells.obs.fate.tolist() == FIRST_CELLS.obs.kind.tolist()


@pytest.mark.parametrize(
    ("cells", "labels", "message"),
    [
        (FIRST_CELLS, "kind", "No cell is at the last time"),
        (CELLS, "type", "'type'"),
        (CELLS.X, None, "needs an AnnData"),
    ],
)
def test_invalid_annotation_request_is_rejected(bridge, cells, labels, message):
    with pytest.raises(bm.InputError, match=message):
        bridge.annotate(cells, labels)


def test_fate_chart_shows_labels_literally(bridge):
    selection = ColumnSelection(["b", "a"], labels="kind")
    marginals = split_table_by_time("cells", CELLS, "day", None, selection)
    figure = plot_population_figures(bridge, marginals, seed=0)["fates"]
    figure.draw_without_rendering()
    chart = figure.axes[0]
    assert [text.get_text() for text in chart.get_legend().texts] == LABELS
    assert [bar.get_width() for bar in chart.patches] == pytest.approx([1, 0, 0, 1], abs=0.01)


def test_large_plan_is_sparse_and_correct_across_blocks(bridge, monkeypatch):
    monkeypatch.setattr(descendants, "ELEMENTS_PER_BLOCK", 20_000)
    repeat_count = 28  # The plan then has over 2²⁶ entries.
    x, y = (np.tile(cells.X[:, [1, 0]], (repeat_count, 1)) for cells in (FIRST_CELLS, LAST_CELLS))
    plan = bridge.plan(x, y, draws=4, seed=0)
    assert sparse.issparse(plan)
    assert plan.nnz <= len(x) * 4 * descendants.MAX_NEIGHBOUR_COUNT
    is_moving = np.tile(IS_MOVING[:300], repeat_count)
    assert np.abs(plan @ is_moving - is_moving).mean() < 1e-4


@pytest.mark.slow
def test_commands_of_the_guide_recover_the_simulated_dynamics(cli):
    page = ROOT / "docs/guides/single-cells.md"
    exec(find_code_blocks(page, "python")[0], {})
    commands = find_code_blocks(page, "sh")[0].replace("\\\n", "").splitlines()
    train, annotate = (shlex.split(command)[1:] for command in commands)
    cli(*train, *(f"method.{key}={value}" for key, value in QUICK_FIT.items()))
    cli(*annotate)
    assert all(Path(f"runs/cells/{name}.png").exists() for name in ("flow", "fates"))
    assert "fate" not in anndata.read_h5ad("cells.h5ad").obs

    cells = anndata.read_h5ad("annotated.h5ad")
    obs, is_stroma = cells.obs, (cells.obs.cell_type == "stroma").to_numpy()

    def compute_group_means(values):
        return pd.Series(values).groupby(is_stroma).mean().tolist()

    for key in "velocity_pca", "velocity_umap":
        assert compute_group_means(cells.obsm[key][:, 0]) == pytest.approx([1.5, 0], abs=0.2)
    assert compute_group_means(obs.growth_rate) == pytest.approx([np.log(2), 0], abs=0.06)
    assert obs.growth_rate.isna().equals(obs.day == 2)
    assert obs.term_states_fwd.notna().equals(obs.day == 2)
    fates = pd.DataFrame(cells.obsm["lineages_fwd"], columns=obs.term_states_fwd.cat.categories)
    assert compute_group_means(fates.stroma) == pytest.approx([0, 1], abs=0.02)
    is_committed = (obs.day == 1) & (cells.obsm["X_pca"][:, 1] > 0.7)
    assert (obs.fate[is_committed] == "neuron").all()
