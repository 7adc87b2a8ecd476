"""Long runs: schedules, interruption and resuming, half precision, distribution, fine-tuning."""

import os
import signal
import socket
import subprocess
import sys
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sgg
from sgg.config.training import Resampling, Schedule
from sgg.data.dataset import SceneGraphDataset
from sgg.data.loader import collate_samples
from sgg.data.sampler import BatchSampler
from sgg.data.transforms import TrainingTransform
from sgg.data_prep.store import write_dataset
from sgg.evaluation.metrics import diagnosis
from sgg.inference import shards, split_predictor
from sgg.modeling.pairwise.model import PairwiseModel
from sgg.modeling.stages import Stage
from sgg.structures.batch import SampleIndex
from sgg.structures.losses import Mean
from sgg.training.trainer import Trainer
from sgg.utils.device import ExecutionConfig
from sgg.utils.weights import read_tensors
from tests.model_fixtures import GATED, SMALL, as_options


class RecordingModel:
    """A model with one weight. `history` has each pass's indices, weight and a random number."""

    device = torch.device("cpu")

    def __init__(self, scores=(), on_step=lambda step: None, **schedule):
        self.module, self.history, self.on_step = torch.nn.Linear(1, 1, bias=False), [], on_step
        self.module.weight.data.zero_()
        validate, schedule = iter(scores).__next__, Schedule(**schedule)
        self.stage = Stage("stub", self.module, self.compute_losses, schedule, validate=validate)

    def compute_losses(self, indices):
        self.history.append((list(indices), self.module.weight.item(), torch.rand(()).item()))
        factor = self.on_step(len(self.history)) or 1
        return {"linear": Mean(-self.module.weight.sum() * len(indices) * factor, len(indices))}

    def train(self, checkpoint_directory=None, load_batches=iter):
        sampler = BatchSampler(np.zeros(8), self.stage.schedule.batch_size, 0, self.stage.name)
        trainer = Trainer(
            self.stage, sampler, load_batches, ExecutionConfig(), checkpoint_directory
        )
        trainer.device = self.device
        trainer.train()
        return self


@pytest.mark.parametrize(("batch_size", "accumulate"), [(1, 1), (8, 1), (8, 3)])
def test_learning_rate_is_independent_of_batch_size(batch_size, accumulate):
    settings = {"optimizer": "sgd", "lr": 0.25, "decay": "milestones", "steps": 1}
    model = RecordingModel(batch_size=batch_size, accumulate=accumulate, **settings).train()
    assert model.module.weight.item() == pytest.approx(0.25)
    # Each micro-batch has a counting pass and a training pass.
    assert len(model.history) == {1: 1, 3: 6}[accumulate]


def test_milestones_and_plateaus_divide_learning_rate_by_ten():
    schedule = Schedule(lr=1, decay="milestones", milestones=(4, 0.75), warm_up=2)
    assert [schedule.compute_learning_rate(step, 8, 0) for step in range(8)] == pytest.approx(
        [0.5, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]
    )
    scores = [0.1, 0.3] + [0.2] * 20
    assert [Schedule(decay="plateau").count_plateaus(scores[:n]) for n in (5, 6, 10, 11)] == [
        0,
        1,
        1,
        2,
    ]
    model = RecordingModel(scores, epochs=50, decay="plateau", keep="best").train()
    assert len(model.history) == 11 and model.module.weight.item() == model.history[2][1]


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_resumed_stage_equals_uninterrupted_stage(tmp_path, signal_name):
    settings = {
        "steps": 6,
        "batch_size": 2,
        "decay": "milestones",
        "milestones": (4,),
        "keep": "best",
        "validate_every": 2,
    }
    expected = RecordingModel([0.1, 0.5, 0.2], **settings).train(tmp_path / "expected")

    def interrupt_training(step):
        if step == 3 and signal_name == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        if step == 4:
            raise SystemExit(137)

    first = RecordingModel([0.1], interrupt_training, **settings)
    with pytest.raises(SystemExit, match="143" if signal_name == "SIGTERM" else "137"):
        first.train(tmp_path / "resumed")
    second = RecordingModel([0.5, 0.2], **settings).train(tmp_path / "resumed")
    saved_step = 3 if signal_name == "SIGTERM" else 2
    assert first.history[:saved_step] + second.history == expected.history
    assert second.module.weight.item() == expected.module.weight.item() == expected.history[4][1]
    paths = [tmp_path / name / "stub.safetensors" for name in ("expected", "resumed")]
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_nan_loss_is_reported_and_preserves_checkpoint(tmp_path):
    model = RecordingModel(on_step=lambda step: np.nan if step >= 3 else 1, batch_size=4)
    with pytest.raises(sgg.InputError, match=r"step 3: the loss 'linear' is nan.*last checkpoint"):
        model.train(tmp_path)
    assert (
        read_tensors(tmp_path / "stub.safetensors")["weights/weight"].item() == model.history[2][1]
    )


