"""Importing"""

from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import msgspec
import numpy as np

import sgg
from benchmarks.synthetic import FIRST_ID, VOCABULARY, generate_graphs
from benchmarks.timing import (
    format_seconds,
    measure_command,
    measure_seconds,
    print_header,
    print_row,
)
from sgg.data_prep.export import export_dataset

OBJECTS, PREDICATES = VOCABULARY.objects, VOCABULARY.predicates
VG_IMAGE_COUNT = 108_073


def write_json(directory: Path, name: str, content: object) -> None:
    (directory / name).write_bytes(msgspec.json.encode(content))


def write_json_list(directory: Path, name: str, items: Iterable[object]) -> None:
    with (directory / name).open("wb") as file:
        for index, item in enumerate(items):
            file.write(
                (b"," if index else b"[") + msgspec.json.format(msgspec.json.encode(item), indent=0)
            )
        file.write(b"]")


def list_labelled_boxes(graph: sgg.SceneGraph) -> list[tuple[list[int], int]]:
    return list(zip(graph.boxes.astype(int).tolist(), graph.labels.tolist(), strict=True))


def write_image_sizes(directory: Path, count: int) -> None:
    ids = range(FIRST_ID, FIRST_ID + count)
    write_json(
        directory, "image_data.json", [{"image_id": id, "width": 500, "height": 500} for id in ids]
    )


def write_vg150(directory: Path, count: int) -> None:
    split = sgg.Split.from_graphs(list(generate_graphs(count)))
    with h5py.File(directory / "VG-SGG.h5", "w") as file:
        file["split"] = 2 * (np.arange(count) >= 0.7 * count)
        for category, offsets in (("box", split.box_offsets), ("rel", split.relation_offsets)):
            file[f"img_to_first_{category}"] = np.where(np.diff(offsets), offsets[:-1], -1)
            file[f"img_to_last_{category}"] = np.where(np.diff(offsets), offsets[1:] - 1, -1)
        start, end = np.hsplit(split.boxes.astype(np.int32), 2)
        file["boxes_1024"], file["labels"] = (
            np.hstack([start + end, 2 * (end - start)]),
            split.labels[:, None] + 1,
        )
        file["relationships"], file["predicates"] = (
            split.get_relation_endpoints(),
            split.relations[:, 2:] + 1,
        )
    names = {"idx_to_label": OBJECTS, "idx_to_predicate": PREDICATES}
    write_json(
        directory,
        "VG-SGG-dicts.json",
        {key: dict(enumerate(values, 1)) for key, values in names.items()},
    )
    write_image_sizes(directory, count)


def write_vg_raw(directory: Path, count: int) -> None:
    """Match the real data's 35 objects and 21 relations per image, and its 80,000 names."""

    def list_objects(g: sgg.SceneGraph) -> list[dict]:
        return [
            {"object_id": int(g.id) * 200 + n, "x": x, "y": y, "w": x2 - x, "h": y2 - y}
            | {"names": [OBJECTS[label] if n % 2 else f"rare{x * y}"], "synsets": ["thing.n.01"]}
            for n, ((x, y, x2, y2), label) in enumerate(list_labelled_boxes(g))
        ]

    def list_relations(g: sgg.SceneGraph) -> list[dict]:
        objects = list_objects(g)
        return [
            {"relationship_id": 1, "predicate": PREDICATES[p], "synsets": ["along.r.01"]}
            | {"subject": objects[s], "object": objects[o]}
            for s, o, p in g.relations.tolist()
        ]

    for name, convert in (("objects", list_objects), ("relationships", list_relations)):
        items = (
            {"image_id": int(g.id), name: convert(g)} for g in generate_graphs(count, 35, 21.4)
        )
        write_json_list(directory, f"{name}.json", items)
    write_image_sizes(directory, count)


def write_gqa(directory: Path, count: int) -> None:
    def to_record(g: sgg.SceneGraph) -> dict:
        objects = {
            n: {"name": OBJECTS[label], "x": x, "y": y, "w": x2 - x, "h": y2 - y, "relations": []}
            for n, ((x, y, x2, y2), label) in enumerate(list_labelled_boxes(g))
        }
        for s, o, p in g.relations.tolist():
            objects[s]["relations"].append({"name": PREDICATES[p], "object": str(o)})
        return {"width": 500, "height": 500, "objects": objects}

    write_json(
        directory, "train_sceneGraphs.json", {g.id: to_record(g) for g in generate_graphs(count)}
    )


