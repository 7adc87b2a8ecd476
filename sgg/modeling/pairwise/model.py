"""The two-stage relation model that wraps a predicate head."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.config.settings import Count, NonNegative, Positive, Settings, Whole
from sgg.config.training import Schedule
from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.task import Task
from sgg.data_prep.validation.limits import check_table_size
from sgg.modeling.base import RelationModel, Relations
from sgg.modeling.detectors.base import Detector
from sgg.modeling.pairwise.bias import FrequencyBias, TrainedBias
from sgg.modeling.pairwise.debiasing import adjust_probs, compute_class_weights
from sgg.modeling.pairwise.head import BIAS_SETTINGS, HeadOutput, PredicateHead
from sgg.modeling.pairwise.sampling import (
    limit_pairs,
    sample_detected_pairs,
    sample_gt_pairs,
    sample_sgb_pairs,
)
from sgg.modeling.pairwise.targets import classify_pairs, compute_pair_targets, match_entities
from sgg.structures.entities import Entities, Truth
from sgg.structures.losses import LossDict, Mean, compute_cross_entropy
from sgg.structures.pairs import Pairs
from sgg.utils.device import find_nonzero


class PairwiseModel(RelationModel):
    """Adds pair sampling, the frequency bias and the loss to a head.

    Args:
        frequency_bias: Add the log prior of each predicate, given the two labels.
        bias_weight: The multiplier of that log prior.
        bias_smoothing: The pseudo-count with which the prior backs off to single labels.
        trained_bias: Initialise the prior from raw counts instead, and train it.
        sampling: The training pairs: all, up to `max_pairs` per image; Motifs' sample; or that of
            Scene-Graph-Benchmark, with which SGDet trains only on detected boxes.
        mask_background: Exclude the background from the label softmax of ground-truth boxes.
        loss_per: Average over the batch's pairs; or over its images, of their sum per box.
        sgdet_epochs: For SGDet, epochs on detected boxes after those on ground-truth boxes.
        sgdet_lr: The learning rate of those epochs, if not `lr`.
        reweight: Weight each predicate's loss by the inverse of its count or effective count.
        logit_adjustment: At inference, τ in p / frequency^τ. Each pair's total is preserved.
        mean_recall_weight: At inference, select the predicates that maximise R + this x mR.
    """

    inference_settings = ("logit_adjustment", "mean_recall_weight")
    # In the order of stored result names, which is why it includes the heads' "tde".
    variant_settings = ("reweight", "resample", "tde", "logit_adjustment", "mean_recall_weight")
    frequencies: Tensor  # [predicates] counts in the training split

    def __init__(
        self,
        head: PredicateHead,
        *,
        frequency_bias: bool = True,
        bias_weight: Positive = 1.0,
        bias_smoothing: Positive = 3.0,
        trained_bias: bool = False,
        sampling: Literal["all", "motifs", "sgb"] = "all",
        mask_background: bool = True,
        max_pairs: Count = 1024,
        loss_per: Literal["pair", "image"] = "pair",
        sgdet_epochs: Whole = 0,
        sgdet_lr: Positive | None = None,
        reweight: Literal["none", "inverse", "effective"] = "none",
        logit_adjustment: NonNegative = 0.0,
        mean_recall_weight: NonNegative = 0.0,
    ) -> None:
        super().__init__(head.spec)
        self.head, self.supports_onnx = head, head.supports_onnx
        self.sampling, self.max_pairs, self.mask_background = sampling, max_pairs, mask_background
        self.loss_per, self.sgdet_epochs, self.sgdet_lr = loss_per, sgdet_epochs, sgdet_lr
        self.bias_weight, self.mean_recall_weight = bias_weight, mean_recall_weight
        self.reweight, self.logit_adjustment = reweight, logit_adjustment
        self.register_buffer("frequencies", torch.ones(self.spec.num_predicates))
        sizes = (self.spec.num_labels, self.spec.num_predicates)
        self.bias: FrequencyBias | TrainedBias | None = None
        if frequency_bias and head.takes_bias:
            check_table_size(self.spec.vocabulary)
            self.bias = (
                TrainedBias(*sizes) if trained_bias else FrequencyBias(*sizes, bias_smoothing)
            )

    @staticmethod
    def find_unused_settings(settings: Settings) -> dict[str, str]:
        unused = {}
        if settings["trained_bias"]:
            unused["bias_smoothing"] = "trained_bias=true"
        if not settings["frequency_bias"]:
            unused |= dict.fromkeys(BIAS_SETTINGS, "frequency_bias=false")
        if settings["sampling"] == "motifs":
            unused["max_pairs"] = "sampling=motifs"
        if settings["sampling"] == "sgb":
            unused["sgdet_epochs"] = "sampling=sgb"
        if not settings["sgdet_epochs"]:
            unused["sgdet_lr"] = "sgdet_epochs=0"
        return unused

    def get_stage_schedules(self, task: Task, schedule: Schedule) -> list[tuple[Task, Schedule]]:
        if task is not Task.SGDET or self.sampling == "sgb":
            return [(task, schedule)]
        fine_tuning = replace(schedule, epochs=self.sgdet_epochs, lr=self.sgdet_lr or schedule.lr)
        return [(Task.SGCLS, schedule), (Task.SGDET, fine_tuning)]

    def prepare(self, train: Split, detector: Detector | None) -> None:
        self.head.prepare(train, detector)
        counts = torch.from_numpy(train.relations[:, 2]).bincount(minlength=len(self.frequencies))
        self.frequencies.copy_(counts)
        if self.bias:
            self.bias.fit_counts(train, self.spec.vocabulary)

    def get_lr_multipliers(self) -> dict[nn.Module, float]:
        return self.head.get_lr_multipliers()

    def losses(self, entities: Entities, truth: Truth) -> LossDict:
        gt_indices, is_matched = match_entities(entities, truth, by_label=self.sampling == "all")
        gt_labels = truth.labels.gather(1, gt_indices)
        target_labels = gt_labels.where(is_matched, self.spec.num_labels)
        entities = replace(entities, target_labels=target_labels)
        pairs = self._sample_pairs(entities, truth, gt_indices, is_matched)
        output = self._run_head(entities, pairs)
        losses, labels, logits = dict(output.losses), entities.labels, output.logits
        if (label_logits := output.label_logits) is not None:
            rows = find_nonzero(entities.mask.flatten(), int(entities.counts.sum()))[:, 0]
            valid_logits = label_logits.flatten(0, 1).index_select(0, rows)
            losses["label"] = compute_cross_entropy(valid_logits, target_labels.flatten()[rows])
            labels = gt_labels.where(is_matched, label_logits[..., :-1].argmax(-1))
        if self.bias:
            logits = logits.add(self.bias(labels, pairs, truth), alpha=self.bias_weight)
        assert pairs.targets is not None
        weights = compute_class_weights(self.frequencies, self.reweight)
        if self.loss_per == "pair":
            return {"predicate": compute_cross_entropy(logits, pairs.targets, weights), **losses}
        box_counts = entities.mask.sum(1, keepdim=True)[pairs.image]
        total = compute_cross_entropy(logits, pairs.targets / box_counts, weights).total
        return {"predicate": Mean(total, len(entities.mask)), **losses}

    def _select_pairs(self, entities: Entities) -> Pairs:
        """Return the head's pairs, ordered by image even if the head has ranked them."""
        pairs = self.head.select_pairs(entities)
        is_ordered = len(entities.mask) == 1 or pairs.counts is not None
        return pairs if is_ordered else pairs[pairs.image.argsort(stable=True)]

    def _sample_pairs(
        self, entities: Entities, truth: Truth, gt_indices: Tensor, is_matched: Tensor
    ) -> Pairs:
        if self.sampling == "motifs" and not entities.boxes_given:
            return sample_detected_pairs(entities, truth, self.spec.num_predicates)
        if self.sampling == "sgb" and not entities.boxes_given:
            return sample_sgb_pairs(entities, truth, self.spec.num_predicates, self.max_pairs)
        pairs = self._select_pairs(entities)
        has_ignored = truth.ignored_array.any()
        if has_ignored or self.sampling == "motifs":
            is_positive, is_ignored = classify_pairs(pairs, gt_indices, is_matched, truth)
            if has_ignored:  # a pair whose relations are all ignored is not a negative
                pairs, is_positive = pairs.filter_rows(~is_ignored), is_positive[~is_ignored]
            if self.sampling == "motifs":
                pairs = sample_gt_pairs(pairs, is_positive, truth)
        weights = ~truth.ignored if has_ignored else None
        pairs.targets = compute_pair_targets(
            pairs, gt_indices, is_matched, truth, self.spec.num_predicates, weights
        )
        return pairs if self.sampling == "motifs" else limit_pairs(pairs, self.max_pairs, truth)

    def predict(self, entities: Entities) -> Relations:
        pairs = self._select_pairs(entities)
        output = self._run_head(entities, pairs)
        if output.label_logits is not None:
            probs = output.label_logits.float().softmax(-1)[..., :-1]
            labels = probs.argmax(-1) if output.labels is None else output.labels
            scores = probs.gather(-1, labels[..., None])[..., 0]
            entities = replace(entities, labels=labels, scores=scores, label_probs=probs)
        if entities.class_boxes is not None:
            indices = entities.labels[..., None, None]
            boxes = entities.class_boxes.take_along_dim(indices, 2)[:, :, 0]
            pixel_boxes = boxes * entities.sizes.tile(2)[:, None]
            entities = replace(entities, boxes=boxes, pixel_boxes=pixel_boxes)
        logits = output.logits.float()
        if self.bias:
            logits = logits + self.bias_weight * self.bias(entities.labels, pairs, None)
        probs = logits.softmax(-1)[:, :-1]
        if output.effects is not None:
            probs = output.effects.float().softmax(-1) * probs.sum(1, keepdim=True)
        probs = adjust_probs(
            probs, self.frequencies, self.logit_adjustment, self.mean_recall_weight
        )
        return Relations(replace(pairs, entities=entities), probs)

    def _run_head(self, entities: Entities, pairs: Pairs) -> HeadOutput:
        """Call the head, and validate its output."""
        output, head_name = self.head(entities, pairs), type(self.head).__name__
        output = HeadOutput(output) if isinstance(output, torch.Tensor) else output
        expected = [pairs.image.shape[0], self.spec.num_predicates + 1]
        actual = list(output.logits.shape) if isinstance(output, HeadOutput) else type(output)
        if actual != expected:
            raise InputError(
                f"{head_name}.forward must return logits of shape {expected}, not {actual}: "
                'a row for each pair, and a last column for "no relation".'
            )
        for name, loss in output.losses.items():
            is_scalar = getattr(getattr(loss, "total", loss), "ndim", None) == 0
            if name in ("predicate", "label") or not is_scalar:
                raise InputError(
                    f"{head_name}: the extra loss {name!r} must be a scalar tensor, under a name "
                    'other than "predicate" and "label", which are reserved.'
                )
        if entities.labels_given or output.label_logits is None:
            return replace(output, label_logits=None)
        expected = [*entities.mask.shape, self.spec.num_labels + 1]
        if list(output.label_logits.shape) != expected:
            raise InputError(
                f"{head_name}: label_logits must have the shape {expected}, not "
                f"{list(output.label_logits.shape)}. The last column is the background."
            )
        if entities.boxes_given and self.mask_background:  # a ground-truth box is never background
            masked_logits = F.pad(output.label_logits[..., :-1], (0, 1), value=-torch.inf)
            return replace(output, label_logits=masked_logits)
        return output
