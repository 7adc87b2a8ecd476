"""Filters that drop boxes, relations and classes from a dataset."""

from collections import Counter
from dataclasses import replace

import numpy as np

from sgg.data_prep.dataset import Dataset, ImportStep, Split, compute_segment_ids, map_names
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, read_lines
from sgg.data_prep.vocabulary import Vocabulary


def find_empty_boxes(split: Split) -> np.ndarray:
    """Return a [B] mask of the boxes that have no area inside their image."""
    boxes = split.boxes.clip(0, np.tile(split.sizes, 2)[compute_segment_ids(split.box_offsets)])
    return (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1])


def drop_empty_boxes(split: Split) -> Split:
    """Return `split` without its empty boxes and their relations."""
    empty_mask = find_empty_boxes(split)
    return split.filter_annotations(boxes=~empty_mask) if empty_mask.any() else split


def select_names(counts: Counter[str], selection: File | int) -> list[str]:
    """Return sorted class names: those in the file `selection`, or that many most frequent."""
    if isinstance(selection, int):
        ranked = sorted(filter(None, +counts), key=lambda name: (-counts[name], name))
        return sorted(ranked[:selection])
    names = sorted({line.strip() for _, line in read_lines(selection)})
    if not any(counts[name] for name in names):
        common = ", ".join(name for name, _ in counts.most_common(3))
        raise InputError(f"{selection} lists no name of the data. Write one per line: {common}.")
    return names


def filter_classes(
    data: Dataset, objects: File | int | None, predicates: File | int | None
) -> Dataset:
    """Restrict `data` to some classes. Frequencies are counted on `train`, if it exists.

    Args:
        objects, predicates: A file with one name per line, a number of classes, or None for all.
    """
    if objects is None and predicates is None:
        return data
    reference = data.splits.get("train") or Split.concatenate(list(data.splits.values()))
    lists = []
    for names, values, selection in (
        (data.vocabulary.objects, reference.labels, objects),
        (data.vocabulary.predicates, reference.relations[:, 2], predicates),
    ):
        counts = dict(zip(names, np.bincount(values, minlength=len(names)).tolist(), strict=True))
        lists.append(names if selection is None else (*select_names(Counter(counts), selection),))
    old, new = data.vocabulary, Vocabulary(*lists)
    label_map = map_names(old.objects, new.objects)
    predicate_map = map_names(old.predicates, new.predicates)
    splits = {
        name: split.filter_annotations(
            label_map[split.labels] >= 0, predicate_map[split.relations[:, 2]] >= 0
        ).remap_classes(old, new, data.name)
        for name, split in data.splits.items()
    }
    filtered = replace(data, vocabulary=new, splits=splits)
    steps = data.steps or [ImportStep("As published", *data.counts)]
    filtered.steps = [*steps, ImportStep("In the chosen classes", *filtered.counts)]
    absent = sorted({*new.objects} - {*old.objects}) + sorted({*new.predicates} - {*old.predicates})
    filtered.notes = [*data.notes, *(f"{name!r} is listed, but never occurs." for name in absent)]
    return filtered
