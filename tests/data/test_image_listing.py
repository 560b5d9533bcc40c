"""Listing and decoding directories, `.npz` files and IDX files of images."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bridgematch as bm
from bridgematch.data.images.layout_selection import select_image_layout
from bridgematch.data.images.listing import open_images
from bridgematch.data.toys import draw_shapes
from bridgematch.io.images import raster

DISCS, CROSSES = (draw_shapes(shape_name, 400) for shape_name in ("discs", "crosses"))


def test_mixed_photograph_formats_load_upright(tmp_path):
    upright = np.zeros((60, 60, 3), np.uint8)
    upright[:30] = 255  # white above black
    Image.fromarray(upright).save(tmp_path / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # shown after a quarter turn clockwise
    Image.fromarray(np.rot90(upright)).resize((900, 700)).save(tmp_path / "b.JPG", exif=exif)
    transparent_top = np.dstack([0 * upright, 255 - upright[..., 0]])
    Image.fromarray(transparent_top).save(tmp_path / "c.webp", lossless=True)
    (tmp_path / "sub").mkdir()
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save(tmp_path / "sub/d.png")
    Image.fromarray(upright).convert("P").save(tmp_path / "sub/e.png")
    Image.fromarray(upright).convert("CMYK").save(tmp_path / "sub/f.jpeg")
    for other_file in ("notes.txt", "._a.png", "Thumbs.db"):
        (tmp_path / other_file).write_text("stray")
    image_set = open_images(tmp_path)
    assert image_set.names == ["a.png", "b.JPG", "c.webp", "sub/d.png", "sub/e.png", "sub/f.jpeg"]
    assert select_image_layout([image_set], None, None, False)[0].shape == (1, 64, 64)
    x = image_set.load()
    assert x[:, :, :28].min() > 0.9 and x[:, :, 36:].max() < 0.1


def test_corrupt_and_oversized_image_errors_name_the_file(tmp_path, monkeypatch):
    Image.fromarray(DISCS[0]).resize((200, 200)).save(tmp_path / "cut.png")
    with (
        monkeypatch.context() as patch,
        pytest.raises(bm.InputError, match=r"cut\.png: exceeds the limit"),
    ):
        patch.setattr(raster, "MAX_PIXELS", 1000)
        open_images(tmp_path).load()
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    with pytest.raises(bm.InputError, match=r"cut\.png: is corrupt"):
        open_images(tmp_path).load()


def test_npz_and_idx_images_are_selected_by_label(tmp_path):
    labels = np.arange(10, dtype=np.uint8) % 2
    np.savez(
        tmp_path / "s.npz",
        images=DISCS[:10],
        labels=labels,
        class_names=["even", "odd"],
        old=1 - labels,
    )
    header = struct.pack(">4I", 2051, 10, 16, 16)
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + DISCS[:10].tobytes()))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">2I", 2049, 10) + labels.tobytes())
    )
    for name, *choice in [
        ("s.npz", 1),
        ("s.npz", "odd"),
        ("s.npz", 0, "old"),
        ("t-images-idx3-ubyte.gz", 1),
    ]:
        np.testing.assert_array_equal(open_images(tmp_path / name, *choice).items, DISCS[1:10:2])
    with pytest.raises(bm.InputError, match="Unknown label '7'"):
        open_images(tmp_path / "s.npz", 7)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("container", ["directory", "npz"])
def test_class_labels_reach_a_conditional_model(cli, brief_reports, container, flip):
    labels = np.arange(40) % 2
    noise = np.random.default_rng(0).integers(0, 20, (40, 4, 4))
    pixels = (40 + 150 * labels[:, None, None] + noise).astype("uint8")
    np.savez("npz.npz", images=pixels, labels=labels)
    for index, (label, image) in enumerate(zip(labels, pixels, strict=True)):
        Path(f"directory/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"directory/{label}/{index}.png")
    target, condition = ("npz.npz", "labels") if container == "npz" else ("directory",) * 2
    data = "data.source=noise", f"data.target={target}", f"data.condition={condition}"
    method = "method=icfm", "codec=none", "method.steps=150", "method.batch_size=64"
    cli("train", "data=images", *data, f"data.flip={flip}", *method, "sample_grids=0", "output=run")
    means = [255 * float(bm.load("run").generate(50, condition=c, seed=0).mean()) for c in (0, 1)]
    assert means == pytest.approx([50, 200], abs=20)


def test_corrupt_compressed_array_file_is_rejected(tmp_path):
    compressed = gzip.compress(bytes(1000))
    (tmp_path / "images.gz").write_bytes(compressed[:10] + b"\xff" * 20)
    with pytest.raises(bm.InputError, match="is corrupt"):
        open_images(tmp_path / "images.gz")
