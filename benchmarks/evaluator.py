"""The evaluator"""

import json
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sgbench.file import _single_evaluate

import sgg
from benchmarks import synthetic
from benchmarks.timing import measure_command, measure_seconds, print_header, print_row
from sgg.data_prep.store import write_dataset

SMALL_IMAGE_COUNT = 500


def write_sgbench(directory: Path, data: sgg.Dataset, targets: list, triplets: list[dict]) -> None:
    """Write targets.json and submission.json in sgbench's format."""

    def list_objects(boxes: np.ndarray, labels: np.ndarray, key: str) -> list[dict]:
        return [{"bbox": b, key: c} for b, c in zip(boxes.tolist(), labels.tolist(), strict=True)]

    ground_truth = {
        "predicate_classes": data.vocabulary.predicates,
        "test_image_ids": [t.id for t in targets],
        "data": [
            {
                "image_id": t.id,
                "annotations": list_objects(t.boxes, t.labels, "category_id"),
                "relations": t.relations.tolist(),
            }
            for t in targets
        ],
    }
    images = [
        {
            "id": p["id"],
            "annotation": list_objects(p["boxes"], p["labels"], "category"),
            "triplets": np.column_stack([p["pairs"], p["predicates"]]).tolist(),
        }
        for p in triplets
    ]
    (directory / "targets.json").write_text(json.dumps(ground_truth))
    (directory / "submission.json").write_text(json.dumps({"version": 1, "images": images}))


def compute_pycocotools_ap(targets: list, predictions: list[dict], label_count: int) -> float:
    """Return the box AP over all areas, as `sgg.Evaluator` defines it."""

    def to_records(image: int, boxes: np.ndarray, labels: np.ndarray) -> Iterator[dict]:
        for (x1, y1, x2, y2), label in zip(boxes.tolist(), labels.tolist(), strict=True):
            box = [x1, y1, x2 - x1, y2 - y1]
            yield {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3]}

    annotations = [r for i, t in enumerate(targets) for r in to_records(i, t.boxes, t.labels)]
    detections = [
        record | {"score": score}
        for i, p in enumerate(predictions)
        for record, score in zip(to_records(i, p["boxes"], p["labels"]), p["scores"], strict=True)
    ]
    with redirect_stdout(None):
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(targets))],
            "categories": [{"id": label} for label in range(label_count)],
            "annotations": [r | {"id": id, "iscrowd": 0} for id, r in enumerate(annotations, 1)],
        }
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(detections), "bbox")
        params = evaluator.params
        params.areaRng, params.areaRngLbl = params.areaRng[:1], ["all"]
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return evaluator.stats[0]


def print_timing(image_count: int, label: str, seconds: float, megabytes: float = 0) -> None:
    """Print one row of the table."""
    memory = f"{megabytes:,.0f}" if megabytes else ""
    milliseconds = f"{1e3 * seconds / image_count:.3f}"
    print_row(label, f"{image_count:,}", f"{seconds:.2f}", milliseconds, memory)


def benchmark_calls(vocabulary: sgg.Vocabulary, targets: list, dense: list, triplets: list) -> None:
    """Time `sgg.Evaluator`, sgbench and pycocotools on predictions in memory."""
    arrays = [np.column_stack([p["pairs"], p["predicates"]]) for p in triplets]
    ap_values = []

    def run_evaluator(predictions: list[dict], **options: object) -> sgg.Result:
        evaluator = sgg.Evaluator(vocabulary, **options)
        for target, fields in zip(targets, predictions, strict=True):
            evaluator.update(target, sgg.Prediction(**fields))
        return evaluator.compute()

    def run_sgbench() -> None:
        for t, p, array in zip(targets, triplets, arrays, strict=True):
            relations, size = np.unique(t.relations, axis=0), len(vocabulary.predicates)
            with np.errstate(invalid="ignore"):
                _single_evaluate(
                    t.boxes, t.labels, relations, p["boxes"], p["labels"], array, array, size
                )

    def run_pycocotools() -> None:
        ap_values.append(compute_pycocotools_ap(targets, triplets, len(vocabulary.objects)))

    def run_box_ap() -> None:
        ap_values.append(run_evaluator(triplets, box_ap=True).metrics["box-AP"])

    for label, repeats, workload in (
        ("sgbench in Python, triplets", 2, run_sgbench),
        ("`sgg.Evaluator`, triplets", 3, lambda: run_evaluator(triplets)),
        ("The same, protocol `sgbench`", 3, lambda: run_evaluator(triplets, protocol="sgbench")),
        ("`sgg.Evaluator`, all predicate scores", 3, lambda: run_evaluator(dense)),
        ("pycocotools, box AP", 1, run_pycocotools),
        ("`sgg.Evaluator`, triplets and box AP", 2, run_box_ap),
    ):
        print_timing(len(targets), label, measure_seconds(workload, repeats))
    assert np.ptp(ap_values) < 1e-9, ap_values


def benchmark_commands(
    data: sgg.Dataset, targets: list, dense: list, triplets: list, directory: Path
) -> None:
    """Time `sgg score` and `sgbench` on predictions in files."""

    def time_score(
        label: str, predictions: list[dict], file_name: str, *options: str, copy_count: int = 1
    ) -> None:
        copies, path, data_path = range(copy_count), directory / file_name, directory / "d.h5"
        graphs = [
            sgg.SceneGraph(f"{t.id}-{n}", t.width, t.height, t.boxes, t.labels, t.relations)
            for n in copies
            for t in targets
        ]
        split = sgg.Split.from_graphs(graphs)
        write_dataset(sgg.Dataset(data.name, data.vocabulary, {"test": split}), data_path)
        fields = (p | {"id": f"{p['id']}-{n}"} for n in copies for p in predictions)
        sgg.write_predictions(path, (sgg.Prediction(**p) for p in fields), data.vocabulary)
        command = ("sgg", "score", path, "--data", data_path, "--task", "sgdet", *options)
        print_timing(len(graphs), f"`sgg score`, {label}", *measure_command(*command, repeats=2))

    write_sgbench(directory, data, targets, triplets)
    paths = (directory / "targets.json", directory / "submission.json")
    print_timing(len(targets), "`sgbench` command, triplets", *measure_command("sgbench", *paths))
    time_score("triplets in JSON Lines", triplets, "p.jsonl")
    time_score("triplets in HDF5", triplets, "p.h5")
    time_score("all predicate scores in HDF5", dense, "p.h5")
    if len(targets) > SMALL_IMAGE_COUNT:
        time_score("the same, `--protocol all`", dense, "p.h5", "--protocol", "all")
        time_score("all predicate scores in HDF5", dense, "p.h5", copy_count=10)


def main(directory: Path) -> None:
    print_header("Evaluator", "Images", "Seconds", "ms per image", "Peak MB")
    for count in (SMALL_IMAGE_COUNT, synthetic.VG150_TEST_SIZE):
        data = synthetic.create_dataset({"test": count})
        targets = list(data.split("test"))
        dense = [
            synthetic.create_noisy_prediction(target, data.vocabulary, seed)
            for seed, target in enumerate(targets)
        ]
        triplets = list(map(synthetic.to_triplets, dense))
        benchmark_calls(data.vocabulary, targets, dense, triplets)
        benchmark_commands(data, targets, dense, triplets, directory)