def write_vrd(directory: Path, count: int) -> None:
    def to_record(g: sgg.SceneGraph) -> list[dict]:
        objects = [
            {"category": c, "bbox": [y, y2, x, x2]} for (x, y, x2, y2), c in list_labelled_boxes(g)
        ]
        relations = g.relations.tolist()
        return [
            {"subject": objects[s], "predicate": p, "object": objects[o]} for s, o, p in relations
        ]

    write_json(
        directory,
        "annotations_train.json",
        {f"{g.id}.jpg": to_record(g) for g in generate_graphs(count)},
    )
    write_json(directory, "objects.json", OBJECTS)
    write_json(directory, "predicates.json", PREDICATES)


def write_psg(directory: Path, count: int) -> None:
    images = [
        {"image_id": g.id, "file_name": f"{g.id}.jpg", "width": 500, "height": 500}
        | {
            "annotations": [
                {"bbox": box, "category_id": label} for box, label in list_labelled_boxes(g)
            ]
        }
        | {"relations": g.relations.tolist()}
        for g in generate_graphs(count)
    ]
    names = {"thing_classes": OBJECTS, "stuff_classes": [], "predicate_classes": PREDICATES}
    write_json(directory, "psg.json", names | {"test_image_ids": [], "data": images})


def write_open_images_json(directory: Path, count: int) -> None:
    images = (
        {"img_fn": g.id, "img_size": [500, 500], "bbox": g.boxes.tolist()}
        | {"det_labels": g.labels.tolist(), "rel": g.relations.tolist()}
        for g in generate_graphs(count)
    )
    write_json_list(directory, "vrd-train-anno.json", images)
    write_json(directory, "categories_dict.json", {"obj": OBJECTS, "rel": PREDICATES})


def write_open_images_csv(directory: Path, count: int) -> None:
    corners = [f"{corner}{end}" for end in "12" for corner in ("XMin", "YMin", "XMax", "YMax")]
    rows = [["ImageID", "LabelName1", "LabelName2", *corners, "RelationshipLabel"]]
    for g in generate_graphs(count):
        for s, o, p in g.relations.tolist():
            labels = (f"/m/{label}" for label in g.labels[[s, o]])
            rows.append([g.id, *labels, *map(str, g.boxes[[s, o]].ravel() / 500), PREDICATES[p]])
    (directory / "train-vrd.csv").write_text("\n".join(map(",".join, rows)))
    descriptions = "".join(f"/m/{n},{name}\n" for n, name in enumerate(OBJECTS))
    (directory / "class-descriptions.csv").write_text(descriptions)


def create_export_writer(format: str) -> Callable[[Path, int], None]:
    def write_dataset(directory: Path, count: int) -> None:
        split = sgg.Split.from_graphs(list(generate_graphs(count)))
        export_dataset(sgg.Dataset("random", VOCABULARY, {"train": split}), directory, format)

    return write_dataset


def write_coco_csv(directory: Path, count: int) -> None:
    create_export_writer("coco")(directory, count)
    content = msgspec.json.decode((directory / "train.json").read_bytes())
    keys = ("image_id", "subject_id", "predicate_id", "object_id")
    rows = [",".join(str(row[key]) for key in keys) for row in content.pop("rel_annotations")]
    (directory / "relations.csv").write_text("\n".join(rows))
    write_json(directory, "train.json", content)


WRITERS = {
    "jsonl": create_export_writer("jsonl"),
    "coco": create_export_writer("coco"),
    "coco with CSV": write_coco_csv,
    "vg150": write_vg150,
    "vg-raw": write_vg_raw,
    "open-images JSON": write_open_images_json,
    "open-images CSV": write_open_images_csv,
    "gqa": write_gqa,
    "vrd": write_vrd,
    "psg": write_psg,
}


def benchmark_import(name: str, count: int, directory: Path) -> None:
    with TemporaryDirectory(dir=directory) as temporary:
        source, output_path = Path(temporary, "source"), Path(temporary, "d.h5")
        source.mkdir()
        WRITERS[name](source, count)
        size = sum(file.stat().st_size for file in source.iterdir()) / 1e6
        arguments = ("data", "import", name.split()[0], source, "--out", output_path)
        measurement = measure_command("sgg", *arguments)
        open_seconds = measure_seconds(lambda: sgg.open_dataset(output_path), repeats=3)
    print_row(name, f"{count:,}", f"{size:,.0f}", *measurement.cells, format_seconds(open_seconds))


def main(directory: Path) -> None:
    print_header("Format", "Images", "Source, MB", "Import, s", "Peak MB", "Open, s")
    for name in WRITERS:
        for count in (2_000, VG_IMAGE_COUNT if name.startswith("vg") else 20_000):
            benchmark_import(name, count, directory)
