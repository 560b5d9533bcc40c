"""Classes, doses and embeddings as regressed effects, checked against known effects."""

from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import bridgematch as bm
from bridgematch.runtime.randomness import create_generator

QUICK = {"method": "light_sb", "steps": 60, "components": 4, "covariance": "full"}
QUICK |= {"backward": False}
FEATURES = ["u", "v"]


def build_table(seed, shifts, **columns):
    noise = np.random.default_rng(seed).normal(size=(len(shifts), 2))
    return pd.DataFrame(noise - noise.mean(0) + shifts, columns=FEATURES).assign(**columns)


CONTROL = build_table(0, np.zeros((2000, 2)))


def measure_effect(bridge, **conditions):
    return bridge.transport(CONTROL, seed=0, **conditions)[FEATURES].mean().to_numpy()


def compute_response(dose, drug="a"):
    """Drug a raises u, and saturates. Drug b lowers v in proportion."""
    a = np.asarray(drug) == "a"
    return np.stack([a * 3 * dose / (dose + 4), ~a * -0.3 * dose], -1)


def build_screen():
    rng = np.random.default_rng(1)
    dose = rng.choice([0, 1, 3, 6, 10], 8000) + rng.uniform(0, 0.01, 8000)  # in tight clusters
    drug = rng.choice(["a", "b"], 8000)
    return build_table(2, compute_response(dose, drug), drug=drug, dose=dose)


@cache
def fit_screen():
    return bm.fit(CONTROL, build_screen(), condition="drug", covariates="dose", **QUICK)


@pytest.mark.parametrize("drug", ["a", "b"])
@pytest.mark.parametrize("dose", [2, 4.5, 8])
def test_unseen_dose_has_under_ten_percent_error(drug, dose):
    result, expected = (
        measure_effect(fit_screen(), condition=drug, covariates=dose),
        compute_response(dose, drug),
    )
    assert np.linalg.norm(result - expected) < 0.1 * np.linalg.norm(expected)


def test_dose_outside_the_range_warns_and_is_clamped(tmp_path):
    fit_screen().save(tmp_path / "model")
    with pytest.warns(bm.RangeWarning, match="2,000 of 2,000 rows have 'dose' beyond"):
        effect = measure_effect(bm.load(tmp_path / "model"), condition="b", covariates=1e6)
    np.testing.assert_allclose(effect, compute_response(10, "b"), atol=0.15)


def test_drift_includes_the_effect():
    midpoints = CONTROL + compute_response(4.5) / 2
    drift = fit_screen().drift(midpoints, 0.5, condition="a", covariates=4.5)
    np.testing.assert_allclose(drift.mean(), compute_response(4.5), atol=0.15)


def test_part_includes_the_effect():
    output = fit_screen().part(condition="a", covariates=4.5).transport(CONTROL.to_numpy(), seed=0)
    np.testing.assert_allclose(output.mean(0), compute_response(4.5), atol=0.15)


def test_conditional_mean_includes_the_effect():
    effect = measure_effect(fit_screen(), mean=True, condition="a", covariates=4.5)
    np.testing.assert_allclose(effect, compute_response(4.5), atol=0.15)


@pytest.mark.parametrize(
    "conditions, message",
    [
        ({"condition": "a"}, "Give `covariates`, or a column 'dose'"),
        ({"condition": "c", "covariates": 1}, "Unknown class 'c'"),
        ({"condition": "a", "covariates": [1, 2, 3]}, "needs 1 number"),
        ({"condition": "a", "covariates": np.nan}, "missing value"),
        ({"condition": "a", "covariates": {"dosage": 1}}, "Unknown covariate"),
    ],
)
def test_invalid_condition_raises_input_error(conditions, message):
    with pytest.raises(bm.InputError, match=message):
        fit_screen().transport(CONTROL, **conditions)


def test_missing_target_covariate_raises_input_error():
    treated = build_screen()
    treated.loc[5, "dose"] = np.nan
    with pytest.raises(bm.InputError, match="row 6, column 'dose' is missing"):
        bm.fit(CONTROL, treated, covariates="dose")


def test_thousand_classes_share_one_bridge_and_match_their_means():
    shifts, drug = np.random.default_rng(3).normal(size=(1000, 2)), np.arange(12_000) % 1000
    names = np.char.add("d", drug.astype(str))
    treated = build_table(4, shifts[drug], drug=names)
    bridge = bm.fit(CONTROL, treated, condition="drug", **QUICK)
    assert len(bridge.piecewise_model.segments) == 1
    result = bridge.transport(np.zeros((1000, 2)), condition=names[:1000], mean=4, seed=0)
    class_means = treated[FEATURES].groupby(drug).mean().to_numpy()
    assert np.abs(result - shifts).mean() < 1.3 * np.abs(class_means - shifts).mean()


