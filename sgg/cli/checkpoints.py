"""`sgg import-checkpoint`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sgg.cli import options
from sgg.config.settings import read_overrides

app = typer.Typer()


@app.command("import-checkpoint")
def import_checkpoint(
    checkpoint: Annotated[Path, Argument(help="The file, with its configuration beside it.")],
    out: options.NewRun,
    data: Annotated[
        Path | None, Option(metavar="D", help="The dataset of its classes. [default: VG150's]")
    ] = None,
    overrides: options.Overrides = None,
    overwrite: options.OverwriteRun = False,
) -> None:
    """Import a checkpoint of SGTR, Scene-Graph-Benchmark, RelTR or EGTR as a run."""
    settings = read_overrides(None, overrides or ())
    from sgg.checkpoints.importing import write_imported_run

    write_imported_run(checkpoint, out, data, settings, overwrite=overwrite)
