"""The vg-raw importer, against hand-computed values and a reference implementation."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import sgg
from sgg.data_prep.importers import vg_recipe
from sgg.data_prep.importers.vg_recipe import merge_boxes, normalise_name, parse_aliases
from tests.data_prep.files import describe_relations, import_source, write_files


def test_names_are_normalised_then_aliased_once():
    aliases = parse_aliases(["near,next to\r\n", "next to,beside\n", "on,atop\n", "over,atop\n"])
    names = [" Next To. ", "beside", "atop", "Café™", "½ T-shirt"]
    assert [normalise_name(n, aliases) for n in names] == [
        "near",
        "near",
        "over",
        "cafe",
        "half tshirt",
    ]


@pytest.mark.parametrize(
    ("other", "name", "merged"),
    [
        ([1, 1, 102, 102], 1, [[0, 0, 100, 100]]),  # nearly equal: the mean, truncated
        ([10, 10, 20, 20], 0, [[0, 0, 100, 100]]),  # contained, same name: the enclosing box
        ([10, 0, 115, 100], 0, [[0, 0, 115, 100]]),  # overlap 90 / 115, same name
        ([10, 0, 115, 100], 1, [[0, 0, 100, 100], [10, 0, 115, 100]]),
        ([40, 0, 140, 100], 0, [[0, 0, 100, 100], [40, 0, 140, 100]]),
    ],
)
def test_boxes_merge_by_overlap_containment_and_name(other, name, merged):
    boxes, index_map = merge_boxes(np.array([[0.0, 0, 100, 100], other]), np.array([0, name]))
    assert (boxes.tolist(), index_map.tolist()) == (merged, [0, len(merged) - 1])


def make_object(id, name, x, size=20, **fields):
    return {"object_id": id, "names": [name], "x": x, "y": 0, "w": size, "h": size, **fields}


def test_objects_and_relationships_join_in_any_order(cli, tmp_path):
    man, hat, tiny_hat = (
        make_object(1, "Man", 0, merged_object_ids=[9]),
        make_object(2, "hat", 30),
        make_object(3, "hat", 60, 4),
    )
    dog = {**make_object(4, "", 70), "name": "dog"}
    del dog["names"]

    def make_relation(subject, predicate, object):
        return {"subject": subject, "predicate": predicate, "object": object}

    relations = [
        make_relation({**man, "object_id": 9}, "WEARS", hat),
        make_relation(man, "wears", tiny_hat),
        make_relation(dog, "near", man),
        make_relation(dog, "near", dog),
    ]
    source = write_files(
        tmp_path / "vg",
        {
            "objects.json": [{"image_id": id, "objects": [man, hat, tiny_hat]} for id in (6, 5)],
            "relationships.json": "\ufeff"
            + json.dumps([{"image_id": 5, "relationships": relations}]),
            "image_data.json": [{"image_id": id, "width": 100, "height": 100} for id in (5, 6)],
        },
    )
    cli("data", "import", "vg-raw", source, "--out", tmp_path / "vg150.h5")
    data = sgg.open_dataset(tmp_path / "vg150.h5")
    assert "not VG150" in data.name
    assert [(r[0], r[2], r[3]) for r in describe_relations(data, "train")["5"]] == [
        ("man", "wears", "hat"),
        ("dog", "near", "man"),
    ]
    assert describe_relations(data, "test") == {"6": []}
    assert [step[1:] for step in data.steps] == [(2, 9, 4), (2, 7, 3), (2, 5, 2), (2, 5, 2)]
    assert import_source("vg-raw", source, merge=False).counts == (2, 7, 4)
    top = import_source("vg-raw", source, objects=2, predicates=1)
    assert top.vocabulary == sgg.Vocabulary(["hat", "man"], ["near"])


@pytest.mark.parametrize(
    ("image_counts", "expected"),
    [
        ((7,), {"train": ["2", "3", "4"], "val": ["1"], "test": ["5", "6"]}),
        (vg_recipe.IMAGE_COUNTS, {"train": ["1", "1592", "2", "3"], "test": ["4", "5", "6"]}),
    ],
)
def test_corrupt_ids_and_val_images_apply_only_to_visual_genome(
    tmp_path, monkeypatch, image_counts, expected
):
    monkeypatch.setattr(vg_recipe, "IMAGE_COUNTS", image_counts)
    monkeypatch.setattr(vg_recipe, "VAL_IMAGES", 1)
    ids, objects = (1, 1592, 2, 3, 4, 5, 6), [make_object(1, "man", 0), make_object(2, "hat", 30)]
    relations = [{"subject_id": 1, "predicate": "wears", "object_id": 2}]
    files = {
        "objects.json": [{"image_id": id, "objects": objects} for id in ids],
        "relationships.json": [{"image_id": id, "relationships": relations} for id in ids],
    }
    data = import_source("vg-raw", write_files(tmp_path, files))
    assert {name: split.ids for name, split in data.splits.items()} == expected
    assert data.counts[2] == data.steps[0].images == sum(map(len, expected.values()))
    files["objects.json"].append(files["objects.json"][0])
    with pytest.raises(sgg.InputError, match="lists image 1 twice"):
        import_source("vg-raw", write_files(tmp_path, files))


def preprocess_reference(directory, images):
    def load_normaliser(category):
        table = {}
        for line in (directory / f"{category}_alias.txt").read_text().splitlines():
            target = table.get(line.split(",")[0], line.split(",")[0])
            for term in line.split(","):
                table[term] = target
        return lambda name: table.get(key := re.sub(r"[^\w ]|_", "", name.strip().lower()), key)

    def classify_duplicate(a, b):
        (p, q), same_name = (a["box"], b["box"]), a["names"][0] == b["names"][0]
        inner = [max(p[0], q[0]), max(p[1], q[1]), min(p[2], q[2]), min(p[3], q[3])]
        outer = [min(p[0], q[0]), min(p[1], q[1]), max(p[2], q[2]), max(p[3], q[3])]
        inner_area, outer_area = (max(r[2] - r[0], 0) * max(r[3] - r[1], 0) for r in (inner, outer))
        if p == q or inner_area / outer_area > 0.9:
            return "box"
        return (
            "object" if same_name and (inner in (p, q) or inner_area / outer_area > 0.6) else None
        )

    label, predicate = load_normaliser("object"), load_normaliser("predicate")
    class_lists = {
        k: (directory / f"{k}_list.txt").read_text().splitlines() for k in ("object", "predicate")
    }
    graphs, counts = {}, Counter()
    for image in images:
        objects = [
            {
                "id": o["object_id"],
                "names": [label(name) for name in o.get("names") or [o["name"]]],
                "box": [o["x"], o["y"], o["x"] + o["w"], o["y"] + o["h"]],
            }
            for o in image["objects"]
        ]
        area = max(o["box"][2] for o in objects) * max(o["box"][3] for o in objects)
        remaining = [
            o for o in objects if np.prod(np.subtract(o["box"][2:], o["box"][:2])) > 0.002 * area
        ]
        merged = {}
        while remaining:
            group = [o for o in remaining if classify_duplicate(remaining[0], o)]
            boxes = np.array([o["box"] for o in group])
            box = [*boxes.min(0)[:2], *boxes.max(0)[2:]]
            if all(classify_duplicate(remaining[0], o) == "box" for o in group):
                box = boxes.mean(0)
            x, y, w, h = int(box[0]), int(box[1]), int(box[2] - box[0]), int(box[3] - box[1])
            names = [n for o in group for n in o["names"] if n in class_lists["object"]]
            counts.update(set(names))
            merged |= dict.fromkeys((o["id"] for o in group), (names, [x, y, x + w, y + h]))
            remaining = [o for o in remaining if o not in group]
        graphs[str(image["image_id"])] = [
            (s, predicate(r["predicate"]), o)
            for r in image["relationships"]
            if (s := merged.get(r["subject_id"])) and (o := merged.get(r["object_id"]))
            if s is not o
            and s[0]
            and o[0]
            and predicate(r["predicate"]) in class_lists["predicate"]
        ]
    return {
        id: [
            (max(s[0], key=counts.get), s[1], p, max(o[0], key=counts.get), o[1])
            for s, p, o in rows
        ]
        for id, rows in graphs.items()
    }


@pytest.mark.parametrize("name", ["scene_graphs.json", "relationships.json"])
def test_published_sample_matches_reference_implementation(shared, name):
    directory = shared / "data/formats/vg-raw"
    images = json.loads((directory / name).read_text())
    for image in images if name == "relationships.json" else ():
        image["objects"] = []
        for r in image["relationships"]:
            for role in ("subject", "object"):
                r[f"{role}_id"] = r[role]["object_id"] = len(image["objects"])
                image["objects"].append(r[role])
    data = import_source("vg-raw", directory / name)
    assert describe_relations(data, "train") | describe_relations(
        data, "test"
    ) == preprocess_reference(directory, images)
    assert (len(data.split("train")), data.steps[0].relations) == (14, 723)
    assert data.counts[2] > 200
