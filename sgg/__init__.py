"""SGG Suite: train, run and score scene-graph models.

Each public name is imported on first use, so that scoring never waits for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sgg.api import train as train
    from sgg.api import train_sketch as train_sketch
    from sgg.checkpoints.importing import import_checkpoint as import_checkpoint
    from sgg.config.settings import Count as Count
    from sgg.config.settings import Fraction as Fraction
    from sgg.config.settings import Whole as Whole
    from sgg.data_prep.dataset import Dataset as Dataset
    from sgg.data_prep.dataset import Split as Split
    from sgg.data_prep.errors import InputError as InputError
    from sgg.data_prep.graph import Prediction as Prediction
    from sgg.data_prep.graph import SceneGraph as SceneGraph
    from sgg.data_prep.images import ResizeLimits as ResizeLimits
    from sgg.data_prep.store import open_dataset as open_dataset
    from sgg.data_prep.task import Task as Task
    from sgg.data_prep.vocabulary import Vocabulary as Vocabulary
    from sgg.evaluation.evaluator import Evaluator as Evaluator
    from sgg.evaluation.predictions import read_predictions as read_predictions
    from sgg.evaluation.predictions import write_predictions as write_predictions
    from sgg.evaluation.report import write_report as write_report
    from sgg.evaluation.result import Result as Result
    from sgg.evaluation.scoring import score_file as score_file
    from sgg.inference.graph import Graph as Graph
    from sgg.inference.graph import Triplet as Triplet
    from sgg.inference.onnx_runtime import OnnxRun as OnnxRun
    from sgg.integrations.detectron2 import Detectron2Evaluator as Detectron2Evaluator
    from sgg.integrations.detectron2 import register_detectron2 as register_detectron2
    from sgg.modeling.base import HeadSpec as HeadSpec
    from sgg.modeling.base import RelationModel as RelationModel
    from sgg.modeling.base import Relations as Relations
    from sgg.modeling.detectors.base import Detector as Detector
    from sgg.modeling.pairwise.bias import TrainedBias as TrainedBias
    from sgg.modeling.pairwise.head import SGB_RECIPE as SGB_RECIPE
    from sgg.modeling.pairwise.head import HeadOutput as HeadOutput
    from sgg.modeling.pairwise.head import PredicateHead as PredicateHead
    from sgg.modeling.priors import count_triplets as count_triplets
    from sgg.modeling.registry import register as register
    from sgg.modeling.stages import Stage as Stage
    from sgg.modeling.wide_linear import WideLinear as WideLinear
    from sgg.modeling.word_vectors import glove_files as glove_files
    from sgg.modeling.word_vectors import start_from_glove as start_from_glove
    from sgg.runs.run import Run as Run
    from sgg.runs.run import load as load
    from sgg.runs.sketch_run import load_sketch as load_sketch
    from sgg.structures.boxes import enclosing as enclosing
    from sgg.structures.boxes import iou as iou
    from sgg.structures.boxes import suppressed_by_class as suppressed_by_class
    from sgg.structures.entities import Entities as Entities
    from sgg.structures.entities import Truth as Truth
    from sgg.structures.features import Detections as Detections
    from sgg.structures.features import FeatureSpec as FeatureSpec
    from sgg.structures.images import ImageBatch as ImageBatch
    from sgg.structures.losses import Mean as Mean
    from sgg.structures.losses import full_precision as full_precision
    from sgg.structures.padded import PaddedTensor as PaddedTensor
    from sgg.structures.pairs import Pairs as Pairs

_EXPORTS = {
    "sgg.data_prep.dataset": ("Dataset", "Split"),
    "sgg.data_prep.errors": ("InputError",),
    "sgg.data_prep.graph": ("Prediction", "SceneGraph"),
    "sgg.data_prep.images": ("ResizeLimits",),
    "sgg.data_prep.store": ("open_dataset",),
    "sgg.data_prep.task": ("Task",),
    "sgg.data_prep.vocabulary": ("Vocabulary",),
    "sgg.evaluation.evaluator": ("Evaluator",),
    "sgg.evaluation.predictions": ("read_predictions", "write_predictions"),
    "sgg.evaluation.report": ("write_report",),
    "sgg.evaluation.result": ("Result",),
    "sgg.evaluation.scoring": ("score_file",),
    "sgg.structures.boxes": ("enclosing", "iou", "suppressed_by_class"),
    "sgg.structures.losses": ("Mean", "full_precision"),
    "sgg.modeling.word_vectors": ("glove_files", "start_from_glove"),
    "sgg.modeling.detectors.base": ("Detector",),
    "sgg.modeling.stages": ("Stage",),
    "sgg.modeling.wide_linear": ("WideLinear",),
    "sgg.structures.features": ("Detections", "FeatureSpec"),
    "sgg.structures.images": ("ImageBatch",),
    "sgg.structures.padded": ("PaddedTensor",),
    "sgg.api": ("train", "train_sketch"),
    "sgg.checkpoints.importing": ("import_checkpoint",),
    "sgg.modeling.registry": ("register",),
    "sgg.structures.entities": ("Entities", "Truth"),
    "sgg.modeling.base": ("HeadSpec", "RelationModel", "Relations"),
    "sgg.structures.pairs": ("Pairs",),
    "sgg.modeling.pairwise.bias": ("TrainedBias",),
    "sgg.modeling.pairwise.head": ("SGB_RECIPE", "HeadOutput", "PredicateHead"),
    "sgg.inference.graph": ("Graph", "Triplet"),
    "sgg.inference.onnx_runtime": ("OnnxRun",),
    "sgg.runs.sketch_run": ("load_sketch",),
    "sgg.modeling.priors": ("count_triplets",),
    "sgg.runs.run": ("Run", "load"),
    "sgg.config.settings": ("Count", "Fraction", "Whole"),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)
# These need detectron2, so `import *` omits them.
_MODULE_BY_NAME |= dict.fromkeys(
    ("Detectron2Evaluator", "register_detectron2"), "sgg.integrations.detectron2"
)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'sgg' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULE_BY_NAME[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
