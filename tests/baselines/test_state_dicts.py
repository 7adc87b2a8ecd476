"""Stored runs load only while each model's `state_dict` keeps its keys and shapes."""

import hashlib
import json

import pytest

import sgg
from sgg.modeling.registry import find_model, list_model_names

SPEC = sgg.HeadSpec(sgg.Vocabulary("abcde", "xyz"), feature_dim=24, map_dim=16, region_dim=8)
# As first released. Each key is a model name, followed by the boolean settings to enable.
DIGESTS = {
    "associative": "13ac3cd4676c6495",
    "freq": "c27bb8b1e478446a",
    "freq-overlap": "c27bb8b1e478446a",
    "imp": "0f7130e252a542c3",
    "imp-plus": "1ed32a6c2e2f5794",
    "motifs": "5eae98b42fdfdd1c",
    "motifs-confidence": "5eae98b42fdfdd1c",
    "motifs-nocontext": "fb6aa780a8b44668",
    "motifs-random": "5eae98b42fdfdd1c",
    "motifs-size": "5eae98b42fdfdd1c",
    "multigraph": "acebe9ebacf3495b",
    "penet": "43c80dc78f952067",
    "sgtr": "0e7c73aacf147033",
    "transformer": "319aa23dffc5f351",
    "vctree": "daad7e63d3323667",
    "vrd": "9c5dd93e2648dd59",
    "vtranse": "fe9e50a8e8907980",
    "motifs released trained_bias": "1be262df812b5380",
    "transformer tde": "673cf1493661d665",
    "egtr": "52a6c76d760841a3",
    "reltr": "6a612a765c5ea1d3",
    "sgb-motifs": "1641f32020ae6fe2",
    "sgb-causal-motifs": "1af5ba7d0176d80f",
}


@pytest.mark.parametrize("key", DIGESTS)
def test_state_dict_keys_and_shapes_are_unchanged(key):
    name, *flags = key.split()
    entry = find_model(name)
    model = entry.build_model(SPEC, entry.resolve_settings("quick", dict.fromkeys(flags, True)))
    shapes = sorted((name, list(tensor.shape)) for name, tensor in model.state_dict().items())
    assert hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16] == DIGESTS[key], shapes


def test_every_registered_relation_model_has_a_digest():
    names = {name for name in list_model_names() if not find_model(name).is_detector}
    assert names <= DIGESTS.keys()
