"""The stroke representation of a drawing, and its rendering."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from sgg.data_prep.errors import InputError

MAX_STROKES, MAX_POINTS, MAX_BYTES = 10_000, 1_000_000, 32 * 1024**2
RENDER_SIZE, MARGIN, PEN_WIDTH = 1000, 20, 4  # in pixels of the rendered image


class Symbol(NamedTuple):
    """A labelled group of stroke indices."""

    label: str
    strokes: tuple[int, ...]


@dataclass(eq=False)
class Ink:
    """One drawing. Each stroke is [P, 2] of x and y, in drawing order; y increases downwards."""

    strokes: list[np.ndarray]
    error_context: str = "The drawing"
    key: str = ""  # identifies the drawing within its file
    label: str | None = None
    writer: str | None = None
    symbols: list[Symbol] = field(default_factory=list)
    relations: list[tuple[int, int, str]] = field(default_factory=list)  # symbol indices
    broken_link_count: int = 0  # relations in the file that reference a symbol with no stroke

    def __post_init__(self) -> None:
        context, stroke_count = self.error_context, len(self.strokes)
        if stroke_count > MAX_STROKES or sum(map(len, self.strokes)) > MAX_POINTS:
            raise InputError(
                f"{context} has over {MAX_STROKES:,} strokes or {MAX_POINTS:,} points. Split it."
            )
        for index, stroke in enumerate(self.strokes):
            if stroke.ndim != 2 or stroke.shape[1] != 2 or not len(stroke):
                raise InputError(f"{context}: stroke {index} needs points of x and y. Remove it.")
        if self.strokes and not (np.abs(np.concatenate(self.strokes)) < 1e12).all():
            raise InputError(f"{context} has a point that is not finite. Remove it.")
        for label, indices in self.symbols:
            if not indices or not 0 <= min(indices) <= max(indices) < stroke_count:
                raise InputError(
                    f"{context}: the symbol {label!r} has the stroke indices {list(indices)}, but "
                    f"there are {stroke_count} strokes. Indices start at 0."
                )

    def require_strokes(self) -> None:
        if not self.strokes:
            raise InputError(f"{self.error_context} is empty. A drawing needs at least one stroke.")

    def rescale(self, size: float) -> list[np.ndarray]:
        """Return the strokes translated to the origin, with the longer side scaled to `size`."""
        if not self.strokes:
            return []
        points = np.concatenate(self.strokes).astype(np.float64)
        points -= points.min(0)
        points *= size / (points.max() or 1)
        return np.split(points, np.cumsum([len(stroke) for stroke in self.strokes])[:-1])

    @cached_property
    def pixel_strokes(self) -> list[np.ndarray]:
        """The strokes in pixels of the rendered image."""
        return [stroke + MARGIN for stroke in self.rescale(RENDER_SIZE)]

    @cached_property
    def stroke_boxes(self) -> np.ndarray:
        """[S, 4] boxes in pixels of the rendered image, padded by `PEN_WIDTH`."""
        boxes = [(*xy.min(0) - PEN_WIDTH, *xy.max(0) + PEN_WIDTH) for xy in self.pixel_strokes]
        return np.array(boxes).reshape(-1, 4)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the rendered image."""
        extent = self.stroke_boxes[:, 2:].max(0, initial=MARGIN)
        width, height = np.ceil(extent + MARGIN - PEN_WIDTH)
        return int(width), int(height)

    def get_symbol_box(self, symbol: Symbol) -> list[float]:
        """Return the x1, y1, x2, y2 that enclose the strokes of `symbol` in the rendered image."""
        boxes = self.stroke_boxes[list(symbol.strokes)]
        return [*boxes[:, :2].min(0).tolist(), *boxes[:, 2:].max(0).tolist()]

    def render(self, pen_width: int = PEN_WIDTH, colours: list[str] | None = None) -> Image.Image:
        """Draw the strokes on white, in black or with one of `colours` per stroke."""
        canvas = ImageDraw.Draw(image := Image.new("RGB", self.size, "white"))
        colours = colours or ["black"] * len(self.strokes)
        for stroke, colour in zip(self.pixel_strokes, colours, strict=True):
            canvas.line(stroke.ravel().tolist(), colour, pen_width)
            for point in stroke[:: max(1, len(stroke) // 200)].tolist():  # round joins and caps
                canvas.circle(point, (pen_width - 1) / 2, colour)
        return image


def simplify_strokes(strokes: list[np.ndarray], tolerance: float) -> list[np.ndarray]:
    """Simplify each [P, 2] stroke by Ramer-Douglas-Peucker. A dot remains a single point."""
    import shapely

    polylines = [np.repeat(stroke, 2, 0) if len(stroke) == 1 else stroke for stroke in strokes]
    stroke_ids = np.repeat(np.arange(len(strokes)), [len(polyline) for polyline in polylines])
    lines = shapely.linestrings(np.concatenate(polylines), indices=stroke_ids)
    points, stroke_ids = shapely.get_coordinates(
        shapely.simplify(lines, tolerance, preserve_topology=False), return_index=True
    )
    is_distinct = np.append(True, np.diff(points, axis=0).any(1) | (np.diff(stroke_ids) > 0))
    return np.split(points[is_distinct], np.flatnonzero(np.diff(stroke_ids[is_distinct])) + 1)
