"""The predicted graph of a hand-drawn flowchart."""

from pathlib import Path

import numpy as np
from PIL import Image

from sgg.data_prep.images import to_rgb_image
from sgg.data_prep.ink.inkml import ENTERS, LABELS, LEAVES
from sgg.inference.graph import Graph, format_dot
from sgg.inference.postprocessing import find_first_occurrences, rank_triplets

MIN_RELATIVE_SCORE = 0.02
NODE_STYLES = {
    "terminator": {"shape": "box", "style": "rounded"},
    "process": {"shape": "box"},
    "decision": {"shape": "diamond"},
    "data": {"shape": "parallelogram"},
    "connection": {"shape": "circle"},
}


class InkGraph(Graph):
    """Keeps every symbol. An arrow leaves one node and enters one, and a text labels one symbol."""

    def _select_triplets(self, k: int | None) -> tuple[np.ndarray, np.ndarray]:
        triplets, scores = rank_triplets(self.prediction, max_count=None)
        indices = find_first_occurrences(triplets[:, [0, 2]])[:k]
        if k is None:
            indices = indices[scores[indices] >= MIN_RELATIVE_SCORE * scores.max(initial=0)]
        return triplets[indices], scores[indices]

    def to_dot(self, k: int | None = None) -> str:
        """Arrows become edges. Handwriting is not transcribed, so texts are named as in `draw`."""
        from sgg.data_prep.visualization.drawing import format_object_names

        record = self.to_dict(k)
        labels = [node["label"] for node in record["objects"]]
        names, texts = format_object_names(labels), dict[int, list[str]]()
        targets = {(r["subject"], r["predicate"]): r["object"] for r in record["relations"]}
        for (subject, predicate), target in targets.items():
            if predicate == LABELS:
                texts.setdefault(target, []).append(names[subject])
        arrows = [i for i, predicate in targets if predicate == LEAVES and (i, ENTERS) in targets]
        edges = [
            (targets[i, LEAVES], targets[i, ENTERS], {"label": ", ".join(texts.get(i, []))})
            for i in arrows
        ]
        endpoints = {node for edge in edges for node in edge[:2]}
        styles = [NODE_STYLES.get(label, {"shape": "plaintext"}) for label in labels]
        nodes = [
            (i, {"label": ", ".join(texts.get(i, [names[i]]))} | style)
            for i, style in enumerate(styles)
            if i in endpoints or not (i in arrows or (i, LABELS) in targets)
        ]
        return format_dot(nodes, edges)

    def draw(self, k: int | None = None) -> Image.Image:
        """Return the drawing with its symbols' boxes, next to a list of the relations."""
        from sgg.data_prep.visualization.drawing import draw_graph

        graph, image = self._build_subgraph(k)[0], to_rgb_image(self.image)
        return draw_graph(graph.replace(id=Path(graph.id).name), self.vocabulary, image)
