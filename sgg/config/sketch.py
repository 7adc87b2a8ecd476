"""The settings that all recognisers share."""

from dataclasses import dataclass

from sgg.config.settings import Count, Whole


@dataclass(frozen=True)
class SketchSelection:
    """Which drawings of a directory are used."""

    most_a_file: Count = 1200  # the maximum per file; Quick, Draw! has over 100,000 per class
    fold: Whole = 0  # the index of the test fold, for data without a published split
