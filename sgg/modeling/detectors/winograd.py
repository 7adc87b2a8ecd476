"""Winograd's 3x3 convolution (Lavin and Gray, CVPR 2016), which oneDNN lacks on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional as F

POINTS = (0, 1, -1, 0.5, -2)  # of the interpolation, with infinity; these minimise rounding errors
KERNEL_SIZE = 3


def _build_vandermonde(column_count: int) -> Tensor:
    """Return [len(POINTS) + 1, column_count], which evaluates a polynomial at each point."""
    powers = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(column_count)
    return torch.cat([powers, torch.eye(column_count)[-1:]])


def _to_two_axes(transform: Tensor) -> Tensor:
    return torch.kron(transform.contiguous(), transform.contiguous())


class WinogradConvolution:
    """A frozen 3x3 convolution with a stride and a padding of 1. It stores 4 times the weights."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        """Transform `weight` [output channels, input channels, 3, 3]."""
        self.bias, self.input_size = bias, len(POINTS) + 1
        self.tile_size = self.input_size - KERNEL_SIZE + 1
        self.input_transform = _to_two_axes(_build_vandermonde(self.input_size).inverse().T).float()
        self.output_transform = _to_two_axes(_build_vandermonde(self.tile_size).T).float()
        kernels = weight.permute(2, 3, 1, 0).flatten(0, 1)
        weight_transform = _to_two_axes(_build_vandermonde(KERNEL_SIZE)).float()
        self.weight = torch.tensordot(weight_transform, kernels, 1)

    def __call__(self, maps: Tensor) -> Tensor:
        """Convolve `maps` [B, C, H, W], in channels-last memory format."""
        (height, width), size, step = maps.shape[2:], self.input_size, self.tile_size
        padding = (0, 0, 1, 1 + -width % step, 1, 1 + -height % step)
        tiles = F.pad(maps.permute(0, 2, 3, 1), padding).unfold(1, size, step).unfold(2, size, step)
        inputs = self.input_transform @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(size**2, -1)
        products = inputs.view(size**2, -1, maps.shape[1]) @ self.weight
        outputs = (self.output_transform @ products.flatten(1)).view(
            step, step, *tiles.shape[:3], -1
        )
        cells = outputs.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
        return (cells[:, :height, :width] + self.bias).permute(0, 3, 1, 2)
