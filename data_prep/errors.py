"""The exception for invalid user input, and helpers for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid input. The message names the file, the record and the fix."""


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with the closest of the `known` names, or ""."""
    spellings = {option.casefold(): option for option in known}
    matches = get_close_matches(name.casefold(), spellings, n=1)
    return f" Did you mean {spellings[matches[0]]!r}?" if matches else ""


def check_version(source: object, version: int, supported: int) -> None:
    """Raise `InputError` if the format `version` of `source` is later than `supported`."""
    if version > supported:
        raise InputError(
            f"{source} has format version {version}, and this release reads up to {supported}. "
            "Upgrade sgg-suite."
        )
