"""Size limits that reject an input before a model runs out of memory."""

import numpy as np

from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.vocabulary import Vocabulary

MAX_BOXES = 500  # per image, since a model scores every pair
MAX_TABLE_CELLS = 2**28  # of the triplet count table


def find_crowded_images(split: Split, context: str) -> list[str]:
    """Return a message for each image with more than `MAX_BOXES` boxes."""
    counts = np.diff(split.box_offsets)
    return [
        f"{context}: image {split.ids[index]} has {counts[index]:,} boxes, which exceeds a "
        f"model's limit of {MAX_BOXES}. Cut it into tiles, or import fewer classes with --objects."
        for index in np.flatnonzero(counts > MAX_BOXES)
    ]


def check_box_counts(split: Split, context: str) -> None:
    if crowded := find_crowded_images(split, context):
        raise InputError(crowded[0] + " `sgg data check` lists the others." * bool(crowded[1:]))


def check_table_size(vocabulary: Vocabulary) -> None:
    if len(vocabulary.objects) ** 2 * len(vocabulary.predicates) > MAX_TABLE_CELLS:
        raise InputError(
            f"A table of counts for {vocabulary.describe()} would exceed 1 GB. Import the dataset "
            "with fewer, as with --objects 200 --predicates 100."
        )
