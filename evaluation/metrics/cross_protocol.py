"""Mean recall under a second protocol, which PySGG reports with its Open Images metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgg.evaluation.match_inputs import MatchInputs
from sgg.evaluation.metrics.base import Metric
from sgg.evaluation.metrics.recall import Hits, MetricValues, compute_mean_recalls
from sgg.evaluation.protocols import Protocol


@dataclass
class CrossProtocolMeanRecall(Metric[np.ndarray | None]):
    protocol: Protocol
    ks: Sequence[int]
    groups: dict[str, np.ndarray]

    def measure_image(self, inputs: MatchInputs) -> np.ndarray | None:
        if not (len(inputs.prediction.pairs) or self.protocol.counts_empty_images):
            return None
        inputs = MatchInputs(inputs.ground_truth, inputs.prediction, inputs.task, self.protocol)
        return inputs.compute_hits(self.ks[-1])[0]

    def reduce_records(self, records: list[np.ndarray | None], hits: Hits) -> MetricValues:
        scored = [record for record in records if record is not None]
        hits = Hits(scored, self.protocol, hits.num_predicates)
        return compute_mean_recalls(hits, self.ks, self.groups)