def test_resampling_repeats_rare_predicates_and_ignores_frequent_ones():
    boxes, vocabulary = [[0, 0, 9, 9], [5, 5, 20, 20]], sgg.Vocabulary("a", ["frequent", "rare"])
    relations = [[(0, 1, 0)] * 11] * 8 + [[(0, 1, 0)] * 11 + [(1, 0, 1)]]
    split = sgg.Split.from_graphs(
        [sgg.SceneGraph(id, 30, 30, boxes, [0, 0], rows) for id, rows in enumerate(relations)]
    )
    transform = TrainingTransform(split, vocabulary, resampling=Resampling(0.0625, 0.5))
    assert transform.repeat_factors.tolist() == pytest.approx([1] * 8 + [2.5])
    sampler = BatchSampler(np.zeros(9), 1, 0, "stub", np.array([1.5] * 8 + [2]))
    positions = [batch[0].position for batch in islice(sampler.iterate_batches(), 14 * 200)]
    assert np.bincount(positions) / 200 == pytest.approx(sampler.repeat_factors, abs=0.12)
    dataset = SceneGraphDataset(split, sort_by_label=True, transform=transform)
    batch = collate_samples(dataset.__getitems__([SampleIndex(8, seed) for seed in range(200)]))
    fractions = batch.targets.ignored.view(200, 12).float().mean(0)
    assert fractions[:11].mean() == pytest.approx(0.5 * (1 - 1 / 2.5), abs=0.03)
    assert fractions[11] == 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["motifs", "motifs-confidence", "sgtr"])
def test_half_precision_is_finite_with_unseen_classes_and_tiny_boxes(
    data, detector, tmp_path, name, precision
):
    tiny = data.split("train")[:4]
    tiny.boxes[::2, 2:] = tiny.boxes[::2, :2] + 0.01
    vocabulary = sgg.Vocabulary(data.vocabulary.objects, [*data.vocabulary.predicates, "never"])
    overrides = SMALL[name] | {"precision": precision, "epochs": 2}
    dataset = sgg.Dataset("tiny", vocabulary, {"train": tiny})
    sgg.train(name, dataset, tmp_path, settings=overrides, detector=detector, device="cpu")
    assert all(
        value.isfinite().all() for value in read_tensors(tmp_path / "model.safetensors").values()
    )


@pytest.fixture(scope="module")
def val_dataset_path(data, tmp_path_factory):
    """Eleven training images, so that the last batch of five leaves a process idle."""
    splits = {
        "train": data.split("train")[:11],
        "val": data.split("test")[3:],
        "test": data.split("test")[:3],
    }
    path = tmp_path_factory.mktemp("with-val") / "d.h5"
    write_dataset(sgg.Dataset("d", data.vocabulary, splits), path)
    return path


