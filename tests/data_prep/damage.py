"""Fault injection and reformatting for small valid sources.

A source maps each file name to a tree of lists and dicts, encoded according to the extension.
SGG_FUZZ multiplies the number of examples.
"""

import gzip
import io
import json
import os
import re
import zipfile
from contextlib import contextmanager
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import h5py
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

import sgg

DELETE, DUPLICATE, NAN = "<delete>", "<duplicate>", float("nan")
FAULT_VALUES = [
    *(DELETE, DUPLICATE, None, True, [], {}, [[]], [1], [[1, 2]], ["a"], {"a": 1}),
    *(0, 1, -1, 2, 7, 0.5, 2**31, 2**40, 2**63 - 1, 2**64, 10**400, 3e38, 1e39, 1e308, -1e308, NAN),
    *(float("inf"), "", " ", "x", "1", "nan", "-inf", "a\0b", "\ud800", "é/..", "9" * 5000),
    "x" * 300 + ".jpg",
]
JSON_COLUMNS = {"vocabulary", "notes", "steps", "origin", "ids", "photos", "tags"}


def configure_fuzzing(examples):
    multiplier = int(os.environ.get("SGG_FUZZ", 1))
    return settings(
        max_examples=examples * multiplier, derandomize=True, database=None, deadline=None
    )


class SetValue(NamedTuple):
    path: tuple  # the file name, followed by keys and indices
    value: Any


class Truncate(NamedTuple):
    file: str
    length: int


class FlipBits(NamedTuple):
    file: str
    byte: int
    bits: int


def iter_paths(tree, path=()):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield (*path, key)
        yield from iter_paths(tree[key], (*path, key))


def generate_faults(source):
    """Return a strategy for one or two structural faults, or one byte-level fault."""
    files, byte = st.sampled_from(list(source)), st.integers(0, 2**16)
    set_value = st.builds(
        SetValue, st.sampled_from(list(iter_paths(source))), st.sampled_from(FAULT_VALUES)
    )
    truncate, flip = (
        st.builds(Truncate, files, byte),
        st.builds(FlipBits, files, byte, st.integers(1, 255)),
    )
    return st.tuples(set_value) | st.tuples(set_value, set_value) | st.tuples(truncate | flip)


def _set_value(tree, path, value):
    if path not in iter_paths(tree):  # removed by an earlier fault
        return
    parent, key = reduce(getitem, path[:-1], tree), path[-1]
    if value is DELETE:
        del parent[key]
    elif value is not DUPLICATE:
        parent[key] = deepcopy(value)
    elif isinstance(parent, list):
        parent.insert(key, deepcopy(parent[key]))


def _as_list(tree):
    return tree if isinstance(tree, list) else [tree]


def as_numbers(tree):
    """Return `tree` as an array, or None if it is ragged or not numeric."""
    try:
        array = np.array(tree)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def read_hdf5_tree(group):
    """Return `group` as a tree, in which attribute names are prefixed with `@`."""
    tree = {f"@{name}": np.array(value).item() for name, value in group.attrs.items()}
    tree = {
        name: value.decode() if isinstance(value, bytes) else value for name, value in tree.items()
    }
    for name, item in group.items():
        if isinstance(item, h5py.Group):
            tree[name] = read_hdf5_tree(item)
        else:
            tree[name] = json.loads(bytes(item[()])) if name in JSON_COLUMNS else item[()].tolist()
    return tree


def read_version_1_tree(path):
    """Return the tree of a file without its checksums, so that faults reach the other checks."""
    with h5py.File(path) as file:
        tree = read_hdf5_tree(file)
    del tree["@checksum"], tree["checksums"]
    return tree | {"@version": 1}


def _fill_group(group, tree):
    for name, value in tree.items() if isinstance(tree, dict) else ():
        numbers, text = as_numbers(value), json.dumps(value)
        if name in JSON_COLUMNS:
            group[name] = np.frombuffer(text.encode(), np.uint8)
        elif name.startswith("@"):
            group.attrs[name[1:]] = text.strip('"') if numbers is None else numbers
        elif isinstance(value, dict):
            _fill_group(group.create_group(name), value)
        elif numbers is None:
            group[name] = text
        else:
            with np.errstate(over="ignore"):
                group[name] = numbers.astype(np.float32) if name == "boxes" else numbers


def encode_file(name, tree):
    stem, _, extension = name.rpartition(".")
    buffer = io.BytesIO()
    if extension == "gz":
        return gzip.compress(encode_file(stem, tree), mtime=0)
    if extension == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for member, content in tree.items() if isinstance(tree, dict) else ():
                archive.writestr(
                    zipfile.ZipInfo(member), encode_file(member, content), zipfile.ZIP_DEFLATED
                )
    elif extension == "h5":
        with h5py.File(buffer, "w") as file:
            _fill_group(file, tree)
    elif extension == "json":
        return json.dumps(tree, indent=0).encode()
    elif extension == "jsonl":
        return "".join(json.dumps(line) + "\n" for line in _as_list(tree)).encode()
    else:
        separator = "," if extension == "csv" else " "
        rows = (separator.join(map(str, _as_list(row))) + "\n" for row in _as_list(tree))
        return "".join(rows).encode(errors="surrogatepass")
    return buffer.getvalue()


@contextmanager
def save_source(source, faults=(), encode=encode_file):
    """Yield a temporary directory that contains `source` with `faults` applied."""
    source = json.loads(json.dumps(source))  # a deep copy without shared lists
    for fault in faults:
        if isinstance(fault, SetValue):
            _set_value(source, *fault)
    files = {name: bytearray(encode(name, tree)) for name, tree in source.items()}
    for fault in faults:
        match fault:
            case Truncate(name, length):
                del files[name][length % len(files[name]) :]
            case FlipBits(name, byte, bits):
                files[name][byte % len(files[name])] ^= bits
    with TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        yield Path(directory)


@contextmanager
def allow_input_error(directory, message=None):
    """Allow an `InputError` that names `directory`. If `message` is set, require a match."""
    try:
        yield
    except sgg.InputError as error:
        assert str(directory) in str(error) and re.search(message or "", str(error))
    else:
        assert not message


class Reformatting(NamedTuple):
    """Changes that an editor may make to a text file without changing its meaning."""

    bom: bool
    crlf: bool
    blank_rows: bool
    keys_reversed: bool

    def __call__(self, name, tree):
        if not name.endswith((".json", ".jsonl", ".csv", ".txt")):
            return encode_file(name, tree)
        text = encode_file(name, _reverse_keys(tree) if self.keys_reversed else tree).decode()
        text = f"\n{text}".replace("\n", "\n\n") if self.blank_rows else text
        return ("\ufeff" * self.bom + text.replace("\n", "\r" * self.crlf + "\n")).encode()


def _reverse_keys(tree):
    """Reverse the keys of records, but not of tables by id or name, whose order matters."""
    if isinstance(tree, dict):
        keys = reversed(tree) if all(map(str.isidentifier, tree)) else tree
        return {key: _reverse_keys(tree[key]) for key in keys}
    return list(map(_reverse_keys, tree)) if isinstance(tree, list) else tree


REFORMATTINGS = st.builds(Reformatting, *[st.booleans()] * 4)
