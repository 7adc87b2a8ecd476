"""The frequency baselines of Zellers et al., "Neural Motifs" (CVPR 2018)."""

from typing import Any, ClassVar

import torch

import sgg


class Freq(sgg.RelationModel):
    """Scores a pair by the training frequency of each predicate, given its two labels."""

    needs = ()
    learns, counts_triplets = False, True
    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": {}, "paper": {}}
    detectors: ClassVar[dict[str, str]] = {"paper": "faster-rcnn"}
    overlapping: ClassVar[bool] = False
    prior: torch.Tensor

    def __init__(self, spec: sgg.HeadSpec) -> None:
        super().__init__(spec)
        shape = (spec.num_labels, spec.num_labels, spec.num_predicates)
        self.register_buffer("prior", torch.zeros(shape))

    def prepare(self, train: sgg.Split, detector: object) -> None:
        counts = sgg.count_triplets(train, self.spec.vocabulary, overlapping=self.overlapping)
        self.prior.copy_(counts[..., :-1] / (counts.sum(-1, keepdim=True) + 1))

    def predict(self, entities: sgg.Entities) -> sgg.Relations:
        pairs = sgg.Pairs.overlapping(entities) if self.overlapping else sgg.Pairs.all(entities)
        scores = self.prior[pairs.ends(entities.labels)]
        return sgg.Relations(pairs, scores, mask=scores.any(1))


class FreqOverlap(Freq):
    """FREQ, counting and predicting only between boxes that overlap."""

    overlapping = True
