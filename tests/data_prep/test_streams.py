"""The limits on decompression and on line length apply to every reader."""

import gzip
import zipfile

import h5py
import numpy as np
import pytest

import sgg
from sgg.data_prep import streams
from sgg.data_prep.files import read_json, read_lines, stream_items
from sgg.data_prep.hdf5 import ColumnReader, open_hdf5
from sgg.data_prep.ink import read_ink

READERS = {
    "lines": lambda path: list(read_lines(path)),
    "json": lambda path: read_json(path, list, "a list"),
    "items": lambda path: list(stream_items(path, "a list")),
    "ink": lambda path: list(read_ink(path)),
}


def write_zip_member(directory, name, content):
    with zipfile.ZipFile(directory / "archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return zipfile.Path(directory / "archive.zip", name)


def test_gzip_with_line_of_8_gigabytes_is_refused(tmp_path):
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(b"x" * 2**23) * 1024)
    with pytest.raises(sgg.InputError, match=r"train\.jsonl\.gz decompresses .* 250 to 1"):
        sgg.open_dataset(tmp_path)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("container", ["gzip", "zip"])
def test_excessive_compression_ratio_is_refused(tmp_path, monkeypatch, reader, container):
    monkeypatch.setattr(streams, "MAX_UNCHECKED_BYTES", 1000)
    content = b"[" + b" " * 2**20 + b"]"
    if container == "zip":
        path = write_zip_member(tmp_path, "file.ndjson", content)
    else:
        (path := tmp_path / "file.ndjson.gz").write_bytes(gzip.compress(content))
    with pytest.raises(sgg.InputError, match=r"file\.ndjson.* above the limit of 250 to 1"):
        READERS[reader](path)


def test_excessive_compression_ratio_in_hdf5_is_refused(tmp_path):
    with h5py.File(path := tmp_path / "file.h5", "w") as file:
        file.create_dataset("labels", (2**40,), np.int64, compression="gzip")
    with pytest.raises(sgg.InputError, match="labels decompresses"), open_hdf5(path, "") as file:
        ColumnReader(file, path, "").read_array("labels", np.int64, -1)


def test_repetitive_predictions_are_within_compression_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_UNCHECKED_BYTES", 0)
    vocabulary = sgg.Vocabulary(["thing"], [f"predicate {index}" for index in range(50)])
    pairs = np.argwhere(~np.eye(30, dtype=bool))
    prediction = sgg.Prediction(
        id="a",
        boxes=[[0, 0, 1, 1]] * 30,
        labels=[0] * 30,
        pairs=pairs,
        predicate_scores=np.full((len(pairs), 50), 0.02),
    )
    sgg.write_predictions(path := tmp_path / "predictions.jsonl.gz", [prediction], vocabulary)
    assert len(list(read_lines(path))) == 1


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_line_limit_applies_to_each_line_not_to_file(tmp_path, monkeypatch, newline):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 200_000)
    (path := tmp_path / "file.txt").write_bytes((b"x" * 200_000 + newline) * 3)
    assert len(list(read_lines(path))) == 3
    path.write_bytes(b"x" + newline + b"x" * 400_000 + newline)
    with pytest.raises(sgg.InputError, match=r"file\.txt has a line above the limit"):
        list(read_lines(path))
