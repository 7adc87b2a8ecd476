"""GQA's scene graphs. Each object lists the relations in which it is the subject."""

import msgspec

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import decode_record, read_json
from sgg.data_prep.importers.builder import DatasetBuilder

REQUIRED_FILES = (
    "train_sceneGraphs.json or val_sceneGraphs.json. Hudson and Manning publish them at Stanford, "
    "as sceneGraphs.zip, and the images as images.zip."
)


class _Relation(msgspec.Struct, gc=False):
    name: str
    object: str | int


class _Object(msgspec.Struct, gc=False):
    name: str
    x: float
    y: float
    w: float
    h: float
    relations: list[_Relation] = []


class _Image(msgspec.Struct, gc=False):
    width: int
    height: int
    objects: dict[str, _Object]


def read_dataset(builder: DatasetBuilder) -> Dataset:
    source = builder.source
    files = source.find_splits(r".*scenegraphs\.json")
    source.require_files({"train_sceneGraphs.json": files})
    for split, file in files.items():
        with builder.problems.collect_file_error():
            for id, text in read_json(file, dict[str, msgspec.Raw], "GQA's scene graphs").items():
                with builder.problems.collect_record_error():
                    image = decode_record(text, _Image, context := f"{file}, image {id}")
                    objects = image.objects.values()
                    builder.add_image(
                        split,
                        file,
                        id,
                        [value for o in objects for value in (o.x, o.y, o.x + o.w, o.y + o.h)],
                        [item.name for item in objects],
                        _resolve_relations(image, context),
                        size=(image.width, image.height),
                        image_path=builder.image_finder.find(id),
                        raw_pixels=True,
                    )
    return builder.build_dataset(check_spelling=False)


def _resolve_relations(image: _Image, context: str) -> list[tuple[int, int, str]]:
    """Return the subject index, object index and predicate of each relation of `image`."""
    indices = {id: index for index, id in enumerate(image.objects)}
    try:
        return [
            (subject, indices[str(relation.object)], relation.name)
            for subject, item in enumerate(image.objects.values())
            for relation in item.relations
        ]
    except KeyError as error:
        raise InputError(
            f"{context}: a relation points to the object {error}, which the image does not have. "
            "Add the object, or remove the relation."
        ) from None
