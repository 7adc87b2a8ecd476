"""Duplicate images in `sgg data split` and `sgg data check`."""

from itertools import permutations

import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.data_prep.duplicates import merge_duplicate_groups
from sgg.data_prep.image_digests import compute_image_digests, find_duplicates
from sgg.data_prep.splitting import split_dataset
from tests.data_prep.importers.test_jsonl import LINE, write_jsonl_directory
from tests.data_prep.test_inspection import make_record


def write_split(directory, name, colours, **tags):
    """Write one image per entry of `colours`. Equal colours give byte-identical files."""
    lines = []
    for index, colour in enumerate(colours):
        id = f"{name}{index}"
        Image.new("L", (500, 375), colour).save(directory / f"{id}.png", compress_level=1)
        lines.append(LINE | {"id": id, "image": f"{id}.png"})
        lines[-1] |= {key: values[index] for key, values in tags.items()}
    return write_jsonl_directory(directory, *lines, name=f"{name}.jsonl")


def assert_no_overlap(data):
    for first, second in permutations(map(compute_image_digests, data.splits.values()), 2):
        assert not find_duplicates(first, second).any()


def test_groups_are_the_transitive_closure_of_find_duplicates():
    rng = np.random.default_rng(0)
    for _ in range(30):
        digests = (rng.integers(1, 20, (12, 2)) * (rng.random((12, 2)) < 0.7)).astype(np.uint64)
        groups = np.unique(rng.integers(0, 30, 12), return_inverse=True)[1]
        linked = np.array([find_duplicates(digests, row[None]) for row in digests])
        closure = np.linalg.matrix_power(linked | (groups[:, None] == groups), 12)
        expected = np.unique([groups[row].min() for row in closure], return_inverse=True)[1]
        assert merge_duplicate_groups(digests, groups).tolist() == expected.tolist()


def test_split_keeps_duplicates_and_their_groups_together(tmp_path):
    colours, videos = [0, 1, 1, 2, 2, 3, 4, 5, 6, 7], [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    data = sgg.open_dataset(write_split(tmp_path, "train", colours, video=videos))
    for seed in range(10):
        result = split_dataset(data, (0.4, 0.3, 0.3), seed)
        assert_no_overlap(result)
        assert result.counts == data.counts
        result = split_dataset(data, (0.4, 0.3, 0.3), seed, group_by="video")
        grouped = sorted(sorted(set(split.tags["video"])) for split in result.splits.values())
        assert grouped == [[0, 1, 2], [3], [4]]


def test_split_without_duplicates_is_stable_across_releases(tmp_path):
    data = sgg.open_dataset(write_split(tmp_path, "train", range(12)))
    result = split_dataset(data, (0.5, 0.25, 0.25), 3)
    assert [result.split(name).ids for name in ("val", "test")] == [
        ["train0", "train4", "train11"],
        ["train1", "train6", "train7"],
    ]


def test_split_of_train_drops_duplicates_of_test(tmp_path):
    write_split(tmp_path, "test", [1, 9])
    data = sgg.open_dataset(write_split(tmp_path, "train", [0, 1, 2, 3]))
    result = split_dataset(data, (0.5, 0.5, 0), only="train")
    assert sorted(result.split("train").ids + result.split("val").ids) == [
        f"train{index}" for index in (0, 2, 3)
    ]
    assert result.split("test").fingerprint == data.split("test").fingerprint
    assert "Dropped 1 images of train that are also in test, such as image train1." in result.notes


def test_split_explains_too_few_distinct_images(tmp_path):
    data = sgg.open_dataset(write_jsonl_directory(tmp_path, *(LINE | {"id": id} for id in "abc")))
    with pytest.raises(sgg.InputError, match="Duplicate images count as one group"):
        split_dataset(data, (0.8, 0.1, 0.1))


def test_check_matches_images_without_files_by_boxes_not_by_id(cli, tmp_path):
    write_jsonl_directory(tmp_path, LINE, make_record("8", [0, 0, 9, 9], [1, 1, 5, 5]))
    other = make_record("8", [0, 0, 9, 9], [1, 1, 5, 6])
    write_jsonl_directory(tmp_path, LINE | {"id": "copy"}, other, name="test.jsonl")
    output = cli("data", "check", tmp_path, fails=True).out
    assert "image 7 of train and image copy of test are the same" in output
    assert "Errors: 1." in output
