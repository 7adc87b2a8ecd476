"""A synthetic dataset of rendered shapes, whose relations are a function of their boxes."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from sgg.data_prep.dataset import Dataset, Split
from sgg.data_prep.graph import SceneGraph
from sgg.data_prep.vocabulary import Vocabulary

VOCABULARY = Vocabulary(
    objects=("ball", "crate", "cone", "kite"),
    predicates=("above", "left of", "inside"),
)
BALL, CRATE, CONE, KITE = range(4)
ABOVE, LEFT_OF, INSIDE = range(3)
IMAGE_SIZE = 224
CONTACT_DISTANCE = 12  # the maximum gap between two adjacent shapes, in pixels
OVERSAMPLING = 2


def derive_relations(boxes: np.ndarray) -> list[tuple[int, int, int]]:
    """Return the relations of [N, 4] `boxes`: inside if contained, above or left of if adjacent."""
    relations = []
    for subject, object in np.argwhere(~np.eye(len(boxes), dtype=bool)).tolist():
        a, b = boxes[subject], boxes[object]
        gap_x, gap_y = b[:2] - a[2:]
        overlap_x, overlap_y = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
        if (a[:2] > b[:2]).all() and (a[2:] < b[2:]).all():
            relations.append((subject, object, INSIDE))
        elif abs(gap_y) <= CONTACT_DISTANCE and overlap_x > 0:
            relations.append((subject, object, ABOVE))
        elif abs(gap_x) <= CONTACT_DISTANCE and overlap_y > 0:
            relations.append((subject, object, LEFT_OF))
    return relations


def render_scenes(directory: Path, counts: dict[str, int], seed: int = 0) -> Dataset:
    """Render `counts[split]` scenes for each split, and save the images in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    splits = {}
    for split_index, (name, count) in enumerate(counts.items()):
        graphs = []
        for index in range(count):
            rng = np.random.default_rng([seed, split_index, index])
            boxes, labels = _sample_layout(rng)
            path = directory / f"{name}-{index}.png"
            _render_shapes(boxes, labels, rng).save(path, compress_level=1)
            order = rng.permutation(len(boxes))  # the drawing order would leak the pairs
            boxes, labels = boxes[order], labels[order]
            size, relations = IMAGE_SIZE, derive_relations(boxes)
            graphs.append(SceneGraph(path.stem, size, size, boxes, labels, relations, path))
        splits[name] = Split.from_graphs(graphs)
    return Dataset("scenes", VOCABULARY, splits)


def _sample_layout(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the [4, 4] boxes and [4] labels of two well-separated pairs of shapes."""
    while True:
        (first, first_labels), (second, second_labels) = _sample_pair(rng), _sample_pair(rng)
        gaps = np.maximum(first[:, None, :2] - second[:, 2:], second[:, :2] - first[:, None, 2:])
        if gaps.max(axis=2).min() > 2 * CONTACT_DISTANCE:
            return np.vstack([first, second]), np.array(first_labels + second_labels)


def _sample_pair(rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
    """Return the boxes and labels of an anchor and a shape above, left of or inside it."""
    predicate = rng.integers(3)
    anchor, other = rng.integers(4, size=2).tolist()
    big, small = rng.uniform(42, 62, size=2)
    centre = rng.uniform(-5, 5, size=2)
    if predicate == INSIDE:
        anchor, big, small = CRATE, rng.uniform(76, 92), rng.uniform(38, 48)
    else:
        overlap = rng.uniform(1, CONTACT_DISTANCE / 2)
        centre[1 if predicate == ABOVE else 0] = -(big + small) / 2 + overlap
    boxes = np.array([[-big / 2] * 2 + [big / 2] * 2, [*centre - small / 2, *centre + small / 2]])
    shift = rng.uniform(4 - boxes[:, :2].min(0), IMAGE_SIZE - 4 - boxes[:, 2:].max(0))
    return np.round(boxes + np.tile(shift, 2)), [anchor, other]


def _render_shapes(boxes: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Image.Image:
    def sample_colour(saturation: int, lightness: int) -> tuple[int, ...]:
        return ImageColor.getrgb(f"hsl({rng.integers(360)}, {saturation}%, {lightness}%)")

    image = Image.new("RGB", (IMAGE_SIZE * OVERSAMPLING,) * 2, sample_colour(20, 88))
    draw = ImageDraw.Draw(image)
    for (x1, y1, x2, y2), label in zip((boxes * OVERSAMPLING).tolist(), labels, strict=True):
        x, y, fill = (x1 + x2) / 2, (y1 + y2) / 2, sample_colour(80, 55)
        if label == BALL:
            draw.ellipse((x1, y1, x2, y2), fill, "black", width=4)
            continue
        corners = {
            CRATE: [(x1, y1), (x2, y1), (x2, y2), (x1, y2)],
            CONE: [(x, y1), (x2, y2), (x1, y2)],
            KITE: [(x, y1), (x2, y), (x, y2), (x1, y)],
        }
        draw.polygon(corners[label], fill, "black", width=4)
    return image.reduce(OVERSAMPLING)
