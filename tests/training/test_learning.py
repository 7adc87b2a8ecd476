"""The models learn, on the pretrained DETR. The first run downloads it."""

from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

import sgg
from sgg.structures.boxes import iou
from tests.model_fixtures import build_entities

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def small_setup(shared, tmp_path_factory):
    """A dataset of eight real images, and the path of a detector whose heads trained on them."""
    source = sgg.open_dataset(shared / "data/vrd-photos")
    data = sgg.Dataset("eight", source.vocabulary, {"train": source.split("train")[:8]})
    settings = {"head_epochs": 150, "epochs": 0, "dense_epochs": 0}
    directory = tmp_path_factory.mktemp("detector")
    sgg.train("detr", data, directory, settings=settings, device="cpu")
    return data, directory


def compute_max_recall(target, boxes, labels):
    """Return the fraction of relations with both endpoints detected, at one predicate per pair."""
    offset = torch.tensor([0, 0, 1, 1])
    overlaps = iou(torch.from_numpy(target.boxes)[:, None] + offset, boxes + offset) >= 0.5
    is_detected = (overlaps & (torch.from_numpy(target.labels)[:, None] == labels)).any(1)
    pairs = defaultdict(Counter)
    for subject, object, predicate in target.relations.tolist():
        if is_detected[subject] and is_detected[object]:
            pairs[subject, object][predicate] += 1
    return sum(max(counts.values()) for counts in pairs.values()) / len(target.relations)


OVERFIT_SETTINGS = {
    "motifs": {"epochs": 0, "sgdet_epochs": 60, "batch_size": 2, "dropout": 0},
    # With several candidates, a query can win several triplets, and all but one go untrained.
    "sgtr": {"epochs": 100, "batch_size": 2, "train_top": 1},
}


@pytest.mark.parametrize("name", OVERFIT_SETTINGS)
def test_model_overfits_eight_images(small_setup, name, tmp_path):
    data, detector = small_setup
    run = sgg.train(
        name, data, tmp_path, settings=OVERFIT_SETTINGS[name], detector=detector, device="cpu"
    )
    graphs = list(data.split("train"))
    entities = build_entities(run, graphs, sgg.Task.SGDET)
    boxes, labels = entities.pixel_boxes, entities.labels
    if entities.queries:
        boxes = entities.queries.boxes * entities.sizes.tile(2)[:, None]
        labels = entities.queries.label_probs.argmax(-1)
    max_recall = np.mean(list(map(compute_max_recall, graphs, boxes, labels)))
    recall = run.evaluate(data, "sgdet", split="train").metrics["R@100"]
    print(f"{name}: R@100 {recall:.3f} of {max_recall:.3f}")
    assert max_recall > 0.3
    assert recall >= 0.9 * max_recall
