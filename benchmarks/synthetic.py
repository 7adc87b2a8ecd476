"""Synthetic inputs. Nothing in the suite was tuned on them."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import sgg

BOX_COUNT, PAIR_COUNT = 30, 100  # of a prediction
FIRST_ID = 5000  # the ids of Visual Genome's four corrupt images are lower
GAINS = {"query": 48, "self_attn.o_proj": 0.1, "encoder_attn.q_proj": 2, "predictor.layers.2": 4}
VG150_TRAIN_SIZE, VG150_TEST_SIZE = 57_723, 26_446


def create_vocabulary(label_count: int, predicate_count: int) -> sgg.Vocabulary:
    """Return a vocabulary of numbered class names."""
    return sgg.Vocabulary(
        tuple(f"thing{index}" for index in range(label_count)),
        tuple(f"verb{index}" for index in range(predicate_count)),
    )


VOCABULARY = create_vocabulary(150, 50)


def generate_graphs(
    count: int,
    mean_boxes: float = 10.6,
    mean_relations: float = 5.76,
    vocabulary: sgg.Vocabulary = VOCABULARY,
    first_id: int = FIRST_ID,
) -> Iterator[sgg.SceneGraph]:
    """Yield random graphs of 500x500 pixels, by default with VG150's mean counts."""
    rng = np.random.default_rng(first_id)
    for image_id in range(first_id, first_id + count):
        box_count = 2 + rng.poisson(mean_boxes - 2)
        relation_count = 1 + rng.poisson(mean_relations - 1)
        origins = rng.integers(300, size=(box_count, 2))
        boxes = np.hstack([origins, origins + rng.integers(10, 200, (box_count, 2))])
        limits = [box_count, box_count - 1, len(vocabulary.predicates)]
        relations = rng.integers(limits, size=(relation_count, 3))
        relations[:, 1] += relations[:, 1] >= relations[:, 0]
        labels = rng.integers(len(vocabulary.objects), size=box_count)
        yield sgg.SceneGraph(image_id, 500, 500, boxes, labels, relations)


