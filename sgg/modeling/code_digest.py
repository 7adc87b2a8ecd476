"""A digest of the code that can change a model's weights.

It ignores comments, docstrings and formatting. It follows imports into the model's package and
into every module outside site-packages, except for the suite and the standard library.
"""

import ast
import dis
import hashlib
import inspect
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, dtype, nn

from sgg.modeling.source_code import find_references

SUITE_PACKAGE = "sgg"
INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
SCALAR_TYPES = (int, float, str, bytes, type(None))
REPR_TYPES = (PurePath, Enum, range, slice, np.generic, np.dtype, dtype, nn.Module)


def format_version(version: int) -> str:
    return f"version {version}"


def hash_file_model(cls: Any, source: bytes) -> str:
    """Hash a model that is given as FILE.py, whose content is `source`."""
    tree = ast.parse(source)
    return _hash_code(cls, [_normalise_source(tree)], _find_imports(tree, None))


def hash_installed_model(cls: Any) -> str:
    """Hash a model of an entry point. A built-in model has its `version` in place of a digest."""
    package = cls.__module__.partition(".")[0]
    if package == SUITE_PACKAGE:
        return format_version(cls.version)
    return _hash_code(cls, [], [cls.__module__], package)


def hash_decorated_model(cls: Any) -> str:
    """Hash a class and what it refers to, but not the rest of its script or notebook."""
    walker = _ObjectWalker(cls.__module__)
    description = walker.describe_value(cls)
    return _hash_code(cls, [description], walker.imports, cls.__module__.partition(".")[0])


def _hash_code(cls: Any, texts: list[str], imports: Iterable[str], package: str = "") -> str:
    sources: dict[str, str] = {}
    pending = list(imports)
    while pending:
        for name, spec in _find_module_specs(pending.pop(), package):
            if name not in sources and spec.has_location:
                sources[name], imported = _read_module(spec)
                pending += imported
    content = repr([cls.version, texts, sorted(sources.items())])
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _find_module_specs(name: str, package: str) -> Iterator[tuple[str, ModuleSpec]]:
    """Yield the tracked modules that `import name` executes, without executing any."""
    root, *children = name.split(".")
    if root in (SUITE_PACKAGE, "__main__") or root in sys.stdlib_module_names:
        return
    spec = None
    with suppress(ImportError, ValueError):  # a module that was created in memory has no spec
        spec = find_spec(root)
    name = root
    while spec and (root == package or not INSTALL_DIRECTORIES & {*Path(spec.origin or "").parts}):
        yield name, spec
        if not (children and spec.submodule_search_locations):
            return
        name = f"{name}.{children[0]}"
        spec = PathFinder.find_spec(children.pop(0), list(spec.submodule_search_locations))
        if spec:
            spec.name = name


def _read_module(spec: ModuleSpec) -> tuple[str, list[str]]:
    """Return a module's normalised source, and the names that it imports."""
    try:
        content = Path(str(spec.origin)).read_bytes()
    except OSError:  # deleted since it was imported, or inside an archive
        return "", []
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # an extension module, or a file that is never imported
        return hashlib.sha256(content).hexdigest(), []
    return _normalise_source(tree), list(_find_imports(tree, spec.parent))


def _normalise_source(tree: ast.Module) -> str:
    def has_effect(statement: ast.stmt) -> bool:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        return not (is_docstring or isinstance(statement, ast.Pass))

    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = filter(has_effect, body)
    return ast.unparse(tree)


def _find_imports(tree: ast.Module, parent: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [alias.name for alias in node.names]
            yield from _resolve_import(node.module or "", names, node.level, parent)


def _resolve_import(module: str, names: Iterable[str], level: int, parent: str | None) -> list[str]:
    """Return the modules that `from module import names` may refer to."""
    try:
        module = resolve_name("." * level + module, parent)
    except ImportError:
        return []
    return [module, *(f"{module}.{name}" for name in names)]


class _ObjectWalker:
    """Describes the objects of one module by their bytecode, and collects the other modules."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.imports: set[str] = set()
        self._attributes: set[str] = set()
        self._visited: dict[int, Any] = {}  # it holds the values, so that no id is reused

    def describe_value(self, value: Any) -> str:
        if isinstance(value, SCALAR_TYPES):
            return repr(value)
        if isinstance(value, tuple):
            return repr([self.describe_value(item) for item in value])
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.describe_value, value)))
        if id(value) in self._visited:
            return getattr(value, "__qualname__", "")
        self._visited[id(value)] = value
        if isinstance(value, list | dict):
            return self.describe_value(tuple(value.items() if isinstance(value, dict) else value))
        if inspect.ismodule(value):
            prefix = f"{value.__name__}."
            used = (name for name in self._attributes if prefix + name in sys.modules)
            self.imports |= {value.__name__, *(prefix + name for name in used)}
            return value.__name__
        if not (inspect.isclass(value) or inspect.isroutine(value)):
            return self.describe_value((type(value), self._get_state(value)))
        if (module := getattr(value, "__module__", None)) != self.module:
            self.imports |= {module} if module else set()
            return getattr(value, "__qualname__", "")
        if not inspect.isfunction(value):
            return self.describe_value(tuple(find_references(value)))
        parent = value.__globals__.get("__package__")
        bytecode = self._describe_bytecode(value.__code__, parent)
        closure = inspect.getclosurevars(value).nonlocals
        return bytecode + self.describe_value((*find_references(value), closure))

    def _get_state(self, instance: Any) -> Any:
        """Return the content of an array or a configuration object, or what a wrapper calls."""
        if isinstance(instance, np.ndarray | Tensor):
            return repr(instance.tolist())
        if isinstance(instance, partial):
            return instance.func, instance.args, instance.keywords
        if is_dataclass(instance):
            return [getattr(instance, field.name, None) for field in fields(instance)]
        if type(instance).__module__ in (self.module, "types", "argparse"):
            return getattr(instance, "__dict__", None)
        if isinstance(instance, REPR_TYPES):
            return repr(instance)
        return getattr(instance, "__wrapped__", getattr(instance, "func", None))

    def _describe_bytecode(self, code: CodeType, parent: str | None) -> str:
        """Omit line numbers, constant indices and NOPs, which formatting changes."""
        self._attributes.update(code.co_names)
        instructions = [
            instruction
            for instruction in dis.get_instructions(code)
            if instruction.opname not in ("NOP", "EXTENDED_ARG")
        ]
        offsets, lines = [instruction.offset for instruction in instructions], []
        for index, instruction in enumerate(instructions):
            argument = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                level, names = (previous.argval for previous in instructions[index - 2 : index])
                self.imports.update(_resolve_import(argument, names or (), level, parent))
            if instruction.opcode in dis.hasjrel:
                argument = bisect_left(offsets, argument)
            elif isinstance(argument, CodeType):
                argument = self._describe_bytecode(argument, parent)
            elif isinstance(argument, frozenset):
                argument = self.describe_value(argument)
            lines.append(f"{instruction.opname} {argument!r}")
        return re.sub(r" at 0x\w+", "", "\n".join(lines))
