"""The data of a report's gallery: each image once, and each model's predictions for it."""

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sgg.data_prep.dataset import Dataset, compute_offsets
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import compute_file_digest
from sgg.data_prep.graph import View
from sgg.data_prep.images import read_image
from sgg.evaluation.report.analysis import compute_outcomes
from sgg.evaluation.result import GalleryImage
from sgg.evaluation.tables.rows import TableRow

THUMBNAIL_SIZE, WEBP_QUALITY = 520, 70


def encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _encode_thumbnail(example: GalleryImage, paths: Sequence[str | None]) -> str | None:
    """Use only a file with the scored image's digest, so that a result cannot embed other files."""
    for path in map(Path, filter(None, paths)):
        if os.path.isfile(path) and compute_file_digest(path) == example.image_digest:
            try:
                image = read_image(path, example.size, View(example.raw_pixels))
            except InputError:
                continue
            image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
            image.save(buffer := io.BytesIO(), "WebP", quality=WEBP_QUALITY, method=2)
            return encode_data_uri("image/webp", buffer.getvalue())
    return None


def build_gallery(rows: Sequence[TableRow], k: int, data: Dataset | None) -> dict[str, Any]:
    """Return the JSON data of each row's first seed. `data` locates image files that have moved."""
    splits = data.splits.values() if data else ()
    paths_by_split = [dict(zip(split.ids, split.image_paths, strict=True)) for split in splits]
    images: dict[str, dict[str, Any]] = {}
    predictions: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        for task, (result, *_) in row.by_task.items():
            if not ((diagnosis := result.diagnosis) and (per_image := result.per_image)):
                continue
            names, by_image = per_image.predicate_names, {}
            starts = dict(zip(per_image.ids, compute_offsets(per_image.relations), strict=False))
            columns = compute_outcomes(result, k), per_image.ranks, diagnosis.predicted_predicates
            all_matches = np.array(columns, np.int64).T
            for example in diagnosis.examples:
                relations = [(s, o, names[p]) for s, o, p in example.true_relations]
                record = {"id": example.id, "size": example.size, "objects": example.true_objects}
                image = images.setdefault(example.id, record | {"relations": relations})
                if example.image_path and not image.get("thumbnail"):
                    moved = (paths.get(example.id) for paths in paths_by_split)
                    image["thumbnail"] = _encode_thumbnail(example, [example.image_path, *moved])
                matches = all_matches[starts[example.id] :][: len(relations)].tolist()
                by_image[example.id] = {
                    "objects": example.objects,
                    "triplets": [(s, o, names[p], rank) for s, o, p, rank in example.triplets],
                    "matches": [(*match, names[p] if p >= 0 else None) for *match, p in matches],
                }
            predictions.setdefault(task.value, []).append({"name": row.name, "images": by_image})
    missing_count = sum(image.get("thumbnail", "") is None for image in images.values())
    return {"images": [*images.values()], "predictions": predictions, "missing": missing_count}
