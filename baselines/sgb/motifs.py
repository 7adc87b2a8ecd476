"""Scene-Graph-Benchmark's MotifPredictor, and its causal form with the total direct effect."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.sgb import features
from sgg.baselines.sgb.context import (
    LABEL_NMS_IOU,
    MotifsContext,
    ObjectContext,
    to_exclusive_corners,
)
from sgg.baselines.tde import RunningMean

PAIR_CHUNK_SIZE = 8192  # at inference; the pairs of 90 boxes fit, and share their union boxes
PAPER_PRESET: dict[str, Any] = sgg.SGB_RECIPE | {
    "released": True,
    "hidden": 512,
    "embedding": 200,
    "appearance": 4096,
    "pair_width": 4096,
    "union_channels": 256,
}


class SgbMotifs(sgg.PredicateHead):
    """Logits = Linear(Linear([subject, object]) ⊙ union).

    Args:
        released: The authors' form: labels are decoded from scratch, and batch norms adapt
            slowly. Otherwise the decoder refines the detector's labels, which suits short runs.
        hidden: The hidden dimension of every LSTM.
        embedding: The dimension of the label embeddings.
        appearance: The dimension of a box's appearance features.
        pair_width: The dimension of the union features and of the pair context.
        union_channels: The channels of a union box's 7x7 map.
        dropout: Of the decoder's state.
        label_nms: In SGDet, the IoU from which two boxes cannot take the same label.
        require_overlap: In SGDet, score only the pairs whose boxes overlap.
        glove: A GloVe text file, or a directory of them, to initialise the embeddings.
    """

    needs = features.NEEDS
    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": {"epochs": 4}, "paper": PAPER_PRESET}
    detectors: ClassVar[dict[str, str]] = {"paper": "sgb-rcnn"}
    inference_settings: ClassVar[tuple[str, ...]] = ("label_nms", "require_overlap")
    variant_settings = ("require_overlap",)

    def __init__(
        self,
        spec: sgg.HeadSpec,
        released: bool = False,
        hidden: sgg.Count = 64,
        embedding: sgg.Count = 64,
        appearance: sgg.Count = 32,
        pair_width: sgg.Count = 128,
        union_channels: sgg.Count = 16,
        dropout: sgg.Fraction = 0.2,
        label_nms: sgg.Fraction = LABEL_NMS_IOU,
        require_overlap: bool = False,
        glove: str | None = None,
    ) -> None:
        super().__init__(spec)
        if union_channels < 2:
            raise sgg.InputError(f"Invalid union_channels={union_channels}: expected 2 or more.")
        self.require_overlap, self.glove = require_overlap, glove
        self.context = MotifsContext(
            spec, released, hidden, embedding, appearance, dropout, label_nms
        )
        momentum = 0.01 if released else features.FAST_MOMENTUM
        self.union = features.UnionFeatures(spec, pair_width, momentum, union_channels)
        self.roles, self.fusion = nn.Linear(hidden, 2 * hidden), nn.Linear(2 * hidden, pair_width)
        self.out = nn.Linear(pair_width, spec.num_predicates + 1)
        nn.init.normal_(self.roles.weight, std=(10 if released else 1) / hidden**0.5)
        nn.init.zeros_(self.roles.bias)
        _initialize_xavier(self.fusion, self.out)

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        return sgg.glove_files(settings["glove"], settings["embedding"])

    def prepare(self, train: sgg.Split, detector: sgg.Detector | None) -> None:
        features.initialize_from_detector(self, detector)
        for module in self.context.modules():
            if isinstance(module, nn.Embedding):
                sgg.start_from_glove(module.weight, self.spec.vocabulary.objects, self.glove)

    def select_pairs(self, entities: sgg.Entities) -> sgg.Pairs:
        pairs = sgg.Pairs.all(entities)
        if self.training or entities.boxes_given or not self.require_overlap:
            return pairs
        boxes = to_exclusive_corners(features.compute_network_boxes(entities))
        return pairs.filter_rows((sgg.iou(*pairs.ends(boxes)) > 0).cpu().numpy())

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        """Return logits [P, predicates + 1], label logits [B, N, labels + 1] and labels [B, N]."""
        objects = self.context(entities)
        roles = self._project_roles(objects, entities.mask)
        logits = [
            self.out(torch.add(*chunk.ends(*roles)) * self.union(chunk))
            for chunk in self._split_pairs(pairs)
        ]
        return sgg.HeadOutput(torch.cat(logits), objects.label_logits, labels=objects.labels)

    def _project_roles(self, objects: ObjectContext, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each box's terms [B, N, pair_width] of `fusion`, as subject and as object."""
        as_subject, as_object = self.roles(self.context.encode_edges(objects, mask)).chunk(2, -1)
        subject_weight, object_weight = self.fusion.weight.chunk(2, 1)
        subject_terms = F.linear(as_subject, subject_weight, self.fusion.bias)
        return subject_terms, F.linear(as_object, object_weight)

    def _split_pairs(self, pairs: sgg.Pairs) -> list[sgg.Pairs]:
        return [pairs] if self.training else pairs.parts(PAIR_CHUNK_SIZE)


