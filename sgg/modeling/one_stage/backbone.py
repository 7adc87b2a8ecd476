"""The ResNet of the one-stage models, with torchvision's tensor names and frozen batch norm."""

import textwrap
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from sgg.data_prep.errors import InputError
from sgg.modeling.detectors.resnet import FusedResNet
from sgg.structures.images import ImageBatch
from sgg.structures.padded import PaddedTensor

BackboneName = Literal["resnet18", "resnet34", "resnet50", "resnet101", "tiny"]
Padding = Literal["exact", "released"]


class ResNetLayout(NamedTuple):
    block: Any
    block_counts: tuple[int, ...]
    stem_channels: int = 64


LAYOUTS: dict[BackboneName, ResNetLayout] = {
    "resnet18": ResNetLayout(BasicBlock, (2, 2, 2, 2)),
    "resnet34": ResNetLayout(BasicBlock, (3, 4, 6, 3)),
    "resnet50": ResNetLayout(Bottleneck, (3, 4, 6, 3)),
    "resnet101": ResNetLayout(Bottleneck, (3, 4, 23, 3)),
    "tiny": ResNetLayout(Bottleneck, (1, 1, 1, 1), 4),
}


def find_backbone_name(weights: Mapping[str, Tensor], prefix: str) -> BackboneName | None:
    """Return the layout of the ResNet whose tensors in `weights` are named `prefix` + name."""
    counts = tuple(
        sum(n.startswith(f"{prefix}layer{i}.") and n.endswith(".conv1.weight") for n in weights)
        for i in range(1, 5)
    )
    block = Bottleneck if f"{prefix}layer1.0.conv3.weight" in weights else BasicBlock
    layout = block, counts, len(weights.get(f"{prefix}conv1.weight", ()))
    return next((name for name, known in LAYOUTS.items() if known == layout), None)


class ResNet(nn.Module):
    """The stem and `layer1` are frozen."""

    def __init__(self, layout: ResNetLayout, shortcut_norm: type[nn.Module]) -> None:
        super().__init__()
        block, channels = layout.block, layout.stem_channels
        self.conv1 = nn.Conv2d(3, channels, 7, 2, 3, bias=False)
        self.bn1 = FrozenBatchNorm2d(channels)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.channels: list[int] = []
        for index, count in enumerate(layout.block_counts):
            width, stride = layout.stem_channels << index, 2 if index else 1
            output_channels, shortcut = width * block.expansion, None
            if channels != output_channels:
                projection = nn.Conv2d(channels, output_channels, 1, stride, bias=False)
                shortcut = nn.Sequential(projection, shortcut_norm(output_channels))
            arguments = [(channels, width, stride, shortcut)]
            blocks = [
                block(*block_arguments, norm_layer=FrozenBatchNorm2d)
                for block_arguments in [*arguments, *[(output_channels, width)] * (count - 1)]
            ]
            self.add_module(f"layer{index + 1}", nn.Sequential(*blocks))
            self.channels.append(channels := output_channels)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
        for name in ("conv1", "layer1"):
            self.get_submodule(name).requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the maps [B, C, h, w] of `pixels` [B, 3, H, W] at strides 4, 8, 16 and 32."""
        maps = [self.maxpool(self.bn1(self.conv1(pixels)).relu_())]
        for index in range(1, 5):
            maps.append(self.get_submodule(f"layer{index}")(maps[-1]))
        return maps[1:]


class Backbone(nn.Module):
    """Runs `body` on padded batches.

    Args:
        padding: "exact" gives each image the result that it has alone. "released" is DETR's rule:
            convolutions read the padding, and masks are reduced by nearest-neighbour sampling.
        trains_shortcut_norms: Use ordinary batch norm in each `downsample`.
    """

    def __init__(
        self, name: BackboneName, padding: Padding = "exact", trains_shortcut_norms: bool = False
    ) -> None:
        super().__init__()
        self.name, self.is_exact = name, padding == "exact"
        shortcut_norm = nn.BatchNorm2d if trains_shortcut_norms else FrozenBatchNorm2d
        self.body = ResNet(LAYOUTS[name], shortcut_norm)
        self._fused: dict[object, FusedResNet] = {}  # a dict keeps it out of the state dict
        self.register_load_state_dict_post_hook(Backbone._clear_fused)

    def _clear_fused(self, incompatible_keys: object = None) -> None:
        self._fused.clear()

    def load_source(self, source: str) -> None:
        """Load the ImageNet weights that timm names `source`, unless it is "none"."""
        if source == "none":
            return
        import timm

        try:
            weights = timm.create_model(source, pretrained=True, num_classes=0).state_dict()
            self.load_state_dict({f"body.{name}": value for name, value in weights.items()})
        except (OSError, RuntimeError, ValueError) as error:
            reason = textwrap.shorten(str(error), 200)
            raise InputError(
                f"Cannot load source={source!r} into backbone={self.name}: {reason}\nThe first use "
                "downloads the weights. Set source to timm's name for that backbone, such as "
                "resnet50.a1_in1k, or to none."
            ) from None

    @property
    def _is_frozen(self) -> bool:
        return not (self.training or torch.is_grad_enabled())

    def _get_fused(self) -> FusedResNet:
        key = self._is_frozen, self.body.conv1.weight.device, torch.is_inference_mode_enabled()
        if key not in self._fused:
            fused = FusedResNet(self.body, is_frozen=self._is_frozen)
            for name, module in self.body.named_modules():
                if isinstance(module, nn.BatchNorm2d):  # share its mode and running statistics
                    fused.resnet.set_submodule(name, module)
            self._fused = {key: fused}
        return self._fused[key]

    def forward(self, images: ImageBatch) -> list[PaddedTensor]:
        """Return the maps [B, h, w, `body.channels[i]`] at strides 4, 8, 16 and 32."""
        if self.is_exact and self._is_frozen and images.values.is_cpu and len(images) > 1:
            # On a CPU, a batch of large maps only costs time and memory.
            singles = [self(images[i : i + 1]) for i in range(len(images))]
            return list(map(PaddedTensor.concatenate, zip(*singles, strict=True)))
        padded = images.pad_to_bucket() if self.is_exact else images
        pixels = padded.normalize_pixels()
        mask = padded.get_mask(2)[:, None] if padded.is_padded else None
        if mask is not None and not self.is_exact:
            pixels, mask = pixels * mask, None
        maps = enumerate(self._get_fused()(pixels, mask))
        return [self.wrap_map(images, feature_map, 4 << index) for index, feature_map in maps]

    def wrap_map(self, images: ImageBatch, feature_map: Tensor, stride: int) -> PaddedTensor:
        """Return `feature_map` [B, C, h, w] of `images` as [B, h, w, C], with its valid lengths."""
        values, sizes = feature_map.permute(0, 2, 3, 1), images.shapes[:, :2]
        if self.is_exact:
            return PaddedTensor(values, -(-sizes // stride))
        lengths = []
        for axis, count in enumerate(values.shape[1:3]):
            step = np.float32(images.values.shape[axis + 1] / count)  # as torch rounds it
            lengths.append((np.arange(count, dtype=np.float32) * step < sizes[:, [axis]]).sum(1))
        return PaddedTensor(values, np.stack(lengths, 1))
