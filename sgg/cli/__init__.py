"""The `sgg` command. Commands import their dependencies lazily, for a fast start."""

import io
import sys
import warnings

import typer

from sgg.cli import checkpoints, data, models, prediction, reporting, scoring, sketch
from sgg.data_prep.errors import InputError

app = typer.Typer(
    help="Train, evaluate and run scene graph generation models. Start with `sgg demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(models.app)
app.add_typer(checkpoints.app)
app.add_typer(scoring.app)
app.add_typer(reporting.app)
app.add_typer(prediction.app)
app.add_typer(data.app, name="data")
app.add_typer(sketch.app, name="sketch")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover all class names
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Image size")  # Pillow warns at half of its size limit
    try:
        app(prog_name="sgg")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
