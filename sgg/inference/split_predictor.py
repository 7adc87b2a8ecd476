"""Batched prediction, from graphs to each image's ranked pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from time import monotonic

import numpy as np
import torch
from PIL import Image

from sgg.data.dataset import SceneGraphDataset
from sgg.data_prep.dataset import Split
from sgg.data_prep.graph import Prediction
from sgg.data_prep.task import Task
from sgg.modeling.base import RelationModel, Relations
from sgg.modeling.entity_builder import EntityBuilder
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.structures.batch import Batch, SampleIndex
from sgg.utils.device import HostTransfer, enable_autocast, set_tf32

BATCH_SIZE = 32
MAX_CPU_PAIRS, MAX_GPU_PAIRS = 2**14, 2**20  # in a batch; with more, a CPU is memory-bound
SHARD_SIZE = 128  # images


class PendingPredictions:
    """Ranks each image's pairs on the device, and starts their one transfer to the host."""

    def __init__(self, relations: Relations, batch: Batch) -> None:
        pairs, entities = relations.pairs, relations.pairs.entities
        scores = relations.predicate_scores.float()
        subject_scores, object_scores = pairs.ends(entities.scores)
        keys = (scores.amax(1) if relations.predicates is None else scores) * subject_scores
        keys = keys * object_scores
        images = pairs.image  # rows that are not valid go to an extra image, which is not read
        if relations.mask is not None:
            images = images.where(relations.mask, len(batch))
        order = keys.argsort(descending=True, stable=True)
        order = order[images[order].argsort(stable=True)]
        columns = {"pairs": torch.stack([pairs.subject, pairs.object], 1)}
        if relations.predicates is None:
            columns["predicate_scores"] = scores
        else:
            columns |= {"predicates": relations.predicates, "triplet_scores": keys}
        pair_counts = images.new_zeros(len(batch) + 1).index_add(0, images, torch.ones_like(images))
        nodes = entities.pixel_boxes.float(), entities.labels, entities.scores.float()
        self._transfer = HostTransfer(
            [*nodes, entities.mask.sum(1), pair_counts, *(c[order] for c in columns.values())]
        )
        self._column_names, self._image_ids = list(columns), batch.image_ids
        self._box_order = batch.box_order if entities.boxes_given else None

    def collect_predictions(self) -> list[Prediction]:
        """Wait for the transfer. Ground-truth boxes return to their order in the dataset."""
        boxes, labels, scores, counts, pair_counts, *columns = self._transfer.wait()
        offsets, predictions = [0, *pair_counts.cumsum().tolist()], []
        for index, (image_id, count) in enumerate(zip(self._image_ids, counts, strict=True)):
            order = np.arange(count) if self._box_order is None else self._box_order[index, :count]
            rows, nodes = slice(offsets[index], offsets[index + 1]), (index, order.argsort())
            # Copies, so that no prediction keeps the batch's page-locked buffer alive.
            fields = {n: c[rows].copy() for n, c in zip(self._column_names, columns, strict=True)}
            fields["pairs"] = order[fields["pairs"]]
            fields |= {"boxes": boxes[nodes], "labels": labels[nodes], "scores": scores[nodes]}
            predictions.append(Prediction(id=image_id, **fields))
        return predictions


@dataclass
class SplitPredictor:
    """Runs the data path and `model` on batches of images.

    Attributes:
        model_seconds: The time from features to ranked pairs so far, for `image_count` images.
    """

    model: RelationModel
    extractor: FeatureExtractor
    builder: EntityBuilder
    batch_size: int = BATCH_SIZE
    model_seconds: float = 0.0
    image_count: int = 0

    def split_into_shards(self, image_count: int) -> list[range]:
        """Return consecutive ranges of images: the units of resuming and of work for each rank."""
        images_per_rank = image_count // self.extractor.execution.distributed.world_size
        size = max(1, min(SHARD_SIZE, images_per_rank) // self.batch_size) * self.batch_size
        return [range(i, min(i + size, image_count)) for i in range(0, image_count, size)]

    def predict_split(
        self, split: Split, images: Sequence[Image.Image] = ()
    ) -> Iterator[Prediction]:
        """Yield every image's prediction, in order. Decoded `images` replace the split's files."""
        return self.predict_shards(split, self.split_into_shards(len(split)), images)

    def predict_shards(
        self, split: Split, shards: Sequence[range], images: Sequence[Image.Image] = ()
    ) -> Iterator[Prediction]:
        """Yield the predictions of `shards`, in order, from one pass of the data loader."""
        dataset = SceneGraphDataset(split, self.builder.task is Task.PREDCLS, images=images)
        plans = [list(self.plan_batches(split, shard)) for shard in shards]
        index_batches = (list(map(SampleIndex, rows)) for plan in plans for rows in plan)
        batches = self.extractor.iterate_batches(dataset, self.builder.feature_names, index_batches)
        results = self._predict_batches(batches)
        for shard, plan in zip(shards, plans, strict=True):
            buffered: dict[int, Prediction] = {}
            next_row = shard.start
            for rows, predictions in zip(plan, islice(results, len(plan)), strict=True):
                buffered.update(zip(rows, predictions, strict=True))
                while next_row in buffered:
                    yield buffered.pop(next_row)
                    next_row += 1

    def plan_batches(self, split: Split, shard: range) -> Iterator[list[int]]:
        """Yield the image indices of each batch: `batch_size`, or fewer if they have many pairs."""
        rows, detector = np.array(shard), self.builder.detector
        is_cpu = self.extractor.execution.device.type == "cpu"
        if self.builder.reads_images and not is_cpu:  # similar aspect ratios need less padding
            rows = rows[np.argsort(split.sizes[rows, 0] / split.sizes[rows, 1], kind="stable")]
        box_counts = split.box_offsets[rows + 1] - split.box_offsets[rows]
        if self.builder.task is Task.SGDET:
            box_counts[:] = getattr(detector or self.model, "max_detections", 0)
        batch, pair_count, max_pairs = list[int](), 0, MAX_CPU_PAIRS if is_cpu else MAX_GPU_PAIRS
        for row, box_count in zip(rows.tolist(), box_counts.tolist(), strict=True):
            if len(batch) == self.batch_size or (batch and pair_count + box_count**2 > max_pairs):
                yield batch
                batch, pair_count = [], 0
            batch.append(row)
            pair_count += box_count**2
        yield batch

    def _predict_batches(self, batches: Iterator[Batch]) -> Iterator[list[Prediction]]:
        """On a GPU, the host unpacks one batch while the device computes the next."""
        lookahead, queue = self.extractor.execution.device.type != "cpu", list[PendingPredictions]()
        for batch in chain(batches, [None] * lookahead):
            start_time = monotonic()
            if batch is not None:
                queue.append(self.start_prediction(batch))
            is_ready = len(queue) > lookahead or (batch is None and queue)
            predictions = queue.pop(0).collect_predictions() if is_ready else []
            self.model_seconds += monotonic() - start_time
            self.image_count += len(predictions)
            if predictions:
                yield predictions

    @torch.no_grad()
    def start_prediction(self, batch: Batch) -> PendingPredictions:
        """Queue the model's work on `batch`, which holds the builder's features."""
        precision, device = self.extractor.execution.precision, self.extractor.execution.device
        with set_tf32(precision != "fp32", device):
            entities = self.builder.build_entities(batch)
            with enable_autocast(precision, device):
                relations = self.model.predict(entities)
            return PendingPredictions(relations, batch)
