"""Fits with the built-in, a pretrained or a custom codec. Nothing is downloaded."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import bridgematch as bm
from bridgematch.data.codecs.autoencoder import Autoencoder
from bridgematch.data.images.listing import open_images
from bridgematch.data.toys import draw_shapes
from bridgematch.methods.pipeline.latent_cache import LatentCache

DISCS, CROSSES = (draw_shapes(shape_name, 400) for shape_name in ("discs", "crosses"))
QUICK_OVERRIDES = [
    "codec=autoencoder",
    "codec.steps=4",
    "codec.width=8",
    "codec.latents=4",
    "method.steps=5",
]
QUICK_OVERRIDES += ["sample_grids=1"]


def convert_to_batch(images):
    return torch.tensor(images)[:, None] / 255


def save_mixed_formats(directory, images):
    for i, image in enumerate(images):
        path = Path(directory, f"part{i % 2}", f"{i}.{['png', 'JPG', 'webp'][i % 3]}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def compute_box_coverage(x):
    """Return the covered fraction of the bounding box: 0.79 for a disc, 0.56 for a cross."""
    x = x[:, 0].clamp(0, 1) / x.amax((1, 2, 3))[:, None, None]
    return x.sum((1, 2)) / (x.amax(1).sum(1) * x.amax(2).sum(1))


def test_latent_cache_encodes_only_changed_images(tmp_path, monkeypatch):
    save_mixed_formats(tmp_path / "in", DISCS[:6])
    codec, cache, counts = Autoencoder((3, 64, 64), 4, 8), LatentCache(tmp_path / "cache"), []
    encode = codec.encode
    monkeypatch.setattr(codec, "encode", lambda x: counts.append(len(x)) or encode(x))
    first = cache.encode(codec, open_images(tmp_path / "in"))
    assert torch.equal(cache.encode(codec, open_images(tmp_path / "in")), first)
    Image.fromarray(CROSSES[0]).save(tmp_path / "in/part0/0.png")
    changed = cache.encode(codec, open_images(tmp_path / "in"))
    assert counts == [6, 1]
    assert (changed != first).any(1).tolist() == [True] + [False] * 5


@pytest.mark.slow
def test_autoencoder_translates_discs_to_crosses_of_the_same_brightness(cli):
    cli(
        "train",
        "data=shapes",
        "data.rows=600",
        "codec=autoencoder",
        "codec.steps=500",
        "codec.width=8",
        "codec.finish_steps=100",
        "method.steps=60",
        "method.backward=false",
        "sample_grids=1",
        "output=run",
    )
    assert Path("run/samples.png").exists() and Path("run/strip.png").exists()
    x = convert_to_batch(DISCS)
    y = bm.load("run").transport(x, seed=0)
    threshold = (
        compute_box_coverage(x).mean() + compute_box_coverage(convert_to_batch(CROSSES)).mean()
    ) / 2
    assert (compute_box_coverage(y) < threshold).float().mean() > 0.95
    assert np.corrcoef(x.amax((1, 2, 3)), y.amax((1, 2, 3)))[0, 1] > 0.4
    scores = json.loads(Path("run/metrics.json").read_text())
    assert scores["change_ratio"] < 0.65 and scores["sharpness"] > 0.8


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
def test_directory_translation_keeps_file_names(cli):
    save_mixed_formats("a", DISCS[:40])
    save_mixed_formats("b", CROSSES[:40])
    cli("train", "data=images", "data.source=a", "data.target=b", *QUICK_OVERRIDES, "output=run")
    cli("transport", "model=run", "input=a", "output=one")
    assert open_images(Path("one")).names == open_images(Path("a")).names
    cli("transport", "model=run", "input=a/part0", "output=two", "samples=2", "seed=0")
    assert open_images(Path("two")).names[:2] == ["0_1.png", "0_2.png"]
    assert "already exists" in cli("transport", "model=run", "input=a", "output=a", status=1).err
    assert "4 held-out images" in cli("evaluate", "model=run", "extractor=null").out

    cli(
        "train",
        "data=images",
        "data.source=noise",
        "data.target=b",
        *QUICK_OVERRIDES,
        "output=noise",
    )
    cli("transport", "model=noise", "input=noise", "samples=5", "output=new")
    assert len(open_images(Path("new"))) == 5


class PoolingCodec:
    def encode(self, x):
        return torch.nn.functional.avg_pool2d(x, 2)

    def decode(self, z):
        return torch.nn.functional.interpolate(z, scale_factor=2)


def test_custom_codec_is_required_at_load(tmp_path):
    source, target = convert_to_batch(DISCS), convert_to_batch(CROSSES)
    bridge = bm.fit(source, target, codec=PoolingCodec(), pca=12)
    output = bridge.transport(source, seed=0)
    assert float(output.mean()) == pytest.approx(float(target.mean()), rel=0.05)
    bridge.save(tmp_path / "m")
    with pytest.raises(bm.InputError, match="codec="):
        bm.load(tmp_path / "m")
    assert torch.equal(
        bm.load(tmp_path / "m", codec=PoolingCodec()).transport(source, seed=0), output
    )


def test_diffusers_codec_is_stored_by_name_and_checked_at_load(cli):
    from diffusers import AutoencoderKL
    from transformers import Dinov2Config, Dinov2Model

    def save_autoencoder(seed):
        torch.manual_seed(seed)
        blocks = {
            "down_block_types": ["DownEncoderBlock2D"] * 3,
            "up_block_types": ["UpDecoderBlock2D"] * 3,
        }
        AutoencoderKL(
            **blocks, block_out_channels=[8] * 3, norm_num_groups=4, latent_channels=2
        ).save_pretrained("vae")

    save_autoencoder(0)
    Dinov2Model(
        Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    ).save_pretrained("dino")
    grid = "preset=latent_grid", "method=icfm", "method.width=4", "method.steps=5", "sample_grids=1"
    cli(
        "train",
        "data=shapes",
        "data.rows=100",
        "codec=diffusers",
        "codec.model=vae",
        *grid,
        "output=run",
    )
    assert bm.load("run").part().layout.shape == (2, 4, 4)
    assert (
        Path("run/model.safetensors").stat().st_size
        < Path("vae/diffusion_pytorch_model.safetensors").stat().st_size / 2
    )
    cli("evaluate", "model=run", "extractor=dino", "output=scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert scores["frechet_dinov2_floor"] < scores["frechet_dinov2_reconstruction"]
    save_autoencoder(1)
    assert "other weights" in cli("evaluate", "model=run", "extractor=null", status=1).err


@pytest.mark.parametrize("data", ["adult_to_child", "noise_to_child"])
def test_face_configs_run_on_synthetic_latents(cli, data):
    rng = np.random.default_rng(0)
    age = rng.integers(-1, 40, (3000, 1))
    latents = rng.normal(0, 0.3, (3000, 24)) + np.where(age < 0, 50, np.where(age < 18, 2, -2))
    np.save("latents.npy", latents.astype("float32"))
    np.save("age.npy", age)
    np.save("gender.npy", rng.choice(["male", "female"], (3000, 1)))
    Path(f"{data}.py").write_text(
        "class Faces:\n  def decode(self, z):\n    return z.sigmoid().view(-1, 3, 2, 4)"
    )
    overrides = [
        f"data={data}",
        "data.folder=.",
        "data.train_rows=2500",
        "data.only=female",
        "preset=faces",
    ]
    cli("train", *overrides, "method.steps=50", f"own_codec={data}:Faces", "output=run")
    assert bm.load("run").settings["beta"] == 5 and Path("run/strip.png").exists()
    np.save("adults.npy", latents[age[:, 0] >= 18][:3])
    input_overrides = ["input=noise", "samples=3"] if "noise" in data else ["input=adults.npy"]
    cli("transport", "model=run", *input_overrides, f"own_codec={data}:Faces", "output=out")
    assert float(open_images(Path("out")).load().mean()) == pytest.approx(0.88, abs=0.03)