def create_image(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """Return smooth noise of `size` (width, height)."""
    pixels = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def create_dataset(
    split_sizes: Mapping[str, int],
    image_directory: Path | None = None,
    size: tuple[int, int] = (800, 600),
    **options: Any,
) -> sgg.Dataset:
    """Return random splits, with a JPEG of `size` for each graph if `image_directory` is set.

    `options` go to `generate_graphs`.
    """

    def attach_image(graph: sgg.SceneGraph) -> sgg.SceneGraph:
        if not image_directory:
            return graph
        image_directory.mkdir(parents=True, exist_ok=True)
        create_image(size, int(graph.id)).save(path := image_directory / f"{graph.id}.jpg")
        boxes = graph.boxes * (size * 2) / 500
        return graph.replace(image=path, width=size[0], height=size[1], boxes=boxes)

    splits = {}
    for number, (name, count) in enumerate(split_sizes.items(), 1):
        graphs = generate_graphs(count, first_id=10**6 * number, **options)
        splits[name] = sgg.Split.from_graphs(list(map(attach_image, graphs)))
    return sgg.Dataset("synthetic", options.get("vocabulary", VOCABULARY), splits)


def create_mixed_dataset(image_count: int, image_directory: Path) -> sgg.Dataset:
    """Return a train split of JPEGs with the common shapes of photographs, a fifth portrait."""
    graphs = []
    for index, graph in enumerate(generate_graphs(image_count)):
        size = (640, (480, 480, 427, 426, 360, 512, 640)[index % 7])[:: 1 if index % 5 else -1]
        image_directory.mkdir(parents=True, exist_ok=True)
        create_image(size, index).save(path := image_directory / f"{index}.jpg")
        boxes = graph.boxes * (size * 2) / graph.width
        graphs.append(graph.replace(image=path, width=size[0], height=size[1], boxes=boxes))
    return sgg.Dataset("synthetic", VOCABULARY, {"train": sgg.Split.from_graphs(graphs)})


def write_drawings(directory: Path, count: int, stroke_count: int = 6) -> None:
    """Write random walks of four classes in the Quick, Draw! format, with two strokes a symbol."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    symbols = [{"label": str(i % 3), "strokes": [i, i + 1]} for i in range(0, stroke_count, 2)]

    def generate_line(label: int) -> str:
        walks = rng.normal(label, 6, (stroke_count, 2, 20)).cumsum(2)
        walks += rng.uniform(0, 255, (stroke_count, 2, 1))
        return json.dumps({"drawing": walks.round().tolist(), "symbols": symbols}) + "\n"

    for label in range(4):
        lines = (generate_line(label) for _ in range(count // 4))
        (directory / f"{label}.ndjson").write_text("".join(lines))


def write_random_detr(directory: Path, backbone: str) -> str:
    """Save a randomly initialised DETR, and return its value for `detr.source`."""
    import torch
    from transformers import DetrConfig, TimmBackboneConfig, logging

    from sgg.modeling.detectors.detr_base import build_network

    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = DetrConfig(
        backbone_config=TimmBackboneConfig(backbone=backbone, out_indices=[1, 2, 3, 4])
    )
    network = build_network(VOCABULARY, config.to_diff_dict())

    def calibrate_norm(norm: Any, inputs: tuple[Any]) -> None:
        """Prevent denormal activations, on which a CPU is much slower."""
        norm.running_var, norm.running_mean = torch.var_mean(inputs[0], (0, 2, 3))

    for module in network.modules():
        if hasattr(module, "running_var"):
            module.register_forward_pre_hook(calibrate_norm)
    with torch.no_grad():
        # With the default initialisation, all queries predict the same box.
        for name, weight in network.named_parameters():
            if weight.ndim == 2:
                gain = next((gain for pattern, gain in GAINS.items() if pattern in name), 1)
                weight.normal_(0, gain * weight.shape[1] ** -0.5)
        network(torch.randn(1, 3, 256, 256))
    network.save_pretrained(directory)
    return str(directory)


def create_untrained_run(model: str, directory: Path, preset: str = "quick") -> sgg.Run:
    """Return a run on a DETR of the preset's size, at 600x800 pixels, with no detection filter."""
    backbone = "resnet101" if preset == "paper" else "resnet50"
    detector_settings = {
        "source": write_random_detr(directory / "source", backbone),
        "steps": 0,
        "short_side": 600,
        "long_side": 1000,
        "min_score": 0,
        "nms": 1,
    }
    settings = {f"detr.{key}": value for key, value in detector_settings.items()}
    settings |= {"steps": 0, "keep": "last", "validate_every": None}
    data = create_dataset({"train": 1}, directory / "images")
    return sgg.train(model, data, directory / "run", preset=preset, settings=settings, device="cpu")


def create_noisy_prediction(target: sgg.SceneGraph, vocabulary: sgg.Vocabulary, seed: int) -> dict:
    """Return `Prediction` fields: jittered ground-truth boxes, and higher scores if related."""
    rng = np.random.default_rng(seed)
    indices = np.arange(BOX_COUNT) % len(target.boxes)
    boxes = target.boxes[indices]
    sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    random_labels = rng.integers(len(vocabulary.objects), size=BOX_COUNT)
    shape = (BOX_COUNT, BOX_COUNT, len(vocabulary.predicates))
    predicate_scores = rng.random(shape, np.float32) ** 4 / 2
    relations = target.relations[target.relations[:, :2].max(1) < BOX_COUNT]
    predicate_scores[tuple(relations.T)] = rng.random(len(relations)) + 0.2
    scores = rng.uniform(0.5, 1, BOX_COUNT).astype(np.float32)
    keys = predicate_scores.max(2) * scores[:, None] * scores * (1 - np.eye(BOX_COUNT))
    pairs = np.column_stack(np.divmod(np.argsort(-keys, axis=None)[:PAIR_COUNT], BOX_COUNT))
    return {
        "id": target.id,
        "boxes": np.float32(boxes + rng.uniform(-0.2, 0.2, (BOX_COUNT, 4)) * sizes),
        "labels": np.where(rng.random(BOX_COUNT) < 0.75, target.labels[indices], random_labels),
        "scores": scores,
        "pairs": pairs,
        "predicate_scores": predicate_scores[tuple(pairs.T)],
    }


def to_triplets(fields: dict) -> dict:
    """Return `Prediction` fields with only the best predicate of each pair."""
    fields = dict(fields)
    predicate_scores = fields.pop("predicate_scores")
    scores = predicate_scores.max(1) * fields["scores"][fields["pairs"]].prod(1)
    return fields | {"predicates": predicate_scores.argmax(1), "triplet_scores": scores}
