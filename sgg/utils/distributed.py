"""The process group that `torchrun` started, through accelerate."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from sgg.data_prep.errors import InputError

T = TypeVar("T")
TIMEOUT = timedelta(hours=6)  # for the slowest process to cache or evaluate its shard


@dataclass(frozen=True)
class DistributedContext:
    """Collective operations. The default instance represents a single process."""

    accelerator: Any = None

    @classmethod
    def from_environment(cls, device: torch.device) -> Self:
        """Join the process group that torchrun's environment variables describe, if any."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls()
        import accelerate

        is_cpu = device.type == "cpu"
        handlers = [
            accelerate.DistributedDataParallelKwargs(find_unused_parameters=True),
            accelerate.InitProcessGroupKwargs("gloo" if is_cpu else "nccl", timeout=TIMEOUT),
        ]
        # Each training stage applies its own mixed precision.
        return cls(
            accelerate.Accelerator(cpu=is_cpu, mixed_precision="no", kwargs_handlers=handlers)
        )

    @property
    def world_size(self) -> int:
        return self.accelerator.num_processes if self.accelerator else 1

    @property
    def rank(self) -> int:
        return self.accelerator.process_index if self.accelerator else 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def get_shard(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's items. Shards are not padded, so one can be empty."""
        return items[self.rank :: self.world_size]

    def wait_for_all(self) -> None:
        """Block until every rank has reached this call."""
        if self.accelerator:
            self.accelerator.wait_for_everyone()

    def reduce_sum(self, values: Tensor) -> Tensor:
        """Return the element-wise sum of `values` over all ranks."""
        return self.accelerator.reduce(values, "sum") if self.accelerator else values

    def run_on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and broadcast its return value or its `InputError`."""
        if not self.accelerator:
            return function()
        from accelerate.utils import broadcast_object_list

        outcome: Any = None
        if self.is_main:
            try:
                outcome = function()
            except InputError as error:
                outcome = error
        (outcome,) = broadcast_object_list([outcome])
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Return `module` wrapped so that its gradients are averaged over all ranks."""
        if not self.accelerator:
            return module
        self.accelerator.free_memory()
        return self.accelerator.prepare_model(module, device_placement=False)

    def skip_gradient_sync(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Return a context in which the gradients of a wrapped `module` accumulate locally."""
        return self.accelerator.no_sync(module) if self.accelerator else nullcontext()


@contextmanager
def hide_process_group() -> Iterator[None]:
    """Within the block, libraries that query accelerate see a single process."""
    from accelerate import PartialState

    state = PartialState._shared_state
    saved_state = state.copy()
    state.clear()
    try:
        yield
    finally:
        state.update(saved_state)
