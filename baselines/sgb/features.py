"""The box, position and union features that all heads of Scene-Graph-Benchmark share.

A head that uses them declares `NEEDS`. That codebase's boxes are in pixels of the network's input,
with inclusive corners.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.motifs.inputs import (
    MASK_SIZE,
    POSITION_DIM,
    ROI_SIZE,
    BucketedConv2d,
    RegionLayers,
    apply_batch_norm,
    build_mask_layers,
)
from sgg.baselines.sgb.winograd import select_convolution

NEEDS = ("union", "detector_outputs")
DEFAULT_CHANNELS, POSITION_HIDDEN_DIM, PAIR_BOXES_DIM = 32, 32, 32
MIN_NORMALIZER = 100  # pixels
FAST_MOMENTUM = 0.1  # of batch norms, for short runs
# At inference. On a CPU, convolutions are fastest on few maps, and linear layers on many rows.
MAP_CHUNK_SIZE, ROW_CHUNK_SIZE, GPU_CHUNK_SIZE = 64, 2048, 4096


def get_network_sizes(entities: sgg.Entities) -> Tensor:
    """Return [B, 1, 2] the unpadded width and height of the network's input."""
    sizes = entities.sizes if entities.network_sizes is None else entities.network_sizes
    return sizes[:, None]


def compute_network_boxes(entities: sgg.Entities) -> Tensor:
    """Return [B, N, 4] the boxes in pixels of the network's input."""
    return entities.boxes * get_network_sizes(entities).tile(2)


def append_centres_and_sizes(boxes: Tensor) -> Tensor:
    """Return [..., 8] the inclusive `boxes` [..., 4], their centres, and their sizes."""
    sizes = boxes[..., 2:] - boxes[..., :2] + 1
    return torch.cat([boxes, boxes[..., :2] + sizes / 2, sizes], -1)


def compute_pair_boxes(pairs: sgg.Pairs) -> Tensor:
    """Return [P, 32] the subject, object, union and intersection boxes of the causal heads.

    The last two add their inclusive pixel after normalisation, as trained weights expect.
    """
    scales = get_network_sizes(pairs.entities).amax(2, keepdim=True).clamp(min=MIN_NORMALIZER)
    ends = pairs.ends(append_centres_and_sizes(compute_network_boxes(pairs.entities)) / scales)
    subjects, objects = (values[:, :4] for values in ends)
    starts, stops = subjects[:, :2].maximum(objects[:, :2]), subjects[:, 2:].minimum(objects[:, 2:])
    intersection = append_centres_and_sizes(torch.cat([starts, stops], 1))
    intersection = intersection * (stops >= starts).all(1, keepdim=True)
    union = append_centres_and_sizes(sgg.enclosing(subjects, objects))
    return torch.cat([*ends, union, intersection], 1)


def _pad_rows(rows: Tensor, indices: tuple[Tensor, ...], mask: Tensor) -> Tensor:
    """Return [B, N, C] with `rows` [n, C] at `indices` of `mask` [B, N], and zeros elsewhere."""
    return rows.new_zeros(*mask.shape, rows.shape[1]).index_put(indices, rows)


def initialize_from_detector(head: nn.Module, detector: sgg.Detector | None) -> None:
    """Copy the detector's fc6 and fc7 into each `RegionLayers` of `head` that has their shapes."""
    for module in head.modules():
        if detector and isinstance(module, RegionLayers):
            module.copy_weights(detector.get_region_layers())


class BoxFeatures(nn.Module):
    """Trainable fc6 and fc7 on each box's RoI. Without images, `output_dim` is 0."""

    def __init__(self, spec: sgg.HeadSpec, dim: int) -> None:
        super().__init__()
        channels = spec.box_region_dim
        self.layers = RegionLayers(channels, dim, dropout=0) if channels else None
        self.output_dim = dim if channels else 0

    def forward(self, entities: sgg.Entities) -> Tensor:
        """Return [B, N, output_dim]."""
        if not (self.layers and entities.box_regions):
            return entities.boxes[..., :0]
        indices = entities.get_valid_indices()
        regions = entities.box_regions(indices[0], entities.boxes[indices], ROI_SIZE)
        return _pad_rows(self.layers(regions).relu(), indices, entities.mask)


def compute_box_positions(entities: sgg.Entities) -> Tensor:
    """Return [B, N, 9] each box's size, centre, corners and area, relative to the image."""
    values = append_centres_and_sizes(compute_network_boxes(entities))
    corners, centres, sizes = (values / get_network_sizes(entities).tile(4)).split([4, 2, 2], -1)
    return torch.cat([sizes, centres, corners, sizes[..., :1] * sizes[..., 1:]], -1)


