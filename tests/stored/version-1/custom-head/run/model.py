"""A head that uses most of the documented interface."""

import torch
from torch import nn

import sgg


class Custom(sgg.PredicateHead):
    needs = ("features", "union")
    presets = {"quick": {"epochs": 4}}  # noqa: RUF012
    inference_settings = ("temperature",)
    version = 2

    def __init__(
        self,
        spec: sgg.HeadSpec,
        hidden: sgg.Count = 4,
        dropout: sgg.Fraction = 0.1,
        min_boxes: sgg.Whole = 2,
        temperature: float = 2.0,
    ):
        super().__init__(spec)
        self.min_boxes, self.temperature = min_boxes, temperature
        self.embedding = nn.Embedding(len(spec.vocabulary.objects), hidden)
        node_dim = spec.num_labels + spec.box_geometry_dim + spec.feature_dim + 9
        self.node = nn.Sequential(nn.Linear(node_dim, hidden), nn.Dropout(dropout))
        self.classifier = nn.Linear(hidden, spec.num_labels + 1)
        pair_dim = 2 * hidden + spec.geometry_dim + 2 * spec.region_dim + 5
        self.out = nn.Linear(pair_dim, spec.num_predicates + 1)

    def prepare(self, train: sgg.Split, detector: sgg.Detector | None) -> None:
        self.out.bias.data[-1] = len(train) ** -0.5

    def select_pairs(self, entities: sgg.Entities) -> sgg.Pairs:
        pairs = sgg.Pairs.all(entities)
        return pairs[entities.mask.sum(1)[pairs.image] >= self.min_boxes]

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        assert entities.boxes_given and entities.labels_given
        scaled_boxes = entities.pixel_boxes / entities.sizes.tile(2)[:, None]
        inputs = [entities.label_probs, entities.geometry, entities.features, entities.boxes]
        inputs += [scaled_boxes, entities.scores[..., None]]
        nodes = self.node(torch.cat(inputs, -1)) + self.embedding(entities.labels)
        subjects, objects = pairs.ends(entities.boxes)
        crops = torch.cat([part.union_crops().mean((2, 3)) for part in pairs.parts(64)])
        inputs = [nodes[pairs.image, pairs.subject], nodes[pairs.image, pairs.object]]
        inputs += [pairs.geometry, pairs.union, crops, sgg.enclosing(subjects, objects)]
        logits = self.out(torch.cat([*inputs, sgg.iou(subjects, objects)[:, None]], 1))
        label_logits = self.classifier(nodes)
        if not self.training:
            effects = logits[:, :-1] / self.temperature
            return sgg.HeadOutput(logits, label_logits=label_logits, effects=effects)
        assert entities.target_labels.shape == entities.mask.shape
        errors = (logits.softmax(1) - pairs.targets).square()
        losses = {
            "brier": sgg.Mean(errors.sum(), len(errors)),
            "norm": self.out.bias.square().sum(),
        }
        return sgg.HeadOutput(logits, label_logits=label_logits, losses=losses)
