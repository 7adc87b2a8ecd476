"""Box and pair encoders: the authors' released ones, and cheaper ones on cached features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg

ROI_SIZE, MASK_SIZE, INPUT_SIZE, POSITION_DIM = 7, 27, 592, 128
VGG_DROPOUT, POSITION_DROPOUT = 0.5, 0.1
DEFAULT_CHANNELS = 64
PAIR_BUCKET_SIZE = 128


class BucketedConv2d(nn.Conv2d):
    """Pads the batch axis on a GPU, where each new input shape needs new cuDNN plans."""

    def forward(self, maps: Tensor) -> Tensor:
        """Map [P, in_channels, H, W] to [P, out_channels, h, w]."""
        if maps.is_cpu:
            return super().forward(maps)
        padded = F.pad(maps, (0,) * 7 + (-len(maps) % PAIR_BUCKET_SIZE,))
        return super().forward(padded)[: len(maps)]


class RegionLayers(nn.Sequential):
    """A trainable copy of the detector's fc6 and fc7, where it has layers of that shape."""

    def __init__(self, channels: int, dim: int, dropout: float = VGG_DROPOUT) -> None:
        first, second = (
            sgg.WideLinear(channels * ROI_SIZE * ROI_SIZE, dim),
            sgg.WideLinear(dim, dim),
        )
        super().__init__(nn.Flatten(), first, nn.ReLU(), nn.Dropout(dropout), second)

    def copy_weights(self, sources: list[nn.Linear]) -> None:
        """Initialise from the detector's layers `sources`, if all shapes match."""
        layers = [layer for layer in self if isinstance(layer, nn.Linear)]
        if [layer.weight.shape for layer in layers] == [layer.weight.shape for layer in sources]:
            for layer, source in zip(layers, sources, strict=True):
                layer.load_state_dict(source.state_dict())


def apply_batch_norm(norm: nn.BatchNorm1d, rows: Tensor) -> Tensor:
    """Normalise `rows` [n, C]. With fewer than two rows, use the running statistics."""
    if len(rows) > 1:
        return norm(rows)
    return F.batch_norm(rows, norm.running_mean, norm.running_var, norm.weight, norm.bias)


class ReleasedBoxEncoder(nn.Module):
    """Encodes each box's RoI features, and its position in pixels of the network's input."""

    def __init__(self, spec: sgg.HeadSpec, appearance: int) -> None:
        super().__init__()
        self.layers = RegionLayers(spec.region_dim, appearance) if spec.region_dim else None
        self.norm = nn.BatchNorm1d(4, momentum=0.001)
        self.place = nn.Sequential(
            nn.Linear(4, POSITION_DIM), nn.ReLU(), nn.Dropout(POSITION_DROPOUT)
        )
        self.output_dim = POSITION_DIM + (appearance if self.layers else 0)

    @staticmethod
    def _to_input_pixels(boxes: Tensor, sizes: Tensor) -> Tensor:
        """Return cxcywh [n, 4] at `INPUT_SIZE`, from pixel `boxes` [n, 4] and image `sizes`."""
        start, end = (boxes * INPUT_SIZE / sizes.amax(1, keepdim=True)).split(2, 1)
        return torch.cat([(start + end) / 2, end - start], 1)

    def fit_statistics(self, train: sgg.Split) -> None:
        """Initialise the batch norm, whose running statistics would take thousands of steps."""
        counts = torch.from_numpy(train.box_offsets).diff()
        sizes = torch.from_numpy(train.sizes).repeat_interleave(counts, 0)
        positions = self._to_input_pixels(torch.from_numpy(train.boxes), sizes)
        variance, mean = torch.var_mean(positions, 0, correction=0)
        self.norm.load_state_dict({"running_mean": mean, "running_var": variance + 1}, strict=False)

    def forward(self, entities: sgg.Entities) -> Tensor:
        """Return [B, N, output_dim]."""
        indices = entities.get_valid_indices()
        boxes, sizes = entities.boxes[indices], entities.sizes[indices[0]]
        positions = self._to_input_pixels(boxes * sizes.tile(2), sizes)
        features = [self.place(apply_batch_norm(self.norm, positions))]
        if self.layers and entities.regions:
            appearance = self.layers(entities.regions(indices[0], boxes, ROI_SIZE)).relu()
            features.append(F.dropout(appearance, VGG_DROPOUT, self.training))
        rows = torch.cat(features, 1)
        return rows.new_zeros(*entities.mask.shape, self.output_dim).index_put(indices, rows)


