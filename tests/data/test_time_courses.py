"""A bridge through several snapshots works in the user's time units."""

import anndata
import numpy as np
import pandas as pd
import pytest
from helpers import compute_paired_covariance, compute_schrodinger_covariance, sample_gaussians

import bridgematch as bm

rng = np.random.default_rng(0)
SNAPSHOTS = {
    time: rng.normal(mean, std, (count, 2))
    for time, mean, std, count in [(10, 0, 1, 3000), (11, 4, 2, 5000), (15, -4, 0.5, 2000)]
}
SETTINGS = {
    "light_sb": {"components": 2, "backward": False, "steps": 80},
    "otcfm": {"steps": 250, "batch_size": 512, "blocks": 4, "block": 400, "width": 32},
}
QUICK_FIT = {"components": 1, "backward": False, "check": False}


@pytest.fixture(scope="module")
def bridges(tmp_path_factory):
    """A bridge for each method, after saving and loading."""
    directory = tmp_path_factory.mktemp("models")
    for method, settings in SETTINGS.items():
        bm.fit_course(SNAPSHOTS, method=method, **settings).save(directory / method)
    return {method: bm.load(directory / method) for method in SETTINGS}


@pytest.mark.parametrize("method", SETTINGS)
def test_paths_match_every_snapshot(bridges, method):
    path = bridges[method].trajectory(SNAPSHOTS[10], [15, 10, 11, 12], seed=0)
    np.testing.assert_allclose(path.mean((1, 2)), [-4, 0, 4, 2], atol=0.12)
    np.testing.assert_allclose(path.std((1, 2))[:3], [0.5, 1, 2], rtol=0.06)
    assert np.corrcoef(path[1, :, 0], path[0, :, 0])[0, 1] > 0.3


@pytest.mark.parametrize("method", SETTINGS)
def test_transport_starts_from_an_intermediate_snapshot(bridges, method):
    output = bridges[method].transport(SNAPSHOTS[11], start=11, seed=0)
    assert output.mean() == pytest.approx(-4, abs=0.05)


@pytest.mark.parametrize("options", [{"t": 10.5, "start": 11}, {"start": 9}, {"t": 16}])
@pytest.mark.parametrize("method", SETTINGS)
def test_time_outside_the_remaining_span_is_rejected(bridges, method, options):
    with pytest.raises(bm.InputError):
        bridges[method].transport(SNAPSHOTS[11], **options)


def test_reverse_transport_reaches_the_first_snapshot(bridges):
    output = bridges["otcfm"].transport(SNAPSHOTS[15], reverse=True)
    assert output.std() == pytest.approx(1, abs=0.1)


def test_eps_is_per_unit_of_the_users_time():
    source, target = sample_gaussians(1, 1, 200_000)
    bridge = bm.fit_course({0: source, 4: target}, method="light_sb", eps=0.25, **QUICK_FIT)
    result = compute_paired_covariance(source, bridge.transport(source, seed=0))
    assert result == pytest.approx(compute_schrodinger_covariance(1, 1, 1), rel=0.02)


def test_each_row_starts_from_its_own_time():
    frames = [pd.DataFrame(x, columns=["a", "b"]).assign(day=t) for t, x in SNAPSHOTS.items()]
    frame = pd.concat(frames).sample(frac=1, random_state=0)
    output = bm.fit_course(frame, "day", steps=100, **QUICK_FIT).transport(frame, seed=0)
    np.testing.assert_allclose(output.a.groupby(frame.day.to_numpy()).mean(), -4, atol=0.1)
    is_last = frame.day == 15
    pd.testing.assert_frame_equal(output[is_last], frame[is_last], check_dtype=False)


@pytest.mark.parametrize("is_anndata", [False, True])
def test_output_records_its_time_for_the_next_transport(is_anndata):
    times = np.repeat(np.float32([0.1, 0.3, 0.7]), 300)
    x = np.random.default_rng(0).normal(20 * times[:, None], 1, (900, 2))
    data = pd.DataFrame(x, columns=["a", "b"]).assign(day=times).rename(index=str)
    data = anndata.AnnData(x, data[["day"]]) if is_anndata else data
    bridge = bm.fit_course(data, "day", steps=60, **QUICK_FIT)
    output = bridge.transport(bridge.transport(data[:300], t=0.3, seed=0), t=0.7, seed=0)
    assert float(bridge.layout.read_features(output).mean()) == pytest.approx(14, abs=0.2)


def test_more_than_100_times_are_rejected():
    with pytest.raises(bm.InputError, match="101 times; the limit is 100"):
        bm.fit_course(dict.fromkeys(range(101), SNAPSHOTS[10][:20]))
