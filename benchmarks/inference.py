"""From an image to its graph"""

from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from torch import nn

import sgg
from benchmarks.synthetic import VOCABULARY, create_dataset, create_image, create_untrained_run
from benchmarks.timing import (
    Workload,
    format_seconds,
    measure_seconds,
    measure_statement,
    print_header,
    print_row,
)
from sgg.baselines.motifs import head, inputs
from sgg.data.dataset import SceneGraphDataset
from sgg.inference.split_predictor import PendingPredictions
from sgg.integrations.onnx_export import export_onnx
from sgg.modeling.detectors.faster_rcnn import FasterRcnn
from sgg.modeling.detectors.stub import StubDetector
from sgg.modeling.entity_builder import EntityBuilder
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.modeling.registry import build_head_spec, find_model
from sgg.structures.batch import SampleIndex
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import ExecutionConfig

BOX_COUNT, FEATURE_DIM = 80, 3328  # the default detector's feature dimension
REPEATS = 5


class WideStubDetector(StubDetector):
    """Repeats its box features up to `FEATURE_DIM`."""

    feature_dim = FEATURE_DIM

    def extract_box_features(self, encoding: object, boxes: PaddedTensor) -> PaddedTensor:
        features = super().extract_box_features(encoding, boxes)
        return features.map_values(lambda values: values.tile(FEATURE_DIM // values.shape[-1]))


def create_head_workload(
    name: str, preset: str, detector: sgg.Detector, image_directory: Path
) -> Workload:
    """Return a call that ranks all pairs of `BOX_COUNT` boxes, from their detector features."""
    (graph,) = create_dataset({"test": 1}, image_directory, mean_boxes=2 * BOX_COUNT).split("test")
    graph = graph.replace(
        boxes=graph.boxes[:BOX_COUNT], labels=graph.labels[:BOX_COUNT], relations=[]
    )
    entry = find_model(name)
    needs = entry.get_needs(settings := entry.resolve_settings(preset))
    model = entry.build_model(build_head_spec(VOCABULARY, needs, detector), settings).eval()
    extractor = FeatureExtractor(detector, ExecutionConfig(cache=False))
    builder = EntityBuilder(detector, needs, len(VOCABULARY.objects), sgg.Task.SGCLS)
    dataset = SceneGraphDataset([graph])
    (batch,) = extractor.iterate_batches(dataset, builder.feature_names, [[SampleIndex(0)]])
    entities = builder.build_entities(batch)

    @torch.no_grad()
    def predict_pairs() -> list[sgg.Prediction]:
        return PendingPredictions(model.predict(entities), batch).collect_predictions()

    return predict_pairs


def create_paper_workload(image_directory: Path, *, reference: bool) -> Workload:
    """With `reference`, compute as the release does: all ordered pairs in one unoptimised batch."""
    if reference:
        head.PAIR_CHUNK_SIZE, sgg.WideLinear.forward = BOX_COUNT**2, nn.Linear.forward

        def compute_union_features(self: inputs.UnionFeatures, pairs: sgg.Pairs) -> torch.Tensor:
            masks = inputs.compute_box_masks(*pairs.ends(pairs.entities.boxes))
            return self.layers(pairs.union_crops() + self.masks(masks))

        inputs.UnionFeatures.forward = compute_union_features
    detector = FasterRcnn(len(VOCABULARY.objects), backbone="vgg16", short_side=600, long_side=800)
    return create_head_workload("motifs", "paper", detector, image_directory)


def create_baseline() -> Workload:
    """Return a pass of transformers' own DETR-R50 at 600x800."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", attn_implementation="eager"
    )
    return torch.no_grad()(partial(network, torch.randn(1, 3, 600, 800)))


def measure_with_baseline(workload: Workload, baseline: Workload, repeats: int) -> list[str]:
    """Return both medians and their ratio. The two alternate, since the machine's speed drifts."""
    workload()
    samples = [(measure_seconds(workload), measure_seconds(baseline)) for _ in range(repeats)]
    medians = [median(times) for times in zip(*samples, strict=True)]
    return [*map(format_seconds, medians), f"{medians[0] / medians[1]:.2f}"]


def main(directory: Path) -> None:
    baseline = create_baseline()

    def compare_with_baseline(label: str, workload: Workload) -> None:
        print_row(label, *measure_with_baseline(workload, baseline, REPEATS))

    print_header("Workload", "Seconds", "One DETR pass, s", "Ratio")
    for name, preset in (("multigraph", "quick"), ("sgtr", "paper")):
        run = create_untrained_run(name, directory / name, preset)
        assert run.predict(create_image((800, 600))).top(), "an empty graph would skip work"
        export_onnx(run, onnx_path := directory / f"{name}.onnx")
        for runtime, model in (("torch", run), ("ONNX Runtime", sgg.OnnxRun(onnx_path, threads=1))):
            for size in ((800, 600), (4000, 3000)):
                create_image(size).save(path := directory / "image.jpg")
                label = f"`{name}`, {size[0]}x{size[1]} JPEG, {runtime}"
                compare_with_baseline(
                    label, lambda model=model, path=path: model.predict(path).top()
                )
    detector = WideStubDetector(len(VOCABULARY.objects))
    for name in ("multigraph", "motifs"):
        workload = create_head_workload(name, "quick", detector, directory)
        compare_with_baseline(f"`{name}` head, {BOX_COUNT} boxes", workload)

    print_header(f"Motifs `paper` head, {BOX_COUNT} boxes", "Seconds", "Peak MB")
    for label, reference in (("Pair by pair", True), ("Optimised", False)):
        setup = (
            "from benchmarks.inference import *; "
            f"workload = create_paper_workload(Path(), reference={reference})"
        )
        print_row(label, *measure_statement(setup, "workload()", directory).cells)
