"""A drawing as a sequence of primitives, with the geometric features of each."""

from typing import NamedTuple

import numpy as np

from sgg.data_prep.ink.strokes import RENDER_SIZE, Ink, simplify_strokes

SAMPLE_COUNT, CORNER_TOLERANCE = 12, 0.008 * RENDER_SIZE
NEIGHBOUR_OFFSETS = (-2, -1, 1, 2)  # in drawing order
FEATURE_DIM = 21 + 10 * len(NEIGHBOUR_OFFSETS)


class Primitives(NamedTuple):
    """The T primitives of a drawing, in drawing order."""

    features: np.ndarray  # [T, FEATURE_DIM]
    stroke_ids: np.ndarray  # [T]


def resample_lines(lines: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return equidistant points [lines, SAMPLE_COUNT, 2] along each polyline, and its length."""
    points, counts = np.concatenate(lines), np.array([len(line) for line in lines])
    distances = np.append(0, np.hypot(*np.diff(points, axis=0).T) + 1e-9).cumsum()
    starts, stops = distances[counts.cumsum() - counts], distances[counts.cumsum() - 1]
    samples = np.linspace(starts, stops, SAMPLE_COUNT, axis=1)
    return np.stack([np.interp(samples, distances, axis) for axis in points.T], -1), stops - starts


def compute_orientations(paths: np.ndarray) -> np.ndarray:
    """Return soft histograms [n, 4] of `paths` [n, points, 2], at 0, 45, 90 and 135 degrees."""
    steps = np.diff(paths, axis=1)
    angles = np.arctan2(steps[..., 1], steps[..., 0])[..., None] - np.arange(4) * np.pi / 4
    return (np.cos(2 * angles).clip(0) ** 2).mean(1)


def _compute_min_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.square(a[:, :, None] - b[:, None]).sum(-1).min((1, 2)) ** 0.5


def extract_primitives(ink: Ink, primitive_type: str) -> Primitives:
    """Split `ink` into "strokes", or into "lines": the straight segments between corners.

    Lengths are relative to the drawing's median. Only temporal neighbours are compared, so the
    cost is linear.
    """
    ink.require_strokes()
    lines, stroke_ids = ink.pixel_strokes, np.arange(len(ink.strokes))
    if primitive_type == "lines":
        corners = simplify_strokes(lines, CORNER_TOLERANCE)
        lines = [stroke[i : i + 2] for stroke in corners for i in range(max(len(stroke) - 1, 1))]
        stroke_ids = stroke_ids.repeat([max(len(stroke) - 1, 1) for stroke in corners])
    paths, lengths = resample_lines(lines)
    unit = max(float(np.median(np.ptp(paths, axis=1).max(1))), 1.0)
    paths, lengths = paths / unit, lengths / unit + 0.05
    low, high, chords = paths.min(1), paths.max(1), paths[:, -1] - paths[:, 0]
    sizes, centres, endpoints = high - low + 0.05, (low + high) / 2, paths[:, [0, -1]]
    headings = np.diff(paths, axis=1) @ np.array([1, 1j])
    turns = np.angle(headings[:, 1:] * headings[:, :-1].conj())
    columns = [
        np.log(np.column_stack([lengths, sizes, lengths * unit / RENDER_SIZE])),
        np.column_stack([np.hypot(*chords.T), *chords.T]) / lengths[:, None],
        np.column_stack([turns.sum(1), np.abs(turns).sum(1), np.abs(turns).max(1)]),
        compute_orientations(paths),
        ((paths[:, [0, SAMPLE_COUNT // 2, -1]] - centres[:, None]) / sizes[:, None]).reshape(-1, 6),
        np.diff(stroke_ids, prepend=-1),
    ]
    for offset in NEIGHBOUR_OFFSETS:
        unclipped = np.arange(len(paths)) + offset
        other = unclipped.clip(0, len(paths) - 1)
        distances = [_compute_min_distances(points, points[other]) for points in (paths, endpoints)]
        overlap = (np.minimum(high, high[other]) - np.maximum(low, low[other]) + 0.05).clip(0)
        columns += [
            np.log(0.05 + np.column_stack(distances)),
            np.arcsinh(centres[other] - centres),
            np.log(sizes[other] / sizes),
            overlap.prod(1)[:, None] / np.column_stack([sizes.prod(1), sizes[other].prod(1)]),
            np.hypot(*chords[other].T) / lengths[other],
            unclipped != other,
        ]
    return Primitives(np.column_stack(columns).astype(np.float32), stroke_ids)
