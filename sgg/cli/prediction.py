"""`sgg predict` and `sgg export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sgg.cli import options
from sgg.config.settings import read_overrides
from sgg.data_prep.errors import InputError
from sgg.utils.logging import logger

app = typer.Typer()


@app.command("predict")
def predict_images(
    run: Annotated[Path, Argument(help="A run directory, or an exported .onnx file.")],
    images: Annotated[list[Path], Argument(help="Image or ink files, or directories of them.")],
    out: Annotated[Path, options.create_file_option("One line for each image.", "FILE.jsonl")],
    draw: Annotated[Path | None, options.create_directory_option("Also draw each graph.")] = None,
    dot: Annotated[
        Path | None, options.create_directory_option("Also write Graphviz DOT files.")
    ] = None,
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="The top N triplets. [default: up to 10]")
    ] = None,
    overrides: options.InferenceOverrides = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Discard incompatible records in --out.")
    ] = False,
    device: options.Device = None,
    workers: options.Workers = None,
    trust_code: options.TrustCode = False,
) -> None:
    """Predict scene graphs for images. A repeated command processes only new or changed files."""
    from sgg.inference.file_prediction import FilePredictionJob

    job = FilePredictionJob(images, out, draw, dot, top, overwrite)
    settings = read_overrides(None, overrides or ())
    if run.suffix.lower() != ".onnx":
        from sgg.runs.run import load

        job.run(load(run, device=device, trust_code=trust_code, settings=settings, workers=workers))
    elif settings or device not in (None, "cpu"):
        raise InputError(f"{run} runs on the CPU, with the settings that `sgg export` was given.")
    else:
        from sgg.inference.onnx_runtime import OnnxRun

        job.run(OnnxRun(run))


@app.command("export")
def export_run(
    run: Annotated[Path, Argument(help="A run of sgtr or multigraph, with a DETR detector.")],
    onnx: Annotated[Path, options.create_file_option("The new .onnx file.")],
    overrides: options.InferenceOverrides = None,
) -> None:
    """Export a model and its detector as one ONNX file."""
    if onnx.exists() or onnx.suffix.lower() != ".onnx":
        raise InputError(f"--onnx {onnx} must name a new .onnx file.")
    from sgg.integrations.onnx_export import export_onnx
    from sgg.runs.run import load

    export_onnx(load(run, device="cpu", settings=read_overrides(None, overrides or ())), onnx)
    logger.info(f"Wrote {onnx} ({onnx.stat().st_size / 1e6:,.0f} MB).")
