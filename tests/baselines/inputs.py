"""Model inputs without a detector."""

import sgg
from sgg.data.loader import collate_samples
from sgg.head_checks import UnsortedDataset
from sgg.modeling.entity_builder import EntityBuilder
from sgg.structures.batch import SampleIndex


def build_predcls_entities(graphs, num_labels=4):
    """Return the PredCls entities of `graphs`, in each graph's box order."""
    samples = UnsortedDataset(graphs).__getitems__(list(map(SampleIndex, range(len(graphs)))))
    builder = EntityBuilder(None, (), num_labels, sgg.Task.PREDCLS)
    return builder.build_entities(collate_samples(samples))
