"""Damaged weights and ONNX files are rejected, and damaged cache entries are recomputed."""

import errno
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import sgg
from sgg.data import feature_cache as cache
from sgg.data.feature_cache import FeatureCache
from sgg.inference.onnx_runtime import append_checksum
from sgg.runs.trust import record_trusted_code
from sgg.utils.weights import read_tensors, write_tensors
from tests.stored.test_stored import STORED

TENSORS = {
    "transposed": torch.arange(6.0).reshape(2, 3).T,
    "strided": torch.arange(6.0)[::6],
    "scalar": torch.tensor(3),
    "empty": torch.zeros(0, 4),
    "bfloat16": torch.ones(3, dtype=torch.bfloat16),
    "mask": torch.tensor([True, False]),
}
FEATURES = np.arange(1, 7, dtype=np.float16).reshape(2, 3)
SAMPLE_KEY = bytes(16)


def test_tensors_of_any_dtype_and_layout_match_checksum(tmp_path):
    write_tensors(path := tmp_path / "model.safetensors", TENSORS)
    torch.testing.assert_close(read_tensors(path), TENSORS)


@pytest.mark.parametrize(
    ("original", "damaged"),
    [
        (np.float32(5).tobytes(), bytes(4)),
        (b"[3,2]", b"[2,3]"),
        (b"I64", b"F64"),
        (b"mask", b"task"),
    ],
)
def test_damaged_tensor_value_shape_dtype_or_name_is_rejected(tmp_path, original, damaged):
    write_tensors(path := tmp_path / "model.safetensors", TENSORS)
    path.write_bytes(path.read_bytes().replace(original, damaged))
    with pytest.raises(sgg.InputError, match=r"model\.safetensors is damaged.* checksum"):
        read_tensors(path)


def test_run_with_zeroed_weights_is_rejected(tmp_path):
    path = shutil.copytree(STORED / "vtranse", tmp_path / "run") / "model.safetensors"
    write_tensors(path, read_tensors(path))
    sgg.load(path.parent)
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    with pytest.raises(sgg.InputError, match="do not match their checksum"):
        sgg.load(path.parent)


def test_onnx_checksum_is_metadata_and_detects_flipped_bit(tmp_path):
    append_checksum(path := Path(shutil.copy(STORED / "photos/sgtr.onnx", tmp_path)))
    assert [entry.key for entry in onnx.load(path).metadata_props][-1] == "sgg_checksum"
    sgg.OnnxRun(path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(sgg.InputError, match=r"sgtr\.onnx is damaged.* checksum"):
        sgg.OnnxRun(path)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SGG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "RESERVED_BYTES", 0)
    return tmp_path / "cache"


def read_or_compute(compute):
    """Return the cached features, or compute and store them, as the data path does."""
    (entry,) = FeatureCache().read_entries("feature", [SAMPLE_KEY])
    if entry is None:
        FeatureCache().write_entries("feature", {SAMPLE_KEY: (entry := compute())})
    return entry


def test_damaged_cache_entry_is_recomputed_and_replaced(cache_directory):
    read_or_compute(lambda: FEATURES)
    (path,) = cache_directory.rglob("*.data")
    content = path.read_bytes()
    for damaged in (
        content.replace(FEATURES.tobytes(), bytes(FEATURES.nbytes)),
        content.replace(b"[2,3]", b"[3,2]"),
        content.replace(b'"F16"', b'"I16"'),
        content.replace(b'"F16"', b'"BF16"'),
        content.replace(b"value", b"valve"),
        bytes(len(content)),
        safetensors.numpy.save({"value": FEATURES * 0}),
        safetensors.torch.save({"value": TENSORS["bfloat16"]}),
    ):
        path.write_bytes(damaged)
        damaged_paths, compute = set(cache_directory.rglob("*.data")), Mock(return_value=FEATURES)
        for _ in range(2):
            np.testing.assert_array_equal(read_or_compute(compute), FEATURES)
        (path,) = set(cache_directory.rglob("*.data")) - damaged_paths
        assert compute.call_count == 1 and path.read_bytes() == content


@pytest.mark.parametrize("fault", ["file", "below_file", "read_only"])
def test_unwritable_cache_error_names_remedies(cache_directory, monkeypatch, fault):
    if fault == "read_only":  # permission bits do not restrict root
        cache_directory.mkdir()
        for target in ("pathlib.Path.open", "pathlib.Path.touch"):
            monkeypatch.setattr(target, Mock(side_effect=OSError(errno.EROFS, "Read-only")))
    else:
        cache_directory.touch()
    if fault == "below_file":
        monkeypatch.setenv("SGG_CACHE", str(cache_directory / "nested"))
    message = "is not writable.* SGG_CACHE.* --no-cache"
    with pytest.raises(sgg.InputError, match=message):
        read_or_compute(lambda: FEATURES)
    with pytest.raises(sgg.InputError, match=message):
        record_trusted_code(b"code")
