"""Decoding a diagram"""

from functools import partial
from pathlib import Path

import sgg
from benchmarks.synthetic import write_drawings
from benchmarks.timing import measure_seconds, print_header, print_row
from sgg.data_prep.ink import read_ink
from sgg.data_prep.ink.strokes import Ink


def main(directory: Path) -> None:
    write_drawings(directory / "ink", 16, stroke_count=80)
    model = sgg.train_sketch("temporal", directory / "ink", directory / "run", device="cpu").model
    strokes = next(read_ink(directory / "ink/0.ndjson")).strokes
    print_header("Strokes", "Decoding, ms", "Confidences, ms", text_columns=0)
    for copy_count in (1, 10, 100):
        durations = [
            measure_seconds(partial(method, Ink(strokes * copy_count)), repeats=3)
            for method in (model.decode_symbols, model.compute_stroke_probs)
        ]
        print_row(f"{len(strokes) * copy_count:,}", *(f"{1000 * s:.1f}" for s in durations))
