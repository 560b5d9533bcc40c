"""Batches keep their labels and conditions, and follow the samples' weights."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import bridgematch as bm
from bridgematch.data.samplers import Pairing, PairSampler
from bridgematch.maths.couplings import EntropicCoupling, ExactCoupling
from bridgematch.maths.pairs import Pairs
from bridgematch.runtime.randomness import create_generator

X_0, X_1, CONDITION = torch.randn(3, 4096, 1, generator=create_generator(0))
EXACT = Pairing(ExactCoupling(), 256, 16)
ENTROPIC = Pairing(EntropicCoupling(0.2), 256, 16)


def draw_batch(pairs, pairing, size=4096):
    return PairSampler(pairs, pairing).draw_pairs(size, 0, partial(create_generator, 0))


def compute_correlation(x, y):
    return float(torch.cat([x, y], 1).T.corrcoef()[0, 1])


@pytest.mark.parametrize("pairing", [None, Pairing(ExactCoupling(), 16, 6)])
def test_pairs_stay_within_their_label(pairing):
    labels = torch.arange(90) % 3
    x_0, x_1 = (torch.cat([x[:90], 1e-3 * labels[:, None]], 1) for x in (X_0, X_1))
    batch = draw_batch(Pairs(x_0, x_1, False, labels=labels), pairing, 96)
    for x in batch:
        assert torch.equal((1e3 * x[:, 1]).round().long(), batch.labels)
    assert set(batch.labels.tolist()) == {0, 1, 2}


@pytest.mark.parametrize("pairing", [None, EXACT, ENTROPIC])
def test_condition_stays_with_its_target(pairing):
    batch = draw_batch(Pairs(X_0, X_1, False, condition=2 * X_1), pairing)
    assert torch.equal(batch.condition, 2 * batch.x_1)


@pytest.mark.parametrize("pairing", [EXACT, ENTROPIC])
@pytest.mark.parametrize("condition", [CONDITION, CONDITION.sign()])
def test_optimal_coupling_leaves_the_source_independent_of_the_condition(pairing, condition):
    batch = draw_batch(Pairs(X_0, X_1 + 2 * condition, False, condition=condition), pairing)
    assert abs(compute_correlation(batch.x_0, batch.condition)) < 0.06
    assert compute_correlation(batch.x_0, batch.x_1 - 2 * batch.condition) > 0.6


@pytest.mark.parametrize("pairing", [None, EXACT])
def test_each_side_is_drawn_by_its_weights(pairing):
    """Weights exp(a x) turn N(0, 1) into N(a, 1)."""
    weights = {"weight_0": (-0.5 * X_0[:, 0]).exp(), "weight_1": (0.5 * X_1[:, 0]).exp()}
    batch = draw_batch(Pairs(X_0, X_1, False, **weights), pairing)
    assert (batch.x_0.mean(), batch.x_1.mean()) == pytest.approx((-0.5, 0.5), abs=0.07)


@pytest.mark.parametrize("pairing", [None, EXACT])
def test_weights_of_labelled_pairs_apply_to_the_targets(pairing):
    labels, weight = torch.arange(4096) % 2, (0.5 * X_1[:, 0]).exp()
    pairs = Pairs(X_0, X_1, False, labels=labels, weight_1=weight * (1 + 2 * labels))
    batch = draw_batch(pairs, pairing)
    assert (batch.x_0.mean(), batch.x_1.mean()) == pytest.approx((0, 0.5), abs=0.07)
    assert batch.labels.float().mean() == pytest.approx(0.75, abs=0.03)


def test_exact_pairs_do_not_depend_on_the_thread_count(monkeypatch):
    pairing = Pairing(ExactCoupling(), block=20, blocks=6)
    expected = pairing.indices(X_0, X_1, create_generator(0))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(pairing.indices(X_0, X_1, create_generator(0)), expected)


def test_states_of_a_path_keep_their_condition():
    path = CONDITION.expand(5, -1, -1)
    batch = draw_batch(Pairs(X_0, X_1, path=path, condition=CONDITION), None)
    assert torch.equal(batch.x_0, batch.condition) and len(batch.t.unique()) == 5


def test_batch_is_a_pytree_of_its_tensors():
    pairs = Pairs(X_0, X_1, False, condition=CONDITION)
    negated = tree_map(torch.neg, pairs)
    assert len(tree_leaves(pairs)) == 3
    assert not negated.paired and torch.equal(negated.condition, -CONDITION)


def test_condition_of_another_length_is_rejected():
    with pytest.raises(bm.InputError, match="4,096, 4,096 and 5 samples"):
        Pairs(X_0, X_1, condition=CONDITION[:5])
