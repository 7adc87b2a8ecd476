"""The images that `sgg sketch predict --draw` writes."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageOps

from sgg.data_prep.ink.strokes import Ink, Symbol
from sgg.data_prep.visualization.canvas import (
    COLOURS,
    LONG_SIDE,
    MARGIN,
    OVERSAMPLING,
    ROW_HEIGHT,
    TEXT_COLOUR,
    Canvas,
    truncate_name,
)

PANEL_SIZE = 320 * OVERSAMPLING


def draw_panels(panels: Sequence[tuple[str, Image.Image]], title: str) -> Image.Image:
    """Lay out `panels`, each a caption and an image, in one row below `title`."""
    stride, top = PANEL_SIZE + MARGIN, ROW_HEIGHT + MARGIN
    page = Image.new("RGB", (len(panels) * stride + MARGIN, PANEL_SIZE + 2 * top), "white")
    canvas = Canvas(page)
    canvas.draw_tag(truncate_name(title), (MARGIN, MARGIN / 2), TEXT_COLOUR)
    for index, (caption, panel) in enumerate(panels):
        left = MARGIN + index * stride
        page.paste(ImageOps.pad(panel, (PANEL_SIZE, PANEL_SIZE), color="white"), (left, top))
        canvas.draw_tag(truncate_name(caption), (left, top + PANEL_SIZE + 4), None)
    return page.reduce(OVERSAMPLING)


def draw_attention(
    points: np.ndarray, stroke_ids: np.ndarray, attention: Mapping[str, np.ndarray], title: str
) -> Image.Image:
    """Draw a panel for each graph's `attention` [n, n] between `points` [n, 2].

    The width and the saturation of an edge show its weight.
    """
    points = PANEL_SIZE / 2 + points * 0.46 * PANEL_SIZE / max(np.abs(points).max(), 1e-6)
    panels, edge_colour = [], np.array(ImageColor.getrgb(COLOURS[0]))
    for name, matrix in attention.items():
        draw = Canvas(panel := Image.new("RGB", (PANEL_SIZE, PANEL_SIZE), "white")).draw
        for stroke in np.unique(stroke_ids):
            draw.line(points[stroke_ids == stroke].ravel().tolist(), "#b5b5b5", OVERSAMPLING)
        weights = np.triu(np.maximum(matrix, matrix.T), 1)
        weights /= weights.max() or 1
        for weight, *edge in sorted((weights[a, b], a, b) for a, b in np.argwhere(weights > 0.05)):
            colour = tuple((255 + (edge_colour - 255) * (0.2 + 0.8 * weight)).astype(int).tolist())
            draw.line(points[edge].ravel().tolist(), colour, round(OVERSAMPLING * (1 + 3 * weight)))
        for point in points.tolist():
            draw.circle(point, 2 * OVERSAMPLING, TEXT_COLOUR)
        panels.append((f"Attention, {name}", panel))
    return draw_panels(panels, title)


def draw_symbols(ink: Ink, symbols: Sequence[Symbol]) -> Image.Image:
    """Draw each of `symbols` in a distinct colour, with its label."""
    coloured = [(symbol, COLOURS[index % len(COLOURS)]) for index, symbol in enumerate(symbols)]
    stroke_colours = {stroke: colour for symbol, colour in coloured for stroke in symbol.strokes}
    image = ink.render(colours=[stroke_colours[index] for index in range(len(ink.strokes))])
    scale = LONG_SIDE / max(ink.size)
    canvas = Canvas(image := ImageOps.scale(image, scale))
    for symbol, colour in coloured:
        box = np.array(ink.get_symbol_box(symbol)) * scale
        canvas.draw_box_tag(truncate_name(symbol.label), box, colour)
    return image.reduce(OVERSAMPLING)
