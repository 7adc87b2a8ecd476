"""The options that several commands share."""

import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from sgg.config.settings import Settings
from sgg.data_prep.errors import InputError
from sgg.data_prep.output_paths import check_output_directory, check_output_file
from sgg.evaluation.result import Result
from sgg.evaluation.tables.table import TableFormat


class ImportFormat(StrEnum):
    JSONL = "jsonl"
    COCO = "coco"
    LABEL_STUDIO = "label-studio"
    VG150 = "vg150"
    VG_RAW = "vg-raw"
    OPEN_IMAGES = "open-images"
    GQA = "gqa"
    GQA200 = "gqa200"
    VRD = "vrd"
    PSG = "psg"
    INKML = "inkml"


def validate_output_file(path: Path | None) -> Path | None:
    """The Typer callback of an option that names a file to write."""
    if path:
        check_output_file(path)
    return path


def validate_output_directory(path: Path | None) -> Path | None:
    """The Typer callback of an option that names a directory to write into."""
    if path:
        check_output_directory(path)
    return path


def create_file_option(help: str, metavar: str = "FILE") -> Any:
    """Return an option whose path is checked for writability before the command starts."""
    return Option(metavar=metavar, help=help, callback=validate_output_file)


def create_directory_option(help: str, metavar: str = "DIR") -> Any:
    """Return an option whose path is checked for writability before the command starts."""
    return Option(metavar=metavar, help=help, callback=validate_output_directory)


DATA_HELP = "An imported dataset, or a JSON Lines directory."
DataArgument = Annotated[Path, Argument(metavar="D", help=DATA_HELP)]
Data = Annotated[Path, Option(metavar="D", help=DATA_HELP)]
Images = Annotated[
    Path | None, Option(metavar="DIR", help="The image directory. [default: next to the source]")
]
Relations = Annotated[
    Path | None, Option(metavar="FILE", help="For coco: a CSV file of relations, or a rel.json.")
]
TaskName = Annotated[str, Option(metavar="T", help="predcls, sgcls or sgdet.")]
SplitName = Annotated[str, Option(help="train, val or test.")]
ProtocolName = Annotated[
    str, Option(metavar="P", help="standard, sgb, motifs, open-images, vrd, sgbench, or all.")
]
ZeroShot = Annotated[
    Path | None,
    Option(metavar="FILE", help="The zero-shot triplets for zR. [default: those not in train]"),
]
Ks = Annotated[str, Option("--k", metavar="K,...", help="The values of K for R@K, mR@K, etc.")]
Threshold = Annotated[
    float | None, Option(metavar="S", help="Add precision and recall at this score threshold.")
]
BoxAP = Annotated[bool, Option("--box-ap", help="Add COCO box AP.")]
PerPredicate = Annotated[bool, Option("--per-predicate", help="Also print per-predicate metrics.")]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Save the result as JSON.")]
Preset = Annotated[str, Option(metavar="P", help="quick (minutes on two CPU cores) or paper.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... [default: cuda if available]")]
Workers = Annotated[
    int | None,
    Option(min=0, metavar="N", help="DataLoader processes. [default: up to 12 on a GPU, else 0]"),
]
Cache = Annotated[bool, Option(help="Cache detector features on disk. Results do not change.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]
OverwriteRuns = Annotated[
    bool, Option("--overwrite", help="Replace runs whose settings, data or code differ.")
]
Detector = Annotated[
    str | None,
    Option(metavar="RUN|NAME", help="A run's detector, or one to train. [default: the preset's]"),
]
NewRun = Annotated[Path, create_directory_option("The run directory to write.", "RUN")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The random seed.")]
Resume = Annotated[bool, Option("--resume", help="Resume from the last checkpoint.")]
OverwriteRun = Annotated[bool, Option("--overwrite", help="Replace an existing run.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting.")
]
InferenceOverrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override an inference setting.")
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Execute the model.py of a run that you did not train.")
]
Costs = Annotated[bool, Option("--costs", help="Add training time and inference time per image.")]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile, which is slow to start.")]
Precision = Annotated[str, Option(metavar="P", help="fp32, or bf16, which is faster on a GPU.")]
TensorBoard = Annotated[bool, Option("--tensorboard", help="Log to RUN/tensorboard.")]


def get_default_format() -> TableFormat:
    return TableFormat.TERMINAL if sys.stdout.isatty() else TableFormat.MARKDOWN


def parse_list(text: str | None) -> list[str]:
    """Return the unique items of a comma-separated option, in order."""
    return list(dict.fromkeys(filter(None, map(str.strip, (text or "").split(",")))))


def parse_integers(text: str, option: str, example: str, minimum: int = 1) -> list[int]:
    """Parse the comma-separated value of `option`. `example` is for the error message."""
    items = parse_list(text)
    if not items or not all(item.isdecimal() and minimum <= int(item) < 2**32 for item in items):
        expected = f"integers of at least {minimum}, such as {example}"
        raise InputError(f"Invalid {option} {text}: expected {expected}.")
    return [int(item) for item in items]


def resolve_result_paths(json: Path | None, protocols: Sequence[str]) -> list[Path]:
    """Return a path for each protocol, `json` first. Only an earlier result may be overwritten."""
    if json is None:
        return []
    paths = [json, *(json.with_name(f"{json.stem}.{p}{json.suffix}") for p in protocols[1:])]
    for path in paths:
        check_output_file(path)
        if path.exists() and path.stat().st_size:
            try:
                Result.load(path)
            except InputError:
                message = f"{path} exists and is not a result. Choose another --json."
                raise InputError(message) from None
    return paths


def print_settings(settings: Settings) -> None:
    for key, value in settings.items():
        print(f"{key} = {msgspec.json.encode(value).decode()}")
