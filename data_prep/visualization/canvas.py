"""Text tags and arrows drawn on an image."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sgg.data_prep.visualization.fonts import find_font

OVERSAMPLING = 2  # for antialiasing
LONG_SIDE, MARGIN, BOX_WIDTH = (OVERSAMPLING * size for size in (880, 14, 3))
FONT_SIZE, ROW_HEIGHT = 14 * OVERSAMPLING, 24 * OVERSAMPLING
TAG_HEIGHT = 1.4 * FONT_SIZE
ARROW_WIDTH, MAX_NAME_LENGTH = 5 * OVERSAMPLING // 2, 32
COLOURS = (  # dark enough for white text
    *("#d62728", "#1f6fc4", "#21873a", "#c85a00", "#8446c9", "#00808a"),
    *("#c2258f", "#7a5230", "#697a00", "#2f3f9e", "#8c1c3c", "#4d5b66"),
)
TEXT_COLOUR = "#1c1c1c"


@cache
def _load_font(file: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, FONT_SIZE)


def truncate_name(name: str) -> str:
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 1]}…"


def measure_text(text: str) -> float:
    """Return the width of the tag for `text`, in pixels."""
    file, printable = find_font(text)
    return _load_font(file).getlength(printable) + FONT_SIZE * 0.7


class Canvas:
    def __init__(self, image: Image.Image) -> None:
        self.draw, self.size = ImageDraw.Draw(image), np.array(image.size)
        self._tag_boxes = np.empty((0, 4))

    def draw_tag(self, text: str, corner: Sequence[float], fill: str | None) -> float:
        """Draw `text` with its top left at `corner`, and return the x of the tag's right edge."""
        (x, y), (file, printable), width = corner, find_font(text), measure_text(text)
        if fill:
            self.draw.rounded_rectangle((x, y, x + width, y + TAG_HEIGHT), 2 * OVERSAMPLING, fill)
        colour = TEXT_COLOUR if fill in (None, "white") else "white"
        origin = x + FONT_SIZE * 0.35, y + TAG_HEIGHT / 2
        self.draw.text(origin, printable, colour, _load_font(file), anchor="lm")
        return x + width

    def allocate_corner(self, text: str, candidates: np.ndarray) -> np.ndarray:
        """Reserve and return the first of the [N, 2] `candidates` that overlaps tags least."""
        size = np.array([measure_text(text), TAG_HEIGHT])
        starts = np.minimum(candidates, self.size - size).clip(0)
        ends, tags = starts + size, self._tag_boxes
        overlap = np.minimum(ends[:, None], tags[:, 2:]) - np.maximum(starts[:, None], tags[:, :2])
        best = overlap.clip(0).prod(2).sum(1).argmin()
        self._tag_boxes = np.vstack([tags, [*starts[best], *ends[best]]])
        return starts[best]

    def draw_box_tag(self, text: str, box: np.ndarray, colour: str) -> None:
        (x1, y1, x2, y2), width, height = box, measure_text(text), TAG_HEIGHT
        rows = (y1 - height, y1, y2, y2 - height, y1 + height, (y1 + y2 - height) / 2)
        candidates = [(x, y) for x in (x1, x2 - width, x1 - width, x2) for y in rows]
        self.draw_tag(text, self.allocate_corner(text, np.array(candidates)).tolist(), colour)

    def draw_arrow(self, start: np.ndarray, end: np.ndarray, colour: str) -> np.ndarray:
        """Draw an arrow, curved to avoid the reverse arrow, and return [25, 2] points along it."""
        normal = (end - start)[::-1] * [1, -1]
        length = max(float(np.hypot(*normal)), 1)
        curvature = max(0.18, 3 * FONT_SIZE / length)
        control = (start + end) / 2 + (normal if length > 1 else 1) * curvature
        t = np.linspace(0, 1, 25)[:, None]
        path = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
        self.draw_arrow_path(path, colour)
        self.draw.circle(start.tolist(), 4 * OVERSAMPLING, colour, "white", OVERSAMPLING)
        return path

    def draw_arrow_path(self, path: np.ndarray, colour: str) -> None:
        """Draw a line through the [N, 2] `path`, with an arrowhead at its last point."""
        end, back = path[-1], path[-2] - path[-1]
        back = back / max(float(np.hypot(*back)), 1e-6) * FONT_SIZE
        head = [end, *(end + back + back[::-1] * [spread, -spread] for spread in (0.42, -0.42))]
        shaft = np.vstack([path[:-1], end + back / 2]).ravel().tolist()
        for fill, width in (("white", 5 * OVERSAMPLING), (colour, ARROW_WIDTH)):
            self.draw.line(shaft, fill, width, joint="curve")
        self.draw.polygon(np.ravel(head).tolist(), colour, "white", OVERSAMPLING)
