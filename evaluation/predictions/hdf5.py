"""Predictions as HDF5: numbered blocks of consecutive images, each stored as columns."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path

import numpy as np

from sgg.data_prep.dataset import compute_offsets
from sgg.data_prep.graph import Prediction
from sgg.data_prep.hdf5 import ColumnReader, create_hdf5, open_hdf5
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.predictions.names import remap_columns

FORMAT, VERSION = "sgg-predictions", 2
COLUMNS = {  # name: (offsets column, dtype, row shape)
    "boxes": ("box_offsets", np.float32, (4,)),
    "labels": ("box_offsets", np.int64, ()),
    "scores": ("box_offsets", np.float32, ()),
    "pairs": ("pair_offsets", np.int64, (2,)),
    "predicate_scores": ("pair_offsets", np.float32, (-1,)),
    "predicates": ("pair_offsets", np.int64, ()),
    "triplet_scores": ("pair_offsets", np.float32, ()),
}
BLOCK_ROWS = 100_000  # boxes and pairs per block, which bounds the memory use


def write(path: Path, predictions: Iterable[Prediction], vocabulary: Vocabulary) -> None:
    with create_hdf5(path, FORMAT, VERSION) as writer:
        writer.write_json("vocabulary", vocabulary)
        writer.file.create_group("blocks")
        for index, block in enumerate(_group_into_blocks(predictions)):
            group = f"blocks/{index}"
            writer.write_json(f"{group}/ids", [prediction.id for prediction in block])
            for name, field in (("box_offsets", "boxes"), ("pair_offsets", "pairs")):
                counts = [len(getattr(prediction, field)) for prediction in block]
                writer.write_array(f"{group}/{name}", compute_offsets(counts))
            for name in COLUMNS:
                if getattr(block[0], name) is not None:
                    parts = [getattr(prediction, name) for prediction in block]
                    column = np.concatenate([part for part in parts if len(part)] or parts[:1])
                    writer.write_array(f"{group}/{name}", column)


def _group_into_blocks(predictions: Iterable[Prediction]) -> Iterator[list[Prediction]]:
    """Group consecutive predictions of one score format, copied as callers may reuse arrays."""
    block: list[Prediction] = []
    row_count = 0
    for prediction in predictions:
        is_dense = prediction.predicates is None
        if block and (row_count > BLOCK_ROWS or is_dense != (block[0].predicates is None)):
            yield block
            block, row_count = [], 0
        block.append(deepcopy(prediction))
        row_count += len(prediction.boxes) + len(prediction.pairs) + 1
    if block:
        yield block


def read(path: Path, vocabulary: Vocabulary) -> Iterator[Prediction]:
    with open_hdf5(path, "a file of predictions") as file:
        reader = ColumnReader(file, path, "Write it again.")
        reader.check_format(FORMAT, VERSION, "Write one with sgg.write_predictions.")
        source = reader.read_json("vocabulary", Vocabulary)
        for index in range(len(reader.list_members("blocks"))):
            yield from _read_block(reader, f"blocks/{index}", source, vocabulary)


def _read_block(
    reader: ColumnReader, block: str, source: Vocabulary, target: Vocabulary
) -> Iterator[Prediction]:
    ids, members = reader.read_json(f"{block}/ids", list[str]), reader.list_members(block)
    offsets = {
        name: reader.read_offsets(f"{block}/{name}", len(ids)).tolist()
        for name in ("box_offsets", "pair_offsets")
    }
    is_dense = "predicate_scores" in members
    score_columns = ["predicate_scores"] if is_dense else ["predicates", "triplet_scores"]
    arrays = {
        name: reader.read_array(f"{block}/{name}", dtype, offsets[offsets_name][-1], *shape)
        for name, (offsets_name, dtype, shape) in COLUMNS.items()
        if name in members or name in ("boxes", "labels", "pairs", *score_columns)
    }
    arrays |= remap_columns(arrays, source, target, f"{reader.path}, {block}")
    columns = [(name, array, offsets[COLUMNS[name][0]]) for name, array in arrays.items()]
    for i, id in enumerate(ids):
        fields = {name: array[bounds[i] : bounds[i + 1]] for name, array, bounds in columns}
        yield Prediction(id=id, **fields)
