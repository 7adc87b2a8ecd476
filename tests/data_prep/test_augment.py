import pytest
from PIL import Image

import sgg
from sgg.config.training import Augmentation
from sgg.data.transforms import TrainingTransform
from sgg.data_prep.augment import crop_graph, flip_graph, get_flipped_indices
from sgg.data_prep.filters import drop_empty_boxes
from sgg.data_prep.images import read_image
from sgg.structures.batch import SampleIndex

RED = (255, 0, 0)
DIRECTIONAL = sgg.Vocabulary("abcd", ["on", "left of", "right of"])


@pytest.fixture
def graph(tmp_path):
    """A red square, left of a box."""
    image = Image.new("RGB", (100, 60), "white")
    image.paste(RED, (10, 20, 30, 40))
    image.save(tmp_path / "a.png")
    boxes = [[10, 20, 30, 40], [60, 20, 80, 40]]
    return sgg.SceneGraph("a", 100, 60, boxes, [0, 1], [(0, 1, 1)], tmp_path / "a.png")


def is_first_box_red(graph):
    image = read_image(graph.image, (graph.width, graph.height), graph.view)
    colours = image.crop(graph.boxes[0].tolist()).getcolors()
    return image.size == (graph.width, graph.height) and [c for _, c in colours] == [RED]


def test_flip_swaps_left_and_right_or_is_skipped(graph):
    mirrored = flip_graph(graph, DIRECTIONAL)
    assert mirrored.boxes[0].tolist() == [70, 20, 90, 40] and is_first_box_red(mirrored)
    assert mirrored.relations.tolist() == [[0, 1, 2]]
    assert flip_graph(graph, sgg.Vocabulary("ab", ["on", "left of"])) is graph
    names = ("upright on", "LEFT_OF", "right_of", "toLeft", "toRight", "on the left")
    assert get_flipped_indices(names).tolist() == [0, 2, 1, 4, 3, -1]


def test_augmentation_transforms_image_with_boxes_and_is_off_by_default(graph):
    def augment_graph(**settings):
        split = sgg.Split.from_graphs([graph])
        transform = TrainingTransform(split, DIRECTIONAL, Augmentation(**settings))
        return [transform(graph, SampleIndex(0, seed))[0] for seed in range(30)]

    augmented = augment_graph(flip=True, crop=0.75)
    assert all(map(is_first_box_red, augmented))
    assert {(g.view.flipped, g.relations[0, 2]) for g in augmented} == {(False, 1), (True, 2)}
    assert all(result is graph for result in augment_graph())


def test_dropping_box_reindexes_relations():
    a, b, c, d = [20, 0, 30, 9], [5, 0, 5, 9], [40, 0, 50, 9], [60, 0, 70, 9]
    graph = sgg.SceneGraph("a", 99, 99, [a, b, c, d], range(4), [(0, 2, 0), (1, 3, 0)])
    split = sgg.Split.from_graphs([graph, graph.replace(id="b")])
    without_empty_box = graph.replace(boxes=[a, [0, 0, 9, 9], c, d])
    for result in (*drop_empty_boxes(split), crop_graph(without_empty_box, 10, 0, 99, 99)):
        assert result.labels.tolist() == [0, 2, 3] and result.relations.tolist() == [[0, 1, 0]]
    assert len(split.relations) == 4
