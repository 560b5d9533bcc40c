"""`fit` reads torch data sets and loaders as streams."""

import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import sample_gaussians
from processes import Python
from run_helpers import assert_same_run, interrupt_run
from stream_datasets import AugmentedDataset, EndlessDataset
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import bridgematch as bm

pytestmark = pytest.mark.usefixtures("brief_reports")
X = sample_gaussians(1, 1, 2000, 2)[0]
SMALL = {"steps": 150, "batch_size": 128, "buffer": 1024}
NEURAL = SMALL | {"width": 16}


@pytest.mark.parametrize(
    "method, settings",
    [
        ("light_sb", SMALL),
        ("light_sbb_m", SMALL | {"steps": 50, "iterations": 3}),
        ("icfm", NEURAL | {"pca": 2}),
        ("otcfm", NEURAL | {"block": 256, "refresh": 50}),
        ("dsbm_imf", NEURAL | {"iterations": 2, "pairs": 2000, "solver_steps": 8}),
    ],
)
def test_endless_and_augmented_data_sets_are_learned(method, settings):
    state = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    output = bm.fit(EndlessDataset(1), target := AugmentedDataset(2), method, **settings).transport(
        X, seed=0
    )
    assert (output.mean(), output.std()) == pytest.approx((5, 2), abs=0.2)
    assert target.read_count > 1.5 * 1024
    np.testing.assert_equal(
        (torch.get_rng_state().numpy(), np.random.get_state()[1], random.getstate()),
        (state[0].numpy(), *state[1:]),
    )


def test_small_data_set_is_augmented_anew_at_each_read():
    target = AugmentedDataset(2, length=20)
    bridge = bm.fit(X, target, "icfm", **NEURAL | {"buffer": 128})
    assert bridge.transport(X).std() == pytest.approx(2, abs=0.25)
    assert target.read_count > 100 * 20


@pytest.mark.slow
def test_worker_count_does_not_change_the_fit():
    dataset, settings = TensorDataset(torch.tensor(X)), NEURAL | {"steps": 60}
    output = [bm.fit(X, dataset, "icfm", workers=n, **settings).transport(X) for n in (0, 1)]
    np.testing.assert_array_equal(*output)


@pytest.mark.parametrize("form", ["two", "one", "loader"])
def test_paired_data_sets_stay_paired(form):
    x, y = torch.tensor(X), torch.tensor(X @ [[0, 1], [-1, 0]])
    data = {
        "two": (TensorDataset(x), TensorDataset(y)),
        "one": (TensorDataset(x, y),),
        "loader": (DataLoader(TensorDataset(x, y), 100, shuffle=True),),
    }[form]
    validation = data if form == "two" else data[0]
    bridge = bm.fit(
        *data,
        method="icfm",
        paired=True,
        validation=validation,
        **NEURAL | {"steps": 250, "width": 32},
    )
    assert bridge.history[-1]["val/squared_error"] < 0.01
    assert (bridge.transport(x) - y).square().mean() < 0.01


class CorruptDataset(IterableDataset):
    def __init__(self, value):
        self.value = value

    def __iter__(self):
        yield from torch.randn(3000, 2)
        yield from torch.full((1, 2), self.value)
        yield from EndlessDataset(1)


class SinglePassDataset(IterableDataset):
    def __init__(self):
        self.rows = iter(torch.randn(1500, 2))

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize(
    "target, settings, message",
    [
        (CorruptDataset(torch.nan), {}, "target's stream: row .* is nan"),
        (CorruptDataset(1e8), {}, r"outlier .*1e\+08"),
        (SinglePassDataset(), {}, "has run out"),
        (TensorDataset(torch.ones(0, 2)), {}, "target: is empty"),
        (TensorDataset(torch.ones(9, 3)), {}, "3 feature column"),
        (TensorDataset(torch.ones(9, 2)), {"paired": True}, "equal lengths"),
        (EndlessDataset(1), {"validation": 0.1}, r"validation=\(x_0, x_1\)"),
    ],
)
def test_invalid_stream_raises_input_error(target, settings, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(X, target, "icfm", **NEURAL, **settings)


def test_outlier_in_a_later_buffer_is_dropped_on_request():
    with pytest.warns(bm.RowWarning, match=r"1e\+08"):
        output = bm.fit(X, CorruptDataset(1e8), "icfm", keep_wild_rows=False, **NEURAL).transport(X)
    assert output.std() == pytest.approx(1, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["icfm", "reflow"])
def test_streamed_run_resumes_exactly(cli, monkeypatch, method):
    arguments = [
        "data=own",
        "data.source={_target_:stream_datasets.EndlessDataset,std:1}",
        "data.buffer=512",
    ]
    arguments += [
        "data.target={_target_:stream_datasets.AugmentedDataset,std:2}",
        f"method={method}",
    ]
    arguments += ["method.steps=60", "method.batch_size=64", "method.width=8"]
    arguments += ["method.pairs=200", "method.iterations=2"] * (method == "reflow")
    cli("train", *arguments, "output=uninterrupted")
    interrupt_run(cli, monkeypatch, [*arguments, "output=interrupted"], signal.SIGINT, lambda m: 27)
    assert "give it again" in cli("train", "resume=interrupted", status=1).err
    cli("train", "resume=interrupted", *arguments)
    assert_same_run("uninterrupted", "interrupted")


MEMORY_LIMIT_SCRIPT = """
import resource, warnings, torch, bridgematch as bm
warnings.simplefilter("ignore", bm.FitWarning)
class LargeDataset(torch.utils.data.IterableDataset):
    byte_count = 0
    def __iter__(self):
        base = torch.randn(64, 4096, dtype=torch.float64)
        while True:
            for row in base:
                LargeDataset.byte_count += row.nbytes
                yield row
def fit(steps):
    small = dict(batch_size=64, buffer=64, width=4, depth=1, solver_steps=1, keep_wild_rows=True)
    bm.fit(LargeDataset(), LargeDataset(), "icfm", steps=steps, device="cpu", **small)
fit(2)
limit = 2**27
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + limit, used + limit))
fit(330)
print(LargeDataset.byte_count / limit)
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="It reads /proc.")
def test_fit_reads_ten_times_the_memory_limit(tmp_path):
    (script := tmp_path / "fit.py").write_text(MEMORY_LIMIT_SCRIPT)
    assert (process := Python(str(script))).wait() == 0, process.err
    assert float(process.out) > 10
