"""Dataset export to JSON Lines or COCO JSON. Both formats import back unchanged."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from sgg.data_prep.dataset import Dataset, Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import is_missing_or_empty, write_atomically, write_json
from sgg.data_prep.graph import SceneGraph
from sgg.data_prep.importers.coco_files import ORIGINAL_ID_KEY
from sgg.data_prep.vocabulary import Vocabulary


def export_dataset(dataset: Dataset, directory: Path, format: str = "jsonl") -> None:
    """Write `dataset` to a new `directory`. Images are referenced by relative path, not copied."""
    if not is_missing_or_empty(directory):
        raise InputError(f"{directory} already exists. Choose a new or empty directory.")
    root = directory.resolve()
    with write_atomically(root) as temporary_path:
        {"jsonl": write_jsonl, "coco": write_coco}[format](dataset, temporary_path, root)


def _iter_images(
    split: Split, root: Path, path_key: str
) -> Iterator[tuple[SceneGraph, dict[str, Any]]]:
    """Yield each graph with the image fields that both formats have in common."""
    for index, graph in enumerate(split):
        fields: dict[str, Any] = {"id": graph.id}
        if graph.image:
            fields[path_key] = Path(os.path.relpath(graph.image, root)).as_posix()
        fields |= {"width": graph.width, "height": graph.height}
        if graph.view.raw_pixels:
            fields["raw_pixels"] = True
        for key, values in split.tags.items():
            if values[index] is not None and key not in ("image", ORIGINAL_ID_KEY):
                fields.setdefault(key, values[index])
        yield graph, fields


def write_jsonl(dataset: Dataset, directory: Path, root: Path) -> None:
    """Write one file per split to `directory`, with image paths relative to `root`."""
    objects, predicates = dataset.vocabulary.objects, dataset.vocabulary.predicates
    write_json(directory / "vocabulary.json", dataset.vocabulary)
    for name, split in dataset.splits.items():
        with (directory / f"{name}.jsonl").open("wb") as file:
            for graph, record in _iter_images(split, root, "image"):
                record["objects"] = [
                    {"box": box, "label": objects[label]}
                    for box, label in zip(graph.boxes.tolist(), graph.labels.tolist(), strict=True)
                ]
                record["relations"] = [
                    {"subject": subject, "predicate": predicates[predicate], "object": object}
                    for subject, object, predicate in graph.relations.tolist()
                ]
                file.write(msgspec.json.encode(record) + b"\n")


def write_coco(dataset: Dataset, directory: Path, root: Path) -> None:
    for name, split in dataset.splits.items():
        write_json(directory / f"{name}.json", to_coco(split, dataset.vocabulary, root), indent=-1)


def to_coco(split: Split, vocabulary: Vocabulary, root: Path) -> dict[str, Any]:
    """Return `split` as COCO JSON with SGG-Benchmark's `rel_annotations`. New ids start at 1."""
    is_numeric = all(
        id.isascii() and id.isdecimal() and id == str(int(id[:18])) for id in split.ids
    )
    images, annotations, relations = [], list[dict[str, Any]](), list[dict[str, int]]()
    for position, (graph, image) in enumerate(_iter_images(split, root, "file_name"), 1):
        id = int(graph.id) if is_numeric else position
        images.append(image | ({"id": id} if is_numeric else {"id": id, ORIGINAL_ID_KEY: graph.id}))
        first_id = len(annotations) + 1
        for (x1, y1, x2, y2), label in zip(
            graph.boxes.tolist(), graph.labels.tolist(), strict=True
        ):
            w, h = x2 - x1, y2 - y1
            annotations.append(
                {"id": len(annotations) + 1, "image_id": id, "category_id": label + 1}
                | {"bbox": (x1, y1, w, h), "area": w * h, "iscrowd": 0}
            )
        for s, o, predicate in graph.relations.tolist():
            relations.append(
                {"id": len(relations) + 1, "image_id": id, "predicate_id": predicate + 1}
                | {"subject_id": first_id + s, "object_id": first_id + o}
            )

    def make_categories(names: tuple[str, ...]) -> list[dict[str, Any]]:
        return [{"id": id, "name": name} for id, name in enumerate(names, 1)]

    return {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": make_categories(vocabulary.objects),
        "rel_annotations": relations,
        "rel_categories": make_categories(vocabulary.predicates),
    }
