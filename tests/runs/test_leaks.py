"""Training images are never scored as val or test."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

import sgg
from sgg.benchmark import Benchmark
from sgg.data_prep.image_digests import compute_image_digests, find_duplicates
from sgg.data_prep.store import write_dataset
from sgg.inference.shards import lock_predictions_file
from sgg.runs.training_images import UNCHECKED_CAVEAT
from tests.model_fixtures import CPU


def make_dataset(data, **splits):
    return sgg.Dataset("other", data.vocabulary, splits)


def remove_images(split):
    return replace(split, image_paths=[""] * len(split))


def train_freq(data, output_directory, **options):
    return sgg.train("freq", data, output_directory, task="predcls", **options)


def remove_lineage(run_directory):
    """Keep only the keys that release 0.3.0 wrote."""
    info = json.loads((run_directory / "run.json").read_text())
    for key in ("lineage", "has_checksums", "trained_recipe", "checksum"):
        del info[key]
    (run_directory / "run.json").write_text(json.dumps(info))


@pytest.fixture
def leaky_data(data):
    """Three of the five test images were training images."""
    train, test = data.split("train"), data.split("test")
    return make_dataset(data, train=train[3:], test=sgg.Split.concatenate([train[:3], test[:2]]))


def test_images_match_by_bytes_or_else_by_size_and_boxes(tmp_path):
    for name, content in {"a": b"1", "copy": b"1", "b": b"2"}.items():
        (tmp_path / name).write_bytes(content)
    boxes = [[0, 0, 5, 5], [1, 2, 3, 4]]

    def compute_digests(*images):
        graphs = [
            sgg.SceneGraph(
                index, width, 9, boxes, [index] * len(boxes), [], name and tmp_path / name
            )
            for index, (name, width, boxes) in enumerate(images)
        ]
        return compute_image_digests(sgg.Split.from_graphs(graphs))

    reference = compute_digests(("a", 9, boxes), (None, 9, []), (None, 7, boxes))
    cases = [
        (("copy", 8, []), True),
        (("b", 9, boxes), False),
        (("b", 7, boxes), True),
        ((None, 9, boxes[::-1]), True),
        ((None, 8, boxes), False),
        ((None, 9, boxes[:1]), False),
        ((None, 9, [[0, 0, 3, 4], [1, 2, 5, 5]]), False),
        ((None, 9, []), False),
    ]
    images, expected = zip(*cases, strict=True)
    assert tuple(find_duplicates(compute_digests(*images), reference)) == expected
    assert reference[0].tolist() == [0x6B86B273FF34FCE1, 0x77B665BF0056BD9E]  # stored in runs


@pytest.mark.parametrize("has_images", [True, False])
def test_eval_rejects_training_images_with_their_count(cli, data, leaky_data, tmp_path, has_images):
    train = data.split("train") if has_images else remove_images(data.split("train"))
    run = train_freq(make_dataset(data, train=train), tmp_path / "run")
    write_dataset(leaky_data, tmp_path / "leaky_data.h5")
    command = ("eval", run.path, "--data", tmp_path / "leaky_data.h5", "--task=predcls")
    assert "3 of the 5 images in the test split" in cli(*command, fails=True).err
    cli(*command, "--split=train")
    assert run.evaluate(tmp_path / "leaky_data.h5", "predcls", split="train").images == 9


def test_ids_that_restart_in_each_split_do_not_overlap(data, tmp_path):
    splits = {
        name: replace(remove_images(split), ids=list(map(str, range(len(split)))))
        for name, split in data.splits.items()
    }
    dataset = make_dataset(data, **splits)
    result = train_freq(dataset, tmp_path).evaluate(dataset, "predcls")
    assert (result.images, result.caveats) == (4, [])


def test_duplicates_of_test_images_are_excluded_from_training(cli, data, leaky_data, tmp_path):
    train, test = data.split("train"), leaky_data.split("test")
    write_dataset(make_dataset(data, train=train, test=test), tmp_path / "d.h5")
    options = ("--data", tmp_path / "d.h5", "--task=predcls")
    assert "3 train images" in cli("train", "freq", *options, "--out", tmp_path / "a").err
    cli("eval", tmp_path / "a", *options)
    assert sgg.load(tmp_path / "a").model.prior.equal(
        train_freq(leaky_data, tmp_path / "b").model.prior
    )
    with pytest.raises(sgg.InputError, match="All 12 images"):
        train_freq(make_dataset(data, train=train, val=train), tmp_path / "c")


def test_training_images_are_inherited_through_init(data, leaky_data, tmp_path):
    source = train_freq(data, tmp_path / "source")
    for name in ("child", "grandchild"):
        source = train_freq(leaky_data, tmp_path / name, init=source.path)
    with pytest.raises(sgg.InputError, match="3 of the 5"):
        source.evaluate(leaky_data, "predcls")


def test_training_images_of_the_detector_are_rejected_before_training(
    data, leaky_data, detector, tmp_path
):
    with pytest.raises(sgg.InputError, match="3 of the 5 images in the test split"):
        Benchmark(leaky_data, tmp_path, CPU, ["freq"], detector=detector).run()
    dataset = make_dataset(data, train=leaky_data.split("train"), val=leaky_data.split("test"))
    options = {"detector": detector.path}
    with pytest.raises(sgg.InputError, match="3 of the 5 images in the val split"):
        sgg.train("motifs", dataset, tmp_path / "run", settings={"keep": "best"}, **options)
    assert not any(tmp_path.iterdir())
    with pytest.raises(sgg.InputError, match="3 of the 5"):
        sgg.train("freq", leaky_data, tmp_path / "run", **options).evaluate(leaky_data, "sgcls")


def test_source_detector_does_not_inherit_training_images_of_its_model(data, detector, tmp_path):
    test_as_train = make_dataset(data, train=data.split("test"))
    source = sgg.train("freq", test_as_train, tmp_path / "source", detector=detector.path)
    run = sgg.train("freq", data, tmp_path / "run", detector=source.path)
    assert run.evaluate(data, "predcls").images == 4


def test_run_without_digests_is_checked_by_its_fingerprint(data, leaky_data, tmp_path):
    train_freq(data, tmp_path)
    remove_lineage(tmp_path)
    run = sgg.load(tmp_path)
    assert run.evaluate(data, "predcls").caveats == []
    assert run.evaluate(leaky_data, "predcls").caveats == [UNCHECKED_CAVEAT]
    with pytest.raises(sgg.InputError, match="12 of the 12"):
        run.evaluate(make_dataset(data, test=data.split("train")), "predcls")
    with pytest.raises(sgg.InputError, match="3 of the 5"):
        train_freq(data, tmp_path, resume=True).evaluate(leaky_data, "predcls")


@pytest.mark.parametrize("name", ["model", "detector"])
def test_zeroed_weights_without_a_checksum_are_rejected(data, detector, tmp_path, name):
    path = tmp_path / "run"
    train_freq(data, path) if name == "model" else shutil.copytree(detector.path, path)
    remove_lineage(path)
    sgg.load(path)
    file = path / f"{name}.safetensors"
    save_file({key: value * 0 for key, value in load_file(file).items()}, file)
    with pytest.raises(sgg.InputError, match=f"{name}.safetensors is damaged"):
        sgg.load(path)


def test_weights_rewritten_without_their_checksum_are_rejected(data, tmp_path):
    file = train_freq(data, tmp_path / "run").path / "model.safetensors"
    save_file({key: value * 0 for key, value in load_file(file).items()}, file)
    with pytest.raises(sgg.InputError, match="its checksum is missing"):
        sgg.load(file.parent)
    with pytest.raises(sgg.InputError, match="its checksum is missing"):
        train_freq(data, tmp_path / "child", init=file.parent)


def test_concurrent_evaluation_into_one_file_is_rejected(data, tmp_path):
    run, file = train_freq(data, tmp_path / "run"), tmp_path / "out/p.h5"
    with lock_predictions_file(file), pytest.raises(sgg.InputError, match="Another evaluation"):
        run.evaluate(data, "predcls", save_to=file)
    run.evaluate(data, "predcls", save_to=file)
    assert list(file.parent.iterdir()) == [file]
