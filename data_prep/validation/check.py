"""The checks of `sgg data check`, for a dataset that is structurally valid."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from sgg.data_prep.dataset import Dataset, Split, compute_segment_ids
from sgg.data_prep.duplicates import merge_duplicate_groups
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import compute_file_digest
from sgg.data_prep.image_digests import compute_image_digests
from sgg.data_prep.images import verify_image
from sgg.data_prep.normalised_boxes import MAX_NORMALISED_COORDINATE, are_boxes_normalised
from sgg.data_prep.validation.annotations import locate_records
from sgg.data_prep.validation.check_names import find_class_problems
from sgg.data_prep.validation.limits import find_crowded_images
from sgg.data_prep.validation.problems import Problem

Progress = Callable[[Iterable[Any], int, str], Iterable[Any]]
ASPECT_RATIO_TOLERANCE = 0.02  # the relative difference that rounding can cause


def check_dataset(data: Dataset, progress: Progress) -> Iterator[Problem]:
    """Yield the problems of `data`. `progress(items, total, title)` wraps slow iterations."""
    readable_splits = {}
    for name, split in data.splits.items():
        source = data.files.get(name, name)
        yield from _check_boxes(split, source)
        yield from _find_normalised_images(split, source)
        for message in find_crowded_images(split, source):
            yield Problem("Images that can only be scored from a file", message, is_error=False)
        readable_mask = np.full(len(split), not split.has_images)
        if split.has_images:
            yield from _check_image_files(split, source, readable_mask, progress, name)
        readable_splits[name] = split.take(np.flatnonzero(readable_mask))
    yield from _find_shared_images(readable_splits, data.name)
    yield from find_class_problems(data)


def _find_shared_images(splits: dict[str, Split], dataset_name: str) -> Iterator[Problem]:
    if len(splits) < 2:
        return
    images = [(name, id) for name, split in splits.items() for id in split.ids]
    digests = np.concatenate([compute_image_digests(split) for split in splits.values()])
    groups = merge_duplicate_groups(digests, np.arange(len(images)))
    duplicates = defaultdict(list)
    for index in np.flatnonzero(np.bincount(groups)[groups] > 1):
        duplicates[groups[index]].append(images[index])
    for copies in duplicates.values():
        if len({name for name, _ in copies}) > 1:
            listing = " and ".join(f"image {id} of {name}" for name, id in copies)
            yield Problem(
                "Images shared between splits",
                f"{dataset_name}: {listing} are the same. Keep it in one split, or scores leak.",
            )


def _find_normalised_images(split: Split, source: str) -> Iterator[Problem]:
    """Test each image separately, since a dataset may mix pixel and normalised coordinates."""
    boxes, offsets = split.boxes, split.box_offsets
    candidate_mask = (boxes <= MAX_NORMALISED_COORDINATE).all(1) & (boxes != boxes.round()).any(1)
    for index in np.unique(compute_segment_ids(offsets)[candidate_mask]):
        image_boxes = boxes[offsets[index] : offsets[index + 1]]
        if split.sizes[index].min() > 1 and are_boxes_normalised(image_boxes):
            yield Problem(
                "Images with normalised boxes",
                f"{source}, image {split.ids[index]}: its box coordinates run from 0 to about 1. "
                "Multiply them by the image's width and height.",
            )


def _check_boxes(split: Split, source: str) -> Iterator[Problem]:
    boxes, sizes = split.boxes, split.sizes[compute_segment_ids(split.box_offsets)]
    boxes = np.nan_to_num(boxes).astype(np.float64)  # non-finite values are reported elsewhere
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    visible = (np.minimum(boxes[:, 2:], sizes) - boxes[:, :2].clip(0)).clip(0).prod(1)
    has_area, empty = (box_sizes > 0).all(1), (box_sizes >= 0).all(1) & (box_sizes == 0).any(1)
    dropped = "Training drops it with its relations."
    for kind, mask, problem, is_error in (
        ("Boxes outside their image", has_area & (visible == 0), f"is outside. {dropped}", True),
        ("Empty boxes", empty, f"has no area. {dropped}", False),
        (
            "Boxes mostly outside their image",
            has_area & (visible > 0) & (visible < box_sizes.prod(1) / 2),
            "is mostly outside.",
            False,
        ),
    ):
        for index, context in locate_records(split, source, mask, "object"):
            box = ", ".join(f"{value:g}" for value in boxes[index])
            image = f"{sizes[index, 0]}x{sizes[index, 1]} image"
            message = f"{context}, ({box}) in a {image}, {problem} Correct the box or the size."
            yield Problem(kind, message, is_error)


def _check_image_files(
    split: Split, source: str, readable_mask: np.ndarray, progress: Progress, name: str
) -> Iterator[Problem]:
    """Yield the problems of the image files, and set `readable_mask` for each that decodes."""

    def check_image(index: int) -> Problem | None:
        context, path = f"{source}, image {split.ids[index]}", split.image_paths[index]
        width, height = split.sizes[index].tolist()
        if not os.path.isfile(path):
            cause = f"{path} does not exist" if path else "no file was found for it"
            return Problem("Missing images", f"{context}: {cause}. Add it, or remove the image.")
        try:
            size = verify_image(Path(path), (width, height), split.raw_pixels.item(index))
        except InputError as error:
            return Problem("Unreadable images", f"{context}: {error}")
        readable_mask[index] = True
        compute_file_digest(Path(path))  # populates the digest cache in parallel
        if size == (width, height) or min(width, height) < 1:
            return None
        mismatch = f"{context}: its size is {width}x{height}, but {path} is {size[0]}x{size[1]}."
        if abs(size[0] * height / (size[1] * width) - 1) <= ASPECT_RATIO_TOLERANCE:
            fix = "That is right only if the boxes are in the first size."
            return Problem("Images of another scale", f"{mismatch} {fix}", is_error=False)
        return Problem("Images of another shape", f"{mismatch} Correct the size, or the image.")

    with ThreadPoolExecutor() as pool:
        results = pool.map(check_image, range(len(split)))
        yield from filter(None, progress(results, len(split), f"Reading the images of {name}"))
