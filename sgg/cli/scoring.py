"""`sgg eval` and `sgg score`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sgg.cli import options
from sgg.config.settings import read_overrides
from sgg.data_prep.errors import InputError
from sgg.data_prep.task import Task
from sgg.evaluation.protocols import PROTOCOLS, find_protocol, infer_dataset_protocol
from sgg.evaluation.result import DEFAULT_KS, Result
from sgg.evaluation.tables import summary
from sgg.utils.logging import IS_MAIN_PROCESS, logger

if TYPE_CHECKING:
    from sgg.data_prep.dataset import Dataset
    from sgg.evaluation.scoring import ScoringConfig

app = typer.Typer()
KS_TEXT = ",".join(map(str, DEFAULT_KS))


def _parse_protocols(names: str) -> list[str]:
    if names.strip().lower() == "all":
        return list(PROTOCOLS)
    return list(
        dict.fromkeys(find_protocol(name).name for name in options.parse_list(names) or [""])
    )


def _build_scoring_config(
    task: str, protocol: str, zero_shot: Path | None, ks: str, threshold: float | None, box_ap: bool
) -> "ScoringConfig":
    from sgg.evaluation.scoring import ScoringConfig

    k_values = options.parse_integers(ks, "--k", KS_TEXT)
    protocols = _parse_protocols(protocol)
    return ScoringConfig(Task.parse(task), protocols, zero_shot, k_values, threshold, box_ap)


def _report_results(
    results: list[Result], files: list[Path], data: "Dataset | None", per_predicate: bool
) -> None:
    if not IS_MAIN_PROCESS:
        return
    for result, file in zip(results, files, strict=False):
        result.save(file)
    print(summary.build_summary_table(results).render())
    if per_predicate:
        print(f"\n{summary.build_predicate_table(results[0]).render()}")
    if len(files) > 1:
        logger.info(f"Wrote {', '.join(map(str, files))}.")
    convention = data and infer_dataset_protocol(data.vocabulary)
    if convention and [result.protocol for result in results] == ["standard"]:
        logger.info(f"Hint: papers on {convention[0]} mostly use --protocol {convention[1]}.")


def _check_predictions_option(path: Path, result_files: list[Path]) -> None:
    from sgg.evaluation.predictions import check_predictions_path

    if path.exists():
        raise InputError(f"{path} already exists. Choose another --predictions.")
    if path.resolve() in [file.resolve() for file in result_files]:
        raise InputError(f"--predictions and --json both name {path}. Choose two files.")
    check_predictions_path(path)


@app.command("eval")
def evaluate_model(
    run: Annotated[Path, Argument(help="A run directory.")],
    data: options.Data,
    task: options.TaskName,
    split: options.SplitName = "test",
    protocol: options.ProtocolName = "standard",
    zero_shot: options.ZeroShot = None,
    ks: options.Ks = KS_TEXT,
    threshold: options.Threshold = None,
    box_ap: options.BoxAP = False,
    per_predicate: options.PerPredicate = False,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Affects speed only.")] = 32,
    json: options.JsonFile = None,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the predictions: .h5 or .jsonl.")
    ] = None,
    overrides: options.InferenceOverrides = None,
    device: options.Device = None,
    workers: options.Workers = None,
    precision: options.Precision = "fp32",
    compile: options.Compile = False,
    cache: options.Cache = True,
    trust_code: options.TrustCode = False,
) -> None:
    """Evaluate a trained model on a split, against its ground truth."""
    from sgg.data_prep.store import open_dataset

    scoring = _build_scoring_config(task, protocol, zero_shot, ks, threshold, box_ap)
    files = options.resolve_result_paths(json, scoring.protocols)
    if predictions:
        _check_predictions_option(predictions, files)
    dataset = open_dataset(data)
    from sgg.runs.evaluate import evaluate_run
    from sgg.runs.run import load

    loaded = load(
        run,
        device=device,
        cache=cache,
        trust_code=trust_code,
        settings=read_overrides(None, overrides or ()),
        precision=precision,
        compile=compile,
        workers=workers,
    )
    with evaluate_run(loaded, dataset, scoring, split, batch_size, predictions) as results:
        _report_results(results, files, dataset, per_predicate)


@app.command("score")
def score_predictions(
    predictions: Annotated[Path, Argument(help="A file of predictions.")],
    task: options.TaskName,
    data: Annotated[
        Path | None, Option(metavar="D", help="The dataset. Optional for an sgb dump.")
    ] = None,
    split: options.SplitName = "test",
    format: Annotated[
        str | None,
        Option(
            metavar="F", help="jsonl, hdf5, sgb, sgb-custom, sgbench or vrd. [default: inferred]"
        ),
    ] = None,
    protocol: options.ProtocolName = "standard",
    zero_shot: options.ZeroShot = None,
    ks: options.Ks = KS_TEXT,
    threshold: options.Threshold = None,
    box_ap: options.BoxAP = False,
    per_predicate: options.PerPredicate = False,
    network_sides: Annotated[
        str, Option(metavar="MIN,MAX", help="For sgb-custom: the image resize limits.")
    ] = "600,1000",
    model: Annotated[str | None, Option(help="The model name. [default: the file name]")] = None,
    json: options.JsonFile = None,
) -> None:
    """Score a predictions file from any model against the ground truth."""
    from sgg.data_prep.store import open_dataset

    scoring = _build_scoring_config(task, protocol, zero_shot, ks, threshold, box_ap)
    files = options.resolve_result_paths(json, scoring.protocols)
    limits = options.parse_integers(network_sides, "--network-sides", "600,1000")
    dataset = open_dataset(data) if data else None
    results = scoring.score_file(predictions, dataset, split, format, (min(limits), max(limits)))
    for result in results if model else ():
        result.model, result.predictions_file = model, None
    _report_results(results, files, dataset, per_predicate)
