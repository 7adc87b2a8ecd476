"""The boxes and relations of PSG, the panoptic scene-graph dataset. Its masks are not read."""

import msgspec

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.files import decode_record, read_json
from sgg.data_prep.importers.builder import DatasetBuilder, resolve_predicates
from sgg.data_prep.vocabulary import get_names

REQUIRED_FILES = "psg.json. Yang et al. publish it with OpenPSG; the images are COCO 2017's."


class _Box(msgspec.Struct, gc=False):
    bbox: tuple[float, float, float, float]
    category_id: int


class _Image(msgspec.Struct, gc=False):
    image_id: str | int
    file_name: str
    width: int
    height: int
    annotations: list[_Box]
    relations: list[tuple[int, int, int]]


class _File(msgspec.Struct):
    thing_classes: list[str]
    stuff_classes: list[str]
    predicate_classes: list[str]
    test_image_ids: list[str | int]
    data: list[msgspec.Raw]


def read_dataset(builder: DatasetBuilder) -> Dataset:
    # Of the competition's two files, only psg_train_val.json has complete ground truth.
    patterns = r"psg\.json", r"psg.*train.*\.json", r"psg.*\.json"
    file = builder.source.require_main_file("psg.json", *patterns)
    content = read_json(file, _File, "PSG's annotation file")
    objects = content.thing_classes + content.stuff_classes
    test_ids = set(map(str, content.test_image_ids))
    for index, text in enumerate(content.data):
        with builder.problems.collect_record_error():
            image = decode_record(text, _Image, f"{file}, entry {index} of its data")
            id, context = str(image.image_id), f"{file}, image {image.image_id}"
            label_indices = (item.category_id for item in image.annotations)
            builder.add_image(
                "test" if id in test_ids else "train",
                file,
                id,
                [value for item in image.annotations for value in item.bbox],
                get_names(label_indices, objects, "class", context),
                resolve_predicates(image.relations, content.predicate_classes, context),
                size=(image.width, image.height),
                image_path=builder.image_finder.find(image.file_name),
                raw_pixels=True,
            )
    return builder.build_dataset(objects, content.predicate_classes)
