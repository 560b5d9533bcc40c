"""The metrics of `evaluate` on images. Networks have random weights, and nothing is downloaded."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import bridgematch as bm
from bridgematch.data.layout import Layout
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.splits import DataSplit
from bridgematch.evaluation.metrics import image_features as feature_metrics
from bridgematch.evaluation.metrics import images as image_scores
from bridgematch.evaluation.metrics.image_networks import (
    ImageNetwork,
    load_extractor,
    load_inception,
    load_lpips,
)
from bridgematch.maths.distances import compute_kernel_distance

CPU = torch.device("cpu")
MODEL = Path(__file__).parents[1] / "stored/v2/unet.safetensors"
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXELS = ImageNetwork("pixels", lambda x: x[:, 0, :2, :2].flatten(1), {})


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty torch hub cache, whose downloads fail without opening a connection."""

    def reject_download(url, *args, **kwargs):
        raise OSError(f"no route to {url}")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", reject_download)
    (directory := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    return directory


def draw_uniform(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def draw_normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


class ShiftBridge:
    """Adds a constant to each pixel."""

    noise_source, codecs, input_ranges = False, (), None

    def __init__(self):
        self.settings = {"nfe": 3}

    def transport(self, x, **options):
        return x + 0.25


def score_shift(source, target, **options):
    layout = Layout(source.shape[1:], is_image=True)
    test = Marginals(layout, [Snapshot(source), Snapshot(target)])
    dataset = DataSplit(test, test, [], is_training_data=False)
    return image_scores.compute_image_metrics(ShiftBridge(), dataset, 0, **options)[0]


def test_fid_matches_the_closed_form_for_gaussians():
    x, y = draw_normal(2, 20_000, 3)
    assert feature_metrics.compute_fid(2 * x + 1, y) == pytest.approx(3 * (1 + 1), rel=0.03)


@pytest.mark.parametrize(("generated_count", "tolerance"), [(200, 1e-9), (300, 0.02)])
def test_kid_matches_the_unbiased_kernel_distance(generated_count, tolerance):
    x, y = draw_normal(2, 300, 4)
    x, y = x[:generated_count] + 1, y[:200]
    mean, _ = feature_metrics.compute_kid(x, y, seed=0)
    assert mean == pytest.approx(compute_kernel_distance(x, y), rel=tolerance)


def test_dropped_mode_halves_recall_and_keeps_precision():
    generated, real = draw_normal(2, 400, 2)
    real[:200] += 50
    precision, recall = feature_metrics.compute_precision_recall(generated, real)
    assert precision > 0.9
    assert recall == pytest.approx(0.5, abs=0.03)


def test_blocked_kernel_distance_estimates_the_same_value(monkeypatch):
    x, y = draw_normal(2, 900, 4)
    monkeypatch.setattr(feature_metrics, "MAX_KERNEL_BLOCK_SIZE", 300)
    blocked = feature_metrics.compute_kernel_distance(x + 1, y)
    assert blocked == pytest.approx(compute_kernel_distance(x + 1, y), rel=0.03)


def test_feature_metrics_use_every_batch(monkeypatch):
    monkeypatch.setattr(image_scores, "MAX_BATCH_SIZE", 16)
    source, target = draw_uniform(40, 1, 4, 4) / 2, draw_uniform(70, 1, 4, 4, seed=1)
    inception = ImageNetwork("inception", PIXELS.forward, {})
    lpips = ImageNetwork("lpips", lambda a, b: (a - b).mean((1, 2, 3)), {})
    scores = score_shift(source, target, features=PIXELS, inception=inception, lpips=lpips)
    generated, real = PIXELS(source + 0.25), PIXELS(target)
    expected = {
        "rows": 40,
        "nfe": 3,
        "lpips": 0.25,
        "kernel_pixels": compute_kernel_distance(generated, real),
        "kernel_pixels_floor": compute_kernel_distance(real[::2], real[1::2]),
        "fid": feature_metrics.compute_fid(generated, real),
        "fid_untranslated": feature_metrics.compute_fid(PIXELS(source), real),
        "recall": feature_metrics.compute_precision_recall(generated, real)[1],
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_psnr_uses_every_batch(monkeypatch):
    monkeypatch.setattr(image_scores, "MAX_BATCH_SIZE", 16)
    source = draw_uniform(32, 1, 4, 4) / 2
    target = source + 0.25
    target[16:] += 0.1
    assert score_shift(source, target, aligned=True)["squared_error"] == pytest.approx(0.01 / 2)


def test_evaluate_scores_all_given_images_and_names_skipped_metrics(cli):
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(**TINY)).save_pretrained("dino")
    bridge = bm.load(MODEL)
    replace(bridge, layout=replace(bridge.layout, is_image=True)).save("model")
    size = list(bridge.layout.shape[1:])
    for name, count in ("a", 7), ("b", 10):
        Path(name).mkdir()
        for i, x in enumerate(np.random.default_rng(count).integers(0, 256, (count, *size), "u1")):
            Image.fromarray(x).save(f"{name}/{i}.png")
    arguments = "model=model", "source=a", "target=b", "extractor=dino", "seed=5"
    printed = cli("evaluate", *arguments, "output=scores.json").out
    scores = json.loads(Path("scores.json").read_text())
    assert "On 7 held-out images" in printed and "kernel distance on DINOv2" in printed
    assert "Skipped fid, kid, precision, recall" in printed and "download_weights=true" in printed
    assert list(scores["skipped"]) == ["fid, kid, precision, recall", "lpips"]
    assert {"kernel_dinov2_floor", "precision_dinov2", "recall_dinov2"} <= scores.keys()
    expected = {"seed": 5, "split": "given", "output_count": 7, "target_count": 10}
    assert scores["protocol"].items() >= (expected | {"image_size": size}).items()
    assert scores["protocol"]["extractor"]["input_size"] == [70, 70]


def test_vit_classifier_gives_its_own_class_token(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    model = ViTForImageClassification(ViTConfig(**TINY, image_size=16, patch_size=8)).eval()
    model.save_pretrained(tmp_path)
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    x = (draw_uniform(3, 3, 16, 16) * 255).round() / 255
    extractor = load_extractor(str(tmp_path), CPU)
    assert extractor.name == "vit"
    torch.testing.assert_close(extractor(x), model.vit(2 * x - 1).last_hidden_state[:, 0].detach())


def test_checkpoint_with_missing_weights_is_rejected(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(**TINY)).save_pretrained(tmp_path)
    Dinov2Config(**TINY | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    with pytest.raises(bm.InputError, match=r"extractor=.*lacks encoder\.layer\.1"):
        load_extractor(str(tmp_path), CPU)


@pytest.mark.parametrize("load", [load_inception, load_lpips])
def test_failed_download_names_the_url_and_the_cache_path(load):
    with pytest.raises(bm.InputError, match=r"Cannot load .*checkpoints.*no route.*Copy https"):
        load(CPU, download=True)


def test_inception_loads_from_the_hub_cache(hub_cache, monkeypatch):
    from torch_fidelity import feature_extractor_inceptionv3 as library

    with monkeypatch.context() as patch:
        patch.setattr(library, "load_state_dict_from_url", lambda *args, **kwargs: {})
        patch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda *args: None)
        reference = library.FeatureExtractorInceptionV3("reference", ["2048"])
    torch.save(reference.state_dict(), hub_cache / Path(library.URL_INCEPTION_V3).name)
    pixels = (draw_uniform(1, 3, 8, 8) * 255).byte()
    features = load_inception(CPU, download=False)(pixels / 255)
    torch.testing.assert_close(features, reference(pixels)[0], rtol=1e-5, atol=0)


def test_lpips_loads_from_the_hub_cache_and_grows_with_the_change(hub_cache):
    from torchvision.models import AlexNet, AlexNet_Weights

    with torch.device("meta"):
        shapes = {key: value.shape for key, value in AlexNet().state_dict().items()}
    weights = {  # LPIPS ignores the classifier, which is stored as one broadcast value.
        key: 0.05 * draw_normal(shape) if "features" in key else torch.zeros(()).expand(shape)
        for key, shape in shapes.items()
    }
    torch.save(weights, hub_cache / Path(AlexNet_Weights.DEFAULT.url).name)
    x, other = draw_uniform(2, 1, 1, 16, 16).expand(-1, 3, -1, -1, -1)
    changed = x.lerp(other, torch.tensor([0, 0.2, 1]).view(3, 1, 1, 1))
    same, near, far = load_lpips(CPU, download=False)(changed, x)
    assert same == 0 < near < far
