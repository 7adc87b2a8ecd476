"""`sgg sketch train`, `eval`, `predict` and `settings`."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

from sgg.cli import options
from sgg.config.settings import read_overrides
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import find_unused_path, write_atomically
from sgg.evaluation.tables.comparison import Comparison
from sgg.utils.logging import logger

app = typer.Typer(
    help="Train and run sketch recognisers.", no_args_is_help=True, rich_markup_mode=None
)
Model = Annotated[str, Argument(help="mgt, sketchnet or temporal.")]
Run = Annotated[Path, Argument(help="A run directory of `sgg sketch train`.")]
Data = Annotated[Path, Option(metavar="DIR", help="The drawings, in their published layout.")]
CHUNK_SIZE = 256


@app.command("train")
def train_recogniser(
    model: Model,
    data: Data,
    out: options.NewRun,
    preset: options.Preset = "quick",
    seed: options.Seed = 0,
    config: options.Config = None,
    overrides: options.Overrides = None,
    resume: options.Resume = False,
    overwrite: options.OverwriteRun = False,
    device: options.Device = None,
) -> None:
    """Train a recogniser. If the data has no splits, they are created and stored in the run."""
    from sgg.api import train_sketch

    train_sketch(
        model,
        data,
        out,
        preset=preset,
        seed=seed,
        settings=read_overrides(config, overrides or (), model),
        resume=resume,
        overwrite=overwrite,
        device=device,
    )


@app.command("eval")
def evaluate_recogniser(
    run: Run,
    data: Data,
    split: options.SplitName = "test",
    json: options.JsonFile = None,
    device: options.Device = None,
) -> None:
    """Evaluate a recogniser on held-out drawings."""
    files = options.resolve_result_paths(json, ["standard"])
    from sgg.runs.sketch_run import load_sketch

    result = load_sketch(run, device=device).evaluate(data, split)
    for file in files:
        result.save(file)
    print(Comparison([result]).render(options.get_default_format()))


@app.command("predict")
def predict_sketches(
    run: Run,
    files: Annotated[list[Path], Argument(help="Ink or images. A file may have many drawings.")],
    draw: Annotated[
        Path | None, options.create_directory_option("Also draw each prediction.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Print a line of JSON for each drawing. Unreadable drawings are reported and skipped."""
    from sgg.data_prep.sketch_collection import Sketch, read_sketches
    from sgg.runs.sketch_run import load_sketch

    loaded, errors = load_sketch(run, device=device), list[InputError]()

    def report_error(error: InputError) -> None:
        logger.error(f"Error: {error}")
        errors.append(error)

    def read_drawings(file: Path) -> Iterator[Sketch]:
        error_count, count = len(errors), 0
        try:
            for sketch in read_sketches(file, str(file), report_error):
                count += 1
                if sketch.ink and not sketch.ink.strokes:
                    report_error(
                        InputError(f"{sketch.ink.error_context} is empty, and is skipped.")
                    )
                else:
                    yield sketch
        except InputError as error:
            report_error(error)
        if not count and len(errors) == error_count:
            report_error(InputError(f"{file} holds no drawing. Is it the right file?"))

    for drawings in map(read_drawings, files):
        try:
            while sketches := list(islice(drawings, CHUNK_SIZE)):
                for sketch, record in zip(sketches, loaded.predict_sketches(sketches), strict=True):
                    if draw:
                        name = re.sub(r"[^\w-]+", "_", Path(sketch.id).name)[-80:]
                        record["drawing"] = str(path := find_unused_path(draw / f"{name}.png"))
                        with write_atomically(path) as temporary_path:
                            loaded.model.draw_prediction(sketch, record).save(temporary_path)
                    print(msgspec.json.encode(record).decode())
        except InputError as error:
            report_error(error)
    raise typer.Exit(int(bool(errors)))


@app.command("settings")
def list_settings(model: Model, preset: options.Preset = "quick") -> None:
    """List a recogniser's settings."""
    from sgg.modeling.registry import find_recogniser

    options.print_settings(find_recogniser(model).resolve_settings(preset))
