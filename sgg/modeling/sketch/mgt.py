"""The Multi-Graph Transformer, of Xu, Joshi and Bresson (2019)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from sgg.config.settings import Count, Fraction
from sgg.config.training import Schedule
from sgg.data_prep.errors import InputError
from sgg.data_prep.ink.strokes import simplify_strokes
from sgg.data_prep.sketch_collection import Sketch
from sgg.modeling.sketch.images import draw_attention
from sgg.modeling.sketch.recogniser import Metrics, Recogniser, Record, Splits
from sgg.modeling.stages import Stage
from sgg.structures.batch import SampleIndex
from sgg.structures.losses import LossDict, Mean
from sgg.utils.device import copy_to_device

GraphName = Literal["1-hop", "2-hop", "global", "full"]
MAX_POINTS, CANVAS_SIZE, TOLERANCE = 100, 255, 2.0
# The embedding table has a row for each position, and then these pen states.
STROKE_CONTINUES, STROKE_ENDS, PADDING = range(MAX_POINTS, MAX_POINTS + 3)
MASKED_LOGIT, BATCH_SIZE = -1e10, 256


class Points(NamedTuple):
    """The key points of one drawing or, with a leading axis, of a padded batch."""

    coordinates: Tensor  # [n, 2], centred and of a scale near 1
    stroke_ids: Tensor  # [n]; -1 for padding


def extract_key_points(sketch: Sketch) -> Points:
    """Simplify `sketch`, with a larger tolerance if necessary, and truncate it to MAX_POINTS."""
    (ink := sketch.require_ink()).require_strokes()
    strokes = ink.rescale(CANVAS_SIZE)
    for tolerance in (TOLERANCE, 2 * TOLERANCE, 4 * TOLERANCE):
        if sum(map(len, corners := simplify_strokes(strokes, tolerance))) <= MAX_POINTS:
            break
    points = np.concatenate(corners)
    points = (points - points.max(0) / 2) / (CANVAS_SIZE / 4)
    stroke_ids = np.repeat(np.arange(len(corners)), list(map(len, corners)))
    return Points(torch.tensor(points[:MAX_POINTS]).float(), torch.tensor(stroke_ids[:MAX_POINTS]))


def build_adjacency(name: GraphName, stroke_ids: Tensor) -> Tensor:
    """Return the attention mask [B, n, n] of the graph `name`, from `stroke_ids` [B, n]."""
    is_valid, indices = stroke_ids >= 0, torch.arange(stroke_ids.shape[1], device=stroke_ids.device)
    distances = (indices[:, None] - indices).abs()
    same_stroke = stroke_ids[:, :, None] == stroke_ids[:, None]
    if name == "global":
        first_to_last = distances == is_valid.sum(1)[:, None, None] - 1
        edges = (distances == 0) | ((distances == 1) & ~same_stroke) | first_to_last
    else:
        edges = distances >= 0 if name == "full" else same_stroke & (distances <= int(name[0]))
    return edges & is_valid[:, :, None] & is_valid[:, None]


class GraphAttention(nn.Module):
    """Multi-head self-attention along the edges of one graph, with a residual connection."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.queries, self.keys, self.values, self.out = (
            nn.Linear(dim, dim, bias=False) for _ in range(4)
        )

    def _project_heads(self, layer: nn.Linear, states: Tensor) -> Tensor:
        return layer(self.dropout(states)).unflatten(2, (self.heads, -1)).transpose(1, 2)

    def compute_weights(self, states: Tensor, edges: Tensor) -> Tensor:
        """Return the attention [B, heads, n, n] of `states` [B, n, dim] along `edges` [B, n, n]."""
        queries, keys = (self._project_heads(layer, states) for layer in (self.queries, self.keys))
        logits = queries @ keys.mT / math.sqrt(keys.shape[-1])
        return (logits.float() + MASKED_LOGIT * ~edges[:, None]).softmax(-1)

    def forward(self, states: Tensor, edges: Tensor) -> Tensor:
        """Update `states` [B, n, dim] along `edges` [B, n, n]."""
        attended = self.compute_weights(states, edges) @ self._project_heads(self.values, states)
        return states + self.out(attended.transpose(1, 2).flatten(2))


