"""A slow pure-Python reference for every protocol. It shares no code with the evaluator."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import NamedTuple

POOLED_PROTOCOLS = ("open-images", "vrd")


class Triplet(NamedTuple):
    score: float
    subject: int
    object: int
    predicate: int


def compute_iou(a, b, pixel=1):
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + pixel, 0) for i in (0, 1))
    areas = sum((box[2] - box[0] + pixel) * (box[3] - box[1] + pixel) for box in (a, b))
    return width * height / (areas - width * height)


def get_union_box(a, b):
    return [min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])]


def compute_mean(values):
    values = list(values)
    return fmean(values) if values else None


def sort_by_score(triplets):
    return sorted(triplets, key=lambda triplet: -triplet.score)


def deduplicate_triplets(triplets, key, max_count=1):
    seen, selected = Counter(), []
    for triplet in triplets:
        seen[key(triplet)] += 1
        if seen[key(triplet)] <= max_count:
            selected.append(triplet)
    return selected


class ReferenceImage:
    def __init__(self, ground_truth, prediction, task, protocol):
        self.protocol, self.prediction = protocol, prediction
        self.gt_boxes, self.gt_labels = ground_truth.boxes.tolist(), ground_truth.labels.tolist()
        self.relations = [tuple(row) for row in ground_truth.relations.tolist()]
        if protocol == "sgbench":
            self.relations = list(dict.fromkeys(self.relations))
        self.boxes, self.labels, self.scores = (
            prediction.boxes.tolist(),
            prediction.labels.tolist(),
            prediction.scores.tolist(),
        )
        if task == "predcls":
            self.labels, self.scores = self.gt_labels, [1] * len(self.scores)
        if task == "predcls" or (task == "sgcls" and protocol in ("standard", "motifs", "vrd")):
            self.boxes = self.gt_boxes

    def iter_candidates(self, per_row=None):
        for row, (s, o) in enumerate(self.prediction.pairs.tolist()):
            if self.prediction.predicate_scores is None:
                yield Triplet(
                    float(self.prediction.triplet_scores[row]),
                    s,
                    o,
                    int(self.prediction.predicates[row]),
                )
                continue
            cells = list(enumerate(self.prediction.predicate_scores[row].tolist()))
            if per_row:
                cells = sorted(cells, key=lambda cell: -cell[1])[:per_row]
            for predicate, score in cells:
                yield Triplet(score * self.scores[s] * self.scores[o], s, o, predicate)

    def rank_triplets(self, ng=False, is_selected=lambda triplet: True, merged=False):
        if ng:
            ranked = sort_by_score(filter(is_selected, self.iter_candidates()))
            return ranked[:100] if self.protocol in ("sgb", "motifs", "open-images") else ranked
        max_count = 2 if self.protocol == "open-images" else 1
        ranked = list(filter(is_selected, self.iter_candidates(max_count)))
        if self.protocol in ("standard", "open-images", "vrd"):
            ranked = sort_by_score(ranked)
        if merged:
            group = self.group_duplicate_boxes()
            ranked = deduplicate_triplets(
                ranked, lambda t: (group[t.subject], group[t.object]), max_count
            )
        elif self.protocol in ("standard", "open-images"):
            ranked = deduplicate_triplets(ranked, lambda t: t[1:3], max_count)
        elif self.protocol == "sgbench":
            ranked = deduplicate_triplets(ranked, lambda t: t[1:])
        if self.protocol == "open-images":
            ranked = [triplet for triplet in ranked[:100] if triplet.score > 1e-5]
        return ranked

    def group_duplicate_boxes(self):
        group = list(range(len(self.boxes)))
        for _ in group:
            for a, box in enumerate(self.boxes):
                for b, other in enumerate(self.boxes):
                    if self.labels[a] == self.labels[b] and compute_iou(box, other) >= 0.9:
                        group[a] = min(group[a], group[b])
        return group

    def assign_box(self, box):
        overlaps = [
            compute_iou(gt_box, self.boxes[box], 0) * (label == self.labels[box])
            for gt_box, label in zip(self.gt_boxes, self.gt_labels, strict=True)
        ]
        return overlaps.index(max(overlaps)) if max(overlaps) >= 0.5 else None

    def compute_overlap(self, triplet, relation, phrase):
        (a, b, predicate), (_, s, o, predicted) = relation, triplet
        gt_classes = (self.gt_labels[a], self.gt_labels[b], predicate)
        if gt_classes != (self.labels[s], self.labels[o], predicted):
            return 0
        gt_boxes, boxes = (self.gt_boxes[a], self.gt_boxes[b]), (self.boxes[s], self.boxes[o])
        if phrase:
            return compute_iou(
                get_union_box(*gt_boxes), get_union_box(*boxes), self.protocol != "sgbench"
            )
        if self.protocol == "sgbench":
            return (self.assign_box(s), self.assign_box(o)) == (a, b)
        return min(map(compute_iou, gt_boxes, boxes))

    def iter_first_hits(self, ranked, phrase=False):
        """Yield, for each triplet, the indices of the relations that it matches first."""
        unmatched = list(range(len(self.relations)))
        for triplet in ranked:
            overlaps = {
                row: self.compute_overlap(triplet, self.relations[row], phrase) for row in unmatched
            }
            hit = [row for row in unmatched if overlaps[row] >= 0.5]
            if self.protocol == "vrd" and hit:
                hit = [max(hit, key=overlaps.get)]
            unmatched = [row for row in unmatched if row not in hit]
            yield hit

    def mark_recalled(self, ranked, phrase=False):
        hit = {row for rows in self.iter_first_hits(ranked, phrase) for row in rows}
        return [(relation, row in hit) for row, relation in enumerate(self.relations)]


def compute_average(images, pooled):
    """Average `images`, which has one list of hit flags per image."""
    if pooled:
        return compute_mean(hit for hits in images for hit in hits)
    return compute_mean(fmean(hits) for hits in images if hits)


def select_scored_images(pairs, task, protocol):
    images = [
        ReferenceImage(ground_truth, prediction, task, protocol)
        for ground_truth, prediction in pairs
        if len(ground_truth.relations)
    ]
    return [image for image in images if len(image.prediction.pairs) or protocol != "sgb"]


def compute_mean_recall(pairs, task, protocol, predicates, k, ng):
    protocol = "sgb" if protocol == "open-images" else protocol
    outcomes = [
        image.mark_recalled(image.rank_triplets(ng)[:k])
        for image in select_scored_images(pairs, task, protocol)
    ]
    predicate_recalls = [
        compute_average(
            [[hit for r, hit in rows if r[2] == predicate] for rows in outcomes], protocol == "vrd"
        )
        for predicate in range(predicates)
    ]
    if not outcomes or (protocol == "sgbench" and None in predicate_recalls):
        return None
    return compute_mean(
        recall or 0 for recall in predicate_recalls if recall is not None or protocol == "sgb"
    )


def compute_recalls(pairs, task, protocol, predicates, k, unseen):
    images, metrics = select_scored_images(pairs, task, protocol), {}

    def compute_recall(
        rank_triplets, phrase=False, subset=None, pooled=protocol in POOLED_PROTOCOLS
    ):
        hits = [
            [
                hit
                for (a, b, predicate), hit in image.mark_recalled(rank_triplets(image)[:k], phrase)
                if subset is None or (image.gt_labels[a], image.gt_labels[b], predicate) in subset
            ]
            for image in images
        ]
        return compute_average(hits, pooled)

    for prefix, ng in (("", False), ("ng-", True)):

        def rank_all(image, ng=ng):
            return image.rank_triplets(ng)

        def rank_annotated(image, ng=ng):
            return image.rank_triplets(ng, lambda t: t[1:3] in {r[:2] for r in image.relations})

        r, mr = (
            compute_recall(rank_all),
            compute_mean_recall(pairs, task, protocol, predicates, k, ng),
        )
        metrics |= {
            f"{prefix}R": r,
            f"{prefix}mR": mr,
            f"{prefix}F": None if None in (r, mr) else r * mr and 2 / (1 / r + 1 / mr),
            f"{prefix}zR": compute_recall(rank_all, subset=unseen),
            f"{prefix}phr-R": compute_recall(rank_all, phrase=True),
            f"{prefix}A": None if task == "sgdet" else compute_recall(rank_annotated, pooled=True),
        }
    metrics["merged-R"] = None
    if task == "sgdet":
        metrics["merged-R"] = compute_recall(lambda image: image.rank_triplets(merged=True))
    if protocol == "sgbench":
        metrics["PR"] = compute_mean(compute_pair_recall(image, k) for image in images)
    return {f"{name}@{k}": value for name, value in metrics.items()}


def compute_pair_recall(image, k):
    predicted_pairs = {
        (image.assign_box(t.subject), image.assign_box(t.object)) for t in image.rank_triplets()[:k]
    }
    return fmean(pair in predicted_pairs for pair in {relation[:2] for relation in image.relations})


def compute_sgbench_metrics(pairs, task):
    images, cells = select_scored_images(pairs, task, "sgbench"), defaultdict(list)
    for image in images:
        ranked = image.rank_triplets(ng=True)
        for a, b, predicate in image.relations:
            on_pair = [t.predicate for t in ranked if list(map(image.assign_box, t[1:3])) == [a, b]]
            if predicate in on_pair:
                cells[id(image), predicate].append(list(dict.fromkeys(on_pair)).index(predicate))
    matched = [{image.assign_box(box) for box in range(len(image.boxes))} for image in images]
    fractions = [len(m - {None}) / len(i.gt_boxes) for m, i in zip(matched, images, strict=True)]
    return {"InstR": compute_mean(fractions), "PRank": compute_mean(map(fmean, cells.values()))}


def compute_weighted_mean_ap(pairs, task, phrase):
    images = select_scored_images(pairs, task, "open-images")
    counts = Counter(relation[2] for image in images for relation in image.relations)
    detections = [(triplet, image) for image in images for triplet in image.rank_triplets()]
    total, matched_relations = 0, set()
    for predicate in counts:
        is_correct = []
        for triplet, image in sorted(detections, key=lambda item: -item[0].score):
            if triplet.predicate == predicate:
                overlaps = [image.compute_overlap(triplet, r, phrase) for r in image.relations]
                best = (id(image), overlaps.index(max(overlaps)))
                is_correct.append(max(overlaps) > 0.5 and best not in matched_relations)
                if is_correct[-1]:
                    matched_relations.add(best)
        precisions = [fmean(is_correct[: index + 1]) for index in range(len(is_correct))]
        total += sum(max(precisions[index:]) for index, hit in enumerate(is_correct) if hit)
    return total / counts.total() if counts else None


def compute_threshold_metrics(pairs, task, protocol, threshold):
    images = select_scored_images(pairs, task, protocol)
    ranked_lists = [
        image.rank_triplets(is_selected=lambda t: t.score >= threshold) for image in images
    ]
    ranked_images = list(zip(images, ranked_lists, strict=True))
    return {
        "precision": compute_mean(
            bool(hit) for image, ranked in ranked_images for hit in image.iter_first_hits(ranked)
        ),
        "recall": compute_mean(
            hit for image, ranked in ranked_images for _, hit in image.mark_recalled(ranked)
        ),
    }
