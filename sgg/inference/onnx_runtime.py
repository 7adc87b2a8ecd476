"""Inference with a file that `sgg export` wrote, without torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from PIL import Image

from sgg.data_prep.checksums import compute_checksum
from sgg.data_prep.errors import InputError, check_version
from sgg.data_prep.files import compute_file_digest, translate_read_errors
from sgg.data_prep.graph import Prediction, SceneGraph
from sgg.data_prep.images import ResizeLimits, read_image, resize_image
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.inference.image_predictor import ImagePredictor
from sgg.inference.postprocessing import find_first_occurrences

VERSION, METADATA_KEY = 1, "sgg"
INPUTS, OUTPUTS = ("pixels", "size"), ("boxes", "labels", "scores", "triplets", "triplet_scores")
INSTALL_HINT = "The ONNX packages are missing: pip install onnx onnxruntime onnxscript"
# A protobuf `metadata_props` entry with the key `sgg_checksum`, up to its 16-byte value.
CHECKSUM_ENTRY = b"\x72\x20\x0a\x0csgg_checksum\x12\x10"


def append_checksum(path: Path) -> None:
    """Append a metadata entry with the checksum of all preceding bytes to the ONNX file."""
    with path.open("r+b") as file:
        file.write(CHECKSUM_ENTRY + compute_checksum(file.read()).encode())


def _verify_checksum(path: Path, content: bytes) -> None:
    start = content.rfind(CHECKSUM_ENTRY)
    checksum = content[start + len(CHECKSUM_ENTRY) :]
    if start >= 0 and checksum != compute_checksum(memoryview(content)[:start]).encode():
        raise InputError(
            f"{path} is damaged or was edited: it does not match its checksum. Export it again, "
            "or delete its metadata key sgg_checksum to keep a deliberate edit."
        )


class Metadata(msgspec.Struct, kw_only=True):
    format_version: int = VERSION
    model: str
    vocabulary: Vocabulary
    short_side: int
    long_side: int
    rounding: Literal["nearest", "half-up", "floor"] = "nearest"


class OnnxRun(ImagePredictor):
    """The `predict` interface of a run, on ONNX Runtime. It supports SGDet only."""

    def __init__(self, path: str | Path, threads: int = 0) -> None:
        """Load the file `path`. If `threads` is 0, ONNX Runtime chooses the thread count."""
        try:
            import onnxruntime
        except ImportError:
            raise InputError(INSTALL_HINT) from None
        self.path, options = Path(path), onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        with translate_read_errors(self.path):
            content = self.path.read_bytes()
        _verify_checksum(self.path, content)
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            metadata_json = self._session.get_modelmeta().custom_metadata_map[METADATA_KEY]
            version = int(msgspec.json.decode(metadata_json)["format_version"])
        except Exception:  # ONNX Runtime's errors have no common base
            raise InputError(f"{path} is truncated, or is not a file of `sgg export`.") from None
        check_version(path, version, VERSION)
        self._metadata = msgspec.json.decode(metadata_json, type=Metadata)

    def __repr__(self) -> str:
        return f"OnnxRun({self._metadata.model!r} in {str(self.path)!r})"

    @property
    def vocabulary(self) -> Vocabulary:
        return self._metadata.vocabulary

    @property
    def fingerprint(self) -> str:
        return compute_file_digest(self.path)[:16]

    def check_task(self, task: Task) -> None:
        if task is not Task.SGDET:
            raise InputError(f"{self.path} does not accept boxes. Use the run directory instead.")

    def _predict_images(
        self, images: Sequence[Image.Image], graphs: Sequence[SceneGraph], task: Task
    ) -> list[Prediction]:
        decoded = images or (read_image(graph.image) for graph in graphs if graph.image)
        return list(map(self._predict_image, decoded, (graph.id for graph in graphs)))

    def _predict_image(self, image: Image.Image, image_id: str) -> Prediction:
        metadata = self._metadata
        limits = ResizeLimits(metadata.short_side, metadata.long_side, rounding=metadata.rounding)
        pixels = resize_image(image, limits)
        inputs = np.asarray(pixels), np.array(image.size, np.float32)
        boxes, labels, scores, triplets, triplet_scores = self._session.run(
            OUTPUTS, dict(zip(INPUTS, inputs, strict=True))
        )
        indices = find_first_occurrences(triplets[:, :2])
        return Prediction(
            id=image_id,
            boxes=boxes,
            labels=labels,
            scores=scores,
            pairs=triplets[indices, :2],
            predicates=triplets[indices, 2],
            triplet_scores=triplet_scores[indices],
        )
