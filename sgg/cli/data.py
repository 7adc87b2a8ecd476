"""`sgg data import`, `export` and `split`: the commands that write a dataset."""

from enum import StrEnum
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sgg.cli import inspection, options
from sgg.data_prep.errors import InputError
from sgg.utils.logging import logger

if TYPE_CHECKING:
    from sgg.data_prep.dataset import Dataset

app = typer.Typer(
    help="Import, check, inspect and export datasets.", no_args_is_help=True, rich_markup_mode=None
)
OutputDataset = Annotated[
    Path,
    Option(
        metavar="D",
        help="The dataset file to write, such as my.h5.",
        callback=options.validate_output_file,
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace --out if it is a dataset file.")]
ClassSelection = Annotated[
    str | None, Option(metavar="N|FILE", help="Keep the N most frequent classes, or those in FILE.")
]


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    COCO = "coco"


def _check_output_path(out: Path, overwrite: bool) -> None:
    from sgg.data_prep.store import is_dataset_file

    if out.exists() and not (overwrite and is_dataset_file(out)):
        advice = ", or pass --overwrite" if is_dataset_file(out) else " (--out names a new file)"
        raise InputError(f"{out} already exists. Choose another --out{advice}.")


def _write_dataset(dataset: "Dataset", out: Path) -> None:
    from sgg.data_prep.store import write_dataset

    write_dataset(dataset, out)
    print(f"Wrote {out}: {dataset.vocabulary.describe()}.")
    for name, split in dataset.splits.items():
        paths = [path for path in split.image_paths if path and Path(path).is_file()]
        example = f", such as {paths[0]}" if paths else ""
        print(f"  {name}: {split.describe()}, {len(paths):,} image files found{example}")
    if not any(split.has_images for split in dataset.splits.values()):
        print("Without image files, it supports scoring and PredCls training on boxes and labels.")
    for note in dataset.notes:
        print(note)
    if not (dataset.splits.get("train") and dataset.splits.get("test")):
        print(f"A benchmark needs train and test: sgg data split {out} --out NEW creates them.")


def _parse_selection(text: str | None, option: str) -> Path | int | None:
    if text and text.lstrip("-").isdecimal():
        return options.parse_integers(text, option, "50")[0]
    return Path(text) if text else None


@app.command("import")
def import_data(
    format: Annotated[options.ImportFormat, Argument(case_sensitive=False)],
    source: Annotated[Path, Argument(help="A directory, a zip archive or a file.")],
    out: OutputDataset,
    images: options.Images = None,
    relations: options.Relations = None,
    objects: ClassSelection = None,
    predicates: ClassSelection = None,
    merge: Annotated[bool, Option(help="vg-raw only: drop tiny boxes, merge duplicates.")] = True,
    overwrite: Overwrite = False,
) -> None:
    """Convert annotations into one dataset file. Images are referenced, not copied."""
    from sgg.data_prep.importers import ImportOptions, import_dataset

    _check_output_path(out, overwrite)
    selections = (
        _parse_selection(objects, "--objects"),
        _parse_selection(predicates, "--predicates"),
    )
    import_options = ImportOptions(images, *selections, relations, merge)
    _write_dataset(import_dataset(format, source, import_options), out)


app.add_typer(inspection.app)


@app.command("split")
def split_data(
    data: options.DataArgument,
    out: OutputDataset,
    fractions: Annotated[
        str | None,
        Option(
            metavar="TRAIN,VAL,TEST",
            help="Fraction of each split. [default: 0.8,0.1,0.1; with --only train, 0.9,0.1,0]",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Random seed.")] = 0,
    group_by: Annotated[
        str | None,
        Option(metavar="KEY", help="Keep images in one split if they share this id, image or tag."),
    ] = None,
    pattern: Annotated[
        str | None, Option(metavar="REGEX", help="Group by this part of the key, or of the id.")
    ] = None,
    only: Annotated[
        str | None, Option(metavar="SPLIT", help="Divide only this split; keep the others.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Assign the images to train, val and test at random."""
    from sgg.data_prep.splitting import split_dataset
    from sgg.data_prep.store import open_dataset

    fractions = fractions or ("0.9,0.1,0" if only == "train" else "0.8,0.1,0.1")
    try:
        values = [float(part) for part in fractions.split(",")]
    except ValueError:
        values = []
    total = sum(values)
    is_normalised = isfinite(total) and min(abs(total - 1), abs(total / 100 - 1)) < 0.02
    if len(values) != 3 or min(values) < 0 or not is_normalised:
        raise InputError(f"Invalid --fractions {fractions}: expected three that add up to 1.")
    _check_output_path(out, overwrite)
    dataset = open_dataset(data)
    dataset = split_dataset(dataset, values, seed, only=only, group_by=group_by, pattern=pattern)
    _write_dataset(dataset, out)


@app.command("export")
def export_data(
    data: options.DataArgument,
    out: Annotated[
        Path,
        Option(metavar="DIR", help="New directory.", callback=options.validate_output_directory),
    ],
    format: Annotated[ExportFormat, Option(case_sensitive=False)] = ExportFormat.JSONL,
) -> None:
    """Write a dataset as JSON Lines or COCO JSON. Both can be imported again without loss."""
    from sgg.data_prep.export import export_dataset
    from sgg.data_prep.store import open_dataset

    export_dataset(open_dataset(data), out, format)
    logger.info(f"Wrote {out}.")
