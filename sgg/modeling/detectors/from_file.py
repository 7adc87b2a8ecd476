"""A detector that replays precomputed detections from a predictions file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.config.settings import Count, Fraction
from sgg.config.training import Schedule
from sgg.data_prep.dataset import SPLITS, Split, compute_offsets
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction
from sgg.data_prep.image_identity import find_repeated_id
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.box_checks import MAX_CHECKED_IMAGES, BoxChecker
from sgg.evaluation.checks import check_prediction
from sgg.evaluation.predictions import FORMAT_BY_EXTENSION, read_predictions
from sgg.modeling.detectors.base import Detector
from sgg.modeling.stages import StatisticsStage
from sgg.structures.batch import Batch
from sgg.structures.boxes import iou
from sgg.structures.features import Detections, Feature, FeatureSpec
from sgg.structures.images import ImageMetadata
from sgg.structures.losses import full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.logging import logger

PRIOR_WEIGHT = 1e-3  # of a uniform prior over labels, for a box that no detection overlaps
PER_SPLIT_LAYOUT = "a directory with a file for each split (train.jsonl, val.jsonl, test.jsonl)"
MISSING_HINT = 'List every image, with "objects": [] if it has no detection.'


def _list_files(source: str) -> dict[str, Path]:
    """Return the file of each split in the directory `source`, or one file under the key ""."""
    if Path(source).is_file():
        return {"": Path(source)}
    files: dict[str, Path] = {}
    for split, extension in product(SPLITS, FORMAT_BY_EXTENSION) if source else ():
        path = Path(source, split + extension)
        if path.is_file() and files.setdefault(split, path) != path:
            raise InputError(f"{files[split]} and {path} are both for {split}. Remove one.")
    if not files:
        raise InputError(
            f"detections.file={source} is not a file. Set it to a .jsonl or .h5 file of "
            f"predictions, which need no relations, or to {PER_SPLIT_LAYOUT}."
        )
    return files


class FileDetections(Detector):
    """It has no features and reads no image. The run stores the detections.

    The keys of `ranges` are `split/id` if `per_split`, and otherwise ids.
    """

    input_name, learns, feature_dim = "metadata", False, 0
    boxes: Tensor
    labels: Tensor
    scores: Tensor

    def __init__(
        self,
        config: tuple[int, dict[str, Any]],  # the label count and the architecture
        *,
        file: str = "",
        max_detections: Count = 64,
        min_score: Fraction = 0.01,
    ) -> None:
        super().__init__()
        (self.num_labels, architecture), self.file = config, file
        self.ranges: dict[str, tuple[int, int]] = architecture["ranges"]
        self.per_split: bool = architecture.get("per_split", False)
        self.training_ids: list[str] = architecture.get("training_ids", [])
        self.max_detections, self.min_score = max_detections, min_score
        count = max((end for _, end in self.ranges.values()), default=0)
        self.register_buffer("boxes", torch.zeros(count, 4))
        self.register_buffer("labels", torch.zeros(count, dtype=torch.long))
        self.register_buffer("scores", torch.zeros(count))

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        return list(_list_files(settings["file"]).values())

    @classmethod
    def from_pretrained(cls, vocabulary: Vocabulary, **settings: Any) -> Self:
        files = _list_files(settings["file"])
        images: dict[str, tuple[np.ndarray, ...]] = {}
        for split, file in files.items():
            previous_count = len(images)
            for record in read_predictions(file, vocabulary):
                key = f"{split}/{record.id}" if split else record.id
                try:
                    check_prediction(record, vocabulary)
                    if key in images:
                        raise InputError(
                            f"Image {record.id} must occur once. If ids restart in each split, set "
                            f"detections.file to {PER_SPLIT_LAYOUT}."
                        )
                    if record.scores.max(initial=0) > 1:
                        raise InputError(f"Image {record.id} must have scores from 0 to 1.")
                except InputError as error:
                    raise InputError(f"{file}: {error}") from None
                order = np.argsort(-record.scores, kind="stable")
                images[key] = record.boxes[order], record.labels[order], record.scores[order]
            if len(images) == previous_count:
                raise InputError(f"{file} is empty. Expected one image on each line.")
        offsets = compute_offsets([len(boxes) for boxes, _, _ in images.values()]).tolist()
        ranges = {id: (offsets[n], offsets[n + 1]) for n, id in enumerate(images)}
        architecture = {"ranges": ranges, "per_split": "" not in files}
        detector = cls.from_config(vocabulary, architecture, **settings)
        columns = map(np.concatenate, zip(*images.values(), strict=True))
        detector.boxes, detector.labels, detector.scores = map(torch.from_numpy, columns)
        return detector

    @classmethod
    def from_config(
        cls, vocabulary: Vocabulary, architecture: dict[str, Any], **settings: Any
    ) -> Self:
        return cls((len(vocabulary.objects), architecture), **settings)

    def get_architecture(self) -> dict[str, Any]:
        optional = {"per_split": self.per_split, "training_ids": self.training_ids}
        return {"ranges": self.ranges} | {key: value for key, value in optional.items() if value}

    def build_stages(self, schedule: Schedule, seed: int) -> Iterator[StatisticsStage]:
        """Record which ids of a single file are training images. Nothing is trained."""

        def record_ids(batches: Iterable[Batch]) -> None:
            self.training_ids = [id for batch in batches for id in batch.image_ids]

        if not self.per_split:
            yield StatisticsStage(nn.Identity(), record_ids, ("metadata",))

    def check_split(self, split: Split, error_context: str) -> None:
        if not self.per_split and (repeated := find_repeated_id(split, self.training_ids)):
            raise InputError(
                f"{error_context}: the id {repeated[0]} is in both {split.name} and {repeated[1]}, "
                f"so its detections in {self.file} are ambiguous. Train with detections.file set "
                f"to {PER_SPLIT_LAYOUT}."
            )
        missing = [id for id in split.ids if self._get_key(split.name, id) not in self.ranges]
        prefix = f"{error_context}: {self.file}"
        if len(missing) == len(split):
            raise InputError(f"{prefix} has none of its images, such as {missing[0]}.")
        if missing:
            raise InputError(
                f"{prefix} lacks {len(missing):,} images, such as {missing[0]}. {MISSING_HINT}"
            )
        checker, ids = BoxChecker(split, Task.SGDET), split.ids[:MAX_CHECKED_IMAGES]
        try:
            list(checker.check_predictions(self._build_prediction(split.name, id) for id in ids))
        except InputError as error:
            raise InputError(f"{self.file}: {error}") from None
        for warning in checker.get_warnings():
            logger.warning(f"Warning for {self.file}: {warning}")

    def _get_key(self, split: str, id: str) -> str:
        return f"{split}/{id}" if self.per_split else id

    def _get_rows(self, split: str, id: str) -> slice:
        if (key := self._get_key(split, id)) not in self.ranges:
            raise InputError(f"{self.file} lacks the image {key}. {MISSING_HINT}")
        return slice(*self.ranges[key])

    def _build_prediction(self, split: str, id: str) -> Prediction:
        rows = self._get_rows(split, id)
        boxes, labels = self.boxes[rows], self.labels[rows]
        return Prediction(id=id, boxes=boxes, labels=labels, pairs=[], predicate_scores=[])

    def get_feature_specs(self) -> dict[str, FeatureSpec]:
        spec = FeatureSpec(self._classify_by_overlap, ("detections", "boxes"), cacheable=False)
        return super().get_feature_specs() | {"box_label_probs": spec}

    def detect_objects(self, encoding: Sequence[ImageMetadata]) -> Detections:
        columns = zip(*map(self._get_detections, encoding), strict=True)
        return Detections(*map(PaddedTensor.from_tensors, columns))

    def _get_detections(self, image: ImageMetadata) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes, label probabilities and labels of one augmented image."""
        rows, view = self._get_rows(image.split, image.id), image.view
        selected = rows.start + (self.scores[rows] >= self.min_score).nonzero()[:, 0]
        boxes, labels, scores = (
            x[selected[: self.max_detections]] for x in (self.boxes, self.labels, self.scores)
        )
        boxes = boxes / boxes.new_tensor((view.stated_size or image.size) * 2)
        start, end = boxes.new_tensor(view.window or (0, 0, 1, 1)).split(2)
        boxes = ((boxes - start.tile(2)) / (end - start).tile(2)).clamp(0, 1)
        if view.flipped:
            boxes = torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], 1)
        return boxes, F.one_hot(labels, self.num_labels) * scores[:, None], labels

    def extract_box_features(self, encoding: Feature, boxes: PaddedTensor) -> PaddedTensor:
        return boxes.replace_values(boxes.values[..., :0])

    @full_precision
    def _classify_by_overlap(self, parts: Feature, boxes: PaddedTensor) -> PaddedTensor:
        """Each detection votes for its label, weighted by its score and its squared IoU."""
        detections = Detections(*parts)
        overlaps = iou(boxes.values[:, :, None], detections.boxes.values[:, None])
        votes = overlaps.square() @ detections.label_probs.values  # zero for the padding
        return boxes.replace_values(F.normalize(votes + PRIOR_WEIGHT / self.num_labels, 1, -1))
