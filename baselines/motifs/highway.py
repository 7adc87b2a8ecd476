"""The highway LSTMs that propagate context between boxes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def call_uncompiled(function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function` outside `torch.compile`, which would unroll its loop for each length."""
    is_compiling = torch.compiler.is_compiling()  # `disable` imports the compiler, which is slow
    return (torch.compiler.disable(function) if is_compiling else function)(*arguments)


class HighwaySteps:
    """The recurrence of a highway LSTM, in place and without autograd: nine operators a step.

    Args:
        projected: [N, B, 6 x hidden] the inputs' terms, with both biases. The blocks are the
            input, forget, output and carry gates, the candidate memory, and the highway.
        weight: [5 x hidden, hidden] of the previous output.
        dropout_mask: [B, hidden], or None.
    """

    def __init__(self, projected: Tensor, weight: Tensor, dropout_mask: Tensor | None) -> None:
        self.weight, self.dropout_mask = weight, dropout_mask
        # Each step replaces its terms with their activations.
        self.blocks = projected.to(weight.dtype, copy=True, memory_format=torch.contiguous_format)
        shape = 2, len(projected) + 1, projected.shape[1], weight.shape[1]
        self.outputs, self.memories = weight.new_zeros(shape)  # the first is the initial state

    def iterate_outputs(self) -> Iterator[Tensor]:
        """Yield each step's output [B, hidden]. The caller may add to the next step's `blocks`."""
        hidden, weight = self.weight.shape[1], self.weight.T
        outputs, memories = self.outputs.unbind(), self.memories.unbind()
        views = self.blocks[..., : 5 * hidden], self.blocks[..., : 4 * hidden]
        steps = zip(*(view.unbind() for view in (*views, *self.blocks.chunk(6, -1))), strict=True)
        for step, (terms, gates, *blocks) in enumerate(steps):
            input_gate, forget_gate, output_gate, carry, candidate, highway = blocks
            terms.addmm_(outputs[step], weight)
            gates.sigmoid_()
            memory = torch.mul(forget_gate, memories[step], out=memories[step + 1])
            memory.addcmul_(input_gate, candidate.tanh_())
            output = torch.tanh(memory, out=outputs[step + 1]).mul_(output_gate)
            torch.lerp(highway, output, carry, out=output)
            yield output if self.dropout_mask is None else output.mul_(self.dropout_mask)


