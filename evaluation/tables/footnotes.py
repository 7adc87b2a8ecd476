"""Footnotes: the caveats and warnings of the results in a table."""

from collections.abc import Sequence

from sgg.evaluation.protocols import find_protocol
from sgg.evaluation.result import Result
from sgg.evaluation.tables.rows import TableRow

RULE_MARK = "†"
RULE_NOTES = {
    "matched": "The model has no native PredCls or SGCls. Its queries are matched to the ground-"
    "truth boxes, but their features still come from its own detections.",
    "as released": "With the bugs of the authors' code. It gives a pair several predicates, which "
    "count under protocol sgb: that recall is not graph-constrained.",
    "duplicates kept": "In SGDet each triplet has its own two boxes, as in the authors' code, so a "
    "pair of objects can get several predicates: that recall is not graph-constrained.",
}


def describe_source(results: Sequence[Result]) -> str:
    """Return the dataset, the split and the image count, for a caption."""
    first, count = results[0], max(result.images for result in results)
    parts = (first.dataset, first.split and f"{first.split} split", f"{count:,} images")
    return ", ".join(filter(None, parts))


def collect_footnotes(rows: Sequence[TableRow]) -> list[str]:
    """Return the footnotes that apply to `rows`, without duplicates."""
    names = {id(result): row.name for row in rows for result in row.results}
    results, notes = [result for row in rows for result in row.results], []
    if any(row.is_numbered for row in rows):
        notes.append("# marks another configuration or run of the same name, in file order.")
    for r in results:
        marks = (r.variant or "").split(", ")
        notes += [f"({mark}) {RULE_NOTES[mark]}" for mark in marks if mark in RULE_NOTES]
        if r.given_box_rule:
            description = RULE_NOTES.get(r.given_box_rule, "")
            notes.append(f"{RULE_MARK} By the rule “{r.given_box_rule}”. {description}".strip())
        notes += r.caveats
        notes += [f"Warning for {names[id(r)]}: {warning}" for warning in r.warnings]
        if r.averaging == "pooled":
            notes.append(f"Under {r.protocol}, R is pooled over all relations, not per image.")
        if r.images_without_relations:
            notes.append(f"Images left out for having no relation: {r.images_without_relations:,}.")
    if counts := [
        f"{r.images_without_prediction:,} for {names[id(r)]} in {r.task.heading}"
        for r in results
        if r.images_without_prediction
    ]:
        is_counted = {r.protocol: find_protocol(r.protocol).counts_empty_images for r in results}
        rule = "scored 0" if any(is_counted.values()) else "left out"
        if len(set(is_counted.values())) > 1:
            rule += f" (left out under {', '.join(p for p in is_counted if not is_counted[p])})"
        notes.append(f"Images with no predicted pair, {rule}: {'; '.join(dict.fromkeys(counts))}.")
    by_detector: dict[str, dict[str, None]] = {}
    for r in results:
        if r.detector:
            by_detector.setdefault(r.detector, {})[names[id(r)]] = None
    if len(by_detector) > 1:
        details = "; ".join(f"{name} for {', '.join(rows)}" for name, rows in by_detector.items())
        notes.append(f"The rows do not all share one detector ({details}).")
    return list(dict.fromkeys(notes))
