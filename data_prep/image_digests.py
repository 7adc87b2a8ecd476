"""Content digests of images, independent of their ids, paths, splits and class indices."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sgg.data_prep.dataset import Split
from sgg.data_prep.files import compute_file_digest

FILE, ANNOTATIONS = 0, 1  # the columns of a digest array
DIGEST_DTYPE = np.dtype("<u8")


def compute_files_digest(paths: Sequence[str | Path]) -> str:
    """Return one digest of the contents of `paths`, in order."""
    digests = "".join(compute_file_digest(Path(path)) for path in paths)
    return hashlib.sha256(digests.encode()).hexdigest()[:16]


def compute_split_files_digest(split: Split) -> str:
    """Return a digest of the image files of `split` and of their `raw_pixels` flags."""
    content = compute_files_digest(split.image_paths).encode() + split.raw_pixels.data
    return hashlib.sha256(content).hexdigest()[:16]


def compute_image_digests(split: Split) -> np.ndarray:
    """Return [I, 2] uint64: a digest of each image's file, and one of its size and boxes.

    The first is 0 for an image without a file, and the second is 0 for an image without boxes.
    Runs store these values, so they must not change between releases.
    """
    files = np.array([_hash_file(path) for path in split.image_paths], DIGEST_DTYPE)
    return np.column_stack([files, _hash_annotations(split)])


def find_duplicates(digests: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return [I] whether each image of `digests` also occurs in `reference`.

    Two images with files are equal if their bytes are. If either has no file, they are equal if
    they have the same size and the same, non-empty, set of boxes.
    """

    def match_column(column: int, candidates: np.ndarray) -> np.ndarray:
        return (digests[:, column] != 0) & np.isin(digests[:, column], candidates[:, column])

    return np.where(
        digests[:, FILE] != 0,
        match_column(FILE, reference)
        | match_column(ANNOTATIONS, reference[reference[:, FILE] == 0]),
        match_column(ANNOTATIONS, reference),
    )


def _hash_file(path: str) -> int:
    if not (path and Path(path).is_file() and Path(path).stat().st_size):
        return 0
    return int(compute_file_digest(Path(path))[:16], 16)


def _hash_annotations(split: Split) -> np.ndarray:
    """Sum the hashes of an image's boxes modulo 2**64, which is independent of their order."""
    coordinates = (split.boxes.astype(np.float32) + np.float32(0)).view(np.uint32)  # -0.0 is 0.0
    totals = np.concatenate([np.zeros(1, np.uint64), _hash_rows(coordinates).cumsum()])
    box_sums = np.diff(totals[split.box_offsets])
    digests = _hash_rows(np.column_stack([split.sizes.astype(np.uint64), box_sums]))
    return digests * (np.diff(split.box_offsets) > 0)


def _hash_rows(values: np.ndarray) -> np.ndarray:
    """Hash each row of unsigned integers, by one SplitMix64 round for each column."""
    state = np.zeros(len(values), np.uint64)
    for column in values.T:
        state = (state ^ column) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state
