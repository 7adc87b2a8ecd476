"""The Motifs head and its five variants.

Boxes are processed as a sorted sequence. An object context feeds a label decoder, and an edge
context over the decoded labels gives each box a subject and an object vector.
"""

from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.layers import apply_objectness, compute_log_prior, select_labels
from sgg.baselines.motifs import inputs, labels
from sgg.baselines.motifs.highway import AlternatingLSTM

Variant = Literal["leftright", "confidence", "size", "random", "nocontext"]
# At inference, on a CPU and on a GPU. The released form takes 0.5 MB per pair.
PAIR_CHUNK_SIZE, GPU_PAIR_CHUNK_SIZE = 512, 16384
REGION_LR_MULTIPLIER = 0.1
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"epochs": 4},
    "paper": {
        "released": True,
        "hidden": 512,
        "embedding": 200,
        "decoder_embedding": 100,
        "appearance": 4096,
        "pair_width": 4096,
        "edge_layers": 4,
        "dropout": 0.1,
        "trained_bias": True,
        "sampling": "motifs",
        "optimizer": "sgd",
        "lr": 6e-3,
        "weight_decay": 1e-4,
        "batch_size": 6,
        "epochs": 50,
        "decay": "plateau",
        "keep": "best",
        "flip": True,
        "sgdet_epochs": 10,
        "sgdet_lr": 6e-4,
    },
}


