"""A node-link diagram, laid out as trees that grow to the right.

No link crosses another: a link that would close a cycle ends at a copy of its object.
"""

from collections.abc import Sequence
from itertools import count

import networkx as nx
import numpy as np
from PIL import Image

from sgg.data_prep.visualization.canvas import (
    ARROW_WIDTH,
    FONT_SIZE,
    MARGIN,
    TAG_HEIGHT,
    Canvas,
    measure_text,
)

ROW_PITCH, CURVE_WIDTH, PADDING = 3 * FONT_SIZE, 2.5 * FONT_SIZE, 1.6 * FONT_SIZE
LINK_COLOUR = "#6b7480"
Link = tuple[int, int, str]  # subject, object, predicate


def _as_forest(node_count: int, links: Sequence[Link]) -> tuple[list[int], list[Link]]:
    """Break cycles by copying nodes. Return each node's original index, and the new links."""
    originals, components, edges = list(range(node_count)), nx.utils.UnionFind(), []
    for subject, object, predicate in links:
        if components[subject] == components[object]:
            originals.append(object)
            object = len(originals) - 1
        components.union(subject, object)
        edges.append((subject, object, predicate))
    return originals, edges


def _compute_layout(forest: nx.DiGraph) -> dict[int, tuple[int, float]]:
    """Return each node's column and row. Each tree is rooted at its node of highest degree."""
    positions, rows, undirected = dict[int, tuple[int, float]](), count(), forest.to_undirected()
    for component in nx.connected_components(undirected):
        root = max(sorted(component), key=lambda n: (forest.degree(n), forest.out_degree(n)))
        tree = nx.bfs_tree(undirected, root)
        columns = nx.shortest_path_length(tree, root)
        for node in nx.dfs_postorder_nodes(tree, root):
            child_rows = [positions[child][1] for child in tree[node]] or [next(rows)]
            positions[node] = columns[node], (child_rows[0] + child_rows[-1]) / 2
    return positions


def draw_diagram(tags: Sequence[tuple[str, str]], links: Sequence[Link]) -> Image.Image:
    """Return the oversampled diagram of `links`. `tags` has each node's name and colour."""
    if not links:
        size = round(measure_text("No relation")) + 2 * MARGIN, ROW_PITCH
        Canvas(image := Image.new("RGB", size, "white")).draw_tag("No relation", (MARGIN, 0), None)
        return image
    originals, links = _as_forest(len(tags), links)
    tags = [tags[node] for node in originals]
    positions = _compute_layout(nx.DiGraph([link[:2] for link in links]))
    columns, rows = np.array(list(positions.values())).max(0)
    widths, gaps = np.zeros((2, int(columns) + 1))
    for node, (column, _) in positions.items():
        widths[column] = max(widths[column], measure_text(tags[node][0]))
    for s, o, predicate in links:
        column = max(positions[s][0], positions[o][0])
        gaps[column] = max(gaps[column], CURVE_WIDTH + 3 * PADDING + measure_text(predicate))
    starts = MARGIN + np.cumsum(gaps + widths) - widths
    size = round(starts[-1] + widths[-1]) + MARGIN, round((rows + 1) * ROW_PITCH) + 2 * MARGIN
    canvas = Canvas(image := Image.new("RGB", size, "white"))
    anchors = {n: (starts[x], MARGIN + (y + 0.5) * ROW_PITCH) for n, (x, y) in positions.items()}

    t = np.linspace(0, 1, 13)
    for s, o, predicate in links:
        parent, child = sorted((s, o), key=positions.__getitem__)
        (x, y), end = anchors[parent], anchors[child]
        fork_x = end[0] - gaps[positions[child][0]] + PADDING
        curve = np.column_stack([fork_x + CURVE_WIDTH * t, y + (end[1] - y) * t**2 * (3 - 2 * t)])
        canvas.draw.line([x, y, *curve.ravel().tolist()], LINK_COLOUR, ARROW_WIDTH, joint="curve")
        segment = np.array([curve[-1], end])  # the arrowhead is on this segment, which is unshared
        canvas.draw_arrow_path(segment if child == o else segment[::-1], LINK_COLOUR)
        middle = segment[:, 0].mean() + (PADDING if child == s else -PADDING) / 3
        corner = middle - measure_text(predicate) / 2, end[1] - TAG_HEIGHT / 2
        canvas.draw_tag(predicate, corner, "white")
    for node, (x, y) in anchors.items():
        canvas.draw_tag(tags[node][0], (x, y - TAG_HEIGHT / 2), tags[node][1])
    return image
