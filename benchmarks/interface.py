"""Every command and call"""

import shlex
from pathlib import Path

import sgg
from benchmarks import synthetic
from benchmarks.timing import (
    REPOSITORY_ROOT,
    Measurement,
    measure_command,
    measure_statement,
    print_header,
    print_row,
)
from sgg.data_prep.export import export_dataset

SIZES = {  # the counts of graphs without images, of images, and of drawings
    "small": (100, 4, 40),
    "large": (10_000, 32, 2_000),
}
# The minimum work of any program on each type of input, from start to exit.
PARSE = "import json, pathlib; [[json.loads(line) for line in path.open()] for path in {}]"
BASELINES = {
    "Starting Python": "pass",
    "Importing torch": "import torch",
    "Parsing labels": PARSE.format("pathlib.Path('labels').glob('*.jsonl')"),
    "Parsing predictions": PARSE.format("[pathlib.Path('predictions.jsonl')]"),
    "Parsing results": "import json, glob; [json.load(open(f)) for f in glob.glob('results/*')]",
    "Decoding images": """
import glob, PIL.Image
[PIL.Image.open(file).load() for file in glob.glob('*/*.jpg')]
""",
    "A plain DETR": """
import glob, torch, transformers
network = transformers.DetrForObjectDetection.from_pretrained('facebook/detr-resnet-50')
with torch.no_grad():
    for _ in glob.glob('*/*.jpg'):
        network(torch.zeros(1, 3, 384, 512))
""",
}
START, TORCH, LABELS, PREDICTIONS, RESULTS, IMAGES, DETR = BASELINES

# Each row is a label, its baseline and its arguments. Later rows read the outputs of earlier ones.
COMMANDS = [
    ("--help", START, ""),
    ("models", TORCH, ""),
    ("check-head", TORCH, shlex.quote(f"{REPOSITORY_ROOT}/examples/gated.py")),
    ("data import", LABELS, "jsonl labels --out labels.h5"),
    ("data check", LABELS, "labels.h5"),
    ("data stats", LABELS, "labels.h5"),
    ("data split", LABELS, "labels.h5 --out split.h5"),
    ("data export", LABELS, "labels.h5 --out exported"),
    ("data show", IMAGES, "dataset --count 100"),
    ("score", PREDICTIONS, "predictions.h5 --data labels.h5 --task sgdet"),
    ("table, one result", RESULTS, "results/0.json"),
    ("table, ten with intervals and tests", RESULTS, "results --intervals --baseline 0"),
    ("report, ten results", RESULTS, "results --out report.html"),
    ("train, labels only", TORCH, "multigraph --data labels.h5 --set epochs=1 --out head"),
    ("eval, labels only", TORCH, "head --data labels.h5 --task predcls"),
    ("benchmark, images", DETR, "--data dataset --models freq,multigraph --out all"),
    ("eval, cached images", DETR, "all/runs/multigraph-seed0 --data dataset --task sgdet"),
    ("predict", DETR, "all/runs/multigraph-seed0 images --out graphs.jsonl"),
    ("export", DETR, "all/runs/multigraph-seed0 --onnx model.onnx"),
    ("predict, ONNX", DETR, "model.onnx images --out onnx.jsonl"),
    ("cache", START, ""),
    ("sketch settings", TORCH, "mgt"),
    ("sketch train, mgt", TORCH, "mgt --data ink --set epochs=1 --out mgt"),
    ("sketch train, temporal", TORCH, "temporal --data ink --set epochs=1 --out temporal"),
    ("sketch eval, mgt", TORCH, "mgt --data ink"),
    ("sketch predict, temporal", TORCH, "temporal ink/0.ndjson"),
    ("demo", TORCH, ""),
]
SIZE_INDEPENDENT = ("--help", "models", "check-head", "export", "sketch settings", "demo")

