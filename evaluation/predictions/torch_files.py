"""Read `torch.save` files with torch's weights-only loader, which executes no stored code."""

import pickle
import re
import warnings
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import as_array
from sgg.evaluation.predictions.numpy_pickles import SAFE_GLOBALS, UnsupportedDtypeError

BOX_LIST_PACKAGES = ("maskrcnn_benchmark", "pysgg", "sgg_benchmark")


class BoxList:
    """Stub that receives the state of Scene-Graph-Benchmark's `BoxList`, or a fork's."""

    bbox: Any
    size: tuple[int, int]
    mode: str
    extra_fields: dict[str, Any]


def load(path: Path, description: str) -> Any:
    """Load `path` on the CPU. `description` names the expected content in error messages."""
    import torch

    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    stubs = [(BoxList, f"{name}.structures.bounding_box.BoxList") for name in BOX_LIST_PACKAGES]
    try:
        with (
            torch.serialization.safe_globals([*stubs, Namespace, *SAFE_GLOBALS]),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except pickle.UnpicklingError as error:
        if global_match := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} contains a {global_match[1]}, and loading it could run code. Save the "
                "file with tensors, numeric arrays, numbers, lists and BoxLists only."
            ) from None
    except UnsupportedDtypeError as error:
        raise InputError(
            f"{path} contains a NumPy value of the unsupported dtype {error}. Save the file with "
            "boolean, integer or float arrays only."
        ) from None
    except MemoryError:
        raise
    except Exception:  # a corrupt file can raise any exception type
        pass
    raise InputError(f"{path} is not {description}, or is truncated. Expected torch.save output.")


def read_zero_shot(path: Path) -> np.ndarray:
    """Read `zeroshot_triplet.pytorch` as [T, 3]: 0-based subject label, object label, predicate."""
    content = load(path, "a list of zero-shot triplets")
    with suppress(InputError):
        rows = as_array(content, np.int64, (-1, 3), "rows", None)
        if (rows >= 1).all():
            return rows - 1
    raise InputError(
        f"{path} is not a list of zero-shot triplets. Expected one tensor or array with rows of "
        "subject label, object label and predicate, counted from 1."
    )
