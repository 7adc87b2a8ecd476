"""SGTR as a relation model on a DETR."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from torch import Tensor

from sgg.config.settings import Count, Fraction, NonNegative, Whole
from sgg.config.training import Schedule
from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.task import Task
from sgg.modeling.base import HeadSpec, RelationModel, Relations
from sgg.modeling.detectors.base import Detector, QueryDetector
from sgg.modeling.detectors.detr_base import OPEN_IMAGES_SCALES, VG_SCALES
from sgg.modeling.sgtr import assembling
from sgg.modeling.sgtr.losses import LossConfig, compute_sgtr_losses
from sgg.modeling.sgtr.network import PredicateGenerator
from sgg.structures.entities import Entities, Queries, Truth
from sgg.structures.losses import LossDict, full_precision

_ADAMW = {"weight_decay": 1e-4, "clip": 0.1}
_PAPER = _ADAMW | {
    "epochs": None,
    "batch_size": 24,
    "flip": True,
    "decay": "milestones",
    "keep": "best",
    "clip_per_tensor": True,
    "warm_up_start": 0.001,
    "follows_release": True,
}


class SGTR(RelationModel):
    """The defaults are those of the authors' Visual Genome release; `quick` scales them down.

    Args:
        queries: The number of predicate nodes.
        rounds: The depth of the structural decoder.
        train_top: The entity pairs that each query proposes in training (K).
        test_top: The same at inference.
        picks: How many of the highest (query, predicate) scores become triplets.
        trains_detector: The part of the DETR that is trained jointly, with its loss on every layer.
        entity_l1: With `entity_giou`, the weights of that loss on the last layer.
        as_released: Reproduce the released code's bugs: shifted boxes, its duplicate filter, and
            no graph constraint.
        follows_release: Use the release's unclamped boxes and distances in resized pixels, and let
            `as_released` shift every box. Training then always shifts boxes, keeps one random
            predicate for each pair, and chooses between a query's matches as the release does.
    """

    needs = ("feature_map", "queries", "no_detections")
    given_box_rule = "matched"
    inference_settings = ("test_top", "picks", "as_released")
    weight_affecting_settings = ("as_released",)
    unlabelled_settings: ClassVar[dict[str, Any]] = {"as_released": True}  # `variant` names it
    supports_onnx = True
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": _ADAMW
        | {
            "queries": 64,
            "encoder_layers": 1,
            "rounds": 2,
            "ffn": 512,
            "dropout": 0.0,
            "train_top": 10,
            "epochs": 8,
            "batch_size": 4,
            "lr": 4e-4,
        },
        "paper": _PAPER
        | {
            "trains_detector": "embeddings",
            "lr": 8e-5,
            "warm_up": 100,
            "milestones": [90_000, 130_000],
            "steps": 260_000,
            "validate_every": 10_000,
            "scales": VG_SCALES,
            "resample_drop": 1.5,
        },
        "paper-open-images": _PAPER
        | {
            "trains_detector": "transformer",
            "predicate_loss": "softmax",
            "train_top": 40,
            "cost_centres": 1.0,
            "cost_giou": 1.25,
            "cost_correspondence": 0.0,
            "indicator_boxes": 0.3,
            "entity_l1": 5.0,
            "entity_giou": 2.0,
            "lr": 1e-4,
            "warm_up": 300,
            "milestones": [60_000, 110_000],
            "steps": 240_000,
            "validate_every": 6_000,
            "scales": OPEN_IMAGES_SCALES,
            "resample_drop": 1.5,
        },
    }

    def __init__(
        self,
        spec: HeadSpec,
        queries: Count = 180,
        encoder_layers: Whole = 3,
        rounds: Count = 6,
        heads: Count = 8,
        ffn: Count = 2048,
        dropout: Fraction = 0.1,
        predicate_loss: Literal["focal", "softmax"] = "focal",
        train_top: Count = 25,
        test_top: Count = 3,
        picks: Count = 180,
        cost_centres: NonNegative = 0.6,
        cost_giou: NonNegative = 1.0,
        cost_correspondence: NonNegative = 0.01,
        indicator_boxes: NonNegative = 0.5,
        trains_detector: Literal[
            "none", "heads", "embeddings", "decoder", "transformer", "all"
        ] = "none",
        entity_l1: NonNegative = 1.0,
        entity_giou: NonNegative = 1.0,
        as_released: bool = False,
        follows_release: bool = False,
    ) -> None:
        super().__init__(spec)
        if spec.map_dim % heads:
            raise InputError(f"sgtr: heads={heads} must divide the DETR's d_model={spec.map_dim}.")
        self.test_top, self.picks, self.trains_detector = test_top, picks, trains_detector
        costs = cost_centres, cost_giou, cost_correspondence
        self.loss_config = LossConfig(
            train_top,
            *costs,
            indicator_boxes,
            as_released,
            (entity_l1, entity_giou),
            follows_release,
        )
        self.variant = "as released" if as_released else None
        self.generator = PredicateGenerator(
            spec, queries, encoder_layers, rounds, heads, ffn, dropout, predicate_loss == "focal"
        )

    @staticmethod
    def find_unused_settings(settings: dict[str, Any]) -> dict[str, str]:
        names = ("entity_l1", "entity_giou") if settings["trains_detector"] == "none" else ()
        return dict.fromkeys(names, "trains_detector=none")

    def get_stage_schedules(self, task: Task, schedule: Schedule) -> list[tuple[Task, Schedule]]:
        return [(Task.SGDET, schedule)]

    def prepare(self, train: Split, detector: Detector | None) -> None:
        assert detector
        for head in (self.generator.subject_head, self.generator.object_head):
            head.copy_weights(*detector.require_capability(QueryDetector).get_query_heads())

    def _get_queries(self, entities: Entities) -> Queries:
        """Return the queries. With `follows_release`, boxes are unclamped and have gradients."""
        queries = entities.queries
        assert queries
        return (
            replace(queries, boxes=queries.layers[-1][1])
            if self.loss_config.follows_release
            else queries
        )

    def _rescale_nodes(self, nodes: Entities, queries: Queries) -> Entities:
        """Return `nodes` in the pixels in which graph assembling measures distances."""
        return (
            assembling.to_input_pixels(nodes, queries)
            if self.loss_config.follows_release
            else nodes
        )

    def losses(self, entities: Entities, truth: Truth) -> LossDict:
        queries = self._get_queries(entities)
        rounds = self.generator(entities.feature_map, queries, all_rounds=True)
        layers = queries.layers if self.trains_detector != "none" else []
        nodes = self._rescale_nodes(assembling.build_detected_nodes(entities, queries), queries)
        return compute_sgtr_losses(rounds, nodes, truth, self.loss_config, layers)

    def predict(self, entities: Entities) -> Relations:
        return assembling.to_relations(
            *self.predict_triplets(entities), self.spec.num_predicates, self.loss_config.as_released
        )

    def predict_triplets(self, entities: Entities) -> tuple[Entities, Tensor, Tensor, Tensor]:
        """Return the entity nodes, followed by the results of `extract_triplets`."""
        queries, as_released = self._get_queries(entities), self.loss_config.as_released
        predicates = self.generator(entities.feature_map, queries)
        box_shift = self.loss_config.box_shift * as_released
        if entities.boxes_given:
            nodes = assembling.build_matched_nodes(entities, queries)
        else:
            nodes = assembling.build_detected_nodes(entities, queries, box_shift)
        rescaled_nodes = self._rescale_nodes(nodes, queries)
        return nodes, *full_precision(assembling.extract_triplets)(
            predicates, rescaled_nodes, self.test_top, self.picks, as_released, box_shift
        )
