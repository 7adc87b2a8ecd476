"""Running a detector on the data path, and through the CLI."""

from functools import partial

import torch

import sgg
from sgg.data.dataset import SceneGraphDataset
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.structures.batch import SampleIndex
from sgg.structures.features import Detections
from sgg.utils.device import ExecutionConfig
from tests.model_fixtures import RELEASED, SMALL, as_options


def load_batch(detector, graphs, *names, precision="fp32"):
    """Return one uncached batch of `graphs`, with the features `names`."""
    extractor = FeatureExtractor(detector, ExecutionConfig(cache=False, precision=precision))
    indices = list(map(SampleIndex, range(len(graphs))))
    (batch,) = extractor.iterate_batches(SceneGraphDataset(graphs), names, [indices])
    return batch


def load_images(detector, graph):
    """Return the `ImageBatch` that `detector` receives for `graph`."""
    return load_batch(detector, [graph], "images").features["images"]


def detect_objects(detector, graph):
    """Return the `Detections` of `graph`, as unpadded tensors."""
    parts = load_batch(detector, [graph], "detections").features["detections"]
    return Detections(*(part.unpad()[0] for part in parts))


@torch.no_grad()
def check_batch_independence(detector, graphs):
    """Assert that a two-stage `detector` gives each of `graphs` the result that it gets alone."""
    assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)

    def pool_regions(graphs):  # the maps of images of different shapes are padded
        batch = load_batch(detector, graphs, "encoding")
        mask, maps = batch.targets.mask, batch.features["encoding"]
        return detector.pool_regions(maps, mask.nonzero()[:, 0], batch.targets.boxes[mask], 7)

    assert_close(pool_regions(graphs), torch.cat([pool_regions([graph]) for graph in graphs]))

    def run_pass(images, boxes):  # a GPU gives images of one shape to a single pass
        encoding = detector.encode_inputs(images)
        features = detector.extract_box_features(encoding, boxes)
        parts = (*detector.detect_objects(encoding), detector.classify_boxes(features, boxes))
        return list(zip(*(part.unpad() for part in parts if part), strict=True))

    pair = [graphs[-1], graphs[-1].replace(view=graphs[-1].view._replace(flipped=True))]
    images, boxes = load_batch(detector, pair, "images", "boxes").features.values()
    expected = [run_pass(images[i : i + 1], boxes[i : i + 1])[0] for i in range(2)]
    assert_close(run_pass(images, boxes), expected)


def run_all_tasks(cli, data, out, name, settings):
    """Train the detector `name`, benchmark three models on it, and return the results."""
    cli("train", name, "--data", data, "--out", out / "detector", *as_options(settings))
    options = as_options(SMALL["motifs"], "motifs.")
    options += as_options(SMALL["motifs"] | RELEASED, "motifs-size.")
    models = ("--models", "freq,motifs,motifs-size", "--detector", out / "detector")
    cli("benchmark", "--data", data, "--out", out / "models", *models, *options)
    results = list(map(sgg.Result.load, (out / "models/results").iterdir()))
    assert len(results) == 9 and len({result.detector for result in results} - {None}) == 1
    assert all(
        r.metrics["R@100"] > 0.2 for r in results if (r.task, r.model) == ("predcls", "freq")
    )
    run = sgg.load(out / "models/runs/motifs-seed0", cache=False)
    uncached = run.evaluate(sgg.open_dataset(data), "sgdet")
    stored = sgg.Result.load(out / "models/results/motifs-sgdet-seed0.json")
    assert (uncached.metrics, uncached.per_image) == (stored.metrics, stored.per_image)
    return results
