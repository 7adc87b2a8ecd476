"""The images that a run was trained on, which must not be scored as val or test."""

from collections.abc import Sequence

import msgspec
import numpy as np

from sgg.data_prep.dataset import Dataset, Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.image_digests import DIGEST_DTYPE, compute_image_digests, find_duplicates

HELD_OUT_SPLITS = ("val", "test")
UNCHECKED_CAVEAT = (
    "Overlap with the training images cannot be checked: this run, or one that it builds on, "
    "stores no image digests. The scores are too high if it was trained on any scored image."
)


class TrainingImages(msgspec.Struct, frozen=True):
    """A set of images, as 16 bytes for each."""

    packed: bytes = b""
    is_complete: bool = True  # False if some of the images are unknown

    @classmethod
    def from_digests(cls, digests: np.ndarray, *, is_complete: bool = True) -> "TrainingImages":
        return cls(np.unique(digests, axis=0).astype(DIGEST_DTYPE).tobytes(), is_complete)

    @classmethod
    def from_union(cls, parts: Sequence["TrainingImages"]) -> "TrainingImages":
        joined = cls(b"".join(part.packed for part in parts))
        return cls.from_digests(joined.digests, is_complete=all(p.is_complete for p in parts))

    def __repr__(self) -> str:
        return f"TrainingImages({len(self.digests):,} images)"

    @property
    def digests(self) -> np.ndarray:
        return np.frombuffer(self.packed, DIGEST_DTYPE).reshape(-1, 2)

    def check_overlap(self, data: Dataset, split_name: str, trained_name: str) -> None:
        """Raise `InputError` if a held-out split of `data` contains any of these images."""
        if split_name not in HELD_OUT_SPLITS or not self.packed:
            return
        split = data.split(split_name)
        indices = np.flatnonzero(find_duplicates(compute_image_digests(split), self.digests))
        if len(indices):
            raise InputError(
                f"{len(indices):,} of the {len(split):,} images in the {split_name} split of "
                f"{data.name}, such as {split.ids[indices[0]]!r}, are training images of "
                f"{trained_name}, so scores on it would be too high. Use the split that it was "
                f"trained with, or train it and its detector from scratch on {data.name}."
            )


def select_training_split(data: Dataset) -> tuple[Split, TrainingImages]:
    """Return the train split without the duplicates of val and test images, and its digests."""
    train = data.split("train")
    digests = compute_image_digests(train)
    is_duplicate = np.zeros(len(train), bool)
    for split in filter(None, map(data.splits.get, HELD_OUT_SPLITS)):
        is_duplicate |= find_duplicates(digests, compute_image_digests(split))
    if is_duplicate.all():
        raise InputError(
            f"All {len(train):,} images in the train split of {data.name} are also in its val or "
            "test split. Remove those splits, and use `--split train` to score training images."
        )
    selected = train.take(np.flatnonzero(~is_duplicate)) if is_duplicate.any() else train
    return selected, TrainingImages.from_digests(digests[~is_duplicate])


def recover_training_images(data: Dataset, training_data: str) -> TrainingImages:
    """Find the images of a run without digests: the split of `data` with its fingerprint."""
    for split in data.splits.values():
        if training_data.startswith(split.fingerprint):
            return TrainingImages.from_digests(compute_image_digests(split))
    return TrainingImages(is_complete=False)
