"""SketchNet, after Zhang et al. (CVPR 2016): classifies a sketch paired with similar images."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.config.settings import Count, Fraction, NonNegative, Whole
from sgg.config.training import Schedule
from sgg.data_prep.errors import InputError
from sgg.data_prep.images import read_image
from sgg.data_prep.sketch_collection import Sketch
from sgg.modeling.sketch.images import draw_panels
from sgg.modeling.sketch.recogniser import Metrics, Recogniser, Record, Splits
from sgg.modeling.stages import Stage
from sgg.structures.batch import SampleIndex
from sgg.structures.images import ImageBatch
from sgg.structures.losses import LossDict, Mean, compute_cross_entropy
from sgg.utils.device import copy_to_device
from sgg.utils.logging import track_progress

CANDIDATE_CLASSES, NEIGHBOURS = 5, 5  # for each sketch; and gallery images of each such class
STEM, STAGES = ("conv1", "bn1", "act1", "maxpool"), ("layer1", "layer2", "layer3", "layer4")
GALLERY_BUFFERS = ("gallery_features", "gallery_maps", "gallery_labels")
BATCH_SIZE, MAX_BYTES, HEAD_LR_MULTIPLIER = 64, 8 * 1024**3, 10.0


def find_neighbours(features: Tensor, classes: Tensor, gallery: Tensor, labels: Tensor) -> Tensor:
    """Return the indices [n, K, NEIGHBOURS] of the nearest gallery images, by cosine similarity.

    Args:
        features: [n, channels] of the sketches.
        classes: [n, K] the classes to search. One with fewer than NEIGHBOURS images repeats them.
        gallery: [images, channels].
        labels: [images].
    """
    similarities, nearest = F.normalize(features) @ F.normalize(gallery).T, []
    for label in range(int(labels.max()) + 1):
        members = (labels == label).nonzero()[:, 0]
        order = similarities[:, members].topk(min(NEIGHBOURS, len(members))).indices
        nearest.append(members[order[:, torch.arange(NEIGHBOURS) % order.shape[1]]])
    return torch.stack(nearest, 1).take_along_dim(classes[..., None], 1)


class SketchNet(Recogniser):
    """S-Net encodes a sketch, R-Net encodes a gallery image, and C-Net classifies the pair.

    Args:
        source: timm's name of a ResNet, or `none` for a ResNet-18 with random weights.
        side: The height and width of the input.
        frozen: How many of the ResNet's four stages are frozen, and run once for each image.
        preliminary_epochs: Epochs for the preliminary classifier, at `preliminary_lr`.
        width: The output channels of S-Net and R-Net, which read that classifier's last map.
        ranking: The weight of the loss that ranks a positive pair `margin` above a negative one.
    """

    reads_images = True
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 6, "batch_size": 32, "lr": 1e-3},
        "paper": {
            "side": 224,
            "frozen": 0,
            "preliminary_epochs": 20,
            "width": 256,
            "epochs": 20,
            "batch_size": 32,
            "lr": 1e-3,
        },
    }
    gallery_features: Tensor  # [images, channels]
    gallery_maps: Tensor  # [images, width, h, w] from R-Net
    gallery_labels: Tensor

    def __init__(
        self,
        classes: Sequence[str],
        source: str = "resnet18.a1_in1k",
        side: Count = 128,
        frozen: Whole = 3,
        preliminary_epochs: Whole = 5,
        preliminary_lr: NonNegative = 1e-3,
        width: Count = 64,
        dropout: Fraction = 0.2,
        ranking: NonNegative = 1.0,
        margin: Fraction = 0.5,
    ) -> None:
        super().__init__(classes)
        self.source, self.side, self.frozen = source, side, frozen
        self.ranking_loss = (ranking, margin)
        self.preliminary_schedule = preliminary_epochs, 32, preliminary_lr
        self.trunk, self.top, channels = self._build_resnet(pretrained=False)
        self.preliminary = nn.Linear(channels, len(classes))
        self.s_net = nn.Sequential(nn.Dropout2d(dropout), nn.Conv2d(channels, width, 1), nn.ReLU())
        self.r_net = copy.deepcopy(self.s_net)
        pooling = (nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.c_net = nn.Sequential(
            *(nn.Conv2d(2 * width, width, 3, padding=1), *pooling),
            *(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, len(classes))),
        )
        for name in GALLERY_BUFFERS:
            self.register_buffer(name, torch.empty(0))

    def _build_resnet(self, *, pretrained: bool) -> tuple[nn.Sequential, nn.Sequential, int]:
        """Return the frozen layers, the trainable layers, and the channel count of the last map."""
        name = "resnet18" if self.source == "none" else self.source
        if not (name.startswith("resnet") and timm.is_model(name) and self.frozen <= len(STAGES)):
            raise InputError(
                "sketchnet: `source` must be a ResNet of timm, and `frozen` at most 4."
            )
        try:
            network = timm.create_model(name, pretrained=pretrained and self.source != "none")
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot load {name}, which is downloaded once: {error}") from None
        layers = [getattr(network, part) for part in (*STEM, *STAGES)]
        count = self.frozen and len(STEM) + self.frozen
        return nn.Sequential(*layers[:count]), nn.Sequential(*layers[count:]), network.num_features

    def resize_buffers(self, weights: dict[str, Tensor]) -> None:
        for name in weights.keys() & GALLERY_BUFFERS:
            setattr(self, name, torch.empty_like(weights[name]))

    @torch.no_grad()
    def _compute_frozen_maps(self, sketches: Sequence[Sketch], *, flip: bool = False) -> Tensor:
        """Return the frozen layers' output [n, C, h, w], as float16 on the CPU."""
        maps, starts = list[Tensor](), range(0, len(sketches), BATCH_SIZE)
        progress = track_progress(starts, len(starts), "Encoding images") if starts[1:] else starts
        for start in progress:
            images = [
                ImageOps.pad(sketch.to_image(), (self.side,) * 2, color="white")
                for sketch in sketches[start : start + BATCH_SIZE]
            ]
            pixels = copy_to_device(np.stack(list(map(np.asarray, images))), self.device)
            batch = ImageBatch(pixels.flip(2) if flip else pixels)
            maps.append(self.trunk.eval()(batch.normalize_pixels()).half().cpu())
            if (byte_count := maps[0][0].nbytes * len(sketches)) > MAX_BYTES:
                raise InputError(
                    f"{len(sketches):,} images need {byte_count / 1e9:.0f} GB of memory, and the "
                    f"limit is {MAX_BYTES // 1024**3}. Set a smaller `side` or a larger `frozen`."
                )
        return torch.cat(maps)

    @torch.no_grad()
    def _compute_last_maps(self, frozen_maps: Tensor) -> Tensor:
        batches = frozen_maps.split(BATCH_SIZE)
        return torch.cat([self.top(batch.to(self.device).float()) for batch in batches])

    def build_stages(self, splits: Splits, schedule: Schedule, seed: int) -> Iterator[Stage]:
        sketches = [item for item in splits["train"] if not item.is_photo]
        gallery = [item for item in splits["train"] if item.is_photo and item.label in self.classes]
        if missing := set(self.classes) - {image.label for image in gallery}:
            raise InputError(
                f"There is no photo of the class {min(missing)!r}. SketchNet needs photo/CLASS/ "
                "directories beside those of the sketches."
            )
        if len(self.classes) < 2:
            raise InputError("SketchNet needs at least two classes, to form negative pairs.")
        self.trunk, self.top, _ = self._build_resnet(pretrained=True)
        self.to(device := self.preliminary.weight.device)
        unflipped = self._compute_frozen_maps([*sketches, *gallery])
        frozen_maps = torch.cat([unflipped, self._compute_frozen_maps(sketches, flip=True)])
        del unflipped
        labels = torch.tensor(self.get_class_indices(sketches + gallery + sketches), device=device)

        def compute_losses(samples: Sequence[SampleIndex]) -> LossDict:
            indices = torch.tensor([sample.position for sample in samples])
            features = self.top(copy_to_device(frozen_maps[indices], device).float()).mean((2, 3))
            targets = labels[copy_to_device(indices, device)]
            return {"label": compute_cross_entropy(self.preliminary(features), targets)}

        yield Stage(
            "preliminary classifier",
            nn.ModuleList([self.top, self.preliminary]),
            compute_losses,
            schedule.derive_auxiliary(*self.preliminary_schedule),
            {self.preliminary: HEAD_LR_MULTIPLIER},
            sample_sizes=np.zeros(len(labels)),
        )
        maps = self._compute_last_maps(frozen_maps)
        start, stop = len(sketches), len(sketches) + len(gallery)
        gallery_maps, self.gallery_labels = maps[start:stop], labels[start:stop]
        self.gallery_features = gallery_maps.mean((2, 3))
        self.gallery_paths = [str(image.path.resolve()) for image in gallery]
        indices = labels.new_tensor([*range(start), *range(stop, len(labels))])
        yield self._build_pair_stage(maps[indices], labels[indices], gallery_maps, schedule)
        with torch.no_grad():
            self.gallery_maps = self.r_net(gallery_maps).half()

    def _search_gallery(self, features: Tensor, classes: Tensor) -> Tensor:
        return find_neighbours(features, classes, self.gallery_features, self.gallery_labels)

    @torch.no_grad()
    def _select_triplets(self, maps: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sketch's positives [n, 5], and hard negatives [n, 25] of other classes."""
        logits = self.preliminary(features := maps.mean((2, 3)))
        logits = logits.scatter(1, labels[:, None], torch.inf)
        classes = logits.topk(min(1 + CANDIDATE_CLASSES, len(self.classes))).indices
        neighbours = self._search_gallery(features, classes)
        return neighbours[:, 0], neighbours[:, 1:].flatten(1)

    def _build_pair_stage(
        self, maps: Tensor, labels: Tensor, gallery_maps: Tensor, schedule: Schedule
    ) -> Stage:
        """In each epoch, a sample's seed selects one of the 125 triplets of its sketch."""
        triplets, (weight, margin) = self._select_triplets(maps, labels), self.ranking_loss

        def compute_losses(samples: Sequence[SampleIndex]) -> LossDict:
            indices, seeds = copy_to_device(torch.tensor(samples), maps.device).T
            sketch_maps, targets = self.s_net(maps[indices]), labels[indices]
            partners = (
                gallery_maps[candidates[indices, choice % candidates.shape[1]]]
                for candidates, choice in zip(triplets, (seeds, seeds // NEIGHBOURS), strict=True)
            )
            positive, negative = (
                self.c_net(torch.cat([sketch_maps, self.r_net(images)], 1)) for images in partners
            )
            gap = (positive.softmax(1) - negative.softmax(1)).gather(1, targets[:, None])
            return {
                "positive": compute_cross_entropy(positive, targets),
                # Without this term, C-Net could classify the gallery image and ignore the sketch.
                "negative": compute_cross_entropy(negative, targets),
                "ranking": Mean(weight * (margin - gap).relu().sum(), len(indices)),
            }

        module, sizes = nn.ModuleList([self.s_net, self.r_net, self.c_net]), np.zeros(len(labels))
        return Stage("sketchnet", module, compute_losses, schedule, sample_sizes=sizes)

    @torch.no_grad()
    def _encode_sketches(self, sketches: Sequence[Sketch]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return S-Net's maps, the features, the preliminary probabilities, and neighbours."""
        maps = self._compute_last_maps(self._compute_frozen_maps(sketches))
        probs = self.preliminary(features := maps.mean((2, 3))).softmax(1)
        classes = probs.topk(min(CANDIDATE_CLASSES, len(self.classes))).indices
        return self.s_net(maps), features, probs, self._search_gallery(features, classes).flatten(1)

    @torch.no_grad()
    def _classify_pairs(self, maps: Tensor, neighbours: Tensor) -> Tensor:
        """Return class probabilities [n, classes], averaged over `neighbours` [n, 25]."""
        pairs = (torch.cat([maps, self.gallery_maps[column].float()], 1) for column in neighbours.T)
        return torch.stack([self.c_net(pair).softmax(1) for pair in pairs]).mean(0)

    def recognise(self, sketches: Sequence[Sketch]) -> list[Record]:
        maps, features, _, neighbours = self._encode_sketches(sketches)
        probs = self._classify_pairs(maps, neighbours)
        nearest = self._search_gallery(features, probs.argmax(1, True))[:, 0].tolist()
        return [
            record | {"photos": [self.gallery_paths[index] for index in dict.fromkeys(indices)]}
            for record, indices in zip(map(self.build_record, probs), nearest, strict=True)
        ]

    def compute_metrics(self, sketches: Sequence[Sketch]) -> Metrics:
        """`shuffled-accuracy` keeps each sketch's neighbours, but gives S-Net another sketch."""
        maps, _, probs, neighbours = self._encode_sketches(sketches)
        order = torch.randperm(len(maps), generator=torch.Generator().manual_seed(0))
        preliminary = self.compute_accuracies(probs, sketches)
        shuffled = self.compute_accuracies(self._classify_pairs(maps[order], neighbours), sketches)
        return {
            **self.compute_accuracies(self._classify_pairs(maps, neighbours), sketches),
            **{f"preliminary-{key}": value for key, value in preliminary.items()},
            "shuffled-accuracy": shuffled["accuracy"],
        }

    def draw_prediction(self, sketch: Sketch, record: Record) -> Image.Image:
        paths = filter(Path.is_file, map(Path, record["photos"]))
        panels = [(path.parent.name, read_image(path)) for path in paths]
        title = f"{record['label']} ({record['score']:.0%})"
        return draw_panels([("The sketch", sketch.to_image()), *panels], title)
