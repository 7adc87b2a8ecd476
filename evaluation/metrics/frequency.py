"""Statistics of the training split: zero-shot triplets and predicate frequency groups."""

import hashlib
from dataclasses import dataclass

import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import ArrayLike, as_array
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.published import VG150_GROUP_BY_PREDICATE, VG150_GROUPS, is_vg150

HEAD_END, BODY_END = 7 / 50, 28 / 50  # cumulative fractions of VG150's groups


def validate_triplets(rows: ArrayLike, vocabulary: Vocabulary, name: str) -> np.ndarray:
    """Return `rows` of subject label, object label, predicate as [T, 3], or raise `InputError`."""
    if isinstance(rows, set | frozenset):
        rows = list(rows)
    triplets = as_array(rows, np.int64, (-1, 3), name, None)
    sizes = (len(vocabulary.objects), len(vocabulary.objects), len(vocabulary.predicates))
    if invalid_rows := np.flatnonzero(((triplets < 0) | (triplets >= sizes)).any(1)).tolist():
        raise InputError(
            f"{name}: row {invalid_rows[0]}, {triplets[invalid_rows[0]].tolist()}, is invalid for "
            f"{vocabulary.describe()}. Rows are subject label, object label, predicate, from 0."
        )
    return triplets


def _encode_triplets(triplets: np.ndarray) -> np.ndarray:
    return triplets.astype(np.int64) @ np.array([1 << 42, 1 << 21, 1])


@dataclass(frozen=True)
class ZeroShot:
    """A set of zero-shot class triplets: `codes` if `is_explicit`, otherwise its complement."""

    codes: bytes
    is_explicit: bool

    @classmethod
    def from_triplets(cls, triplets: np.ndarray, *, is_explicit: bool) -> "ZeroShot":
        return cls(np.unique(_encode_triplets(triplets)).tobytes(), is_explicit)

    def find_indices(self, triplets: np.ndarray) -> np.ndarray:
        """Return the indices of the zero-shot rows of `triplets` [T, 3]."""
        codes = np.frombuffer(self.codes, np.int64)
        is_listed = np.isin(_encode_triplets(triplets), codes, kind="sort")
        return np.flatnonzero(is_listed == self.is_explicit)

    def describe_source(self) -> str:
        if not self.is_explicit:
            return "not in the training split"
        digest = hashlib.sha256(self.codes).hexdigest()[:8]
        return f"in a given list of {len(self.codes) // 8:,} ({digest})"


def group_predicates(
    vocabulary: Vocabulary, train: np.ndarray | None
) -> tuple[dict[str, np.ndarray], str | None]:
    """Return the predicate indices of head, body and tail, and the source of that grouping."""
    count, source = len(vocabulary.predicates), None
    members = [np.empty(0, np.int64)] * 3
    if is_vg150(vocabulary):
        groups = np.array([VG150_GROUP_BY_PREDICATE[name] for name in vocabulary.predicates])
        members, source = [np.flatnonzero(groups == group) for group in VG150_GROUPS], "published"
    elif train is not None:
        by_count = np.argsort(-np.bincount(train[:, 2], minlength=count), kind="stable")
        boundaries = [max(1, round(count * end)) for end in (HEAD_END, BODY_END)]
        members, source = np.split(by_count, boundaries), "training split"
    return dict(zip(VG150_GROUPS, members, strict=True)), source
