"""Initialisation of class-name embeddings from GloVe."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import read_lines
from sgg.utils.logging import logger

MAX_MAGNITUDE = 1e30  # so that the mean of several vectors is finite too


def glove_files(source: str | None, *dims: int) -> list[Path]:
    """Return the text file for each of `dims`: `source`, or the file in it named `*.{dim}d*`."""
    if not source:
        return []
    files = sorted(Path(source).glob("*.txt")) if Path(source).is_dir() else [Path(source)]
    if not (files and files[0].is_file()):
        raise InputError(f"glove={source} is not a GloVe text file or directory. Check the path.")
    selected = [next((f for f in files if f".{dim}d" in f.name), files[0]) for dim in dims]
    for file, dim in zip(selected, dims, strict=True):
        for error_context, line in islice(read_lines(file), 1):
            _parse_vector(line.partition(" ")[2], dim, error_context)
    return selected


def _parse_vector(text: str, dim: int, error_context: str) -> Tensor:
    with suppress(ValueError):
        vector = torch.tensor(list(map(float, text.split()[:dim])))
        if len(vector) == dim and (vector.abs() < MAX_MAGNITUDE).all():
            return vector
    raise InputError(f"{error_context}: expected a word and at least {dim} numbers, all finite.")


@torch.no_grad()
def start_from_glove(table: Tensor, names: Sequence[str], source: str | None) -> None:
    """Set row i of `table` [rows, dim] to the mean vector of the words in `names[i]`.

    Rows without a known word are unchanged, and vectors longer than `dim` are truncated.
    """
    if not source:
        return
    (file,) = glove_files(source, dim := table.shape[1])
    name_words = [re.findall(r"[^\W_]+", name.lower()) for name in names]
    required_words, vectors = {word for words in name_words for word in words}, {}
    for error_context, line in read_lines(file):
        word, _, text = line.partition(" ")
        if word in required_words and word not in vectors:
            vectors[word] = _parse_vector(text, dim, error_context)
    match_count = 0
    for index, words in enumerate(name_words):
        if matches := [vectors[word] for word in words if word in vectors]:
            table[index], match_count = torch.stack(matches).mean(0), match_count + 1
    logger.info(f"{file} has vectors for {match_count} of {len(names)} names.")
