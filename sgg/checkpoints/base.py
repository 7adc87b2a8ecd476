"""What the converters share: the checkpoint that they read, and the modules that they return."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from sgg.config.settings import Settings
from sgg.data_prep.errors import InputError
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.predictions import torch_files

WEIGHT_KEYS = ("model", "state_dict")
PARALLEL_PREFIX = "module."  # of DistributedDataParallel


@dataclass
class Checkpoint:
    """Another codebase's checkpoint.

    Attributes:
        entries: What the file holds beside the weights.
        tensors: The weights that no converter has consumed yet. Floating-point ones are float32.
    """

    path: Path
    entries: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        content = torch_files.load(path, "a checkpoint")
        entries = dict(content) if isinstance(content, dict) else {}
        key = next((key for key in WEIGHT_KEYS if isinstance(entries.get(key), dict)), None)
        weights, entries = (entries.pop(key), entries) if key else (entries, {})
        tensors = {
            str(name): torch.as_tensor(value)
            for name, value in weights.items()
            if isinstance(value, Tensor | np.ndarray)
        }
        if not tensors:
            raise InputError(f"{path} holds no weights. Give a model's checkpoint.")
        prefix = PARALLEL_PREFIX * all(name.startswith(PARALLEL_PREFIX) for name in tensors)
        tensors = {
            name.removeprefix(prefix): value.float() if value.is_floating_point() else value
            for name, value in tensors.items()
        }
        return cls(path, entries, tensors)

    def get_tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise InputError(f"{self.path} lacks the tensor {name}. Give the complete checkpoint.")
        return self.tensors[name]

    def pop_tensor(self, name: str) -> Tensor:
        tensor = self.get_tensor(name)
        del self.tensors[name]
        return tensor

    def pop_renamed(self, rules: Mapping[str, str]) -> dict[str, Tensor]:
        """Consume each tensor whose name starts with a pattern of `rules`, and return it renamed.

        Args:
            rules: Regular expressions and their replacements. The first match applies.
        """
        renamed = {}
        for pattern, replacement in rules.items():
            for name in list(self.tensors):
                if match := re.match(pattern, name):
                    new_name = match.expand(replacement) + name[match.end() :]
                    renamed[new_name] = self.tensors.pop(name)
        return renamed

    def discard_tensors(self, *patterns: str) -> None:
        """Consume the tensors without effect, whose names start with one of `patterns`."""
        self.pop_renamed(dict.fromkeys(patterns, ""))

    def count_layers(self, prefix: str) -> int:
        """Return the length of the module list whose tensors are named `prefix.INDEX.…`."""
        matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in self.tensors)
        return len({match[1] for match in matches if match})

    def reject_option(self, name: str, value: object, supported: object) -> NoReturn:
        raise InputError(
            f"{self.path} cannot be imported: {name} is {value!r}, and only {supported!r} is "
            "supported. Score that model's predictions with `sgg score` instead."
        )

    def require_options(self, config: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
        """Raise `InputError` if the flat `config` gives a key of `supported` another value."""
        for name, value in supported.items():
            if config.get(name, value) != value:
                self.reject_option(name, config[name], value)


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested dictionaries under keys such as `MODEL.RPN.NMS_THRESH`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        flat |= flatten_config(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


@dataclass
class ConvertedModule:
    """A registered detector or relation model.

    Attributes:
        settings: Those that differ from its `paper` preset.
        weights: Its complete state dict. A head's is that of the `PairwiseModel` around it.
        architecture: For a detector's `from_config`.
    """

    name: str
    settings: Settings
    weights: dict[str, Tensor]
    architecture: dict[str, Any] = field(default_factory=dict)


@dataclass
class Conversion:
    """The content of an imported run.

    Attributes:
        task: The one task that the weights were trained for, if the codebase trains one each.
    """

    detector: ConvertedModule | None
    model: ConvertedModule | None
    task: Task | None = None


class Converter(Protocol):
    """The module that converts one codebase's checkpoints."""

    CODEBASE: str

    def matches_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Return whether the tensor names are this codebase's, supported architecture or not."""

    def count_classes(self, checkpoint: Checkpoint) -> tuple[int, int | None]:
        """Return the numbers of object classes and of predicates (None for a detector)."""

    def convert_checkpoint(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Conversion:
        """Consume every tensor, and read the configuration beside the file."""
