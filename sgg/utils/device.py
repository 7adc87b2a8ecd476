"""Device selection, numerical precision, and transfers that do not stall a GPU."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from sgg.data_prep.errors import InputError
from sgg.utils.distributed import DistributedContext

CPU = torch.device("cpu")
AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MAX_DEFAULT_WORKERS = 12


@dataclass(frozen=True)
class ExecutionConfig:
    """Where and how networks run. Apart from `precision`, it changes no result beyond rounding.

    Attributes:
        device: This process's device.
        precision: Of inference and of cached features. Training has its own setting.
        compile: Whether networks go through `torch.compile`.
        workers: The number of `DataLoader` worker processes.
        cache: Whether the feature cache is read and written.
        distributed: The process group.
    """

    device: torch.device = CPU
    precision: str = "fp32"
    compile: bool = False
    workers: int = 0
    cache: bool = True
    distributed: DistributedContext = field(default_factory=DistributedContext)

    @classmethod
    def from_options(
        cls,
        device: str | torch.device | None = None,
        *,
        precision: str = "fp32",
        compile: bool = False,
        workers: int | None = None,
        cache: bool = True,
    ) -> Self:
        """Validate a command's options, fill in their defaults, and join torchrun's group."""
        if precision not in ("fp32", "bf16"):
            raise InputError(f"Invalid precision {precision!r}. Use fp32 or bf16.")
        if workers is not None and workers < 0:
            raise InputError(f"Invalid worker count {workers}: expected 0 or more.")
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        if compile and not any(map(shutil.which, compilers)):
            raise InputError(
                f"--compile needs a C++ compiler, such as {compilers[0]}. Install one."
            )
        name = device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            device = torch.empty(0, device=name).device
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0].split(". ")[0]
            raise InputError(f"Device {name} cannot be used: {cause}. Try --device cpu.") from None
        distributed = DistributedContext.from_environment(device)
        if distributed.accelerator and device.type != "cpu":
            device = distributed.accelerator.device
        if workers is None:
            workers = _count_spare_cores() if device.type == "cuda" else 0
        return cls(device, precision, compile, workers, cache, distributed)

    def compile_modules(self, modules: Iterable[nn.Module]) -> None:
        """Compile `modules` if `compile` is set: in place, so that weights keep their names."""
        for module in modules if self.compile else ():
            module.compile(dynamic=True)


def _count_spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores_per_process = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(0, min(MAX_DEFAULT_WORKERS, cores_per_process - 1))


def supports_bf16(device: torch.device) -> bool:
    """Return whether `device` is a GPU with bfloat16 tensor cores: Ampere or later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def enable_autocast(precision: str, device: torch.device) -> torch.autocast:
    """Return the autocast context for `precision`, which is enabled for bf16 and fp16."""
    dtype = AUTOCAST_DTYPES.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@contextmanager
def set_tf32(enabled: bool, device: torch.device) -> Iterator[None]:
    """Allow or forbid TF32 arithmetic on a CUDA device, and restore the caller's choice."""
    if device.type != "cuda":
        yield
        return
    # torch has two forms of these flags, and raises if they disagree, so both are set.
    cuda, cudnn, mkldnn = cast(
        Any, (torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn)
    )
    saved = [(b, b.fp32_precision) for b in (cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul)]
    matmul_precision = "highest"
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    cudnn.allow_tf32 = enabled
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    try:
        yield
    finally:
        cudnn.allow_tf32 = saved[0][1] == "tf32"
        torch.set_float32_matmul_precision(matmul_precision)
        for backend, value in saved:
            backend.fp32_precision = value


def set_seed(seed: int, device: torch.device) -> None:
    """Seed the default generators of the CPU and of `device`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


def copy_to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Queue a copy of host data to `device`, without waiting for the device."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.contiguous().pin_memory(device)
    return tensor.to(device, non_blocking=device.type != "cpu")


class HostTransfer:
    """One queued device-to-host copy of several tensors. Only `wait` blocks."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._event = [tensor.detach() for tensor in tensors], None
        if all(tensor.is_cpu for tensor in tensors):
            return
        # The widest types come first, so that every slice of the buffer is aligned.
        order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())
        chunks = [self._tensors[index].reshape(-1).contiguous() for index in order]
        buffer = torch.cat([chunk.view(torch.uint8) for chunk in chunks if chunk.numel()])
        host_buffer = buffer.to(CPU, non_blocking=buffer.is_cuda)
        host_chunks = host_buffer.split([chunk.nbytes for chunk in chunks])
        for index, chunk in zip(order, host_chunks, strict=True):
            self._tensors[index] = chunk.view(tensors[index].dtype).view(tensors[index].shape)
        if buffer.is_cuda:
            self._event = torch.cuda.current_stream(buffer.device).record_event()

    def wait(self) -> list[np.ndarray]:
        """Return the tensors as arrays, once the device has produced them."""
        if self._event:
            self._event.synchronize()
        return [tensor.numpy() for tensor in self._tensors]


def find_nonzero(mask: Tensor, count: int) -> Tensor:
    """Return `mask.nonzero()`, [count, mask.ndim]. A known `count` spares a wait for the device."""
    if mask.device.type in ("cpu", "mps"):
        return mask.nonzero()
    return torch.nonzero_static(mask, size=count)


def round_up_to_bucket(length: int, multiple: int, device: torch.device) -> int:
    """Round an axis length up on a GPU, where each new tensor shape needs new kernel plans."""
    return length if device.type == "cpu" else -(-length // multiple) * multiple