class _HighwayFunction(torch.autograd.Function):
    """`HighwaySteps` with a backward pass of three operators a step."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, dropout_mask: Tensor | None) -> Tensor:
        steps = HighwaySteps(projected, weight, dropout_mask)
        for _ in steps.iterate_outputs():
            pass
        ctx.save_for_backward(steps.blocks, steps.outputs, steps.memories, weight, dropout_mask)
        return steps.outputs[1:].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        blocks, outputs, memories, weight, dropout_mask = ctx.saved_tensors
        input_gate, forget_gate, output_gate, carry, candidate, highway = blocks.chunk(6, -1)
        hidden, squashed = weight.shape[1], memories[1:].tanh()
        gates, zeros = blocks[..., : 4 * hidden], torch.zeros_like(squashed)
        slopes = gates.addcmul(gates, gates, value=-1).chunk(4, -1)
        # The derivatives of each step's memory and output [N, B, 7, hidden], with respect to its
        # six blocks and the previous memory.
        columns = candidate * slopes[0], memories[:-1] * slopes[1], zeros, zeros
        memory_slopes = torch.stack(
            [*columns, input_gate * (1 - candidate.square()), zeros, forget_gate], 2
        )
        gated = carry * squashed * slopes[2], (output_gate * squashed - highway) * slopes[3]
        output_slopes = torch.stack([zeros, zeros, *gated, zeros, 1 - carry, zeros], 2)
        through_memory = carry * output_gate * (1 - squashed.square())
        output_slopes.addcmul_(through_memory[:, :, None], memory_slopes)
        if dropout_mask is not None:
            output_slopes.mul_(dropout_mask[:, None])

        # From the last step, `output_slopes` is overwritten with the gradients.
        output_grads = gradients[0].clone(memory_format=torch.contiguous_format)
        block_grads = output_slopes.flatten(2)[..., : 6 * hidden]
        term_grads = block_grads[..., : 5 * hidden]
        memory_grads, broadcast_grads = output_slopes[:, :, 6:], output_grads[:, :, None]
        views = (
            output_slopes,
            memory_slopes,
            output_grads,
            broadcast_grads,
            term_grads,
            memory_grads,
        )
        steps, next_grads = zip(*(view.unbind() for view in views), strict=True), None
        for grads, memory_slope, output_grad, broadcast_grad, *own_grads in reversed(list(steps)):
            if next_grads:
                output_grad.addmm_(next_grads[0], weight)
            grads.mul_(broadcast_grad)
            if next_grads:
                grads.addcmul_(memory_slope, next_grads[1])
            next_grads = own_grads
        return block_grads, term_grads.flatten(0, 1).T @ outputs[:-1].flatten(0, 1), None


class HighwayCell(nn.Module):
    """An LSTM cell whose output is mixed, by one more gate, with a projection of its input."""

    def __init__(self, input_dim: int, hidden: int, dropout: float, bias: bool = False) -> None:
        super().__init__()
        self.hidden, self.dropout = hidden, dropout
        self.from_input = nn.Linear(input_dim, 6 * hidden, bias)
        self.from_state = nn.Linear(hidden, 5 * hidden)
        with torch.no_grad():
            for layer in (self.from_input, self.from_state):
                for block in layer.weight.split(hidden):
                    nn.init.orthogonal_(block)
            if bias:
                self.from_input.bias.zero_()
            self.from_state.bias.zero_()[hidden : 2 * hidden] = 1  # the forget gate

    def sample_dropout_mask(self, sequence_count: int) -> Tensor | None:
        """Return [sequence_count, hidden], which all steps share, or None without dropout."""
        if not (self.training and self.dropout):
            return None
        return F.dropout(self.from_state.weight.new_ones(sequence_count, self.hidden), self.dropout)

    def project_inputs(self, inputs: Tensor) -> Tensor:
        """Return the terms [N, B, 6 x hidden] of `inputs` [N, B, input_dim], with both biases."""
        bias = F.pad(self.from_state.bias, (0, self.hidden))
        if self.from_input.bias is not None:
            bias = bias + self.from_input.bias
        return F.linear(inputs, self.from_input.weight, bias)

    def forward(self, inputs: Tensor, dropout_mask: Tensor | None) -> Tensor:
        """Return the outputs [N, B, hidden] for the time-major `inputs` [N, B, input_dim]."""
        projected = self.project_inputs(inputs)
        return call_uncompiled(
            _HighwayFunction.apply, projected, self.from_state.weight, dropout_mask
        )


def compute_reversal(mask: Tensor) -> Tensor:
    """Return the permutation [N, B, 1] that reverses the boxes in `mask` [B, N], before padding."""
    steps = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    return ((mask.sum(1) - steps[:, None]) % mask.shape[1])[..., None]


class AlternatingLSTM(nn.Module):
    """Highway layers that are stacked in alternating directions."""

    def __init__(self, input_dim: int, hidden: int, layer_count: int, dropout: float) -> None:
        super().__init__()
        dims = [input_dim] + [hidden] * (layer_count - 1)
        self.cells = nn.ModuleList(HighwayCell(dim, hidden, dropout) for dim in dims)

    def forward(self, sequence: Tensor, mask: Tensor) -> Tensor:
        """Return [B, N, hidden] from `sequence` [B, N, input_dim] and `mask` [B, N]."""
        reversal = compute_reversal(mask)
        sequence = sequence.transpose(0, 1).contiguous()
        for depth, cell in enumerate(self.cells):
            assert isinstance(cell, HighwayCell)
            if depth:
                sequence = sequence.gather(0, reversal.expand_as(sequence))
            sequence = cell(sequence, cell.sample_dropout_mask(len(mask)))
        if len(self.cells) % 2 == 0:
            sequence = sequence.gather(0, reversal.expand_as(sequence))
        return sequence.transpose(0, 1) * mask[..., None]
