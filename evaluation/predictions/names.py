"""Remapping of a prediction's class indices by name."""

import numpy as np

from sgg.data_prep.dataset import remap_classes
from sgg.data_prep.graph import Prediction, as_array
from sgg.data_prep.vocabulary import NameIndex, Vocabulary


def remap_columns(
    columns: dict[str, np.ndarray], source: Vocabulary, target: Vocabulary, context: str
) -> dict[str, np.ndarray]:
    """Return the `Prediction` arrays that change from the `source` to the `target` vocabulary.

    `columns` may hold one image or several, concatenated.
    """
    if source == target:
        return {}
    remapped = {"labels": remap_classes(columns["labels"], source.objects, target.objects, context)}
    if (predicates := columns.get("predicates")) is not None:
        predicates = remap_classes(predicates, source.predicates, target.predicates, context)
        remapped["predicates"] = predicates
    elif len(scores := columns["predicate_scores"]):
        shape, name = (-1, len(source.predicates)), f"{context}: predicate_scores"
        scores = as_array(scores, np.float32, shape, name, None)
        remapped["predicate_scores"] = np.zeros((len(scores), len(target.predicates)), np.float32)
        indices = NameIndex(target.predicates, "predicate")(source.predicates, context)
        remapped["predicate_scores"][:, indices] = scores
    return remapped


def extend_vocabulary(dataset: Vocabulary, model: Vocabulary) -> Vocabulary:
    """Return `dataset` followed by the classes that only `model` has.

    A list is extended only if `model` has all of its names. Otherwise an unknown name may be
    another spelling of a missing one, and remains an error.
    """

    def extend_names(names: tuple[str, ...], model_names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names + model_names)) if {*names} <= {*model_names} else names

    return Vocabulary(
        extend_names(dataset.objects, model.objects),
        extend_names(dataset.predicates, model.predicates),
    )


def remap_prediction(
    prediction: Prediction, source: Vocabulary, target: Vocabulary, context: str
) -> None:
    """Remap `prediction` in place from the `source` to the `target` vocabulary."""
    names = ("labels", "predicates", "predicate_scores")
    columns = {name: getattr(prediction, name) for name in names}
    for name, column in remap_columns(columns, source, target, context).items():
        setattr(prediction, name, column)
