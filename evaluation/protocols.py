"""Evaluation protocols: each is a record of options for the kernel and the metrics."""

from dataclasses import dataclass, replace
from typing import Literal

from sgg.data_prep.errors import InputError, format_suggestion
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.published import is_vg150


@dataclass(frozen=True)
class Protocol:
    name: str

    # Ranking.
    sort_by_score: bool = True  # if false, the row order is the ranking
    deduplicate: Literal["pairs", "triplets", "nothing"] = "pairs"  # under the graph constraint
    predicates_per_pair: Literal[1, 2] = 1
    score_threshold: float | None = None  # exclusive lower bound of a triplet's score
    max_triplets: int | None = None  # length limit of the constrained list, for any K
    max_ng_triplets: int | None = None  # length limit of the list with no graph constraint

    # Matching. A triplet matches "all" relations that it overlaps, or only the "best" one. With
    # "boxes", each predicted box is first assigned to one ground-truth box.
    matching: Literal["all", "best", "boxes"] = "all"
    inclusive: bool = True  # both corner pixels belong to a box
    float64_iou: bool = False
    inclusive_box_ap: bool = False
    deduplicate_ground_truth: bool = False
    uses_gt_boxes: bool = True  # in SGCls; if false, the prediction's copies of them

    # Averaging.
    pooled: bool = False  # average over all relations; if false, over images
    counts_empty_images: bool = True  # images with no predicted pair score 0, else are skipped
    absent_predicates: Literal["left out", "zero", "undefined"] = "left out"  # in mean recall
    mean_recall_protocol: "Protocol | None" = None

    extra_metrics: Literal["wmAP", "sgbench"] | None = None  # defined only by this protocol


_SGB = Protocol(
    "sgb",
    sort_by_score=False,
    deduplicate="nothing",
    max_ng_triplets=100,
    inclusive_box_ap=True,
    uses_gt_boxes=False,
    counts_empty_images=False,
    absent_predicates="zero",
)
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("standard"),
        _SGB,
        Protocol(
            "motifs",
            sort_by_score=False,
            deduplicate="nothing",
            max_ng_triplets=100,
            float64_iou=True,
        ),
        replace(
            _SGB,
            name="open-images",
            sort_by_score=True,
            deduplicate="pairs",
            predicates_per_pair=2,
            score_threshold=1e-5,
            max_triplets=100,
            pooled=True,
            counts_empty_images=True,
            mean_recall_protocol=_SGB,
            extra_metrics="wmAP",
        ),
        Protocol("vrd", deduplicate="nothing", matching="best", float64_iou=True, pooled=True),
        Protocol(
            "sgbench",
            sort_by_score=False,
            deduplicate="triplets",
            matching="boxes",
            inclusive=False,
            float64_iou=True,
            deduplicate_ground_truth=True,
            uses_gt_boxes=False,
            absent_predicates="undefined",
            extra_metrics="sgbench",
        ),
    )
}


def find_protocol(name: str) -> Protocol:
    """Return the protocol called `name`, ignoring case, or raise `InputError`."""
    try:
        return PROTOCOLS[name.strip().lower()]
    except KeyError:
        hint = format_suggestion(name, PROTOCOLS) or f" Use {', '.join(PROTOCOLS)}."
        raise InputError(f"Unknown protocol {name!r}.{hint}") from None


def infer_dataset_protocol(vocabulary: Vocabulary) -> tuple[str, str] | None:
    """Return the dataset that the predicates indicate and its papers' protocol, if known."""
    names = {name.replace("_", " ") for name in vocabulary.predicates}
    if is_vg150(vocabulary):
        return "VG150", "sgb"
    if {"in the front of", "on the top of", "taller than"} <= names:
        return "VRD", "vrd"
    if {"holds", "interacts with", "inside of"} <= names:
        return "Open Images", "open-images"
    return None
