"""SVG reader, for sketches such as TU-Berlin's. Each subpath is one stroke."""

import io
from collections.abc import Iterator
from xml.etree.ElementTree import tostring

import numpy as np
import svgelements

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File
from sgg.data_prep.ink.markup import get_local_name, read_xml
from sgg.data_prep.ink.strokes import Ink

CURVE_SAMPLES = np.linspace(0, 1, 9)[1:]  # parameter values at which a curve is evaluated
NON_RENDERED_TAGS = ("marker", "symbol", "mask", "clipPath", "pattern")


def _is_ink(element: object) -> bool:
    """Return whether `element` is a shape other than a background, a rectangle with no outline."""
    if isinstance(element, svgelements.Rect):
        return element.stroke is not None and element.stroke.value is not None
    return isinstance(element, svgelements.Shape)


def read_drawings(path: File) -> Iterator[Ink]:
    """Yield the single drawing of `path`."""
    tree = read_xml(path, "svg")
    if any(get_local_name(element) == "use" for element in tree.iter()):
        raise InputError(f"{path} has <use> elements, which are never expanded. Unlink them.")
    for element in [node for node in tree.iter() if get_local_name(node) in NON_RENDERED_TAGS]:
        element.clear()
    strokes: list[list[np.ndarray]] = []
    try:
        for shape in svgelements.SVG.parse(io.BytesIO(tostring(tree)), on_error="raise").elements():
            for segment in shape.segments() if _is_ink(shape) else ():
                if isinstance(segment, svgelements.Move):
                    strokes.append([])
                is_linear = isinstance(segment, svgelements.Move | svgelements.Linear)
                points = [[*segment.end]] if is_linear else segment.npoint(CURVE_SAMPLES)
                strokes[-1].append(np.array(points, float))
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, RecursionError):
        raise InputError(f"{path} has an invalid shape or transform. Export it again.") from None
    yield Ink(list(map(np.concatenate, strokes)), str(path))