class CachedBoxEncoder(nn.Module):
    """Encodes the detector's cached box features, and the box geometry."""

    def __init__(self, spec: sgg.HeadSpec, appearance: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.appearance = None
        if spec.feature_dim:
            projection = nn.Linear(spec.feature_dim, appearance)
            self.appearance = nn.Sequential(nn.Dropout(dropout), projection, nn.Tanh())
        self.place = nn.Sequential(
            nn.Linear(spec.box_geometry_dim, hidden), nn.ReLU(), nn.Dropout(dropout)
        )
        self.output_dim = hidden + (appearance if self.appearance else 0)

    def forward(self, entities: sgg.Entities) -> Tensor:
        """Return [B, N, output_dim]."""
        features = self.place(entities.geometry)
        if self.appearance:
            return torch.cat([features, self.appearance(entities.features)], -1)
        return features


def compute_box_masks(subjects: Tensor, objects: Tensor) -> Tensor:
    """Return [P, 2, 27, 27] each box's [P, 4] coverage of the union box's cells, minus 0.5."""
    union = sgg.enclosing(subjects, objects)[:, None]
    start, extent = union[..., :2], (union[..., 2:] - union[..., :2]).clamp(min=1e-6)
    corners = (torch.stack([subjects, objects], 1) - start.tile(2)) / extent.tile(2) * MASK_SIZE
    cells = torch.arange(MASK_SIZE, device=corners.device)
    coverage = (corners[..., None] - cells).clamp(0, 1)
    coverage = coverage[:, :, 2:] - coverage[:, :, :2]
    return coverage[:, :, 1, :, None] * coverage[:, :, 0, None, :] - 0.5


def build_mask_layers(channels: int, momentum: float = 0.01) -> nn.Sequential:
    """Return the layers that map box masks [P, 2, 27, 27] to [P, channels, 7, 7]."""
    return nn.Sequential(
        BucketedConv2d(2, channels // 2, 7, stride=2, padding=3),
        nn.ReLU(inplace=True),
        nn.BatchNorm2d(channels // 2, momentum=momentum),
        nn.MaxPool2d(3, stride=2, padding=1),
        BucketedConv2d(channels // 2, channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.BatchNorm2d(channels, momentum=momentum),
    )


class UnionFeatures(nn.Module):
    """Encodes the RoI features of the union box, plus the spatial masks of its two boxes."""

    def __init__(self, spec: sgg.HeadSpec, dim: int) -> None:
        super().__init__()
        channels = spec.region_dim or DEFAULT_CHANNELS
        self.masks = build_mask_layers(channels)
        self.layers, self.has_images = RegionLayers(channels, dim), spec.region_dim > 0

    def forward(self, pairs: sgg.Pairs) -> Tensor:
        """Return [P, dim]."""
        masks = compute_box_masks(*pairs.ends(pairs.entities.boxes))
        spatial = self.masks(masks.contiguous(memory_format=torch.channels_last))
        return self.layers(pairs.union_crops(ROI_SIZE) + spatial if self.has_images else spatial)


class PairGeometry(nn.Sequential):
    def __init__(self, spec: sgg.HeadSpec, hidden: int, dim: int) -> None:
        super().__init__(nn.Linear(spec.geometry_dim, hidden), nn.ReLU(), nn.Linear(hidden, dim))

    def forward(self, pairs: sgg.Pairs) -> Tensor:
        """Return [P, dim]."""
        return super().forward(pairs.geometry)
