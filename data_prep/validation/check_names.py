"""Detection of classes that are probably misspelt, or have no training example."""

from collections.abc import Iterator
from difflib import get_close_matches

import numpy as np

from sgg.data_prep.dataset import Dataset, Split
from sgg.data_prep.validation.problems import Problem

MAX_RARE_COUNT, MIN_SIMILARITY, MAX_CHECKED_NAMES = 2, 0.8, 500


def find_class_problems(data: Dataset) -> Iterator[Problem]:
    if not data.splits:
        return
    combined, train = Split.concatenate(list(data.splits.values())), data.splits.get("train")
    for category, names, select in (
        ("label", data.vocabulary.objects, lambda split: split.labels),
        ("predicate", data.vocabulary.predicates, lambda split: split.relations[:, 2]),
    ):
        used = select(combined)
        counts = np.bincount(used[(used >= 0) & (used < len(names))], minlength=len(names))
        for index in np.flatnonzero((counts > 0) & (counts <= MAX_RARE_COUNT))[:MAX_CHECKED_NAMES]:
            candidates = [names[n] for n in np.flatnonzero(counts > counts[index])]
            for other in get_close_matches(names[index], candidates, 1, MIN_SIMILARITY):
                times = "once" if counts[index] == 1 else "twice"
                message = f"the {category} {names[index]!r} is used {times}. Is it {other!r}?"
                yield Problem("Names that may be misspelt", f"{data.name}: {message}", False)
        if train and (unseen := [names[n] for n in np.setdiff1d(counts.nonzero(), select(train))]):
            listed = ", ".join(map(repr, unseen[:10])) + (", ..." if len(unseen) > 10 else "")
            message = f"{data.name}: train has no example of the {category}s {listed}. Add some."
            yield Problem("Classes that cannot be learnt", message, is_error=False)
