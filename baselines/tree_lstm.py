"""Spanning trees over an image's boxes, and LSTMs over those trees."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Tree(NamedTuple):
    """A left-child right-sibling tree over each image's boxes.

    Nodes are numbered in order of insertion, and the index N is the null node.
    """

    order: Tensor  # [B, N] the box of each node; padding comes last
    parent: Tensor  # [B, N]
    children: Tensor  # [B, N, 2] the first child, and the next sibling


@torch.no_grad()
def build_spanning_tree(scores: Tensor, mask: Tensor) -> Tree:
    """Return the maximum spanning tree of `scores` [B, N, N] over `mask` [B, N] (Prim's method).

    The root is the box with the highest mean score.
    """
    image_count, null = mask.shape
    image = torch.arange(image_count, device=mask.device)
    keys = (scores * mask[:, None]).sum(2)  # after the root: each box's best edge into the tree
    in_tree, nearest = torch.zeros_like(mask), torch.full_like(mask, null, dtype=torch.long)
    order, parent = torch.zeros_like(nearest), torch.full_like(nearest, null)
    children = nearest.new_full((image_count, null + 1, 2), null)
    last_child = nearest.new_full((image_count, null + 1), null)
    for node in range(null):
        box = keys.where(mask, -1).where(~in_tree, -2).argmax(1)
        neighbour = nearest[image, box].where(mask[image, box], null)
        sibling = last_child[image, neighbour].where(neighbour < null, null)
        order[:, node], parent[:, node] = box, neighbour.where(sibling == null, sibling)
        nodes = torch.full_like(box, node)
        children[image, parent[:, node], (sibling < null).long()] = nodes
        last_child[image, neighbour] = nodes
        in_tree.scatter_(1, box[:, None], True)
        is_better = scores[image, box] > (keys if node else -1)
        keys, nearest = scores[image, box].where(is_better, keys), nearest.where(~is_better, node)
    return Tree(order, parent, children[:, :null])


class TreeCell(nn.Module):
    """An LSTM cell with a forget gate for each of its source nodes.

    With `highway`, another gate mixes the output with a projection of the input.
    """

    def __init__(
        self, input_dim: int, hidden: int, source_count: int, highway: bool = False
    ) -> None:
        super().__init__()
        self.hidden, self.highway = hidden, highway
        gate_dim = (3 + source_count + highway) * hidden
        self.from_input = nn.Linear(input_dim, gate_dim + highway * hidden)
        self.from_nodes = nn.Linear(source_count * hidden, gate_dim, bias=False)

    def create_states(self, inputs: Tensor) -> Tensor:
        """Return zeros [B, N + 1, 2, hidden]: the output and memory of each node, and of null."""
        shape = len(inputs), inputs.shape[1] + 1, 2, self.hidden
        return inputs.new_zeros(shape, dtype=torch.float32)

    def forward(
        self,
        projected: Tensor,
        states: Tensor,
        node: int,
        sources: Tensor,
        dropout_mask: Tensor | None = None,
    ) -> Tensor:
        """Return `states` with that of `node` computed from the nodes `sources` [B, source_count].

        `projected` is `from_input` of the node's input. `dropout_mask` [B, hidden] multiplies
        the output.
        """
        outputs, memories = states.take_along_dim(sources[..., None, None], 1).unbind(2)
        if self.highway:
            projected, carried = projected.tensor_split([-self.hidden], 1)
        gates = projected + self.from_nodes(outputs.flatten(1))
        gates = gates.float().unflatten(1, (-1, self.hidden))
        retained = (gates[:, 3 : 3 + sources.shape[1]].sigmoid() * memories).sum(1)
        memory = gates[:, 0].sigmoid() * gates[:, 1].tanh() + retained
        output = gates[:, 2].sigmoid() * memory.tanh()
        if self.highway:
            output = carried.float().lerp(output, gates[:, -1].sigmoid())
        if dropout_mask is not None:
            output = output * dropout_mask
        return states.select_scatter(torch.stack([output, memory], 1), 1, node)


class TreeLSTM(nn.Module):
    """A bidirectional tree LSTM: a top-down and a bottom-up pass, merged by a linear layer.

    The `released` form instead concatenates two highway LSTMs of half of the dimension.
    """

    def __init__(self, input_dim: int, hidden: int, released: bool = False) -> None:
        super().__init__()
        down_dim, up_dim = (hidden // 2, hidden - hidden // 2) if released else (hidden, hidden)
        self.down = TreeCell(input_dim, down_dim, 1, highway=released)
        self.up = TreeCell(input_dim, up_dim, 2, highway=released)
        self.merge = nn.Identity() if released else nn.Linear(2 * hidden, hidden)

    def forward(self, boxes: Tensor, tree: Tree) -> Tensor:
        """Return the context [B, N, hidden] of the box features `boxes` [B, N, input_dim]."""
        inputs, outputs = boxes.take_along_dim(tree.order[..., None], 1), []
        passes = (self.down, tree.parent[..., None], 1), (self.up, tree.children, -1)
        for cell, sources, direction in passes:
            states, projected = cell.create_states(inputs), cell.from_input(inputs).unbind(1)
            for node in range(inputs.shape[1])[::direction]:
                states = cell(projected[node], states, node, sources[:, node])
            outputs.append(states[:, :-1, 0])
        context = self.merge(torch.cat(outputs, -1))
        return context.take_along_dim(tree.order.argsort(1)[..., None], 1)
