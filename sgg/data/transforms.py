"""Random augmentation and bi-level resampling of training graphs."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sgg.config.training import Augmentation, Resampling
from sgg.data_prep.augment import crop_graph, flip_graph
from sgg.data_prep.dataset import Split, compute_segment_ids
from sgg.data_prep.graph import SceneGraph
from sgg.data_prep.vocabulary import Vocabulary
from sgg.structures.batch import SampleIndex


@dataclass(frozen=True)
class TrainingTransform:
    """Transforms the annotations of `split`. The pixels follow through each graph's `view`."""

    split: Split
    vocabulary: Vocabulary
    augmentation: Augmentation = field(default_factory=Augmentation)
    resampling: Resampling = field(default_factory=Resampling)

    @cached_property
    def _predicate_repeat_factors(self) -> np.ndarray:
        counts = np.bincount(self.split.relations[:, 2], minlength=len(self.vocabulary.predicates))
        return np.sqrt(self.resampling.resample * counts.sum() / counts.clip(1)).clip(1)

    @cached_property
    def repeat_factors(self) -> np.ndarray | None:
        """[images] the repeat factor of each image's rarest predicate; None without resampling."""
        if not self.resampling.resample:
            return None
        factors, split = np.ones(len(self.split)), self.split
        relation_factors = self._predicate_repeat_factors[split.relations[:, 2]]
        np.maximum.at(factors, compute_segment_ids(split.relation_offsets), relation_factors)
        return factors

    def __call__(
        self, graph: SceneGraph, index: SampleIndex
    ) -> tuple[SceneGraph, np.ndarray | None]:
        """Return the augmented graph, and which of its relations the loss ignores, if any."""
        augmentation = self.augmentation
        if augmentation.is_cacheable and not augmentation.flip and self.repeat_factors is None:
            return graph, None
        rng = np.random.default_rng(index.seed)
        if augmentation.crop < 1:
            image_size = np.array([graph.width, graph.height])
            crop_size = np.ceil(image_size * rng.uniform(augmentation.crop, 1, 2)).astype(int)
            start = rng.integers(image_size - crop_size + 1)
            graph = crop_graph(graph, *start.tolist(), *(start + crop_size).tolist())
        if augmentation.scales:
            short_side = int(rng.choice(augmentation.scales))
            graph = graph.replace(view=graph.view._replace(short_side=short_side))
        if augmentation.preliminary_scales and rng.random() < 0.5:
            short_side = int(rng.choice(augmentation.preliminary_scales))
            graph = graph.replace(view=graph.view._replace(preliminary_short_side=short_side))
        if augmentation.flip and rng.random() < 0.5:
            graph = flip_graph(graph, self.vocabulary)
        if self.repeat_factors is None:
            return graph, None
        factors = self._predicate_repeat_factors[graph.relations[:, 2]]
        drop_probs = self.resampling.resample_drop * (
            1 - factors / self.repeat_factors[index.position]
        )
        return graph, rng.random(len(drop_probs)) < drop_probs

    def flip_graph(self, graph: SceneGraph, index: SampleIndex) -> tuple[SceneGraph, None]:
        """The transform that always flips, to cache the second view of each image."""
        return flip_graph(graph, self.vocabulary), None
