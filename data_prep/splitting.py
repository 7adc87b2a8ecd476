"""Random assignment of a dataset's images to new splits."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sgg.data_prep.dataset import SPLITS, Dataset, Split
from sgg.data_prep.duplicates import merge_duplicate_groups
from sgg.data_prep.errors import InputError, format_suggestion
from sgg.data_prep.image_digests import compute_image_digests, find_duplicates


def split_dataset(
    data: Dataset,
    fractions: Sequence[float],
    seed: int = 0,
    *,
    only: str | None = None,
    group_by: str | None = None,
    pattern: str | None = None,
) -> Dataset:
    """Reassign images to train, val and test. Duplicate images stay in one split.

    Args:
        fractions: The relative sizes of the three splits.
        only: Reassign only this split, and drop its images that duplicate those of another.
        group_by: Images with equal values of this key stay in one split.
        pattern: A regular expression that extracts the part of that value to compare.
    """
    sources = {only: data.split(only)} if only else data.splits
    for name, fraction in zip(SPLITS, fractions, strict=True):
        if fraction and name not in sources and data.splits.get(name):
            raise InputError(
                f"{data.name} already has a {name} split, which images of {only} would join. Give "
                f"{name} the fraction 0 in --fractions."
            )
    notes = list(data.notes)
    ids = [id for split in data.splits.values() for id in split.ids]
    pool = Split.concatenate(list(sources.values()))
    keys = np.array(_get_group_keys(pool, group_by or "id", pattern))
    if len(set(ids)) < len(ids):
        pool.ids = [f"{name}-{id}" for name, split in sources.items() for id in split.ids]
        notes.append("Ids were repeated between splits, so each now starts with its old split.")

    digests = compute_image_digests(pool)
    for name, fixed_split in data.splits.items():
        if name in sources:
            continue
        duplicate_mask = find_duplicates(digests, compute_image_digests(fixed_split))
        if duplicate_mask.any():
            notes.append(
                f"Dropped {duplicate_mask.sum():,} images of {only} that are also in {name}, such "
                f"as image {pool.ids[duplicate_mask.argmax()]}."
            )
            indices = np.flatnonzero(~duplicate_mask)
            pool, keys, digests = pool.take(indices), keys[indices], digests[indices]
    unique_keys, groups = np.unique(keys, return_inverse=True)
    groups = merge_duplicate_groups(digests, groups)
    group_count = groups.max(initial=-1) + 1
    if group_count < len(unique_keys):
        notes.append(
            f"Duplicate images stay in one split, which merges {len(unique_keys):,} images or "
            f"groups into {group_count:,}."
        )

    order = np.random.default_rng(seed).permutation(group_count)
    destination = np.empty(group_count, np.int64)
    destination[order] = _assign_splits(np.bincount(groups)[order], np.array(fractions))
    splits = {}
    for split_index, name in enumerate(SPLITS):
        fixed = [data.splits[name]] if name in data.splits and name not in sources else []
        assigned = pool.take(np.flatnonzero(destination[groups] == split_index))
        if split := Split.concatenate([*fixed, assigned]):
            splits[name] = split
    grouped = f", in {group_count:,} groups" if group_by or pattern else ""
    notes.append(f"Split anew from {data.name} with seed {seed}{grouped}.")
    return replace(data, splits=splits, notes=notes)


def _assign_splits(sizes: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return each group's split index, by greedy assignment to the split with the most deficit."""
    targets = np.flatnonzero(fractions)
    if len(sizes) < len(targets):
        raise InputError(
            f"{len(sizes)} images or groups cannot fill {len(targets)} splits. Group more finely, "
            "or give a split the fraction 0. Duplicate images count as one group: those with "
            "equal files or, without a file, with equal sizes and boxes."
        )
    deficits = (fractions / sum(fractions.tolist()) * sizes.sum())[targets].tolist()
    empty = set(range(len(targets)))
    assignments = np.empty(len(sizes), np.int64)
    # Groups large enough to skew the fractions go first. The others keep their random order.
    order = np.argsort(-np.where(sizes > min(deficits) / 2, sizes, 0), kind="stable")
    for assigned_count, group in enumerate(order.tolist()):
        candidates = empty if len(sizes) - assigned_count == len(empty) else range(len(targets))
        target = max(candidates, key=deficits.__getitem__)
        assignments[group] = targets[target]
        deficits[target] -= sizes.item(group)
        empty.discard(target)
    return assignments


def _get_group_keys(split: Split, key: str, pattern: str | None) -> list[str]:
    columns: dict[str, list[Any]] = {"id": split.ids, "image": split.get_file_names(), **split.tags}
    if key not in columns:
        hint = format_suggestion(key, columns) or f" They have: {', '.join(columns)}."
        raise InputError(f"No image has the key {key!r}.{hint}")
    try:
        search = re.compile(pattern or "(?s).*").search
    except re.error as error:
        raise InputError(f"--pattern {pattern} is not a regular expression: {error}.") from None
    keys = []
    for id, value in zip(split.ids, columns[key], strict=True):
        if value is None:
            raise InputError(f"Image {id} has no {key!r}. Give every image one.")
        if not (match := search(str(value))):
            raise InputError(f"Image {id}: --pattern {pattern} finds nothing in {value!r}.")
        keys.append(str(match.groups() or match[0]))
    return keys
