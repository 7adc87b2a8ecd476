"""Triplet counts: how often each predicate holds between each pair of labels."""

import numpy as np
import torch
from torch import Tensor

from sgg.data_prep.dataset import Split, compute_segment_ids, expand_ranges
from sgg.data_prep.validation.limits import check_table_size
from sgg.data_prep.vocabulary import Vocabulary
from sgg.structures.boxes import is_overlapping
from sgg.structures.pairs import select_overlapping

PAIR_CHUNK_SIZE = 2**19  # bounds the memory for enumerating pairs


def count_triplets(split: Split, vocabulary: Vocabulary, *, overlapping: bool = False) -> Tensor:
    """Return [labels, labels, predicates + 1] counts by subject and object label.

    Duplicate relations are included. The last column counts ordered pairs of boxes, related or
    not. With `overlapping`, only overlapping boxes count, in the images that have a relation
    between such boxes.
    """
    label_count, background = len(vocabulary.objects), len(vocabulary.predicates)
    check_table_size(vocabulary)
    counts = torch.zeros(label_count, label_count, background + 1)
    boxes, labels = torch.from_numpy(split.boxes), torch.from_numpy(split.labels)

    def add_counts(subjects: Tensor, objects: Tensor, columns: Tensor) -> None:
        indices = (labels[subjects], labels[objects], columns)
        counts.index_put_(indices, torch.tensor(1.0), accumulate=True)

    subjects, objects = torch.from_numpy(split.get_relation_endpoints()).T
    predicates = torch.from_numpy(split.relations[:, 2])
    images = np.arange(len(split))
    if overlapping:
        mask = is_overlapping(boxes[subjects], boxes[objects])
        subjects, objects, predicates = subjects[mask], objects[mask], predicates[mask]
        images = np.unique(compute_segment_ids(split.relation_offsets)[mask.numpy()])
    add_counts(subjects, objects, predicates)

    chunk_ids = np.cumsum(np.diff(split.box_offsets)[images] ** 2) // PAIR_CHUNK_SIZE
    for chunk in np.split(images, np.flatnonzero(np.diff(chunk_ids)) + 1):
        image, subjects, objects = _enumerate_pairs(split, chunk)
        if overlapping:
            mask = select_overlapping(boxes[subjects], boxes[objects], image, len(split))
            subjects, objects = subjects[mask], objects[mask]
        add_counts(subjects, objects, torch.tensor(background))
    return counts


def _enumerate_pairs(split: Split, images: np.ndarray) -> Tensor:
    """Return [3, P] the image, subject box and object box of every ordered pair in `images`."""
    starts, sizes = split.box_offsets[images], np.diff(split.box_offsets)[images]
    repeats = np.repeat(sizes, sizes)
    subjects = np.repeat(expand_ranges(starts, sizes), repeats)
    objects = expand_ranges(np.repeat(starts, sizes), repeats)
    pairs = np.stack([np.repeat(images, sizes**2), subjects, objects])
    return torch.from_numpy(pairs[:, subjects != objects])
