"""Introspection of a model's code: its references, its legacy digest and error locations."""

import hashlib
import inspect
import marshal
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

from sgg.data_prep.errors import InputError

PACKAGE_MODULES = ("head", "model")  # a class in such a file also depends on the sibling files
LITERAL_TYPES = (int, float, str, tuple, list, dict)
IGNORED_ATTRIBUTES = ("__doc__", "__annotations__", "__firstlineno__")


def compute_legacy_digest(cls: type, *, from_files: bool) -> str:
    """Return the digest that release 0.3.0 stored for this class, to recognise its runs."""
    if from_files:
        file = Path(inspect.getfile(cls))
        files = {*file.parent.glob("*.py")} if file.stem in PACKAGE_MODULES else {file}
        if _get_package(cls) != "sgg":
            files |= {Path(inspect.getfile(value)) for value in _walk_references(cls, set())}
        content = [path.read_bytes() for path in sorted(files)]
    else:
        content = list(map(_serialize_definition, _walk_references(cls, set())))
    return hashlib.sha256(b"".join(content)).hexdigest()[:16]


def _get_package(value: Any) -> str:
    name = value.__name__ if inspect.ismodule(value) else value.__module__
    return str(name).partition(".")[0]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:  # comprehensions and nested functions
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def find_references(definition: Any) -> list[Any]:
    """Return a class's bases and members, or a function's defaults and the globals it names."""
    values = []
    if inspect.isclass(definition):
        members = [v for k, v in vars(definition).items() if not k.startswith(IGNORED_ATTRIBUTES)]
        values = [*definition.__bases__, *members]
    elif inspect.isfunction(definition):
        global_values = map(definition.__globals__.get, _iterate_names(definition.__code__))
        values = [*global_values, *(definition.__defaults__ or ()), definition.__kwdefaults__]
    getters = (value.fget if isinstance(value, property) else value for value in values)
    wrappers = (staticmethod, classmethod, FunctionType)
    return [inspect.unwrap(value) if isinstance(value, wrappers) else value for value in getters]  # type: ignore[arg-type]


def _walk_references(definition: Any, visited: set[Any]) -> Iterator[Any]:
    visited.add(definition)
    yield definition
    for value in find_references(definition):
        is_code = inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value)
        if is_code and value not in visited and _get_package(value) == _get_package(definition):
            yield from _walk_references(value, visited)


def _serialize_definition(definition: Any) -> bytes:
    literals = [value for value in find_references(definition) if isinstance(value, LITERAL_TYPES)]
    bytecode = marshal.dumps(getattr(definition, "__code__", None), 2)
    return re.sub(r" at 0x\w+", "", repr(literals)).encode() + bytecode


def format_model_error(error: Exception) -> str:
    """Return one line for `error`, with its innermost location outside the suite and torch."""
    if isinstance(error, InputError):
        return str(error)
    libraries = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not f.filename.startswith(libraries)), None)
    location = f" at {frame.filename}, line {frame.lineno}" if frame else ""
    return f"{type(error).__name__}{location}: {next(iter(str(error).splitlines()), '')}"
