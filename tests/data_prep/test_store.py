import h5py
import pytest

import sgg
from sgg.data_prep.files import write_atomically
from sgg.data_prep.store import write_dataset


@pytest.fixture
def stored(scenes, tmp_path):
    write_dataset(sgg.open_dataset(scenes), tmp_path / "d.h5")
    return tmp_path / "d.h5"


def test_truncated_file_error_names_file(stored):
    stored.write_bytes(stored.read_bytes()[:2000])
    with pytest.raises(sgg.InputError, match=r"d\.h5 .* truncated"):
        sgg.open_dataset(stored)


def test_edited_file_is_rejected(stored):
    with h5py.File(stored, "r+") as file:
        file["train/labels"][0] = 99
    with pytest.raises(sgg.InputError, match="damaged or was edited"):
        sgg.open_dataset(stored)


def test_later_format_version_requires_upgrade(stored):
    with h5py.File(stored, "r+") as file:
        file.attrs["version"] = 3
    with pytest.raises(sgg.InputError, match=r"version 3.*Upgrade"):
        sgg.open_dataset(stored)


def test_mutating_graph_does_not_mutate_dataset(stored):
    test = sgg.open_dataset(stored).split("test")
    test[-1].labels[:] = 99
    assert test.labels.max() < 4
    assert test[1:3].ids == test.ids[1:3]


def test_interrupted_write_keeps_previous_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