def test_unseen_drug_is_predicted_from_its_embedding():
    rng, drug = np.random.default_rng(5), np.arange(2000) % 40
    embedding = rng.normal(size=(50, 4))
    shifts = 2 * np.tanh(embedding @ rng.normal(0, 0.5, (4, 2))) + 1
    treated = anndata.AnnData(
        build_table(6, shifts[drug]).to_numpy(), obsm={"drug": embedding[drug]}
    )
    bridge = bm.fit(anndata.AnnData(CONTROL.to_numpy()), treated, covariates="drug", **QUICK)
    result = [bridge.transport(CONTROL.to_numpy(), covariates=e, seed=0) for e in embedding[40:]]
    error = np.abs(np.mean(result, 1) - shifts[40:]).mean()
    assert error < 0.4 * np.abs(shifts[:40].mean(0) - shifts[40:]).mean()


def test_treatment_can_shift_one_cluster():
    rng, drug = np.random.default_rng(7), np.arange(6000) % 12
    centres = np.outer(rng.random(6000) < 0.5, [12, 0])
    moves = (centres[:, 0] > 0) * drug / 4
    treated = build_table(8, centres + np.outer(moves, [0, 1]), drug=drug)
    control = CONTROL + centres[:2000]
    bridge = bm.fit(control, treated, condition="drug", standardise=True, **QUICK)
    output, expected = bridge.transport(control, condition=10, seed=0), treated[drug == 10]
    np.testing.assert_allclose(
        output.v.groupby(control.u > 6).mean(), expected.v.groupby(expected.u > 6).mean(), atol=0.15
    )


def test_treatment_can_split_the_distribution():
    rng, drug = np.random.default_rng(7), np.arange(6000) % 12
    splits = (drug < 3) * rng.choice([-3, 3], 6000)
    treated = build_table(8, np.outer(splits, [0, 1]), drug=drug)
    bridge = bm.fit(CONTROL, treated, condition="drug", **QUICK)
    middle = [(bridge.transport(CONTROL, condition=d, seed=0).v.abs() < 1).mean() for d in (0, 9)]
    assert middle == pytest.approx([0.023, 0.683], abs=0.04)


def test_mean_between_two_shapes_depends_on_the_sample():
    rng, dose = np.random.default_rng(9), np.arange(4000) % 2
    treated = rng.normal(
        np.outer(dose * rng.choice([-3, 3], 4000), [0, 1]) + np.outer(dose, [2, 0])
    )
    bridge = bm.fit(CONTROL.to_numpy(), treated, covariates=(None, dose), eps=0.1, **QUICK)
    x = np.outer([-1, 0, 1], [1.0, 0])
    assert len(bridge.piecewise_model.segments) == 2
    result = bridge.transport(x, covariates=0.5, mean=True, seed=0)
    np.testing.assert_allclose(result[:, 0], x[:, 0] + 1, atol=0.2)


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
def test_images_share_a_control_through_the_autoencoder():
    noise, bright = (
        torch.rand(2, 200, 1, 8, 8, generator=create_generator(0)) / 5,
        torch.arange(200) % 2,
    )
    treated = noise[1] + 0.7 * bright.view(-1, 1, 1, 1)
    codec = {"name": "autoencoder", "width": 4, "latents": 2, "steps": 60, "finish_steps": 2}
    bridge = bm.fit(noise[0], treated, condition=(None, bright), codec=codec, **QUICK)
    dark, light = (bridge.transport(noise[0], condition=c, seed=0).mean() for c in (0, 1))
    assert light - dark > 0.4


def test_one_file_with_a_shared_control_from_the_command_line(cli):
    both = pd.concat([CONTROL.assign(group="control"), build_screen().assign(group="treated")])
    both.to_csv("all.csv", index=False)
    CONTROL.to_csv("control.csv", index=False)
    data = "data=table data.file=all.csv data.column=group data.source=control data.target=treated"
    method = [f"method.{key}={value}" for key, value in QUICK.items() if key != "method"]
    arguments = [*data.split(), "data.condition=drug", "data.covariates=dose", *method]
    assert "share 1 bridge" in cli("train", *arguments, "output=run").out
    conditions = "condition=a", "covariates=4.5", "seed=0"
    cli("transport", "model=run", "input=control.csv", "output=output.csv", *conditions)
    np.testing.assert_allclose(pd.read_csv("output.csv").mean(), compute_response(4.5), atol=0.15)
