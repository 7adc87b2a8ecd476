"""The predicted scene graph of one image, with class names."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction, SceneGraph
from sgg.data_prep.images import ImageLike, to_rgb_image
from sgg.data_prep.vocabulary import Vocabulary
from sgg.inference.postprocessing import MAX_TRIPLETS, count_confident, deduplicate_triplets

if TYPE_CHECKING:
    import networkx

DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " "})


class Triplet(NamedTuple):
    """Boxes are x1, y1, x2, y2 in pixels of the image as it is displayed."""

    subject: str
    predicate: str
    object: str
    score: float
    subject_box: tuple[float, ...]
    object_box: tuple[float, ...]

    def __str__(self) -> str:
        return f"{self.subject} {self.predicate} {self.object}"


@dataclass(repr=False, eq=False)
class Graph:
    """Each method uses the top `k` deduplicated triplets, or the confident ones if `k` is None.

    Attributes:
        prediction: The model's full ranking, as the evaluator takes it.
        image: A file is read again for drawing, so that many graphs fit in memory.
        has_detected_boxes: False for provided boxes and for ink, where all boxes stay, in order.
    """

    prediction: Prediction
    vocabulary: Vocabulary
    size: tuple[int, int]
    image: ImageLike
    has_detected_boxes: bool

    def _select_triplets(self, k: int | None) -> tuple[np.ndarray, np.ndarray]:
        triplets, scores = deduplicate_triplets(
            self.prediction, MAX_TRIPLETS if k is None else k, merge_boxes=self.has_detected_boxes
        )
        count = count_confident(scores) if k is None else k
        return triplets[:count], scores[:count]

    def _build_subgraph(self, k: int | None) -> tuple[SceneGraph, list[float], list[float]]:
        """Return the selected triplets as a graph, its object scores and its relation scores."""
        if k is not None and k < 0:
            raise InputError(f"Invalid number of triplets k={k}: expected 0 or more.")
        (triplets, scores), prediction = self._select_triplets(k), self.prediction
        indices = np.arange(len(prediction.boxes))
        if self.has_detected_boxes:
            indices, endpoints = np.unique(triplets[:, :2], return_inverse=True)
            triplets[:, :2] = endpoints.reshape(-1, 2)
        boxes, labels = prediction.boxes[indices], prediction.labels[indices]
        graph = SceneGraph(prediction.id, *self.size, boxes, labels, triplets)
        return graph, prediction.scores[indices].tolist(), scores.tolist()

    def to_dict(self, k: int | None = None) -> dict[str, Any]:
        """Return a record of a predictions file, with the names of its `triplets` added."""
        (graph, object_scores, scores), names = self._build_subgraph(k), self.vocabulary
        labels = [names.objects[label] for label in graph.labels]
        boxes = graph.boxes.astype(float).round(2).tolist()
        relations = [(s, names.predicates[p], o) for s, o, p in graph.relations.tolist()]
        return {
            "id": graph.id,
            "width": graph.width,
            "height": graph.height,
            "triplets": [[labels[s], predicate, labels[o]] for s, predicate, o in relations],
            "objects": [
                {"box": box, "label": label, "score": _round_score(score)}
                for box, label, score in zip(boxes, labels, object_scores, strict=True)
            ],
            "relations": [
                {"subject": s, "predicate": predicate, "object": o, "score": _round_score(score)}
                for (s, predicate, o), score in zip(relations, scores, strict=True)
            ],
        }

    def top(self, k: int | None = None) -> list[Triplet]:
        """Return the triplets by descending score."""
        record = self.to_dict(k)
        boxes = [tuple(node["box"]) for node in record["objects"]]
        return [
            Triplet._make([*names, edge["score"], boxes[edge["subject"]], boxes[edge["object"]]])
            for names, edge in zip(record["triplets"], record["relations"], strict=True)
        ]

    def to_networkx(self, k: int | None = None) -> "networkx.DiGraph":
        """Nodes have a `label`, a `box` and a `score`; edges a `predicate` and a `score`."""
        import networkx

        record, graph = self.to_dict(k), networkx.DiGraph(id=self.prediction.id)
        graph.add_nodes_from(enumerate(record["objects"]))
        for edge in record["relations"]:
            graph.add_edge(edge.pop("subject"), edge.pop("object"), **edge)
        return graph

    def to_dot(self, k: int | None = None) -> str:
        """Return the graph in Graphviz's DOT language."""
        record = self.to_dict(k)
        nodes = [(i, {"label": node["label"]}) for i, node in enumerate(record["objects"])]
        edges = [
            (edge["subject"], edge["object"], {"label": edge["predicate"]})
            for edge in record["relations"]
        ]
        return format_dot(nodes, edges)

    def draw(self, k: int | None = None) -> Image.Image:
        """Return the image with its boxes, next to a diagram of the graph."""
        from sgg.data_prep.visualization.drawing import draw_with_diagram

        graph = self._build_subgraph(k)[0]
        return draw_with_diagram(graph, self.vocabulary, to_rgb_image(self.image))

    def _repr_png_(self) -> bytes:
        self.draw().save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue()

    def __repr__(self) -> str:
        return f"Graph({self.prediction.id!r}: {'; '.join(map(str, self.top())) or 'no relation'})"


def _round_score(score: float) -> float:
    return float(f"{score:.5g}")


def _format_attributes(attributes: dict[str, str]) -> str:
    return ", ".join(f'{key}="{value.translate(DOT_ESCAPES)}"' for key, value in attributes.items())


def format_dot(
    nodes: list[tuple[int, dict[str, str]]], edges: list[tuple[int, int, dict[str, str]]]
) -> str:
    """Return a DOT digraph of `nodes` (index, attributes) and `edges` (from, to, attributes)."""
    lines = [f"  {node} [{_format_attributes(attributes)}];" for node, attributes in nodes]
    lines += [f"  {s} -> {o} [{_format_attributes(attributes)}];" for s, o, attributes in edges]
    return "\n".join(["digraph {", *lines, "}", ""])
