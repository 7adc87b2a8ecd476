"""XML parsing without network access or entity expansion."""

from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import translate_read_errors
from sgg.data_prep.ink.strokes import MAX_BYTES
from sgg.data_prep.streams import File, open_bytes


def read_xml(path: File, root_tag: str) -> Element:
    """Return the root element, which must be `root_tag`. Ignore a DOCTYPE; reject entities."""
    with translate_read_errors(path), open_bytes(path) as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} exceeds {MAX_BYTES // 1024**2} MB. Split the drawing.")
    try:
        tree = ElementTree.fromstring(content.lstrip())
    except DefusedXmlException:
        raise InputError(f"{path} declares XML entities. Replace them by their values.") from None
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not well-formed XML: {error}. It may be truncated.") from None
    if (tag := get_local_name(tree)) != root_tag:
        raise InputError(f"{path}: expected the root element <{root_tag}>, got <{tag}>.")
    return tree


def get_local_name(element: Element) -> str:
    """Return the tag of `element` without its namespace."""
    return element.tag.rpartition("}")[2]
