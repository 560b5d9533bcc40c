"""The intensity range that a fitted bridge expects, and its errors for other ranges."""

from pathlib import Path

import pytest
import torch

import bridgematch as bm
from bridgematch.data.toys import draw_shapes
from bridgematch.io.model_file import read_model, write_model

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
STORED = Path(__file__).parents[1] / "stored/v1"


@pytest.mark.parametrize(
    "depths",
    [None, [["uint16", 0, 9]], [["uint16", 9, 9]] * 2, [["O", 0, 9]] * 2, [["uint16", "0", 9]] * 2],
)
def test_model_with_invalid_intensity_ranges_is_rejected(tmp_path, depths):
    header, tensors = read_model(STORED / "autoencoder.safetensors")
    header["layout"]["depths"] = depths
    write_model(tmp_path / "model", header, tensors)
    with pytest.raises(bm.InputError, match="not a valid bridgematch model"):
        bm.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["autoencoder", "unet"])
def test_stored_bridge_rejects_images_in_0_to_255(name):
    bridge = bm.load(STORED / f"{name}.safetensors", device="cpu")
    x = torch.rand(2, *bridge.layout.shape, generator=torch.Generator().manual_seed(0))
    bridge.transport(1.3 * x - 0.1)
    for scaled in (255 * x, (255 * x).byte().numpy()):
        with pytest.raises(bm.InputError, match="Divide images by 255"):
            bridge.transport(scaled)
    bridge.transport(255 * x, check_range=False)


@pytest.mark.parametrize("options", [{}, {"pca": 5}, {"standardise": True}])
def test_bridge_accepts_only_the_range_that_it_was_fitted_on(options):
    discs = draw_shapes("discs", 100)[:, ::2, ::2]
    output = bm.fit(discs, discs, steps=30, **options).transport(discs, seed=0)
    assert output.mean() == pytest.approx(discs.mean(), rel=0.15)
    with pytest.raises(bm.InputError, match="Divide images by 255"):
        bm.fit(discs / 255, discs / 255, steps=30, **options).transport(discs)
