"""The interface of optional metrics, which need more than first-hit ranks."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from sgg.evaluation.match_inputs import MatchInputs
from sgg.evaluation.metrics.recall import Hits, MetricValues

Record = TypeVar("Record")


class Metric(ABC, Generic[Record]):
    uses_all_images = False  # if true, includes the images that recall excludes

    @abstractmethod
    def measure_image(self, inputs: MatchInputs) -> Record:
        """Return the record of one image. It must share no memory with `inputs`."""

    @abstractmethod
    def reduce_records(self, records: list[Record], hits: Hits) -> MetricValues:
        """Combine the `records` of all images. `hits` covers the images that recall includes."""
