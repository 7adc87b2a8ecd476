"""Mapping the rows of a pretrained classifier to another vocabulary, by class name."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import translate_read_errors
from sgg.modeling.detectors.source_weights import format_names
from sgg.utils.logging import logger

CLASS_ORDERS = ("auto", "source", "dataset", "reset")  # any other `classes` setting is a file

# COCO's name for a class, and its synonyms in scene-graph datasets.
ALIASES = {
    "person": "man men woman women boy girl child kid guy lady people player skier",
    "bicycle": "bike",
    "motorcycle": "motorbike",
    "airplane": "plane aeroplane",
    "car": "vehicle",
    "truck": "van",
    "fire hydrant": "hydrant",
    "handbag": "bag purse",
    "suitcase": "luggage",
    "skis": "ski",
    "sports ball": "ball",
    "tennis racket": "racket",
    "wine glass": "glass",
    "couch": "sofa",
    "potted plant": "plant",
    "dining table": "table desk",
    "tv": "television monitor screen",
    "laptop": "computer",
    "cell phone": "phone",
    "oven": "stove",
    "refrigerator": "fridge",
}
_COCO_NAMES = {alias: name for name, aliases in ALIASES.items() for alias in aliases.split()}


# A model with COCO's 91 ids names these too, but COCO never annotates them.
COCO_IDS, UNANNOTATED = 91, (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def get_trained_classes(names: Mapping[int, str]) -> dict[int, str]:
    """Return the entries of `names`, by row, whose class has training annotations."""
    is_coco = len(names) == COCO_IDS and names[1] == "person"
    return {row: name for row, name in names.items() if not (is_coco and row in UNANNOTATED)}


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def find_source_rows(names: Sequence[str], source_names: Mapping[int, str]) -> list[int | None]:
    """Return the row in `source_names` of each of `names` or of its COCO synonym, or None."""
    rows = {_normalize_name(name): row for row, name in source_names.items()}
    keys = map(_normalize_name, names)
    return [rows.get(key, rows.get(_normalize_name(_COCO_NAMES.get(key, key)))) for key in keys]


def get_class_files(classes: str) -> list[Path]:
    """Return the file that a detector's `classes` setting names, if it names one."""
    if classes in CLASS_ORDERS:
        return []
    if not Path(classes).is_file():
        raise InputError(
            f"Invalid setting classes={classes}: expected {', '.join(CLASS_ORDERS)}, or a text "
            "file with one class name on each line."
        )
    return [Path(classes)]


def match_classes(
    names: Sequence[str],
    source: str,
    class_count: int,
    presumed_names: Mapping[int, str],
    classes: str = "auto",
    hint: str = "Set classes to a text file with one name on each line, in the checkpoint's order; "
    "to dataset if that is the dataset's order; to source for the classes of the published "
    "model; or to reset for a new classifier.",
) -> list[int | None]:
    """Return, for each of the dataset's `names`, its row in a classifier that stores no names.

    Args:
        class_count: The number of classes in `source`, without the background.
        presumed_names: The names of the published model that has `class_count` classes, by row.
        classes: The detector's setting: one of `CLASS_ORDERS`, or a file of names.
        hint: The last sentence of the error message.
    """
    if classes == "reset":
        return [None] * len(names)
    for path in get_class_files(classes):
        with translate_read_errors(path):
            lines = list(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
        if not len(lines) == len(set(lines)) == class_count:
            raise InputError(
                f"{path} has {len(set(lines))} distinct names on {len(lines)} lines, but "
                f"{source} has {class_count} classes. List each once, without the background."
            )
        return find_source_rows(names, dict(enumerate(lines)))
    rows, same_count = find_source_rows(names, presumed_names), class_count == len(names)
    is_ambiguous = classes == "auto" and same_count and None in rows
    if presumed_names and classes != "dataset" and not is_ambiguous:
        return rows
    if same_count and (classes == "dataset" or (classes == "auto" and not presumed_names)):
        logger.info(
            f"{source} names no classes; they are read as the dataset's: {format_names(names)}."
        )
        return list(range(class_count))
    raise InputError(
        f"Cannot match the {class_count} unnamed classes of {source} to the dataset's "
        f"{len(names)}. {hint}"
    )


def log_class_rows(source: str, names: Sequence[str], rows: Sequence[int | None]) -> None:
    new_names = [name for name, row in zip(names, rows, strict=True) if row is None]
    logger.info(f"Detector: {source}; it has {len(rows) - len(new_names)} of {len(rows)} classes.")
    if new_names:
        logger.info(f"  New classes, whose rows are reset: {format_names(new_names)}.")


@torch.no_grad()
def remap_classifier(
    classifier: nn.Linear, rows: Sequence[int | None], trained_rows: Collection[int]
) -> nn.Linear:
    """Return a classifier whose class i is `rows[i]` of `classifier`, with "no object" last.

    A class with no row gets the mean of `trained_rows`. Classes that share a row divide its
    probability equally.
    """
    table = torch.column_stack([classifier.weight, classifier.bias])
    mean, no_object = table[list(trained_rows)].mean(0), table[-1]
    table = torch.stack([*(mean if row is None else table[row] for row in rows), no_object])
    row_counts = Counter(rows)
    table[:-1, -1] -= torch.tensor([1.0 if row is None else row_counts[row] for row in rows]).log()
    remapped = nn.Linear(classifier.in_features, len(table))
    remapped.weight.copy_(table[:, :-1])
    remapped.bias.copy_(table[:, -1])
    return remapped
