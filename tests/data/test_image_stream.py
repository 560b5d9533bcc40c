"""Streaming images in crops, and the size of the outputs."""

import signal

import numpy as np
import pytest
import torch
from run_helpers import interrupt_run
from synthetic_images import add_haze, convert_to_batch, draw_scenes, read_scene, save_scenes

import bridgematch as bm
from bridgematch.data.images import stream as image_stream
from bridgematch.data.sources.images import ImageSource

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")


@pytest.mark.parametrize(
    ("override", "size"),
    [("seed=0", (9, 31)), ("data.crop=6", (9, 31)), ("data.framing=centre", (6, 6))],
)
def test_output_size_follows_the_framing(cli, override, size):
    levels = np.linspace(0, 1, 20)[:, None, None] * np.ones((6, 6))
    save_scenes("a", 0.2 * levels + 0.1)
    save_scenes("b", 0.2 * levels + 0.6)
    flow = "codec=none", "method=icfm", "method.steps=1", "method.solver_steps=1", "sample_grids=0"
    cli("train", "data=images", "data.source=a", "data.target=b", *flow, override, "output=run")
    save_scenes("new", [np.full((9, 31), 0.2)])
    cli("transport", "model=run", "input=new", "output=out")
    assert read_scene("out/0.png").shape == size
    np.testing.assert_allclose(read_scene("out/0.png"), 0.7, atol=0.03)


def test_random_crops_and_flips_are_seeded_and_shared_within_a_pair(tmp_path):
    ramp = np.arange(200).reshape(1, 10, 20) / 255
    endpoints = {
        "source": save_scenes(tmp_path / "a", ramp),
        "target": save_scenes(tmp_path / "b", 1 - ramp),
    }
    marginals = ImageSource(
        **endpoints, crop=4, flip=True, paired=True, framing="auto"
    ).load_marginals(0)
    stream = image_stream.attach_image_stream(marginals, False, 0).stream
    first, second = (pairs for pairs, _ in zip(stream.buffers(0, 0), range(2), strict=False))
    torch.testing.assert_close(first.x_0, 1 - first.x_1)
    assert set((255 * first.x_0.diff(dim=3)).round().unique().tolist()) == {-1, 1}
    assert len((255 * first.x_0).round().unique()) > 180
    assert torch.equal(next(stream.buffers(1, 0)).x_0, second.x_0)
    assert not any(torch.equal(first.x_0, p.x_0) for p in (second, next(stream.buffers(0, 1))))


def test_directory_above_the_memory_limit_is_streamed(tmp_path, monkeypatch):
    for name, value in {
        "MAX_IN_MEMORY_NUMEL": 100,
        "MAX_BUFFER_NUMEL": 16,
        "MIN_BUFFER_SIZE": 4,
    }.items():
        monkeypatch.setattr(image_stream, name, value)
    directory = save_scenes(tmp_path, np.arange(20)[:, None, None] * np.ones((2, 2)) / 255)
    marginals = ImageSource(source=directory, target=directory, framing="auto").load_marginals(0)
    assert (
        image_stream.attach_image_stream(marginals, True, 0) is marginals
    )  # Latents fit in memory.
    marginals = image_stream.attach_image_stream(marginals, False, 0)
    buffers = [
        pairs.x_1 for pairs, _ in zip(marginals.stream.buffers(0, 0), range(30), strict=False)
    ]
    assert len(marginals.x_0) == len(buffers[0]) == 4 and len(torch.cat(buffers).unique()) == 20


def test_streamed_run_resumes_exactly(cli, monkeypatch):
    save_scenes("a", add_haze(draw_scenes(2, 12, 12)))
    save_scenes("b", draw_scenes(2, 12, 12, seed=1))
    overrides = ["data=images", "data.source=a", "data.target=b", "data.crop=8", "data.flip=true"]
    overrides += ["method=patch_map", "method.width=4", "method.steps=12", "steps_per_execution=2"]
    cli("train", *overrides, "sample_grids=0", "output=whole")
    interrupt_run(
        cli, monkeypatch, [*overrides, "sample_grids=0", "output=cut"], signal.SIGINT, lambda _: 6
    )
    cli("train", "resume=cut")
    x = convert_to_batch(draw_scenes(1))
    assert torch.equal(bm.load("cut").transport(x), bm.load("whole").transport(x))
