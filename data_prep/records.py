"""The JSON Lines record of one image, shared by datasets and predictions."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache

import msgspec
from msgspec import Struct

from sgg.data_prep.errors import InputError, format_suggestion
from sgg.data_prep.files import File, decode_record, read_lines


class ObjectRecord(Struct, omit_defaults=True, gc=False):
    box: tuple[float, float, float, float]
    label: str
    score: float | None = None


class RelationRecord(Struct, omit_defaults=True, gc=False):
    subject: int
    predicate: str
    object: int
    score: float | None = None
    predicate_scores: dict[str, float] | None = None


class ImageRecord(Struct, omit_defaults=True, kw_only=True, gc=False):
    id: str | int
    image: str | None = None
    width: int | float | None = None
    height: int | float | None = None
    raw_pixels: bool = False
    objects: list[ObjectRecord]
    relations: list[RelationRecord] | None = None


class _ExactObject(ObjectRecord, forbid_unknown_fields=True, gc=False):
    pass


class _ExactRelation(RelationRecord, forbid_unknown_fields=True, gc=False):
    pass


class _ExactImage(ImageRecord, forbid_unknown_fields=True, kw_only=True, gc=False):
    objects: list[_ExactObject]  # type: ignore[assignment]
    relations: list[_ExactRelation] | None = None  # type: ignore[assignment]


class _ItemKeys(Struct):
    objects: list[dict[str, msgspec.Raw]]
    relations: list[dict[str, msgspec.Raw]] | None = None


_SCORE_KEY = re.compile(r"(?i)scor|conf(?!ig)|prob|logit|certain|likel")
_METADATA_KEY = re.compile(r"(?:^|[^a-z])(?:id|idx|index|area|(?:is)?crowd)$")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_NUMBER = re.compile(rb'"?-?[\d.]+(?:[eE][-+]?\d+)?%?"?')
_NUMERIC_KEY = re.compile(rb'"([^"]*)"\s*:\s*"?-?\d')
_RELATIONS_KEY = re.compile(r"relat|triple|^(pred_)?(rels?|edges|links|pairs|predicates)$")
_RELATION_ROWS = re.compile(rb"\[\s*[\[{]")
_EXACT_RECORD = msgspec.json.Decoder(_ExactImage, strict=False)
_RECORD = msgspec.json.Decoder(ImageRecord, strict=False)
_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_FIELDS = frozenset(ImageRecord.__struct_fields__)


def read_records(
    path: File, on_error: Callable[[InputError], None] | None = None, *, scored: bool = False
) -> Iterator[tuple[str, ImageRecord, dict[str, object]]]:
    """Yield each image's error context, its record, and its extra keys with scalar values.

    If `scored`, the records are predictions, and a score under an unknown key is an error.
    """
    for index, (context, line) in enumerate(read_lines(path)):
        if not index and (line.lstrip().startswith("[") or line.strip() == "{"):
            raise InputError(
                f"{path} is one JSON document, not JSON Lines. Write one image per line."
            )
        try:
            yield context, *_parse_record(context, line, scored)
        except InputError as error:
            if on_error is None:
                raise
            on_error(error)


def _parse_record(context: str, line: str, scored: bool) -> tuple[ImageRecord, dict[str, object]]:
    with suppress(msgspec.DecodeError, RecursionError):  # the fast path: no unknown key
        return _EXACT_RECORD.decode(line), {}
    try:
        record, keys = _RECORD.decode(line), _KEYS.decode(line)
    except msgspec.ValidationError as error:
        raise InputError(f"{context}: {error}. See docs/data.md for the layout.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{context}: {error}. Each line must be one complete JSON object in UTF-8."
        ) from None
    tags: dict[str, object] = {}
    for key in () if keys.keys() <= _FIELDS else [key for key in keys if key not in _FIELDS]:
        # "relationships" must not be parsed as an image with no relations.
        folded, absent = key.strip().casefold(), _FIELDS - keys.keys()
        field = "relations" if folded.startswith(("relat", "rels")) or folded == "rel" else folded
        if _RELATION_ROWS.match(keys[key]) and (
            _RELATIONS_KEY.search(folded) or b'"predicate"' in bytes(keys[key])
        ):
            field = "relations"
        if field in absent:
            raise InputError(f"{context}: unknown key {key!r}.{format_suggestion(field, absent)}")
        if isinstance(value := decode_record(keys[key], object, context), str | int | float):
            tags[key] = value
    if scored:
        _check_score_keys(context, line, record, keys)
    return record, tags


def _check_score_keys(
    context: str, line: str, record: ImageRecord, keys: dict[str, msgspec.Raw]
) -> None:
    """Raise `InputError` if an unknown key seems to contain scores that the record lacks."""
    relations = record.relations or []
    if any(item.score is None for item in record.objects):
        for key, value in keys.items():
            if _SCORE_KEY.search(key) and bytes(value).startswith(b"["):
                raise InputError(f'{context}: unknown key {key!r}. Put a "score" on each object.')
        for index, item in enumerate(decode_record(line.encode(), _ItemKeys, context).objects):
            for key in sorted(item.keys() - ObjectRecord.__struct_fields__):
                if _is_score_key(key) or _is_score_value(key, bytes(item[key])):
                    raise InputError(
                        f'{context}: object {index} has the unknown key {key!r} and no "score". '
                        'Rename the key to "score" if it is the confidence, or add "score": 1.'
                    )
    if any(item.predicate_scores is None for item in relations):
        items = decode_record(line.encode(), _ItemKeys, context).relations or []
        for key in sorted(set().union(*items).difference(RelationRecord.__struct_fields__)):
            is_table = any(bytes(item.get(key, b"")).startswith(b"{") for item in items)
            if _is_score_key(key) and (is_table or any(item.score is None for item in relations)):
                raise InputError(
                    f"{context}: a relation has the unknown key {key!r}. Rename it to "
                    f'"{"predicate_scores" if is_table else "score"}".'
                )


def _is_score_value(key: str, value: bytes) -> bool:
    """Return whether `value` nests a score, or is a number under no metadata key, such as an id."""
    if _NUMBER.fullmatch(value):
        return not _METADATA_KEY.search(to_snake_case(key))
    return any(_is_score_key(nested_key.decode()) for nested_key in _NUMERIC_KEY.findall(value))


@lru_cache(maxsize=256)
def to_snake_case(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name).lower()


@lru_cache(maxsize=256)
def _is_score_key(key: str) -> bool:
    return bool(_SCORE_KEY.search(key) or get_close_matches(key.lower(), ["score"], cutoff=0.8))
