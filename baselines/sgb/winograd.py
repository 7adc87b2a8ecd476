"""Winograd convolution: on a 7x7 map, a 3x3 kernel takes 81 channel products instead of 441."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

MIN_MAP_COUNT = 64  # with fewer maps, transforming the kernel costs more than it saves


def _build_transforms(size: int) -> list[Tensor]:
    """Return the input, kernel and output transforms [(size + 2)², cells] of F(size, 3) in 2D.

    The interpolation points are evenly spaced on the projective line, which conditions them well.
    """
    point_count = size + 2
    angles = torch.arange(point_count, dtype=torch.float64)[:, None] * torch.pi / point_count
    inputs, kernel, outputs = (
        angles.sin() ** powers * angles.cos() ** powers.flip(0)
        for powers in map(torch.arange, (point_count, 3, size))
    )
    inputs = inputs.inverse().T[:, 1:-1].contiguous()  # the outer columns multiply the zero padding
    return [torch.kron(matrix, matrix).float() for matrix in (inputs, kernel, outputs)]


def select_convolution(conv: nn.Conv2d, size: int, map_count: int) -> Callable[[Tensor], Tensor]:
    """Return `conv`, or a faster equivalent for float32 inference on a CPU.

    Args:
        conv: A 3x3 convolution with padding 1 and a bias.
        size: The height and width of its inputs.
        map_count: The number of maps that all calls of the result will process.
    """
    is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    if not (is_inference and conv.weight.is_cpu and map_count >= MIN_MAP_COUNT):
        return conv
    input_transform, kernel_transform, output_transform = _build_transforms(size)
    kernels = kernel_transform @ conv.weight.permute(2, 3, 1, 0).flatten(2).flatten(0, 1)
    kernels = kernels.unflatten(1, (conv.in_channels, conv.out_channels))

    def convolve_maps(maps: Tensor) -> Tensor:
        """Map [n, in_channels, size, size] to [n, out_channels, size, size]."""
        assert conv.bias is not None
        points = input_transform.expand(len(maps), -1, -1).bmm(maps.flatten(2).mT)
        products = points.transpose(0, 1).bmm(kernels).transpose(0, 1)
        cells = output_transform.T.expand(len(maps), -1, -1).bmm(products).add_(conv.bias)
        return cells.mT.unflatten(2, (size, size))

    return convolve_maps
