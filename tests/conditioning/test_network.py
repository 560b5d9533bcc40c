"""Classes, vectors and images reach the network, from noise or data, in memory or streamed."""

import numpy as np
import pandas as pd
import pytest
import torch
from stream_datasets import LabelledDataset
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import bridgematch as bm
from bridgematch.runtime.randomness import create_generator, fork_global_rng

pytestmark = pytest.mark.usefixtures("brief_reports")
SMALL = {"steps": 200, "batch_size": 128, "solver_steps": 8}
MLP = SMALL | {"width": 32}
Z_0, Z_1 = torch.randn(2, 2000, 1, generator=create_generator(0))
DOSES = 4 * torch.rand(2000, generator=create_generator(1)) - 2
LABELS = torch.arange(2000) % 3
TARGET = 0.5 * Z_1 + 3 * LABELS[:, None]


class ConditionalNetwork(nn.Module):
    """A user's network, which applies `embedding` to its condition."""

    def __init__(self, build_embedding, dim=1, width=48):
        super().__init__()
        with fork_global_rng(0):
            self.embedding, self.stem = build_embedding(width), nn.Linear(dim + 1, width)
            self.layers = nn.Sequential(
                nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, dim)
            )

    def forward(self, x, t, condition):
        return self.layers(self.stem(torch.cat([x, t[:, None]], 1)) + self.embedding(condition))


def build_linear_network(size, dim=1):
    return ConditionalNetwork(lambda width: nn.Linear(size, width), dim)


@pytest.fixture(scope="module")
def class_model():
    return bm.fit("noise", TARGET, "icfm", condition=(None, LABELS), **MLP | {"steps": 400})


@pytest.fixture(scope="module")
def dose_model():
    target = 0.5 * Z_1 + DOSES[:, None] ** 2
    return bm.fit(Z_0, target, "icfm", covariates=(None, DOSES), **MLP | {"steps": 400})


@pytest.mark.parametrize("label", range(3))
def test_noise_source_generates_the_requested_class(class_model, label):
    samples = class_model.generate(2000, condition=label, seed=0)
    assert (samples.mean(), samples.std()) == pytest.approx((3 * label, 0.5), abs=0.12)


def test_each_generated_sample_can_have_its_own_class(class_model):
    samples = class_model.generate(2000, condition=LABELS, seed=0)
    assert ((samples[:, 0] / 3).round() == LABELS).float().mean() > 0.98


def test_zero_guidance_generates_all_classes(class_model):
    samples = class_model.generate(2000, condition=0, guidance=0, seed=0)
    assert (samples.mean(), samples.std()) == pytest.approx((3, 2.5), abs=0.35)


def test_loaded_model_generates_the_same_samples(class_model, tmp_path):
    class_model.save(tmp_path)
    options = {"condition": 2, "guidance": 2.0, "seed": 0}
    assert torch.equal(bm.load(tmp_path).generate(9, **options), class_model.generate(9, **options))


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "Give `condition`"),
        ({"condition": 7}, "Unknown class '7'"),
        ({"condition": [0, 1]}, "9 rows"),
    ],
)
def test_invalid_class_is_rejected(class_model, options, message):
    with pytest.raises(bm.InputError, match=message):
        class_model.generate(9, **options)


def test_fine_tuning_keeps_the_encoding(class_model):
    mask = LABELS > 0
    settings = {"condition": (None, LABELS[mask]), "steps": 100, "batch_size": 128}
    fine_tuned = bm.fit("noise", TARGET[mask], start_from=class_model, **settings)
    assert fine_tuned.generate(1000, condition=2, seed=0).mean() == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize("dose", [-1.5, 0, 1])
def test_network_learns_a_nonlinear_dose_response(dose_model, dose):
    output = dose_model.transport(Z_0, covariates=dose)
    assert (output.mean(), output.std()) == pytest.approx((dose**2, 0.5), abs=0.15)


def test_dose_outside_the_range_warns_and_is_clamped(dose_model):
    with pytest.warns(bm.RangeWarning, match="beyond the range"):
        assert dose_model.transport(Z_0, covariates=100).mean() == pytest.approx(4, abs=0.6)


def test_reverse_transport_uses_the_condition(dose_model):
    output = dose_model.transport(Z_0, covariates=DOSES)
    assert (dose_model.transport(output, covariates=DOSES, reverse=True) - Z_0).abs().mean() < 0.05


