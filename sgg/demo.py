"""The benchmark on synthetic images, sized for a few minutes on two cores."""

from pathlib import Path

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.export import write_jsonl
from sgg.data_prep.files import contains_only, write_atomically
from sgg.data_prep.store import open_dataset
from sgg.data_prep.synthetic import IMAGE_SIZE, render_scenes
from sgg.utils.logging import logger

IMAGE_COUNTS = {"train": 240, "test": 50}
SETTINGS = {
    "detr.short_side": IMAGE_SIZE,
    "detr.max_detections": 16,
    "detr.head_epochs": 20,
    "detr.epochs": 3,
    "detr.lr": 2e-4,
    "detr.classifier_epochs": 4,
    "detr.dense_epochs": 3,
    "motifs.epochs": 6,
    "sgtr.queries": 16,
    "sgtr.ffn": 256,
    "sgtr.epochs": 7,
}


def open_demo_dataset(output_directory: Path) -> Dataset:
    """Return the JSON Lines dataset in `output_directory/scenes`, rendering it on first use."""
    directory = output_directory / "scenes"
    if not directory.exists():
        if not contains_only(output_directory):
            raise InputError(
                f"{output_directory} holds something other than a demo. Choose another --out."
            )
        logger.info(f"Rendering {sum(IMAGE_COUNTS.values())} scenes into {directory}.")
        with write_atomically(directory) as temporary_path:
            dataset = render_scenes(temporary_path / "images", IMAGE_COUNTS)
            write_jsonl(dataset, temporary_path, temporary_path.absolute())
    return open_dataset(directory)
