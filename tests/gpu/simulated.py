"""A simulated GPU, which computes on the CPU but keeps CUDA's rules.

Its tensors cannot be mixed with the host's, and each synchronising operation is recorded.
It cannot show speed, memory, or the rounding of real kernels. Importing it patches torch.
"""

import threading
import traceback
from collections import Counter
from contextlib import contextmanager

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPYING = {aten._to_copy, aten.copy_}
# These make the host read a value, or the size of their result.
READING = {
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select),
    *(aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.isin),
}
operators, waits = Counter(), []


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend("sim", Backend())
_library = torch.library.Library("_", "IMPL")  # mixed precision is tested on the CPU
_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
DEVICE = torch.device("sim:0")


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, cpu_tensor.shape, **layout, dtype=cpu_tensor.dtype, device=DEVICE
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch_op(op, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["cpu_tensor"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Remote(tensors["cpu_tensor"])

    def __repr__(self):
        return f"Remote({self.cpu_tensor})"

    def tolist(self):
        return self.cpu().tolist()


def _record_wait(reason):
    frames = traceback.extract_stack()
    callers = [f for f in frames if "/torch/" not in f.filename and f.filename != __file__]
    waits.append(f"{reason} in {callers[-1].name}, {callers[-1].filename}:{callers[-1].lineno}")


def _dispatch_op(op, args, kwargs):
    operators[op] += 1
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote = any(isinstance(tensor, Remote) for tensor in tensors)
    target, packet = kwargs.get("device"), op.overloadpacket
    is_output_remote = remote if target is None else torch.device(target).type == DEVICE.type
    if not (remote or is_output_remote):
        return op(*args, **kwargs)
    local = [tensor for tensor in tensors if not isinstance(tensor, Remote) and tensor.ndim]
    if packet in COPYING:
        source = args[packet is aten.copy_]
        is_output_remote = isinstance(args[0], Remote) if packet is aten.copy_ else is_output_remote
        queued = is_output_remote and (kwargs.get("non_blocking") or args[2:] == (True,))
        if isinstance(source, Remote) != is_output_remote and not queued:
            _record_wait("a copy")
    elif packet in INDEXING and isinstance(args[0], Remote):
        if any(tensor is args[2] for tensor in local if args[2:]):
            raise RuntimeError(f"{op} writes values that are on the host")
        number = packet is not aten.index and not isinstance(args[2], Remote)
        if (
            local
            or number
            or any(index is not None and index.dtype == torch.bool for index in args[1])
        ):
            _record_wait("an index")
    elif remote and local:
        raise RuntimeError(f"{op} has tensors on two devices")
    elif packet in READING or (op.namespace == "torchvision" and "nms" in op.name()):
        _record_wait(packet.__name__)
    inner_args, inner_kwargs = tree_map(lambda x: getattr(x, "cpu_tensor", x), (args, kwargs))
    result = op(*inner_args, **inner_kwargs | ({} if target is None else {"device": "cpu"}))
    if not is_output_remote:
        return result
    result = tree_map(lambda x: Remote(x) if isinstance(x, torch.Tensor) else x, result)
    return result if result is None else return_and_correct_aliasing(op, args, kwargs, result)


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _dispatch_op(op, args, kwargs or {})


def _wrap_constructor(constructor):
    """Torch copies these to the device without passing through a dispatch mode."""

    def wrapper(*args, device=None, **kwargs):
        like = args[0] if args[1:] and isinstance(args[0], torch.Tensor) else None
        if isinstance(like, Remote):
            return constructor(like.cpu_tensor, *args[1:], **kwargs).to(device or DEVICE)
        return constructor(*args, **kwargs).to(device) if device else constructor(*args, **kwargs)

    return wrapper


def _run_gru_cell(cell, inputs, state=None):
    """Off the CPU, torch asks for a fused kernel."""
    state = inputs.new_zeros(len(inputs), cell.hidden_size) if state is None else state
    new, old = (
        F.linear(inputs, cell.weight_ih, cell.bias_ih),
        F.linear(state, cell.weight_hh, cell.bias_hh),
    )
    (new_r, new_z, new_n), (old_r, old_z, old_n) = new.chunk(3, 1), old.chunk(3, 1)
    candidate = (new_n + (new_r + old_r).sigmoid() * old_n).tanh()
    return candidate.lerp(state, (new_z + old_z).sigmoid())


def _run_lstm(lstm, sequence):
    """One layer and direction of `nn.LSTM`, which also asks for a fused kernel."""
    hidden = cell = sequence.new_zeros(sequence.shape[1], lstm.hidden_size)
    outputs = []
    for inputs in F.linear(sequence, lstm.weight_ih_l0, lstm.bias_ih_l0):
        gates = inputs + F.linear(hidden, lstm.weight_hh_l0, lstm.bias_hh_l0)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        outputs.append(hidden := output_gate.sigmoid() * cell.tanh())
    return torch.stack(outputs), (hidden, cell)


@contextmanager
def simulate_device():
    """For this thread, and those that it starts."""
    run = threading.Thread.run

    def run_in_mode(thread):
        with _Mode():
            run(thread)

    threading.Thread.run, torch.nn.GRUCell.forward = run_in_mode, _run_gru_cell
    torch.nn.LSTM.forward = _run_lstm
    torch.tensor, torch.as_tensor = (
        _wrap_constructor(torch.tensor),
        _wrap_constructor(torch.as_tensor),
    )
    torch.Tensor.new_tensor = _wrap_constructor(torch.Tensor.new_tensor)
    with _Mode(), torch.autograd.set_multithreading_enabled(False):
        yield DEVICE