def test_drift_uses_the_condition(dose_model):
    """At t = 0, the velocity of the independent coupling is E[x_1 | dose] − x_0."""
    drift = dose_model.drift(Z_0[:500], 0.0, covariates=1.5)
    assert (drift + Z_0[:500]).mean() == pytest.approx(2.25, abs=0.25)


def test_log_prob_is_conditional(dose_model):
    source, target = torch.distributions.Normal(0, 1), torch.distributions.Normal(1, 0.5)
    y = 1 + 0.5 * Z_1[:200]
    log_prob = dose_model.log_prob(y, lambda x: source.log_prob(x).sum(1), covariates=1.0)
    assert (log_prob - target.log_prob(y)[:, 0]).abs().mean() < 0.2


def test_saved_part_keeps_its_condition(dose_model, tmp_path):
    dose_model.part(covariates=1.0).save(tmp_path)
    expected = dose_model.transport(Z_0[:9], covariates=1.0)
    torch.testing.assert_close(bm.load(tmp_path).transport(Z_0[:9]), expected)


@pytest.mark.parametrize(
    "method, settings",
    [
        ("fm", {}),
        ("otcfm", {"block": 128, "blocks": 16}),
        ("sf2m", {"block": 128, "blocks": 16, "eps": 0.5}),
        ("reflow", {"iterations": 2, "pairs": 2000}),
        ("dsbm_imf", {"iterations": 1, "pairs": 2000, "eps": 0.5}),
        ("dsb", {"iterations": 2, "pairs": 2000, "eps": 2.0, "solver_steps": 16, "steps": 150}),
    ],
)
def test_every_method_learns_a_vector_condition(method, settings):
    signs = DOSES.sign()[:, None]
    covariates = None, torch.cat([signs, -signs], 1)
    settings = MLP | {"steps": 120, "depth": 2} | settings
    bridge = bm.fit(Z_0, Z_1 + signs, method, covariates=covariates, **settings)
    for sign in -1, 1:
        output = bridge.transport(Z_0, covariates=[sign, -sign], seed=0)
        assert (output.mean(), output.std()) == pytest.approx((sign, 1), abs=0.2)


def test_covariate_on_both_sides_is_matched():
    """The source is N(2c, 1) and the target N(−2c, 1), so the conditional map is x − 4c."""
    other_doses = DOSES.flip(0)
    source, target = Z_0 + 2 * DOSES[:, None], Z_1 - 2 * other_doses[:, None]
    bridge = bm.fit(source, target, "icfm", covariates=(DOSES, other_doses), **MLP | {"steps": 400})
    assert (bridge.transport(Z_0 + 2, covariates=1.0) - (Z_0 - 2)).abs().mean() < 0.25


def test_table_columns_are_conditions_of_a_noise_source():
    table = pd.DataFrame({"x": TARGET[:, 0] + DOSES, "dose": DOSES, "group": LABELS})
    bridge = bm.fit("noise", table, "icfm", condition="group", covariates="dose", **MLP)
    samples = bridge.generate(1000, condition=1, covariates=1.0, seed=0)
    assert list(samples) == ["x"] and samples.x.mean() == pytest.approx(4, abs=0.25)


def test_mixture_generates_classes_from_noise():
    settings = {"steps": 60, "components": 1, "backward": False}
    bridge = bm.fit("noise", TARGET, "light_sb", condition=(None, LABELS), **settings)
    assert bridge.generate(1000, condition=2, seed=0).mean() == pytest.approx(6, abs=0.15)


def test_custom_network_learns_the_axis_of_two_modes_from_an_embedding(tmp_path):
    axes = torch.stack([DOSES.cos(), DOSES.sin()], 1)
    target = 2 * Z_0.sign() * axes + 0.1 * torch.randn(2000, 2, generator=create_generator(2))
    settings = SMALL | {"steps": 800, "lr": 0.01, "covariates": (None, axes)}
    bm.fit("noise", target, "icfm", network=build_linear_network(2, 2), **settings).save(tmp_path)
    bridge = bm.load(tmp_path, network=build_linear_network(2, 2))
    samples = bridge.generate(2000, covariates=axes, seed=0)
    signs = (samples * axes).sum(1, keepdim=True).sign()
    assert (samples - 2 * signs * axes).norm(dim=1).mean() < 0.4
    assert abs(signs.mean()) < 0.15


