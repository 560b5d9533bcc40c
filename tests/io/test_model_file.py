"""A model file loads exactly, or is rejected with an error that names it."""

import json
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import bridgematch as bm
from bridgematch.io import model_file

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    bm.load(STORED / "v2/full.safetensors").save(path)
    return path


@given(st.data())
def test_bit_flip_or_truncation_never_gives_another_bridge(model_path, data):
    content = bytearray(model_path.read_bytes())
    offset = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        content[offset] ^= 1 << data.draw(st.integers(0, 7))
    else:
        del content[offset:]
    corrupt_path, original = model_path.with_name("corrupt"), bm.load(model_path)
    corrupt_path.write_bytes(content)
    x = np.ones((3, *original.layout.shape))
    try:
        output = bm.load(corrupt_path).transport(x, seed=0)
    except bm.InputError as error:
        assert str(corrupt_path) in str(error)
    else:
        np.testing.assert_array_equal(output, original.transport(x, seed=0))


@pytest.mark.parametrize("write", [save_file, torch.save], ids=["safetensors", "pickle"])
def test_file_of_another_program_is_rejected(write, tmp_path):
    write({"weight": torch.ones(2)}, tmp_path / "model")
    with pytest.raises(bm.InputError, match="not a bridgematch model"):
        bm.load(tmp_path / "model")


def test_missing_file_is_reported(tmp_path):
    with pytest.raises(bm.InputError, match="absent: no such model file"):
        bm.load(tmp_path / "absent")


def test_newer_format_is_rejected(model_path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 99)
        bm.load(model_path).save(tmp_path)
    with pytest.raises(bm.InputError, match=r"format version 99.*Upgrade"):
        bm.load(tmp_path)


def test_name_in_file_is_never_imported(model_path, tmp_path):
    header, tensors = model_file.read_model(model_path)
    header = json.loads(json.dumps(header).replace('"kind": "mixture"', '"kind": "this.s"'))
    model_file.write_model(tmp_path / "model", header, tensors)
    with pytest.raises(bm.InputError, match="Unknown kind of model"):
        bm.load(tmp_path / "model")
    assert "this" not in sys.modules


def test_failed_save_preserves_existing_file(model_path, tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"existing")

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*model\.safetensors"):
        bm.load(model_path).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"existing"]


def test_loading_and_transport_import_no_training_library(model_path):
    code = (
        "import sys, bridgematch as bm; assert 'torch' not in sys.modules;"
        f"bridge = bm.load({str(model_path.parent)!r});"
        "bridge.transport([[0] * bridge.layout.shape[0]]);"
        "print(*{'lightning', 'wandb', 'ot', 'hydra', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def iterate_key_paths(node, key_path):
    """Yield the keys that lead to `node`, and to each JSON value inside it."""
    yield key_path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from iterate_key_paths(node[key], (*key_path, key))


@pytest.mark.parametrize("name", ["full", "two_way", "course_of_classes"])
@given(data=st.data())
def test_malformed_header_loads_completely_or_is_rejected(tmp_path_factory, name, data):
    header, tensors = model_file.read_model(STORED / f"v1/{name}.safetensors")
    *parents, key = data.draw(st.sampled_from([*iterate_key_paths(header["route"], ("route",))]))
    value = data.draw(st.sampled_from([None, 0, -1, 10**9, "x", [], {}, [0, 1, 2]]))
    reduce(getitem, parents, header)[key] = value
    path = tmp_path_factory.mktemp("malformed") / "model"
    model_file.write_model(path, header, tensors)
    try:
        bridge = bm.load(path)
        x, conditions = np.ones((2, *bridge.layout.shape)), bridge.piecewise_model.conditions
        output = bridge.transport(x, condition=conditions and conditions.group_names[0])
    except (bm.InputError, bm.NumericalError) as error:
        assert len(str(error)) < 500
    else:
        assert output.shape == x.shape
