"""Each operation on padded maps equals torch's or torchvision's on the unpadded maps."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import roi_align

from sgg.structures import grids
from sgg.structures.padded import PaddedTensor

SHAPES = [(5, 9), (8, 3), (1, 1)]
BOXES = torch.tensor([[0, 0, 1, 1], [0.1, 0.2, 0.6, 0.9], [0.9, 0.95, 1, 1], [0.5, 0.2, 0.5, 0.7]])


def create_maps(shapes):
    """The padding is not zero, so that reading it shows."""
    maps = PaddedTensor.from_tensors([torch.randn(*shape, 8) for shape in shapes])
    return maps.map_values(lambda values: values.where(maps.get_mask(2)[..., None], 99))


@pytest.fixture
def maps():
    torch.manual_seed(0)
    return create_maps(SHAPES)


def compute_roi_align(feature_map, output_size, **options):
    boxes = BOXES * torch.tensor(feature_map.shape[1::-1] * 2)
    return roi_align(
        feature_map.permute(2, 0, 1)[None], [boxes], output_size, aligned=True, **options
    )


def test_box_means_equal_roi_align(maps):
    expected = [compute_roi_align(item, 1).flatten(1) for item in maps.unpad()]
    torch.testing.assert_close(
        grids.compute_box_means(maps, BOXES.expand(3, -1, -1)), torch.stack(expected)
    )


def test_roi_align_on_replicated_borders_equals_unpadded(maps):
    boxes = [BOXES * torch.tensor(shape[::-1] * 2) for shape in SHAPES]
    values = grids.replicate_borders(maps).permute(0, 3, 1, 2)
    expected = torch.cat([compute_roi_align(item, 3, sampling_ratio=2) for item in maps.unpad()])
    torch.testing.assert_close(
        roi_align(values, boxes, 3, sampling_ratio=2, aligned=True), expected
    )


def test_resize_equals_interpolate(maps):
    shapes = [(9, 18), (16, 5), (2, 1)]
    resized = grids.resize_maps(maps, create_maps(shapes))
    for actual, item, (height, width) in zip(resized, maps.unpad(), shapes, strict=True):
        expected = F.interpolate(item.permute(2, 0, 1)[None], (height, width), mode="bilinear")
        torch.testing.assert_close(actual[:, :height, :width], expected[0], atol=2e-4, rtol=0)


def test_group_norm_ignores_padding(maps):
    norm, mask = nn.GroupNorm(2, 8), maps.get_mask(2)[:, None]
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    normalized = grids.apply_group_norm(norm, maps.values.permute(0, 3, 1, 2), mask)
    assert not (normalized * ~mask).any()
    for actual, item, (height, width) in zip(normalized, maps.unpad(), SHAPES, strict=True):
        expected = norm(item.permute(2, 0, 1)[None])[0]
        torch.testing.assert_close(actual[:, :height, :width], expected)


def test_flatten_puts_valid_cells_first_and_is_invertible(maps):
    flat = grids.flatten_maps(maps, maps.values)
    assert flat.mask.sum(1).tolist() == [45, 24, 1] and not flat.features[~flat.mask].any()
    torch.testing.assert_close(flat.features[1, :24], maps.unpad()[1].flatten(0, 1))
    torch.testing.assert_close(flat.centres[1, 4], torch.tensor([1.5 / 3, 1.5 / 8]))
    torch.testing.assert_close(grids.unflatten_cells(flat.features, maps).unpad(), maps.unpad())
