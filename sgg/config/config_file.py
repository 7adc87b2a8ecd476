"""Parsing TOML and JSON settings, within limits that are checked before the parser runs."""

import re
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import translate_read_errors

MAX_LENGTH, MAX_DEPTH = 65_536, 16  # characters; nested brackets, or parts of a dotted key
# Closing quotes are optional, so that matching is linear on unterminated strings too.
STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)
DEEP_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*[\w-]+[ \t]*){{{MAX_DEPTH}}}")


def read_toml(path: Path) -> dict[str, Any]:
    with translate_read_errors(path), path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_LENGTH + 1)
    check_text_limits(text, str(path))
    try:
        return msgspec.toml.decode(text)
    except (msgspec.DecodeError, ValueError) as error:  # an integer may have too many digits
        raise InputError(f"{path} is not TOML: {error}.") from None


def check_text_limits(text: str, error_context: str) -> None:
    """Raise `InputError` if TOML or JSON `text` exceeds `MAX_LENGTH` or `MAX_DEPTH`."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"{error_context} exceeds the limit of {MAX_LENGTH:,} characters.")
    syntax = STRING_OR_COMMENT.sub("_", text)
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", syntax))
    if max(depths, default=0) > MAX_DEPTH or DEEP_DOTTED_KEY.search(syntax):
        raise InputError(f"{error_context} exceeds the nesting limit of {MAX_DEPTH} levels.")