class CausalMotifs(SgbMotifs):
    """Logits = context term + visual term + frequency bias, each of which also has its own loss.

    Args, besides those of `SgbMotifs`:
        tde: At inference, the logits are the total direct effect: the context term, minus its
            value for the mean box features and the mean pair geometry of the training split.
    """

    takes_bias = False  # the bias is one of its terms
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 4},
        "paper": PAPER_PRESET | {"trained_bias": False},
    }
    inference_settings = (*SgbMotifs.inference_settings, "tde")

    def __init__(
        self,
        spec: sgg.HeadSpec,
        released: bool = False,
        hidden: sgg.Count = 64,
        embedding: sgg.Count = 64,
        appearance: sgg.Count = 32,
        pair_width: sgg.Count = 128,
        union_channels: sgg.Count = 16,
        dropout: sgg.Fraction = 0.2,
        label_nms: sgg.Fraction = LABEL_NMS_IOU,
        require_overlap: bool = False,
        glove: str | None = None,
        tde: bool = False,
    ) -> None:
        sizes = hidden, embedding, appearance, pair_width, union_channels
        super().__init__(spec, released, *sizes, dropout, label_nms, require_overlap, glove)
        self.tde = tde
        first, second = (
            nn.Linear(features.PAIR_BOXES_DIM, hidden),
            sgg.WideLinear(hidden, pair_width),
        )
        self.geometry = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())
        self.visual_out = nn.Linear(pair_width, spec.num_predicates + 1)
        self.bias = sgg.TrainedBias(spec.num_labels, spec.num_predicates)
        self.mean_edge_input = RunningMean(self.context.edge_input_dim)
        self.mean_pair_boxes = RunningMean(features.PAIR_BOXES_DIM)
        _initialize_xavier(first, second, self.visual_out)

    def prepare(self, train: sgg.Split, detector: sgg.Detector | None) -> None:
        super().prepare(train, detector)
        self.bias.fit_counts(train, self.spec.vocabulary)

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        """As in `SgbMotifs`. In training, the losses of the three terms are added."""
        objects, mask = self.context(entities), entities.mask
        roles, losses = self._project_roles(objects, mask), {}
        if self.tde and not self.training:
            logits = self._compute_effects(objects, roles, pairs)
        elif pairs.targets is None:
            chunks = (self._compute_terms(objects, roles, x) for x in self._split_pairs(pairs))
            logits = torch.cat([terms.sum(0) for terms in chunks])
        else:
            terms = self._compute_terms(objects, roles, pairs)
            for name, term in zip(("context", "visual", "frequency"), terms, strict=True):
                total = F.cross_entropy(term, pairs.targets, reduction="sum")
                losses[name] = sgg.Mean(total, len(pairs))
            logits = terms.sum(0)
            self._update_means(objects, pairs)
        return sgg.HeadOutput(logits, objects.label_logits, {**losses}, objects.labels)

    def _compute_context_term(
        self, roles: tuple[Tensor, Tensor], pairs: sgg.Pairs, pair_boxes: Tensor | None = None
    ) -> Tensor:
        """Return [P, predicates + 1]. `pair_boxes` [1, 32] replaces the geometry of all pairs."""
        pair_boxes = features.compute_pair_boxes(pairs) if pair_boxes is None else pair_boxes
        return self.out(torch.add(*pairs.ends(*roles)).relu_() * self.geometry(pair_boxes)).float()

    def _compute_terms(
        self, objects: ObjectContext, roles: tuple[Tensor, Tensor], pairs: sgg.Pairs
    ) -> Tensor:
        """Return [3, P, predicates + 1] the context, visual and frequency terms."""
        visual = self.visual_out(self.union(pairs)).float()
        frequency = self.bias(objects.labels, pairs, None)
        return torch.stack([self._compute_context_term(roles, pairs), visual, frequency])

    def _compute_effects(
        self, objects: ObjectContext, roles: tuple[Tensor, Tensor], pairs: sgg.Pairs
    ) -> Tensor:
        """Return [P, predicates + 1]. The visual and frequency terms cancel, so neither runs."""
        mean_inputs = self.mean_edge_input.mean.expand_as(objects.edge_inputs)
        mean_objects = objects._replace(edge_inputs=mean_inputs)
        mean_roles = self._project_roles(mean_objects, pairs.entities.mask)
        effects = [
            self._compute_context_term(roles, chunk)
            - self._compute_context_term(mean_roles, chunk, self.mean_pair_boxes.mean[None])
            for chunk in self._split_pairs(pairs)
        ]
        return torch.cat(effects)

    @torch.no_grad()
    def _update_means(self, objects: ObjectContext, pairs: sgg.Pairs) -> None:
        mask, pair_count = pairs.entities.mask, pairs.image.new_full((), len(pairs))
        total = objects.edge_inputs.float().where(mask[..., None], 0).sum((0, 1))
        self.mean_edge_input.add_batch(total, mask.sum())
        self.mean_pair_boxes.add_batch(features.compute_pair_boxes(pairs).sum(0), pair_count)


def _initialize_xavier(*layers: nn.Linear) -> None:
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
