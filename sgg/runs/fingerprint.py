"""The fingerprint of trained weights, which also verifies weight files without a checksum."""

import hashlib

import msgspec
from torch import nn

from sgg.data_prep.task import Task
from sgg.runs.metadata import RunInfo
from sgg.utils.weights import compute_weights_digest


def compute_fingerprint(description: object, *modules: nn.Module) -> str:
    """Return a digest of the JSON of `description`, and of the weights of `modules`."""
    content = msgspec.json.encode([description, compute_weights_digest(*modules)])
    return hashlib.sha256(content).hexdigest()[:16]


def compute_run_fingerprint(info: RunInfo, model: nn.Module | None) -> str:
    """Return `RunInfo.fingerprint`. The run of a detector has no `model`."""
    modules = [] if model is None else [model]
    if info.config.task is Task.SKETCH:
        return compute_weights_digest(*modules)[:16]
    return compute_fingerprint([info.trained_config or info.config, info.detector], *modules)
