"""Training and scoring several models, seeds and tasks on one dataset and one detector."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sgg.benchmark_results import (
    GIVEN_RUN_PREFIX,
    get_result_name,
    remove_dependent_results,
    remove_replaced_results,
    remove_results,
    to_file_name,
)
from sgg.config.settings import Settings, group_by_model
from sgg.data.dataset import SceneGraphDataset
from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.image_digests import compute_split_files_digest
from sgg.data_prep.images import require_images
from sgg.data_prep.task import Task
from sgg.data_prep.validation.limits import check_box_counts
from sgg.evaluation.result import Cost, Result
from sgg.modeling.base import IMAGE_NEEDS
from sgg.modeling.registry import ModelEntry, find_model, get_registered_model, list_model_names
from sgg.runs.directory import RunDirectory
from sgg.runs.metadata import RunInfo
from sgg.runs.run import Run, load_run
from sgg.training.config import (
    SourceRun,
    TrainingConfig,
    TrainingOptions,
    can_detect_objects,
    lacks_imported_detector,
    parse_detector_option,
    resolve_config,
    resolve_model_settings,
    select_detector,
    supports_needs,
)
from sgg.training.train import load_trained_run, train_model
from sgg.utils.device import ExecutionConfig

MODELS = ("freq", "freq-overlap", "motifs", "sgtr")
MODELS_WITHOUT_IMAGES = ("freq", "freq-overlap", "motifs")
MODELS_FOR_INK = ("freq", "motifs", "multigraph")
SPLIT, EVERY_MODEL = "test", "*"


@dataclass
class Benchmark:
    """Trains each model once per seed, and scores it on each task. Finished work is reused.

    A model with `sampling=sgb` is trained once per seed and task, as in Scene-Graph-Benchmark.

    Attributes:
        models: Names, files, or finished runs, which are only scored. By default, the standard
            models that the dataset supports.
        tasks: By default, all that the dataset supports.
        overrides: Settings, with keys of the form `model.key`.
        detector: A run or a detector's name. By default, the detector of each model's preset.
    """

    data: Dataset
    output_directory: Path
    device: str | torch.device | None = None
    models: Sequence[str] = ()
    tasks: Sequence[Task] = ()
    seeds: Sequence[int] = (0,)
    preset: str = "quick"
    overrides: Settings = field(default_factory=dict)
    detector: SourceRun | str | Path | None = None
    overwrite: bool = False
    cache: bool = True
    tensorboard: bool = False
    compile: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        self._execution = ExecutionConfig.from_options(
            self.device, compile=self.compile, workers=self.workers, cache=self.cache
        )
        self._run_on_main = self._execution.distributed.run_on_main
        self._detector = parse_detector_option(self.detector)
        self._given_runs = [
            name
            for name in dict.fromkeys(self.models)
            if name not in ("all", *list_model_names()) and Path(name).is_dir()
        ]
        if not self.models:
            defaults = MODELS if self.data.split("train").has_images else MODELS_WITHOUT_IMAGES
            self.models = MODELS_FOR_INK if self.data.is_ink else defaults
        if {*self.models} == {*self._given_runs}:  # they need no train split
            self._can_detect = self.data.split(SPLIT).has_images
        else:
            freq = get_registered_model("freq")
            self._can_detect = can_detect_objects(self._create_options(freq))
        if "all" in self.models:
            names = [*filter(self._supports_model, list_model_names()), *self.models]
            self.models = [name for name in dict.fromkeys(names) if name != "all"]
        self.tasks = self.tasks or (Task.of_graphs() if self._can_detect else [Task.PREDCLS])

    def _supports_model(self, name: str) -> bool:
        entry = get_registered_model(name)
        if entry.is_detector or entry.is_one_stage or self.preset not in entry.presets:
            return False
        needs = _get_needs(options := self._create_options(entry))
        if lacks_imported_detector(options):
            return False
        has_inputs = self._can_detect or set(needs).isdisjoint(IMAGE_NEEDS)
        return has_inputs and supports_needs(select_detector(options), needs)

    def _create_options(self, entry: ModelEntry, **fields: Any) -> TrainingOptions:
        detector = None if entry.is_one_stage else self._detector
        options = TrainingOptions(entry, self.data, preset=self.preset, detector=detector)
        return replace(options, **fields)

    def run(self) -> list[Result]:
        """Return a result for each given run and task, and then each model, seed and task."""
        configs, detector_configs, overrides = self._plan_runs()
        results = [r for name in self._given_runs for r in self._score_run(name, overrides[name])]
        sources = {}
        for config in detector_configs:
            self._train_run(config)
            sources[config.entry.name] = SourceRun.from_path(self._get_run_path(config))
        configs = [self._resolve_first_stage(config, sources) for config in configs]
        for config in configs:
            self._find_run(config)  # a conflict stops the benchmark before any model trains
        self._run_on_main(partial(remove_results, self.output_directory, self._has_outdated_data))

        cached_detectors = set[str]()
        for first_stage in configs:
            finished, row_fingerprint = dict[Task, Result](), None
            for config, tasks in self._iterate_stages(first_stage):
                info = self._train_run(config)
                # Every stage gets the first stage's fingerprint, so that a table joins them.
                row_fingerprint = row_fingerprint or info.compute_cross_task_fingerprint(
                    reads_features=bool(config.needs)
                )
                finished |= self._run_on_main(partial(self._load_results, config, info, tasks))
                if not (missing := [t for t in self.tasks if t in tasks and t not in finished]):
                    continue
                run = load_trained_run(config, self._get_run_path(config), self._execution)
                if (
                    run.detector
                    and (name := config.detector_plan.entry.name) not in cached_detectors
                ):
                    self._cache_test_features(run, configs, name)
                    cached_detectors.add(name)
                for task in missing:
                    result = finished[task] = run.evaluate(self.data, task, split=SPLIT)
                    result.cross_task_fingerprint = row_fingerprint
                    result.cost = Cost(info.training_seconds or 0, run.ms_per_image)
                    self._run_on_main(partial(result.save, self._get_result_path(config, task)))
            results += [finished[task] for task in self.tasks]
        return results

    def _score_run(self, path: str, overrides: Settings) -> Iterator[Result]:
        """Yield the results of a finished run, for the tasks that it was trained for."""
        run = load_run(RunDirectory(path), self._execution, overrides)
        trained_task = run.info.trained_task
        if not (tasks := [task for task in self.tasks if trained_task in (None, task)]):
            raise InputError(f"{path} was trained for {trained_task}. Add that to --tasks.")
        prefix = f"{GIVEN_RUN_PREFIX}{to_file_name(path)}-{_hash_text(str(run.path.resolve()))}"
        self._run_on_main(partial(remove_replaced_results, self.output_directory, prefix, run.info))
        name = f"{prefix}-{_hash_text(run.fingerprint)}"
        for task in tasks if trained_task else [t for t in tasks if t in run.tasks] or tasks:
            file = self.output_directory / "results" / f"{name}-{task}.json"
            result = self._run_on_main(partial(_load_if_exists, file))
            if not (result and self._has_current_data(result)):
                result = run.evaluate(self.data, task, split=SPLIT)
                result.cost = Cost(run.info.training_seconds or 0, run.ms_per_image)
                self._run_on_main(partial(result.save, file))
            yield result

    def _plan_runs(self) -> tuple[list[TrainingConfig], list[TrainingConfig], dict[str, Settings]]:
        """Validate all options. Return the configurations of the models and of the shared
        detectors, and each name's overrides."""
        entries = [find_model(name) for name in self.models if name not in self._given_runs]
        for name in (entry.name for entry in entries if entry.is_detector):
            raise InputError(f"{name} is a detector. Pass it as --detector, not in --models.")
        if len({to_file_name(entry.name) for entry in entries}) < len(entries):
            raise InputError("Two of the models have the same name. Rename one file or class.")
        detectors = {
            entry.name: select_detector(self._create_options(entry))
            for entry in entries
            if not entry.is_one_stage
        }
        detector_names = [detector.name for detector in detectors.values()]
        overrides = self._group_overrides(entries, detector_names)
        all_options = [
            self._create_options(
                entry,
                overrides=overrides[entry.name],
                detector_overrides=overrides[detectors[entry.name].name]
                if entry.name in detectors
                else {},
            )
            for entry in entries
        ]
        needs = {options.entry.name: set(_get_needs(options)) for options in all_options}
        if not self._can_detect:
            self._check_without_images(needs)
        # One run serves every task, so PredCls alone is trained only if no detector is adapted.
        adapts = (
            set(self.tasks) != {Task.PREDCLS}
            or (self._can_detect and any({"queries", "guesses"} & n for n in needs.values()))
            or any((self.output_directory / "runs" / name).exists() for name in detector_names)
        )
        configs = [
            resolve_config(replace(options, task=Task.SGDET if adapts else Task.PREDCLS, seed=seed))
            for options in all_options
            for seed in self.seeds
        ]
        self._check_test_split(configs)
        if isinstance(self._detector, SourceRun) or not adapts:
            return configs, [], overrides
        detector_configs = []
        for entry in dict.fromkeys(detectors.values()):
            preset = self.preset if self.preset in entry.cls.presets else "quick"
            options = TrainingOptions(
                entry, self.data, None, preset, overrides=overrides[entry.name]
            )
            detector_configs.append(resolve_config(options))
        return configs, detector_configs, overrides

    def _group_overrides(
        self, entries: list[ModelEntry], detector_names: list[str]
    ) -> dict[str, Settings]:
        names = [*self.models, *detector_names, EVERY_MODEL]
        overrides = group_by_model(self.overrides, names, None)
        for key, value in overrides[EVERY_MODEL].items():
            matches = [e.name for e in entries if key in e.resolve_settings(self.preset)]
            matches += [
                path
                for path in self._given_runs
                if key in RunDirectory(path).read_info().config.settings
            ]
            if not matches:
                raise InputError(f"None of the models has a setting {key!r}.")
            for name in matches:
                overrides[name].setdefault(key, value)
        return overrides

    def _check_without_images(self, needs: dict[str, set[str]]) -> None:
        for name in (name for name in needs if needs[name] & set(IMAGE_NEEDS)):
            raise InputError(
                f"{name} needs images, and {self.data.name} has none. Import it with --images, or "
                "omit that model."
            )
        if set(self.tasks) != {Task.PREDCLS}:
            raise InputError(f"{self.data.name} has no images, so the only task is predcls.")

    def _check_test_split(self, configs: list[TrainingConfig]) -> None:
        split, error_context = self.data.split(SPLIT), f"The {SPLIT} split of {self.data.name}"
        if set(self.tasks) != {Task.SGDET}:
            check_box_counts(split, error_context)
        if any(config.detector_plan.reads_images for config in configs):
            require_images(split, error_context)
        for config in configs:
            config.check_overlap(SPLIT)

    def _resolve_first_stage(
        self, config: TrainingConfig, sources: dict[str, SourceRun]
    ) -> TrainingConfig:
        """Attach the shared detector. A model that fine-tunes for SGDet first trains for SGCls."""
        options = config.options
        if not config.entry.is_one_stage and (
            source := sources.get(config.detector_plan.entry.name)
        ):
            options = replace(options, detector=source, detector_overrides={})
        if config.run_config.trains_per_task:
            options = replace(options, task=self.tasks[0])
        elif options.task is Task.SGDET and config.run_config.settings.get("sgdet_epochs"):
            options = replace(options, task=Task.SGCLS)
        return config if options is config.options else resolve_config(options)

    def _iterate_stages(self, first: TrainingConfig) -> Iterator[tuple[TrainingConfig, list[Task]]]:
        """Yield each run of a model with its tasks. Train each before requesting the next."""
        if first.run_config.trains_per_task:
            for task in dict.fromkeys(self.tasks):
                yield resolve_config(replace(first.options, task=task)), [task]
            return
        if (options := first.options).task is not Task.SGCLS:
            yield first, Task.of_graphs()
            return
        yield first, [Task.PREDCLS, Task.SGCLS]
        if Task.SGDET in self.tasks:
            init = SourceRun.from_path(self._get_run_path(first))
            options = replace(options, init=init, overrides=options.overrides | {"epochs": 0})
            yield resolve_config(replace(options, task=Task.SGDET)), [Task.SGDET]

    def _cache_test_features(self, run: Run, configs: list[TrainingConfig], detector: str) -> None:
        """Cache what every model on `detector` reads for every task, in one pass."""
        all_needs = {
            config.needs
            for config in configs
            if config.detector_plan.entry.name == detector and not config.entry.is_one_stage
        }
        builders = [replace(run.create_builder(t), needs=n) for t in self.tasks for n in all_needs]
        names = sorted({name for builder in builders for name in builder.feature_names})
        dataset = SceneGraphDataset(self.data.split(SPLIT))
        run.extractor.populate_cache(dataset, names, "Caching test features")

    def _find_run(self, config: TrainingConfig) -> RunInfo | None:
        directory, policy = RunDirectory(self._get_run_path(config)), config.reuse_policy
        find_run = partial(directory.find_resumable_run, config.run_config, policy)
        return self._run_on_main(partial(find_run, resume=True, overwrite=self.overwrite))

    def _train_run(self, config: TrainingConfig) -> RunInfo:
        existing_run, path = self._find_run(config), self._get_run_path(config)
        if not (existing_run and existing_run.fingerprint):
            self._run_on_main(
                partial(remove_dependent_results, self.output_directory, RunDirectory(path))
            )
        flags = {"resume": True, "overwrite": self.overwrite, "tensorboard": self.tensorboard}
        return train_model(config, path, self._execution, **flags)

    def _load_results(
        self, config: TrainingConfig, info: RunInfo, tasks: list[Task]
    ) -> dict[Task, Result]:
        """Return the stored results of this run on this data. Remove those of a replaced run."""
        results, fingerprints = {}, (info.fingerprint, info.recipe_fingerprint)
        for task in tasks:
            if (file := self._get_result_path(config, task)).exists():
                result = Result.load(file)
                matches = (result.task, result.split, result.protocol) == (task, SPLIT, "standard")
                if (result.run_fingerprint, result.recipe_fingerprint) != fingerprints:
                    file.unlink()
                elif matches and self._has_current_data(result):
                    results[task] = result
        return results

    def _has_outdated_data(self, result: Result) -> bool:
        is_comparable = (result.dataset, result.split) == (self.data.name, SPLIT)
        return is_comparable and not self._has_current_data(result)

    def _has_current_data(self, result: Result) -> bool:
        if result.dataset_fingerprint != self.data.fingerprint:
            return False
        digest = result.photos_fingerprint
        return not digest or digest == compute_split_files_digest(self.data.split(SPLIT))

    def _get_run_path(self, config: TrainingConfig) -> Path:
        name, options = config.entry.name, config.options
        if not config.entry.is_detector:
            task_suffix = "" if options.task is Task.SGDET else f"-{options.task}"
            name = f"{to_file_name(name)}{task_suffix}-seed{options.seed}"
        return self.output_directory / "runs" / name

    def _get_result_path(self, config: TrainingConfig, task: Task) -> Path:
        name = get_result_name(config.entry.name, task, config.options.seed)
        return self.output_directory / "results" / name


def _load_if_exists(file: Path) -> Result | None:
    return Result.load(file) if file.exists() else None


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _get_needs(options: TrainingOptions) -> tuple[str, ...]:
    return options.entry.get_needs(resolve_model_settings(options))
