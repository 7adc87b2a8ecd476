"""Font fallback for class names in any script."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.text import Text

DEFAULT_FONT = "DejaVu Sans"  # bundled with matplotlib


@cache
def find_font(text: str) -> tuple[str, str]:
    """Return a font file and the text to draw. Characters without a glyph become code points."""
    default = str(font_manager.findfont(DEFAULT_FONT))
    text = " ".join(text.split())
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda f: (f.style, f.weight != 400, f.fname)
    )
    for file in (default, *(f.fname for f in fonts if "last resort" not in f.name.lower())):
        if all(map(font_manager.get_font(file).get_char_index, map(ord, text))):
            return file, text
    get_glyph = font_manager.get_font(default).get_char_index
    return default, "".join(c if get_glyph(ord(c)) else f"[U+{ord(c):04X}]" for c in text)


def set_literal_text(labels: Iterable[Text], size: float) -> None:
    """Give `labels` a font that covers their text, and disable matplotlib's math parsing."""
    for label in labels:
        file, text = find_font(label.get_text())
        label.set(text=text, parse_math=False)
        label.set_fontproperties(font_manager.FontProperties(fname=file, size=size))


def set_tick_names(axis: Axis, names: Sequence[str], size: float = 8, **style: Any) -> None:
    axis.set_ticks(range(len(names)), [find_font(name[:40])[1] for name in names], **style)
    set_literal_text(axis.get_ticklabels(), size)
