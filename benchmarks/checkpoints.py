"""Time the import of checkpoints, and their prediction at 600x800 beside a plain DETR.

Usage: python -m benchmarks.checkpoints FILE... Each is imported with its released settings.
"""

import logging
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import sgg
from benchmarks.inference import create_baseline, measure_with_baseline
from benchmarks.synthetic import create_image
from benchmarks.timing import (
    format_seconds,
    measure_command,
    measure_seconds,
    print_header,
    print_row,
)

TIMED_NAMES = ("import-checkpoint", "import_checkpoint")
REPEATS = 3


def main(paths: list[Path], directory: Path) -> None:
    baseline, image = create_baseline(), create_image((800, 600))
    columns = [f"`{name}`, s" for name in TIMED_NAMES]
    print_header("Model", *columns, "`Run.predict`, s", "One DETR pass, s", "Ratio", "Boxes")
    for index, path in enumerate(paths):
        (link := directory / f"{index}.pth").symlink_to(path.resolve())  # without its configuration
        output_directory = directory / f"run{index}"
        arguments = TIMED_NAMES[0], link, "--out", output_directory
        command = measure_command("sgg", *arguments, cwd=directory)
        is_one_stage = not (output_directory / "detector.safetensors").exists()
        options = {"settings": {"short_side": 600} if is_one_stage else {}, "overwrite": True}
        seconds = measure_seconds(partial(sgg.import_checkpoint, link, output_directory, **options))
        run = sgg.load(output_directory, device="cpu")
        box_counts: list[int] = []

        def predict_image(run: sgg.Run = run, box_counts: list[int] = box_counts) -> None:
            box_counts.append(len(run.predict(image).prediction.boxes))

        cells = measure_with_baseline(predict_image, baseline, REPEATS)
        name = f"`{run.info.config.model}`"
        print_row(name, command.cells[0], format_seconds(seconds), *cells, box_counts[0])


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("sgg").setLevel(logging.ERROR)
    with TemporaryDirectory() as name:
        main(list(map(Path, sys.argv[1:])), Path(name))
