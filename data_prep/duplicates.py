"""Grouping the images that `image_digests.find_duplicates` considers equal."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sgg.data_prep.image_digests import ANNOTATIONS, FILE


def merge_duplicate_groups(digests: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return [I] group indices after merging all groups that share an image, transitively.

    Args:
        digests: [I, 2] from `compute_image_digests`.
        groups: [I] group indices from 0, with no gaps. They keep their order, so the result
            equals `groups` if no image has a duplicate.
    """
    files, annotations = digests[:, FILE], digests[:, ANNOTATIONS]
    # Annotations identify an image only in a comparison with an image that has no file.
    annotations = annotations * np.isin(annotations, annotations[files == 0])
    edges = []
    for keys in (files, annotations):
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        edges.append(np.stack([groups, groups[first_indices[inverse]]])[:, keys != 0])
    sources, targets = np.hstack(edges)
    group_count = groups.max(initial=-1) + 1
    graph = coo_array((np.ones(len(sources)), (sources, targets)), (group_count, group_count))
    _, components = connected_components(graph, directed=False)  # numbered by their first node
    return np.asarray(components, np.int64)[groups]
