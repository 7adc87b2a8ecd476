"""Detection of box coordinates that are normalised to [0, 1] where pixels are expected."""

import numpy as np
from numpy.typing import ArrayLike

MAX_NORMALISED_COORDINATE = 1.5  # rounding and unclipped boxes exceed 1


def are_boxes_normalised(boxes: ArrayLike) -> bool:
    """Return whether `boxes`, [N, 4] or flat, are fractions of the image size.

    True if no box exceeds `MAX_NORMALISED_COORDINATE`, or if most boxes are within it and have a
    non-integer coordinate, so that outliers do not decide. All-zero and NaN boxes are ignored.
    """
    corners = np.asarray(boxes).reshape(-1, 4)
    within_range = corners <= MAX_NORMALISED_COORDINATE
    if np.count_nonzero(within_range) < 4:
        return False
    in_range, valid_mask = within_range.all(1), (corners > 0).any(1) & ~np.isnan(corners).any(1)
    candidates, box_count = corners[in_range & valid_mask], np.count_nonzero(valid_mask)
    fractional_count = np.count_nonzero((candidates != np.round(candidates)).any(1))
    return bool(0 < len(candidates) == box_count or 2 * fractional_count > box_count)
