"""Scene-Graph-Benchmark's label decoding, and its Motifs context of bidirectional LSTMs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.layers import apply_objectness, compute_log_prior, select_labels
from sgg.baselines.motifs.head import BoxOrder
from sgg.baselines.motifs.highway import compute_reversal
from sgg.baselines.motifs.labels import LabelDecoder, apply_label_nms
from sgg.baselines.sgb import features

LABEL_NMS_IOU = 0.5


def compute_soft_labels(entities: sgg.Entities, num_labels: int) -> Tensor:
    """Return [B, N, labels + 1] the detector's probabilities; in PredCls, the one-hot labels."""
    if entities.detector_logits is None:
        return F.one_hot(entities.labels, num_labels + 1).float()
    return entities.detector_logits.softmax(-1)


def to_exclusive_corners(boxes: Tensor) -> Tensor:
    """Return the inclusive `boxes` [..., 4] as `sgg.iou` expects them."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] + 1], -1)


def decode_labels(entities: sgg.Entities, logits: Tensor, nms_iou: float = LABEL_NMS_IOU) -> Tensor:
    """Return labels [B, N] from `logits` [B, N, labels + 1].

    Training uses the foreground targets, SGCls the argmax, and SGDet label NMS at `nms_iou`.
    """
    if entities.target_labels is not None or entities.boxes_given:
        return select_labels(logits, entities.target_labels)
    probs = logits.detach().float().softmax(-1)[..., :-1]
    boxes = entities.boxes[:, :, None] if entities.class_boxes is None else entities.class_boxes
    boxes = to_exclusive_corners(boxes * features.get_network_sizes(entities).tile(2)[:, None])
    return apply_label_nms(probs, boxes.expand(*probs.shape, 4), entities.mask, nms_iou)


class BidirectionalLSTM(nn.Module):
    """One LSTM for each direction, and a projection of both. Packing would wait for the device."""

    def __init__(self, input_dim: int, hidden: int) -> None:
        super().__init__()
        self.left, self.right = nn.LSTM(input_dim, hidden), nn.LSTM(input_dim, hidden)
        self.projection = nn.Linear(2 * hidden, hidden)

    @sgg.full_precision
    def forward(self, sequence: Tensor, mask: Tensor) -> Tensor:
        """Return [B, N, hidden] from `sequence` [B, N, input_dim] and `mask` [B, N]."""
        sequence, reversal = sequence.float().transpose(0, 1), compute_reversal(mask)
        reversed_states = self.right(sequence.take_along_dim(reversal, 0))[0]
        states = torch.cat([self.left(sequence)[0], reversed_states.take_along_dim(reversal, 0)], 2)
        return self.projection(states).transpose(0, 1)


class ObjectContext(NamedTuple):
    """What the edge context and the predicate layers read of each box."""

    order: BoxOrder
    states: Tensor  # [B, N, hidden]
    edge_inputs: Tensor  # [B, N, edge_input_dim] the label embedding and the appearance
    labels: Tensor  # [B, N]
    label_logits: Tensor | None  # [B, N, labels + 1], except in PredCls


class MotifsContext(nn.Module):
    """The object context, the label decoder and the edge context, over boxes from right to left.

    The arguments are those of `SgbMotifs`.
    """

    def __init__(
        self,
        spec: sgg.HeadSpec,
        released: bool,
        hidden: int,
        embedding: int,
        appearance: int,
        dropout: float,
        label_nms: float,
    ) -> None:
        super().__init__()
        self.released, self.label_nms, self.num_labels = released, label_nms, spec.num_labels
        self.appearance = features.BoxFeatures(spec, appearance)
        self.position = features.PositionFeatures(0.001 if released else features.FAST_MOMENTUM)
        self.soft_label = nn.Embedding(spec.num_labels + 1, embedding)
        self.label = nn.Embedding(spec.num_labels, embedding)
        self.edge_input_dim = embedding + self.appearance.output_dim
        input_dim = self.edge_input_dim + self.position.output_dim
        self.objects = BidirectionalLSTM(input_dim, hidden)
        self.decoder = LabelDecoder(spec.num_labels, hidden, embedding, dropout, input_dim + hidden)
        self.edges = BidirectionalLSTM(self.edge_input_dim + hidden, hidden)
        if not released:  # training starts from the detector's labels
            nn.init.zeros_(self.decoder.out.weight)
            nn.init.zeros_(self.decoder.out.bias)

    def forward(self, entities: sgg.Entities) -> ObjectContext:
        """Encode and label the boxes."""
        appearance = self.appearance(entities)
        soft_labels = compute_soft_labels(entities, self.num_labels) @ self.soft_label.weight
        inputs = torch.cat([appearance, soft_labels, self.position(entities)], -1)
        order = BoxOrder((entities.boxes[..., 0] + entities.boxes[..., 2]).where(entities.mask, -1))
        states = order.run_lstm(self.objects, inputs, entities.mask)
        labels, logits = entities.labels, None
        if not entities.labels_given:
            prior = compute_log_prior(entities.label_probs) * (not self.released)
            logits = order.run_decoder(
                self.decoder, torch.cat([inputs, states], -1), prior, entities
            )
            logits = logits if self.released else apply_objectness(logits, prior)
            labels = decode_labels(entities, logits, self.label_nms)
        edge_inputs = torch.cat([self.label(labels), appearance], -1)
        return ObjectContext(order, states, edge_inputs, labels, logits)

    def encode_edges(self, objects: ObjectContext, mask: Tensor) -> Tensor:
        """Return the edge context [B, N, hidden] of the boxes in `mask` [B, N]."""
        inputs = torch.cat([objects.edge_inputs, objects.states], -1)
        return objects.order.run_lstm(self.edges, inputs, mask)