LOAD_DATA = (
    "data = sgg.open_dataset('labels.h5'); test, names = data.split('test'), data.vocabulary"
)
LOAD_PREDICTIONS = f"{LOAD_DATA}; predictions = list(sgg.read_predictions('predictions.h5', names))"
LOAD_RUN = "import glob; run = sgg.load('all/runs/multigraph-seed0'); files = glob.glob('*/*.jpg')"
PREDICT_GRAPHS = f"{LOAD_RUN}; graphs = run.predict(files)"
LOAD_BOXES = f"{LOAD_DATA}; import torch; boxes = torch.from_numpy(test.boxes[:2000])"
# Each row is a label that names the call, its baseline, the untimed setup, and the statement.
CALLS = [
    ("open_dataset", LABELS, "", "sgg.open_dataset('labels.h5')"),
    (
        "read_predictions",
        PREDICTIONS,
        LOAD_DATA,
        "list(sgg.read_predictions('predictions.h5', names))",
    ),
    (
        "write_predictions",
        PREDICTIONS,
        LOAD_PREDICTIONS,
        "sgg.write_predictions('p.h5', predictions, names)",
    ),
    (
        "Evaluator",
        PREDICTIONS,
        LOAD_PREDICTIONS,
        "sgg.Evaluator(names).score_split(test, predictions)",
    ),
    ("score_file", PREDICTIONS, LOAD_DATA, "sgg.score_file('predictions.h5', data)"),
    ("Result.load", RESULTS, "", "sgg.Result.load('results/0.json')"),
    ("write_report", RESULTS, "", "sgg.write_report('results', 'report.html')"),
    ("count_triplets", LABELS, LOAD_DATA, "sgg.count_triplets(test, names)"),
    ("iou, all pairs of 2,000 boxes at most", TORCH, LOAD_BOXES, "sgg.iou(boxes[:, None], boxes)"),
    ("enclosing, likewise", TORCH, LOAD_BOXES, "sgg.enclosing(boxes[:, None], boxes)"),
    (
        "suppressed_by_class, 4 labels",
        TORCH,
        LOAD_BOXES,
        "sgg.suppressed_by_class(boxes[:, None].expand(-1, 4, 4), boxes / 500, 0.5)",
    ),
    (
        "start_from_glove, 40 words per image",
        TORCH,
        f"{LOAD_DATA}; import torch",
        "sgg.start_from_glove(torch.zeros(150, 50), names.objects, 'glove.txt')",
    ),
    (
        "train, labels only",
        TORCH,
        LOAD_DATA,
        "sgg.train('multigraph', data, 'api-run', settings={'epochs': 1})",
    ),
    ("load", DETR, "", "sgg.load('all/runs/multigraph-seed0')"),
    (
        "Run.evaluate, labels only",
        TORCH,
        f"{LOAD_DATA}; run = sgg.load('head')",
        "run.evaluate(data, 'predcls')",
    ),
    ("Run.predict", DETR, LOAD_RUN, "run.predict(files)"),
    (
        "OnnxRun.predict",
        DETR,
        "import glob; run = sgg.OnnxRun('model.onnx', 1)",
        "run.predict(glob.glob('*/*.jpg'))",
    ),
    (
        "Graph, to a list, DOT and networkx",
        IMAGES,
        PREDICT_GRAPHS,
        "[(g.top(), g.to_dot(), g.to_networkx()) for g in graphs]",
    ),
    ("Graph.draw", IMAGES, PREDICT_GRAPHS, "[graph.draw() for graph in graphs]"),
    (
        "train_sketch",
        TORCH,
        "",
        "sgg.train_sketch('mgt', 'ink', 'api-mgt', settings={'epochs': 1})",
    ),
    ("load_sketch, and predict", TORCH, "", "sgg.load_sketch('mgt').predict('ink/0.ndjson')"),
    ("load_sketch, and evaluate", TORCH, "", "sgg.load_sketch('mgt').evaluate('ink')"),
]


def write_inputs(directory: Path, graph_count: int, image_count: int, drawing_count: int) -> None:
    """Write the files that `COMMANDS` and `CALLS` read."""
    data = synthetic.create_dataset({"train": graph_count, "test": graph_count})
    export_dataset(data, directory / "labels")
    split_sizes = {"train": image_count // 2, "test": image_count // 2}
    export_dataset(
        synthetic.create_dataset(split_sizes, directory / "images"), directory / "dataset"
    )
    synthetic.write_drawings(directory / "ink", drawing_count)
    (directory / "glove.txt").write_text(
        "".join(f"thing{index}{' 0.5' * 50}\n" for index in range(40 * graph_count))
    )
    test, vocabulary = data.split("test"), data.vocabulary
    fields = [
        synthetic.to_triplets(synthetic.create_noisy_prediction(target, vocabulary, seed))
        for seed, target in enumerate(test)
    ]
    for name in ("predictions.h5", "predictions.jsonl"):
        sgg.write_predictions(directory / name, (sgg.Prediction(**p) for p in fields), vocabulary)
    triplet_keys = ("pairs", "predicates", "triplet_scores")
    for index in range(10):  # each result omits one more triplet
        truncated = (sgg.Prediction(**p | {k: p[k][index:] for k in triplet_keys}) for p in fields)
        result = sgg.Evaluator(vocabulary, diagnose=test).score_split(test, truncated)
        result.model = str(index)
        result.save(directory / "results" / f"{index}.json")


def main(directory: Path) -> None:
    directories = [directory / name for name in SIZES]
    for cwd, sizes in zip(directories, SIZES.values(), strict=True):
        write_inputs(cwd, *sizes)
    columns = [f"{size}, {unit}" for size in ("Small", "Large") for unit in ("s", "MB")]

    def print_measurements(measurements: list[Measurement], *labels: str) -> None:
        cells = [cell for measurement in measurements for cell in measurement.cells]
        print_row(*labels, *cells, *[""] * (len(columns) - len(cells)))

    print_header("Baseline", *columns)
    for name, code in BASELINES.items():
        for cwd in directories:
            (cwd / "baseline.py").write_text(code)
        measurements = [measure_command("baseline", cwd=cwd, repeats=2) for cwd in directories]
        print_measurements(measurements, name)

    print_header("Command", "Baseline", *columns, text_columns=2)
    for label, baseline, options in COMMANDS:
        name, comma, remark = label.partition(",")
        arguments = [*name.split(), *shlex.split(options)]
        selected = directories[:1] if name in SIZE_INDEPENDENT else directories
        measurements = [measure_command("sgg", *arguments, cwd=cwd) for cwd in selected]
        if name == "export":
            (directories[1] / "model.onnx").hardlink_to(directories[0] / "model.onnx")
        print_measurements(measurements, f"`sgg {name}`{comma}{remark}", baseline)

    print_header("Call", "Baseline", *columns, text_columns=2)
    for label, baseline, setup, statement in CALLS:
        name, comma, remark = label.partition(",")
        setup = f"import sgg; sgg.{name.partition('.')[0]}\n{setup}"
        measurements = [measure_statement(setup, statement, cwd) for cwd in directories]
        print_measurements(measurements, f"`{name}`{comma}{remark}", baseline)
