"""Weights on disk, as safetensors."""

import hashlib
import pickle
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from sgg.data_prep.checksums import compute_checksum
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import translate_read_errors, write_atomically
from sgg.evaluation.predictions import torch_files

NUMPY_GLOBALS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
BUILTIN_GLOBALS = (("collections", "OrderedDict"), ("_codecs", "encode"))
CHECKSUM_KEY = "sgg_checksum"  # in the safetensors metadata


def _compute_tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Cover the name, dtype, shape and bytes of each of the contiguous CPU `tensors`."""
    buffers: list[Any] = []
    for name, tensor in sorted(tensors.items()):
        content = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
        buffers += f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), content
    return compute_checksum(*buffers)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write `tensors` atomically, with a checksum."""
    # safetensors refuses tensors that share memory, as tied weights do, so those are copied.
    on_host = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    reference_counts = Counter(value.untyped_storage().data_ptr() for value in on_host.values())
    copies = {
        k: v.clone() if reference_counts[v.untyped_storage().data_ptr()] > 1 else v
        for k, v in on_host.items()
    }
    with write_atomically(path) as temporary_path:
        try:
            safetensors.torch.save_file(
                copies, temporary_path, {CHECKSUM_KEY: _compute_tensors_checksum(on_host)}
            )
        except SafetensorError as error:
            if not (number := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(number[1]), str(error)) from None


def read_tensors(
    path: Path, fix: str = "Copy it again.", *, requires_checksum: bool = False
) -> dict[str, Tensor]:
    """Verify the checksum, if the file has one. `fix` ends the error message for a damaged file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksum = (file.metadata() or {}).get(CHECKSUM_KEY)
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Copy the whole run directory.") from None
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or cut short ({error}). {fix}") from None
    if checksum is None and requires_checksum:
        raise InputError(f"{path} is damaged or was rewritten: its checksum is missing. {fix}")
    if checksum is not None and checksum != _compute_tensors_checksum(tensors):
        raise InputError(f"{path} is damaged: its tensors do not match their checksum. {fix}")
    return tensors


class _ArrayUnpickler(pickle.Unpickler):
    """For detectron2's `.pkl` files, which hold NumPy arrays. Anything else could be code."""

    def find_class(self, module: str, name: str) -> Any:
        numpy = module.partition(".")[0] == "numpy"
        if (numpy and name in NUMPY_GLOBALS) or (module, name) in BUILTIN_GLOBALS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and loading that could run code")


def read_foreign_weights(path: Path) -> dict[str, Tensor]:
    """Read another library's checkpoint: safetensors, `torch.save`, or detectron2's `.pkl`."""
    if path.suffix.lower() == ".safetensors":
        return read_tensors(path)
    if path.suffix.lower() != ".pkl":
        content = torch_files.load(path, "a file of weights")
    else:
        with translate_read_errors(path), path.open("rb") as file:
            try:
                content = _ArrayUnpickler(file, encoding="latin1").load()
            except (pickle.UnpicklingError, ValueError) as error:
                raise InputError(f"{path} is not a file of weights: {error}.") from None
    for key in ("model", "state_dict"):
        content = content.get(key, content) if isinstance(content, dict) else {}
    arrays = {k: v for k, v in content.items() if isinstance(v, Tensor | np.ndarray)}
    if not arrays:
        raise InputError(f"{path} holds no weights. Give a model's checkpoint.")
    return {name: torch.as_tensor(value) for name, value in arrays.items()}


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], source: Path) -> None:
    """Load `tensors` into `module` strictly. `source` names their file in the error message."""
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        problem = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"{source} holds the weights of another model. {problem}") from None


def compute_weights_digest(*modules: nn.Module) -> str:
    """Return the SHA-256 digest of the modules' state, which stored fingerprints depend on."""
    digest = hashlib.sha256()
    for module in modules:
        for name, value in module.state_dict().items():
            digest.update(name.encode())
            digest.update(value.cpu().contiguous().numpy().ravel().data)
    return digest.hexdigest()


def compute_weights_checksum(*modules: nn.Module) -> str:
    """Return a fast checksum of the modules' state, for cache keys."""
    state = nn.ModuleList(modules).state_dict()
    return _compute_tensors_checksum({k: v.cpu().contiguous() for k, v in state.items()})
