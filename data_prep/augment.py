"""Flips and crops of a training graph. `SceneGraph.view` applies them to the image."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from sgg.data_prep.graph import SceneGraph
from sgg.data_prep.vocabulary import Vocabulary

DIRECTION_WORD = re.compile(r"(?<![a-zA-Z])(?i:left|right)|(?<=[a-z])(?:Left|Right)|[左右]")
OPPOSITES = {"left": "right", "right": "left", "左": "右", "右": "左"}


@cache
def get_flipped_indices(names: Sequence[str]) -> np.ndarray:
    """Return each name's class index after swapping left and right, or -1 if there is none."""
    indices = {name.lower(): index for index, name in enumerate(names)}
    swapped = [DIRECTION_WORD.sub(lambda word: OPPOSITES[word[0].lower()], name) for name in names]
    return np.array(
        [i if name == names[i] else indices.get(name.lower(), -1) for i, name in enumerate(swapped)]
    )


def flip_graph(graph: SceneGraph, vocabulary: Vocabulary) -> SceneGraph:
    """Flip `graph` horizontally. Return it unchanged if a class has no flipped counterpart."""
    labels = get_flipped_indices(vocabulary.objects)[graph.labels]
    relations = graph.relations.copy()
    relations[:, 2] = get_flipped_indices(vocabulary.predicates)[relations[:, 2]]
    if (labels < 0).any() or (relations < 0).any():
        return graph
    boxes = graph.boxes.copy()
    boxes[:, [2, 0]] = graph.width - boxes[:, [0, 2]]
    view = graph.view._replace(flipped=not graph.view.flipped)
    return graph.replace(boxes=boxes, labels=labels, relations=relations, view=view)


def crop_graph(graph: SceneGraph, left: int, top: int, right: int, bottom: int) -> SceneGraph:
    """Crop an uncropped, unflipped `graph`. Drop boxes outside the window, and their relations."""
    size, full_size = (right - left, bottom - top), (graph.width, graph.height)
    boxes = (graph.boxes - np.array([left, top] * 2, np.float32)).clip(0, size * 2)
    keep_mask = (boxes[:, 2:] > boxes[:, :2]).all(1)
    relations = graph.relations[keep_mask[graph.relations[:, :2]].all(1)]
    relations[:, :2] = (keep_mask.cumsum() - 1)[relations[:, :2]]
    window = (left / full_size[0], top / full_size[1], right / full_size[0], bottom / full_size[1])
    return graph.replace(
        width=size[0],
        height=size[1],
        boxes=boxes[keep_mask],
        labels=graph.labels[keep_mask],
        relations=relations,
        view=graph.view._replace(stated_size=full_size, window=window),
    )
