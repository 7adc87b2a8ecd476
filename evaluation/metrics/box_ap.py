"""COCO box AP, computed by hotcoco."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgg.evaluation.match_inputs import MatchInputs
from sgg.evaluation.metrics.base import Metric
from sgg.evaluation.metrics.recall import Hits, MetricValues

# Targets [G, 5] as box, label; and detections [N, 6] as box, score, label.
Record = tuple[np.ndarray, np.ndarray]
MAX_DETECTIONS = 100
METRIC_NAMES = ("box-AP", "box-AP50", "box-AP75")


@dataclass
class BoxAP(Metric[Record]):
    num_labels: int
    inclusive: bool
    uses_all_images = True

    def measure_image(self, inputs: MatchInputs) -> Record:
        targets = np.empty((len(inputs.gt_boxes), 5), np.float32)
        targets[:, :4], targets[:, 4] = inputs.gt_boxes, inputs.ground_truth.labels
        rows = np.empty((len(inputs.boxes), 6), np.float32)
        rows[:, :4], rows[:, 4], rows[:, 5] = inputs.boxes, inputs.scores, inputs.labels
        return targets, rows

    def _to_coco_rows(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Concatenate per-image rows as: 1-based image id, x, y, w, h, remaining columns."""
        image_ids = np.repeat(np.arange(1.0, len(images) + 1), list(map(len, images)))
        rows = np.column_stack([image_ids, np.concatenate(images)])
        rows[:, 3:5] = (rows[:, 3:5] - rows[:, 1:3] + self.inclusive).clip(min=0)
        return rows

    def reduce_records(self, records: list[Record], hits: Hits) -> MetricValues:
        from hotcoco import COCO, COCOeval

        if not any(len(targets) for targets, _ in records):
            return MetricValues(dict.fromkeys(METRIC_NAMES))
        targets, detections = map(self._to_coco_rows, zip(*records, strict=True))
        ground_truth = COCO.from_arrays(
            [{"id": image + 1, "width": 0, "height": 0} for image in range(len(records))],
            [{"id": label, "name": str(label)} for label in range(self.num_labels)],
            targets[:, 0].astype(np.int64),
            targets[:, 5].astype(np.int64),
            targets[:, 1:5],
        )
        coco_eval = COCOeval(ground_truth, ground_truth.load_res(detections), "bbox")
        coco_eval.params.area_rng, coco_eval.params.area_rng_lbl = [[0, np.inf]], ["all"]
        coco_eval.params.max_dets = [MAX_DETECTIONS]
        coco_eval.evaluate()
        coco_eval.accumulate()
        assert coco_eval.eval is not None
        precision = coco_eval.eval["precision"][..., 0, 0]  # [IoUs, recall points, labels]
        ap_by_iou = precision[..., precision[0, 0] >= 0].mean((1, 2))
        values = map(float, (ap_by_iou.mean(), ap_by_iou[0], ap_by_iou[5]))
        return MetricValues(dict(zip(METRIC_NAMES, values, strict=True)))
