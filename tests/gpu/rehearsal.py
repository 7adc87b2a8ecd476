"""Run every model on the simulated GPU, and print what was seen as JSON."""

import json
import logging
import sys
from pathlib import Path

import torch

import sgg
from benchmarks import gpu, synthetic
from sgg.modeling.detectors.detr import Detr
from sgg.training.trainer import Trainer
from tests.gpu.simulated import simulate_device, waits
from tests.model_fixtures import build_entities

directory, detr = Path(sys.argv[1]), json.loads(sys.argv[2]) | {"head_epochs": 2}
step_waits, pass_sizes, report = {}, [], {"models": {}, "recognisers": {}, "waits": {}}
run_step, extract_maps = Trainer.run_step, Detr.extract_backbone_maps


def record_step(trainer, *arguments):
    start = len(waits)
    run_step(trainer, *arguments)
    step_waits[trainer.stage.name] = waits[start:]  # of the last step, when every image is cached


def record_pass(detector, images, **options):
    pass_sizes.append(len(images))
    return extract_maps(detector, images, **options)


Trainer.run_step, Detr.extract_backbone_maps = record_step, record_pass
logging.getLogger("sgg").setLevel(logging.ERROR)
with simulate_device() as device:
    for label, error in gpu.compare_models(directory, device, detr):
        report["models"][label], report["waits"][label] = error, dict(step_waits)
        step_waits.clear()
    report["recognisers"] = dict(gpu.compare_recognisers(directory / "sketch", device))

    run = sgg.load(directory / "runs/sgtr", device=device, cache=False)
    graphs = list(synthetic.create_dataset({"test": 4}, directory / "wide").split("test"))
    (graphs[1],) = synthetic.create_dataset({"test": 1}, directory / "tall", (300, 500)).split(
        "test"
    )
    pass_sizes.clear()
    batched = list(run.predict_split(sgg.Split.from_graphs(graphs), "sgdet"))
    report["passes"] = list(pass_sizes)
    single = run.predict_split(sgg.Split.from_graphs(graphs), "sgdet", 1)
    report["batching"] = max(
        gpu.compute_score_error(*pair, same_pairs=False)
        for pair in zip(single, batched, strict=True)
    )
    entities = build_entities(run, graphs[:1], sgg.Task.PREDCLS)
    entities.mask[:, 2:] = torch.zeros((), dtype=torch.bool, device=device)
    report["edited"] = [*entities.counts.tolist(), len(sgg.Pairs.all(entities))]
print(json.dumps(report))