class MultiGraphLayer(nn.Module):
    """An attention block for each graph, their fusion, and a feed-forward block."""

    def __init__(self, dim: int, heads: int, graph_count: int, dropout: float) -> None:
        super().__init__()
        self.attentions = nn.ModuleList(
            GraphAttention(dim, heads, dropout) for _ in range(graph_count)
        )
        fusion = [nn.Dropout(dropout), nn.Linear(graph_count * dim, dim), nn.ReLU()]
        self.merge = nn.Sequential(*fusion * (graph_count > 1), nn.BatchNorm1d(dim))
        self.step = nn.Sequential(nn.Dropout(dropout), nn.Linear(dim, dim), nn.ReLU())
        self.norm = nn.BatchNorm1d(dim)

    def forward(self, states: Tensor, graphs: Sequence[Tensor]) -> Tensor:
        """Update `states` [B, n, dim] along `graphs`, each [B, n, n]."""
        outputs = [
            block(states, edges) for block, edges in zip(self.attentions, graphs, strict=True)
        ]
        merged = self.merge(torch.cat(outputs, -1).flatten(0, 1))
        return self.norm(merged + self.step(merged)).view(states.shape)


class MGT(Recogniser):
    """The defaults are the paper's; `quick` scales them down.

    Args:
        width: The dimension of each of a point's three embeddings.
        offsets: Add each point's offsets from the previous and to the next point to its input.
        pad_all: Pad to 100 points, and not to the batch's maximum. Batch norm includes the padding.
        distort: The standard deviation of a random linear transform of training drawings. If it
            is positive, they are also flipped at random.
        smoothing: The label smoothing.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {
            "width": 32,
            "heads": 2,
            "layers": 2,
            "hidden": 256,
            "dropout": 0.0,
            "offsets": True,
            "pad_all": False,
            "distort": 0.1,
            "smoothing": 0.1,
            "epochs": 10,
            "batch_size": 32,
            "lr": 2e-3,
        },
        "paper": {
            "epochs": 100,
            "batch_size": 192,
            "lr": 5e-5,
            "weight_decay": 0.0,
            "decay": "milestones",
            "milestones": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95],
            "drop": 0.7,
            "keep": "best",
        },
    }

    def __init__(
        self,
        classes: Sequence[str],
        graphs: tuple[GraphName, ...] = ("1-hop", "2-hop", "global"),
        width: Count = 256,
        heads: Count = 8,
        layers: Count = 4,
        hidden: Count = 1024,
        dropout: Fraction = 0.25,
        offsets: bool = False,
        pad_all: bool = True,
        distort: Fraction = 0.0,
        smoothing: Fraction = 0.0,
    ) -> None:
        super().__init__(classes)
        if not graphs or 3 * width % heads:
            raise InputError("mgt needs at least one graph, and `heads` must divide 3 * `width`.")
        self.graphs, self.offsets, self.pad_all = graphs, offsets, pad_all
        self.distort, self.smoothing = distort, smoothing
        self.place = nn.Linear(6 if offsets else 2, width, bias=False)
        self.table = nn.Embedding(PADDING + 1, width)
        nn.init.normal_(self.table.weight, std=0.1)
        self.layers = nn.ModuleList(
            MultiGraphLayer(3 * width, heads, len(graphs), dropout) for _ in range(layers)
        )
        self.head = nn.Sequential(
            *(nn.Dropout(dropout), nn.Linear(3 * width, hidden), nn.ReLU()),
            *(nn.Dropout(dropout), nn.Linear(hidden, hidden), nn.ReLU()),
            nn.Linear(hidden, len(classes)),
        )

    def _collate_points(self, drawings: Sequence[Points]) -> Points:
        coordinates = pad_sequence([d.coordinates for d in drawings], batch_first=True)
        stroke_ids = pad_sequence([d.stroke_ids for d in drawings], True, -1)
        min_length = MAX_POINTS if self.pad_all else 2  # batch norm needs two rows
        padding = (0, max(min_length - stroke_ids.shape[1], 0))
        padded = F.pad(coordinates, (0, 0, *padding)), F.pad(stroke_ids, padding, value=-1)
        return Points(*(copy_to_device(part, self.place.weight.device) for part in padded))

    def _encode_points(
        self, points: Points, layer_count: int | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the states [B, n, 3 * width] after `layer_count` layers, and the graphs."""
        inputs, stroke_ids = points
        is_valid = stroke_ids >= 0
        ends_stroke = stroke_ids != F.pad(stroke_ids[:, 1:], (0, 1), value=-1)
        if self.offsets:
            offsets = (4 * F.pad(inputs.diff(dim=1) * is_valid[:, 1:, None], (0, 0, 1, 1))).asinh()
            inputs = torch.cat([inputs, offsets[:, :-1], offsets[:, 1:]], -1)
        pen_states = torch.where(is_valid, STROKE_CONTINUES + ends_stroke, PADDING)
        positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(stroke_ids)
        states = torch.cat([self.place(inputs), self.table(pen_states), self.table(positions)], -1)
        graphs = [build_adjacency(name, stroke_ids) for name in self.graphs]
        for layer in list(self.layers)[:layer_count]:
            states = layer(states, graphs)
        return states, graphs

    def forward(self, points: Points) -> Tensor:
        """Return the logits [B, classes] of a padded batch of `points`."""
        states, _ = self._encode_points(points)
        return self.head((states * (points.stroke_ids >= 0)[..., None]).sum(1))

    def build_stages(self, splits: Splits, schedule: Schedule, seed: int) -> Iterator[Stage]:
        train, val = (list(map(extract_key_points, splits[name])) for name in ("train", "val"))
        labels = torch.tensor(self.get_class_indices(splits["train"]))

        def compute_losses(samples: Sequence[SampleIndex]) -> LossDict:
            indices = [sample.position for sample in samples]
            coordinates, stroke_ids = self._collate_points([train[index] for index in indices])
            if self.distort:
                transforms = torch.eye(2) + self.distort * torch.randn(len(indices), 2, 2)
                transforms[torch.rand(len(indices)) < 0.5, :, 0] *= -1
                coordinates = coordinates @ copy_to_device(transforms, coordinates.device)
            logits = self(Points(coordinates, stroke_ids)).float()
            targets = copy_to_device(labels[indices], logits.device)
            loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.smoothing)
            return {"label": Mean(loss, len(indices))}

        def validate() -> float:
            return self.compute_accuracies(self._predict_probs(val), splits["val"])["accuracy"] or 0

        stage = Stage("mgt", self, compute_losses, schedule, validate=validate if val else None)
        stage.sample_sizes = np.array([len(drawing.stroke_ids) for drawing in train])
        yield stage

    @torch.no_grad()
    def _predict_probs(self, drawings: Sequence[Points]) -> Tensor:
        order = torch.tensor([len(drawing.stroke_ids) for drawing in drawings]).argsort()
        batches = ([drawings[index] for index in indices] for indices in order.split(BATCH_SIZE))
        logits = torch.cat([self(self._collate_points(batch)) for batch in batches])
        return logits.softmax(1).cpu()[order.argsort()]

    def recognise(self, sketches: Sequence[Sketch]) -> list[Record]:
        probs = self._predict_probs(list(map(extract_key_points, sketches)))
        return list(map(self.build_record, probs))

    def compute_metrics(self, sketches: Sequence[Sketch]) -> Metrics:
        probs = self._predict_probs(list(map(extract_key_points, sketches)))
        return self.compute_accuracies(probs, sketches)

    @torch.no_grad()
    def draw_prediction(self, sketch: Sketch, record: Record) -> Image.Image:
        """Draw the last layer's attention along each graph, averaged over its heads."""
        points, last_layer = extract_key_points(sketch), self.layers[-1]
        assert isinstance(last_layer, MultiGraphLayer)
        states, graphs = self._encode_points(self._collate_points([points]), -1)
        count, attention = len(points.stroke_ids), {}
        for name, block, edges in zip(self.graphs, last_layer.attentions, graphs, strict=True):
            assert isinstance(block, GraphAttention)
            weights = block.compute_weights(states, edges)[0, :, :count, :count]
            attention[str(name)] = weights.mean(0).cpu().numpy()
        title = f"{record['label']} ({record['score']:.0%})"
        return draw_attention(points[0].numpy(), points[1].numpy(), attention, title)
