"""The ink readers, and the splits of a sketch collection."""

import contextlib
import gzip
import socket
import struct
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import sgg
from sgg.data_prep.ink import read_ink, read_single_drawing
from sgg.data_prep.ink.strokes import simplify_strokes
from sgg.data_prep.sketch_collection import assign_splits, read_collection
from tests.modeling.sketch.conftest import build_flowchart, doodles, write_ndjson  # noqa: F401

STROKES = [[[10, 20], [30, 20], [30, 60]], [[12, 14]]]
FILES = {
    "a.ndjson": b'{"word": "a", "drawing": [[[10, 30, 30], [20, 20, 60]], [[12], [14]]]}\n',
    "raw.NDJSON": b"\xef\xbb\xbf\r\n"
    b'{"drawing": [[[10, 30, 30], [20, 20, 60], [0, 5, 9]], [[12], [14], [70]]]}\r\n',
    "a.bin": struct.pack("<Q2sbIHH6BH2B", 7, b"PH", 1, 0, 2, 3, 10, 30, 30, 20, 20, 60, 1, 12, 14),
    "a.svg": b"""<?xml version="1.0"?>
        <!DOCTYPE svg PUBLIC "-//W3C//DTD SVG 1.1//EN" "http://127.0.0.1:9/svg11.dtd">
        <svg xmlns="http://www.w3.org/2000/svg">
        <g transform="translate(10,0) scale(2) translate(0,5)">
        <path d="M0 5 L10 5 l0 20"/><path d="M1 2"/></g><rect width="99" height="99" fill="white"/>
        <marker><path d="M0 0 L1 1"/></marker></svg>""",
    "a.inkml": b"""\xef\xbb\xbf<ink xmlns="http://www.w3.org/2003/InkML">
        <traceFormat><channel name="T"/>
        <channel name="X"/><channel name="Y"/></traceFormat>
        <trace>0 10 20, 1 30 20,\r\n2 30 60</trace>
        <trace/><trace>3 12 14</trace></ink>""",
}


@pytest.fixture(autouse=True)
def forbid_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("unexpected connection"))


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_all_formats_yield_the_same_strokes(tmp_path, name, is_compressed):
    file = tmp_path / (name + ".gz" * is_compressed)
    file.write_bytes(gzip.compress(FILES[name]) if is_compressed else FILES[name])
    assert [stroke.tolist() for stroke in read_single_drawing(file).strokes] == STROKES


