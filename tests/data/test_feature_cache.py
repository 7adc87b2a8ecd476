"""The feature cache: what its keys cover, and its behaviour under damage and concurrent use."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.config.settings import get_arguments
from sgg.data.dataset import SceneGraphDataset
from sgg.data.feature_cache import FeatureCache
from sgg.data.loader import collate_samples
from sgg.modeling import registry
from sgg.modeling.detectors.detr import Detr
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.structures.batch import SampleIndex
from sgg.utils.device import ExecutionConfig

BOXES = np.array([[20, 40, 130, 200]])
KEYS = [bytes([index]) * 16 for index in range(3)]
ENTRIES = {key: np.full((2, 3), key[0] + 1, np.float16) for key in KEYS}


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("SGG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def extract(data, tiny_detr, tmp_path):
    """Extracts one box's features, and reports whether the image had to be decoded."""
    graph = data.split("test")[0]
    path = shutil.copy(graph.image, tmp_path / "image.png")

    def extract_features(boxes=BOXES, modify=lambda detr: None, **settings):
        detr = Detr.from_pretrained(data.vocabulary, **get_arguments(Detr, tiny_detr | settings))
        modify(detr)
        extractor, names = FeatureExtractor(detr, ExecutionConfig()), ["box_features"]
        graphs = [graph.replace(image=path, boxes=boxes, labels=[0], relations=[])]
        dataset = extractor.attach_request(SceneGraphDataset(graphs), names)
        batch = collate_samples(dataset.__getitems__([SampleIndex(0)]))
        features = extractor.extract_features(batch, names).features["box_features"].values
        return SimpleNamespace(features=features, computed="images" in batch.features)

    return extract_features


def test_key_covers_image_boxes_preprocessing_and_weights(extract, tmp_path):
    first, second = extract(), extract()
    assert (first.computed, second.computed) == (True, False)
    assert torch.equal(first.features, second.features)
    assert extract(BOXES * 0.9).computed
    assert extract(short_side=64).computed
    assert extract(
        modify=lambda detr: detr.network.model.input_projection.bias.data.add_(1)
    ).computed
    Image.new("RGB", (224, 224), "red").save(tmp_path / "image.png")
    assert extract().computed


def test_truncated_entry_is_recomputed(extract, cache_root):
    first = extract()
    (path,) = cache_root.rglob("*.data")
    path.write_bytes(path.read_bytes()[:50])
    assert torch.equal(extract().features, first.features)
    assert not extract().computed


def test_full_disk_only_stops_writing(extract, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert extract().computed and extract().computed


@pytest.mark.parametrize("suffix", ["data", "index"])
def test_any_flipped_or_truncated_byte_gives_a_miss_or_the_right_entry(cache_root, suffix):
    FeatureCache().write_entries("feature", ENTRIES)
    (path,) = cache_root.rglob(f"*.{suffix}")
    content = path.read_bytes()
    for offset in range(len(content)):
        flipped = content[:offset] + bytes([content[offset] ^ 0x81]) + content[offset + 1 :]
        for damaged in (flipped, content[:offset]):
            path.write_bytes(damaged)
            entries = dict(zip(KEYS, FeatureCache().read_entries("feature", KEYS), strict=True))
            hits = {key: entry for key, entry in entries.items() if entry is not None}
            assert all(np.array_equal(entry, ENTRIES[key]) for key, entry in hits.items())
            assert len(hits) >= 2 if damaged is flipped else len(hits) < 3


def test_reader_sees_later_writers_and_survives_clear():
    reader, writers = FeatureCache(), [FeatureCache(), FeatureCache()]
    assert reader.find_missing("feature", KEYS) == [True] * 3
    for writer, key in zip(writers, KEYS, strict=False):
        writer.write_entries("feature", {key: (ENTRIES[key], np.arange(0))})
    first, second, third = reader.read_entries("feature", KEYS)
    assert (first[0][0, 0], second[0][0, 0], first[1].shape, third) == (1, 2, (0,), None)
    FeatureCache().clear()
    writers[0].write_entries("feature", {KEYS[2]: (ENTRIES[KEYS[2]], np.arange(0))})
    assert reader.read_entries("feature", KEYS[:2]) == [None, None]
    assert FeatureCache().read_entries("feature", KEYS)[2][0][0, 0] == 3


def test_populate_writes_two_files_for_each_feature_and_estimates_size(
    data, tiny_detr, cache_root, capsys
):
    detr = Detr.from_pretrained(data.vocabulary, **get_arguments(Detr, tiny_detr))
    dataset, names = SceneGraphDataset(data.split("train")), ["box_features", "encoder_map"]
    for _ in range(2):
        FeatureExtractor(detr, ExecutionConfig()).populate_cache(dataset, names, "Caching")
    assert len(list(cache_root.rglob("*.*"))) == 4
    entry_count, byte_count = FeatureCache().measure_usage()
    assert entry_count == 2 * len(dataset)
    assert capsys.readouterr().err.count(f"about {byte_count / 1e6:.1f} MB of disk") == 1


def test_clear_leaves_other_files(cli, cache_root):
    FeatureCache().write_entries("feature", {KEYS[0]: np.zeros(3)})
    (cache_root / "user.safetensors").touch()
    assert "1 entries" in cli("cache").out
    cli("cache", "clear")
    assert [path.name for path in cache_root.iterdir()] == ["user.safetensors"]


def test_features_of_parameters_in_training_are_not_cached(data, detector, cache_root, tmp_path):
    @sgg.register("joint-encoder")
    class JointEncoder(sgg.RelationModel):
        needs, trains_detector = ("features", "queries"), "transformer"

        def losses(self, entities, truth):
            return {"loss": entities.feature_map.features[..., 0].mean()}

    options = {"task": "predcls", "detector": detector.path, "settings": {"epochs": 1}}
    try:
        sgg.train("joint-encoder", data, tmp_path / "run", device="cpu", **options)
    finally:
        del registry._decorated["joint-encoder"]
    assert not list(cache_root.rglob("*.data"))
