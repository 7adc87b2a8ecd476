"""The state that a stage needs to resume exactly, and the signals that ask for a checkpoint."""

import signal
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from sgg.utils.weights import load_weights, read_tensors, write_tensors

SCALER_KEYS = ("scale", "_growth_tracker")


@dataclass
class TrainingState:
    """It holds no random state, because each step seeds itself."""

    module: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    step: int = 0
    validated_at: int = 0  # the step of the last validation
    scores: list[float] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Write a checkpoint atomically."""
        progress = {"step": self.step, "validated_at": self.validated_at, "scores": self.scores}
        progress |= {name: self.scaler.state_dict().get(name, 0) for name in SCALER_KEYS}
        groups = {
            "weights": self.module.state_dict(),
            "best": self.best_weights,
            "progress": {k: torch.tensor(v, dtype=torch.float64) for k, v in progress.items()},
            **self.optimizer.state_dict()["state"],
        }
        write_tensors(
            path, {f"{g}/{k}": v for g, items in groups.items() for k, v in items.items()}
        )

    def load(self, path: Path) -> None:
        """Restore the checkpoint that `save` wrote."""
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in read_tensors(path, "Delete it to repeat this stage.").items():
            group, name = key.split("/", 1)
            groups[group][name] = value
        load_weights(self.module, groups.pop("weights", {}), path)
        self.best_weights, progress = groups.pop("best", {}), groups.pop("progress")
        self.step, self.validated_at = int(progress["step"]), int(progress["validated_at"])
        self.scores = progress["scores"].tolist()
        if self.scaler.is_enabled():
            scale, tracker = (progress[name] for name in SCALER_KEYS)
            stored = {"scale": float(scale), "_growth_tracker": int(tracker)}
            self.scaler.load_state_dict(self.scaler.state_dict() | stored)
        moments = {int(index): values for index, values in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


@dataclass
class SignalHandler:
    """Defers SIGTERM and the first Ctrl-C until the current step is complete and saved."""

    received: int = 0
    defers_exit: bool = True  # false while there is nothing to save

    def _handle_signal(self, number: int, _: object) -> None:
        if not self.defers_exit or (self.received and number == signal.SIGINT):
            raise SystemExit(128 + number)
        self.received = number

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handle the signals within the block, and then restore the previous handlers."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
        previous_handlers = [signal.signal(number, self._handle_signal) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, previous_handlers, strict=True):
                signal.signal(number, handler)
