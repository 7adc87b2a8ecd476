import pytest
import torch
from torch.nn import functional as F

from sgg.modeling.detectors.winograd import WinogradConvolution


@pytest.mark.parametrize("size", [(1, 1), (8, 4), (7, 10)])
def test_winograd_convolution_matches_direct_convolution(size):
    torch.manual_seed(0)
    maps, weight, bias = torch.randn(2, 3, *size), torch.randn(5, 3, 3, 3), torch.randn(5)
    expected = F.conv2d(maps, weight, bias, padding=1)
    torch.testing.assert_close(WinogradConvolution(weight, bias)(maps), expected, atol=1e-4, rtol=0)
