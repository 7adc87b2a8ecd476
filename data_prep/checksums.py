"""Checksums (XXH3, 64 bits) that detect accidental damage to stored files."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64

JSON_KEY = "checksum"


def compute_checksum(*buffers: Any) -> str:
    """Return the checksum of the concatenated contiguous `buffers`, as 16 hexadecimal digits."""
    state = xxh3_64()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()


def compute_array_checksum(name: str, array: np.ndarray) -> str:
    """Return a checksum of `name` and of the dtype, shape and values of `array`."""
    return compute_checksum(f"{name} {array.dtype.str} {array.shape}".encode(), array.ravel())


def _parse_number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**63 else number


def _compute_content_checksum(text: bytes) -> str:
    """Ignore whitespace, key order, string escapes and number notation, such as 1.0 for 1."""
    content = msgspec.json.Decoder(float_hook=_parse_number).decode(text)
    del content[JSON_KEY]
    return compute_checksum(msgspec.json.encode(content, order="sorted"))


def encode_json_with_checksum(fields: Mapping[str, Any], indent: int) -> bytes:
    """Encode `fields` and a final key, `checksum`, whose value is `TEXT-CONTENT`.

    CONTENT covers the parsed values. TEXT covers the bytes, with that value empty, so that a file
    which was not reformatted is verified without parsing it again.
    """
    text = msgspec.json.format(msgspec.json.encode({**fields, JSON_KEY: ""}), indent=indent) + b"\n"
    checksum = f'"{compute_checksum(text)}-{_compute_content_checksum(text)}"'
    return checksum.encode().join(text.rsplit(b'""', 1))


def matches_json_checksum(text: bytes, checksum: str) -> bool:
    """Return whether the JSON `text` matches `checksum`, the value of its `checksum` key."""
    text_checksum, _, content_checksum = checksum.partition("-")
    start, view = text.rfind(checksum.encode()), memoryview(text)
    return (
        compute_checksum(view[:start], view[start + len(checksum) :]) == text_checksum
        or _compute_content_checksum(text) == content_checksum
    )
