"""Export of a run as one ONNX graph from pixels to ranked triplets, traced from the torch code."""

import logging
import warnings
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import write_atomically
from sgg.data_prep.task import Task
from sgg.inference import onnx_runtime
from sgg.inference.postprocessing import MAX_CANDIDATES
from sgg.modeling.detectors.base import QueryDetector
from sgg.modeling.feature_extractor import compute_feature
from sgg.runs.run import Run
from sgg.structures.boxes import select_top_indices
from sgg.structures.entities import Entities
from sgg.structures.grids import get_grid_sizes
from sgg.structures.images import ImageBatch
from sgg.structures.padded import PaddedTensor
from sgg.utils.logging import logger

OPSET = 18
EXPORTER_LOGGERS = ("torch.onnx", "onnxscript", "onnx_ir")


class _ExportedPipeline(nn.Module):
    """The detector and the relation model, for one image and without data-dependent branches."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.detector: Any = run.detector
        self.model: Any = run.model
        self.uses_queries = "queries" in run.needs

    def forward(self, pixels: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        """Map resized uint8 `pixels` [H, W, 3] and the original width and height `size` [2].

        Returns:
            Boxes [N, 4], labels [N], scores [N], triplets [T, 3] and triplet scores [T].
        """
        detector, features = self.detector, {"images": ImageBatch(pixels[None])}
        specs = detector.get_feature_specs()

        def get_feature(name: str) -> Any:
            return compute_feature(name, specs, features)

        if self.uses_queries:
            names = (name for name in detector.get_query_inputs("none") if name != "metadata")
            inputs = {name: get_feature(name) for name in names}
            feature_map, queries = detector.compute_queries(inputs, "none")
            queries.input_sizes = get_grid_sizes(features["images"]).float()
            entities = _build_entities(queries.boxes, queries.label_probs, size)
            entities.feature_map, entities.queries = feature_map, queries
            nodes, rows, probs, mask = self.model.predict_triplets(entities)
            indices = mask[0].nonzero()[:, 0]
            triplets, probs, node_scores = rows[0, indices], probs[0, indices], nodes.scores[0]
        else:
            candidates = map(get_feature, specs["detections"].inputs)
            boxes, label_probs, valid_mask = detector.rank_candidates(*candidates)
            entities = _build_entities(boxes, label_probs, size)
            # The graph cannot branch, so it always has a pair. Placeholder entities score 0.
            entities.mask = valid_mask | (torch.arange(valid_mask.shape[1]) < 2)
            pooled = detector.extract_box_features(get_feature("encoding"), PaddedTensor(boxes))
            entities.features = pooled.to_half().values.float()  # rounded as in the data path
            relations = self.model.predict(entities)
            pairs, (probs, predicates) = relations.pairs, relations.predicate_scores.max(1)
            probs = probs if relations.mask is None else probs * relations.mask
            triplets = torch.stack([pairs.subject, pairs.object, predicates], 1)
            nodes, node_scores = pairs.entities, (pairs.entities.scores * valid_mask)[0]
        scores = probs * node_scores[triplets[:, 0]] * node_scores[triplets[:, 1]]
        top = select_top_indices(scores, MAX_CANDIDATES)
        return nodes.pixel_boxes[0], nodes.labels[0], node_scores, triplets[top], scores[top]


def _build_entities(boxes: Tensor, label_probs: Tensor, size: Tensor) -> Entities:
    scores, labels = label_probs.max(-1)
    return Entities(
        mask=torch.ones_like(labels, dtype=torch.bool),
        sizes=size[None],
        pixel_boxes=boxes * size.tile(2),
        boxes=boxes,
        labels=labels,
        label_probs=label_probs,
        scores=scores,
        features=boxes[..., :0],
        boxes_given=False,
        labels_given=False,
    )


def _translate_stable_sort(
    values: Any, *, stable: bool = True, dim: int = -1, descending: bool = False
) -> Any:
    """Translate `aten.sort.stable` to ONNX's TopK, which is always stable."""
    from onnxscript import opset18 as op

    length = op.Gather(op.Shape(values), op.Constant(value_ints=[dim]))
    return op.TopK(values, length, axis=dim, largest=descending)


def trace_run(run: Run) -> torch.export.ExportedProgram:
    """Trace the run's detector and model, with a dynamic image height and width."""
    example = torch.zeros(331, 457, 3, dtype=torch.uint8), torch.tensor([457.0, 331.0])
    dynamic_shapes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC), None
    pipeline = _ExportedPipeline(run).eval().requires_grad_(False)
    return torch.export.export(pipeline, example, dynamic_shapes=dynamic_shapes)


def export_onnx(run: Run, path: Path) -> None:
    """Write `run` to the ONNX file `path`, or raise `InputError` if it cannot be exported."""
    name, detector = run.info.config.model, run.detector
    if not getattr(run.model, "supports_onnx", False):
        raise InputError(
            f"{run.path} is a run of {name}, which does not support ONNX export. Of the built-in "
            "models, sgtr and multigraph do."
        )
    run.check_task(Task.SGDET)
    if not (detector and isinstance(detector, QueryDetector)):
        raise InputError(f"{run.path} has another detector than the original DETR.")
    if not find_spec("onnxscript"):
        raise InputError(onnx_runtime.INSTALL_HINT)

    logger.info(f"Tracing {name} and its detector, which takes a minute or two.")
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), ExitStack() as stack:
        for exporter_logger in map(logging.getLogger, EXPORTER_LOGGERS):
            stack.callback(exporter_logger.setLevel, exporter_logger.level)
            exporter_logger.setLevel(logging.ERROR)
        program = torch.onnx.export(
            trace_run(run),
            input_names=onnx_runtime.INPUTS,
            output_names=onnx_runtime.OUTPUTS,
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.sort.stable: _translate_stable_sort},
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
    short_side, long_side, _, rounding = detector.resize_limits
    metadata = onnx_runtime.Metadata(
        model=name,
        vocabulary=run.vocabulary,
        short_side=short_side,
        long_side=long_side,
        rounding=rounding,
    )
    program.model.metadata_props[onnx_runtime.METADATA_KEY] = msgspec.json.encode(metadata).decode()
    with write_atomically(path) as temporary_path:
        program.save(temporary_path, external_data=False)
        onnx_runtime.append_checksum(temporary_path)
