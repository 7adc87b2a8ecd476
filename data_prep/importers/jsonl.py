"""The native format: one JSON Lines file per split."""

from os.path import normpath
from pathlib import Path

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, read_json
from sgg.data_prep.importers.builder import DatasetBuilder
from sgg.data_prep.records import ImageRecord, read_records
from sgg.data_prep.vocabulary import Vocabulary

REQUIRED_FILES = (
    "train.jsonl, val.jsonl or test.jsonl (or .jsonl.gz), and optionally vocabulary.json. Other "
    "layouts need `sgg data import FORMAT`, or `sgg data check --format FORMAT`."
)
SPLIT_STEMS = "train|val|valid|validation|dev|test"


def read_dataset(builder: DatasetBuilder) -> Dataset:
    source = builder.source
    source.candidate_pattern = rf"(.*\.(jsonl|ndjson)|({SPLIT_STEMS}|vocabulary)\.json)(\.gz)?"
    if not (files := source.find_splits(rf"({SPLIT_STEMS})\.jsonl(\.gz)?")):
        raise source.make_missing_error("a .jsonl split")
    for split, file in files.items():
        root = builder.options.images or (file.parent if isinstance(file, Path) else None)
        root = root and root.resolve()
        with builder.problems.collect_file_error():
            for context, record, tags in read_records(file, builder.problems.add_record_error):
                try:
                    _add_record(builder, split, file, context, record, tags, root)
                except InputError as error:
                    has_context = str(error).startswith(context)
                    message = str(error) if has_context else f"{context}: {error}"
                    builder.problems.add_record_error(InputError(message))
    if vocabulary_file := source.find_companion(r"vocabulary\.json"):
        names = read_json(vocabulary_file, Vocabulary, 'a vocabulary of "objects" and "predicates"')
        return builder.build_dataset(names.objects, names.predicates)
    return builder.build_dataset()


def _add_record(
    builder: DatasetBuilder,
    split: str,
    file: File,
    context: str,
    record: ImageRecord,
    tags: dict[str, object],
    root: Path | None,
) -> None:
    """Add `record`, whose image path is relative to `root`."""
    width, height = record.width, record.height
    image_path = normpath(root / record.image.replace("\\", "/")) if record.image and root else ""
    builder.add_image(
        split,
        file,
        str(record.id),
        [value for item in record.objects for value in item.box],
        [item.label for item in record.objects],
        [(item.subject, item.object, item.predicate) for item in record.relations or ()],
        size=None if width is None or height is None else (width, height),
        image_path=image_path,
        raw_pixels=record.raw_pixels,
        tags=tags,
        context=context,
    )
