"""The commands and snippets of the README and the guides, as they are written.

Each page runs from the top, on synthetic files with the names that it uses. The detector is tiny,
each training stage is limited to one step, and a stored file replaces the ONNX export.
"""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

import sgg
from benchmarks.timing import REPOSITORY_ROOT
from sgg import demo
from sgg.cli import app
from sgg.config.training import Schedule
from sgg.data_prep.export import export_dataset
from sgg.data_prep.store import write_dataset
from sgg.modeling.detectors.detr import Detr
from tests.evaluation import test_external_formats as external
from tests.modeling.sketch.conftest import build_flowchart, doodles, flowcharts  # noqa: F401

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
# These need Visual Genome, or detectron2. Their commands are parsed, and not run.
PARSE_ONLY_PAGES = ("reproduction.md", "results.md")
STORED_ONNX_PATH = REPOSITORY_ROOT / "tests/stored/version-1/photos/sgtr.onnx"
SETUP_PREFIXES = ("make ", "source ", "pip ", "micromamba ", "env/bin/", "python -m benchmarks")


def parse_steps(page):
    """Yield each command's arguments, or a snippet's code."""
    for language, text in re.findall(
        r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
    ):
        if language == "python":
            yield text
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if not line.startswith(SETUP_PREFIXES):
                arguments = shlex.split(line.partition(" > ")[0], comments=True)
                yield arguments[arguments.index("sgg") + 1 :]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_options_and_links_exist(page):
    for arguments in (step for step in parse_steps(page) if isinstance(step, list)):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        valid_options = {
            name for option in command.params for name in option.opts + option.secondary_opts
        }
        assert {argument for argument in arguments if argument.startswith("--")} <= valid_options
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.fixture(scope="module")
def minimal_training(tiny_detr):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(Detr.presets, "quick", Detr.presets["quick"] | tiny_detr | {"min_score": 0})
        patch.setattr(Schedule, "count_steps", lambda schedule, _: int(schedule.epochs != 0))
        patch.setattr(demo, "IMAGE_COUNTS", {"train": 4, "test": 2})
        patch.setattr(
            "sgg.integrations.onnx_export.export_onnx",
            lambda _, path: shutil.copy(STORED_ONNX_PATH, path),
        )
        yield


@pytest.fixture(scope="module")
def workspace(minimal_training, data, doodles, flowcharts, tmp_path_factory):  # noqa: F811
    """A directory with the files that the pages assume."""
    directory, test = tmp_path_factory.mktemp("workspace"), data.split("test")
    subset = replace(
        data, splits={"train": data.split("train")[:4], "val": test[2:], "test": test[:2]}
    )
    for name in ("D", "my-dataset"):
        write_dataset(subset, directory / name)
    for name in ("photos/1.jpg", "holiday/1.jpg", "new-photos/1.jpg", "one-more.jpg", "photo.jpg"):
        (directory / name).parent.mkdir(exist_ok=True)
        Image.open(test[0].image).save(directory / name)
    shutil.copytree(REPOSITORY_ROOT / "examples", directory / "examples")

    (directory / "mine/images").mkdir(parents=True)
    graphs = []
    for index, graph in enumerate(data.split("train")):
        Image.open(graph.image).save(
            path := directory / f"mine/images/{'yard' * (index + 1)}-01.jpg"
        )
        graphs.append(graph.replace(image=path))
    export_dataset(
        replace(data, splits={"train": sgg.Split.from_graphs(graphs)}), directory / "coco", "coco"
    )
    text = (directory / "coco/train.json").read_text().replace("../mine/", "")
    (directory / "mine/annotations.json").write_text(text)

    run = sgg.train("motifs", subset, directory / "RUN")
    predictions = [p for split in subset.splits.values() for p in run.predict_split(split, "sgdet")]
    sgg.write_predictions(directory / "found.jsonl", predictions, subset.vocabulary)
    run.evaluate(
        sgg.open_dataset(directory / "D"), "sgdet", save_to=directory / "predictions.h5"
    ).save(directory / "extra.json")
    (directory / "eval_results.pytorch").write_bytes(external.encode_torch(external.make_dump()))
    (directory / "zeroshot_triplet.pytorch").write_bytes(external.encode_torch([[1, 2, 2]]))
    (directory / "relationship_det_result.mat").write_bytes(external.encode_matlab(external.MATLAB))
    (directory / "imagePath.mat").write_bytes(external.encode_matlab({"imagePath": ["a.jpg"]}))
    write_dataset(external.DATA, directory / "vrd.h5")

    shutil.copytree(doodles, directory / "quickdraw")
    shutil.copytree(flowcharts, directory / "flowcharts")
    (directory / "cat.ndjson").write_text((doodles / "cross.ndjson").read_text().splitlines()[0])
    (directory / "bird.svg").write_text('<svg><path stroke="black" d="M0 0 L9 9 L18 0"/></svg>')
    (directory / "mine.inkml").write_text(build_flowchart(np.random.default_rng(1)))
    return directory


BENCHMARK_COMMAND = "benchmark --data D --models motifs,multigraph --tasks sgdet --out runs/mine"
PREREQUISITES = {  # the commands of other pages that a page depends on
    "data.md": ["demo"],
    "evaluation.md": ["demo"],
    "heads.md": ["demo"],
    "prediction.md": ["demo", BENCHMARK_COMMAND],
    "tables.md": [BENCHMARK_COMMAND],
}
CACHED_OUTPUTS = {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p.name not in PARSE_ONLY_PAGES and any(parse_steps(p))],
    ids=lambda p: p.name,
)
def test_page_runs_from_top_to_bottom(page, workspace, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace"))
    for line in PREREQUISITES.get(page.name, []):
        output_directory = Path("runs/demo" if line == "demo" else "runs/mine").absolute()
        if line in CACHED_OUTPUTS:
            shutil.copytree(CACHED_OUTPUTS[line], output_directory)
        else:
            cli(*line.split())
            CACHED_OUTPUTS[line] = output_directory
    namespace = {"__name__": "snippet"}
    for step in parse_steps(page):
        if isinstance(step, list):
            if step[2:4] != ["FORMAT", "SOURCE"] and "paper" not in step:
                cli(*step)
        elif step.startswith("import torch"):
            Path("my_head.py").write_text(step)
        else:
            exec(step, namespace)
