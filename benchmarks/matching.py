"""An SGTR `paper` step of 24 images, with random tensors in place of the networks"""

from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import synthetic
from benchmarks.timing import measure_seconds, print_header, print_row
from sgg.data.dataset import FeatureRequest, SceneGraphDataset
from sgg.data.loader import collate_samples
from sgg.data_prep.task import Task
from sgg.modeling.entity_builder import EntityBuilder
from sgg.modeling.sgtr.assembling import build_detected_nodes
from sgg.modeling.sgtr.losses import LossConfig, compute_sgtr_losses
from sgg.modeling.sgtr.network import PredicateNodes
from sgg.structures.batch import SampleIndex
from sgg.structures.boxes import from_cxcywh
from sgg.structures.entities import Queries
from sgg.structures.losses import sum_losses
from sgg.utils.device import CPU, HostTransfer

BATCH_SIZE, LAYERS, PREDICATE_QUERIES, ENTITY_QUERIES, LABELS, PREDICATES = 24, 6, 180, 100, 150, 50
REPEATS = 7


def main(directory: Path, device: torch.device = CPU) -> None:
    split = synthetic.create_dataset({"train": BATCH_SIZE}, directory / "images").split("train")
    dataset = SceneGraphDataset(split, request=FeatureRequest(("images",)))
    samples = dataset.__getitems__(list(map(SampleIndex, range(BATCH_SIZE))))
    batch = replace(collate_samples(samples), features={}).to(device)

    def sample_uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, device=device, requires_grad=True)

    shape = (LAYERS, BATCH_SIZE, PREDICATE_QUERIES)
    outputs = [sample_uniform(2, *shape, dim) for dim in (2, LABELS + 1, 4)]
    logits = sample_uniform(*shape, PREDICATES)
    entity_logits, entity_boxes = (
        sample_uniform(LAYERS, BATCH_SIZE, ENTITY_QUERIES, dim) for dim in (LABELS + 1, 4)
    )
    probs, boxes = entity_logits[-1].detach().softmax(-1)[..., :-1], entity_boxes[-1].detach()
    entities = EntityBuilder(None, (), LABELS, Task.SGDET).build_entities(batch)
    nodes = build_detected_nodes(entities, Queries(boxes, probs, from_cxcywh(boxes).clamp(0, 1)))

    def compute_loss() -> None:
        rounds = PredicateNodes(logits, outputs[0], outputs[1], from_cxcywh(outputs[2]))
        layers = list(zip(entity_logits, from_cxcywh(entity_boxes), strict=True))
        loss = sum_losses(compute_sgtr_losses(rounds, nodes, batch.targets, LossConfig(), layers))
        HostTransfer([loss]).wait()

    collation = measure_seconds(lambda: collate_samples(samples), REPEATS)
    total = measure_seconds(compute_loss, REPEATS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        profiled = measure_seconds(compute_loss)
    operators = sum(event.self_cpu_time_total for event in profiler.key_averages()) / 1e6
    print_header(f"Part, on {device}", "ms")
    print_row("Collation, with pixels", f"{1000 * collation:.1f}")
    print_row("Costs, matching and losses", f"{1000 * total:.1f}")
    print_row("Of those, outside torch's operators", f"{1000 * (profiled - operators):.1f}")
