"""The base class of Tang et al.'s heads (CVPR 2020).

An object context refines the labels. An edge context over those labels gives each box a subject
and an object vector, which are fused with the features of the union box.
"""

from typing import Any, ClassVar

from torch import Tensor, nn

import sgg
from sgg.baselines.layers import BoxEncoder, PairEncoder, build_zero_linear, refine_labels
from sgg.baselines.released import DualFormHead, ReleasedNetwork
from sgg.baselines.tde import DirectEffect

QUICK_PRESET = {"epochs": 4}


class ContextHead(DualFormHead):
    """A subclass implements `build_layers`, `encode_objects` and `encode_edges`.

    Args:
        hidden: The dimension of all hidden states.
        tde: Select each pair's predicate by the total direct effect of its two boxes.
        tde_strength: The weight of the subtracted counterfactual. The paper's is 1.
        released: Use the authors' form, `released_network`, with trainable RoI layers.
        embedding: The dimension of its label embeddings.
        appearance: The dimension of its box and union features.
        glove: A GloVe text file, or a directory of them, to initialise its embeddings.
    """

    released_network: ClassVar[type[ReleasedNetwork]]
    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": QUICK_PRESET}
    inference_settings = ("tde_strength",)
    variant_settings = ("tde",)

    def __init__(
        self,
        spec: sgg.HeadSpec,
        hidden: sgg.Count = 128,
        dropout: sgg.Fraction = 0.1,
        tde: bool = False,
        tde_strength: sgg.Fraction = 0.5,
        released: bool = False,
        embedding: sgg.Count = 200,
        appearance: sgg.Count = 4096,
        glove: str | None = None,
    ) -> None:
        super().__init__(spec, released, glove)
        if released:
            self.network = self.released_network(spec, hidden, embedding, appearance, dropout)
            self.takes_bias = self.network.takes_bias
            return
        self.box = BoxEncoder(spec, hidden, 2 * dropout)
        self.pair = PairEncoder(spec, hidden, 2 * dropout)
        self.label = nn.Embedding(spec.num_labels, hidden)
        self.correction = build_zero_linear(hidden, spec.num_labels + 1)
        self.roles = nn.Linear(hidden, 2 * hidden)
        self.out = build_zero_linear(hidden, spec.num_predicates + 1)
        self.second_out = build_zero_linear(hidden, spec.num_predicates + 1)
        self.build_layers(hidden, dropout)
        self.effect = DirectEffect(spec, hidden, tde_strength) if tde else None
        self.takes_bias = not tde  # or the context would learn only the residual of the bias

    @classmethod
    def find_unused_settings(cls, settings: dict[str, Any]) -> dict[str, str]:
        if settings["released"]:
            return dict.fromkeys(("tde", "tde_strength"), "released=true")
        unused = dict.fromkeys(("embedding", "appearance", "glove"), "released=false")
        if settings["tde"]:
            bias_settings = ("bias_weight", "bias_smoothing", "trained_bias")
            return unused | dict.fromkeys(bias_settings, "tde=true")
        return unused | {"tde_strength": "tde=false"}

    def prepare(self, train: sgg.Split, detector: sgg.Detector | None) -> None:
        super().prepare(train, detector)
        if self.released:
            self.network.fit_statistics(train)

    def build_layers(self, hidden: int, dropout: float) -> None:
        """Create the submodules of both contexts."""
        raise NotImplementedError

    def infer_structure(self, boxes: Tensor, pairs: sgg.Pairs) -> tuple[Any, dict[str, sgg.Mean]]:
        """Return the `structure` argument of both contexts, by default the mask, and its losses."""
        return pairs.entities.mask, {}

    def encode_objects(self, boxes: Tensor, structure: Any) -> Tensor:
        """Return the object context [B, N, hidden] of the box features `boxes` [B, N, hidden]."""
        raise NotImplementedError

    def decode_labels(self, context: Tensor, entities: sgg.Entities, structure: Any) -> Tensor:
        """Return [B, N, labels + 1] to add to the detector's label logits."""
        return self.correction(context)

    def encode_edges(self, states: Tensor, structure: Any) -> Tensor:
        """Return the edge context [B, N, hidden] of `states`, which include label embeddings."""
        raise NotImplementedError

    def fuse_endpoints(self, subject: Tensor, object: Tensor) -> Tensor:
        """Combine two tensors [P, hidden] into one."""
        return (subject + object).relu()

    def classify_pairs(self, fused: Tensor, pairs: sgg.Pairs) -> Tensor:
        """Return logits [P, predicates + 1] from `fused` [P, hidden]."""
        return self.out(fused * self.pair(pairs)) + self.second_out(fused)

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        """Return logits [P, predicates + 1], label logits and, with TDE, the effects."""
        if self.released:
            return self.network(entities, pairs)
        boxes = self.box(entities)
        structure, losses = self.infer_structure(boxes, pairs)
        context = self.encode_objects(boxes, structure)
        label_logits, labels = None, entities.labels
        if not entities.labels_given:
            correction = self.decode_labels(context, entities, structure)
            label_logits, labels = refine_labels(entities, correction)

        def encode_pairs(states: Tensor) -> Tensor:
            roles = self.roles(self.encode_edges(states + context, structure)).chunk(2, -1)
            return self.fuse_endpoints(*pairs.ends(*(role.contiguous() for role in roles)))

        fused = encode_pairs(states := boxes + self.label(labels))
        output = sgg.HeadOutput(self.classify_pairs(fused, pairs), label_logits, {**losses})
        if self.effect and pairs.targets is not None:
            output.losses["context"] = self.effect.compute_loss(states, fused, pairs)
        elif self.effect:
            mean_states = self.effect.average_box.mean.expand_as(states)
            output.effects = self.effect(fused, encode_pairs(mean_states), pairs)
        return output
