"""Adversarial bridge matching."""

import signal
from pathlib import Path

import pytest
import torch
from run_helpers import assert_same_run, interrupt_run
from synthetic_images import draw_bars, measure_verticality, save_extractor, save_images

import bridgematch as bm

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")

SOURCE, TARGET = draw_bars(200, 0, False, side=8), draw_bars(200, 1, True, side=8)
HELD_OUT = draw_bars(64, 2, False, side=8), draw_bars(64, 3, True, side=8)
SMALL = {"extractor": None, "width": 16, "depth": 2, "discriminator_width": 16, "check": False}


@pytest.fixture(scope="module", params=[1, 2], ids="calls={}".format)
def bridge(request, device):
    settings = SMALL | {"steps": 130, "calls": request.param, "refresh": 25, "device": device}
    return bm.fit(SOURCE, TARGET, "asbm", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_outputs_have_the_destinations_content(bridge, reverse):
    output = bridge.transport(HELD_OUT[reverse], reverse=reverse, seed=0)
    assert measure_verticality(output) == pytest.approx(-1 if reverse else 1, abs=0.3)


@pytest.mark.slow
def test_outputs_keep_their_inputs_colours(bridge):
    x = HELD_OUT[0]
    colours = torch.stack([z.mean((2, 3)).flatten() for z in (x, bridge.transport(x, seed=0))])
    assert colours.corrcoef()[0, 1] > 0.8


@pytest.mark.slow
def test_outputs_depend_on_the_seed_alone(bridge):
    first, repeated, second = (bridge.transport(HELD_OUT[0], seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, repeated) and (first - second).std() > 0.002


@pytest.mark.slow
def test_saved_model_gives_the_same_outputs(bridge, tmp_path, device):
    bridge.save(tmp_path / "model")
    loaded = bm.load(tmp_path / "model", device=device)
    assert torch.equal(loaded.transport(TARGET, seed=0), bridge.transport(TARGET, seed=0))


@pytest.mark.parametrize("calls", [1, 3, 4])
def test_nfe_counts_the_network_evaluations(calls):
    bridge = bm.fit(SOURCE, TARGET, "asbm", **SMALL, steps=1, calls=calls, pairs=8, device="cpu")
    evaluations = []
    network = bridge.piecewise_model.segments[0][0].model.network.networks[0]
    network.register_forward_hook(lambda *_: evaluations.append(None))
    bridge.trajectory(SOURCE[:2], [0.1, 0.5, 0.6, 1.0])
    assert len(evaluations) == bridge.settings["nfe"] == calls


def test_intermediate_states_have_the_brownian_bridges_variance():
    bridge = bm.fit(SOURCE, TARGET, "asbm", **SMALL, steps=1, eps=0.04)
    start, middle, end = bridge.trajectory(SOURCE, [0, 0.25, 1], seed=0)
    assert (middle - start.lerp(end, 0.25)).var() == pytest.approx(0.04 * 0.25 * 0.75, rel=0.03)


@pytest.mark.parametrize("channels", [1, 3])
def test_extractor_changes_training(tmp_path, channels):
    save_extractor(tmp_path)
    data = SOURCE[:, :channels], TARGET[:, :channels]
    settings = SMALL | {"steps": 3, "backward": False}
    bridges = [bm.fit(*data, "asbm", **settings | {"extractor": e}) for e in (None, str(tmp_path))]
    outputs = [bridge.transport(data[0], seed=0) for bridge in bridges]
    assert outputs[1].isfinite().all() and not torch.equal(*outputs)


def test_failed_download_names_the_setting_that_avoids_it(monkeypatch):
    def fail(*_):
        raise ConnectionError("The network is unreachable.")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(bm.InputError, match=r"unreachable.*method\.extractor=null"):
        bm.fit(SOURCE, TARGET, "asbm")


def test_reverse_without_backward_generator_is_rejected():
    bridge = bm.fit(SOURCE, TARGET, "asbm", **SMALL, steps=1, backward=False)
    with pytest.raises(bm.UnsupportedError, match="backward=False"):
        bridge.transport(TARGET, reverse=True)


def test_vectors_are_rejected():
    with pytest.raises(bm.UnsupportedError, match="needs images"):
        bm.fit(SOURCE.flatten(1), TARGET.flatten(1), "asbm")


def test_validation_logs_a_loss():
    bridge = bm.fit(SOURCE, TARGET, "asbm", **SMALL, steps=1, validation=0.1)
    assert any("val/loss" in row for row in bridge.history)


@pytest.mark.parametrize("calls", [1, 2])
def test_interrupted_run_resumes_exactly(cli, monkeypatch, calls):
    save_images("a", SOURCE[:20])
    save_images("b", TARGET[:20])
    save_extractor(Path("extractor"))
    arguments = ["data=images", "data.source=a", "data.target=b", "method=asbm", "sample_grids=0"]
    settings = {"extractor": "extractor", "extractor_size": 16, "width": 8, "steps": 6}
    settings |= {"calls": calls, "refresh": 4, "pairs": 8, "flip": True, "augment": True}
    arguments += [f"method.{key}={value}" for key, value in settings.items()]
    arguments += ["steps_per_execution=2", "device=cpu"]
    cli("train", *arguments, "output=whole")
    interrupt_run(cli, monkeypatch, [*arguments, "output=cut"], signal.SIGINT, lambda _: 7)
    cli("train", "resume=cut", "device=cpu", "steps_per_execution=2")
    assert_same_run("whole", "cut")
