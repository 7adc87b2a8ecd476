"""Stanford's VRD annotations. Each relation contains its subject box and its object box."""

from pathlib import PurePosixPath

import msgspec

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.files import decode_record, read_json
from sgg.data_prep.importers.builder import DatasetBuilder, deduplicate_objects
from sgg.data_prep.vocabulary import get_names

REQUIRED_FILES = (
    "annotations_train.json or annotations_test.json, with objects.json and predicates.json. Lu et "
    "al. publish them at Stanford, as json_dataset.zip, and the images as sg_dataset.zip."
)


class _Endpoint(msgspec.Struct, gc=False):
    category: int
    bbox: tuple[float, float, float, float]  # top, bottom, left, right


class _Relation(msgspec.Struct, gc=False):
    predicate: int
    subject: _Endpoint
    object: _Endpoint


def read_dataset(builder: DatasetBuilder) -> Dataset:
    files = builder.source.find_splits(r"annotations_(train|val|test)\.json")
    names = "objects.json", "predicates.json"
    lists = builder.source.require_files({"annotations_train.json": files}, *names)
    objects, predicates = (read_json(file, list[str], "a list of VRD's names") for file in lists)
    for split, file in files.items():
        with builder.problems.collect_file_error():
            for name, text in read_json(file, dict[str, msgspec.Raw], "VRD's annotations").items():
                with builder.problems.collect_record_error():
                    context = f"{file}, image {name}"
                    relations = decode_record(text, list[_Relation], context)
                    endpoints = [
                        (*(endpoint.bbox[column] for column in (2, 0, 3, 1)), endpoint.category)
                        for relation in relations
                        for endpoint in (relation.subject, relation.object)
                    ]
                    boxes, labels, indices = deduplicate_objects(endpoints)
                    predicate_indices = (relation.predicate for relation in relations)
                    predicate_names = get_names(predicate_indices, predicates, "predicate", context)
                    builder.add_image(
                        split,
                        file,
                        PurePosixPath(name).stem,
                        boxes,
                        get_names(labels, objects, "category", context),
                        zip(indices[::2], indices[1::2], predicate_names, strict=True),
                        image_path=builder.image_finder.find(name, split),
                        raw_pixels=True,
                    )
    return builder.build_dataset(objects, predicates)