class Motifs(sgg.PredicateHead):
    """Logits = Linear(subject ⊙ object ⊙ pair).

    Args:
        variant: The order of the box sequence, or no LSTM at all.
        released: The authors' form: trainable RoI layers for each box and each union, labels
            decoded from scratch with NMS, and only overlapping pairs in SGDet. Otherwise cached
            features and geometry replace them, and the decoder refines the detector's labels.
        hidden: The hidden dimension of every LSTM.
        embedding: The dimension of the label embeddings; `decoder_embedding` is the decoder's.
        appearance: The dimension of a box's appearance features.
        pair_width: The dimension of the subject, object and pair vectors.
        glove: A GloVe text file, or a directory of them, to initialise the embeddings.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = PRESETS
    detectors: ClassVar[dict[str, str]] = {"paper": "faster-rcnn"}

    def __init__(
        self,
        spec: sgg.HeadSpec,
        variant: Variant = "leftright",
        released: bool = False,
        hidden: sgg.Count = 128,
        embedding: sgg.Count = 64,
        decoder_embedding: sgg.Count = 64,
        appearance: sgg.Count = 32,
        pair_width: sgg.Count = 256,
        object_layers: sgg.Count = 2,
        edge_layers: sgg.Count = 2,
        dropout: sgg.Fraction = 0.2,
        glove: str | None = None,
    ) -> None:
        super().__init__(spec)
        self.variant, self.released, self.glove = variant, released, glove
        self.box: inputs.ReleasedBoxEncoder | inputs.CachedBoxEncoder
        self.pair: nn.Module
        if released:
            self.box = inputs.ReleasedBoxEncoder(spec, appearance)
            self.pair = inputs.UnionFeatures(spec, pair_width)
        else:
            self.box = inputs.CachedBoxEncoder(spec, appearance, hidden, dropout)
            self.pair = inputs.PairGeometry(spec, hidden, pair_width)
        self.soft_label = nn.Embedding(spec.num_labels + 1, embedding)
        input_dim = self.box.output_dim + embedding

        if variant == "nocontext":
            self.classifier = label_layer = nn.Linear(input_dim, spec.num_labels + 1)
            self.role_table = nn.Embedding(spec.num_labels, 2 * pair_width)
        else:
            self.object_context = AlternatingLSTM(input_dim, hidden, object_layers, dropout)
            self.decoder = labels.LabelDecoder(spec.num_labels, hidden, decoder_embedding, dropout)
            self.label = nn.Embedding(spec.num_labels, embedding)
            self.edge_context = AlternatingLSTM(embedding + hidden, hidden, edge_layers, dropout)
            self.roles, label_layer = nn.Linear(hidden, 2 * pair_width), self.decoder.out
            # Unless `released`, the product is initialised to about the pair vector.
            nn.init.constant_(self.roles.bias, 0 if released else 1)
            if released:
                nn.init.normal_(self.roles.weight, std=10 / hidden**0.5)
        out = nn.Linear(pair_width, spec.num_predicates + 1)
        self.out = nn.Sequential(nn.Dropout(0 if released else dropout), out)
        for layer in () if released else (label_layer, out):  # training starts from the priors
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    @classmethod
    def needs_with(cls, settings: dict[str, Any]) -> tuple[str, ...]:
        return ("union", "class_boxes", "guesses") if settings["released"] else ("features",)

    @classmethod
    def find_unused_settings(cls, settings: dict[str, Any]) -> dict[str, str]:
        if settings["variant"] != "nocontext":
            return {}
        names = ["object_layers", "edge_layers"]
        names += [] if settings["glove"] else ["decoder_embedding"]  # it selects a GloVe file
        names += ["hidden", "dropout"] if settings["released"] else []
        return dict.fromkeys(names, "variant=nocontext")

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        dims = settings["embedding"], settings["decoder_embedding"]
        return sgg.glove_files(settings["glove"], *dims)

    def prepare(self, train: sgg.Split, detector: sgg.Detector | None) -> None:
        if isinstance(self.box, inputs.ReleasedBoxEncoder):
            self.box.fit_statistics(train)
        for name, module in self.named_modules():
            if isinstance(module, inputs.RegionLayers) and detector:
                module.copy_weights(detector.get_region_layers())
            elif isinstance(module, nn.Embedding) and name != "role_table":
                sgg.start_from_glove(module.weight, self.spec.vocabulary.objects, self.glove)

    def get_lr_multipliers(self) -> dict[nn.Module, float]:
        modules = (module for module in self.modules() if isinstance(module, inputs.RegionLayers))
        return dict.fromkeys(modules, REGION_LR_MULTIPLIER)

    def select_pairs(self, entities: sgg.Entities) -> sgg.Pairs:
        only_overlapping = self.released and not entities.boxes_given
        return sgg.Pairs.overlapping(entities) if only_overlapping else sgg.Pairs.all(entities)

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        """Return logits [P, predicates + 1], label logits [B, N, labels + 1] and labels [B, N]."""
        probs = entities.label_probs if entities.guessed_probs is None else entities.guessed_probs
        if self.released:
            soft_labels = compute_log_prior(probs).exp()
        else:
            soft_labels = F.pad(F.normalize(probs, 1, -1), (0, 1))
        context = torch.cat([self.box(entities), soft_labels @ self.soft_label.weight], -1)
        order = self._sort_boxes(entities, confidence := probs.amax(-1))
        if self.variant != "nocontext":
            context = order.run_lstm(self.object_context, context, entities.mask)

        box_labels, logits = entities.labels, None
        if not entities.labels_given:
            logits = self._compute_label_logits(entities, context, order)
            box_labels = self._decode_labels(entities, logits)
            confidence = logits.softmax(-1).gather(-1, box_labels[..., None])[..., 0]
        if self.variant == "nocontext":
            roles = self.role_table(box_labels)
        else:
            if self.variant == "confidence":
                order = self._sort_boxes(entities, confidence)
            edge_inputs = torch.cat([self.label(box_labels), context], -1)
            roles = self.roles(order.run_lstm(self.edge_context, edge_inputs, entities.mask))

        as_subject, as_object = (role.contiguous() for role in roles.chunk(2, -1))
        chunk_size = PAIR_CHUNK_SIZE if roles.device.type in ("cpu", "mps") else GPU_PAIR_CHUNK_SIZE
        is_single_chunk = self.training or len(pairs) <= chunk_size
        chunk_logits = [
            self.out(torch.mul(*chunk.ends(as_subject, as_object)) * self.pair(chunk))
            for chunk in ([pairs] if is_single_chunk else pairs.parts(chunk_size))
        ]
        return sgg.HeadOutput(torch.cat(chunk_logits), logits, labels=box_labels)

    def _sort_boxes(self, entities: sgg.Entities, confidence: Tensor) -> "BoxOrder":
        """The key is always descending, so the authors' `leftright` runs from right to left."""
        x1, y1, x2, y2 = entities.boxes.unbind(-1)
        key = {"confidence": confidence, "size": (x2 - x1) * (y2 - y1)}.get(self.variant, x1 + x2)
        if self.variant == "random" and self.training:
            key = torch.rand_like(key)
        elif self.variant == "random":  # a hash of the box, so that inference is deterministic
            x1, y1, x2, y2 = entities.pixel_boxes.long().clamp(0, 2**15).unbind(-1)
            hashes = (7919 * x1 + 104729 * y1 + 1299709 * x2 + 15485863 * y2) % 65521
            key = (hashes * hashes % 65519).float()
        tie_breakers = entities.pixel_boxes.unbind(-1) if self.variant == "confidence" else ()
        return BoxOrder(key.detach().where(entities.mask, -1), *tie_breakers)

    def _compute_label_logits(
        self, entities: sgg.Entities, context: Tensor, order: "BoxOrder"
    ) -> Tensor:
        prior = compute_log_prior(entities.label_probs) * (not self.released)
        if self.variant == "nocontext":
            logits = prior + self.classifier(context)
        else:
            logits = order.run_decoder(self.decoder, context, prior, entities)
        return logits if self.released else apply_objectness(logits, prior)

    def _decode_labels(self, entities: sgg.Entities, logits: Tensor) -> Tensor:
        if self.training or entities.boxes_given or not self.released:
            return select_labels(logits, entities.target_labels)
        probs, boxes = logits.detach().float().softmax(-1)[..., :-1], entities.class_boxes
        if boxes is None:
            boxes = entities.boxes[:, :, None].expand(*probs.shape, 4)
        nms = labels.apply_class_nms if self.variant == "nocontext" else labels.apply_label_nms
        return nms(probs, boxes, entities.mask)


