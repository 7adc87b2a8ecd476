import json

import numpy as np
import pytest

SHAPES = {
    "square": [[(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]],
    "cross": [[(0, 0), (1, 1)], [(1, 0), (0, 1)]],
    "托盘": [[(0, 0), (0.3, 1), (0.6, 0), (1, 1)]],
}


def sample_stroke(rng, corners, scale=100, origin=(0, 0)):
    """Return a polyline through `corners`, with Gaussian noise."""
    corners = np.array(corners, float)
    steps = np.linspace(0, len(corners) - 1, 6 * len(corners) - 5)
    line = np.column_stack([np.interp(steps, range(len(corners)), axis) for axis in corners.T])
    return (line * scale + origin + rng.normal(0, 1, line.shape)).round(1)


def write_ndjson(strokes, **fields):
    """Return one line of a Quick, Draw! file."""
    return json.dumps({"drawing": [np.transpose(s).tolist() for s in strokes], **fields}) + "\n"


@pytest.fixture(scope="session")
def doodles(tmp_path_factory):
    """A directory in the layout of Quick, Draw!."""
    directory, rng = tmp_path_factory.mktemp("doodles"), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        lines = (
            write_ndjson([sample_stroke(rng, corners) for corners in shape], word=name, key_id=n)
            for n in range(32)
        )
        (directory / f"{name}.ndjson").write_text("".join(lines))
    return directory


def build_flowchart(rng, node_count=3):
    """Return InkML of a column of boxes and diamonds, with text inside and arrows between."""
    strokes, groups, graph, points_down = [], [], [], rng.random() < 0.5

    def add_symbol(label, id, *lines):
        views = "".join(
            f'<traceView traceDataRef="{len(strokes) + n}"/>' for n in range(len(lines))
        )
        strokes.extend(sample_stroke(rng, line, origin=(left, 250 * node)) for line in lines)
        annotation = f'<annotation type="truth">{label}</annotation>'
        groups.append(f'<traceGroup>{annotation}{views}<annotationXML href="{id}"/></traceGroup>')

    left = rng.uniform(0, 50)
    for node in range(node_count):
        if rng.random() < 0.5:
            add_symbol("process", f"n {node}", [(0, 0), (0, 1), (2, 1)], [(0, 0), (2, 0), (2, 1)])
        else:
            add_symbol("decision", f"n {node}", [(1, 0), (2, 0.5), (1, 1), (0, 0.5), (1, 0)])
        letters = ([(x, 0.4), (x + 0.1, 0.6), (x + 0.1, 0.4)] for x in (0.8, 1))
        add_symbol("text", f"t{node}", *letters)
        graph.append(f'<node xml:id="n {node}"><text xml:id="t{node}"/></node>')
        if node < node_count - 1:
            tail, tip, barb = (1.1, 2.4, 2.1) if points_down else (2.4, 1.1, 1.4)
            arrowhead = [(0.8, barb), (1, tip), (1.2, barb)]
            add_symbol("arrow", f"a{node}", [(1, tail), (1, tip)], arrowhead)
            source, target = (node, node + 1) if points_down else (node + 1, node)
            graph.append(f'<arrow xml:id="a{node}" source="n {source}" target="n {target}"/>')
    traces = (
        f'<trace id="{n}">{", ".join(f"{x} {y}" for x, y in stroke)}</trace>'
        for n, stroke in enumerate(strokes)
    )
    return (
        '<ink xmlns="http://www.w3.org/2003/InkML">\n<annotationXML>'
        f'<flowchart xmlns="LUNAM/IRCCyN/FlowchartML">{"".join(graph)}</flowchart>'
        "</annotationXML>\n"
        f"{''.join(traces)}\n<traceGroup>{''.join(groups)}</traceGroup></ink>\n"
    )


@pytest.fixture(scope="session")
def flowcharts(tmp_path_factory):
    """A directory of 20 InkML files, of which 4 are listed as the test split."""
    directory, rng = tmp_path_factory.mktemp("flowcharts"), np.random.default_rng(0)
    for n in range(20):
        (directory / f"{n}.inkml").write_text(build_flowchart(rng))
    (directory / "list_Test.txt").write_text(
        "\ufeff0.inkml\r\n\r\n1.INKML\r\n2.inkml\r\n3.inkml\r\n", "utf-8"
    )
    return directory