def run_distributed(world_size, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    launcher = f"-m torch.distributed.run --nproc-per-node {world_size} --master-port {port}"
    launcher += " --master-addr 127.0.0.1 -m sgg"
    process = subprocess.run(
        [sys.executable, *launcher.split(), *map(str, arguments), "--device", "cpu"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_distributed_training_and_evaluation_equal_single_process(
    cli, val_dataset_path, detector, tmp_path
):
    settings = {"batch_size": 5, "optimizer": "sgd", "lr": 0.05}
    settings |= {"dropout": 0, "keep": "best", "flip": True}
    command = ("benchmark", "--data", val_dataset_path, "--detector", detector.path)
    command += ("--models", "freq,motifs,sgtr,multigraph")
    for name in ("motifs", "sgtr", "multigraph"):
        sampling = {} if name == "sgtr" else {"max_pairs": 5}
        command += tuple(as_options(SMALL[name] | settings | sampling, f"{name}."))
    table = cli(*command, "--device", "cpu", "--out", tmp_path / "one").out
    accumulate = "--set=multigraph.accumulate=2"
    assert run_distributed(2, *command, accumulate, "--out", tmp_path / "two") == table
    for name in ("motifs", "sgtr", "multigraph"):
        one, two = (
            read_tensors(tmp_path / f"{n}/runs/{name}-seed0/model.safetensors")
            for n in ("one", "two")
        )
        torch.testing.assert_close(one, two, atol=1e-5, rtol=1e-4)

    command = ("eval", tmp_path / "one/runs/motifs-seed0", "--data", val_dataset_path)
    command += ("--task", "sgcls", "--batch-size", 1)
    cli(*command, "--device", "cpu", "--json", tmp_path / "1.json")
    run_distributed(4, *command, "--json", tmp_path / "4.json", "--predictions", tmp_path / "p.h5")
    assert sgg.Result.load(tmp_path / "4.json") == sgg.Result.load(tmp_path / "1.json")
    saved = sgg.read_predictions(tmp_path / "p.h5", sgg.open_dataset(val_dataset_path).vocabulary)
    assert [p.id for p in saved] == ["test-0", "test-1", "test-2"]


def test_validation_requires_split_and_logs_to_tensorboard(
    cli, val_dataset_path, scenes, tiny_detr, tmp_path
):
    options = (
        *as_options(
            tiny_detr | {"keep": "best", "trains": "all", "auxiliary": True, "scales": [64, 80]},
            "detr.",
        ),
        *as_options(SMALL["motifs"] | {"decay": "plateau"}),
    )
    assert (
        "no val split"
        in cli("train", "motifs", "--data", scenes, "--out", tmp_path, *options, fails=True).err
    )
    cli("train", "motifs", "--data", val_dataset_path, "--out", tmp_path, *options, "--tensorboard")
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"]
    assert {"motifs/predicate", "motifs/rate", "motifs/validation", "detr all/validation"} <= set(
        tags
    )


def create_crowded_dataset(image_count):
    rng, graphs = np.random.default_rng(0), []
    for id in range(2 * image_count):
        boxes = np.sort(rng.uniform(0, 99, (80, 2, 2)), 1).reshape(-1, 4)
        graphs.append(sgg.SceneGraph(id, 100, 100, boxes, rng.integers(4, size=80), [(0, 1, 0)]))
    return sgg.Dataset(
        "crowded",
        sgg.Vocabulary("abcd", "xyz"),
        {
            "train": sgg.Split.from_graphs(graphs[:image_count]),
            "test": sgg.Split.from_graphs(graphs[image_count:]),
        },
    )


def test_interrupted_evaluation_resumes_only_with_same_weights(tmp_path, monkeypatch):
    data, calls, predict = create_crowded_dataset(12), [], PairwiseModel.predict
    run = sgg.train(GATED, data, tmp_path / "run", settings={"steps": 1, "hidden": 4}, device="cpu")
    expected = run.evaluate(data, "predcls", batch_size=2)
    monkeypatch.setattr(split_predictor, "SHARD_SIZE", 4)
    monkeypatch.setattr(shards, "MIN_SAVE_SECONDS", 0)

    def evaluate_and_count_batches(stop_at=None):
        def count_calls(*arguments):
            calls.append(None)
            if len(calls) == stop_at:
                raise KeyboardInterrupt
            return predict(*arguments)

        calls.clear()
        monkeypatch.setattr(PairwiseModel, "predict", count_calls)
        return run.evaluate(data, "predcls", batch_size=2), len(calls)

    with pytest.raises(KeyboardInterrupt):
        evaluate_and_count_batches(stop_at=6)
    assert evaluate_and_count_batches() == (expected, 2)
    with pytest.raises(KeyboardInterrupt):
        evaluate_and_count_batches(stop_at=6)
    run.model.head.out.bias.data += 1
    assert evaluate_and_count_batches()[1] == 6
    assert not list(run.extractor.cache.directory.glob("predictions-*"))


def test_evaluation_memory_is_independent_of_image_count(tmp_path, monkeypatch):
    monkeypatch.setattr(split_predictor, "SHARD_SIZE", 8)
    monkeypatch.setattr(diagnosis, "GALLERY_SIZE", 8)  # both sizes fill the report's gallery
    small, large, peaks = create_crowded_dataset(24), create_crowded_dataset(240), []
    sgg.train("freq", small, tmp_path, device="cpu")
    for data in (small, small, large):
        tracemalloc.start()
        sgg.load(tmp_path).evaluate(data, "predcls", batch_size=8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_fine_tuning_transfers_shared_classes(cli, data, train, tmp_path):
    old, names = train("motifs", trained_bias=True, embedding=4), data.vocabulary
    vocabulary = sgg.Vocabulary(["crate", "ball", "cube", "kite"], ["inside", "over", "left of"])
    write_dataset(sgg.Dataset("other", vocabulary, data.splits), tmp_path / "d.h5")
    no_training = as_options({"epochs": 0, "detr.steps": 0})
    command = ("--data", tmp_path / "d.h5", "--init", old.path, "--out", tmp_path / "new")
    output = cli("train", "motifs", *command, *no_training).err
    assert (
        "New classes, whose rows are reset: cube, over" in output and "head.label.weight" in output
    )
    new = sgg.load(tmp_path / "new")
    assert names.objects == ("ball", "crate", "cone", "kite")
    assert new.model.head.label.weight[[0, 1, 3]].equal(old.model.head.label.weight[[1, 0, 3]])
    assert new.model.head.out[1].weight[[0, 2, 3]].equal(old.model.head.out[1].weight[[2, 1, 3]])
    assert new.model.bias.table[0, 1, [0, 3]].equal(old.model.bias.table[1, 0, [2, 3]])
    assert new.model.head.roles.weight.equal(old.model.head.roles.weight)
    new_weight, old_weight = (
        run.detector.network.class_labels_classifier.weight for run in (new, old)
    )
    assert new_weight[[0, 1, 3, 4]].equal(old_weight[[1, 0, 3, 4]])
    assert not new_weight[2].equal(old_weight[2])
    assert "a run of motifs, not of sgtr" in cli("train", "sgtr", *command, fails=True).err


def test_fine_tuning_reuses_detector_of_source_run(data, train, tmp_path):
    old = train("motifs")
    info = sgg.train(
        "motifs", data, tmp_path, settings={"epochs": 1}, init=old.path, device="cpu"
    ).info
    assert info.detector == old.info.detector and info.config.settings["hidden"] == 16


def test_resume_after_divergence_accepts_lower_learning_rate(
    cli, val_dataset_path, tmp_path, monkeypatch
):
    losses, steps = PairwiseModel.losses, []

    def compute_diverging_losses(*arguments):
        steps.append(None)
        return {
            "predicate": losses(*arguments)["predicate"].times(np.nan if len(steps) == 3 else 1)
        }

    monkeypatch.setattr(PairwiseModel, "losses", compute_diverging_losses)
    command = ("train", GATED, "--data", val_dataset_path, "--task", "predcls", "--out", tmp_path)
    assert "--resume" in cli(*command, fails=True).err
    assert "hidden: was 128" in cli(*command, "--resume", "--set", "hidden=4", fails=True).err
    assert "after step 2" in cli(*command, "--resume", "--set", "lr=1e-4").err
    assert sgg.load(tmp_path).info.changed_on_resume == ["lr: was 0.002, now 0.0001"]


def test_init_rejects_ineffective_options(cli, scenes, train, tmp_path):
    options = ("--data", scenes, "--init", train("motifs").path, "--out", tmp_path)
    assert (
        "cannot start the paper"
        in cli("train", "motifs", *options, "--preset=paper", fails=True).err
    )
    assert (
        "would do nothing"
        in cli("train", "motifs", *options, "--set=detr.source=x", fails=True).err
    )
    assert "The detector starts from" in cli("train", "detr", *options, "--set=steps=0").err


def test_deferred_loss_check_preserves_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("sgg.training.trainer.GPU_LOG_INTERVAL", 5)
    monkeypatch.setattr(RecordingModel, "device", torch.device("mps"))  # tensors stay on the CPU
    model = RecordingModel(on_step=lambda step: np.nan if step == 11 else 1, batch_size=1)
    with pytest.raises(sgg.InputError, match="step 11: the loss 'linear' is nan"):
        model.train(tmp_path / "nan")
    saved_weight = read_tensors(tmp_path / "nan/stub.safetensors")["weights/weight"].item()
    assert len(model.history) == 15 and saved_weight == model.history[8][1]

    expected = RecordingModel(batch_size=1, epochs=1).train()
    first = RecordingModel(
        on_step=lambda step: step == 2 and os.kill(os.getpid(), signal.SIGTERM),
        batch_size=1,
        epochs=1,
    )
    with pytest.raises(SystemExit, match="143"):
        first.train(tmp_path)
    assert len(first.history) == 5
    assert (
        first.history + RecordingModel(batch_size=1, epochs=1).train(tmp_path).history
        == expected.history
    )


def test_micro_batches_are_loaded_lazily():
    model, pass_counts = RecordingModel(batch_size=8, accumulate=4, steps=1), []

    def load_batches(index_batches):
        for indices in index_batches:
            pass_counts.append(len(model.history))
            yield indices

    model.train(load_batches=load_batches)
    assert pass_counts == list(range(8))  # in the counting pass, and in the training pass
