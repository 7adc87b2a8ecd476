"""InkML reader: traces, their grouping into symbols, and flowchart relations."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File
from sgg.data_prep.ink.markup import get_local_name, read_xml
from sgg.data_prep.ink.strokes import Ink, Symbol

LEAVES, ENTERS, LABELS = "leaves", "enters", "labels"
XML_ID = "{http://www.w3.org/XML/1998/namespace}id"


def _get_id(element: Element) -> str | None:
    return element.get(XML_ID, element.get("id"))


def _get_reference(element: Element, attribute: str) -> str:
    return element.get(attribute, "").removeprefix("#")


def _get_annotation(element: Element, annotation_type: str) -> str | None:
    return element.findtext(f"{{*}}annotation[@type='{annotation_type}']", "").strip() or None


def _parse_points(trace: Element, columns: list[int], path: File) -> np.ndarray:
    """Return the [P, 2] points of `trace`. `columns` are the indices of the X and Y channels."""
    rows = [point.split() for point in (trace.text or "").split(",") if point.strip()]
    try:
        return np.array([[row[column] for column in columns] for row in rows], float).reshape(-1, 2)
    except (ValueError, IndexError):
        raise InputError(
            f"{path}, trace {_get_id(trace)}: expected absolute coordinates, as in `10 20, 11 22`. "
            "Difference encoding is not supported."
        ) from None


def read_drawings(path: File) -> Iterator[Ink]:
    """Yield the single drawing of `path`, with its symbols and relations."""
    tree = read_xml(path, "ink")
    channels = [channel.get("name", "").upper() for channel in tree.findall(".//{*}channel")]
    columns = [channels.index(name) for name in "XY"] if {*"XY"} <= {*channels} else [0, 1]
    points = {trace: _parse_points(trace, columns, path) for trace in tree.iterfind(".//{*}trace")}
    visible = [trace for trace in points if len(points[trace]) and trace.get("type") != "penUp"]
    # Keyed by both trace element and trace id; None for an invisible trace.
    stroke_indices: dict[object, int | None] = dict.fromkeys(map(_get_id, points))
    for index, trace in enumerate(visible):
        stroke_indices[trace] = stroke_indices[_get_id(trace)] = index

    symbols, symbol_indices = list[Symbol](), dict[str | None, int]()
    for group in tree.iterfind(".//{*}traceGroup"):
        trace_ids = [_get_reference(view, "traceDataRef") for view in group.findall("{*}traceView")]
        for id in set(trace_ids) - stroke_indices.keys():
            raise InputError(f"{path}: traceGroup {_get_id(group)} has the unknown trace {id!r}.")
        members = map(stroke_indices.get, (*trace_ids, *group.findall("{*}trace")))
        strokes = sorted({index for index in members if index is not None})
        if strokes and (label := _get_annotation(group, "truth")):
            if (link := group.find("{*}annotationXML[@href]")) is not None:
                symbol_indices[_get_reference(link, "href")] = len(symbols)
            symbols.append(Symbol(label, tuple(strokes)))
    links = list(_iter_links(tree))
    relations = [
        (symbol_indices[subject], symbol_indices[object], predicate)
        for subject, object, predicate in links
        if subject in symbol_indices and object in symbol_indices
    ]
    yield Ink(
        [points[trace] for trace in visible],
        str(path),
        writer=_get_annotation(tree, "writer"),
        symbols=symbols,
        relations=relations,
        broken_link_count=len(links) - len(relations),
    )


def _iter_links(tree: Element) -> Iterator[tuple[str | None, str | None, str]]:
    """Yield the subject id, object id and predicate of each link of the flowchart."""
    for element in tree.iterfind(".//{*}flowchart/*"):
        if get_local_name(element) == "arrow":
            yield _get_id(element), _get_reference(element, "source"), LEAVES
            yield _get_id(element), _get_reference(element, "target"), ENTERS
        for text in element.findall("{*}text"):
            yield _get_id(text), _get_id(element), LABELS