ENTITY_DOCUMENT = """<!DOCTYPE {0} [<!ENTITY a "1 2, 3 4"><!ENTITY b SYSTEM "secret.txt">]>
    <{0}><trace>&a;&b;</trace></{0}>"""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.inkml", ENTITY_DOCUMENT.format("ink"), "declares XML entities"),
        ("a.svg", ENTITY_DOCUMENT.format("svg"), "declares XML entities"),
        ("a.svg", '<svg><g id="a"><use href="#a"/></g></svg>', "never expanded"),
        ("a.inkml", "<ink><trace>1 2", "not well-formed XML: no element found: line 1"),
        ("a.inkml", "<svg/>", "root element <ink>, got <svg>"),
        (
            "a.inkml",
            "<ink><trace id='t'>1 2, '1 '1</trace></ink>",
            "trace t: expected absolute coordinates",
        ),
        ("a.inkml", "<ink><trace>1 nan</trace></ink>", "not finite"),
        (
            "a.inkml",
            "<ink><traceGroup><traceView traceDataRef='9'/></traceGroup></ink>",
            "trace '9'",
        ),
        ("a.ndjson", '\n{"drawing": [[[1, 2], [1]]]}', "line 2: stroke 0 must be"),
        (
            "a.ndjson",
            write_ndjson([[(1, 2)]], symbols=[{"label": "x", "strokes": [1]}]),
            "Indices start at 0",
        ),
        ("a.ndjson", write_ndjson([[(1, 2)]] * 10_001), "over 10,000 strokes"),
        ("a.bin", "cut", "drawing 1 is truncated"),
        ("a.svg.gz", "not compressed", "cannot be read"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_error_contains_its_name(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(sgg.InputError, match=message) as error:
        list(read_ink(tmp_path / name))
    assert name in str(error.value)


@settings(max_examples=600, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(FILES)),
    st.integers(0, 400),
    st.integers(0, 9),
    st.text('0-.,e" <>[]M\0', max_size=4),
)
def test_corrupted_file_yields_a_drawing_or_input_error(
    tmp_path_factory, name, offset, length, insertion
):
    file, content = tmp_path_factory.getbasetemp() / name, FILES[name]
    offset %= len(content)
    file.write_bytes(content[:offset] + insertion.encode() + content[offset + length :])
    with contextlib.suppress(sgg.InputError):
        assert all(np.isfinite(ink.stroke_boxes).all() for ink in read_ink(file))


def test_flowchart_yields_symbols_and_relations(tmp_path):
    (tmp_path / "f.inkml").write_text(build_flowchart(np.random.default_rng(2), node_count=2))
    ink = read_single_drawing(tmp_path / "f.inkml")
    assert ink.symbols[:3] == [("decision", (0,)), ("text", (1, 2)), ("arrow", (3, 4))]
    assert sorted(ink.relations) == [
        (1, 0, "labels"),
        (2, 0, "leaves"),
        (2, 3, "enters"),
        (4, 3, "labels"),
    ]


def test_simplification_preserves_corners_and_dots():
    line = np.array([[0, 0], [5, 1], [10, 0], [10, 5], [10, 10.0]])
    corners = simplify_strokes([line, np.array([[10, 10.0]]), np.zeros((3, 2))], 2)
    assert [items.tolist() for items in corners] == [
        [[0, 0], [10, 0], [10, 10]],
        [[10, 10]],
        [[0, 0]],
    ]


def test_assigned_splits_are_stratified_and_preserve_groups(doodles, tmp_path):  # noqa: F811
    splits = assign_splits(read_collection(doodles), (0.75, 0.125, 0.125))
    assert [set(Counter(s.label for s in items).values()) for items in splits.values()] == [
        {24},
        {4},
        {4},
    ]
    names = [f"sketch/train/n{n}-{k}.png" for n in range(8) for k in (1, 2)] + [
        f"photo/train/n{n}.png" for n in range(8)
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / name)
    test_splits = [
        assign_splits(read_collection(tmp_path), (0.75, 0, 0.25), fold)["test"] for fold in range(4)
    ]
    assert [sorted(Counter(s.group for s in items).values()) for items in test_splits] == [
        [3, 3]
    ] * 4
    assert len({sketch.id for items in test_splits for sketch in items}) == len(names)


def test_published_samples_are_read(shared):
    directory = shared / "data/sketch"
    svgs = read_collection(directory / "tu-berlin-svg")
    assert (len(svgs), svgs[0].label) == (15, "airplane")
    np.testing.assert_allclose(
        svgs[0].ink.strokes[0][0], [87.52 + 1.6233 * 167, 135.4065 + 1.6233 * 208], atol=0.01
    )
    assert {sketch.label for sketch in read_collection(directory / "quickdraw-raw")} == {
        "car",
        "cat",
        "house",
    }
    splits = assign_splits(read_collection(directory / "flowcharts"), (1, 0, 0))
    assert [len(items) for items in splits.values()] == [248, 0, 171]


@pytest.mark.parametrize(
    ("names", "lists", "expected"),
    [
        ("Training/a/1 valid/a/2 Testing/a/3", {}, "train val test"),
        ("a/1 b/1 train/1", {"test.txt": "./A\\1.svg", "train.txt": "b/1.svg"}, "test train None"),
        ("sketch/a/1 cartoon/a/1", {}, "None"),
    ],
)
def test_published_split_is_detected(tmp_path, names, lists, expected):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.svg").write_bytes(FILES["a.svg"])
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    splits = {sketch.id: str(sketch.split) for sketch in read_collection(tmp_path)}
    assert splits == dict(zip(names.split(), expected.split(), strict=False))