class PositionFeatures(nn.Module):
    """Embeds `compute_box_positions`. `momentum` is that of the batch norm."""

    output_dim = POSITION_DIM

    def __init__(self, momentum: float = 0.001) -> None:
        super().__init__()
        self.input = nn.Linear(9, POSITION_HIDDEN_DIM)
        self.norm = nn.BatchNorm1d(POSITION_HIDDEN_DIM, momentum=momentum)
        self.output = nn.Linear(POSITION_HIDDEN_DIM, POSITION_DIM)

    def forward(self, entities: sgg.Entities) -> Tensor:
        """Return [B, N, output_dim]."""
        indices = entities.get_valid_indices()
        rows = self.input(compute_box_positions(entities)[indices]).float()
        rows = self.output(apply_batch_norm(self.norm, rows)).relu()
        return _pad_rows(rows, indices, entities.mask)


def compute_image_masks(entities: sgg.Entities) -> Tensor:
    """Return [B, N, 27, 27] whether each box covers each cell of a grid over the whole image."""
    corners = compute_network_boxes(entities) * (MASK_SIZE / get_network_sizes(entities)).tile(2)
    cells = torch.arange(MASK_SIZE, device=corners.device)
    starts, stops = corners[..., None].chunk(2, 2)
    is_covered = (cells >= starts.floor()) & (cells <= stops.ceil())
    return (is_covered[:, :, 1, :, None] & is_covered[:, :, 0, None]).float()


class UnionFeatures(nn.Module):
    """fc6 and fc7 on the union box's RoI from all levels, plus the masks of its two boxes.

    Args:
        dim: The output dimension.
        momentum: Of the batch norms.
        channels: Of the 7x7 maps; by default those of a box's RoI.
    """

    def __init__(
        self, spec: sgg.HeadSpec, dim: int, momentum: float = 0.01, channels: int = 0
    ) -> None:
        super().__init__()
        channels = channels or spec.box_region_dim or DEFAULT_CHANNELS
        self.reduce = None
        if spec.region_dim:
            self.reduce = BucketedConv2d(spec.region_dim, channels, 3, padding=1)
        self.masks = build_mask_layers(channels, momentum)
        self.layers, self.output_dim = RegionLayers(channels, dim, dropout=0), dim

    def forward(self, pairs: sgg.Pairs) -> Tensor:
        """Return [P, dim]. Inference works in chunks, and needs about 60 kB for each pair."""
        masks = torch.stack(pairs.ends(compute_image_masks(pairs.entities)), -1).permute(0, 3, 1, 2)
        regions, region_indices = self.reduce_unions(pairs) if self.reduce else (None, pairs.image)
        convolve = select_convolution(self.masks[4], ROI_SIZE, len(pairs))  # type: ignore[arg-type]
        first_layers, last_layers = self.masks[:4], self.masks[5:]

        def fuse_maps(masks: Tensor, indices: Tensor) -> Tensor:
            maps = last_layers(convolve(first_layers(masks)))
            return (maps if regions is None else maps + regions.index_select(0, indices)).flatten(1)

        def embed_pairs(*inputs: Tensor) -> Tensor:
            return self.layers(self._map_chunks(fuse_maps, MAP_CHUNK_SIZE, *inputs)).relu_()

        return self._map_chunks(embed_pairs, ROW_CHUNK_SIZE, masks, region_indices)

    def reduce_unions(self, pairs: sgg.Pairs) -> tuple[Tensor, Tensor]:
        """Return the maps [U, channels, 7, 7] of the union boxes, and each pair's index [P].

        Equal boxes, such as those of (i, j) and (j, i), share a map, except in training on a GPU,
        where finding them would wait for the device.
        """
        pool_regions, images = pairs.entities.regions, pairs.image
        assert self.reduce
        assert pool_regions
        boxes = sgg.enclosing(*pairs.ends(pairs.entities.boxes))
        indices = torch.arange(len(pairs), device=boxes.device)
        if len(pairs) and (boxes.is_cpu or not self.training):
            rois, indices = torch.cat([images[:, None], boxes], 1).unique(False, True, dim=0)
            images, boxes = rois[:, 0].long(), rois[:, 1:]
        convolve = select_convolution(self.reduce, ROI_SIZE, len(boxes))

        def reduce_regions(images: Tensor, boxes: Tensor) -> Tensor:
            return F.relu(convolve(pool_regions(images, boxes, ROI_SIZE)))

        return self._map_chunks(reduce_regions, MAP_CHUNK_SIZE, images, boxes), indices

    def _map_chunks(self, function: Callable[..., Tensor], size: int, *inputs: Tensor) -> Tensor:
        """Apply `function` to `inputs` [n, ...]; at inference on a CPU, to `size` rows at once."""
        size = size if inputs[0].is_cpu else GPU_CHUNK_SIZE
        if self.training or len(inputs[0]) <= size:
            return function(*inputs)
        chunks = zip(*(tensor.split(size) for tensor in inputs), strict=True)
        return torch.cat([function(*chunk) for chunk in chunks])
