"""The temporal model as a recogniser: it groups strokes into symbols, and labels them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.config.settings import Count, Fraction, Positive, Whole
from sgg.config.training import Schedule
from sgg.data_prep.errors import InputError
from sgg.data_prep.ink.strokes import Ink, Symbol
from sgg.data_prep.sketch_collection import Sketch
from sgg.modeling.sketch.images import draw_symbols
from sgg.modeling.sketch.recogniser import Metrics, Recogniser, Record, Splits
from sgg.modeling.sketch.temporal.network import Network, Probabilities
from sgg.modeling.sketch.temporal.primitives import FEATURE_DIM, Primitives, extract_primitives
from sgg.modeling.sketch.temporal.strokes_level import StrokeLevel
from sgg.modeling.stages import Stage
from sgg.structures.batch import SampleIndex
from sgg.structures.losses import LossDict, Mean, compute_cross_entropy, full_precision

MAX_TRELLIS_CELLS = 50_000_000  # primitives times states; decoding allocates several such tables
MAX_SUSPENDABLE_STATES, DISTORTION_STD, REVERSAL_PROBABILITY = 150, 0.1, 0.2
MAX_LOGIT = 6.0  # the encoder's extreme logits are poorly calibrated
ROLE_COUNT = 3  # the encoder also predicts whether a primitive starts, ends or resumes a symbol
SymbolIndices = list[tuple[int, list[int]]]  # each symbol's class index and primitive indices


def _distort_ink(ink: Ink, rng: np.random.Generator) -> Ink:
    transform = np.eye(2) + rng.normal(0, DISTORTION_STD, (2, 2))
    strokes = [s[::-1] if rng.random() < REVERSAL_PROBABILITY else s for s in ink.pixel_strokes]
    return Ink([stroke @ transform for stroke in strokes], symbols=ink.symbols)


class Temporal(Recogniser):
    """A two-level hidden Markov model over the primitives of a drawing.

    Args:
        states: The number of states in each class's stroke-level model.
        components: The number of Gaussians in each state.
        rounds: The number of EM iterations.
        floor: The minimum variance of a standardised observation.
        weight: The factor of the log densities, since observations are not independent.
        eagerness: Favours ending a symbol, by this value to the power of the fraction of its
            class that has one primitive. A wrong merge loses two symbols.
        encoder: The hidden size of an MLP whose outputs are the observations. With 0, they are
            the geometric features, and the schedule has no effect.
        copies: Augmented copies of each drawing: linearly transformed, with some strokes reversed.
        object_level: Learn the transitions between classes. Otherwise they are uniform.
        interspersed: Allow a symbol to be suspended while others are drawn.
    """

    split_fractions = (0.75, 0.0, 0.25)
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 12, "batch_size": 8, "lr": 4e-3, "weight_decay": 0.1},
        "paper": {"primitives": "lines", "encoder": 0, "copies": 0, "eagerness": 1.0},
    }
    counts: Tensor  # [2, C + 1, C]: bigrams after a class or the start; and after a suspended class
    pauses: Tensor  # [C, 2, 2]: counts of suspended or not; and of resumed or not
    scale: Tensor  # [2, FEATURE_DIM] mean and standard deviation

    def __init__(
        self,
        classes: Sequence[str],
        primitives: Literal["strokes", "lines"] = "strokes",
        states: Count = 6,
        components: Count = 3,
        rounds: Count = 12,
        floor: Positive = 0.1,
        weight: Positive = 0.3,
        eagerness: Positive = 4.0,
        encoder: Whole = 128,
        dropout: Fraction = 0.2,
        copies: Whole = 6,
        object_level: bool = True,
        interspersed: bool = True,
    ) -> None:
        super().__init__(classes)
        count, self.primitive_type, self.rounds = len(classes), primitives, rounds
        self.emission_weight, self.eagerness = weight, eagerness
        self.copies, self.object_level, self.interspersed = copies, object_level, interspersed
        if interspersed and count * states > MAX_SUSPENDABLE_STATES:
            raise InputError(
                f"{count} classes of {states} states are too many to suspend: the limit is "
                f"{MAX_SUSPENDABLE_STATES} in total. Set interspersed=false."
            )
        self.encoder = None
        if encoder:
            self.encoder = nn.Sequential(
                *(nn.Dropout(dropout / 2), nn.Linear(FEATURE_DIM, encoder), nn.GELU()),
                *(nn.Dropout(dropout), nn.Linear(encoder, encoder), nn.GELU()),
                *(nn.Dropout(dropout), nn.Linear(encoder, count + ROLE_COUNT)),
            )
        dim = count + ROLE_COUNT if encoder else FEATURE_DIM
        self.level = StrokeLevel(count, states, components, dim, floor)
        self.register_buffer("scale", torch.tensor([[0.0], [1.0]]).repeat(1, FEATURE_DIM))
        self.register_buffer("counts", torch.zeros(2, count + 1, count))
        self.register_buffer("pauses", torch.zeros(count, 2, 2))

    @classmethod
    def collect_classes(cls, sketches: Sequence[Sketch]) -> list[str]:
        names = {symbol.label for sketch in sketches for symbol in sketch.require_ink().symbols}
        if not names:
            raise InputError(
                f"{sketches[0].path} and the other files have no symbol annotations. The temporal "
                'model needs InkML traceGroups, or ndjson lines with "symbols".'
            )
        return sorted(names)

    # Training

    def build_stages(self, splits: Splits, schedule: Schedule, seed: int) -> Iterator[Stage]:
        return self.build_ink_stages([s.require_ink() for s in splits["train"]], schedule, seed)

    def build_ink_stages(self, inks: list[Ink], schedule: Schedule, seed: int) -> Iterator[Stage]:
        """Yield the encoder's stage, and then fit the HMMs to the annotated symbols of `inks`."""
        if not (inks := [ink for ink in inks if ink.symbols]):
            raise InputError("No training drawing has symbol annotations. Annotate some.")
        rng = np.random.default_rng(seed)
        inks += [_distort_ink(ink, rng) for ink in inks for _ in range(self.copies)]
        self.counts.zero_()
        self.pauses.zero_()
        drawings = [extract_primitives(ink, self.primitive_type) for ink in inks]
        examples = list(zip(drawings, map(self._index_symbols, inks, drawings), strict=True))
        features = np.concatenate([drawing.features for drawing in drawings])
        self.scale.copy_(torch.tensor(np.stack([features.mean(0), features.std(0) + 0.05])))
        if self.encoder:
            yield self._build_encoder_stage(self.encoder, examples, schedule)
        sequences_by_class: dict[int, list[Tensor]] = {}
        for drawing, symbols in examples:
            observations = self._compute_observations(drawing)
            self._count_transitions(symbols)
            for label, indices in symbols:
                sequences_by_class.setdefault(label, []).append(observations[torch.tensor(indices)])
        torch.manual_seed(seed)
        for label, sequences in sequences_by_class.items():
            self.level.fit(label, sequences, self.rounds)
        self.__dict__.pop("network", None)

    def _index_symbols(self, ink: Ink, drawing: Primitives) -> SymbolIndices:
        """Return the symbols of `ink`, ordered by their first stroke."""
        symbols = sorted(ink.symbols, key=lambda symbol: symbol.strokes)
        indices = (np.flatnonzero(np.isin(drawing.stroke_ids, s.strokes)).tolist() for s in symbols)
        return [(self.classes.index(s.label), i) for s, i in zip(symbols, indices, strict=True)]

    def _count_transitions(self, symbols: SymbolIndices) -> None:
        previous_label, previous_end = -1, -1
        for label, indices in symbols:
            if indices[0] > previous_end or not self.interspersed:
                self.counts[0, previous_label, label] += 1
                previous_label, previous_end = label, indices[-1]
            for before, after in pairwise(indices):
                interrupters = [other for other, (first, *_) in symbols if before < first < after]
                self.pauses[label, 0, int(not interrupters)] += 1
                for position, other in enumerate(interrupters, 1):
                    self.counts[1, label, other] += 1
                    self.pauses[label, 1, int(position < len(interrupters))] += 1

    def _build_encoder_stage(
        self,
        encoder: nn.Module,
        examples: list[tuple[Primitives, SymbolIndices]],
        schedule: Schedule,
    ) -> Stage:
        tensors = []
        for drawing, symbols in examples:
            rows = [
                (index, label, i == 0, index == indices[-1], i > 0 and indices[i - 1] < index - 1)
                for label, indices in symbols
                for i, index in enumerate(indices)
            ]
            table, features = torch.tensor(rows, device=self.device), self._scale_features(drawing)
            tensors.append((features[table[:, 0]], table[:, 1], table[:, 2:].float()))

        def compute_losses(samples: Sequence[SampleIndex]) -> LossDict:
            columns = zip(*(tensors[sample.position] for sample in samples), strict=True)
            features, labels, roles = map(torch.cat, columns)
            logits, role_logits = encoder(features).float().tensor_split([-ROLE_COUNT], 1)
            role_loss = F.binary_cross_entropy_with_logits(role_logits, roles, reduction="sum")
            label_loss = compute_cross_entropy(logits, labels)
            return {"label": label_loss, "role": Mean(role_loss, len(labels))}

        sizes = np.zeros(len(tensors))
        return Stage("temporal encoder", encoder, compute_losses, schedule, sample_sizes=sizes)

    # Decoding

    def _scale_features(self, drawing: Primitives) -> Tensor:
        return (torch.from_numpy(drawing.features).to(self.scale) - self.scale[0]) / self.scale[1]

    @torch.no_grad()
    def _compute_observations(self, drawing: Primitives) -> Tensor:
        features = self._scale_features(drawing)
        if not self.encoder:
            return features
        logits, role_logits = self.encoder(features).tensor_split([-ROLE_COUNT], 1)
        return torch.cat([logits.log_softmax(1), role_logits], 1).clamp(-MAX_LOGIT, MAX_LOGIT) / 2

    @cached_property
    def network(self) -> Network:
        """The decoding graph of the fitted parameters."""

        def to_probs(counts: Tensor) -> np.ndarray:
            return F.normalize(counts.double(), 1, -1).cpu().numpy()

        successors, interrupters = to_probs(self.counts * self.object_level + 0.5)
        pauses, transitions = to_probs(self.pauses + 0.5)[..., 0], self.level.move
        entry, end = to_probs(self.level.entry), to_probs(transitions)[..., -1]
        return Network(
            Probabilities(
                first=successors[-1],
                next=successors[:-1] * self.eagerness ** (entry * end).sum(1, keepdims=True),
                entry=entry,
                transition=to_probs(transitions[..., :-1]),
                end=end,
                suspend=pauses[:, 0] * self.interspersed,
                interrupter=interrupters[:-1],
                resume=pauses[:, 1],
            )
        )

    @full_precision
    def _compute_emissions(self, ink: Ink) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the emissions [T, C, S], pen lifts [T - 1], and each stroke's first primitive."""
        drawing = extract_primitives(ink, self.primitive_type)
        if len(drawing.stroke_ids) > (max_count := MAX_TRELLIS_CELLS // self.network.state_count):
            raise InputError(
                f"{ink.error_context} has more than {max_count:,} {self.primitive_type}. Split it."
            )
        scores = self.level.score_components(self._compute_observations(drawing))
        emissions = (self.emission_weight * scores.logsumexp(-1)).cpu().numpy()
        pen_lifts = np.diff(drawing.stroke_ids) > 0
        return emissions, pen_lifts, np.flatnonzero(np.append(True, pen_lifts))

    def decode_symbols(self, ink: Ink) -> list[Symbol]:
        """Return the most probable partition of the strokes of `ink` into labelled symbols."""
        emissions, pen_lifts, starts = self._compute_emissions(ink)
        symbol_ids, labels, _ = self.network.find_best_path(emissions, pen_lifts)
        groups: dict[tuple[int, int], list[int]] = {}
        for stroke, start in enumerate(starts):
            groups.setdefault((symbol_ids[start], labels[start]), []).append(stroke)
        return [Symbol(self.classes[label], tuple(group)) for (_, label), group in groups.items()]

    def compute_stroke_probs(self, ink: Ink) -> np.ndarray:
        """Return the posterior class probabilities [strokes, classes] of `ink`."""
        emissions, pen_lifts, starts = self._compute_emissions(ink)
        return self.network.compute_posteriors(emissions, pen_lifts)[0][starts]

    def recognise(self, sketches: Sequence[Sketch]) -> list[Record]:
        records = []
        for ink in (sketch.require_ink() for sketch in sketches):
            probs, symbols = self.compute_stroke_probs(ink), []
            for symbol in self.decode_symbols(ink):
                mean = probs[list(symbol.strokes), self.classes.index(symbol.label)].mean()
                score = round(mean, 5).item()
                symbols.append({"label": symbol.label, "strokes": symbol.strokes, "score": score})
            records.append({"symbols": symbols})
        return records

    def compute_metrics(self, sketches: Sequence[Sketch]) -> Metrics:
        """A stroke in several symbols may have any of their labels, and one in none is ignored."""
        stroke_hits, symbol_hits, prediction_count = list[bool](), list[bool](), 0
        for ink in (sketch.require_ink() for sketch in sketches if sketch.require_ink().symbols):
            predictions = self.decode_symbols(ink)
            targets, predicted = (
                {(stroke, symbol.label) for symbol in symbols for stroke in symbol.strokes}
                for symbols in (ink.symbols, predictions)
            )
            annotated = {stroke for stroke, _ in targets}
            stroke_hits += [pair in targets for pair in predicted if pair[0] in annotated]
            symbol_hits += [symbol in predictions for symbol in set(ink.symbols)]
            prediction_count += len(predictions)
        if not prediction_count:
            raise InputError(f"{sketches[0].path} and the other files have no symbol annotations.")
        return {
            "accuracy": float(np.mean(stroke_hits)),
            "symbol-recall": float(np.mean(symbol_hits)),
            "symbol-precision": sum(symbol_hits) / prediction_count,
        }

    def draw_prediction(self, sketch: Sketch, record: Record) -> Image.Image:
        symbols = [Symbol(symbol["label"], symbol["strokes"]) for symbol in record["symbols"]]
        return draw_symbols(sketch.require_ink(), symbols)