@pytest.mark.parametrize(
    "build_embedding", [lambda width: nn.Linear(3, width), lambda width: nn.Embedding(4, width)]
)
def test_custom_network_takes_one_hot_classes_or_indices(build_embedding, tmp_path):
    network = ConditionalNetwork(build_embedding)
    bm.fit("noise", TARGET, "icfm", condition=(None, LABELS), network=network, **SMALL).save(
        tmp_path
    )
    bridge = bm.load(tmp_path, network=ConditionalNetwork(build_embedding))
    means = [bridge.generate(1000, condition=2, guidance=w, seed=0).mean() for w in (1, 0)]
    assert means == pytest.approx([6, 3], abs=0.4)


def test_embedding_without_an_entry_for_no_class_is_rejected():
    network = ConditionalNetwork(lambda width: nn.Embedding(3, width))
    with pytest.raises(bm.InputError, match=r"nn.Embedding\(4, "):
        bm.fit("noise", TARGET, "icfm", condition=(None, LABELS), network=network)


def test_zero_is_a_valid_covariate_of_a_custom_network():
    target, network = 0.5 * Z_1 + 2 * DOSES[:, None].abs(), build_linear_network(1)
    bridge = bm.fit("noise", target, "icfm", covariates=(None, DOSES), network=network, **SMALL)
    assert bridge.generate(1000, covariates=0.0, seed=0).mean() < 0.6
    with pytest.raises(bm.InputError, match="label_dropout"):
        bridge.generate(9, covariates=0.0, guidance=2)


@pytest.mark.parametrize("network", ["local", "patch_unet"])
def test_low_resolution_image_is_a_condition(network):
    coarse = torch.randn(500, 1, 2, 2, generator=create_generator(3))
    images = functional.interpolate(coarse, scale_factor=2)
    images += 0.1 * torch.randn(images.shape, generator=create_generator(4))
    settings = {"width": 16, "depth": 2, "steps": 150, "batch_size": 32, "solver_steps": 4}
    settings |= {"network": network, "lr": 0.01, "check": False}
    bridge = bm.fit("noise", images, "icfm", covariates=(None, coarse), **settings)
    assert (bridge.generate(500, covariates=coarse, seed=0) - images).square().mean() < 0.25


def test_image_condition_is_rejected_by_a_mixture():
    with pytest.raises(bm.InputError, match="such as icfm"):
        bm.fit(Z_0, Z_1, "light_sb", covariates=(None, torch.ones(2000, 1, 2, 2)))


@pytest.mark.parametrize("source", ["noise", Z_0, LabelledDataset()])
def test_streamed_labels_reach_the_network(source):
    settings = MLP | {"key": "x", "condition": "label", "buffer": 2048}
    bridge = bm.fit(source, LabelledDataset(), "icfm", **settings)
    if isinstance(source, str):
        output = bridge.generate(1000, condition="high", seed=0)
    else:
        output = bridge.transport(Z_0 if source is Z_0 else 3 + 0.5 * Z_0, condition="high")
    assert (output.mean(), output.std()) == pytest.approx((3, 0.5), abs=0.15)


def test_streamed_pairs_keep_their_covariate():
    dataset = TensorDataset(Z_0, Z_0 + DOSES[:, None], DOSES)
    bridge = bm.fit(dataset, method="icfm", paired=True, covariates="dose", **MLP)
    assert (bridge.transport(Z_0, covariates=1.0) - Z_0 - 1).abs().mean() < 0.1


def test_command_line_trains_and_generates_with_covariate_files(cli):
    np.save("target.npy", TARGET)
    np.save("embedding.npy", functional.one_hot(LABELS).float())
    data = "data=files data.source=noise data.target=target.npy data.covariates=embedding.npy"
    method = ["method=icfm", *(f"method.{key}={value}" for key, value in MLP.items())]
    assert "held-out" in cli("train", *data.split(), *method, "output=run").out
    options = "input=noise samples=2000 covariates=embedding.npy seed=0 output=samples.npy"
    cli("transport", "model=run", *options.split())
    assert np.abs(np.load("samples.npy")[:, 0] - 3 * LABELS.numpy()).mean() < 0.6