class BoxOrder:
    """The permutation that sorts each image's boxes by descending `key` [B, N]."""

    def __init__(self, key: Tensor, *tie_breakers: Tensor) -> None:
        order = torch.arange(key.shape[1], device=key.device).expand_as(key)
        for values in (*tie_breakers, -key):  # the last is the primary key
            order = order.gather(1, values.gather(1, order).argsort(dim=1, stable=True))
        image = torch.arange(len(order), device=order.device)[:, None]
        self.indices, self.inverse = (image, order), order.argsort(1)

    def sort_rows(self, features: Tensor) -> Tensor:
        """Sort `features` [B, N, C]."""
        return features.gather(1, self.indices[1][..., None].expand_as(features))

    def restore_rows(self, features: Tensor) -> Tensor:
        """Restore the original order of the sorted `features` [B, N, C]."""
        return features.gather(1, self.inverse[..., None].expand_as(features))

    def run_lstm(self, lstm: nn.Module, features: Tensor, mask: Tensor) -> Tensor:
        """Run `lstm` on the sorted `features` [B, N, C], and restore the order of its output."""
        return self.restore_rows(lstm(self.sort_rows(features), mask))

    def run_decoder(
        self, decoder: labels.LabelDecoder, context: Tensor, prior: Tensor, entities: sgg.Entities
    ) -> Tensor:
        """As `run_lstm`, for the label logits [B, N, labels + 1] that `decoder` adds to `prior`."""
        targets = None if entities.target_labels is None else entities.target_labels[self.indices]
        logits = decoder(
            self.sort_rows(context), prior[self.indices], targets, not entities.boxes_given
        )
        return self.restore_rows(logits)


def _build_presets(variant: Variant) -> dict[str, dict[str, Any]]:
    return {name: settings | {"variant": variant} for name, settings in PRESETS.items()}


class Confidence(Motifs):
    presets = _build_presets("confidence")


class Size(Motifs):
    presets = _build_presets("size")


class Random(Motifs):
    presets = _build_presets("random")


class NoContext(Motifs):
    presets = _build_presets("nocontext")
