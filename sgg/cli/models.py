"""`sgg demo`, `sgg benchmark`, `sgg train`, `sgg check-head`, `sgg models` and `sgg cache`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sgg.cli import options
from sgg.config.settings import read_overrides
from sgg.data_prep.files import find_unused_path
from sgg.data_prep.task import Task
from sgg.evaluation.published import is_vg150, load_published_results
from sgg.evaluation.tables.comparison import Comparison
from sgg.utils.logging import IS_MAIN_PROCESS, logger

app = typer.Typer()


def _report_benchmark(comparison: Comparison, out: Path) -> None:
    from sgg.benchmark_results import collect_results
    from sgg.evaluation.report import can_write_report, write_report

    if IS_MAIN_PROCESS:
        print(comparison.render(options.get_default_format()), flush=True)
        path = out / "report.html"
        results, messages = collect_results(out, comparison.results)
        for message in messages:
            logger.info(message)
        write_report(results, path := path if can_write_report(path) else find_unused_path(path))
        logger.info(f"The report is {path}.")


@app.command("demo")
def run_demo(
    out: Annotated[Path, options.create_directory_option("For all outputs.")] = Path("runs/demo"),
    overwrite: options.OverwriteRuns = False,
    device: options.Device = None,
) -> None:
    """Benchmark SGTR, Motifs and FREQ on synthetic images. No dataset is needed."""
    from sgg.benchmark import Benchmark
    from sgg.demo import SETTINGS, open_demo_dataset

    job = Benchmark(open_demo_dataset(out), out, device, overrides=SETTINGS, overwrite=overwrite)
    _report_benchmark(Comparison(job.run()), out)


@app.command("benchmark")
def run_benchmark(
    data: options.Data,
    out: Annotated[Path, options.create_directory_option("The directory for runs and results.")],
    models: Annotated[
        str | None,
        Option(
            metavar="MODEL,...",
            help="Names, FILE.py:Class, finished runs, or all. [default: freq, motifs, ...]",
        ),
    ] = None,
    tasks: Annotated[
        str | None, Option(metavar="T,...", help="[default: all that the dataset supports]")
    ] = None,
    seeds: Annotated[str, Option(metavar="N,...", help="Train each model with each seed.")] = "0",
    preset: options.Preset = "quick",
    detector: options.Detector = None,
    config: options.Config = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="MODEL.KEY=VALUE", help="Override a setting.")
    ] = None,
    costs: options.Costs = False,
    overwrite: options.OverwriteRuns = False,
    device: options.Device = None,
    workers: options.Workers = None,
    cache: options.Cache = True,
    tensorboard: options.TensorBoard = False,
    compile: options.Compile = False,
) -> None:
    """Train and evaluate several models on one detector. Completed runs are reused."""
    from sgg.data_prep.store import open_dataset

    seed_values = options.parse_integers(seeds, "--seeds", "0,1,2", minimum=0)
    dataset = open_dataset(data)
    from sgg.benchmark import Benchmark

    results = Benchmark(
        dataset,
        out,
        device,
        models=options.parse_list(models),
        tasks=[Task.parse(name) for name in options.parse_list(tasks)],
        seeds=seed_values,
        preset=preset,
        overrides=read_overrides(config, overrides or ()),
        detector=detector,
        tensorboard=tensorboard,
        compile=compile,
        overwrite=overwrite,
        cache=cache,
        workers=workers,
    ).run()
    is_comparable = preset.startswith("paper") and is_vg150(dataset.vocabulary)
    names = [str(result.model) for result in results]
    published = load_published_results(names, strict=False) if is_comparable else []
    _report_benchmark(Comparison(results, quoted=published, costs=costs), out)


@app.command("train")
def run_training(
    model: Annotated[str, Argument(help="A name from `sgg models`, or FILE.py:Class.")],
    data: options.Data,
    out: options.NewRun,
    task: Annotated[
        str | None, Option(metavar="T", help="[default: sgdet; predcls without images]")
    ] = None,
    detector: options.Detector = None,
    init: Annotated[
        Path | None, Option(metavar="RUN", help="Fine-tune this run; classes map by name.")
    ] = None,
    preset: options.Preset = "quick",
    seed: options.Seed = 0,
    config: options.Config = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override a setting, such as lr or detr.lr."),
    ] = None,
    resume: options.Resume = False,
    overwrite: options.OverwriteRun = False,
    device: options.Device = None,
    workers: options.Workers = None,
    cache: options.Cache = True,
    tensorboard: options.TensorBoard = False,
    compile: options.Compile = False,
) -> None:
    """Train one model. Without --detector, a detector is fine-tuned first if the task needs one."""
    from sgg.data_prep.store import open_dataset

    dataset = open_dataset(data)
    from sgg.api import build_training_config
    from sgg.training.train import train_model
    from sgg.utils.device import ExecutionConfig

    settings = read_overrides(config, overrides or (), model)
    execution = ExecutionConfig.from_options(device, compile=compile, workers=workers, cache=cache)
    training_config = build_training_config(
        model,
        dataset,
        task=task,
        detector=detector,
        init=init,
        preset=preset,
        seed=seed,
        settings=settings,
    )
    train_model(
        training_config, out, execution, resume=resume, overwrite=overwrite, tensorboard=tensorboard
    )


@app.command("check-head")
def check_head(
    model: Annotated[str, Argument(help="FILE.py:Class, or a name from `sgg models`.")],
    preset: options.Preset = "quick",
    overrides: options.Overrides = None,
    device: options.Device = None,
) -> None:
    """Run contract checks on a predicate head, with synthetic inputs."""
    from sgg.head_checks import HeadChecker
    from sgg.modeling.registry import find_model
    from sgg.utils.device import ExecutionConfig

    entry, failure_count = find_model(model), 0
    settings = entry.resolve_settings(preset, read_overrides(None, overrides or ()))
    checker = HeadChecker(entry, settings, ExecutionConfig.from_options(device).device)
    for name, passed, message in checker.run_checks():
        print(f"{'ok  ' if passed else 'FAIL'}  {name}{message and f': {message}'}")
        failure_count += not passed
    raise typer.Exit(int(failure_count > 0))


@app.command("models")
def list_models(
    model: Annotated[str | None, Argument(help="Show this model's settings.")] = None,
    preset: options.Preset = "quick",
) -> None:
    """List the installed models, or the settings of one."""
    from sgg.modeling.registry import find_model, list_model_names

    if model is None:
        print("\n".join(list_model_names()))
        return
    options.print_settings(find_model(model).resolve_settings(preset, {}))


class CacheAction(StrEnum):
    SHOW = "show"
    CLEAR = "clear"


@app.command("cache")
def manage_cache(action: Annotated[CacheAction, Argument()] = CacheAction.SHOW) -> None:
    """Show or clear the feature cache. SGG_CACHE sets its directory."""
    from sgg.data.feature_cache import FeatureCache

    cache = FeatureCache()
    entries, size = cache.measure_usage()
    if action is CacheAction.CLEAR:
        cache.clear()
    verb = "Removed from" if action is CacheAction.CLEAR else "In"
    print(f"{verb} {cache.directory}: {entries:,} entries, {size / 1e6:,.1f} MB")
