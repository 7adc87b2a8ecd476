"""The frequency bias: the log prior of each predicate, given the subject and object labels."""

import torch
from torch import Tensor, nn

from sgg.data_prep.dataset import Split
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.pairwise.targets import KEY_BASE, count_predicates, encode_keys
from sgg.modeling.priors import count_triplets
from sgg.structures.entities import Truth
from sgg.structures.losses import full_precision
from sgg.structures.pairs import Pairs

EPSILON = 1e-4  # keeps the logarithm finite for a predicate that is absent from training
TRAINED_EPSILON = 1e-3
ANY_LABEL = KEY_BASE - 1


class FrequencyBias(nn.Module):
    """A smoothed prior: rare label pairs back off to the marginals of their two labels."""

    counts: Tensor  # [labels, labels, predicates + 1], from `count_triplets`
    marginals: Tensor  # [2, labels, predicates + 1] of each label as subject and as object

    def __init__(self, num_labels: int, num_predicates: int, smoothing: float) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.register_buffer("counts", torch.zeros(num_labels, num_labels, num_predicates + 1))
        marginals = torch.zeros(2, num_labels, num_predicates + 1)
        self.register_buffer("marginals", marginals, persistent=False)
        self.register_load_state_dict_post_hook(FrequencyBias._update_marginals)

    def fit_counts(self, train: Split, vocabulary: Vocabulary) -> None:
        """Count the triplets of the training split."""
        self.counts.copy_(count_triplets(train, vocabulary))
        self._update_marginals()

    def _update_marginals(self, *_: object) -> None:
        self.marginals = torch.stack([self.counts.sum(1), self.counts.sum(0)])

    @full_precision
    def forward(self, labels: Tensor, pairs: Pairs, targets: Truth | None) -> Tensor:
        """Return log probabilities [P, predicates + 1].

        Args:
            labels: [B, N].
            targets: In training, the ground truth. Each image's counts are then subtracted
                (leave-one-out), since the prior would otherwise leak that image's relations.
        """
        pair_labels = pairs.ends(labels)
        joint = self.counts[pair_labels]
        marginals = self.marginals[:, labels]  # [2, B, N, C] as subject and as object
        overall = self.marginals[0].sum(0).expand(len(labels), 1, -1)
        if targets:
            image_counts = _count_within_images(labels, pairs, pair_labels, targets, joint.shape[1])
            joint, marginals, overall = map(torch.sub, (joint, marginals, overall), image_counts)
        overall = _normalize_counts(overall.clamp(min=0) + 1)
        as_subject, as_object = self._smooth_counts(marginals, overall)
        independent = _normalize_counts(torch.mul(*pairs.ends(as_subject / overall, as_object)))
        return (self._smooth_counts(joint, independent) + EPSILON).log()

    def _smooth_counts(self, counts: Tensor, backoff_probs: Tensor) -> Tensor:
        return _normalize_counts(counts.clamp(min=0).add(backoff_probs, alpha=self.smoothing))


def _count_within_images(
    labels: Tensor, pairs: Pairs, pair_labels: tuple[Tensor, Tensor], targets: Truth, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each image's contribution to the counts, for C = `size` columns.

    The three tensors are those of `pair_labels` [P, C], of each entity's label as subject and as
    object [2, B, N, C], and of the whole image [B, 1, C]. They come from a single table, in which
    a relation counts under four keys: with both labels, with either, and with neither.
    """
    image, *endpoints, predicates = targets.relations.T
    subject, object = (targets.labels[image, endpoint] for endpoint in endpoints)
    wildcards = torch.full_like(image, ANY_LABEL)
    relation_keys = encode_keys(
        image,
        torch.stack([subject, subject, wildcards, wildcards]),
        torch.stack([object, wildcards, object, wildcards]),
    )
    images = torch.arange(len(labels), device=labels.device)[:, None]
    wildcards = torch.full_like(labels, ANY_LABEL)
    roles = torch.stack([labels, wildcards]), torch.stack([wildcards, labels])
    query_keys = (
        encode_keys(pairs.image, *pair_labels),
        encode_keys(images, *roles).flatten(),
        encode_keys(images, *[wildcards[:, :1]] * 2).flatten(),
    )
    counts = count_predicates(
        relation_keys.flatten(), predicates.repeat(4), torch.cat(query_keys), size
    )
    joint, marginals, overall = counts.split([len(keys) for keys in query_keys])
    marginals, overall = marginals.view(2, *labels.shape, size), overall[:, None]

    label_counts = ((labels[:, :, None] == targets.labels[:, None]) & targets.mask[:, None]).sum(2)
    subject_counts, object_counts = pairs.ends(label_counts)
    other_counts = (box_counts := targets.mask.sum(1, keepdim=True)) - 1
    joint[:, -1] = subject_counts * (object_counts - torch.eq(*pair_labels).long())
    marginals[..., -1], overall[..., -1] = label_counts * other_counts, box_counts * other_counts
    return joint, marginals, overall


class TrainedBias(nn.Module):
    """The trainable bias of Neural Motifs, initialised from counts between overlapping boxes."""

    def __init__(self, num_labels: int, num_predicates: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(num_labels, num_labels, num_predicates + 1))

    def fit_counts(self, train: Split, vocabulary: Vocabulary) -> None:
        """Initialise the table from the triplets of the training split."""
        counts = count_triplets(train, vocabulary, overlapping=True)
        counts[..., -1] += 1
        self.table.data.copy_((_normalize_counts(counts) + TRAINED_EPSILON).log())

    def forward(self, labels: Tensor, pairs: Pairs, targets: Truth | None) -> Tensor:
        """Return logits [P, predicates + 1] for `labels` [B, N]. `targets` is not used."""
        subjects, objects = pairs.ends(labels)
        rows = objects.add(subjects, alpha=len(self.table))
        return self.table.flatten(0, 1).index_select(0, rows)


def _normalize_counts(counts: Tensor) -> Tensor:
    return counts / counts.sum(-1, keepdim=True)
