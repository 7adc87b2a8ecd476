"""The interface of predicate heads."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from sgg.config.settings import Settings
from sgg.modeling.base import EntityModel
from sgg.structures.entities import Entities
from sgg.structures.losses import Mean
from sgg.structures.pairs import Pairs

BIAS_SETTINGS = ("bias_weight", "bias_smoothing", "trained_bias")
SGB_DETECTOR = "sgb-rcnn"
SGB_RECIPE: Settings = {
    "epochs": None,
    "steps": 50_000,
    "batch_size": 12,
    "optimizer": "sgd",
    "lr": 0.12,
    "weight_decay": 1e-4,
    "decay_biases": False,
    "clip": 5.0,
    "warm_up": 500,
    "warm_up_start": 0.1,
    "decay": "plateau",
    "validate_every": 2000,
    "plateau_validations": 2,
    "plateau_threshold": 1e-3,
    "plateau_cooldown": 0,
    "max_plateaus": 3,
    "flip": True,
    "trained_bias": True,
    "sampling": "sgb",
    "mask_background": False,
}
"""The settings with which Scene-Graph-Benchmark trains a predicate head."""


@dataclass
class HeadOutput:
    """The output of a head that returns more than predicate logits."""

    logits: Tensor  # [P, predicates + 1]; the last column is "no relation"
    label_logits: Tensor | None = None  # [B, N, labels + 1] refined labels; the last is background
    losses: dict[str, Tensor | Mean] = field(default_factory=dict)  # added to the training loss
    labels: Tensor | None = None  # [B, N] the final labels, if not the argmax of `label_logits`
    # [P, predicates], at inference: logits that select the predicate, without the frequency bias.
    # `logits` then determine only the probability that the pair is related.
    effects: Tensor | None = None


class PredicateHead(EntityModel):
    """Scores the predicates of entity pairs.

    The suite adds the frequency bias, computes the loss and ranks the triplets. The
    constructor's arguments after `spec` need defaults, and become `--set` keys. Unless `presets`
    has `paper`, that preset is the architecture of `quick` with `SGB_RECIPE`.
    """

    takes_bias = True
    """False disables the frequency bias, regardless of the settings."""

    supports_onnx = False
    """True if `forward` can be traced for ONNX export."""

    variant_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that are appended to the model's name in results when they are enabled."""

    @classmethod
    def find_unused_settings(cls, settings: Settings) -> dict[str, str]:
        """Map each setting that has no effect to the cause, such as `"tde=false"`.

        Changing such a setting is an error.
        """
        return {} if cls.takes_bias else dict.fromkeys(BIAS_SETTINGS, "takes_bias=False")

    def select_pairs(self, entities: Entities) -> Pairs:
        """Return the pairs to score. Override this to prune them."""
        return Pairs.all(entities)

    def forward(self, entities: Entities, pairs: Pairs) -> Tensor | HeadOutput:
        """Return logits [P, predicates + 1], of which the last column is "no relation"."""
        raise NotImplementedError
