"""Tables of all metrics of one set of predictions."""

from collections.abc import Sequence

from sgg.data_prep.task import Task
from sgg.evaluation.protocols import find_protocol
from sgg.evaluation.result import Result
from sgg.evaluation.tables.footnotes import RULE_MARK, collect_footnotes, describe_source
from sgg.evaluation.tables.rows import TableRow, format_row_name, get_family
from sgg.evaluation.tables.table import Table, format_metric

ALWAYS_SHOWN = ("R", "mR")


def build_summary_table(results: Sequence[Result]) -> Table:
    """Return a table with a column for each K of one result, or for each of several protocols."""
    first = results[0]
    keys = list(dict.fromkeys(key for result in results for key in result.metrics))
    defined = {get_family(k) for r in results for k, v in r.metrics.items() if v is not None}
    keys = [key for key in keys if get_family(key) in {*defined, *ALWAYS_SHOWN}]
    mark = RULE_MARK if first.given_box_rule else ""
    caption = f"{format_row_name(first)}, {first.task.heading}{mark}: {describe_source(results)}"
    row = TableRow(format_row_name(first), {first.task: list(results)})
    notes = collect_footnotes([row]) + _describe_metrics(results)
    if len(results) > 1:
        rows = [
            [k, *(format_metric(k, r.metrics[k]) if k in r.metrics else "" for r in results)]
            for k in keys
        ]
        header = ["Metric", *(result.protocol for result in results)]
        return Table(f"{caption}, in percent", header, rows, notes)

    ks = [key.removeprefix("R") for key in keys if get_family(key) == "R"]
    rows = [
        [name, *(format_metric(name, first.metrics[name + k]) for k in ks)]
        for name in dict.fromkeys(get_family(key) for key in keys if "@" in key)
    ]
    if scalars := [
        f"{key} {format_metric(key, first.metrics[key])}" for key in keys if "@" not in key
    ]:
        notes.insert(0, ", ".join(scalars))
    caption += f", protocol {first.protocol}, in percent"
    return Table(caption, ["Metric", *ks], rows, notes)


def _describe_metrics(results: Sequence[Result]) -> list[str]:
    first, notes = results[0], []
    if first.zero_shot is None:
        notes.append("zR needs a training split or --zero-shot.")
    elif first.zero_shot_relations:
        count = f"{first.zero_shot_relations:,} relations"
        notes.append(f"zR is over the {count} whose triplet is {first.zero_shot}.")
    else:
        notes.append(f"zR is undefined: there is no relation whose triplet is {first.zero_shot}.")
    if first.predicate_groups:
        grouping = (
            "as published for VG150" if first.predicate_groups == "published" else "by frequency"
        )
        notes.append(f"Head, body and tail are {grouping}.")
    if first.threshold is not None:
        notes.append(f"Precision and recall are of the triplets scoring {first.threshold} or more.")
    for r in results:
        absent = sum(not predicate.relations for predicate in r.per_predicate.values())
        effects = {"zero": "each adds 0 to mR", "undefined": "mR is undefined"}
        if absent and (rule := find_protocol(r.protocol).absent_predicates) in effects:
            cause = f"{absent} predicates have no ground truth"
            notes.append(f"Under {r.protocol}, {cause}: {effects[rule]}.")
        if "PRank" in r.metrics:
            notes.append("PRank is a rank from 0, not a percentage: lower is better.")
    if first.task is Task.SGDET:
        key = [key for key in first.metrics if get_family(key) == "R"][-1]
        recall, merged = first.metrics[key], first.metrics[f"merged-{key}"]
        if recall is not None and merged is not None and recall > merged:
            notes.append(
                f"{100 * (recall - merged):.2f} points of {key} under {first.protocol} come from "
                "cloned boxes or repeated pairs that bypass the graph constraint (see merged-R)."
            )
    return notes


def build_predicate_table(result: Result) -> Table:
    """Return a row for each predicate with ground truth or predictions, by descending count."""
    entries = sorted(result.per_predicate.items(), key=lambda entry: -entry[1].relations)
    keys = [key for key in entries[0][1].metrics if not key.startswith("ng-")]
    rows = [
        [" ".join(name.split()), p.group or "", f"{p.relations:,}"]
        + [format_metric(key, p.metrics[key]) for key in keys]
        for name, p in entries
        if any(value is not None for value in p.metrics.values())
    ]
    caption = f"Each predicate, protocol {result.protocol}, in percent"
    return Table(caption, ["Predicate", "Group", "Relations", *keys], rows, [], text_columns=2)
