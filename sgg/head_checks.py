"""The contract checks of `sgg check-head`. Each raises `CheckError` with the likely cause."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch

from sgg.config.settings import Settings
from sgg.data.dataset import Sample, SceneGraphDataset
from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction, SceneGraph
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.evaluator import Evaluator
from sgg.inference.split_predictor import PendingPredictions
from sgg.modeling.base import RelationModel
from sgg.modeling.detectors.stub import StubDetector
from sgg.modeling.entity_builder import EntityBuilder
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.modeling.pairwise.model import PairwiseModel
from sgg.modeling.registry import ModelEntry, build_head_spec
from sgg.modeling.source_code import format_model_error
from sgg.structures.batch import Batch, SampleIndex
from sgg.structures.entities import Entities
from sgg.structures.losses import sum_losses
from sgg.utils.device import ExecutionConfig, set_seed
from sgg.utils.weights import load_weights, read_tensors, write_tensors

VOCABULARY = Vocabulary(tuple(f"label {n}" for n in range(12)), ("on", "under", "near", "has"))
OVERFIT_STEPS, OVERFIT_LR, OVERFIT_RECALL = 300, 3e-3, 0.75
TIMED_BOX_COUNT, TOLERANCE = 80, 2e-3


class CheckError(InputError):
    """A head has failed a check."""


def _make_graph(
    id: str, labels: Sequence[int], width: int = 160, height: int = 128, overlapping: bool = False
) -> SceneGraph:
    rng, count = np.random.default_rng([len(labels), *labels]), len(labels)
    corners = np.sort(rng.random((count, 2, 2)), 1).reshape(-1, 4)
    if overlapping:
        corners = (corners + np.array([0, 0, 1, 1])) / 2
    relations = [(box, box + 1, rng.integers(4)) for box in range(count - 1)]
    return SceneGraph(id, width, height, corners * ([width, height] * 2), labels, relations)


# These boxes overlap, so that a head that prunes distant pairs can still learn the relations.
TRAIN = [_make_graph(str(n), range(4 * n, 4 * n + 4), overlapping=True) for n in range(3)]
EMPTY, SMALL = _make_graph("none", []), _make_graph("small", [3, 7], 96, 96)
LARGE = _make_graph("large", [0, 5, 5, 9, 2, 11, 4], 224, 160)


class UnsortedDataset(SceneGraphDataset):
    """Preserves each graph's box order. Sorting would hide a head's dependence on that order."""

    def load_annotations(self, index: SampleIndex) -> Sample:
        graph = self.graphs[index.position]
        return Sample(graph, np.arange(len(graph.boxes)), index.seed, None, 0)


class HeadChecker:
    """Checks a model on synthetic graphs. The order matters: later checks use trained weights."""

    def __init__(self, entry: ModelEntry, settings: Settings, device: torch.device) -> None:
        self.needs = entry.get_needs(settings)
        if entry.is_detector or entry.is_one_stage or "queries" in self.needs:
            raise InputError(
                f"{entry.name} needs real images. Try it with `sgg train --set steps=2`."
            )
        self.entry, self.settings, self.device = entry, settings, device
        self.detector = StubDetector(len(VOCABULARY.objects)).to(device)
        self.extractor = FeatureExtractor(self.detector, ExecutionConfig(device, cache=False))

    def run_checks(self) -> Iterator[tuple[str, bool, str]]:
        """Yield each check's name, whether it passed, and a message. No global RNG is advanced."""
        checks: dict[str, Callable[[], str | None]] = {
            "builds": self._check_construction,
            "empty and one-box images": self._check_degenerate_images,
            "gradients": self._check_gradients,
            "a tiny overfit": self._check_overfitting,
            "repeatable predictions": self._check_determinism,
            "batch independence": self._check_batch_independence,
            "box-order independence": self._check_order_independence,
            "half precision": self._check_half_precision,
            "save and load": self._check_serialization,
            "cost per image": self._measure_latency,
        }
        devices = [] if self.device.type == "cpu" else [self.device]
        for name, check in checks.items():
            try:
                with torch.random.fork_rng(devices, device_type=self.device.type):
                    set_seed(0, self.device)
                    passed, message = True, check() or ""
            except Exception as error:  # any exception from the head fails the check
                passed, message = False, format_model_error(error)
            yield name, passed, message
            if name == "builds" and not passed:
                return

    def _build_model(self, seed: int, detector: StubDetector | None) -> RelationModel:
        set_seed(seed, self.device)
        spec = build_head_spec(VOCABULARY, self.needs, detector)
        return self.entry.build_model(spec, self.settings).to(self.device)

    def _prepare_model(self, detector: StubDetector | None) -> RelationModel:
        """The priors are fitted without `TRAIN`'s relations, so only the head can learn those."""
        model = self._build_model(0, detector)
        graph = TRAIN[0].replace(relations=[(0, 3, predicate) for predicate in range(4)])
        with torch.no_grad():
            model.prepare(Split.from_graphs([graph]), detector)
        return model

    def _load_inputs(
        self, graphs: Sequence[SceneGraph], task: Task, has_images: bool = True
    ) -> tuple[Entities, Batch]:
        builder = EntityBuilder(self.detector, self.needs, len(VOCABULARY.objects), task)
        builder = builder if has_images else replace(builder, detector=None)
        dataset, indices = UnsortedDataset(graphs), [SampleIndex(i, i) for i in range(len(graphs))]
        (batch,) = self.extractor.iterate_batches(dataset, builder.feature_names, [indices])
        return builder.build_entities(batch), batch

    def _compute_loss(self, graphs: Sequence[SceneGraph], task: Task) -> torch.Tensor:
        entities, batch = self._load_inputs(graphs, task)
        loss = sum_losses(self.model.train().losses(entities, batch.targets))
        if not loss.isfinite():
            raise CheckError(
                f"The {task.heading} loss is {loss.item()} for images of "
                f"{batch.targets.counts.tolist()} boxes. Look for a mean or softmax over an empty "
                "axis, a division by 0, or a logarithm of 0."
            )
        return loss

    @torch.no_grad()
    def _predict_graphs(
        self, graphs: Sequence[SceneGraph], task: Task, model: RelationModel | None = None
    ) -> list[Prediction]:
        entities, batch = self._load_inputs(graphs, task)
        relations = (model or self.model).eval().predict(entities)
        if not relations.predicate_scores.isfinite().all():
            raise CheckError(
                f"{task.heading} scores are not finite. Does padding reach a softmax or a division?"
            )
        return PendingPredictions(relations, batch).collect_predictions()

    def _check_construction(self) -> str:
        self.model = self._prepare_model(self.detector)
        self._predict_graphs(TRAIN, Task.SGCLS)
        size = f"{sum(p.numel() for p in self.model.parameters()):,} parameters"
        if "feature_map" in self.needs:
            return f"{size}; it needs images"
        try:
            entities, _ = self._load_inputs(TRAIN, Task.PREDCLS, has_images=False)
            self._prepare_model(None).eval().predict(entities)
        except Exception:  # feature dimensions are then 0, and `guessed_probs` is None
            return f"{size}; it needs images"
        return f"{size}; it also runs without images"

    def _check_degenerate_images(self) -> None:
        one_box, unrelated = _make_graph("one", [1]), LARGE.replace(relations=[])
        zero_area = SMALL.replace(boxes=[[5, 5, 5, 5], [9, 9, 9.01, 9.01]])
        for task in (Task.PREDCLS, Task.SGCLS):
            for graphs in ([EMPTY], [one_box], [unrelated], [EMPTY, one_box, zero_area, LARGE]):
                self._predict_graphs(graphs, task)
                if self.model.learns:
                    self._compute_loss(graphs, task)
        for self.detector.max_detections in (0, 1, 6):
            self._predict_graphs([SMALL], Task.SGDET)
            if self.settings.get("sgdet_epochs"):
                self._compute_loss([SMALL], Task.SGDET)

    def _check_gradients(self) -> str | None:
        if not self.model.learns:
            return "it has no gradient-based training"
        self.model.zero_grad()
        for task in (Task.PREDCLS, Task.SGCLS):
            self._compute_loss([*TRAIN, EMPTY, LARGE], task).backward()
        gradients = {name: p.grad for name, p in self.model.named_parameters() if p.requires_grad}
        for name, gradient in gradients.items():
            if gradient is not None and not gradient.isfinite().all():
                raise CheckError(
                    f"The gradient of {name} is not finite. Look for a square root or a norm of 0."
                )
        if names := [name for name, gradient in gradients.items() if gradient is None][:4]:
            raise CheckError(f"No gradient reaches {', '.join(names)}. Is it unused, or detached?")
        return None

    def _check_overfitting(self) -> str:
        if not self.model.learns:
            return "it has no gradient-based training"
        self._require_logits()
        optimizer = torch.optim.Adam(self.model.parameters(), OVERFIT_LR)
        for step in range(1, OVERFIT_STEPS + 1):
            optimizer.zero_grad()
            self._compute_loss(TRAIN, Task.SGCLS if step % 5 == 0 else Task.PREDCLS).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            optimizer.step()
            if step % 20 == 0:
                predictions = self._predict_graphs(TRAIN, Task.PREDCLS)
                result = Evaluator(VOCABULARY, "predcls").score_split(
                    Split.from_graphs(TRAIN), predictions
                )
                if (recall := result.metrics["R@20"] or 0) >= OVERFIT_RECALL:
                    return f"R@20 is {100 * recall:.0f} after {step} steps"
        raise CheckError(
            f"After {OVERFIT_STEPS} steps on 3 images, R@20 on them is {100 * recall:.0f}. Does it "
            'return logits, with "no relation" last? Are its inputs indexed by `pairs`?'
        )

    @torch.no_grad()
    def _require_logits(self) -> None:
        if isinstance(self.model, PairwiseModel):
            head, (entities, _) = self.model.head.eval(), self._load_inputs(TRAIN, Task.PREDCLS)
            output = head(entities, head.select_pairs(entities))
            rows = getattr(output, "logits", output)
            if len(rows) and (rows >= 0).all() and ((rows.sum(1) - 1).abs() < TOLERANCE).all():
                raise CheckError("It returns probabilities. Return logits: leave out the softmax.")

    def _check_determinism(self) -> None:
        _require_equal(
            self._predict_graphs([LARGE], Task.SGCLS)[0],
            self._predict_graphs([LARGE], Task.SGCLS)[0],
            "Two predictions for one image differ, which also fails the checks below. Use "
            "randomness only if `self.training`; `F.dropout` needs `training=self.training`.",
        )

    def _check_batch_independence(self) -> None:
        for task in Task.of_graphs():
            _require_equal(
                self._predict_graphs([SMALL], task)[0],
                self._predict_graphs([LARGE, SMALL], task)[1],
                f"In {task.heading}, an image's output depends on its batch. Mask the padding with "
                "`entities.mask`, and index with `pairs.image` too.",
            )

    def _check_order_independence(self) -> None:
        order = np.array([3, 0, 6, 1, 5, 2, 4])
        shuffled = LARGE.replace(boxes=LARGE.boxes[order], labels=LARGE.labels[order], relations=[])
        for task in (Task.PREDCLS, Task.SGCLS):
            expected, actual = (self._predict_graphs([g], task)[0] for g in (LARGE, shuffled))
            actual.pairs, actual.scores = order[actual.pairs], actual.scores[order.argsort()]
            _require_equal(
                expected,
                actual,
                f"In {task.heading}, reordering the boxes changes the output. Sort them by a "
                "property of each box, such as its centre, before processing them as a sequence.",
            )

    def _check_half_precision(self) -> None:
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(self.device.type, dtype):
                self._predict_graphs([SMALL, LARGE], Task.SGCLS)
                loss = self._compute_loss([SMALL, LARGE], Task.SGCLS) if self.model.learns else None
            if loss is not None:
                loss.backward()

    def _check_serialization(self) -> None:
        with TemporaryDirectory() as directory:
            write_tensors(file := Path(directory, "model.safetensors"), self.model.state_dict())
            load_weights(loaded := self._build_model(1, self.detector), read_tensors(file), file)
        _require_equal(
            self._predict_graphs([LARGE], Task.SGCLS)[0],
            self._predict_graphs([LARGE], Task.SGCLS, loaded)[0],
            "The reloaded model predicts differently. Keep its state in parameters and buffers, "
            "and its layers in an nn.ModuleList.",
        )

    def _measure_latency(self) -> str:
        self.detector.max_detections, durations = TIMED_BOX_COUNT, []
        for _ in range(3):
            start_time = perf_counter()
            self._predict_graphs([LARGE], Task.SGDET)
            durations.append(perf_counter() - start_time)
        return f"{1000 * min(durations):.0f} ms for {TIMED_BOX_COUNT} boxes on {self.device}"


def _to_dense_scores(p: Prediction) -> np.ndarray:
    """Return the score of every triplet and of every box, as one flat array."""
    scores = np.zeros((len(p.boxes), len(p.boxes), len(VOCABULARY.predicates)))
    if p.predicate_scores is None:
        np.maximum.at(scores, (*p.pairs.T, p.predicates), p.triplet_scores)  # type: ignore[arg-type]
    else:
        scores[tuple(p.pairs.T)] = p.predicate_scores
    return np.append(scores, p.scores)


def _require_equal(expected: Prediction, actual: Prediction, message: str) -> None:
    first, second = _to_dense_scores(expected), _to_dense_scores(actual)
    if first.shape != second.shape or np.abs(first - second).max() > TOLERANCE:
        raise CheckError(message)
