"""The source "noise" is redrawn during training."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import sample_gaussians
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import TensorDataset

import bridgematch as bm
from bridgematch.data.noise import NoiseSource
from bridgematch.data.samplers import Pairing, PairSampler
from bridgematch.maths.couplings import ExactCoupling
from bridgematch.maths.pairs import Pairs
from bridgematch.runtime.randomness import create_generator

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
TARGET = 5 + sample_gaussians(1, 3, 500, 2)[1]
NOISE = NoiseSource(torch.zeros(1), torch.tensor(1.0), seed=0)


@pytest.mark.parametrize(
    "method, target",
    [("icfm", TARGET), ("light_sb", TARGET), ("icfm", TensorDataset(torch.tensor(TARGET)))],
    ids=["neural", "mixture", "stream"],
)
def test_every_batch_has_new_standard_normal_noise(method, target):
    batches = []
    callback = LambdaCallback(on_train_batch_start=lambda _, __, batch, *a: batches.append(batch))
    settings = {"steps": 12, "batch_size": 2048, "callbacks": callback, "check": False}
    settings |= {"components": 1, "backward": False} if method == "light_sb" else {"width": 4}
    bridge = bm.fit("noise", target, method, **settings)
    noise = bridge.first_segment.scaling.inverse(torch.cat([b.x_0 for b in batches]), 0.0)
    assert len(noise.unique(dim=0)) == 12 * 2048
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_each_pairing_round_pairs_new_noise():
    x = torch.arange(16.0)[:, None]
    pairing = Pairing(ExactCoupling(), 16, 1, refresh=1)
    sampler = PairSampler(Pairs(x, x, paired=False), pairing, NOISE)
    batches = [
        sampler.draw_pairs(16, position, partial(create_generator, 0)) for position in range(3)
    ]
    assert len(torch.cat([batch.x_0 for batch in batches]).unique()) == 3 * 16
    for x_0, x_1 in batches:  # On a line, the optimal coupling is monotone.
        assert torch.equal(x_0.argsort(0), x_1.argsort(0))


def test_advance_redraws_the_samples_that_generate_pairs():
    x = torch.zeros(16, 1)
    sampler = PairSampler(Pairs(x, x, paired=False), noise=NOISE)
    sources = [sampler.advance() or sampler.pairs.x_0 for _ in range(2)]
    assert len(torch.cat(sources).unique()) == 2 * 16


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_iterative_fit_from_noise_resumes_exactly(tmp_path):
    def fit_reflow(**options):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=15, save_top_k=-1)
        settings = {"steps": 10, "iterations": 3, "pairs": 100, "batch_size": 32, "width": 4}
        return bm.fit("noise", TARGET, "reflow", callbacks=saver, check=False, **settings | options)

    expected = fit_reflow().generate(8, seed=0)
    resumed = fit_reflow(ckpt_path=tmp_path / "step=15.ckpt")
    np.testing.assert_array_equal(resumed.generate(8, seed=0), expected)


def test_weighted_columns_keep_their_weight_under_a_rotation():
    samples = torch.randn(20_000, 2, generator=create_generator(0)) * torch.tensor([1, 2.5])
    rotation = torch.tensor([[0.6, 0.8], [-0.8, 0.6]])
    source = NoiseSource.from_samples(samples, lambda x: (x - 1) @ rotation / 2, 2.0, seed=0)
    restored = 2 * source.sample(50_000, create_generator(1)) @ rotation.T + 1
    np.testing.assert_allclose(restored.mean(0), 0, atol=0.03)
    np.testing.assert_allclose(restored.std(0), [1, 2.5], rtol=0.02)


def test_binary_column_keeps_its_rate():
    frame = pd.DataFrame(TARGET, columns=["a", "b"]).assign(flag=1 * (np.arange(500) % 5 == 0))
    bridge = bm.fit("noise", frame, "icfm", steps=200, width=32, check=False)
    assert np.asarray(bridge.generate(4000, seed=0))[:, 2].mean() == pytest.approx(0.2, abs=0.03)
