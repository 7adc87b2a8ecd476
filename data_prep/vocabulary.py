"""The names of a dataset's object classes and predicates."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
import numpy as np

from sgg.data_prep.errors import InputError, format_suggestion


class Vocabulary(msgspec.Struct, frozen=True):
    """A label or predicate is an index into these lists. There is no background entry."""

    objects: tuple[str, ...]
    predicates: tuple[str, ...]

    def __post_init__(self) -> None:
        for category in self.__struct_fields__:
            names = tuple(getattr(self, category))
            msgspec.structs.force_setattr(self, category, names)
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise InputError(f"{category} lists {repeated[0]!r} twice; keep one")

    def describe(self) -> str:
        return f"{len(self.objects)} object classes and {len(self.predicates)} predicates"


def _remove_invisible(name: str) -> str:
    """Remove control and zero-width characters, except whitespace."""
    return "".join(c for c in name if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))


def is_blank(name: str) -> bool:
    """Return whether `name` has only whitespace, control and zero-width characters."""
    return not _remove_invisible(name).strip()


def find_spelling_conflicts(contexts: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each name that differs from another only in case or formatting.

    Args:
        contexts: The location of the first occurrence of each name.
    """
    spellings: dict[str, str] = {}
    for name, context in contexts.items():
        words = unicodedata.normalize("NFKC", _remove_invisible(name)).casefold().split()
        if words and (other := spellings.setdefault(" ".join(words).rstrip("."), name)) != name:
            yield (
                f"{contexts[other]} has {other!r}, and {context} has {name!r}. Spell them alike, "
                "or more differently if they are two classes."
            )


def get_names(indices: Iterable[int], names: Sequence[str], noun: str, context: str) -> list[str]:
    """Return `names` at `indices`. Raise `InputError` for an index that is out of range."""
    indices = list(indices)
    if indices and not 0 <= min(indices) <= max(indices) < len(names):
        invalid = min(indices) if min(indices) < 0 else max(indices)
        raise InputError(
            f"{context}: there is no {noun} {invalid}, as its list runs from 0 to "
            f"{len(names) - 1}. Is it the right list?"
        )
    return [names[index] for index in indices]


def format_unknown_name(name: str, category: str, known: Iterable[str], context: str) -> str:
    fix = format_suggestion(name, known) or " Correct it, or add it there."
    return f"{context}: the {category} {name!r} is not in the vocabulary.{fix}"


class NameIndex:
    """Maps names to their indices in one list of a vocabulary."""

    def __init__(self, names: Sequence[str], category: str) -> None:
        self._indices = {name: index for index, name in enumerate(names)}
        self._category = category

    def __call__(self, names: Sequence[str], context: str) -> np.ndarray:
        try:
            return np.array([self._indices[name] for name in names], dtype=np.int64)
        except KeyError as error:
            message = format_unknown_name(error.args[0], self._category, self._indices, context)
            raise InputError(message) from None
