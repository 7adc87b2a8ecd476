"""The preprocessing steps with which Xu et al. derived VG150 from Visual Genome."""

import string
from collections.abc import Iterable

import numpy as np

# Properties of Visual Genome itself, which do not apply to other datasets in its formats.
CORRUPT_IMAGES = {1592, 1722, 4616, 4617}
IMAGE_COUNTS = (108_073, 108_077)  # without and with the corrupt images
VAL_IMAGES = 5000
MIN_AREA_FRACTION = 0.002  # of the image area
SAME_BOX_OVERLAP, SAME_OBJECT_OVERLAP = 0.9, 0.6  # intersection over the enclosing box
CHARACTER_MAP = str.maketrans(
    {"½": "half", "¢": "cent", "ç": "c", "û": "u", "é": "e", "è": "e", "°": " degree"}
    | dict.fromkeys(f"™…\N{EM DASH}{string.punctuation}", "")
)


def parse_aliases(lines: Iterable[str]) -> dict[str, str]:
    """Map each comma-separated term of a line to its first term, or to that term's target."""
    aliases: dict[str, str] = {}
    for line in lines:
        terms = line.strip("\r\n").split(",")
        aliases |= dict.fromkeys(terms, aliases.get(terms[0], terms[0]))
    return aliases


def normalise_name(name: str, aliases: dict[str, str]) -> str:
    """Convert `name` to lower case without punctuation, then apply `aliases` once."""
    name = name.strip(" ").translate(CHARACTER_MAP).lower()
    return aliases.get(name, name)


def merge_boxes(boxes: np.ndarray, name_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge duplicate boxes greedily, later boxes into earlier ones.

    Args:
        boxes: [N, 4] x1, y1, x2, y2.
        name_ids: [N] an integer id for the first name of each object.

    Returns:
        The [K, 4] merged boxes, and for each input box [N] its index among them.
    """
    x1, y1, x2, y2 = boxes.T
    left, top, right, bottom = (column[:, None] for column in (x1, y1, x2, y2))
    intersection = (np.minimum(right, x2) - np.maximum(left, x1)).clip(0)
    intersection *= (np.minimum(bottom, y2) - np.maximum(top, y1)).clip(0)
    enclosing_area = np.maximum(right, x2) - np.minimum(left, x1)
    enclosing_area *= np.maximum(bottom, y2) - np.minimum(top, y1)
    overlap = intersection / np.maximum(enclosing_area, 1e-9)
    contains = (left <= x1) & (top <= y1) & (right >= x2) & (bottom >= y2)
    is_same_box = (overlap > SAME_BOX_OVERLAP) | (contains & contains.T)
    is_close = contains | contains.T | (overlap > SAME_OBJECT_OVERLAP)
    is_duplicate = is_same_box | ((name_ids[:, None] == name_ids) & is_close)

    roots, groups = list(range(len(boxes))), dict[int, list[int]]()
    for earlier, later in zip(*(axis.tolist() for axis in is_duplicate.nonzero()), strict=True):
        if earlier < later and roots[earlier] == earlier and roots[later] == later:
            roots[later] = earlier
            groups.setdefault(earlier, [earlier]).append(later)
    merged = boxes.copy()
    for root, members in groups.items():
        if is_same_box[root, members].all():
            start, end = np.split(boxes[members].mean(0), 2)
        else:
            start, end = boxes[members, :2].min(0), boxes[members, 2:].max(0)
        merged[root] = *np.trunc(start), *(np.trunc(start) + np.trunc(end - start))
    root_indices, index_map = np.unique(np.array(roots, np.int64), return_inverse=True)
    return merged[root_indices], index_map
