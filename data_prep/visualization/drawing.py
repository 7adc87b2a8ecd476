"""A graph drawn on its image, with the relations beside it as a list or as a diagram."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image

from sgg.data_prep.graph import SceneGraph
from sgg.data_prep.images import read_image
from sgg.data_prep.visualization.canvas import (
    BOX_WIDTH,
    COLOURS,
    LONG_SIDE,
    MARGIN,
    OVERSAMPLING,
    ROW_HEIGHT,
    TAG_HEIGHT,
    Canvas,
    measure_text,
    truncate_name,
)
from sgg.data_prep.visualization.diagram import draw_diagram
from sgg.data_prep.vocabulary import Vocabulary

MAX_ARROWS, MAX_LISTED = 12, 30
Triplet = tuple[int, int, int]


def _make_tags(graph: SceneGraph, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Return each object's display name and colour."""
    names = format_object_names([vocabulary.objects[label] for label in graph.labels])
    return [(name, COLOURS[box % len(COLOURS)]) for box, name in enumerate(names)]


def _draw_overlay(
    graph: SceneGraph, vocabulary: Vocabulary, image: Image.Image | None, arrows: Sequence[Triplet]
) -> Image.Image:
    scale = LONG_SIDE / max(graph.width, graph.height)
    size = max(round(graph.width * scale), ROW_HEIGHT), max(round(graph.height * scale), ROW_HEIGHT)
    overlay = image.resize(size) if image else Image.new("RGB", size, "#e9e9e9")
    canvas, boxes = Canvas(overlay), (graph.boxes * scale).clip(0, np.tile(size, 2) - 1)
    tags = _make_tags(graph, vocabulary)

    largest_first = np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(1)).tolist()
    for box in largest_first:
        corners = np.sort(boxes[box].reshape(2, 2), 0).ravel()
        outline = corners + np.array([-1, -1, 1, 1]) * OVERSAMPLING
        canvas.draw.rectangle(outline.tolist(), None, "white", BOX_WIDTH + 2 * OVERSAMPLING)
        canvas.draw.rectangle(corners.tolist(), None, tags[box][1], BOX_WIDTH)
    pair_predicates: dict[tuple[int, int], list[str]] = {}
    for subject, object, predicate in arrows:
        pair_predicates.setdefault((subject, object), []).append(vocabulary.predicates[predicate])
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    paths = [canvas.draw_arrow(centres[s], centres[o], tags[s][1]) for s, o in pair_predicates]
    for box in reversed(largest_first):  # small boxes have the fewest free tag positions
        canvas.draw_box_tag(tags[box][0], boxes[box], tags[box][1])
    for path, predicates in zip(paths, pair_predicates.values(), strict=True):
        text = truncate_name(", ".join(predicates))
        candidates = path[[12, 9, 15, 6, 18]] - [measure_text(text) / 2, TAG_HEIGHT / 2]
        canvas.draw_tag(text, canvas.allocate_corner(text, candidates).tolist(), "white")
    return overlay


def draw_with_diagram(graph: SceneGraph, vocabulary: Vocabulary, image: Image.Image) -> Image.Image:
    """Draw the boxes on `image`, beside a node-link diagram in the same colours."""
    names = vocabulary.predicates
    links = [(s, o, truncate_name(names[p])) for s, o, p in graph.relations.tolist()]
    overlay = _draw_overlay(graph, vocabulary, image, ())
    diagram = draw_diagram(_make_tags(graph, vocabulary), links)
    height = max(overlay.height, diagram.height)
    output = Image.new("RGB", (overlay.width + diagram.width, height), "white")
    output.paste(overlay, (0, (height - overlay.height) // 2))
    output.paste(diagram, (overlay.width, (height - diagram.height) // 2))
    return output.reduce(OVERSAMPLING)


def draw_graph(
    graph: SceneGraph, vocabulary: Vocabulary, image: Image.Image | None = None
) -> Image.Image:
    """Draw `graph` on `image`, its image file, or grey, and list up to `MAX_LISTED` relations."""
    if image is None and graph.image:
        image = read_image(graph.image, (graph.width, graph.height), graph.view)
    counts = Counter[Triplet](map(tuple, graph.relations.tolist()))
    listed, tags = _select_diverse(list(counts), MAX_LISTED), _make_tags(graph, vocabulary)
    overlay = _draw_overlay(graph, vocabulary, image, listed if len(listed) <= MAX_ARROWS else ())
    rows: list[list[tuple[str, str | None]]] = [[(f"Image {truncate_name(graph.id)}", None)]]
    if graph.image and graph.image.stem != graph.id:
        rows.append([(truncate_name(graph.image.name), None)])
    for s, o, p in listed:
        suffix = f" (x{counts[s, o, p]})" if counts[s, o, p] > 1 else ""
        predicate_text = truncate_name(vocabulary.predicates[p]) + suffix
        rows.append([tags[s], (predicate_text, None), tags[o]])
    if len(counts) > len(listed) or not counts:
        footer = f"and {len(counts) - len(listed):,} more" if counts else "No relation"
        rows.append([(footer, None)])
    return _append_legend(overlay, rows).reduce(OVERSAMPLING)


def _append_legend(overlay: Image.Image, rows: list[list[tuple[str, str | None]]]) -> Image.Image:
    width = round(max(sum(measure_text(text) for text, _ in row) for row in rows)) + 2 * MARGIN
    height = max(overlay.height, len(rows) * ROW_HEIGHT + 2 * MARGIN)
    output = Image.new("RGB", (overlay.width + width, height), "white")
    output.paste(overlay)
    canvas = Canvas(output)
    for index, row in enumerate(rows):
        x: float = overlay.width + MARGIN
        for text, fill in row:
            x = canvas.draw_tag(text, (x, MARGIN + index * ROW_HEIGHT), fill)
    return output


def format_object_names(labels: list[str]) -> list[str]:
    """Return display names, with a numeric suffix on each label that repeats."""
    totals, seen, names = Counter(labels), Counter[str](), []
    for label in labels:
        seen[label] += 1
        names.append(truncate_name(label) + (f" {seen[label]}" if totals[label] > 1 else ""))
    return names


def _select_diverse(triplets: list[Triplet], max_count: int) -> list[Triplet]:
    """Select up to `max_count` triplets, round-robin over predicates and subjects, in order."""
    used, priorities = Counter[tuple[str, int]](), []
    for subject, _, predicate in triplets:
        keys = ("predicate", predicate), ("subject", subject << 20 | predicate)
        priorities.append((used[keys[1]], used[keys[0]]))
        used.update(keys)
    order = sorted(range(len(priorities)), key=priorities.__getitem__)
    return [triplets[index] for index in sorted(order[:max_count])]
