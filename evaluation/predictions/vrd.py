"""The `.mat` results of Lu et al., in the image order of the adjacent `imagePath.mat`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction, as_array
from sgg.data_prep.image_identity import match_file_names
from sgg.data_prep.task import Task
from sgg.evaluation.predictions.conversion import align_with_gt_boxes

CELL_WIDTHS = {
    "rlp_labels_ours": 3,
    "rlp_confs_ours": 1,
    "sub_bboxes_ours": 4,
    "obj_bboxes_ours": 4,
}
IMAGE_LIST = "imagePath"


def _read_cell_arrays(path: Path, names: list[str]) -> list[np.ndarray]:
    from scipy.io import loadmat

    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    try:
        variables = loadmat(path, appendmat=False)
    except Exception as error:  # a corrupt file can raise any exception type
        raise InputError(
            f"{path} is not a MATLAB file, or is truncated ({error}). Save it with -v7."
        ) from None
    if missing := [name for name in names if getattr(variables.get(name), "dtype", None) != "O"]:
        available = ", ".join(name for name in variables if not name.startswith("_"))
        raise InputError(f"{path} has no cell array {missing[0]}. Found: {available or 'none'}.")
    return [variables[name].ravel() for name in names]


def read(path: Path, split: Split, task: Task) -> Iterator[Prediction]:
    cells = _read_cell_arrays(path, list(CELL_WIDTHS))
    list_path = path.with_name(f"{IMAGE_LIST}.mat")
    if not list_path.exists():
        raise InputError(f"{path} needs the {list_path.name} with its image names, beside it.")
    (files,) = _read_cell_arrays(list_path, [IMAGE_LIST])
    if {len(column) for column in cells} != {len(files)}:
        raise InputError(f"{path}: expected {len(files)} cells, one per image of {list_path}.")
    image_indices = match_file_names(["".join(map(str, file.ravel())) for file in files], split)
    for image_index, *image_cells in zip(image_indices, *cells, strict=True):
        target = split[image_index]
        row_count = len(image_cells[0]) if image_cells[0].size else 0
        image_cells[1] = image_cells[1].reshape(-1, 1)
        triplets, scores, subjects, objects = (
            as_array(cell if cell.size else [], np.float32, (row_count, width), name, target.id)
            for cell, (name, width) in zip(image_cells, CELL_WIDTHS.items(), strict=True)
        )
        # Each triplet stores two boxes. Equal boxes with equal labels are merged into one object.
        labels = triplets[:, ::2].T.ravel() - 1
        endpoints = np.column_stack([np.vstack([subjects, objects]), labels])
        unique, box_indices = np.unique(endpoints, axis=0, return_inverse=True)
        order = np.argsort(-scores[:, 0], kind="stable")
        prediction = Prediction(
            id=target.id,
            boxes=unique[:, :4],
            labels=unique[:, 4],
            pairs=box_indices.reshape(2, row_count).T[order],
            predicates=triplets[order, 1] - 1,
            triplet_scores=scores[order, 0],
        )
        yield align_with_gt_boxes(prediction, target, task)
