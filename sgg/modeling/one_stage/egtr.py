"""EGTR (Im et al., CVPR 2024): relations from the self-attention of a Deformable DETR."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor, nn

from sgg.config.settings import Count, Fraction, NonNegative, Positive, Whole
from sgg.config.training import Schedule
from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.task import Task
from sgg.modeling.base import HeadSpec, Relations
from sgg.modeling.one_stage.backbone import Backbone, BackboneName, Padding
from sgg.modeling.one_stage.base import OneStageModel
from sgg.modeling.one_stage.deformable import (
    DecoderOutputs,
    DeformableTransformer,
    TransformerConfig,
)
from sgg.modeling.one_stage.egtr_losses import EntityCriterion, LossConfig, compute_relation_losses
from sgg.modeling.one_stage.egtr_network import (
    NORM_GROUP_COUNT,
    STRIDES,
    EntityHead,
    FeatureLevels,
    RelationHead,
)
from sgg.modeling.priors import count_triplets
from sgg.modeling.query_matching import match_given_boxes
from sgg.modeling.sgtr.assembling import build_detected_nodes
from sgg.structures.boxes import select_top_indices
from sgg.structures.entities import Entities, Queries, Truth
from sgg.structures.losses import LossDict
from sgg.structures.pairs import Pairs

SAMPLING_LR_MULTIPLIER = 0.1
DETECTOR_MILESTONE = 0.75  # the fraction of the detector stage before its learning rate drops
# `losses` can tell stages apart only by their task. This one's given boxes are not read.
DETECTOR_STAGE_TASK = Task.SGCLS
_ADAMW = {"weight_decay": 1e-4, "clip": 0.1, "flip": True}


class EGTR(OneStageModel):
    """The defaults are those of the authors' Visual Genome release; `quick` scales them down.

    Args:
        source: timm's name of the backbone's initial weights, or "none".
        padding: With "released", an image's result depends on its batch, as in the authors' code.
        trains_shortcut_norms: Leave the batch norm of each `downsample` unfrozen, as they do.
        points: The samples that each attention head takes from each feature level.
        auxiliary_loss: Supervise the entities of every decoder layer, and not only the last.
        label_weight: Of the focal loss, and of its matching cost.
        smoothing: The uncertainty of a perfectly matched query, which scales relation targets down.
        matched_negatives: The hard negatives between matched queries, for each true triplet.
        unmatched_negatives: The same for pairs with an unmatched query.
        detector_epochs: The length of a first stage, which has no relation losses, supervises every
            layer, and uses `detector_lr` and `detector_batch_size`.
        relation_lr_multiplier: The relation head's learning rate, relative to `lr`.
        max_pairs: The pairs that SGDet returns. Recall at up to this K equals that of all pairs.
        logit_adjustment: At inference, τ in logit - τ log(frequency). The paper's variant has 0.3.
    """

    counts_triplets = True
    inference_settings = ("max_pairs", "logit_adjustment", "padding")
    weight_affecting_settings = ("padding",)
    variant_settings = ("resample", "logit_adjustment")
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": _ADAMW
        | {
            "backbone": "resnet18",
            "source": "resnet18.a1_in1k",
            "trains_shortcut_norms": False,
            "short_side": 256,
            "long_side": 416,
            "queries": 50,
            "dim": 128,
            "ffn": 256,
            "encoder_layers": 1,
            "decoder_layers": 3,
            "dropout": 0.0,
            "auxiliary_loss": True,
            "epochs": 20,
            "batch_size": 4,
            "lr": 5e-4,
        },
        "paper": _ADAMW
        | {
            "detector_epochs": 200,
            "epochs": 75,
            "batch_size": 64,
            "lr": 2e-6,
            "relation_lr_multiplier": 100.0,
            "decay": "milestones",
            "milestones": [2 / 3],
            "keep": "best",
            "preliminary_scales": [400, 500, 600],
            "scales": list(range(480, 801, 32)),
        },
    }

    def __init__(
        self,
        spec: HeadSpec,
        backbone: BackboneName = "resnet50",
        source: str = "resnet50.a1_in1k",
        padding: Padding = "exact",
        trains_shortcut_norms: bool = True,
        short_side: Count = 800,
        long_side: Count = 1333,
        queries: Count = 200,
        dim: Count = 256,
        heads: Count = 8,
        ffn: Count = 1024,
        encoder_layers: Whole = 6,
        decoder_layers: Count = 6,
        points: Count = 4,
        dropout: Fraction = 0.1,
        auxiliary_loss: bool = False,
        label_weight: NonNegative = 2.0,
        relation_weight: NonNegative = 15.0,
        connectivity_weight: NonNegative = 30.0,
        smoothing: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 1e-14,
        matched_negatives: Whole = 80,
        unmatched_negatives: Whole = 80,
        detector_epochs: Whole = 0,
        detector_batch_size: Count = 32,
        detector_lr: Positive = 1e-4,
        relation_lr_multiplier: Positive = 1.0,
        max_pairs: Count = 100,
        logit_adjustment: NonNegative = 0.0,
    ) -> None:
        resnet = Backbone(backbone, padding, trains_shortcut_norms)
        super().__init__(spec, resnet, source, short_side, long_side)
        if dim % heads or dim % NORM_GROUP_COUNT:
            raise InputError(
                f"egtr: dim={dim} must be a multiple of heads={heads} and of {NORM_GROUP_COUNT}."
            )
        self.max_detections, self.max_pairs = queries, max_pairs
        self.auxiliary_loss, self.logit_adjustment = auxiliary_loss, logit_adjustment
        self.detector_epochs, self.detector_batch_size = detector_epochs, detector_batch_size
        self.detector_lr, self.relation_lr_multiplier = detector_lr, relation_lr_multiplier
        weights = label_weight, relation_weight, connectivity_weight
        self.loss_config = LossConfig(*weights, smoothing, matched_negatives, unmatched_negatives)
        config = TransformerConfig(
            dim, heads, ffn, encoder_layers, decoder_layers, len(STRIDES), points, queries, dropout
        )
        self.levels = FeatureLevels(resnet.body.channels[1:], dim)
        self.transformer = DeformableTransformer(config)
        self.entity_head = EntityHead(dim, spec.num_labels)
        self.relation_head = RelationHead(dim, decoder_layers, spec.num_labels, spec.num_predicates)

    @staticmethod
    def find_unused_settings(settings: dict[str, Any]) -> dict[str, str]:
        names = () if settings["detector_epochs"] else ("detector_batch_size", "detector_lr")
        return dict.fromkeys(names, "detector_epochs=0")

    def prepare(self, train: Split, detector: object) -> None:
        super().prepare(train, detector)
        self.relation_head.set_statistics(count_triplets(train, self.spec.vocabulary)[..., :-1])

    def get_lr_multipliers(self) -> dict[nn.Module, float]:
        sampling = dict.fromkeys(self.transformer.get_sampling_modules(), SAMPLING_LR_MULTIPLIER)
        multipliers = super().get_lr_multipliers() | sampling
        return multipliers | {self.relation_head: self.relation_lr_multiplier}

    def get_stage_schedules(self, task: Task, schedule: Schedule) -> list[tuple[Task, Schedule]]:
        detector_schedule = replace(
            schedule,
            epochs=self.detector_epochs,
            batch_size=self.detector_batch_size,
            lr=self.detector_lr,
            decay="milestones",
            milestones=(DETECTOR_MILESTONE,),
            keep="last",
            validate_every=None,
        )
        stages = [(DETECTOR_STAGE_TASK, detector_schedule)] if self.detector_epochs else []
        return [*stages, (Task.SGDET, schedule)]

    def decode_queries(self, entities: Entities) -> DecoderOutputs:
        """Run the backbone and the transformer on `entities.images`."""
        return self.transformer(*self.levels(entities.images, self.backbone))

    def losses(self, entities: Entities, truth: Truth) -> LossDict:
        is_detector_stage = bool(self.detector_epochs) and entities.boxes_given
        decoded = self.decode_queries(entities)
        states = decoded.states if self.auxiliary_loss or is_detector_stage else decoded.states[-1:]
        logits, boxes = self.entity_head(torch.stack(states), decoded.references)
        criterion = EntityCriterion(logits, boxes, truth, self.loss_config)
        if is_detector_stage:
            return criterion.compute_losses()[0]
        # On a GPU, the relation head runs while the host solves the matching.
        predicates, connectivity = self.relation_head(decoded, logits[-1].argmax(-1))
        losses, matches = criterion.compute_losses()
        return losses | compute_relation_losses(
            predicates,
            connectivity,
            truth,
            matches,
            self.loss_config,
            samples_negatives=self.training,
        )

    def predict(self, entities: Entities) -> Relations:
        decoded = self.decode_queries(entities)
        logits, boxes = self.entity_head(decoded.states[-1], decoded.references)
        label_probs = logits.softmax(-1)  # as the authors score, although they train sigmoids
        if entities.boxes_given:
            nodes, indices = match_given_boxes(entities, boxes, label_probs)
            scores = self._score_predicates(decoded, nodes.labels, indices.clamp(min=0))
            pairs = Pairs.all(nodes)
            mask = torch.logical_and(*pairs.ends(indices >= 0))
        else:
            nodes = build_detected_nodes(entities, Queries(decoded.states[-1], label_probs, boxes))
            scores = self._score_predicates(decoded, nodes.labels, None)
            pairs, mask = self._select_top_pairs(nodes, scores), None
        return Relations(pairs, scores[pairs.image, pairs.subject, pairs.object], mask=mask)

    def _score_predicates(
        self, decoded: DecoderOutputs, labels: Tensor, query_indices: Tensor | None
    ) -> Tensor:
        """Return [B, N, N, predicates]. The arguments are those of `RelationHead`."""
        logits, connectivity = self.relation_head(decoded, labels, query_indices)
        if self.logit_adjustment:
            logits = self.relation_head.adjust_logits(logits, self.logit_adjustment)
        return logits.sigmoid() * connectivity.sigmoid()[..., None]

    def _select_top_pairs(self, nodes: Entities, scores: Tensor) -> Pairs:
        """Return each image's best `max_pairs` pairs, by `scores` [B, Q, Q, predicates]."""
        (image_count, count), device = nodes.scores.shape, scores.device
        keys = scores.amax(-1) * nodes.scores[:, :, None] * nodes.scores[:, None]
        keys = keys.masked_fill(torch.eye(count, dtype=torch.bool, device=device), -1)
        indices = select_top_indices(keys.flatten(1), min(self.max_pairs, count * (count - 1)))
        images = torch.arange(image_count, device=device)[:, None].expand_as(indices)
        return Pairs(images.flatten(), indices.flatten() // count, indices.flatten() % count, nodes)
