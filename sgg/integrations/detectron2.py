"""Adapters for detectron2's dataset catalog and evaluator interface."""

from functools import partial
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import BoxMode

from sgg.data_prep.dataset import Dataset, Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction
from sgg.evaluation.evaluator import Evaluator, score_predictions
from sgg.evaluation.result import Result

RELATION_KEYS = ("pairs", "predicate_scores", "predicates", "triplet_scores")


def _build_records(split: Split) -> list[dict[str, Any]]:
    return [
        {
            "image_id": graph.id,
            "file_name": str(graph.image or ""),
            "width": graph.width,
            "height": graph.height,
            "annotations": [
                {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": label}
                for box, label in zip(graph.boxes.tolist(), graph.labels.tolist(), strict=True)
            ],
            "relations": graph.relations.tolist(),
        }
        for graph in split
    ]


def register_detectron2(data: Dataset, name: str | None = None) -> list[str]:
    """Register each split as NAME_train, NAME_val or NAME_test, and return those names."""
    splits = {f"{name or data.name}_{split}": graphs for split, graphs in data.splits.items()}
    for key, graphs in splits.items():
        if key in DatasetCatalog:
            raise InputError(f"detectron2 already has a dataset {key}. Pass another name.")
        DatasetCatalog.register(key, partial(_build_records, graphs))
        MetadataCatalog.get(key).set(
            thing_classes=list(data.vocabulary.objects),
            predicate_classes=list(data.vocabulary.predicates),
        )
    return list(splits)


class Detectron2Evaluator(DatasetEvaluator):
    """Each output has "instances" in original image pixels, and the pair arrays of a `Prediction`.

    The options are those of `Evaluator`. `evaluate` returns percentages, and sets `result`.
    """

    def __init__(
        self, data: Dataset, split: str = "test", task: str = "sgdet", **options: Any
    ) -> None:
        self._split = data.split(split)
        self.result: Result | None = None
        self._indices = {id: index for index, id in enumerate(self._split.ids)}
        options.setdefault("train", data.splits.get("train"))
        self._evaluator = Evaluator(data.vocabulary, task, **options)

    def reset(self) -> None:
        self._evaluator.reset()

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs, strict=True):
            id, instances = str(record["image_id"]), output["instances"]
            if id not in self._indices:
                raise self._split.make_unknown_image_error(id)
            relations = {key: output[key] for key in RELATION_KEYS if key in output}
            prediction = Prediction(
                id=id,
                boxes=instances.pred_boxes.tensor,
                labels=instances.pred_classes,
                scores=instances.scores,
                **relations or {"pairs": [], "predicate_scores": []},
            )
            self._evaluator.update(self._split[self._indices[id]], prediction)

    def evaluate(self) -> dict[str, dict[str, float]]:
        (self.result,) = score_predictions([self._evaluator], self._split, (), gather=True)
        scale = {key: 1 if key == "PRank" else 100 for key in self.result.metrics}
        values = {k: scale[k] * v for k, v in self.result.metrics.items() if v is not None}
        return {str(self.result.task): values}
