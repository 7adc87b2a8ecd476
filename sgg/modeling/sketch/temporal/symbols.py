"""The strokes inside a box, and their shape features. Neither depends on annotations."""

import numpy as np

from sgg.data_prep.ink.strokes import Ink
from sgg.modeling.sketch.temporal.primitives import (
    SAMPLE_COUNT,
    compute_orientations,
    resample_lines,
)

TOLERANCE, GRID_SIZE, KEY_POINT_COUNT = 0.5, 3, 6  # the tolerance is in pixels
SHAPE_DIM = 4 * KEY_POINT_COUNT + GRID_SIZE**2 + 4 + 2


def find_strokes(ink: Ink, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the strokes in `box` that touch its border; and those plus their temporal neighbours.

    The second set includes an arrowhead, but not another symbol that lies within the arrow's box.
    """
    margins = (ink.stroke_boxes - box) * [1, 1, -1, -1]
    inside = np.flatnonzero((margins > -TOLERANCE).all(1))
    outline = inside[(margins[inside] < TOLERANCE).any(1)]
    outline = outline if len(outline) else inside
    run_ids = (np.diff(inside, prepend=-2) > 1).cumsum()
    return outline, inside[np.isin(run_ids, run_ids[np.isin(inside, outline)])]


def compute_shape_features(ink: Ink, boxes: np.ndarray) -> np.ndarray:
    """Return the features [N, SHAPE_DIM] of `boxes` [N, 4] in pixels; zeros for an empty box.

    They are key points relative to the box and to the image, a density grid, an orientation
    histogram, and the count and length of the strokes.
    """
    features = np.zeros((len(boxes), SHAPE_DIM), np.float32)
    if not ink.strokes:
        return features
    paths, lengths = resample_lines(ink.pixel_strokes)
    for row, box in zip(features, boxes, strict=True):
        if not len(strokes := find_strokes(ink, box)[1]):
            continue
        box_paths, weights, size = paths[strokes], lengths[strokes] + 1, box[2:] - box[:2] + 1e-6
        longest = box_paths[lengths[strokes].argmax(), [0, SAMPLE_COUNT // 2, -1]]
        key_points = np.stack(
            [box_paths[0, 0], box_paths[-1, -1], *longest, box_paths.mean((0, 1))]
        )
        x, y = ((box_paths.reshape(-1, 2) - box[:2]) / size).T
        point_weights = weights.repeat(SAMPLE_COUNT)
        density = np.histogram2d(x, y, GRID_SIZE, [(0, 1)] * 2, weights=point_weights)[0]
        row[:] = np.concatenate(
            [
                ((key_points - box[:2]) / size * 2 - 1).ravel(),
                (key_points / ink.size * 2 - 1).ravel(),
                GRID_SIZE * density.ravel() / (weights.sum() * SAMPLE_COUNT),
                2 * weights @ compute_orientations(box_paths) / weights.sum(),
                np.log([len(strokes), weights.sum() / size.sum()]),
            ]
        )
    return features
